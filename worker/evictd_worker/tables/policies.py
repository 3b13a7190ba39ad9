"""What goes: each row's record, its worth under the table's policy, and the choice of victims.

A row's worth depends only on its own record and the step, so it can be compared between shards.
"""

import numpy as np

from evictd_worker.tables.config import Policy
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.jit import AHEAD, Array, Scalar, address, inline, kernel, prefetch

RECORD = np.dtype([("id", np.int64), ("seen", np.uint32), ("score", np.float32)], align=True)
"""`seen` is the step of the last lookup, modulo 2^32. `score` counts lookups, unless the trainer sets it."""

_BLEND, _RECENCY, _SCORE = range(3)
_FORMULAS = {"blend": _BLEND, "lru": _RECENCY, "ttl": _RECENCY, "lfu": _SCORE, "score": _SCORE}


def ages(records: Array, step: int) -> Array:
    """Steps since each row's last lookup."""
    return np.subtract(np.uint32(step & 0xFFFFFFFF), records["seen"])  # type: ignore[no-any-return]


def touch(policy: Policy, records: Array, rows: Array, counts: Array, step: int) -> None:
    """Note `counts` lookups of each of these rows."""
    _touch(records, rows, counts, step, 0.0 if policy == "score" else 1.0)


def worth(policy: Policy, records: Array, step: int) -> Array:
    """What each row is worth under a policy that needs no weights. The lowest go first."""
    values = np.empty(len(records), np.float32)
    _worth(records, _FORMULAS[policy], step, values)
    return values


def lowest(values: Array, ids: Array, count: int) -> Array:
    """The positions, in order, of exactly `count` lowest values. Among equals the smaller ID is lower."""
    cutoff = np.partition(values, count - 1)[count - 1]
    chosen = np.flatnonzero(values <= cutoff)
    if spare := len(chosen) - count:
        tied = np.flatnonzero(values[chosen] == cutoff)
        tied_ids = ids[chosen[tied]]
        chosen = np.delete(chosen, tied[tied_ids >= np.partition(tied_ids, -spare)[-spare]])
    return chosen


@inline
def _age(record: Scalar, step: int) -> Scalar:
    return np.float32(np.int32(step - record["seen"]) & 0x7FFFFFFF)


@kernel
def _touch(records: Array, rows: Array, counts: Array, step: int, weight: float) -> None:
    for i in range(len(rows)):
        prefetch(address(records, rows[min(i + 2 * AHEAD, len(rows) - 1)]))
        if rows[i] != ABSENT:
            record = records[rows[i]]
            record["seen"] = step
            record["score"] += np.float32(weight * counts[i])


@kernel
def _worth(records: Array, formula: int, step: int, values: Array) -> None:
    for row in range(len(records)):
        record = records[row]
        if formula == _BLEND:
            values[row] = np.sqrt(record["score"]) / (_age(record, step) + np.float32(3))
        elif formula == _RECENCY:
            values[row] = -_age(record, step)
        else:
            values[row] = record["score"]
