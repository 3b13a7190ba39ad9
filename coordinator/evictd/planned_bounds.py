"""The most that a planned job's dynamic tables can take on each rank and host.

Shares are no bound: a table may take all the room of its TBE, and grows on while a command is on its way. So in
the worst case each TBE's shares all go to the table of which a rank holds most, and so does the gap between target
and ceiling. That is the *bound*. The *hard bound* trusts nothing but the allowances, whose sum is the ceiling.

Both assume that every worker has connected, and that a loaded checkpoint is within them. The bound also assumes that
the job grows by less than the gap while a command is on its way, and that no rank leaves, since the shares of tables
that only it held go to the others. Any table may take the whole target if shares are adaptive, there is a cooldown, or
a table has no `tbe` in the file.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evictd.config import Config
from evictd.planned_job import Blocks, PlannedJob, PlannedTable
from evictd_core.rule import FLOOR_DIVISOR, Floor, Rule, TableRule
from evictd_core.spill import MOST_DISK_USE

Figures = NDArray[np.float64]
"""One for each rank, and then one for each host."""


@dataclass(frozen=True)
class Bound:
    """In bytes."""

    ranks: list[int]
    hosts: list[int]


class WorstCase:
    def __init__(
        self,
        config: Config,
        job: PlannedJob,
        blocks: Mapping[str, Blocks],
        rule: Rule,
        on_disk: Rule,
        indexes: Mapping[str, TableRule],
    ) -> None:
        """`rule` has the dynamic tables, and `indexes` has the index of each that spills."""
        self._config, self._hosts, self._blocks = config, job.hosts, blocks
        self._rule, self._on_disk, self._indexes = rule, on_disk, indexes
        self._tables = {table.name: table for table in job.tables if table.rows is None}
        self._target = rule.memory_target or 0
        self.ceiling = config.ceiling_for(self._target)
        self._nothing: Figures = np.zeros(job.hosts.world_size + job.hosts.count)
        skew = job.row_skew if config.scope == "job" else math.inf
        self._parts = {name: self._part_of(table, skew) for name, table in self._tables.items()}
        self._unevictable = {
            name: table.bytes(table.trigger_count or 0)
            for name, table in rule.tables.items()
            if not table.evictable
        } | {name: self._largest_index(name) for name in indexes}
        """The most bytes that come off the target, by the table whose ranks hold them."""

    def hard_bound(self) -> Bound:
        return self._in_bytes(self._hard())

    def bound(self) -> Bound:
        return self._in_bytes(self._memory())

    def disk_bound(self) -> Bound | None:
        """What the files take. None if nothing limits the rows on disk."""
        on_disk, target = self._on_disk, self._config.disk_target
        sizes = {
            name: table.bytes(self._tables[name].distinct_ids or 0) for name, table in on_disk.tables.items()
        }
        limits = []
        if sizes and all(sizes.values()):
            limits.append(sum((size * self._parts[name] for name, size in sizes.items()), self._nothing))
        if target and sizes:
            if self._config.scope == "rank":
                kept = self._even_parts(target, self._most(sizes))
            else:
                kept = target * self._part_of_shares(on_disk)
            # The disk has no ceiling, so all that memory holds may land on it before its own command does.
            growth = max(
                t.row_bytes / (self._rule.tables[n].row_bytes or t.row_bytes)
                for n, t in on_disk.tables.items()
            )
            limits.append(kept + growth * self._memory() * (kept > 0))
        return self._in_bytes(MOST_DISK_USE * np.minimum.reduce(limits)) if limits else None

    def _hard(self) -> Figures:
        """Any table may take it all, with all its rows on one shard."""
        whole = self._nothing
        for table in self._tables.values():
            whole = np.maximum(whole, self._part_of(table, math.inf))
        if self._config.scope == "job" or self._has_replicas:  # a replica is charged a fraction of its bytes
            return self.ceiling * whole
        return np.minimum(self.ceiling * whole, self._even_parts(self.ceiling, whole))

    def _memory(self) -> Figures:
        gap, reserved = self.ceiling - self._target, self._unevictable.items()
        all_reserved = sum((size * self._parts[name] for name, size in reserved), self._nothing)
        if self._config.scope == "rank":
            if self._rule_may_not_fire:
                return self._hard()
            alone, hard = self._target // self._hosts.world_size + gap + all_reserved, self._hard()
            return np.minimum(hard, self._summed_by_host(np.minimum(alone, hard)))
        # What is not evictable takes from the shares, so the worst has each such table either empty or full.
        part = self._part_of_shares(self._rule)
        gained = sum(
            (size * np.maximum(0, self._parts[name] - part) for name, size in reserved), self._nothing
        )
        at_floor = all_reserved + self._target // FLOOR_DIVISOR * part
        ruled = np.maximum(self._target * part + gained, at_floor) + gap * self._most(self._rule.weights)
        return np.minimum(ruled, self.ceiling * self._most(self._tables))

    @property
    def _has_replicas(self) -> bool:
        return any(table.sharding == "data_parallel" for table in self._tables.values())

    @property
    def _rule_may_not_fire(self) -> bool:
        """Whether a TBE can stay over its shares: in a cooldown, or since fixed bytes leave a table no room."""
        target = self._target // (self._hosts.world_size if self._config.scope == "rank" else 1)
        evictable = (table for table in self._rule.tables.values() if table.evictable)
        least = Rule(evictable, max(target // FLOOR_DIVISOR, target - sum(self._unevictable.values())))
        return bool(self._config.cooldown) or Floor.FIXED_BYTES in least.at_floor({}).values()

    def _part_of_shares(self, rule: Rule) -> Figures:
        """The most that each holds of what a rule splits, with each TBE's shares in one of its tables."""
        is_unknown = any(self._config.tables[name].tbe is None for name in rule.weights)
        if is_unknown or self._config.split == "adaptive" or self._rule_may_not_fire:
            return self._most(rule.weights)
        total = self._nothing
        for tables in rule.tbes.values():
            names = [table.name for table in tables]
            total = total + sum(map(rule.weights.__getitem__, names)) * self._most(names)
        return total / max(1, sum(rule.weights.values()))

    def _largest_index(self, name: str) -> int:
        index, limits = self._indexes[name], [self._tables[name].distinct_ids or self.ceiling]
        if target := self._config.disk_target:
            on_disk = self._on_disk.tables[name].row_bytes
            limits.append(target // on_disk + self.ceiling // (self._rule.tables[name].row_bytes or on_disk))
        return min(self.ceiling, index.bytes(min(limits)))

    def _part_of(self, table: PlannedTable, skew: float) -> Figures:
        """The most of one replica's bytes that each holds, if a row shard has up to `skew` times an even part."""
        if table.sharding == "data_parallel":
            return self._summed_by_host(self._nothing + 1)
        # Blocks on the same ranks are one, with one row's overhead. So a part lies between these two counts.
        merged = Counter(map(tuple, self._blocks[table.name]))
        by_columns = by_holders = self._nothing
        for ranks, count in merged.items():
            holds = np.zeros_like(self._nothing)
            holds[list(ranks)] = 1
            rows = np.minimum(1, self._summed_by_host(holds) * min(skew / len(ranks), 1))
            by_columns = by_columns + rows * count / merged.total()
            by_holders = by_holders + rows / len(merged)
        return np.maximum(by_columns, by_holders)

    def _most(self, names: Iterable[str]) -> Figures:
        most = self._nothing
        for name in names:
            most = np.maximum(most, self._parts[name])
        return most

    def _even_parts(self, size: int, held: Figures) -> Figures:
        """What rank scope gives to each rank that holds anything."""
        return self._summed_by_host(np.where(held > 0, size // self._hosts.world_size, 0.0))

    def _summed_by_host(self, figures: Figures) -> Figures:
        """The ranks' figures as they are, and each host's as their sum."""
        ranks = figures[: self._hosts.world_size]
        return np.concatenate([ranks, ranks.reshape(self._hosts.count, -1).sum(axis=1)])

    def _in_bytes(self, figures: Figures) -> Bound:
        sizes = [math.ceil(round(size, 2)) for size in figures.tolist()]
        return Bound(sizes[: self._hosts.world_size], sizes[self._hosts.world_size :])
