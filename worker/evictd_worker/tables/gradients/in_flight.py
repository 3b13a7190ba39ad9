"""Keeping the rows of batches true until their gradients have been applied."""

from weakref import WeakSet

import numpy as np

from evictd_worker.tables.lookup.distinct import SPILLED, Batch
from evictd_worker.tables.native.jit import Ints
from evictd_worker.tables.native.parts import Parts, indices_of, sizes_of, where
from evictd_worker.tables.storage import ABSENT, RowStore


class InFlight:
    def __init__(self, store: RowStore) -> None:
        self._store, self._batches = store, WeakSet[Batch]()
        self.add = self._batches.add

    @property
    def awaiting_gradients(self) -> list[Batch]:
        """A batch lives as long as its outputs do, which is often well past its backward pass."""
        return [batch for batch in self._batches if not batch.had_gradients]

    def follow(self, tables: Ints, gone: int) -> None:
        """Rows have left these tables. Point at those that IDs have now, before any evicted ID can return."""
        if not self._batches:
            return
        changed = np.zeros(len(self._store.tables), np.bool_)
        changed[tables] = True
        for batch in self._batches:
            parts = batch.found.parts
            rows = self._store.find(parts[changed[parts["table"]]], batch.found.ids, batch.rows.copy())
            if gone == SPILLED:
                rows[rows == ABSENT], batch.has_spilled = SPILLED, True
            batch.rows = np.where(batch.rows < 0, batch.rows, rows)

    def forget(self, table: int) -> None:
        for batch in self._batches:
            batch.rows[indices_of(batch.found.parts[batch.found.parts["table"] == table])] = ABSENT

    def find_returned(self, batch: Batch) -> None:
        """Of its spilled rows, point at those that another batch has brought back."""
        _, items, rows = self._find_spilled(batch)
        batch.rows[items] = np.where(rows == ABSENT, SPILLED, rows)

    def note_admission(self, parts: Parts) -> None:
        """These tables' last rows are fresh. So an ID among them that was spilled has been dropped since."""
        first_fresh = self._store.counts.copy()
        first_fresh[parts["table"]] -= sizes_of(parts)
        for batch in self._batches:
            if batch.has_spilled:
                own, items, rows = self._find_spilled(batch)
                batch.rows[items[rows >= np.repeat(first_fresh[own["table"]], sizes_of(own))]] = ABSENT

    def _find_spilled(self, batch: Batch) -> tuple[Parts, Ints, Ints]:
        parts, items = where(batch.found.parts, batch.rows == SPILLED)
        return parts, items, self._store.find(parts, batch.found.ids.take(items)) if len(items) else items
