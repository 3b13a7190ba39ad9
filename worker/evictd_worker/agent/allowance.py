"""The worker's half of promise 1: it never grows past its allowance.

Tables that have copies on other ranks must admit the same IDs there, so they cannot look at the allowance
as it changes. At each step their *pool* sets room aside, the copies agree on the smallest, and the next
step spends from that alone. The other tables spend whatever is not set aside.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from operator import mul

import numpy as np
from numpy.typing import NDArray

from evictd_core.division import Counts
from evictd_core.tables import TableSpec, most_given_up
from evictd_worker.agent.demand import WINDOW, Demand
from evictd_worker.agent.room import MARGIN, TIGHT_MARGIN, Tables, affordable, ration, repayable, rows_to_drop

UNLIMITED = 2**62


@dataclass(eq=False)
class Pool:
    """Tables that have their copies on the same ranks."""

    ranks: tuple[int, ...]
    """Empty for the tables that have no copies."""
    replicas: int
    rate: int | Fraction
    """The bytes of room that one charged byte pays for: more than one for replicas, and for narrow column blocks."""
    tables: list[int] = field(default_factory=list)
    room: int = 0
    """The bytes that the copies have agreed they may still add before the next step."""
    reserved: int = 0
    """What that room would be charged at."""
    wanted: int = 0
    demand: float = 0.0
    full_until: int = 0
    """The step until which it counts as full, having turned IDs away or made room."""
    expected: int = 0
    """While the worker is full, the charged bytes that its tables could make room for and may want next."""
    for_index: int = 0
    """The part of that which comes first, since without it tables that spill would shrink."""
    planned: int = 0
    made: int = 0
    """The charged bytes that it is to free at the end of this step, and that it has freed."""

    @property
    def rounding(self) -> int:
        """Each replicated table's charge is rounded up, by less than a byte."""
        return len(self.tables) if self.replicas > 1 else 0


