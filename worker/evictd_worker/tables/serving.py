"""The read-only copy of a TBE that follows its exports."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.tables.base import TableGroup
from evictd_worker.tables.config import DTYPES, Table, check_choice
from evictd_worker.tables.frozen import FrozenTBE
from evictd_worker.tables.guard import Guard
from evictd_worker.tables.inputs import Request
from evictd_worker.tables.saving import exports
from evictd_worker.tables.saving.checksums import check_same, unpack
from evictd_worker.tables.saving.columns import columns_of
from evictd_worker.tables.saving.exports import KIND
from evictd_worker.tables.saving.frames import Tensors
from evictd_worker.tables.saving.snapshots import check_ids, check_tensor
from evictd_worker.tables.storage import RowStore, stored_width

_MERGING = "save_export and load_export in evictd_worker.distributed bring a job's parts together"


class ServingTBE(TableGroup):
    """A read-only copy of a `DynamicTBE`, called in the same ways. It holds no optimizer state.

    Give it the trainer's name and tables; their `dtype` may differ. It is empty until its first export.
    """

    # These have defaults here, since what version 0.1.0 pickled lacks them.
    _position: str | None = None
    """Which of a folder's exports the rows are those of, if any."""
    _shards: Mapping[str, list[int]] = {}
    """For each table, the row shard and the number of shards that `apply_export` has taken it from."""
    _torn = False
    """Whether a change of rows has begun and not ended."""

    def __init__(self, name: str, tables: Iterable[Table]) -> None:
        super().__init__(name, tables)
        self._store = self._new_store()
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
            shape = len(own["ids"]), stored_width(self._tables[name].dim, own["weights"].dtype)
            own["weights"] = check_tensor(name, "weights", own["weights"], DTYPES, shape)
        parts = facts.get("parts", {})
        with self._access():
            for name, part in parts.items():
                self._check_part(self._tables[name], part["shard"], part["columns"])
            self._check_turn(facts["series"], facts["number"], full=facts["full"])
            self._begin_change()
            self._write(tables, full=facts["full"])
            self._end_change(None)
            self._series, self._shards = (
                facts["series"],
                {name: part["shard"] for name, part in parts.items()},
            )
            self._applied[self._series] = facts["number"]

    def freeze(self, dtype: torch.dtype | None = None) -> FrozenTBE:
        """A copy of the rows as they are now, in a module of plain torch operators that is called in the same ways.

        `dtype` is how it keeps weights: by default as each table does, and with `torch.int8` a scale for each row.
        Each weight is then within 1/254 of its row's largest. An ID takes 8 to 16 bytes more.

        A pickle of it needs evictd, and `torch.jit.script` fails. In the place of a `KeyedTBE`, call
        `jagged(batch.values(), batch.offsets(), features=batch.keys())`. If that output meets another input, torch
        assumes batches of two or more, unless you export under `backed_size_oblivious=True`.
        """
        check_choice(f"TBE {self.name!r}", "dtype", dtype, (None, *DTYPES))
        with self._access():
            self._check_whole()
            return FrozenTBE(self._router, self._store, dtype).eval()

    def _answer(self, request: Request) -> Sequence[Tensor]:
        with self._access():
            self._check_whole()
            return self._look_up(request)

    def _check_part(self, table: Table, shard: list[int], columns: list[int] | None) -> None:
        there, here = columns or list(range(table.dim)), columns_of(table)
        if there != here:
            raise InputError(
                f"the export has columns {there!r:.80} of table {table.name!r}, and this copy has {here!r:.80}; "
                f"give its Table the same columns=, or note that {_MERGING}"
            )
        own, held = table.placement or Placement(), self._shards.get(table.name, shard)
        if own.shards > 1 and shard[1] > 1:
            held, clash = [own.shard, own.shards], [own.shard, own.shards] != shard
        else:
            clash = held[1] == shard[1] and held != shard  # Another number of shards is a job that restarted.
        if clash:
            raise InputError(
                f"the export has row shard {shard[0]} of {shard[1]} of table {table.name!r}, and would erase "
                f"shard {held[0]} of {held[1]}, which this copy serves; {_MERGING}"
            )

    def _check_turn(self, series: str, number: int, *, full: bool) -> None:
        last = self._applied.get(series, -1)
        if number <= last:
            raise InputError(f"export {number} is a repeat or came late: this copy has applied export {last}")
        if not full and series != self._series:
            raise InputError(f"export {number} builds on a full export that this copy does not hold")
        if not full and number != last + 1:
            raise InputError(f"export {number} cannot follow export {last}: export {last + 1} is missing")

    def _check_whole(self) -> None:
        if self._torn:
            raise RuntimeError(
                f"TBE {self.name!r} has no whole export, since loading one failed halfway, or since this process is a "
                "fork, which does not inherit rows; load a full one"
            )

    def _access(self) -> AbstractContextManager[object]:
        self._notice_a_fork()
        return super()._access()

    def _notice_a_fork(self) -> None:
        if self._guard.is_inherited:
            if self._store.counts.any():
                self._begin_change()
                self._applied = {}
            self._store, self._guard = self._new_store(), Guard(self.name)

    def counts(self) -> dict[str, int]:
        self._notice_a_fork()
        return super().counts()

    def _begin_change(self) -> None:
        """Until `_end_change`, the rows are those of no export. Hold the guard from one to the other."""
        self._torn, self._position, self._series, self._shards = True, None, "", {}

    def _end_change(self, position: str | None) -> None:
        self._torn, self._position = False, position

    def _write(self, tables: Mapping[str, Tensors], *, full: bool) -> None:
        for name, own in tables.items():
            exports.apply(self._store, self._numbers[name], own, full=full)

    def _new_store(self) -> RowStore:
        return RowStore(list(self._tables.values()), seed=0, state_widths=[0] * len(self._tables))

    def _stored_facts(self) -> dict[str, Any]:
        """What a checkpoint keeps beside the rows, so that its reader goes on from the same export."""
        self._check_whole()
        return {
            "holds": self._holds(),
            "position": self._position,
            "series": self._series,
            "applied": dict(self._applied),
            "shards": dict(self._shards),
        }

    def _rows_loaded(self, facts: Mapping[str, Any] | None) -> None:
        """Rows that were saved by anything but a copy like this one are no base for a delta."""
        self._begin_change()
        self._applied, position = {}, None
        if facts and facts.get("holds") == self._holds():
            self._series, self._applied = facts["series"], dict(facts["applied"])
            self._shards, position = dict(facts["shards"]), facts["position"]
        self._end_change(position)

    def _holds(self) -> dict[str, list[object]]:
        holds: dict[str, list[object]] = {}
        for name, table in self._tables.items():
            own = table.placement or Placement()
            holds[name] = [own.shard, own.shards, table.dim, list(table.columns or ()), str(table.dtype)]
        return holds

    def __getstate__(self) -> dict[str, Any]:
        with self._access():
            contents = {name: exports.contents(self._store, number) for name, number in self._numbers.items()}
            return super().__getstate__() | {"_contents": contents, "_applied": dict(self._applied)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = state.pop("_contents")
        super().__setstate__(state)
        self._store = self._new_store()
        self._write(contents, full=True)
