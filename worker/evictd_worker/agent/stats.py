"""The slow part of reports: what eviction costs each table, and what more memory would buy."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evictd_core.summaries import MAX_BANDS, MissCurve
from evictd_core.tables import TableStats
from evictd_proto.v1 import coordinator_pb2 as pb

_NOTHING = TableStats()
_BYTES_OF_SUMMARIES = 3 * 2**20
"""In one report, which keeps a rank with thousands of tables under the limit on a message."""


class Measures(NamedTuple):
    """What a worker's stores say when asked, by table."""

    totals: Mapping[str, TableStats]
    curves: Mapping[str, MissCurve] = {}
    scores: Mapping[str, Sequence[float]] = {}


class Stats:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._sent: Mapping[str, TableStats] | None = None
        self._unsent: Measures | None = None
        self.due_at = math.inf

    def is_due(self, now: float) -> bool:
        """A curve covers the stretch since the one before, so each is sent before the next is taken."""
        return self._unsent is None and now >= self.due_at

    def take(self, measures: Measures, next_at: float) -> None:
        """The first totals are only a baseline: what happened before the agent is not its to report."""
        self.due_at = next_at
        if self._sent is None:
            self._sent = measures.totals
        else:
            self._unsent = measures

    def fill(self, report: pb.Report) -> None:
        if self._unsent is None or self._sent is None:
            return
        (totals, curves, scores), self._unsent = self._unsent, None
        bands = min(MAX_BANDS, _BYTES_OF_SUMMARIES // (10 * len(self._names) or 1))
        for number, name in enumerate(self._names):
            now, before = totals.get(name, _NOTHING), self._sent.get(name, _NOTHING)
            if now == before and name not in curves and name not in scores:
                continue
            # Totals that fell, as when a table was replaced, count as no change.
            stats = report.stats.add(
                table=number,
                lookups=max(0, now.lookups - before.lookups),
                misses=max(0, now.misses - before.misses),
                turned_away=max(0, now.turned_away - before.turned_away),
                returns=max(0, now.returns - before.returns),
                scores=scores.get(name),
            )
            if now.age_buckets != before.age_buckets:
                stats.age_buckets.extend(
                    max(0, a - b) for a, b in zip(now.age_buckets, before.age_buckets, strict=True)
                )
                stats.age_sum = max(0, now.age_sum - before.age_sum)
            if curve := curves.get(name):
                stats.miss_curve.steps = curve.steps
                stats.miss_curve.rows.extend(curve.rows[:bands])
                stats.miss_curve.hits.extend(curve.hits[:bands])
        self._sent = totals
