"""When to run the rule, on which counts, and which of its verdicts to act on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from evictd.job.budget import Budget, Scope
from evictd.job.catalog import Catalog, Index, JobTable
from evictd.job.commands import OBSERVING_REST, Commands
from evictd.job.roster import Roster, Worker
from evictd_core.rule import Reason, Rule, Verdict
from evictd_proto.v1 import operator_pb2 as operator

OWING_REST = 1.0
"""Seconds between rounds on a table that stays over its limit because one shard has not trimmed."""


@dataclass(eq=False)
class _Timers:
    step_round: int = 0
    steps_fired: bool = False
    cooling: dict[str, float] = field(default_factory=dict)
    """By TBE, when its cooldown ends."""
    resting: dict[str, float] = field(default_factory=dict)
    """By table, when it may be a victim again."""


class Triggers:
    def __init__(self, budget: Budget, roster: Roster, catalog: Catalog, commands: Commands) -> None:
        self._budget, self._roster, self._catalog, self._commands = budget, roster, catalog, commands
        self._timers: dict[Scope, _Timers] = {None: _Timers()}
        self._issued: dict[int, Scope] = {}
        """Decisions that may still be out, by ID."""
        self.due: dict[Scope, None] = {}

    def join(self, worker: Worker, step: int, *, replaces: bool) -> None:
        step_round, job = step // (self._budget.config.every_steps or 1), self._timers[None]
        self._timers.setdefault(worker, _Timers(step_round))
        job.step_round = step_round if replaces else max(job.step_round, step_round)

    def leave(self, worker: Worker) -> None:
        del self._timers[worker]
        self.due.pop(worker, None)

    def may_have_fired(self, scope: Scope) -> None:
        self.due[scope] = None

    def note_step(self, worker: Worker, previous_step: int) -> None:
        every, scope = self._budget.config.every_steps, self._budget.scope_of(worker)
        timers = self._timers[scope]
        if worker.step // every > max(previous_step // every, timers.step_round):
            timers.step_round, timers.steps_fired = worker.step // every, True
            self.due[scope] = None

    def run(self, now: float) -> None:
        due, self.due = self.due, {}
        budget = self._budget
        over_ceiling = self._roster.held > budget.ceiling
        self._issued = {id_: scope for id_, scope in self._issued.items() if self._commands.standing(id_)}
        for scope in due:
            if not budget.held_back and (over_ceiling or not budget.overrides.paused):
                self._judge(scope, now, ignore_cooldown=over_ceiling)
            self._timers[scope].steps_fired = False

    def reconsider(self) -> None:
        """New settings may have raised a keep limit, and then a command for the old one is withdrawn."""
        for decision_id, scope in self._issued.items():
            if decision := self._commands.standing(decision_id):
                rule = self._budget.rule(scope)
                shares = rule.shares(self._counts(scope))
                for name, victim in decision.victims.items():
                    limit = rule.keep_limit(rule.tables[name], shares[name]) if name in shares else None
                    if limit is None or limit > victim.keep:
                        self._commands.withdraw(decision_id)

    def _shards_in(self, scope: Scope) -> Mapping[JobTable, Index]:
        if scope:
            shards, columns = scope.assignment.at
            return {self._catalog.tables[column]: shards[n : n + 1] for n, column in enumerate(columns)}
        every_shard = np.arange(self._roster.world_size)
        return {table: every_shard[: table.definition.shards] for table in self._catalog.tables}

    def _counts(self, scope: Scope) -> dict[str, int]:
        if not (scope or self._commands.pending):
            return self._budget.totals()
        return {t.name: self._commands.expected(t, shards) for t, shards in self._shards_in(scope).items()}

    def _judge(self, scope: Scope, now: float, *, ignore_cooldown: bool) -> None:
        rule, ids, timers = self._budget.rule(scope), self._counts(scope), self._timers[scope]
        verdicts = rule.decide(ids)
        if timers.steps_fired and not rule.exhausted(ids):
            verdicts = _with_steps(rule, ids, verdicts, timers.step_round * self._budget.config.every_steps)
        for verdict in verdicts:
            # With tables of the TBE still unseen, one that seems to be over its limit may have room.
            unseen = self._roster.missing and not scope and verdict.tbe in self._catalog.partial_tbes
            if not unseen and (ignore_cooldown or now >= timers.cooling.get(verdict.tbe, 0)):
                self._act(
                    scope, verdict, {table.name: ids[table.name] for table in rule.tbes[verdict.tbe]}, now
                )

    def _act(self, scope: Scope, verdict: Verdict, counts: Mapping[str, int], now: float) -> None:
        config, timers, shards = self._budget.config, self._timers[scope], self._shards_in(scope)
        orders = []
        for name, keep in verdict.keep.items():
            if now < timers.resting.get(name, 0):
                continue
            table = self._catalog.by_name[name]
            orders.append(self._commands.divide(table, keep, shards[table], now))
            if config.observe:
                timers.resting[name] = now + OBSERVING_REST
            elif len(orders[-1].shards) and self._commands.is_owed(table, shards[table]):
                timers.resting[name] = now + OWING_REST
        cause = f"rank {scope.rank}: {verdict.cause}" if scope else verdict.cause
        decision = operator.Decision(tbe=verdict.tbe, reasons=verdict.reasons, cause=cause, counts=counts)
        if self._commands.decide(decision, orders, now):
            timers.cooling[verdict.tbe] = now + config.cooldown
            self._issued[decision.id] = scope


def _with_steps(rule: Rule, ids: dict[str, int], fired: list[Verdict], step: int) -> list[Verdict]:
    """Every table over its keep limit goes, which takes in the victims of any other trigger."""
    shares, others = rule.shares(ids), {verdict.tbe: verdict for verdict in fired}
    verdicts = []
    for tbe, tables in rule.tbes.items():
        other = others.get(tbe)
        verdicts.append(
            Verdict(
                tbe=tbe,
                reasons=(*other.reasons, Reason.STEPS) if other else (Reason.STEPS,),
                cause=f"{other.cause}; step {step:,}" if other else f"step {step:,}",
                keep=rule.trim(tables, ids, shares),
            )
        )
    return verdicts
