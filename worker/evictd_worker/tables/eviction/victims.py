"""Which rows leave memory. Each answer is parts, and rows that rise within each."""

from collections.abc import Sequence

import numpy as np

from evictd_worker.tables.blocks import SumOverBlocks, sum_parts
from evictd_worker.tables.eviction import selection
from evictd_worker.tables.eviction.pins import Pins
from evictd_worker.tables.eviction.policies import BY_NORM, Policies
from evictd_worker.tables.lookup.distinct import Batch
from evictd_worker.tables.native.jit import Array, Flags, Floats, Ints
from evictd_worker.tables.native.parts import Parts, indices_of, sizes_of, where
from evictd_worker.tables.storage import RowStore


class Victims:
    def __init__(
        self, store: RowStore, policies: Policies, pins: Pins, names: Array, has_blocks: Flags
    ) -> None:
        self._store, self._policies, self._pins = store, policies, pins
        self._names, self._has_blocks = names, has_blocks

    def least_valuable(
        self, tables: Ints, counts: Ints, sum_over_blocks: SumOverBlocks | None, needed: Sequence[Batch]
    ) -> tuple[Parts, Ints]:
        """So many of each of these tables, which rise. Rows of `needed` batches go last, the last batch's after all."""
        parts, count = self._store.all_rows(tables)
        values = self._policies.worth(parts, count)
        if len(by_norm := parts[self._policies.formulas[tables] == BY_NORM]):
            if sum_over_blocks and len(shared := by_norm[self._has_blocks[by_norm["table"]]]):
                self._sum_norms(shared, values, sum_over_blocks)
            np.nan_to_num(values, copy=False, nan=-1, posinf=-1)  # A row that has diverged goes first.
        for batch in needed:
            values[_items_of(batch, parts)] = np.finfo(np.float32).max / (1 if batch is needed[-1] else 2)
        if self._pins:
            values[self._pinned_items(parts)] = np.inf
        parts, rows, values = selection.shortlist(parts, values, counts)
        ids = self._store.select(parts, rows).ids
        parts, indices = where(parts, selection.lowest(parts, values, ids, counts))
        return parts, rows.take(indices)

    def older_than(self, tables: Ints, limits: Ints) -> tuple[Parts, Ints]:
        everything, count = self._store.all_rows(tables)
        expired = self._policies.older_than(everything, count, limits)
        if self._pins:
            expired[self._pinned_items(everything)] = False
        parts, items = where(everything, expired)
        return parts, items - np.repeat(everything["start"], sizes_of(parts))

    def _sum_norms(self, parts: Parts, values: Floats, sum_over_blocks: SumOverBlocks) -> None:
        """Blocks may keep their rows in different orders, so norms travel in the order of their IDs."""
        dense, items = self._store.all_rows(parts["table"])[0], indices_of(parts)
        starts = np.repeat(parts["start"], sizes_of(parts))
        items = items[np.lexsort((self._store.select(dense, items - starts).ids, starts))]
        sum_parts(sum_over_blocks, self._names, dense, whole := values[items])
        values[items] = whole

    def _pinned_items(self, everything: Parts) -> Ints:
        """Where the pinned rows are in parts from `all_rows`."""
        parts, rows = self._pins.rows(everything["table"])
        rows += np.repeat(everything["start"], sizes_of(parts))
        return rows


def _items_of(batch: Batch, everything: Parts) -> Ints:
    """The same for a batch's rows."""
    own = batch.found.parts[np.isin(batch.found.parts["table"], everything["table"])]
    parts, items = where(own, batch.rows >= 0)
    starts = everything["start"][everything["table"].searchsorted(parts["table"])]
    places: Ints = batch.rows.take(items) + np.repeat(starts, sizes_of(parts))
    return places
