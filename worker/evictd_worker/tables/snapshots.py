"""Rows, and whole tables, as plain tensors: reading them out, checking them, and writing them back."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables import policies
from evictd_worker.tables.config import DTYPES
from evictd_worker.tables.ghosts import WAYS
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.inputs import describe
from evictd_worker.tables.jit import Array
from evictd_worker.tables.ledger import Ledger

Tensors = dict[str, Tensor]

ROW_KEYS = ("ids", "weights", "optimizer_state", "scores", "last_seen")
OPTIONAL_KEYS = ("clock_marks", "ghosts", "sketch")
_FLOATS = (*DTYPES, torch.float64)


def read_rows(ledger: Ledger, rows: Array) -> Tensors:
    records = ledger.rows.records.take(rows)
    weights, state = ledger.rows.read(rows)
    return {
        "ids": torch.from_numpy(records["id"].copy()),
        "weights": weights,
        "optimizer_state": state,
        "scores": torch.from_numpy(records["score"].copy()),
        "last_seen": torch.from_numpy(ledger.step - policies.ages(records, ledger.step).astype(np.int64)),
    }


def rows_by_id(ledger: Ledger) -> Array:
    return np.argsort(ledger.rows.records["id"])


def take(ledger: Ledger) -> Tensors:
    return read_rows(ledger, rows_by_id(ledger)) | {
        "step": torch.from_numpy(np.array(ledger.step, np.int64)),
        "clock_marks": torch.from_numpy(ledger.expiry.state()),
        "ghosts": torch.from_numpy(ledger.ghosts.state()),
        "sketch": torch.from_numpy(ledger.admission.state()),
    }


def check_tensor(
    table: str, key: str, value: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]
) -> Tensor:
    """`value` in host memory, if it has one of the dtypes and the shape, in which None is any length."""
    if not (
        isinstance(value, Tensor)
        and value.dtype in dtypes
        and value.dim() == len(shape)
        and all(wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True))
    ):
        sizes = ", ".join("n" if size is None else str(size) for size in shape)
        wanted = f"a {' or '.join(map(str, dtypes))} tensor of shape [{sizes}]"
        raise InputError(f"table {table!r}: {key} must be {wanted}, not {describe(value)}")
    return value.detach().cpu()


def check_ids(table: str, value: object) -> Tensor:
    ids = check_tensor(table, "ids", value, (torch.int64, torch.int32), (None,)).long().contiguous()
    ordered = np.sort(ids.numpy())
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InputError(f"table {table!r}: ID {repeated[0]} is given twice")
    return ids


def check_scores(ledger: Ledger, value: object, count: int) -> Tensor:
    name = ledger.table.name
    scores = check_tensor(name, "scores", value, _FLOATS, (count,)).float()
    if not scores.isfinite().all():
        raise InputError(f"table {name!r}: scores must be finite")
    if ledger.table.policy != "score" and (scores < 0).any():
        raise InputError(f"table {name!r}: scores count lookups under this policy, so none can be negative")
    return scores


def check_rows(ledger: Ledger, given: Mapping[str, object], step: int) -> Tensors:
    """Check rows for a table that is at `step`. Only IDs and weights are required."""
    name, ids = ledger.table.name, check_ids(ledger.table.name, given["ids"])
    shape = len(ids), ledger.table.dim
    rows = {"ids": ids, "weights": check_tensor(name, "weights", given["weights"], _FLOATS, shape)}
    if (state := given["optimizer_state"]) is not None:
        shape = len(ids), ledger.rows.weights.state_width
        rows["optimizer_state"] = check_tensor(name, "optimizer_state", state, (torch.float32,), shape)
    if given["scores"] is not None:
        rows["scores"] = check_scores(ledger, given["scores"], len(ids))
    if given["last_seen"] is not None:
        seen = check_tensor(name, "last_seen", given["last_seen"], (torch.int64,), (len(ids),))
        rows["last_seen"] = seen.clamp(0, step)
    return rows


def write_rows(ledger: Ledger, given: Tensors) -> None:
    """Write checked rows. Without scores or steps, they count as looked up once, just now."""
    rows = ledger.rows.write(given["ids"].numpy(), given["weights"], given.get("optimizer_state"))
    records = ledger.rows.records
    records["score"][rows] = given["scores"].numpy() if "scores" in given else ledger.table.policy != "score"
    records["seen"][rows] = (given["last_seen"].numpy() if "last_seen" in given else ledger.step) & 0xFFFFFFFF
    ledger.ghosts.fit(len(records))
    if "last_seen" not in given:
        ledger.expiry.postpone(ledger.step)


def find_all(ledger: Ledger, ids: Array) -> Array:
    rows = ledger.rows.find(ids)
    if len(absent := ids[rows == ABSENT]):
        raise InputError(f"table {ledger.table.name!r} has no row for ID {absent[0]}")
    return rows


def check(ledger: Ledger, given: Mapping[str, object]) -> Tensors:
    """Check a whole table's snapshot."""
    name = ledger.table.name
    for key in (*ROW_KEYS, "step"):
        if given.get(key) is None:
            raise InputError(f"table {name!r}: {key} is missing")
    if unknown := given.keys() - {*ROW_KEYS, "step", *OPTIONAL_KEYS}:
        raise InputError(f"table {name!r}: {min(unknown)!r} is no part of a snapshot")
    step = check_tensor(name, "step", given["step"], (torch.int64,), ())
    if step < 0:
        raise InputError(f"table {name!r}: step is negative")
    snapshot = check_rows(ledger, given, int(step)) | {"step": step}
    forms = (torch.float64, (None, 2)), (torch.int64, (None, WAYS)), (torch.uint8, (None,))
    for key, (dtype, shape) in zip(OPTIONAL_KEYS, forms, strict=True):
        if key in given and len(value := check_tensor(name, key, given[key], (dtype,), shape)):
            snapshot[key] = value.contiguous()
    if "clock_marks" in snapshot:
        marks = snapshot["clock_marks"]
        if not marks.isfinite().all() or (marks[:, 0] > step).any():
            raise InputError(f"table {name!r}: clock_marks must be finite, and not past the table's step")
    return snapshot


def restore(ledger: Ledger, snapshot: Tensors) -> None:
    """Replace all that a table holds with a checked snapshot. Its running totals stay."""
    marks, ghosts, sketch = (snapshot[key].numpy() if key in snapshot else None for key in OPTIONAL_KEYS)
    ledger.clear()
    ledger.step = int(snapshot["step"])
    ledger.expiry.restore(marks)
    ledger.ghosts.restore(ghosts)
    ledger.admission.restore(sketch)
    write_rows(ledger, snapshot)
