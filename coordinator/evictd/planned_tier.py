"""Choosing the ranks of the tables that a plan is free to place."""

from collections.abc import Mapping, Sequence

from evictd.planned_job import Blocks, Hosts, PlannedTable
from evictd_core import accounting
from evictd_core.balance import balance


class Tier:
    """One tier of all ranks, as it fills."""

    def __init__(self, hosts: Hosts, sizes: Mapping[str, int]) -> None:
        self._hosts = hosts
        self._sizes = sizes
        self._loads = [0] * hosts.world_size
        self._placed: dict[str, Blocks] = {}

    def place(self, tables: Sequence[PlannedTable]) -> dict[str, Blocks]:
        everyone = list(range(self._hosts.world_size))
        free: dict[str, list[PlannedTable]] = {sharding: [] for sharding in accounting.SHARDING_TYPES}
        for table in tables:
            if table.blocks:
                self._put(table, table.blocks)
            elif table.sharding in ("row_wise", "data_parallel"):
                self._placed[table.name] = [everyone]  # the same load on every rank, so it tips no balance
            else:
                free[table.sharding].append(table)

        # Ranks share their host's DDR, so each host gets one table before any gets a second.
        ranks = [[rank] for rank in sorted(everyone, key=lambda rank: rank % self._hosts.ranks_each)]
        hosts = [self._hosts.ranks_of(host) for host in range(self._hosts.count)]
        self._spread(free["table_wise"], ranks)
        self._spread(free["table_row_wise"] + free["grid_shard"], hosts)
        for table in free["table_column_wise"]:
            self._spread([table], [[rank] for rank in min(hosts, key=self._load)])
        self._spread(free["column_wise"], ranks)
        return self._placed

    def _spread(self, tables: Sequence[PlannedTable], places: Blocks) -> None:
        """Balance the tables' column blocks over places, of which the emptiest is served first."""
        sizes = [self._sizes[t.name] // t.block_count for t in tables for _ in range(t.block_count)]
        places = sorted(places, key=self._load)
        chosen = (places[number] for _, number in balance(sizes, len(places)))
        for table in tables:
            self._put(table, [next(chosen) for _ in range(table.block_count)])

    def _put(self, table: PlannedTable, blocks: Blocks) -> None:
        self._placed[table.name] = blocks
        for block in blocks:
            for rank in block:
                self._loads[rank] += self._sizes[table.name] // (len(blocks) * len(block))

    def _load(self, ranks: Sequence[int]) -> int:
        return sum(self._loads[rank] for rank in ranks)
