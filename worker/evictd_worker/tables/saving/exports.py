"""Exports: the rows that changed, and the IDs that went, since the export before."""

import uuid

import numpy as np
import torch

from evictd_worker.tables.native.jit import Ints
from evictd_worker.tables.native.parts import by_table, one_part, sizes_of, where
from evictd_worker.tables.saving.checksums import pack
from evictd_worker.tables.saving.snapshots import Tensors, read_rows
from evictd_worker.tables.storage import ABSENT, Chunk, RowStore, Selection

KIND = "export"
_NOTHING = np.empty(0, np.int64)


def contents(store: RowStore, table: int, rows: Ints | None = None, evicted: Ints = _NOTHING) -> Tensors:
    """One table's part of an export: these rows, or all, and those evicted IDs that have not come back."""
    rows = np.arange(store.counts[table]) if rows is None else rows
    gone = evicted[store.find(one_part(table, len(evicted)), evicted) == ABSENT]
    return read_rows(store, table, rows, 0, ("ids", "weights")) | {"evicted": torch.from_numpy(np.sort(gone))}


def apply(store: RowStore, table: int, own: Tensors, *, full: bool) -> None:
    if full:
        store.clear(table)
    evicted = own["evicted"].numpy()
    rows = store.find(one_part(table, len(evicted)), evicted)
    rows = np.sort(rows[rows != ABSENT])
    store.remove(store.select(one_part(table, len(rows)), rows))
    store.write(table, Chunk(own["ids"].numpy(), own["weights"]))


class Exporter:
    """Numbers a TBE's exports. A series begins with a full export, and ends when a checkpoint is loaded.

    It keeps a tombstone for each exported ID that is evicted. A reader never hears of a row that came and went between
    two exports, so there are never more tombstones than rows at the last export.
    """

    def __init__(self) -> None:
        self._series, self._number = "", 0
        self._tombstones: list[tuple[Ints, Ints, Ints]] = []
        """For each eviction: its tables, how many IDs each lost, and those IDs."""

    def note_leaving(self, leaving: Selection) -> None:
        if self._series:
            parts, indices = where(leaving.parts, leaving.exported)
            if len(indices):
                self._tombstones.append((parts["table"].copy(), sizes_of(parts), leaving.ids[indices]))

    def export(self, tbe: str, store: RowStore, *, full: bool) -> Tensors:
        changed = list(map(store.changed, range(len(store.tables))))
        if any(rows is None for rows in changed):
            self._series, self._number, full = uuid.uuid4().hex, 0, True
        evicted = {} if full else self._evicted()
        tables = {
            table.name: contents(
                store, number, None if full else changed[number], evicted.get(number, _NOTHING)
            )
            for number, table in enumerate(store.tables)
        }
        packed = pack(
            KIND, {"tbe": tbe, "series": self._series, "number": self._number, "full": full}, tables
        )
        self._number += 1
        for number in range(len(store.tables)):
            store.mark_exported(number)
        self._tombstones.clear()
        return packed

    def _evicted(self) -> dict[int, Ints]:
        if not self._tombstones:
            return {}
        tables, sizes, ids = map(np.concatenate, zip(*self._tombstones, strict=True))
        parts, order = by_table(np.repeat(tables, sizes))
        return {table: ids[order[start:stop]] for table, start, stop, *_ in parts.tolist()}
