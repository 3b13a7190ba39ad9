"""The read-only copy of a TBE that follows its exports."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables.base import TableGroup
from evictd_worker.tables.config import DTYPES, Table
from evictd_worker.tables.saving import exports
from evictd_worker.tables.saving.checksums import check_same, unpack
from evictd_worker.tables.saving.exports import KIND
from evictd_worker.tables.saving.snapshots import Tensors, check_ids, check_tensor
from evictd_worker.tables.storage import RowStore


class ServingTBE(TableGroup):
    """A read-only copy of a `DynamicTBE`, called in the same ways. It holds no optimizer state.

    Give it the trainer's name and tables; their `dtype` may differ. It is empty until its first export.
    """

    def __init__(self, name: str, tables: Iterable[Table]) -> None:
        super().__init__(name, tables)
        self._make_store()
        self._series = ""
        self._applied: dict[str, int] = {}
        """The number of the last export applied, for each series."""

    def apply_export(self, export: Mapping[str, Tensor]) -> None:
        """Follow the trainer by one export. One that is damaged or out of turn changes nothing."""
        facts, tables = unpack(KIND, export)
        check_same(KIND, "the TBE", facts["tbe"], self.name)
        check_same(KIND, "the list of tables", sorted(tables), sorted(self._tables))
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
            exports.apply(self._store, self._numbers[name], own, full=full)

    def _make_store(self) -> None:
        self._store = RowStore(list(self._tables.values()), seed=0, state_widths=[0] * len(self._tables))

    def __getstate__(self) -> dict[str, Any]:
        with self._access():
            contents = {name: exports.contents(self._store, number) for name, number in self._numbers.items()}
            return super().__getstate__() | {"_contents": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = state.pop("_contents")
        super().__setstate__(state)
        self._make_store()
        self._write(contents, full=True)
