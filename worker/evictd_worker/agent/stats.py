"""The slow part of reports: what eviction costs each table, and what more memory would buy.

Any store may supply these, and control does not need them. So one that makes no sense is dropped here and counted:
it neither raises in the trainer nor reaches a coordinator, which might end the stream for it.
"""

import logging
import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from operator import index, sub
from typing import NamedTuple, TypeVar

import numpy as np

from evictd_core.spill import DiskStats
from evictd_core.summaries import (
    MAX_BANDS,
    MAX_EVENTS,
    MissCurve,
    are_sound_scores,
    is_sound_cost,
    is_sound_curve,
)
from evictd_core.tables import AGE_BOUNDS, TableStats
from evictd_core.units import LARGEST
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker.agent.disk_stats import DiskReporter
from evictd_worker.shortcuts import SoundCurve, SoundTotals, shortcut
from evictd_worker.stores import DiskTier, MeasuredStore, Store, TrackingStore

log = logging.getLogger("evictd")

_BYTES_OF_SUMMARIES = 3 * 2**20
"""In one report, which keeps a rank with thousands of tables under the limit on a message."""
_MOST_UINT32 = 2**32 - 1
_EVENTS = ("lookups", "misses", "turned_away", "returns", "non_finite")
_NO_TOTALS = [0] * (len(_EVENTS) + 1 + len(AGE_BOUNDS) + 1)

_Given = TypeVar("_Given")
_Sound = TypeVar("_Sound")


class Measures(NamedTuple):
    """What a worker's stores say when asked, by table. Only what its type calls sound is checked yet."""

    totals: Mapping[str, TableStats | SoundTotals]
    curves: Mapping[str, MissCurve] = {}
    scores: Mapping[str, Sequence[float]] = {}
    tracked: Collection[str] = ()
    """The tables whose stores were asked for curves, and answered."""
    failures: Sequence[str] = ()
    """The questions that a store could not answer, and why."""
    disks: Sequence[DiskStats] = ()


class Meter:
    """Asks stores for their statistics."""

    def __init__(self, stores: Sequence[tuple[Store, Sequence[str]]], tiers: Sequence[DiskTier] = ()) -> None:
        """Each store comes with the names of its tables."""
        self._tiers = tiers
        self._measured = [(store, names) for store, names in stores if isinstance(store, MeasuredStore)]
        self._tracking = [(store, names) for store, names in stores if isinstance(store, TrackingStore)]

    def totals(self) -> Mapping[str, TableStats]:
        totals: dict[str, TableStats] = {}
        for store, names in self._measured:
            _ask(store.stats, names, totals, [])
        return totals

    def measures(self, *, with_scores: bool) -> Measures:
        totals: dict[str, TableStats | SoundTotals] = {}
        curves: dict[str, MissCurve] = {}
        scores: dict[str, Sequence[float]] = {}
        tracked: set[str] = set()
        failures: list[str] = []
        for tracking, names in self._tracking:
            take_curves = shortcut(tracking, "miss_curves", "_sound_curves") or tracking.miss_curves
            if _ask(take_curves, names, curves, failures):
                tracked.update(names)
            if with_scores:
                _ask(tracking.score_quantiles, names, scores, failures)
        for measured, names in self._measured:
            _ask(shortcut(measured, "stats", "_sound_totals") or measured.stats, names, totals, failures)
        return Measures(totals, curves, scores, tracked, failures, self.disks(failures))

    def disks(self, failures: list[str]) -> list[DiskStats]:
        try:
            return [tier.disk_stats() for tier in self._tiers]
        except Exception as error:
            failures.append(f"the statistics of a disk: {error!a:.200}")
            return []


def _ask(
    question: Callable[[], Mapping[str, _Given]],
    names: Sequence[str],
    answers: dict[str, _Given],
    failures: list[str],
) -> bool:
    try:
        answer = dict(question().items())
    except Exception as error:
        failures.append(f"the statistics of the store that holds {names[:3]!a}: {error!a:.200}")
        return False
    answers.update({name: answer[name] for name in names if name in answer and answer[name] is not None})
    return True


