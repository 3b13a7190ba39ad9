"""What the tables' miss curves add up to, gathered in rounds so that no table pays for a report that is missing.

A round ends when every shard of every table in the last round has reported again, or when patience runs out. Only the
tables that are complete by then take part in it. The evidence of the others neither grows nor fades.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evictd.job.miss_costs import relative_costs
from evictd.job.splitting import Floats
from evictd_core.summaries import MAX_BANDS
from evictd_proto.v1 import coordinator_pb2 as pb

_IDLE_ROUNDS = 3
"""A table is idle once it has had no lookup in so many rounds in a row."""
_USUAL_ROUNDS = 10
"""A table's noise, and its steps in a round, are averaged over about so many."""
_MOST_CAUGHT = 1.5
"""Steps that differ from the usual by more than this factor show a change in training, not in the timing of reports."""
_STALL = 3
"""A round that waits so many times as long as usual is left out."""
_FEW_ROUNDS = 3
_ENOUGH_SAMPLES = 20_000
_COST_MEMORY, _SURE_COST_MEMORY = 2.0, 0.5
"""The turnovers in which a cost's samples lose half their weight: the second once there are enough of them."""


def _bands() -> Floats:
    return np.zeros(MAX_BANDS)


@dataclass
class Stretch:
    """A table's curves within one round, summed over its shards."""

    rows: Floats = field(default_factory=_bands)
    hits: Floats = field(default_factory=_bands)
    cost: Floats = field(default_factory=lambda: np.zeros(3))
    """The three sums of a `MissCost`."""
    steps: int = 0
    misses: int = 0
    shards_heard: int = 0
    """A bit for each."""
    overdue: bool = False
    """It outlasted a round, so there is no telling a rank that was late from one that stood still."""


_SUMS = np.dtype(
    [
        ("rows", np.float64, MAX_BANDS),
        ("hits", np.float64, MAX_BANDS),
        ("variance", np.float64, MAX_BANDS),  # the sampling noise in each band's hits
        ("steps", np.float64),
        ("misses", np.float64),
        ("rounds", np.float64),
    ]
)
"""A table's stretches, added up with weights that fade."""
_RECORD = np.dtype(
    [
        ("recent", _SUMS),
        ("lasting", _SUMS),
        ("cost", np.float64, 3),
        ("usual_samples", np.float64),
        ("hits_per_step", np.float64, MAX_BANDS),
        ("variance_per_step", np.float64, MAX_BANDS),
        ("usual_steps", np.float64),
        ("rounds", np.int64),
        ("unused_rounds", np.int64),
    ]
)


