"""What the tables' miss curves add up to, gathered in rounds so that no table pays for a report that is missing.

A round ends when every shard of every table in the last round has reported again, or when patience runs out. Only the
tables that are complete by then take part in it. The evidence of the others neither grows nor fades.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from evictd.job.splitting import Floats
from evictd_core.summaries import MAX_BANDS
from evictd_proto.v1 import coordinator_pb2 as pb

_IDLE_ROUNDS = 3
"""A table is idle once it has had no lookup in so many rounds in a row."""
_USUAL_ROUNDS = 10
"""A table's noise, and its steps in a round, are averaged over about so many."""
_MOST_CAUGHT = 1.5
"""Steps that differ from the usual by more than this factor show a change in training, not in the timing of reports."""


def _bands() -> Floats:
    return np.zeros(MAX_BANDS)


@dataclass
class Stretch:
    """A table's curves within one round, summed over its shards."""

    rows: Floats = field(default_factory=_bands)
    hits: Floats = field(default_factory=_bands)
    steps: int = 0
    misses: int = 0
    shards_heard: int = 0
    """A bit for each."""
    overdue: bool = False
    """It outlasted a round, so there is no telling a rank that was late from one that stood still."""


@dataclass
class Sums:
    """A table's stretches, added up with weights that fade."""

    rows: Floats = field(default_factory=_bands)
    hits: Floats = field(default_factory=_bands)
    variance: Floats = field(default_factory=_bands)
    """The sampling noise in each band's hits."""
    steps: float = 0.0
    misses: float = 0.0
    rounds: float = 0.0

    def then(self, stretch: Stretch, variance: Floats, kept: float) -> "Sums":
        return Sums(
            rows=self.rows * kept + stretch.rows,
            hits=self.hits * kept + stretch.hits,
            variance=self.variance * kept**2 + variance,
            steps=self.steps * kept + stretch.steps,
            misses=self.misses * kept + stretch.misses,
            rounds=self.rounds * kept + 1,
        )


class Evidence:
    """Recent sums show a large change soon. Lasting ones show a small difference, which takes long to be sure of."""

    def __init__(self) -> None:
        self.recent = self.lasting = Sums()
        self._hits_per_step, self._variance_per_step = _bands(), _bands()
        self._usual_steps = 0.0
        self._rounds = self._unused_rounds = 0

    @property
    def idle(self) -> bool:
        return self._unused_rounds >= _IDLE_ROUNDS

    def add(self, stretch: Stretch, recent_kept: float, lasting_kept: float) -> None:
        self._rounds += 1
        self._unused_rounds = 0 if stretch.steps else self._unused_rounds + 1
        weight = 1 / min(self._rounds, _USUAL_ROUNDS)
        self._usual_steps += weight * (stretch.steps - self._usual_steps)
        # Two rounds differ by the noise of both.
        surprise = (stretch.hits - self._hits_per_step * stretch.steps) ** 2 / 2
        if stretch.steps:
            self._variance_per_step += weight * (surprise / stretch.steps - self._variance_per_step)
            self._hits_per_step = stretch.hits / stretch.steps
        # Samples are rare and heavy, so neither a round without one nor a round with a freak may look certain.
        variance = np.maximum(self._variance_per_step * stretch.steps, surprise)
        self.recent = self.recent.then(stretch, variance, recent_kept)
        self.lasting = self.lasting.then(stretch, variance, lasting_kept)

    def per_round(self, sums: Sums) -> float:
        """Turns sums into those of a usual round. Ranks report out of step, so a round may catch one twice."""
        caught = sums.steps / max(sums.rounds * self._usual_steps, 1e-9)
        return 1 / (sums.rounds * min(max(caught, 1 / _MOST_CAUGHT), _MOST_CAUGHT))

    def forget_the_past(self) -> None:
        self.lasting = self.recent


class Rounds:
    def __init__(self) -> None:
        self._stretches: dict[str, Stretch] = {}
        self._awaited: set[str] = set()
        self._began: float | None = None

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def note(self, table: str, shard: int, stats: pb.TableStats) -> None:
        stretch = self._stretches.get(table) or self._stretches.setdefault(table, Stretch())
        stretch.shards_heard |= 1 << shard
        if (curve := stats.miss_curve).steps:
            stretch.rows[: len(curve.rows)] += curve.rows[:]
            stretch.hits[: len(curve.hits)] += curve.hits[:]
            stretch.steps += curve.steps
            stretch.misses += stats.misses

    def end(self, shards: Mapping[str, int], now: float, patience: float) -> dict[str, Stretch]:
        """The round's stretches, or none while it goes on. `shards` says how many each table must hear from."""
        if self._began is None:
            self._began = now
        self._stretches = {name: stretch for name, stretch in self._stretches.items() if name in shards}
        complete = {
            name
            for name, stretch in self._stretches.items()
            if stretch.shards_heard.bit_count() >= shards[name]
        }
        waiting = not complete or (self._awaited & shards.keys()) - complete
        if waiting and now - self._began < patience:
            return {}
        ended = {name: self._stretches.pop(name) for name in complete}
        for name in (self._awaited - complete) | self._stretches.keys():
            self._stretches.setdefault(name, Stretch()).overdue = True
        self._awaited, self._began = complete, None
        return {name: stretch for name, stretch in ended.items() if not stretch.overdue}
