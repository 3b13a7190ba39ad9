"""What went to the disks and came back, a minute at a time. Nobody decides a restore, so no decision can show it."""

from typing import NamedTuple

from evictd.job.catalog import Catalog
from evictd.job.journal import Journal
from evictd.job.shards import Shards
from evictd_proto.v1 import operator_pb2 as operator

PERIOD = 60.0


class _Totals(NamedTuple):
    spilled: int = 0
    restored: int = 0
    dropped: int = 0


class DiskPeriods:
    def __init__(self, catalog: Catalog, shards: Shards, journal: Journal) -> None:
        self._catalog, self._shards, self._journal = catalog, shards, journal
        self._began: float | None = None
        self._totals: dict[str, _Totals] = {}
        self._waited = 0.0

    def start(self, now: float) -> None:
        """A worker that spills has come. The journal's totals may be an earlier job's."""
        if self._began is None:
            self._begin(now)

    def look_again(self, now: float) -> None:
        if self._began is not None and now >= self._began + PERIOD:
            self.close(now)

    def close(self, now: float) -> None:
        if period := self.so_far(now):
            self._journal.disk_period_ended(period)
        if self._began is not None:
            self._begin(now)

    def so_far(self, now: float) -> operator.DiskPeriod | None:
        """The period that has yet to end, if anything has happened in it."""
        if self._began is None:
            return None
        period = operator.DiskPeriod(
            time=self._journal.epoch + now,
            seconds=now - self._began,
            wait_seconds=self._journal.disk_wait_seconds - self._waited,
        )
        for name, stand_in in self._catalog.stand_ins.items():
            totals, before = self._totals_of(name), self._totals.get(name, _Totals())
            if totals != before:
                moves = period.tables[name]
                moves.spilled, moves.restored, moves.dropped = map(int.__sub__, totals, before)
                moves.ids = int(self._shards.totals[self._catalog.by_name[name].column])
                moves.disk_ids = int(self._shards.totals[stand_in.column])
        return period if period.tables or period.wait_seconds else None

    def _begin(self, now: float) -> None:
        self._began, self._waited = now, self._journal.disk_wait_seconds
        self._totals = {name: self._totals_of(name) for name in self._journal.tables}

    def _totals_of(self, table: str) -> _Totals:
        totals = self._journal.tables[table]
        return _Totals(totals.spilled, totals.restored, totals.dropped_ids.total())