class Allowance:
    def __init__(self, specs: Sequence[TableSpec], ids: Sequence[int], limit: int | None) -> None:
        """`limit` holds until the first grant, and is in real bytes."""
        self._demand = Demand([spec.name for spec in specs])
        self._evictable = np.array([spec.evictable for spec in specs], np.bool_)
        self._all_evictable = bool(self._evictable.all())
        self._row_bytes = [spec.row_bytes for spec in specs]
        self._row_bytes_by_name = {spec.name: spec.row_bytes for spec in specs}
        self._fixed_bytes = [spec.fixed_bytes for spec in specs]
        self._all_fixed_bytes = sum(self._fixed_bytes)
        self._one_size = self._row_bytes[0] if len(set(self._row_bytes)) == 1 else 0
        """The size of a row if all tables have the same, as in most models. Then one product does for all."""
        self.costs = np.array(self._row_bytes, np.int64)
        """What a row takes from its pool's room: its size on the copy where it is largest."""
        pools: dict[tuple[tuple[int, ...], int], Pool] = {}
        self._pool_of = []
        for number, spec in enumerate(specs):
            part = spec.placement
            key = (tuple(sorted(part.copy_ranks)), part.replicas) if part and part.copies > 1 else ((), 1)
            self._pool_of.append(pools.setdefault(key, Pool(*key, rate=key[1])))
            pools[key].tables.append(number)
        replicas = [pool.replicas for pool in self._pool_of]
        index_bytes = {spec.spill_of: spec.row_bytes for spec in specs}
        self._index_bytes = np.array([index_bytes.get(spec.name, 0) for spec in specs], np.int64)
        self._spills = bool(self._index_bytes.any())
        self._row_sizes = (self.costs - self._index_bytes) / replicas
        """The charged bytes that evicting a row frees. One that is spilled leaves its entry in the index behind."""
        self._new_row_sizes = self.costs / replicas
        self.pools = [pools[key] for key in sorted(pools)]
        """In an order that all ranks share, so that their collectives cannot deadlock."""
        self._only_pool = pools.get(((), 1)) if len(pools) == 1 else None
        self._most_replicas = max((pool.replicas for pool in self.pools), default=1)

        self.granted = UNLIMITED if limit is None else limit // self._most_replicas
        self.held = self._reserved = 0
        self._pledged = 0
        """Beside copies, whose room is set aside, the other tables too keep for one step the room that they made."""
        self._unbounded: set[Pool] = set()
        self.demand = self._rare = 0
        """The charged bytes that a step asks for, and that one does now and then."""
        self.shortfall = 0
        """The charged bytes that were turned away in the last step."""
        self._turned_away = self._step = self._full_until = self._short_until = self._recycling_until = 0
        self._credit = np.zeros(len(specs), np.int64)
        """The rows that each table has given up for room and not yet got back, as far as one step can use them."""
        self._known_outlook: tuple[Counts, Counts] | None = None
        self.tight = False
        self._swapping: NDArray[np.bool_] | None = None
        self.set_parts([UNLIMITED // 2] * len(specs))
        self.recount(ids)

    def set_costs(self, pool: Pool, costs: Sequence[int]) -> None:
        """The largest size of each table's row among the copies, who count their room in those."""
        self.costs[pool.tables] = costs
        pool.rate = pool.replicas * min(
            map(Fraction, costs, (self._row_bytes[table] for table in pool.tables))
        )
        self._new_row_sizes[pool.tables] = self.costs[pool.tables] / float(pool.rate)

    def set_parts(self, parts: Sequence[int]) -> None:
        """The IDs that fill this rank's part of each table's share."""
        self._parts = np.array(parts, np.uint64).clip(max=UNLIMITED).astype(np.int64)

    def set_swapping(self, tables: Sequence[bool]) -> None:
        """These tables give their own rows for the IDs that `admit` refuses."""
        self._swapping, self._known_outlook = np.array(tables) if any(tables) else None, None

    @property
    def limit(self) -> int:
        """What the worker will not grow past."""
        return max(self.granted, self.held + self._reserved, self._pledged)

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
        widest = int(np.ceil(self._new_row_sizes.max())) + max(pool.rounding for pool in self.pools)
        least = max(
            rows * widest, min(self.demand, self.held // 64), sum(pool.expected for pool in self.pools)
        )
        return least if self.granted - self.held < least else 0

    @property
    def is_full(self) -> bool:
        """Whether it has lately run out of room, or is down to its last steps in the gap above the target."""
        if self._step < self._short_until:
            return True
        return self.granted - self.held < max(min(2 * self.demand, self.held // 10), 2 * self._rare)

    def grant(self, allowance: int) -> None:
        if allowance > self.granted and self._step >= self._recycling_until:
            self._short_until = 0  # it was full only until it had asked
        self.granted = allowance

    def admit(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        if self._only_pool and self._step >= self._full_until:  # the usual case, which every forward pays for
            if self._one_size:
                asked = self._one_size * sum(wanted.values())
            else:
                asked = sum(map(mul, wanted.values(), map(self._row_bytes_by_name.__getitem__, wanted)))
            if self.held + asked <= self.granted:
                self._only_pool.wanted += asked
                self.held += asked
                self._demand.note(wanted)
                return wanted
        new = self._demand.by_number([wanted])
        for pool in self.pools:
            new[pool.tables] = self._admit_to(pool, new[pool.tables])
        self._demand.note(wanted)
        admitted = new.tolist()
        return {name: admitted[self._demand.numbers[name]] for name in wanted}

    def _admit_to(self, pool: Pool, new: Counts) -> Counts:
        """For a pool with copies this reads nothing but what they all share."""
        costs = self.costs[pool.tables]
        room = pool.room if pool.ranks else self.limit - self.held - self._reserved
        spent = asked = int((wanted := new) @ costs)
        if asked > room or (asked and self._step < pool.full_until):
            for_index: Counts | int = 0
            if self._spills:
                unpaid = self._for_index(self._coming(pool, new), pool.tables) - self._credit[pool.tables]
                set_aside = ration(max(0, room), costs, [unpaid])
                for_index = np.minimum(new, set_aside)
                new, room = new - for_index, room - int(set_aside @ costs)
            new = np.minimum(new, ration(room, costs, self._claims(pool, new, room)))
            if self._step < pool.full_until:
                new = self._spare_recycled_room(pool, self._spare_credit(pool, new, room), room)
                self._credit[pool.tables] -= np.minimum(new, self._credit[pool.tables])
            new += for_index
            if (spent := int(new @ costs)) < asked:
                swapped = int(self._swapped(pool, wanted - new) @ costs)
                self._turned_away += -(-(asked - spent - swapped) // pool.rate)
                self._note_full(pool)
        pool.wanted += asked
        if pool.ranks:
            pool.room -= spent
        else:
            self.held += spent
        return new

    def _swapped(self, pool: Pool, refused: Counts) -> Counts:
        if self._swapping is None:
            return np.zeros_like(refused)
        swapped: Counts = np.minimum(
            refused, (most_given_up(self._outlook()[0]) * self._swapping)[pool.tables]
        )
        return swapped

    def _for_index(self, new: Counts, tables: list[int] | slice) -> Counts:
        """The rows' worth of room that lets tables admit all these IDs by spilling, without shrinking.

        With less, a table would pay for the index with its own rows until it had none, and then turn IDs away. It is
        twice what the index takes, so that a drained table recovers, even if it has a narrow column block.
        """
        rows: Counts = np.minimum(new, -(-2 * new * self._index_bytes[tables] // self.costs[tables]))
        return rows

    def _coming(self, pool: Pool, new: Counts) -> Counts:
        """What the pool's tables ask for now. Once it is full, those that have yet to ask count too."""
        to_come = (self._outlook()[1] - self._demand.so_far()) * (self._demand.last() > 0)
        return np.where(new > 0, new, np.maximum(0, to_come[pool.tables]) * (self._step < pool.full_until))

    def _claims(self, pool: Pool, new: Counts, room: int) -> list[Counts]:
        """Rising tiers of claims on a pool's room. Once it is full, tables that have yet to ask have theirs too."""
        (ids, expected), so_far = self._outlook(), self._demand.so_far()
        to_come = (expected - so_far) * (self._demand.last() > 0) * (self._step < pool.full_until)
        claims = np.where(new > 0, new, to_come[pool.tables])
        if np.maximum(claims, 0) @ self.costs[pool.tables] <= room:
            return [new]
        even = np.minimum(expected, room // len(pool.tables) // self.costs)
        # Old credit may outgrow the room, and must not then crowd out what a table pays for at every step.
        credits = np.minimum(self._credit, self._demand.last()) + so_far, self._credit + so_far
        tiers = *credits, affordable(ids, expected) * self._evictable, even, expected
        return [*(np.minimum(claims, (tier - so_far)[pool.tables]) for tier in tiers), new]

    def _spare_credit(self, pool: Pool, new: Counts, room: int) -> Counts:
        """A table borrows of the room that others have made only what it can give back at the end of this step."""
        credit, costs = self._credit[pool.tables], self.costs[pool.tables]
        if not pool.ranks:  # what the copies could not agree to set aside is still theirs
            room -= sum(max(0, self._paid_by(other) - other.reserved) for other in self.pools[1:])
        if np.maximum(new, credit) @ costs <= room:
            return new
        # One that spills has no need to, and would give back less: the index of those rows stays.
        may_borrow = self._evictable & (self._index_bytes == 0)
        own: Counts = np.minimum(new, credit + (repayable(*self._outlook()) * may_borrow)[pool.tables])
        return own + ration(max(0, room - int(np.maximum(own, credit) @ costs)), costs, [new - own])

    def _paid_by(self, pool: Pool) -> int:
        """The credit of a pool's tables, in charged bytes."""
        return int(self._row_sizes[pool.tables] @ self._credit[pool.tables])

    def _spare_recycled_room(self, pool: Pool, new: Counts, room: int) -> Counts:
        """Room that an unevictable table takes never comes back, so it leaves what the others would pay for again."""
        if self._all_evictable:
            return new
        evictable, costs = self._evictable[pool.tables], self.costs[pool.tables]
        if evictable.all():
            return new
        usual = np.maximum(self._credit, affordable(*self._outlook()) - self._demand.so_far())
        left = room - int((np.maximum(new, usual[pool.tables]) * evictable) @ costs)
        return np.where(evictable, new, ration(max(0, left), costs, [new * ~evictable]))

    def _outlook(self) -> tuple[Counts, Counts]:
        """Each table's rows, and the new IDs that it may bring. A full worker asks several times in a step."""
        if self._known_outlook is None:
            ids = np.array(self._ids, np.int64)
            self._known_outlook = ids, self._expected(ids)
        return self._known_outlook

    def _expected(self, ids: Counts) -> Counts:
        """Room is kept for a table that swaps only to reach its part, or if it is little and spares many evictions."""
        expected = self._demand.expected(ids)
        if self._swapping is None:
            return expected
        to_part = np.clip(self._parts - ids, 0, expected)
        return np.where(self._swapping & (expected > ids // TIGHT_MARGIN), to_part, expected)

    def _note_full(self, pool: Pool) -> None:
        pool.full_until = self._full_until = self._short_until = self._step + WINDOW

    def end_step(self, ids: Sequence[int]) -> None:
        """Take stock, and release the room that the copies did not use."""
        demand, is_burst = 0.0, False
        for pool in self.pools:
            # Copies must see the same bursts, so they look at every step.
            is_burst = is_burst or bool(pool.ranks) or pool.wanted > 2 * pool.demand
            # Demand rises at once and fades slowly: room is better kept a little too long than found too late.
            pool.demand = max(float(pool.wanted / pool.rate), 0.8 * pool.demand)
            demand += pool.demand
            pool.wanted = pool.room = pool.reserved = pool.expected = pool.planned = pool.made = 0
            pool.for_index = 0
            if self._step + 1 == pool.full_until:
                self._credit[pool.tables] = 0
        self._reserved = self._pledged = 0
        self.shortfall, self._turned_away = self._turned_away, 0
        self._step += 1
        self._demand.end_step()
        if is_burst:
            self._demand.look_back()
        if is_burst or (self._rare and self._step % WINDOW == 0):
            self._note_rare()
        self.demand = max(int(demand), self._rare)
        self.recount(ids)

    def _note_rare(self) -> None:
        self._rare = int(self._new_row_sizes @ self._demand.rare())

    def expect(self) -> None:
        """Work out what each pool may want in the next step. Call it at the end of one, while the worker is full."""
        rows = np.maximum(self._credit, affordable(*self._outlook()) * self._evictable)
        if self._spills:
            for_index = self._for_index(self._outlook()[1], slice(None))
            rows = np.maximum(rows, for_index)
            for pool in self.pools:
                pool.for_index = (
                    int(self._new_row_sizes[pool.tables] @ for_index[pool.tables]) + pool.rounding
                )
        sizes = rows * self._new_row_sizes
        for pool in self.pools:
            pool.expected = int(sizes[pool.tables].sum()) + pool.rounding
        self._note_rare()

    def plan_room(self, commanded: Mapping[int, int], *, binding: bool) -> dict[int, int]:
        """The rows that tables should keep, once they have been trimmed as `commanded`, for the next step to fit.

        Unless the allowance is `binding`, a worker that holds more may fill again the room that it frees: that much
        is on the coordinator's books already.
        """
        before, expected = self._outlook()
        ids = before
        if commanded:
            ids, named = before.copy(), list(commanded)
            ids[named] = list(map(min, before[named].tolist(), commanded.values()))
            expected = self._expected(ids)
        held = self.held - int(self._row_sizes @ (before - ids))
        allowance = self.granted if binding else max(self.granted, held)
        tables = Tables(
            *(ids, self._parts, self._evictable, self._row_sizes, self._new_row_sizes),
            expected=expected,
            asking=self._demand.last() > 0,
            unpaid=self._demand.unpaid(),
            credit=self._credit,
        )
        room = allowance - held - sum(2 * pool.rounding for pool in self.pools)
        dropped = rows_to_drop(tables, room, TIGHT_MARGIN if self.tight else MARGIN)
        if len(losing := dropped.nonzero()[0]):
            self.granted = allowance
        for pool in self.pools:
            pool.planned = int(self._row_sizes[pool.tables] @ (before - ids + dropped)[pool.tables])
        return dict(zip(losing.tolist(), (ids - dropped)[losing].tolist(), strict=True))

    def made_room(self, pool: Pool, before: Sequence[int]) -> None:
        """The pool's tables have just been trimmed from these counts, by this worker's plan or a copy's."""
        made = np.maximum(0, np.subtract(before, self._ids))
        self._demand.pay(made)
        (ids, expected), credit = self._outlook(), self._credit + made
        if self._spills:
            credit -= made * self._index_bytes // self.costs
        self._credit[pool.tables] = np.minimum(credit, affordable(ids + credit, expected))[pool.tables]
        pool.made = int(self._row_sizes @ made)
        self._recycling_until = self._step + WINDOW
        self._note_full(pool)

    def recount(self, ids: Sequence[int]) -> None:
        self._ids = ids
        self._known_outlook = None
        if self._most_replicas > 1:
            sizes = zip(ids, self._row_bytes, self._fixed_bytes, self._pool_of, strict=True)
            self.held = sum([-(-(count * row + fixed) // pool.replicas) for count, row, fixed, pool in sizes])
        elif self._one_size:
            self.held = self._one_size * sum(ids) + self._all_fixed_bytes
        else:
            self.held = sum(map(mul, ids, self._row_bytes), self._all_fixed_bytes)

    def offer(self, pool: Pool) -> int:
        """Set aside a pool's part of the free room, and return it in the bytes that the copies count in."""
        self.agree(pool, 0)
        if self.granted == UNLIMITED:
            self.agree(pool, UNLIMITED)
            return UNLIMITED
        demand = sum(other.demand for other in self.pools)
        part = 0.8 * pool.demand / demand + 0.2 / len(self.pools) if demand else 1 / len(self.pools)
        free = self.granted - self.held
        wanted = pool.expected + round(max(0, free - sum(other.expected for other in self.pools)) * part)
        # The tables without copies have made their room by now, and the pools after this one have yet to.
        left, uncopied = free - self._reserved, [other for other in self.pools if not other.ranks]
        later = self.pools[self.pools.index(pool) + 1 :]
        owed = sum(o.expected for o in uncopied) + sum(max(0, o.expected - o.planned) for o in later)
        paid, others_paid = self._paid_by(pool), sum(map(self._paid_by, uncopied + later))
        own = min(paid, left * paid // max(1, paid + others_paid))
        # What it has just paid comes before old credit, which may have outgrown the room.
        own = max(own, min(paid, pool.made, left - sum(other.made for other in uncopied)))
        if not (paid or others_paid or any(other.planned for other in self.pools)):
            own = left * pool.expected // max(1, pool.expected + owed)
        own = max(own, pool.for_index)
        room = int(max(0, min(wanted, left, max(left - owed, own)) - pool.rounding) * pool.rate)
        self.agree(pool, min(room, UNLIMITED - 1))
        return pool.room

    def agree(self, pool: Pool, room: int) -> None:
        reserved = -(-room // pool.rate) + pool.rounding if 0 < room < UNLIMITED else 0
        self._reserved += reserved - pool.reserved
        pool.room, pool.reserved = room, reserved
        if not self.pools[0].ranks and self.pools[0].made:
            self._pledged = min(self.granted, self.held + self._reserved + self.pools[0].made)
        (self._unbounded.add if room == UNLIMITED else self._unbounded.discard)(pool)
