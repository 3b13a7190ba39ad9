"""When to run the rule, on which counts, and which of its verdicts to act on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from evictd.config import Config
from evictd.job import pressure
from evictd.job.catalog import BlockSize, Catalog, Index, Table
from evictd.job.commands import OVERDUE, Commands, Order
from evictd.job.journal import Journal
from evictd.job.pace import Margin, report_after_ids
from evictd.job.roster import Host, Roster, Stream, Worker
from evictd.job.shards import Shards
from evictd_core.division import cut
from evictd_core.rule import Reason, Rule, Verdict
from evictd_proto.v1 import operator_pb2 as operator

OWING_REST = 1.0
"""Seconds between rounds on a table that stays over its limit because one shard has not trimmed."""
HOST_REST = 0.25
"""Seconds between cuts on one host, for freed pages to show in its figures."""
OBSERVING_REST = 10.0
"""Seconds between decisions on a table when none is carried out."""


@dataclass(eq=False)
class _Scope:
    """What is judged as one: the whole job, or a single rank."""

    worker: Worker | None
    step_round: int = 0
    unchecked: float = 0
    """How far counts may still move before the margin is worked out again."""
    pace: int = 1
    steps_fired: bool = False
    cooling: dict[str, float] = field(default_factory=dict)
    """By TBE, when its cooldown ends."""
    resting: dict[str, float] = field(default_factory=dict)
    """By table, when it may be a victim again."""


class Judge:
    def __init__(
        self,
        config: Config,
        roster: Roster,
        catalog: Catalog,
        shards: Shards,
        commands: Commands,
        journal: Journal,
        wake: Callable[[Stream], None],
    ) -> None:
        self._roster, self._catalog, self._shards = roster, catalog, shards
        self._commands, self._journal, self._wake = commands, journal, wake
        self.partial_tbes: set[str] = set()
        self._job = _Scope(None)
        self._ranks: dict[int, _Scope] = {}
        self._due: dict[_Scope, None] = {}
        self._pressed: dict[Host, None] = {}
        self._relieved_at: dict[str, float] = {}
        self.configure(config, None)

    @property
    def has_work(self) -> bool:
        return bool(self._due or self._pressed)

    def configure(self, config: Config, target: int | None, weights: Mapping[str, int] | None = None) -> None:
        """Take new settings, or a change in who holds what. None is a target that is not known yet."""
        self._config, self._target, self._weights = config, target, weights
        self._rules: dict[bytes, tuple[Rule, Margin]] = {}

    def join(self, worker: Worker, *, replaces: bool) -> None:
        step_round = worker.step // (self._config.every_steps or 1)
        self._ranks.setdefault(worker.rank, _Scope(worker, step_round))
        self._job.step_round = step_round if replaces else max(self._job.step_round, step_round)

    def leave(self, worker: Worker) -> None:
        self._due.pop(self._ranks.pop(worker.rank), None)
        if not worker.host.workers:
            self._pressed.pop(worker.host, None)
            self._relieved_at.pop(worker.host.name, None)

    def rule(self) -> Rule:
        """The rule over the whole job."""
        return self._rule(None)[0]

    def totals(self) -> dict[str, int]:
        return {
            table.name: ids
            for table, ids in zip(self._catalog.tables, self._shards.totals.tolist(), strict=True)
        }

    def note(self, worker: Worker, moved: float = math.inf) -> int:
        """Take in that a worker's counts moved so far. Returns how far they may move before it reports again."""
        scope = self._scope_of(worker)
        scope.unchecked -= moved
        if scope.unchecked < 0:
            ids = self._shards.ids[worker.holding.cells] if scope.worker else self._shards.totals
            margin = self._rule(scope.worker)[1].of(ids)
            if margin < 0:
                self._due[scope] = None
            scope.unchecked = max(0, margin / 4)
            scope.pace = report_after_ids(margin, 1 if scope.worker else self._roster.world_size)
        return scope.pace

    def note_step(self, worker: Worker, previous_step: int) -> None:
        every, scope = self._config.every_steps, self._scope_of(worker)
        if worker.step // every > max(previous_step // every, scope.step_round):
            scope.step_round, scope.steps_fired = worker.step // every, True
            self._due[scope] = None

    def note_host(self, host: Host) -> None:
        if pressure.shortfall(host, self._config) > 0:
            self._pressed[host] = None

    def look_again(self) -> None:
        """A cooldown may have ended, a shard fallen silent or a setting changed, all without a report."""
        for worker in islice(self._roster.workers.values(), None if self._config.scope == "rank" else 1):
            self.note(worker)

    def run(self, now: float, *, paused: bool, over_ceiling: bool) -> None:
        due, pressed = self._due, self._pressed
        self._due, self._pressed = {}, {}
        for scope in due:
            if over_ceiling or not paused:
                self._judge(scope, now, ignore_cooldown=over_ceiling)
            scope.steps_fired = False
        for host in pressed:
            self._relieve(host, now)

    def decide(
        self, decision: operator.Decision, orders: Iterable[Order], now: float, *, dry_run: bool = False
    ) -> bool:
        """Act on a decision, if it leaves any shard something to do."""
        orders = [order for order in orders if len(order.shards)]
        if not orders:
            return False
        self._commands.describe(decision, orders, now)
        if dry_run:
            decision.state = "dry_run"
        elif self._config.observe:
            decision.state = "observed"
            self._journal.decided(decision)
        else:
            for stream in self._commands.issue(decision, orders, now):
                self._wake(stream)
        return True

    def _scope_of(self, worker: Worker) -> _Scope:
        return self._job if self._config.scope == "job" else self._ranks[worker.rank]

    def _rule(self, worker: Worker | None) -> tuple[Rule, Margin]:
        # Ranks with the same tables share a rule.
        key = (
            b"rank" + worker.holding.columns.tobytes() + worker.holding.row_bytes.tobytes() if worker else b""
        )
        if key not in self._rules:
            target = self._target
            if worker:
                tables = [self._catalog.tables[column] for column in worker.holding.columns]
                sizes = zip(tables, worker.holding.row_bytes, worker.holding.fixed_bytes, strict=True)
                rules = [
                    t.rule(self._config, BlockSize(int(row), int(fixed)), whole=False)
                    for t, row, fixed in sizes
                ]
                target = target and target // self._roster.world_size
            else:
                tables = self._catalog.tables
                rules = [
                    t.rule(
                        self._config, BlockSize(t.size.row_bytes, t.size.fixed_bytes * present), whole=True
                    )
                    for t, present in zip(tables, self._shards.present.tolist(), strict=True)
                    if present
                ]
            rule = Rule(rules, target, victims=self._config.victims, weights=self._weights)
            self._rules[key] = rule, Margin(rule, [table.name for table in tables])
        return self._rules[key]

    def _shards_in(self, scope: _Scope) -> Mapping[Table, Index]:
        if scope.worker:
            shards, columns = scope.worker.holding.at
            return {self._catalog.tables[column]: shards[n : n + 1] for n, column in enumerate(columns)}
        every_shard = np.arange(self._roster.world_size)
        return {table: every_shard[: table.definition.shards] for table in self._catalog.tables}

    def _judge(self, scope: _Scope, now: float, *, ignore_cooldown: bool) -> None:
        rule, shards = self._rule(scope.worker)[0], self._shards_in(scope)
        if scope.worker or self._commands.pending:
            ids = {table.name: self._shards.expected(table, held) for table, held in shards.items()}
        else:
            ids = self.totals()
        verdicts = rule.decide(ids)
        if scope.steps_fired and not rule.exhausted(ids):
            verdicts = self._with_step_trigger(scope, rule, ids, verdicts)
        for verdict in verdicts:
            # With tables of the TBE still unseen, one that seems to be over its limit may have room.
            unseen = self._roster.missing and not scope.worker and verdict.tbe in self.partial_tbes
            if unseen or (now < scope.cooling.get(verdict.tbe, 0) and not ignore_cooldown):
                continue
            orders = []
            for name, keep in verdict.keep.items():
                if now < scope.resting.get(name, 0):
                    continue
                table = self._catalog.by_name[name]
                orders.append(self._commands.divide(table, keep, shards[table], now))
                if self._config.observe:
                    scope.resting[name] = now + OBSERVING_REST
                elif len(orders[-1].shards) and self._shards.owed_part[shards[table], table.column].any():
                    scope.resting[name] = now + OWING_REST
            decision = operator.Decision(
                tbe=verdict.tbe,
                reasons=verdict.reasons,
                cause=f"rank {scope.worker.rank}: {verdict.cause}" if scope.worker else verdict.cause,
                counts={table.name: ids[table.name] for table in rule.tbes[verdict.tbe]},
            )
            if self.decide(decision, orders, now):
                scope.cooling[verdict.tbe] = now + self._config.cooldown

    def _with_step_trigger(
        self, scope: _Scope, rule: Rule, ids: dict[str, int], fired: list[Verdict]
    ) -> list[Verdict]:
        """Every table over its keep limit goes, which takes in the victims of any other trigger."""
        shares, others = rule.shares(ids), {verdict.tbe: verdict for verdict in fired}
        cause = f"step {scope.step_round * self._config.every_steps:,}"
        verdicts = []
        for tbe, tables in rule.tbes.items():
            other = others.get(tbe)
            verdicts.append(
                Verdict(
                    tbe=tbe,
                    reasons=(*other.reasons, Reason.STEPS) if other else (Reason.STEPS,),
                    cause=f"{other.cause}; {cause}" if other else cause,
                    keep=rule.trim(tables, ids, shares),
                )
            )
        return verdicts

    def _relieve(self, host: Host, now: float) -> None:
        """Cut the tables on a host in proportion to their bytes."""
        shortfall = pressure.shortfall(host, self._config)
        since_last = now - self._relieved_at.get(host.name, -np.inf)
        workers = host.workers.values()
        # Until the last cut is acknowledged, the host's figures do not show it.
        unfinished = since_last < OVERDUE and any(
            self._shards.command_id[w.holding.at].any() for w in workers
        )
        if (
            shortfall <= 0
            or unfinished
            or since_last < (OBSERVING_REST if self._config.observe else HOST_REST)
        ):
            return
        ids: dict[tuple[Table, int], int] = {}
        held_bytes = 0
        for worker in workers:
            for shard, column, row_bytes in zip(*worker.holding.at, worker.holding.row_bytes, strict=True):
                table = self._catalog.tables[column]
                if table.definition.evictable:
                    ids[table, shard] = int(self._shards.ids[shard, column])
                    held_bytes += ids[table, shard] * int(row_bytes)
        limits: defaultdict[str, defaultdict[Table, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
        for (table, shard), limit in cut(ids, held_bytes, shortfall).items():
            limits[table.definition.tbe][table][shard] = limit
        for tbe, tables in limits.items():
            cause = pressure.describe_pressure(host, self._config)
            decision = operator.Decision(tbe=tbe, reasons=[Reason.HOST_PRESSURE], cause=cause)
            orders = []
            for table, by_shard in tables.items():
                decision.counts[table.name] = total = int(self._shards.totals[table.column])
                keep = total - sum(ids[table, shard] - limit for shard, limit in by_shard.items())
                shards, kept = np.array(list(by_shard), np.intp), np.array(list(by_shard.values()), np.int64)
                orders.append(self._commands.order(table, keep, shards, kept, now))
            if self.decide(decision, orders, now):
                self._relieved_at[host.name] = now
