"""What goes: each row's record, its worth under the table's policy, and the choice of victims.

A row's worth depends only on its own record and the step, so it can be compared between shards.
"""

import numpy as np

from evictd_worker.tables import threads
from evictd_worker.tables.config import Policy
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.jit import AHEAD, Array, address, choose, kernel, later, pointer, prefetch

RECORD = np.dtype([("id", np.int64), ("seen", np.uint32), ("score", np.float32)], align=True)
"""`seen` is the step of the last lookup, modulo 2^32. `score` counts lookups, unless the trainer sets it."""
_SEEN, _SCORE = 2, 3  # The same fields, as 32-bit words.

# "blend" is sqrt(1 + lookups) / age. The cap lets a former favourite outlive a one-off only fourfold.
MOST_LOOKUPS = np.float32(32)
GRACE_STEPS = np.float32(8)

_SAMPLE = 4096

_BLEND, _BY_AGE, _BY_SCORE = range(3)
_FORMULAS = {"blend": _BLEND, "lru": _BY_AGE, "ttl": _BY_AGE, "lfu": _BY_SCORE, "score": _BY_SCORE}


def ages(records: Array, step: int) -> Array:
    """Steps since each row's last lookup."""
    return np.subtract(np.uint32(step & 0xFFFFFFFF), records["seen"])  # type: ignore[no-any-return]


def touch(policy: Policy, records: Array, rows: Array, counts: Array, step: int) -> None:
    """Note `counts` lookups of each of these rows."""
    _touch(records, rows, counts, step, int(policy != "score"), np.zeros(16, RECORD))


def start(policy: Policy, records: Array, counts: Array, remembered: Array, step: int) -> None:
    """Score new rows. Only "blend" lets an ID that returns carry on from its old score."""
    _start(records, counts, remembered, step, int(policy != "score"), int(policy == "blend"))


def retire(records: Array, rows: Array, step: int) -> tuple[Array, Array, Array]:
    """The IDs, scores and ages of rows that are about to go."""
    fields = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32), np.empty(len(rows), np.uint32)
    _retire(records, rows, step, *fields)
    return fields


def worth(policy: Policy, records: Array, step: int) -> Array:
    """What each row is worth under a policy that needs no weights. The lowest go first."""
    values = np.empty(len(records), np.float32)
    threads.split(lambda part: _worth(records[part], _FORMULAS[policy], step, values[part]), len(records), 4)
    return values


def lowest(values: Array, ids: Array, count: int) -> Array:
    """The positions, in order, of exactly `count` lowest values. Among equals the smaller ID is lower."""
    candidates, values = _candidates(values, count)
    cutoff = np.partition(values, count - 1)[count - 1]
    chosen = values <= cutoff
    if spare := np.count_nonzero(chosen) - count:
        tied = np.flatnonzero(values == cutoff)
        tied_ids = ids[candidates.take(tied)]
        chosen[tied] = tied_ids < np.partition(tied_ids, -spare)[-spare]
    return candidates.compress(chosen)


def _candidates(values: Array, count: int) -> tuple[Array, Array]:
    """Positions and values that include the `count` lowest and their equals. A sample keeps the others few."""
    if len(values) > 2 * _SAMPLE:
        sample = values[:: len(values) // _SAMPLE]
        rank = min(len(sample) * count // len(values) + _SAMPLE // 50, len(sample) - 1)
        if len(candidates := np.flatnonzero(values <= np.partition(sample, rank)[rank])) >= count:
            return candidates, values.take(candidates)
    return np.arange(len(values)), values


@kernel
def _touch(records: Array, rows: Array, counts: Array, step: int, weight: int, spare: Array) -> None:
    for i in range(len(rows)):
        prefetch(address(records, max(later(rows, i, AHEAD), 0)))
        record = choose(rows[i] == ABSENT, address(spare, i & 15), address(records, rows[i]))
        pointer(record, np.uint32)[_SEEN] = step
        pointer(record, np.float32)[_SCORE] += np.float32(weight * counts[i])


@kernel
def _start(records: Array, counts: Array, remembered: Array, step: int, weight: int, memory: int) -> None:
    for i in range(len(records)):
        records[i]["seen"] = step
        records[i]["score"] = np.float32(weight * counts[i]) + (remembered[i] if memory else np.float32(0))


@kernel
def _retire(records: Array, rows: Array, step: int, ids: Array, scores: Array, ages: Array) -> None:
    for i in range(len(rows)):
        prefetch(address(records, later(rows, i, AHEAD)))
        record = records[rows[i]]
        ids[i], scores[i], ages[i] = record["id"], record["score"], step - record["seen"]


@kernel
def _worth(records: Array, formula: int, step: int, values: Array) -> None:
    steps, scores = pointer(address(records, 0), np.int32), pointer(address(records, 0), np.float32)
    for row in range(len(records)):
        age = np.float32(np.int32((step - steps[4 * row + _SEEN]) & 0x7FFFFFFF))
        score = scores[4 * row + _SCORE]
        if formula == _BLEND:
            values[row] = np.sqrt(np.float32(1) + min(score, MOST_LOOKUPS)) / (age + GRACE_STEPS)
        else:
            values[row] = -age if formula == _BY_AGE else score