class Evidence:
    """Recent sums show a large change soon. Lasting ones show a small difference, which takes long to be sure of.

    It has a record for every table. Those of the latest round come first, in its order, and it speaks of them alone.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._all = self._records = np.zeros(0, _RECORD)

    @property
    def idle(self) -> NDArray[np.bool_]:
        return self._records["unused_rounds"] >= _IDLE_ROUNDS

    def sums(self, *, lasting: bool) -> NDArray[np.void]:
        return self._records["lasting" if lasting else "recent"]

    def add(self, stretches: Mapping[str, Stretch], recent_kept: float, lasting_kept: float) -> None:
        self._bring_forward(list(stretches))
        rows = np.array([stretch.rows for stretch in stretches.values()])
        hits = np.array([stretch.hits for stretch in stretches.values()])
        steps, misses = np.array([(own.steps, own.misses) for own in stretches.values()], np.float64).T
        variance = self._note_noise(hits, steps)
        added = {
            "rows": rows,
            "hits": hits,
            "variance": variance,
            "steps": steps,
            "misses": misses,
            "rounds": 1,
        }
        for sums, kept in ((self.sums(lasting=False), recent_kept), (self.sums(lasting=True), lasting_kept)):
            for name, values in added.items():
                own = sums[name]
                own *= kept**2 if name == "variance" else kept
                own += values

    def add_costs(self, stretches: Mapping[str, Stretch], turnover: float) -> None:
        """Of the round that was just added."""
        new = np.array([stretch.cost for stretch in stretches.values()])
        costs, usual = self._records["cost"], self._records["usual_samples"]
        usual += (new[:, 0] - usual) / np.minimum(self._records["rounds"], _FEW_ROUNDS)
        kept = 0.5 ** (turnover / np.where(costs[:, 0] > _ENOUGH_SAMPLES, _SURE_COST_MEMORY, _COST_MEMORY))
        # A starved table has few hits, and those must not be outvoted by the many that it once had.
        most = 2 * usual / np.maximum(1 - kept, 1e-9)
        costs *= np.minimum(kept, most / np.maximum(costs[:, 0], 1e-9))[:, None]
        costs += new

    def miss_costs(self) -> Floats | None:
        lasting = self.sums(lasting=True)
        samples, first_order, second_order = self._records["cost"].T
        return relative_costs(samples, first_order, second_order, lasting["misses"] * self.per_round(lasting))

    def per_round(self, sums: NDArray[np.void]) -> Floats:
        """Turns sums into those of a usual round. Ranks report out of step, so a round may catch one twice."""
        caught = sums["steps"] / np.maximum(sums["rounds"] * self._records["usual_steps"], 1e-9)
        factors: Floats = 1 / (sums["rounds"] * caught.clip(1 / _MOST_CAUGHT, _MOST_CAUGHT))
        return factors

    def forget_the_past(self) -> None:
        self._records["lasting"] = self._records["recent"]

    def _bring_forward(self, names: list[str]) -> None:
        if names != self._names[: len(names)]:
            places = {name: place for place, name in enumerate(self._names)}
            self._names = list(dict.fromkeys(names + self._names))
            with_blank = np.append(self._all, np.zeros(1, _RECORD))
            self._all = with_blank[[places.get(name, -1) for name in self._names]]
        self._records = self._all[: len(names)]

    def _note_noise(self, hits: Floats, steps: Floats) -> Floats:
        """Returns the variance of these hits."""
        records, was_used = self._records, steps > 0
        records["rounds"] += 1
        records["unused_rounds"] = (records["unused_rounds"] + 1) * ~was_used
        weight = 1 / np.minimum(records["rounds"], _USUAL_ROUNDS)
        records["usual_steps"] += weight * (steps - records["usual_steps"])
        # Two rounds differ by the noise of both.
        surprise = (hits - records["hits_per_step"] * steps[:, None]) ** 2 / 2
        divisor, usual = np.maximum(steps, 1)[:, None], records["variance_per_step"]
        usual += (weight * was_used)[:, None] * (surprise / divisor - usual)
        np.divide(hits, divisor, out=records["hits_per_step"], where=was_used[:, None])
        # Samples are rare and heavy, so neither a round without one nor a round with a freak may look certain.
        variance: Floats = np.maximum(usual * steps[:, None], surprise)
        return variance


class Rounds:
    def __init__(self) -> None:
        self._stretches: dict[str, Stretch] = {}
        self._awaited: set[str] = set()
        self._began: float | None = None
        self._usual_wait = math.inf

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def note(self, table: str, shard: int, stats: pb.TableStats) -> None:
        stretch = self._stretch_of(table)
        stretch.shards_heard |= 1 << shard
        if (curve := stats.miss_curve).steps:
            stretch.rows[: len(curve.rows)] += curve.rows[:]
            stretch.hits[: len(curve.hits)] += curve.hits[:]
            stretch.steps += curve.steps
            stretch.misses += stats.misses

    def note_cost(self, table: str, cost: pb.MissCost, copies: int) -> None:
        """Every copy has a say, since column blocks each see a part of the cost."""
        self._stretch_of(table).cost += np.divide((cost.samples, cost.first_order, cost.second_order), copies)

    def _stretch_of(self, table: str) -> Stretch:
        return self._stretches.get(table) or self._stretches.setdefault(table, Stretch())

    def end(
        self, shards: Mapping[str, int], now: float, patience: float, shortest: float
    ) -> dict[str, Stretch]:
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
        # When rounds are far shorter than the patience, a rank can stand still for many without becoming overdue.
        wait = max(now - self._began, shortest)
        stalled, self._usual_wait = (
            wait > _STALL * self._usual_wait,
            (wait + min(self._usual_wait, wait * _STALL)) / 2,
        )
        self._awaited, self._began = complete, None
        return {name: stretch for name, stretch in ended.items() if not (stretch.overdue or stalled)}
