"""The worker as a state machine.

One side faces the coordinator: `connect`, `receive`, `poll` and `disconnect`. The other faces training:
`admit` and `step`. A step may have to wait for other ranks or for an eviction, and then it is a generator
that yields those two requests; a shell answers them without holding up the first side.

Reports carry the counts as of the last finished step, never those of a step under way.
"""

import math
from collections.abc import Collection, Generator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from evictd_core.timing import silence
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker.agent.allowance import UNLIMITED, Allowance, Pool
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.evictions import LOCAL, Evictions
from evictd_worker.agent.stats import Measures, Stats
from evictd_worker.stores import Steering

_FIRST_PACE = pb.Pace(report_after_ids=1, min_interval_ms=1000, heartbeat_ms=1000, stats_interval_ms=1000)
_LEAST_GAP = 0.001
"""Seconds between any two reports, which keeps the fastest loop under the coordinator's rate limit."""
_NONE = UNLIMITED
"""No command, or no limit: it loses every comparison for the smallest."""
_OWN_TURN = _NONE - 1
"""A worker makes room by itself after its commands, which may make enough."""


class Agree(NamedTuple):
    """Answer with the smallest of each value among these ranks."""

    ranks: tuple[int, ...]
    values: list[int]


class Evict(NamedTuple):
    """Trim these tables. Answer with the counts of all tables, and what went wrong or an empty text."""

    keep: dict[str, int]
    command_id: int


Step = Generator[Agree | Evict, Any, None]