class Stats:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._curve = partial(_curve, bands=min(MAX_BANDS, _BYTES_OF_SUMMARIES // (10 * len(names) or 1)))
        self._sent: dict[str, list[int]] | None = None
        """Each table's last sound totals."""
        self._unsent: Measures | None = None
        self._disks = DiskReporter(names)
        self._dropped = 0
        self._has_warned = False
        self.due_at = math.inf

    def is_due(self, now: float) -> bool:
        """A curve covers the stretch since the one before, so each is sent before the next is taken."""
        return self._unsent is None and now >= self.due_at

    def take(self, measures: Measures, next_at: float) -> None:
        """The first totals are only a baseline: what happened before the agent is not its to report."""
        self.due_at = next_at
        for failure in measures.failures:
            self._drop(failure)
        if self._sent is None:
            read = {name: self._read("totals", name, measures.totals, _totals) for name in self._names}
            self._sent = {name: totals for name, totals in read.items() if totals}
            self._fill_disk(pb.Report(), measures)
        else:
            self._unsent = measures

    def fill(self, report: pb.Report) -> None:
        if self._unsent is not None:
            measures, self._unsent = self._unsent, None
            for number, name in enumerate(self._names):
                self._fill_table(report, number, name, measures)
            self._fill_disk(report, measures)
        if self._dropped:
            report.dropped_statistics, self._dropped = min(self._dropped, _MOST_UINT32), 0

    def _fill_disk(self, report: pb.Report, measures: Measures) -> None:
        try:
            if measures.disks:
                report.disk.CopyFrom(self._disks.news(measures.disks))
        except Exception as error:
            self._drop(f"the statistics of a disk: {error!a:.200}")

    def _fill_table(self, report: pb.Report, number: int, name: str, measures: Measures) -> None:
        rises = self._rises(name, measures.totals)
        curve = self._read("miss curve", name, measures.curves, self._curve)
        scores = self._read("score quantiles", name, measures.scores, _scores)
        idle = rises and not rises[0] and name in measures.tracked and name not in measures.curves
        if not (curve or scores or idle or (rises and any(rises))):
            return
        stats = report.stats.add(table=number, scores=scores)
        if rises:
            stats.lookups, stats.misses, stats.turned_away, stats.returns, stats.non_finite = rises[:5]
            age_sum, *age_buckets = rises[5:]
            if any(age_buckets):
                stats.age_sum = age_sum
                stats.age_buckets.extend(age_buckets)
        if curve:
            stats.miss_curve.CopyFrom(curve)
        elif idle:
            stats.miss_curve.SetInParent()  # a curve of no steps: the rank is stepping, and the table is not used

    def _rises(self, name: str, totals: Mapping[str, TableStats | SoundTotals]) -> list[int] | None:
        """How far a table's totals rose since they were last sent."""
        assert self._sent is not None
        if not (now := self._read("totals", name, totals, _totals)):
            return None
        before, self._sent[name] = self._sent.get(name, _NO_TOTALS), now
        if now == before:
            return _NO_TOTALS
        rises = list(map(sub, now, before))
        if min(rises) < 0:  # Totals that fell, as when a table was replaced, count as no change.
            rises = [max(rise, 0) for rise in rises]
        if sum(rises) > MAX_EVENTS and max(rises[: len(_EVENTS)] + rises[len(_EVENTS) + 1 :]) > MAX_EVENTS:
            self._drop(f"the totals of table {name!a}: one rose by more than {MAX_EVENTS:,}")
            return None
        return rises

    def _read(
        self, kind: str, name: str, given: Mapping[str, _Given], check: Callable[[_Given], _Sound]
    ) -> _Sound | None:
        if name not in given:
            return None
        try:
            return check(given[name])
        except Exception as error:
            self._drop(f"the {kind} of table {name!a}: {error!a:.200}")
            return None

    def _drop(self, what: str) -> None:
        self._dropped += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "evictd: dropped %s. Training goes on, and further bad statistics are only counted", what
            )


def _totals(stats: TableStats | SoundTotals) -> list[int]:
    """The events, the sum of ages, and the age buckets. An array takes nothing but integers of 0 or more."""
    if isinstance(stats, SoundTotals):
        return stats
    events = stats.lookups, stats.misses, stats.turned_away, stats.returns, stats.non_finite
    totals = array("Q", (*events, stats.age_sum, *stats.age_buckets)).tolist()
    if len(totals) != len(_NO_TOTALS):
        raise ValueError(f"age_buckets must have {len(AGE_BOUNDS) + 1} counts")
    return totals


def _curve(curve: MissCurve, bands: int) -> pb.MissCurve:
    """Its first bands. Protobuf refuses what is of the wrong type, and steps that do not fit."""
    if isinstance(curve, SoundCurve):
        message = pb.MissCurve.FromString(
            _encoded("rows", curve.rows[:bands]) + _encoded("hits", curve.hits[:bands])
        )
        message.steps = curve.steps
        return _with_cost(message, curve)
    if len(curve.rows) != len(curve.hits):
        raise ValueError("rows and hits must be equally many")
    rows, hits = curve.rows[:bands], curve.hits[:bands]
    message = pb.MissCurve(steps=index(curve.steps), rows=rows, hits=hits)
    # The other end sums them after they were rounded to float32, so stay well under its limit.
    if not is_sound_curve(rows, hits, limit=LARGEST / 2):
        raise ValueError("rows and hits must be 0 or more, and sum to at most 2^52")
    if not message.steps and (any(rows) or any(hits)):
        raise ValueError("a curve of no steps must be empty")
    return _with_cost(message, curve)


def _with_cost(message: pb.MissCurve, curve: MissCurve) -> pb.MissCurve:
    if cost := getattr(curve, "cost", None):
        if not is_sound_cost(*cost):
            raise ValueError("the sums of its cost must be finite")
        own = message.cost
        own.samples, own.first_order, own.second_order = cost
    return message


def _encoded(field: str, floats: Sequence[float]) -> bytes:
    """Protobuf takes floats one by one, but on the wire they are a heading and then the bytes of their array."""
    return _heading(field, len(floats)) + np.asarray(floats, "<f4").tobytes()


@cache
def _heading(field: str, count: int) -> bytes:
    message = pb.MissCurve()
    getattr(message, field).extend([0.0] * count)
    return message.SerializeToString()[: -4 * count]


def _scores(scores: Sequence[float]) -> list[float]:
    rounded = array("f", list(scores)).tolist()
    if rounded and not are_sound_scores(rounded):
        raise ValueError("there must be one for each slice of SCORE_EDGES, each a finite float32")
    return rounded
