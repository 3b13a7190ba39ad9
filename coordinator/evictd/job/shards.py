"""Who holds each row shard of each table, and how many IDs it has, in arrays indexed [shard, table].

A report then costs a few array operations however many workers there are, and a decision a few for each
table. Copies of a row shard share one cell, which is how an ID comes to be counted once.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from evictd.job.catalog import Assignment, JobTable
from evictd_core.division import Counts
from evictd_core.summaries import SCORE_POINTS

Mask = NDArray[np.bool_]
Cell = TypeVar("Cell", bound=np.generic)
NOBODY = -1


def widened(matrix: NDArray[Cell], table_count: int) -> NDArray[Cell]:
    """A first hello usually brings every table. Later ones double the columns, to copy only a few times."""
    missing = table_count - matrix.shape[1]
    return np.pad(matrix, ((0, 0), (0, max(missing, matrix.shape[1])))) if missing > 0 else matrix


class Shards:
    def __init__(self, world_size: int) -> None:
        shape = (world_size, 0)
        self.ids = np.zeros(shape, np.int64)
        self._step = np.zeros(shape, np.int64)
        self._copies = np.zeros(shape, np.int32)
        self._holders = np.zeros(shape, np.int32)
        """Indexed [piece, table]: the rank that holds it plus 1, so that fresh zeros mean nobody."""
        self.totals = np.zeros(0, np.int64)
        """IDs in each table."""
        self.present = np.zeros(0, np.int64)
        """How many row shards of each table some rank holds."""
        self.scores: dict[int, NDArray[np.float32]] = {}
        """By table, each shard's score quantiles, or NaN. Only for tables whose workers have sent some."""

    def widen(self, table_count: int) -> None:
        self.ids, self._step = widened(self.ids, table_count), widened(self._step, table_count)
        self._copies, self._holders = widened(self._copies, table_count), widened(self._holders, table_count)
        if (missing := table_count - len(self.totals)) > 0:
            self.totals, self.present = np.pad(self.totals, (0, missing)), np.pad(self.present, (0, missing))

    def rival(self, rank: int, assignment: Assignment) -> tuple[int, int] | None:
        """Another rank that holds one of the same pieces, and the number of that table in the hello."""
        known = np.flatnonzero(assignment.columns < len(self.totals))
        ranks = self._holders[assignment.pieces[known], assignment.columns[known]] - 1
        clashes = np.flatnonzero((ranks != NOBODY) & (ranks != rank))
        return (int(ranks[clashes[0]]), int(known[clashes[0]])) if len(clashes) else None

    def add_holder(self, rank: int, assignment: Assignment) -> None:
        self.present[assignment.columns] += self._copies[assignment.at] == 0
        self._copies[assignment.at] += 1
        self._holders[assignment.pieces, assignment.columns] = rank + 1

    def remove_holder(self, assignment: Assignment) -> Mask:
        """Returns which of the worker's shards now have no holder at all."""
        self._holders[assignment.pieces, assignment.columns] = 0
        self._copies[assignment.at] -= 1
        self._step[assignment.at] = 0  # the next process will number its steps afresh
        emptied: Mask = self._copies[assignment.at] == 0
        self.present[assignment.columns] -= emptied
        self._write(assignment, np.where(emptied, 0, self.ids[assignment.at]))
        return emptied

    def holders(self, table: JobTable) -> NDArray[np.int32]:
        """The ranks that hold the table, indexed [shard, copy]."""
        pieces = self._holders[: table.definition.shards * table.copies, table.column]
        return pieces.reshape(-1, table.copies) - 1

    def record(self, assignment: Assignment, ids: Counts, step: int) -> int:
        """Returns by how many IDs the counts moved in all."""
        if assignment.has_copies:
            # A copy's report may arrive after a later one from another copy.
            steps = self._step[assignment.cells]
            ids = np.where(step >= steps, ids, self.ids[assignment.cells])
            self._step[assignment.cells] = np.maximum(steps, step)
        return self._write(assignment, ids)

    def record_scores(self, table: JobTable, shard: int, scores: Sequence[float]) -> None:
        if table.column not in self.scores:
            self.scores[table.column] = np.full((table.definition.shards, SCORE_POINTS), np.nan, np.float32)
        self.scores[table.column][shard] = scores

    def forget_scores(self) -> None:
        self.scores.clear()

    def _write(self, assignment: Assignment, ids: Counts) -> int:
        cells = assignment.cells
        change = ids - self.ids[cells]
        self.ids[cells] = ids
        self.totals[cells[1]] += change
        return int(np.sign(change).dot(change))
