"""The state of every row shard of every table, in arrays indexed [shard, table].

A report then costs a few array operations however many workers there are, and a decision a few for each
table. Copies of a row shard share one cell, which is how an ID comes to be counted once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evictd.job.catalog import Holding, Index, Table
from evictd_core.division import Counts
from evictd_core.summaries import SCORE_POINTS

Mask = NDArray[np.bool_]
NOBODY = -1


class Shards:
    _MATRICES = ("ids", "_step", "_copies", "_seated", "command_id", "asked", "owed_part", "retry_at")

    def __init__(self, world_size: int) -> None:
        shape = (world_size, 0)
        self.ids = np.zeros(shape, np.int64)
        self._step = np.zeros(shape, np.int64)
        self._copies = np.zeros(shape, np.int32)
        self._seated = np.zeros(shape, np.int32)
        """Indexed [seat, table]: the rank there plus 1, so that fresh zeros mean nobody."""
        self.command_id = np.zeros(shape, np.int64)
        """The command that the shard has yet to acknowledge, or 0."""
        self.asked = np.zeros(shape, np.int64)
        """The rows that its last command asked it to keep."""
        self.owed_part = np.zeros(shape, np.float64)
        """Until it has trimmed as asked, the fraction of the table's keep limit that it was given; else 0."""
        self.retry_at = np.zeros(shape, np.float64)
        """When a shard that did not trim as asked may be asked again."""

        self.totals = np.zeros(0, np.int64)
        """IDs in each table."""
        self.present = np.zeros(0, np.int64)
        """How many row shards of each table some rank holds."""
        self.scores: dict[int, NDArray[np.float32]] = {}
        """By table, each shard's score quantiles, or NaN. Only for tables whose workers have sent some."""
        self.live = np.zeros(world_size + 1, np.bool_)
        """By rank. The spare last entry, always False, answers for NOBODY."""

    def make_room(self, table_count: int) -> None:
        if (missing := table_count - self.ids.shape[1]) > 0:
            # A first hello usually brings every table. Later ones double the room, to copy only a few times.
            more = max(missing, self.ids.shape[1])
            for name in self._MATRICES:
                setattr(self, name, np.pad(getattr(self, name), ((0, 0), (0, more))))
        if (missing := table_count - len(self.totals)) > 0:
            self.totals, self.present = np.pad(self.totals, (0, missing)), np.pad(self.present, (0, missing))

    def rival(self, rank: int, holding: Holding) -> tuple[int, int] | None:
        """Another rank that holds one of the same parts, and the number of that table in the hello."""
        known = np.flatnonzero(holding.columns < len(self.totals))
        ranks = self._seated[holding.seats[known], holding.columns[known]] - 1
        clashes = np.flatnonzero((ranks != NOBODY) & (ranks != rank))
        return (int(ranks[clashes[0]]), int(known[clashes[0]])) if len(clashes) else None

    def seat(self, rank: int, holding: Holding) -> None:
        self.present[holding.columns] += self._copies[holding.at] == 0
        self._copies[holding.at] += 1
        self._seated[holding.seats, holding.columns] = rank + 1

    def unseat(self, holding: Holding) -> Mask:
        """Returns which of the worker's shards now have no holder at all."""
        self._seated[holding.seats, holding.columns] = 0
        self._copies[holding.at] -= 1
        self._step[holding.at] = 0  # the next process will number its steps afresh
        emptied: Mask = self._copies[holding.at] == 0
        self.present[holding.columns] -= emptied
        self._write(holding, np.where(emptied, 0, self.ids[holding.at]))
        return emptied

    def record(self, holding: Holding, ids: Counts, step: int) -> int:
        """Returns by how many IDs the counts moved in all."""
        if holding.has_copies:
            # A copy's report may arrive after a later one from another copy.
            steps = self._step[holding.cells]
            ids = np.where(step >= steps, ids, self.ids[holding.cells])
            self._step[holding.cells] = np.maximum(steps, step)
        return self._write(holding, ids)

    def record_scores(self, table: Table, shard: int, scores: Sequence[float]) -> None:
        if table.column not in self.scores:
            self.scores[table.column] = np.full((table.definition.shards, SCORE_POINTS), np.nan, np.float32)
        self.scores[table.column][shard] = scores

    def holders(self, table: Table) -> NDArray[np.int32]:
        """The ranks that hold the table, indexed [shard, copy]."""
        seats = self._seated[: table.definition.shards * table.copies, table.column]
        return seats.reshape(-1, table.copies) - 1

    def expected(self, table: Table, shards: Index | slice) -> int:
        """The IDs that some shards of a table will hold once the live ones have obeyed their commands.

        A silent shard counts at its last report.
        """
        at = shards, table.column
        ids, commanded = self.ids[at], self.command_id[at] != 0
        if commanded.any():
            live = self.live[self.holders(table)[shards]].any(axis=1)
            ids = np.where(commanded & live, np.minimum(ids, self.asked[at]), ids)
        return int(ids.sum())

    def _write(self, holding: Holding, ids: Counts) -> int:
        cells = holding.cells
        change = ids - self.ids[cells]
        self.ids[cells] = ids
        self.totals[cells[1]] += change
        return int(np.add.reduce(np.abs(change)))