class WorkerMachine:
    def __init__(
        self,
        declaration: Declaration,
        ids: Sequence[int],
        *,
        offline_limit: int | None = None,
        steerable: Collection[str] = (),
    ) -> None:
        self.declaration = declaration
        self.allowance = Allowance(declaration.specs, ids, offline_limit)
        if offline_limit is not None:
            self.allowance.set_parts(declaration.own_parts(offline_limit, ids))
        self.admit = self.allowance.admit
        self.steps = 0
        self.has_grant = False
        """Whether any coordinator has ever answered with an allowance."""
        self._names = [spec.name for spec in declaration.specs]
        self._has_copies = any(pool.ranks for pool in self.allowance.pools)
        self.steering, self._steered = Steering(), (False, False)
        # Copies hear of a new setting at different steps, and so go by none.
        alone = [spec for spec in declaration.specs if not (spec.placement and spec.placement.copies > 1)]
        self._steerable = frozenset(spec.name for spec in alone if spec.evictable).intersection(steerable)
        self._own_rule = declaration.own_rule(ids)
        self._evictions = Evictions()
        self._ids = list(ids)
        self._evicting = False
        self._full_since = 0.0
        self._stats = Stats(self._names)
        self.wants_stats = self._stats.is_due
        self._leaving = self._stats_hurry = False
        self._stats_taken_at = -math.inf
        self._set_pace(_FIRST_PACE)
        self.disconnect()

    # The coordinator's side

    def connect(self) -> None:
        self.disconnect()
        self._connected = True

    def disconnect(self) -> None:
        self._connected = self._said_hello = self.answered = self._refused = self._firm = self._binding = (
            False
        )
        self._urgent = self._worth_reporting = False
        self._grant_serial = 0
        self._sent_at = self._heard_at = -math.inf
        self._sent_ids: list[int] = []
        self._sent_total = self._sent_limit = self._sent_room = self._sent_needs = 0
        self._evictions.forget_stream()
        self._stats.due_at = math.inf

    def leave(self) -> None:
        """Make the next report the last."""
        self._leaving = self._urgent = True

    def receive(self, response: pb.AttachResponse, now: float) -> None:
        self.answered, self._heard_at = True, now
        kind = response.WhichOneof("kind")
        if kind == "grant":
            grant = response.grant
            self.allowance.grant(UNLIMITED if grant.unlimited else grant.allowance_bytes)
            self._grant_serial, self.has_grant, self._urgent = grant.serial, True, True
            self._refused = (self._refused or grant.refused) and self.allowance.needs > 0
            self._firm, self._binding = grant.firm, grant.binding
            if len(grant.part_ids) == len(self._names):
                self.allowance.set_parts(grant.part_ids[:])
        elif kind == "pace":
            self._set_pace(response.pace)
            if self._stats.due_at == math.inf:  # stats are dear to take in, so ranks spread theirs out
                turn = (self.declaration.rank + 1) / self.declaration.world_size
                self._stats.due_at = now + turn * self._stats_interval
            self._weigh_news()
        elif kind == "command":
            command = response.command
            for table, keep in zip(command.tables, command.keep_ids, strict=True):
                self._evictions.receive(command.id, table, keep, command.while_free_below)

    @property
    def next_due(self) -> float:
        """When `poll` next has a message."""
        if not self._connected:
            return math.inf
        if not self._said_hello:
            # Counts from before an eviction that is under way would earn a second command.
            return math.inf if self._evicting else -math.inf
        if self._urgent or (self._evictions.any_unanswered and self._has_evictions_to_send):
            return self._sent_at + _LEAST_GAP
        return self._sent_at + (self._min_interval if self._worth_reporting else self._heartbeat)

    def poll(self, now: float) -> pb.AttachRequest | None:
        if now < self.next_due:
            return None
        request = pb.AttachRequest()
        if self._said_hello:
            self._fill(request.report, now)
            request.report.goodbye = self._leaving
            self._connected = not self._leaving
        else:
            request.hello.CopyFrom(self.declaration.hello())
            request.hello.last_command_id = self._evictions.highest_id
            self._fill(request.hello.report, now)
            self._said_hello, self._urgent = True, self._leaving
        return request

    # Training's side

    def start(self, ids: Sequence[int]) -> Step:
        """Run once before training, so that copies have room for their first step."""
        self.allowance.recount(ids)
        for pool in self.allowance.pools:
            if pool.ranks:
                negated = yield Agree(pool.ranks, (-self.allowance.costs[pool.tables]).tolist())
                self.allowance.set_costs(pool, [-cost for cost in negated])
                (room,) = yield Agree(pool.ranks, [self.allowance.offer(pool)])
                self.allowance.agree(pool, room)

    @property
    def wants_free_bytes(self) -> bool:
        """Whether the next step has a command that holds only while the host is short of memory."""
        return self._evictions.any_queued and self._evictions.any_conditional

    def step(self, ids: list[int], now: float, free_bytes: int | None = None) -> Step | None:
        """`ids` are the counts at the end of a training step. The list is the machine's from here on.

        Returns what is left to do, or None if the step is finished, as most are.
        """
        allowance = self.allowance
        if not allowance.shortfall:
            self._full_since, self._refused = now, False
        allowance.end_step(ids)
        if self._tight or self._for_loss or any(self._steered):
            self._steer(now)
        local = {}
        if allowance.is_full or (self._binding and allowance.held > allowance.granted):
            local = self._make_room(now, free_bytes)
        if not (self.has_grant or self.answered):
            self._apply_own_rule(ids, local)
        if local or self._has_copies or self._evictions.any_queued:
            return self._evict_and_finish(ids, local, free_bytes)
        self._finish(ids)
        return None

    def note_room_made(self, freed: Mapping[str, int], ids: Sequence[int]) -> None:
        """Tables spilled or swapped these rows within the step that now ends. It is told as a local eviction."""
        if freed:
            by_number = {number: freed[name] for number, name in enumerate(self._names) if name in freed}
            self._evictions.carried_out(LOCAL, by_number, ids, "")

    def take_stats(self, measures: Measures, now: float) -> None:
        """Give it the first before training starts."""
        self._stats.take(measures, now + self._stats_interval if self.answered else math.inf)
        self._urgent |= self._stats_hurry
        self._stats_hurry, self._stats_taken_at = False, now

    def _evict_and_finish(self, ids: list[int], local: dict[int, int], free_bytes: int | None) -> Step:
        try:
            for pool in self.allowance.pools:
                yield from self._settle(pool, ids, local, free_bytes)
            if free_bytes is not None:
                self._evictions.decline(free_bytes, ids)
        finally:
            self._finish(ids)

    def _finish(self, ids: list[int]) -> None:
        self._ids, self._evicting = ids, False
        self.steps += 1
        if self._every_steps and self.steps % self._every_steps == 0:
            self._urgent = True
        if self._stats_every_steps and self.steps % self._stats_every_steps == 0 and self.answered:
            self._stats_hurry = True
            self._stats.due_at = min(self._stats.due_at, self._stats_taken_at + self._min_stats_interval)
        self._weigh_news()

    def _settle(self, pool: Pool, ids: list[int], local: dict[int, int], free_bytes: int | None) -> Step:
        """Carry out a pool's evictions, oldest first. What any copy has been told, all copies do now."""
        wants_local = not local.keys().isdisjoint(pool.tables)
        while True:
            command_id = self._evictions.oldest(pool.tables, free_bytes) or (
                _OWN_TURN if wants_local else _NONE
            )
            if pool.ranks:
                command_id, room = yield Agree(pool.ranks, [command_id, self.allowance.offer(pool)])
                self.allowance.agree(pool, room)
            if command_id == _NONE:
                return
            self._evicting = True
            if command_id == _OWN_TURN:
                command_id, wants_local = LOCAL, False
            known = local if command_id == LOCAL else self._evictions.keeps(free_bytes, command_id)
            limits = list(map(known.get, pool.tables, repeat(_NONE)))
            if pool.ranks:
                limits = yield Agree(pool.ranks, limits)
            keep = {table: limit for table, limit in zip(pool.tables, limits, strict=True) if limit != _NONE}
            before, error = list(ids), ""
            if over := {self._names[table]: limit for table, limit in keep.items() if ids[table] > limit}:
                ids[:], error = yield Evict(over, command_id)
                self.allowance.recount(ids)
                if command_id == LOCAL:
                    self.allowance.made_room(pool, before)
                    self._worth_reporting = True
                if self._stats_after_eviction and self.answered:
                    self._stats.due_at = -math.inf  # the rows that the last scores told of are gone
            freed = {table: before[table] - ids[table] if before[table] > ids[table] else 0 for table in keep}
            self._evictions.carried_out(command_id, freed, ids, error)
            self._refused = False

    def _may_make_room(self, now: float) -> bool:
        """A full worker asks first. It evicts by itself once it knows that no more is to be had, or cannot ask."""
        cut_off = not self.answered or now - max(self._heard_at, self._full_since) > silence(self._heartbeat)
        return self._firm or self._refused or cut_off

    def _make_room(self, now: float, free_bytes: int | None) -> dict[int, int]:
        self.allowance.expect()
        if not self._may_make_room(now):
            return {}
        return self.allowance.plan_room(self._evictions.keeps(free_bytes), binding=self._binding)

    def _steer(self, now: float) -> None:
        swaps, _ = steered = self._tight and self._may_make_room(now), self._for_loss
        if steered != self._steered:
            self._steered, nothing = steered, frozenset[str]()
            # One that spills admits every ID as it is.
            swapping = (
                self._steerable - {spec.spill_of for spec in self.declaration.specs} if swaps else nothing
            )
            self.steering = Steering(swapping, self._steerable if self._for_loss else nothing)
            self.allowance.set_swapping([name in swapping for name in self._names])

    def _apply_own_rule(self, ids: list[int], keep: dict[int, int]) -> None:
        for verdict in self._own_rule.decide(dict(zip(self._names, ids, strict=True))):
            for name, limit in verdict.keep.items():
                number = self._names.index(name)
                keep[number] = min(limit, keep.get(number, limit))

    # Reports

    def _set_pace(self, pace: pb.Pace) -> None:
        self._report_after_ids, self._every_steps = pace.report_after_ids, pace.every_steps
        self._min_interval, self._heartbeat = pace.min_interval_ms / 1000, pace.heartbeat_ms / 1000
        self._stats_interval, self.wants_scores = pace.stats_interval_ms / 1000, pace.wants_scores
        self._stats_after_eviction, self._stats_every_steps = (
            pace.stats_after_eviction,
            pace.stats_every_steps,
        )
        self._min_stats_interval = pace.min_stats_interval_ms / 1000
        self._tight = self.allowance.tight = pace.tight
        self._for_loss = pace.for_loss

    @property
    def _has_evictions_to_send(self) -> bool:
        """An eviction is reported only together with the counts that follow it."""
        return self._evictions.any_unsent and self.answered and not self._evicting

    def _weigh_news(self) -> None:
        if not self._said_hello:
            return
        allowance = self.allowance
        needs = allowance.shortfall and allowance.needs
        running_low = 2 * (allowance.granted - allowance.held) < self._sent_room > 0
        gave_back = allowance.granted < self._sent_limit and allowance.limit < self._sent_limit
        if running_low or gave_back or bool(needs) != bool(self._sent_needs):
            self._urgent = True
        elif not self._worth_reporting:
            # Rises and falls that cancel out wait for the heartbeat; adding them apart would cost every step.
            moved = abs(sum(self._ids) - self._sent_total) or self._ids != self._sent_ids
            self._worth_reporting = needs > 0 or moved >= self._report_after_ids

    def _fill(self, report: pb.Report, now: float) -> None:
        allowance = self.allowance
        report.step, report.grant_serial = self.steps, self._grant_serial
        report.demand_bytes = allowance.demand
        report.needs_bytes = self._sent_needs = allowance.needs
        if self.has_grant and allowance.binds:
            report.allowance_bytes = allowance.limit
        if self._ids != self._sent_ids:
            report.ids.extend(self._ids)
        if self._has_evictions_to_send:
            report.evictions.extend(self._evictions.take_unsent())
        if self.answered:
            self._stats.fill(report)
        self._sent_ids, self._sent_at, self._sent_limit = self._ids, now, allowance.limit
        self._sent_total = sum(self._ids)
        self._sent_room = max(0, allowance.granted - allowance.held)
        self._urgent = self._worth_reporting = False
