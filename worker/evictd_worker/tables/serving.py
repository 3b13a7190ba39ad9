"""Exports of what training changed, and the read-only copy that follows them."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables.base import TableGroup
from evictd_worker.tables.changes import Changes
from evictd_worker.tables.config import DTYPES, Table
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.inputs import Call
from evictd_worker.tables.rows import Rows
from evictd_worker.tables.sealing import check_same, seal, unseal
from evictd_worker.tables.snapshots import Tensors, check_ids, check_tensor

_KIND = "export"


def _contents(rows: Rows, *, full: bool) -> Tensors:
    if full or rows.changes is None:
        changed, evicted = np.arange(len(rows)), np.empty(0, np.int64)
    else:
        changed, evicted = rows.changes.pending()
    return {
        "ids": torch.from_numpy(rows.records["id"][changed]),
        "weights": rows.read(changed)[0],
        "evicted": torch.from_numpy(np.sort(evicted[rows.find(evicted) == ABSENT])),
    }


class Exporter:
    """Numbers a TBE's exports. A series begins with a full export, and ends when a checkpoint is loaded."""

    def __init__(self) -> None:
        self._series, self._number = "", 0

    def export(self, tbe: str, tables: Mapping[str, Rows], *, full: bool) -> Tensors:
        if any(rows.changes is None for rows in tables.values()):
            self._series, self._number, full = uuid.uuid4().hex, 0, True
        facts = {"tbe": tbe, "series": self._series, "number": self._number, "full": full}
        sealed = seal(_KIND, facts, {name: _contents(rows, full=full) for name, rows in tables.items()})
        self._number += 1
        for rows in tables.values():
            rows.changes = rows.changes or Changes(len(rows))
            rows.changes.note_exported()
        return sealed


class ServingTBE(TableGroup):
    """A read-only copy of a `DynamicTBE`, called in the same ways. It holds no optimizer state.

    Give it the trainer's name and tables; their `dtype` may differ. It is empty until its first export.
    """

    def __init__(self, name: str, tables: Iterable[Table]) -> None:
        super().__init__(name, tables)
        self._make_rows()
        self._series = ""
        self._applied: dict[str, int] = {}
        """The number of the last export applied, for each series."""

    def apply_export(self, export: Mapping[str, Tensor]) -> None:
        """Follow the trainer by one export. One that is damaged or out of turn changes nothing."""
        facts, tables = unseal(_KIND, export)
        check_same(_KIND, "the TBE", facts["tbe"], self.name)
        check_same(_KIND, "the list of tables", sorted(tables), sorted(self._tables))
        for name, own in tables.items():
            own["ids"], own["evicted"] = check_ids(name, own["ids"]), check_ids(name, own["evicted"])
            shape = len(own["ids"]), self._tables[name].dim
            own["weights"] = check_tensor(name, "weights", own["weights"], DTYPES, shape)
        with self._access():
            self._check_turn(facts["series"], facts["number"], full=facts["full"])
            self._write(tables, full=facts["full"])
            self._series = facts["series"]
            self._applied[self._series] = facts["number"]

    def _check_turn(self, series: str, number: int, *, full: bool) -> None:
        last = self._applied.get(series, -1)
        if number <= last:
            raise InputError(f"export {number} is a repeat or came late: this copy has applied export {last}")
        if not full and series != self._series:
            raise InputError(f"export {number} builds on a full export that this copy does not hold")
        if not full and number != last + 1:
            raise InputError(f"export {number} cannot follow export {last}: export {last + 1} is missing")

    def _write(self, tables: Mapping[str, Tensors], *, full: bool) -> None:
        for name, own in tables.items():
            rows = self._rows[name]
            if full:
                rows.clear()
            gone = rows.find(own["evicted"].numpy())
            gone = np.sort(gone[gone != ABSENT]).astype(np.int64)
            rows.remove(gone, rows.records["id"][gone])
            rows.write(own["ids"].numpy(), own["weights"])

    def _make_rows(self) -> None:
        self._rows = {name: Rows(table, seed=0, state_width=0) for name, table in self._tables.items()}

    def _look_up(self, call: Call) -> Sequence[Tensor]:
        return self._pool(call, self._find(call))

    def __getstate__(self) -> dict[str, Any]:
        with self._access():
            contents = {name: _contents(rows, full=True) for name, rows in self._rows.items()}
            return super().__getstate__() | {"_contents": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = state.pop("_contents")
        super().__setstate__(state)
        self._make_rows()
        self._write(contents, full=True)
