"""Promise 8 (c): what to do about a host that is short of memory.

    fine ─► waiting ─► cutting ─► fine
                 └───► incurable ─► fine

Growth stops as soon as a host is short. Its tables are cut only for the part of the shortfall that has outlasted
the grace period, only if the cut would cure it, and never below the floor of the episode. A cut is withdrawn
when the host is fine again. An episode lasts until the host has ample room for all that it held, so a slow leak
cannot drain the tables by one small cure after another. Tables that have grown into the shortage pay for it first.
Memory that a checkpoint's copy of the tables holds stops growth like any other, but no row is cut for it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from evictd.job.budget import Budget
from evictd.job.catalog import Catalog, JobTable
from evictd.job.commands import OBSERVING_REST, Commands, Order, Proviso
from evictd.job.hosts import Host
from evictd.job.journal import Journal
from evictd.job.roster import Worker
from evictd.job.shards import Shards
from evictd.job.splitting import Floats
from evictd_core.division import Counts
from evictd_core.rule import Reason
from evictd_proto.v1 import operator_pb2 as operator

CUT_MARGIN = 0.1
"""A cut frees this fraction of the rows beyond its shortfall, so that the next one is not due at once."""
_NEAR = 0.15
"""The part of a host's memory before a shortage in which growth is held against a table."""
_FLICKER = 0.25
"""Of `min_free`."""


class State(StrEnum):
    FINE = ""
    WAITING = "waiting"
    CUTTING = "cutting"
    INCURABLE = "incurable"


@dataclass
class _Episode:
    table_bytes: int
    """The most that the host's tables have held in it."""
    state: State = State.FINE
    floors: dict[Worker, Counts] = field(default_factory=dict)
    cuts: list[int] = field(default_factory=list)
    """The IDs of its latest decisions."""
    has_cut: bool = False
    resting_until: float = 0.0
    since: float = 0.0
    """When it came into its present state."""


