"""How often workers report: rarely far from a trigger, promptly near one, and never more than one core takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from evictd.job.budget import Budget, Scope
from evictd.job.catalog import Catalog
from evictd.job.roster import Roster, Worker
from evictd.job.shards import Shards
from evictd.job.streams import Streams
from evictd_core.division import Counts
from evictd_core.rule import FLOOR_DIVISOR, Rule
from evictd_proto.v1 import coordinator_pb2 as pb

_FAR = 2**40
_FEW = 64
"""So many workers may all send their stats at once."""


@dataclass(slots=True)
class _Distance:
    """From one scope's counts to its nearest trigger."""

    unchecked: float = 0
    """How far counts may still move before the margin is worked out again."""
    pace: int = 1


class Pacer:
    def __init__(
        self,
        budget: Budget,
        roster: Roster,
        catalog: Catalog,
        shards: Shards,
        streams: Streams,
        may_have_fired: Callable[[Scope], None],
    ) -> None:
        self._budget, self._roster, self._catalog, self._shards = budget, roster, catalog, shards
        self._streams, self._may_have_fired = streams, may_have_fired
        self._distances: dict[Scope, _Distance] = {None: _Distance()}
        self._margins: dict[Rule, Margin] = {}
        self._paces: dict[Worker, int] = {}
        self._unsent: set[Worker] = set()
        self._stats_every_steps, self._min_stats_interval = 0, 0.0

    def join(self, worker: Worker) -> None:
        self._distances[worker] = _Distance()
        self._paces.pop(worker, None)
        self.note(worker)

    def leave(self, worker: Worker) -> None:
        del self._distances[worker]
        self._paces.pop(worker, None)
        self._unsent.discard(worker)

    def note(self, worker: Worker, moved: float = math.inf) -> None:
        """Take in that a worker's counts moved so far, and change its pace if that calls for it."""
        scope = self._budget.scope_of(worker)
        distance = self._distances[scope]
        distance.unchecked -= moved
        if distance.unchecked < 0:
            self._measure(scope)
        if self._paces.get(worker) != distance.pace:
            self._paces[worker] = distance.pace
            self._unsent.add(worker)
            self._streams.wake(worker.stream)

    def look_again(self) -> None:
        """A cooldown may have ended, a shard fallen silent or a setting changed, all without a report."""
        for worker in islice(
            self._roster.workers.values(), None if self._budget.config.scope == "rank" else 1
        ):
            self._measure(self._budget.scope_of(worker))

    def forget_rules(self) -> None:
        self._margins.clear()

    def forget_paces(self) -> None:
        """Have each worker's next report answered with a pace, which carries some of the settings."""
        self._paces.clear()

    def hurry_stats(self, every_steps: int, min_interval: float) -> None:
        if (every_steps, min_interval) != (self._stats_every_steps, self._min_stats_interval):
            self._stats_every_steps, self._min_stats_interval = every_steps, min_interval
            self.forget_paces()

    def next_message(self, worker: Worker) -> pb.AttachResponse | None:
        if worker not in self._unsent:
            return None
        self._unsent.remove(worker)
        config, timing, ranks = self._budget.config, self._roster.timing, self._roster.world_size
        wants_scores = config.split == "adaptive" and ranks > 1
        pace = pb.Pace(
            report_after_ids=self._paces.get(worker, 1),
            min_interval_ms=round(timing.min_interval * 1000),
            heartbeat_ms=round(timing.heartbeat * 1000),
            stats_interval_ms=round(timing.stats_interval * 1000),
            every_steps=config.every_steps,
            wants_scores=wants_scores,
            stats_after_eviction=wants_scores and ranks <= _FEW,
            stats_every_steps=self._stats_every_steps,
            min_stats_interval_ms=round(self._min_stats_interval * 1000),
            tight=config.tight,
            for_loss=config.split == "adaptive" and config.objective == "loss",
        )
        return pb.AttachResponse(pace=pace)

    def _measure(self, scope: Scope) -> None:
        rule, distance = self._budget.rule(scope), self._distances[scope]
        if rule not in self._margins:
            self._margins[rule] = Margin(rule, list(rule.tables if scope else self._catalog.by_name))
        margin = self._margins[rule].of(
            self._shards.ids[scope.assignment.cells] if scope else self._shards.totals
        )
        if margin < 0:
            self._may_have_fired(scope)
        distance.unchecked = max(0, margin / 4)
        distance.pace = report_after_ids(margin, 1 if scope else self._roster.world_size)


def report_after_ids(margin: float, reporters: int) -> int:
    """Growth that each worker may leave unreported, so that together they use at most half the margin.

    It is rounded down to a power of 4, because each change costs a message to every worker.
    """
    each = max(1, int(margin) // (2 * reporters))
    return 1 << ((each.bit_length() - 1) & ~1)


class Margin:
    """A quick lower bound on how many more IDs fit before some TBE fires.

    It spares most reports a run of the rule: only a negative margin calls for one.
    """

    def __init__(self, rule: Rule, names: list[str]) -> None:
        """`names` gives the table at each position of the counts that `of` will be passed."""
        tbes = list(rule.tbes.values())
        reserved_bin = len(tbes)
        bins = {table.name: number for number, tables in enumerate(tbes) for table in tables}
        self._bins = np.array([bins.get(name, reserved_bin) for name in names], np.intp)
        self._bin_count = reserved_bin + 1
        shares = rule.shares(dict.fromkeys(rule.tables, 0))
        sized = {
            name: t for name, t in rule.tables.items() if not (t.evictable and t.is_cramped(shares[name]))
        }
        self._row_bytes = np.array(
            [sized[name].row_bytes if name in sized else 0 for name in names], np.float64
        )
        self._widest = max(1.0, self._row_bytes.max(initial=0))

        self._triggers = None
        if rule.trigger_counts:
            self._triggers = np.array(
                [sum(rule.trigger_counts[t.name] for t in ts) for ts in tbes], np.float64
            )
        self._target = rule.memory_target
        if self._target is not None:
            self._target -= sum(table.fixed_bytes for table in rule.tables.values() if not table.evictable)
        self._least_left = (rule.memory_target or 0) // FLOOR_DIVISOR
        weight, tbes = sum(rule.weights.values()), [[t for t in ts if t.name in sized] for ts in tbes]
        self._fractions = np.array([sum(rule.weights[t.name] for t in ts) / weight for ts in tbes])
        # Each share is rounded, so allow a byte for each table. A TBE of cramped tables never fires for memory.
        self._overheads = np.array([sum(t.fixed_bytes + 1 for t in ts) or -(2.0**64) for ts in tbes])

    def of(self, ids: Counts) -> float:
        margin = float(_FAR)
        if self._triggers is not None:
            margin = min((self._triggers - np.bincount(self._bins, ids, self._bin_count)[:-1]).tolist())
        if self._target is not None:
            sizes = np.bincount(self._bins, ids * self._row_bytes, self._bin_count)
            left = self._target - float(sizes[-1])
            rooms = (self._fractions * max(left, self._least_left) - self._overheads - sizes[:-1]).tolist()
            margin = min(margin, min(rooms, default=_FAR) / self._widest)
        return margin
