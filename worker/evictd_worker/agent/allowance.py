"""The worker's half of promise 1: it never grows past its allowance.

Tables that have copies on other ranks must admit the same IDs there, so they cannot look at the allowance
as it changes. At each step their *pool* sets room aside, the copies agree on the smallest, and the next
step spends from that alone. The other tables spend whatever is not set aside.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul

from evictd_core.tables import TableSpec

UNLIMITED = 2**62


@dataclass(eq=False)
class Pool:
    """Tables that have their copies on the same ranks."""

    ranks: tuple[int, ...]
    """Empty for the tables that have no copies."""
    replicas: int
    tables: list[int] = field(default_factory=list)
    room: int = 0
    """The bytes that the copies have agreed they may still add before the next step."""
    reserved: int = 0
    """What that room would be charged at."""
    wanted: int = 0
    demand: float = 0.0

    @property
    def rounding(self) -> int:
        """Each replicated table's charge is rounded up, by less than a byte."""
        return len(self.tables) if self.replicas > 1 else 0


class Allowance:
    def __init__(self, specs: Sequence[TableSpec], ids: Sequence[int], limit: int | None) -> None:
        """`limit` holds until the first grant, and is in real bytes."""
        self._numbers = {spec.name: number for number, spec in enumerate(specs)}
        self._row_bytes = [spec.row_bytes for spec in specs]
        self._row_bytes_by_name = {spec.name: spec.row_bytes for spec in specs}
        self._fixed_bytes = [spec.fixed_bytes for spec in specs]
        self._all_fixed_bytes = sum(self._fixed_bytes)
        self.costs = list(self._row_bytes)
        """What a row takes from its pool's room: its size on the copy where it is largest."""
        pools: dict[tuple[tuple[int, ...], int], Pool] = {}
        self._pool_of = []
        for number, spec in enumerate(specs):
            part = spec.placement
            key = (tuple(sorted(part.copy_ranks)), part.replicas) if part and part.copies > 1 else ((), 1)
            self._pool_of.append(pools.setdefault(key, Pool(*key)))
            pools[key].tables.append(number)
        self.pools = [pools[key] for key in sorted(pools)]
        """In an order that all ranks share, so that their collectives cannot deadlock."""
        self._only_pool = pools.get(((), 1)) if len(pools) == 1 else None
        self._most_replicas = max((pool.replicas for pool in self.pools), default=1)

        self.granted = UNLIMITED if limit is None else limit // self._most_replicas
        self.held = self._reserved = 0
        self._unbounded: set[Pool] = set()
        self.demand = 0
        self.shortfall = 0
        """The charged bytes that were turned away in the last step."""
        self._turned_away = 0
        self.recount(ids)

    @property
    def limit(self) -> int:
        """What the worker will not grow past."""
        return max(self.granted, self.held + self._reserved)

    @property
    def binds(self) -> bool:
        """Whether there is a limit. For copies, the first one binds from the step after it arrives."""
        return self.granted != UNLIMITED and not self._unbounded

    @property
    def needs(self) -> int:
        """0 unless the worker is full. Then the least room that would let it admit something."""
        if not self.shortfall:
            return 0
        # Among several pools, one may get as little as a fifth of an even part.
        rows = 1 if len(self.pools) == 1 else 5 * len(self.pools)
        widest = max(
            -(-self.costs[n] // pool.replicas) + pool.rounding for pool in self.pools for n in pool.tables
        )
        least = max(rows * widest, min(self.demand, self.held // 64))
        return least if self.granted - self.held < least else 0

    def admit(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        if self._only_pool:  # the usual case, which every training forward pays for
            asked = sum(map(mul, wanted.values(), map(self._row_bytes_by_name.__getitem__, wanted)))
            if self.held + asked <= self.granted:
                self._only_pool.wanted += asked
                self.held += asked
                return wanted
        admitted = dict(wanted)
        by_pool: dict[Pool, dict[str, int]] = {}
        for name in wanted:
            number = self._numbers[name]
            by_pool.setdefault(self._pool_of[number], {})[name] = self.costs[number]
        for pool, costs in by_pool.items():
            room = pool.room if pool.ranks else max(0, self.granted - self.held - self._reserved)
            spent = asked = sum(wanted[name] * cost for name, cost in costs.items())
            if asked > room:
                rationed = _ration(wanted, costs, asked, room)
                admitted.update(rationed)
                spent = sum(rationed[name] * cost for name, cost in costs.items())
                self._turned_away += -(-(asked - spent) // pool.replicas)
            pool.wanted += asked
            if pool.ranks:
                pool.room -= spent
            else:
                self.held += spent
        return admitted

    def end_step(self, ids: Sequence[int]) -> None:
        """Take stock, and release the room that the copies did not use."""
        demand = 0.0
        for pool in self.pools:
            # Demand rises at once and fades slowly: room is better kept a little too long than found too late.
            pool.demand = max(pool.wanted / pool.replicas, 0.8 * pool.demand)
            demand += pool.demand
            pool.wanted = pool.room = pool.reserved = 0
        self.demand, self._reserved = int(demand), 0
        self.shortfall, self._turned_away = self._turned_away, 0
        self.recount(ids)

    def recount(self, ids: Sequence[int]) -> None:
        if self._most_replicas == 1:
            self.held = sum(map(mul, ids, self._row_bytes), self._all_fixed_bytes)
        else:
            sizes = zip(ids, self._row_bytes, self._fixed_bytes, self._pool_of, strict=True)
            self.held = sum(-(-(count * row + fixed) // pool.replicas) for count, row, fixed, pool in sizes)

    def offer(self, pool: Pool) -> int:
        """Set aside a pool's part of the free room, and return it in real bytes."""
        self.agree(pool, 0)
        if self.granted == UNLIMITED:
            self.agree(pool, UNLIMITED)
            return UNLIMITED
        demand = sum(other.demand for other in self.pools)
        part = 0.8 * pool.demand / demand + 0.2 / len(self.pools) if demand else 1 / len(self.pools)
        free = self.granted - self.held
        room = max(0, min(round(free * part), free - self._reserved) - pool.rounding) * pool.replicas
        self.agree(pool, min(room, UNLIMITED - 1))
        return pool.room

    def agree(self, pool: Pool, room: int) -> None:
        reserved = -(-room // pool.replicas) + pool.rounding if 0 < room < UNLIMITED else 0
        self._reserved += reserved - pool.reserved
        pool.room, pool.reserved = room, reserved
        (self._unbounded.add if room == UNLIMITED else self._unbounded.discard)(pool)


def _ration(wanted: Mapping[str, int], costs: Mapping[str, int], asked: int, room: int) -> dict[str, int]:
    """The same fraction of each table's new IDs, and then single rows for as long as they fit."""
    rationed = {name: wanted[name] * room // asked for name in sorted(costs)}
    room -= sum(rationed[name] * cost for name, cost in costs.items())
    for name in rationed:
        more = min(wanted[name] - rationed[name], room // costs[name])
        rationed[name] += more
        room -= more * costs[name]
    return rationed
