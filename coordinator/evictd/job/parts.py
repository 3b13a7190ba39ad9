"""Each shard's part of its table's share, which decides whose rows a full worker may take.

Of a table that is under its share, a shard's part is what it holds and some of the rest. Of one that is over,
it is in proportion to what the shard holds, but never squeezed under an even part: or else a shard that gave rows
up would lose more of its part each time, to one that is silent and cannot.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evictd.job.budget import Budget
from evictd.job.catalog import Catalog, Index
from evictd.job.commands import Commands
from evictd.job.roster import Roster, Worker
from evictd.job.shards import NOBODY, Shards, widened
from evictd.job.splitting import Floats

_LEEWAY = 1 + 1 / 32
"""The shards of a table do not grow alike. They are told of a little more, so that they need not be told often."""
_STALE = 1 + 1 / 8


@dataclass(frozen=True)
class _Survey:
    """In rows. All but `ids`, which is indexed [shard, table], have an entry for each table."""

    ids: Floats
    total: Floats
    share: Floats
    shards: Floats

    def divide(self, scale: float = 1.0) -> tuple[Floats, Floats, Floats]:
        """For shares scaled so: an even part, the fraction of the rows that fit, and each shard's unused rest."""
        share = self.share * scale
        fitting = np.minimum(1, share / np.maximum(self.total, 1))
        return share / self.shards, fitting, np.maximum(0, share - self.total) / self.shards

    def parts(self, ids: Floats, columns: Index | slice) -> Floats:
        even, fitting, rest, leeway = (figures[columns] for figures in self._terms)
        parts: Floats = np.ceil(np.maximum(even, (ids * fitting + rest) * leeway))
        return parts

    @cached_property
    def _terms(self) -> tuple[Floats, ...]:
        return *self.divide(), np.where(self.shards > 1, _LEEWAY, 0.0)


class Parts:
    def __init__(
        self, budget: Budget, roster: Roster, catalog: Catalog, shards: Shards, commands: Commands
    ) -> None:
        self._budget, self._roster, self._catalog = budget, roster, catalog
        self._shards, self._commands = shards, commands
        self._told = np.zeros((roster.world_size, 0), np.float32)
        """Indexed [piece, table]: copies get their grants at different times, and evict by the lowest part of any."""
        self._survey: _Survey | None = None

    @property
    def are_known(self) -> bool:
        return self._budget.is_known and not self._budget.halt

    def widen(self, table_count: int) -> None:
        self._told, self._survey = widened(self._told, table_count), None

    def look_again(self) -> None:
        """Counts or shares may have changed."""
        self._survey = None

    def tell(self, worker: Worker) -> list[int]:
        """The parts of a worker's tables, for a grant."""
        if not self.are_known:
            return []
        cells = worker.assignment.cells
        if self._budget.scope_of(worker):
            rule = self._budget.rule(worker)
            ids = dict(zip(rule.tables, self._shards.ids[cells].tolist(), strict=True))
            return list(rule.rows_in_shares(ids).values())
        survey = self._surveyed()
        self._told[worker.assignment.piece_cells] = told = survey.parts(survey.ids[cells], cells[1])
        return told.astype(np.int64).tolist()  # type: ignore[no-any-return]

    def outdated(self) -> set[Worker]:
        """The workers that would misjudge, by the parts that they were last told, which of their tables are over."""
        if not self.are_known or self._budget.config.scope == "rank":
            return set()
        survey = self._surveyed()
        parts, told = survey.parts(survey.ids, slice(None)), self._told[:, : len(survey.share)]
        ids = self._shards.ids[:, : len(survey.share)]
        copies = np.array([table.copies for table in self._catalog.tables], np.intp)
        if (copies > 1).any():
            shards = np.arange(len(ids))[:, None] // copies
            parts, ids = np.take_along_axis(parts, shards, 0), np.take_along_axis(ids, shards, 0)
        wrong = ((ids > told) & (parts > told * _LEEWAY**0.5)) | ((ids > parts) & (told > parts * _STALE))
        ranks: set[int] = set()
        for column in np.flatnonzero(wrong.any(axis=0)).tolist():
            table = self._catalog.tables[column]
            if table.definition.evictable:
                ranks.update(self._shards.holders(table).ravel()[np.flatnonzero(wrong[:, column])].tolist())
        return {self._roster.workers[rank] for rank in ranks - {NOBODY}}

    def within_parts(self, worker: Worker) -> int:
        """The charged bytes that a worker would hold with its tables down to the parts that it was told."""
        own = worker.assignment
        ids = self._shards.ids[own.cells]
        return own.charge(np.where(own.evictable, np.minimum(ids, self._told[own.piece_cells]), ids))

    def is_shrinking(self, worker: Worker) -> bool:
        """Whether a worker has a command to carry out, or one of its copies has told of an eviction before it did."""
        own = worker.assignment
        return own.charge(self._commands.once_obeyed(own.at).view(np.uint64)) < worker.held

    def entitlements(self, demands: Mapping[Worker, int]) -> dict[Worker, int]:
        """Each worker's part of the ceiling, with the unused rest of a share divided by demand."""
        survey = self._surveyed()
        # Under the target no rule would trim the tables, and so leave a rest for a shard that is empty.
        ceiling = max(self._budget.target, self._budget.ceiling - self._budget.bytes_beyond_shares())
        even, fitting, each = survey.divide(ceiling / max(1, self._budget.target))
        by_kind: defaultdict[bytes, list[Worker]] = defaultdict(list)
        for worker in demands:
            by_kind[worker.assignment.kind].append(worker)
        weight, holders = np.zeros((2, len(survey.share)))
        for alike in by_kind.values():
            weight[alike[0].assignment.columns] += sum(demands[worker] + 1 for worker in alike)
            holders[alike[0].assignment.columns] += len(alike)
        by_demand = each * holders / np.maximum(weight, 1)
        entitlements = {}
        for worker, demand in demands.items():
            own, columns = worker.assignment, worker.assignment.cells[1]
            ids = survey.ids[own.cells]
            kept = np.maximum(ids * fitting[columns], np.minimum(ids, even[columns]))
            rows = kept + by_demand[columns] * (demand + 1)
            entitlements[worker] = own.charge(rows)
        return entitlements

    def _surveyed(self) -> _Survey:
        if self._survey is None:
            tables, rows = self._catalog.tables, self._budget.rule().rows_in_shares(self._budget.totals())
            share = np.array([rows.get(table.name, 0) for table in tables], np.float64)
            shards = np.array([table.definition.shards for table in tables], np.float64)
            ids = self._commands.once_paid_up(share).astype(np.float64)
            self._survey = _Survey(ids, ids.sum(axis=0), share, shards)
        return self._survey