class Pressure:
    def __init__(
        self, budget: Budget, catalog: Catalog, shards: Shards, commands: Commands, journal: Journal
    ) -> None:
        self._budget, self._catalog, self._shards = budget, catalog, shards
        self._commands, self._journal = commands, journal
        self._episodes: dict[Host, _Episode] = {}
        self._levels: dict[Host, dict[Worker, Counts]] = {}
        """What each table held when its host came near a shortage, or what the last cut left it."""
        self.due: dict[Host, None] = {}

    def state(self, host: Host) -> State:
        episode = self._episodes.get(host)
        return episode.state if episode else State.FINE

    def stops_growth(self, host: Host) -> bool:
        """Tables that live at their host's limit grow back to it after each cut, and cross it by a hair.

        What else the host holds flickers by more than that, so they grow on until the shortfall is clearly theirs.
        """
        state = self.state(host)
        if state is State.WAITING:
            return not (self._episodes[host].has_cut and host.shortfall < _FLICKER * host.min_free)
        return state is State.INCURABLE

    def is_stuck(self, host: Host, now: float) -> bool:
        """Whether a host that stops growth does so for longer than any dip, so that its trainers should be told."""
        episode = self._episodes[host]
        return episode.state is State.INCURABLE or now - episode.since > self._budget.config.pressure_grace

    def note(self, host: Host) -> None:
        """A fresh reading has come. Nothing is ever decided on an old one."""
        shortfall = host.shortfall
        if shortfall > 0 or host in self._episodes:
            self.due[host] = None
        elif shortfall < -_NEAR * host.total:
            self._levels.pop(host, None)
        elif host not in self._levels:
            self._levels[host] = {
                worker: self._shards.ids[worker.assignment.at] for worker in host.workers.values()
            }

    def leave(self, worker: Worker, host: Host) -> None:
        if episode := self._episodes.get(host):
            self._withdraw(episode)
            episode.floors.pop(worker, None)
        self._levels.get(host, {}).pop(worker, None)
        if not host.workers:
            self._levels.pop(host, None)
            self._episodes.pop(host, None)
            self.due.pop(host, None)

    def look_again(self) -> None:
        """A rank that has fallen silent cannot say whether the cause still holds."""
        for host, episode in self._episodes.items():
            if episode.cuts and not all(worker.live for worker in host.workers.values()):
                self._withdraw(episode)

    def run(self, now: float) -> bool:
        """Returns whether any host has changed its state."""
        due, self.due, changed = self.due, {}, False
        for host in due:
            episode = self._episodes.setdefault(host, _Episode(host.table_bytes))
            state = self._next_state(host, episode, now)
            if state is not episode.state:
                self._announce(host, episode.state, state)
                episode.state, episode.since, changed = state, now, True
            if state is not State.FINE:
                episode.table_bytes = max(episode.table_bytes, host.table_bytes)
            elif self._has_ample_room(host, episode):
                del self._episodes[host]
        return changed

    def _has_ample_room(self, host: Host, episode: _Episode) -> bool:
        """During an eviction, a reading shows as free what the counts still have, so it is no evidence."""
        return host.table_bytes - host.shortfall >= episode.table_bytes * (1 + CUT_MARGIN) and not any(
            worker.live and self._commands.awaits(worker) for worker in host.workers.values()
        )

    def _next_state(self, host: Host, episode: _Episode, now: float) -> State:
        config, workers = self._budget.config, host.workers.values()
        if host.shortfall <= 0:
            self._withdraw(episode)
            return State.FINE
        for worker in workers:
            floor = np.ceil(self._shards.ids[worker.assignment.at] * config.pressure_floor).astype(np.int64)
            episode.floors[worker] = np.maximum(floor, episode.floors.get(worker, 0))
        if host.is_short_for_copies:
            self._withdraw(episode)
            return State.WAITING
        if now < episode.resting_until or any(self._commands.relief_is_coming(now, w) for w in workers):
            return State.CUTTING
        shortfall = host.lasting_shortfall(since=now - config.pressure_grace)
        if shortfall <= 0:
            # A cut that is out is for a shortfall that has not lasted; a later one will ask for less.
            self._withdraw(episode)
            return State.WAITING
        passing, shortfall = host.shortfall - shortfall, shortfall - sum(map(self._relief, workers))
        if shortfall <= 0 or self._awaits_a_rank(host, episode, now):
            return State.WAITING
        if limits := self._plan_cut(host, episode, shortfall, now):
            if passing > 0 and not self._plan_cut(host, episode, shortfall + passing, now):
                return State.WAITING  # until the rest has passed, or has lasted and made it incurable
            self._cut(host, episode, limits, now)
            self._levels[host], episode.has_cut = limits, True
            return State.CUTTING
        return State.INCURABLE

    def _awaits_a_rank(self, host: Host, episode: _Episode, now: float) -> bool:
        """Heartbeats can be longer than the grace period, and a rank that has yet to report may hold a copy."""
        if episode.state is not State.WAITING or host.overbooked > 0:
            return False
        began = min(episode.since, now - self._budget.config.pressure_grace)
        return any(worker.live and worker.heard_at < began for worker in host.workers.values())

    def _relief(self, worker: Worker) -> int:
        """The bytes that a worker has been asked to free, or that one of its copies says it has freed."""
        own = worker.assignment
        return worker.bytes - int(own.row_bytes @ self._commands.once_obeyed(own.at) + own.fixed_bytes.sum())

    def _plan_cut(self, host: Host, episode: _Episode, shortfall: int, now: float) -> dict[Worker, Counts]:
        """The IDs that each worker's tables keep, or nothing if no cut can cure the shortfall.

        Every shard gives the same fraction of what it has lately grown by or, if that is too little, of all that it
        has above its floor. One that cannot be asked, because its rank is silent or has yet to obey, is not made up
        for by the others.
        """
        levels, held, spare, grown = self._levels.get(host, {}), {}, {}, {}
        for worker in host.workers.values():
            held[worker] = ids = (
                self._commands.once_obeyed(worker.assignment.at) * worker.assignment.evictable
            )
            spare[worker] = np.maximum(0, ids - episode.floors[worker])
            grown[worker] = np.clip(ids - levels.get(worker, ids), 0, spare[worker])
        source = grown if _bytes_of(grown) >= shortfall else spare
        fraction = min(1.0, (shortfall + CUT_MARGIN * _bytes_of(held)) / max(1.0, _bytes_of(source)))
        freed = {
            worker: np.ceil(ids * fraction) * (self._commands.ready(worker.assignment.at, now) & worker.live)
            for worker, ids in source.items()
        }
        if _bytes_of(freed) < shortfall:
            return {}
        return {w: self._shards.ids[w.assignment.at] - ids.astype(np.int64) for w, ids in freed.items()}

    def _cut(self, host: Host, episode: _Episode, limits: dict[Worker, Counts], now: float) -> None:
        by_tbe: defaultdict[str, defaultdict[JobTable, dict[int, int]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for worker, kept in limits.items():
            for shard, column, limit in zip(*worker.assignment.at, kept.tolist(), strict=True):
                if limit < self._shards.ids[shard, column]:
                    table = self._catalog.tables[column]
                    by_tbe[table.definition.tbe][table][shard] = limit
        proviso = Proviso(frozenset(host.workers), 0 if host.overbooked > 0 else host.min_free)
        episode.cuts = [cut for cut in episode.cuts if self._commands.standing(cut)]
        for tbe, tables in by_tbe.items():
            decision = operator.Decision(
                tbe=tbe, reasons=[Reason.HOST_PRESSURE], cause=host.describe_shortfall()
            )
            orders = []
            for table, by_shard in tables.items():
                shards, kept = np.array(list(by_shard), np.intp), np.array(list(by_shard.values()), np.int64)
                decision.counts[table.name] = total = int(self._shards.totals[table.column])
                freed = int((self._shards.ids[shards, table.column] - kept).sum())
                orders.append(Order(table, total - freed, shards, kept))
            self._commands.decide(decision, orders, now, proviso=proviso)
            episode.cuts.append(decision.id)
        if self._budget.config.observe:
            episode.resting_until = now + OBSERVING_REST

    def _withdraw(self, episode: _Episode) -> None:
        while episode.cuts:
            self._commands.withdraw(episode.cuts.pop())

    def _announce(self, host: Host, before: State, after: State) -> None:
        if after is State.INCURABLE:
            self._journal.warn("host_pressure_incurable", host=host.name, cause=host.describe_shortfall())
        elif after is State.WAITING and before is State.FINE:
            self._journal.warn("host_short", host=host.name, cause=host.describe_shortfall())
        elif after is State.FINE and before is not State.CUTTING:
            self._journal.info("host_recovered", host=host.name)


def _bytes_of(rows: Mapping[Worker, Floats]) -> float:
    return sum(float(worker.assignment.row_bytes @ ids) for worker, ids in rows.items())
