"""The rows of one table. They always fill the positions from 0 up, so what is evicted frees whole pages."""

import numpy as np
import torch

from evictd_worker.tables import threads
from evictd_worker.tables.changes import Changes
from evictd_worker.tables.config import Table
from evictd_worker.tables.index import ABSENT, MAX_ROWS, Index
from evictd_worker.tables.jit import ROWS_AHEAD, Array, address, kernel, later, pointer, prefetch_span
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
        stays = np.ones(len(rows), np.bool_)
        stays[rows[len(gaps) :] - count] = False
        movers = np.flatnonzero(stays) + count

        if not self.weights.all_blank:
            self.fill()
            _move(self.weights.words, movers, gaps)
        self.weights.resize(count)
        if self._index.suits(count) and self._index.suits(len(self)):
            self.catch_up()
            self._index.remove(ids, rows)
            self._index.move(self.records["id"][count:].compress(stays), movers, gaps)
        else:
            self._index.clear(count)
        _move(self.records.view(np.float32).reshape(-1, RECORD.itemsize // 4), movers, gaps)
        self._records.resize(count)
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
def _move(words: Array, sources: Array, targets: Array) -> None:
    for i in range(len(sources)):
        prefetch_span(address(words, later(sources, i, ROWS_AHEAD)), words.strides[0])
        prefetch_span(address(words, later(targets, i, ROWS_AHEAD)), words.strides[0])
        source = pointer(address(words, sources[i]), np.uint32)
        target = pointer(address(words, targets[i]), np.uint32)
        for j in range(words.shape[1]):
            target[j] = source[j]
