"""The rows of one table. They always fill the positions from 0 up, so what is evicted frees whole pages."""

import numpy as np
import torch

from evictd_worker.tables import threads
from evictd_worker.tables.changes import Changes
from evictd_worker.tables.config import Table
from evictd_worker.tables.index import ABSENT, MAX_ROWS, Index
from evictd_worker.tables.jit import AHEAD, Array, address, elements, kernel, later, pointer, prefetch
from evictd_worker.tables.memory import Region
from evictd_worker.tables.policies import RECORD
from evictd_worker.tables.weights import Weights


class Rows:
    """Keeps records, weights and index in step. It has no opinion on what is added or removed."""

    def __init__(self, table: Table, seed: int, state_width: int) -> None:
        self.table = table
        self.weights = Weights(table, seed, state_width)
        self.changes: Changes | None = None
        """Tracked from the first export on."""
        self._records = Region(RECORD)
        self._index = Index()
        self.row_bytes = self.weights.row_bytes + RECORD.itemsize + Index.ROW_BYTES + Changes.ROW_BYTES

    def __len__(self) -> int:
        return len(self._records.array)

    @property
    def records(self) -> Array:
        return self._records.array

    def find(self, ids: Array, out: Array | None = None) -> Array:
        rows = np.empty(len(ids), np.int32) if out is None else out
        self._index.find(self.records, ids, rows)
        return rows

    def catch_up(self) -> None:
        """Do now what the next `find` would have to do first."""
        self._index.catch_up(self.records)

    def append(self, ids: Array) -> Array:
        """Give rows to distinct IDs that have none. Scores are unset, and weights blank."""
        first, count = len(self), len(self) + len(ids)
        if count > MAX_ROWS:
            raise OverflowError(f"table {self.table.name!r} is limited to {MAX_ROWS} rows on one rank")
        self.weights.resize(count)
        self._records.resize(count)
        self.records["id"][first:] = ids
        if self.changes:
            self.changes.grow(count)
        return np.arange(first, count, dtype=np.int32)

    def fill(self) -> None:
        threads.run(self.weights.fill_tasks(self.records), self.weights.words.size)

    def remove(self, rows: Array, ids: Array) -> None:
        """Drop rows, given in rising order with their IDs, and move the last rows into the gaps."""
        count = len(self) - len(rows)
        gaps = rows[: np.searchsorted(rows, count)]
        edit_index = self._index.suits(count) and self._index.suits(len(self))
        if edit_index:
            self.catch_up()
        if not self.weights.all_blank:
            self.fill()

        # The kernel writes one past the last mover, to do without a branch.
        movers, moved_ids = np.empty(len(gaps) + 1, np.int64), np.empty(len(gaps), np.int64)
        _close_gaps(self.records, rows, movers, moved_ids)
        movers = movers[:-1]
        self._records.resize(count)
        if not self.weights.all_blank:
            self.weights.move(movers, gaps)
        self.weights.resize(count)
        if edit_index:
            self._index.remove(ids, rows)
            self._index.move(moved_ids, movers, gaps)
        else:
            self._index.clear(count)
        if self.changes:
            self.changes.note_removed(rows, ids, movers, gaps)

    def clear(self) -> None:
        self.weights.resize(0)
        self._records.resize(0)
        self._index.clear(0)
        self.changes = None

    def read(self, rows: Array) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the weights and the optimizer state."""
        self.fill()
        return self.weights.read(torch.from_numpy(rows))

    def write(self, ids: Array, weights: torch.Tensor, state: torch.Tensor | None = None) -> Array:
        """Set the weights of distinct IDs, adding those that have no row. Returns their rows."""
        self.fill()
        rows = self.find(ids)
        new = rows == ABSENT
        rows[new] = self.append(ids[new])
        self.weights.write(torch.from_numpy(rows), weights, state)
        if self.changes:
            self.changes.note_written(rows)
        self.catch_up()
        return rows


@kernel
def _close_gaps(records: Array, rows: Array, movers: Array, moved_ids: Array) -> None:
    """Copy the last records that stay into the first of `rows`, and note where they were and whose they are."""
    moves, next_removed = 0, len(moved_ids)
    for row in range(len(records) - len(rows), len(records)):
        removed = elements(rows)[min(next_removed, len(rows) - 1)] == row
        elements(movers)[moves] = row
        moves += not removed
        next_removed += removed
    for i in range(len(moved_ids)):
        prefetch(address(records, later(rows, i, AHEAD)))
        source = pointer(address(records, movers[i]), np.int64)
        target = pointer(address(records, rows[i]), np.int64)
        target[0], target[1] = source[0], source[1]
        moved_ids[i] = source[0]
