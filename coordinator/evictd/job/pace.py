"""How often workers report: rarely far from a trigger, promptly near one, and never more than one core takes."""

from dataclasses import dataclass

import numpy as np

from evictd.config import Config
from evictd_core.division import Counts
from evictd_core.rule import Rule
from evictd_core.timing import silence
from evictd_proto.v1 import coordinator_pb2 as pb

_FAR = 2**40
_FEW = 64
"""So many workers may all send their stats at once."""


@dataclass(frozen=True)
class Timing:
    """Intervals in seconds. They stretch with the job, so that the daemon's load levels off."""

    world_size: int

    @property
    def heartbeat(self) -> float:
        return max(1.0, self.world_size / 1000)

    @property
    def silence(self) -> float:
        return silence(self.heartbeat)

    @property
    def pass_gap(self) -> float:
        """The least time between two passes over all workers."""
        return self.world_size // 32 * 0.0016

    @property
    def stats_interval(self) -> float:
        return max(1.0, self.world_size / 50)

    def pace(self, report_after_ids: int, config: Config) -> pb.Pace:
        wants_scores = config.split == "adaptive" and self.world_size > 1
        return pb.Pace(
            report_after_ids=report_after_ids,
            min_interval_ms=max(100, self.world_size // 2),
            heartbeat_ms=round(self.heartbeat * 1000),
            stats_interval_ms=round(self.stats_interval * 1000),
            every_steps=config.every_steps,
            wants_scores=wants_scores,
            stats_after_eviction=wants_scores and self.world_size <= _FEW,
        )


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
        tables = [rule.tables.get(name) for name in names]
        self._bins = np.array([bins.get(name, reserved_bin) for name in names], np.intp)
        self._bin_count = reserved_bin + 1
        self._row_bytes = np.array([table.row_bytes if table else 0 for table in tables], np.float64)
        self._widest = max(1.0, self._row_bytes.max(initial=0))

        self._triggers = None
        if rule.trigger_counts:
            self._triggers = np.array(
                [sum(rule.trigger_counts[t.name] for t in ts) for ts in tbes], np.float64
            )
        self._target = rule.memory_target
        if self._target is not None:
            self._target -= sum(table.fixed_bytes for table in rule.tables.values() if not table.evictable)
        weight = sum(rule.weights.values())
        self._fractions = np.array([sum(rule.weights[t.name] for t in ts) / weight for ts in tbes])
        # Each share is rounded, so allow a byte for each table.
        self._overheads = np.array([sum(t.fixed_bytes + 1 for t in ts) for ts in tbes], np.float64)

    def of(self, ids: Counts) -> float:
        margin = float(_FAR)
        if self._triggers is not None:
            margin = min((self._triggers - np.bincount(self._bins, ids, self._bin_count)[:-1]).tolist())
        if self._target is not None:
            sizes = np.bincount(self._bins, ids * self._row_bytes, self._bin_count)
            left = self._target - float(sizes[-1])
            rooms = (self._fractions * left - self._overheads - sizes[:-1]).tolist()
            margin = min(margin, min(rooms, default=left - 1) / self._widest)
        return margin
