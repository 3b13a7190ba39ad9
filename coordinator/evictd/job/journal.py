"""The record of what happened: decisions for `history`, totals for `/metrics`, events for the log."""

import bisect
import logging
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from evictd.job.archive import Archive, Kind, rare_kind
from evictd.job.history import History
from evictd_core.tables import AGE_BOUNDS
from evictd_core.units import LARGEST
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

HISTORY_LENGTH = 1000
HISTORY_BYTES = 6 * 2**20
REFUSALS_LISTED = 8
_MOST_INTERRUPTED = 32
REFUSALS_FORGOTTEN_AFTER = 3600.0
_REFUSALS_REMEMBERED = 64
_LONGEST_CAUSE = 1000
_MAP_ENTRY_BYTES = 128
"""About what protobuf spends on an entry of a map in memory, beyond its encoding."""
LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)

Log = Callable[[int, str, Mapping[str, object]], None]
"""Takes a level of the logging module, the name of an event, and its fields."""


class Drop(StrEnum):
    """Why a row is gone for good."""

    EVICTION = "eviction"
    """From a table that does not spill."""
    DISK_TARGET = "disk_target"
    MANUAL = "manual"
    DISK_FAULT = "disk_fault"
    DAMAGE = "damage"


@dataclass
class Histogram:
    buckets: list[int]
    """They do not overlap. The last takes what is past every bound."""
    sum: float = 0.0

    def copy(self) -> "Histogram":
        return Histogram(list(self.buckets), self.sum)


@dataclass
class TableTotals:
    lookups: int = 0
    misses: int = 0
    turned_away: int = 0
    returns: int = 0
    non_finite: int = 0
    short_evictions: int = 0
    evicted_ids: Counter[str] = field(default_factory=Counter)
    """By reason."""
    evicted_bytes: int = 0
    spilled: int = 0
    restored: int = 0
    dropped_ids: Counter[Drop] = field(default_factory=Counter)
    age: Histogram = field(default_factory=lambda: Histogram([0] * (len(AGE_BOUNDS) + 1)))

    def copy(self) -> "TableTotals":
        return replace(
            self,
            evicted_ids=self.evicted_ids.copy(),
            dropped_ids=self.dropped_ids.copy(),
            age=self.age.copy(),
        )

    def add(self, stats: pb.TableStats) -> None:
        self.lookups += stats.lookups
        self.misses += stats.misses
        self.turned_away += stats.turned_away
        self.returns += stats.returns
        self.non_finite += stats.non_finite
        self.age.sum += stats.age_sum
        for bucket, rows in enumerate(stats.age_buckets):
            self.age.buckets[bucket] += rows

    def add_spills(self, stats: pb.SpillStats) -> None:
        self.spilled = min(self.spilled + stats.spilled, LARGEST)
        self.restored = min(self.restored + stats.restored, LARGEST)

    def drop(self, why: Drop, ids: int) -> None:
        self.dropped_ids[why] = min(self.dropped_ids[why] + ids, LARGEST)


class _Attempts(NamedTuple):
    number: int
    last_at: float


def _bytes_in_memory(decision: operator.Decision) -> int:
    return decision.ByteSize() + _MAP_ENTRY_BYTES * (len(decision.counts) + len(decision.victims))


class Journal:
    def __init__(self, log: Log, epoch: float, started: float, archive: Archive | None = None) -> None:
        """`epoch` is the Unix time at which the machine's clock read 0."""
        self._log = log
        self.epoch, self.started = epoch, started
        self.reached = False
        """Whether any worker has been let in."""
        self.decisions = History(operator.Decision, HISTORY_LENGTH, HISTORY_BYTES)
        """The latest, one by one."""
        self.archive = archive or Archive()
        self.share_changes, self.disk_periods = self.archive.share_changes, self.archive.disk_periods
        self.pending: dict[int, operator.Decision] = {}
        """Those that have yet to end, however many have come after them."""
        self.last_id = 0
        self.config_problem = ""
        """Why the config file, as it is now, was refused."""
        self.credential_problems: dict[str, str] = {}
        """The same for the files of "tokens" and of "certificates"."""
        self.certificate_expiry: float | None = None

        self.tables: defaultdict[str, TableTotals] = defaultdict(TableTotals)
        self.triggers: Counter[tuple[str, str]] = Counter()
        """By TBE and reason."""
        self.outcomes: Counter[str] = Counter()
        """Commanded decisions, by the state in which they ended."""
        self.refusals: Counter[str] = Counter()
        self._recent_refusals: OrderedDict[tuple[str, str], _Attempts] = OrderedDict()
        """By code and cause, with the newest last."""
        self.reports = 0
        self.commands = 0
        self.share_moves = 0
        self.dropped_statistics = 0
        self.disk_wait_seconds, self.disk_written_bytes = 0.0, 0
        self.latency = Histogram([0] * (len(LATENCY_BOUNDS) + 1))

    def info(self, event: str, **fields: object) -> None:
        self._log(logging.INFO, event, fields)

    def warn(self, event: str, **fields: object) -> None:
        self._log(logging.WARNING, event, fields)

    def refused(self, code: str, reason: str, now: float, attempts: int = 1) -> None:
        """A refused worker tries again every second, so a reason that was logged lately is not logged again."""
        self.refusals[code] += attempts
        cause = reason if len(reason) <= _LONGEST_CAUSE else f"{reason[: _LONGEST_CAUSE - 3]}..."
        earlier = self._recent_refusals.pop((code, cause), None)
        if earlier and now - earlier.last_at < REFUSALS_FORGOTTEN_AFTER:
            attempts += earlier.number
        else:
            self.warn("refused", code=code, cause=cause)
        self._recent_refusals[code, cause] = _Attempts(attempts, now)
        if len(self._recent_refusals) > _REFUSALS_REMEMBERED:
            self._recent_refusals.popitem(last=False)

    def statistics_dropped(self, rank: int, *, by_daemon: int, by_worker: int = 0) -> None:
        if by_daemon + by_worker and not self.dropped_statistics:
            self.warn("statistics_dropped", rank=rank, by="the daemon" if by_daemon else "the worker")
        self.dropped_statistics = min(self.dropped_statistics + by_daemon + by_worker, LARGEST)

    def describe(self, status: operator.GetStatusResponse, now: float) -> None:
        """Fill in the part of a status that outlasts a job."""
        status.reached, status.uptime_seconds = self.reached, now - self.started
        status.dropped_statistics = self.dropped_statistics
        for (code, cause), attempts in islice(reversed(self._recent_refusals.items()), REFUSALS_LISTED):
            if (ago := now - attempts.last_at) < REFUSALS_FORGOTTEN_AFTER:
                status.refusals.add(code=code, cause=cause, attempts=attempts.number, seconds_ago=ago)

    def decided(self, decision: operator.Decision) -> None:
        """Give a decision its ID and put it on record. One that is pending may change until it is `finished`."""
        self._announce(decision)
        if decision.state == "pending":
            self._hold(decision)
        else:
            self.decisions.add(decision.id, decision)
            self._archive(decision)

    def opened(self, decision: operator.Decision) -> operator.Decision:
        """Record a pending decision. Returns a copy without the counts, to hold, update and pass to `finished`.

        A stalled rank can keep a decision open for each table, and each has the counts of its whole TBE.
        """
        self._announce(decision)
        counts = operator.Decision(counts=decision.counts).SerializeToString()
        rest = operator.Decision.FromString(decision.SerializeToString())
        rest.ClearField("counts")
        held = operator.Decision.FromString(rest.SerializeToString())  # clearing a field frees nothing
        self._hold(held, counts)
        return held

    def _hold(self, decision: operator.Decision, counts: bytes = b"") -> None:
        self.decisions.add_unsettled(decision.id, decision, _bytes_in_memory(decision), counts)
        self.pending[decision.id] = decision
        if rare_kind(decision):
            self.archive.note_rare_addition()

    def _archive(self, decision: operator.Decision) -> None:
        self.archive.add_decision(operator.Decision.FromString(self.encoded(decision)))

    def encoded(self, decision: operator.Decision) -> bytes:
        """With its counts, unless it has been open for so long that they are forgotten."""
        return next(self.decisions.encoded(decision.id), None) or decision.SerializeToString()

    def lasting(self) -> list[Kind]:
        """What a daemon should remember if it took this one's place now."""
        ending = operator.Decision(state="interrupted").SerializeToString()  # a field's last value counts
        rare = islice(filter(rare_kind, reversed(self.pending.values())), _MOST_INTERRUPTED)
        return [*self.archive.by_kind(), Kind("decisions", [self.encoded(each) + ending for each in rare])]

    def _announce(self, decision: operator.Decision) -> None:
        self.last_id += 1
        decision.id = self.last_id
        self.triggers.update((decision.tbe, reason) for reason in decision.reasons)
        victims = sorted(decision.victims.items())
        self.info(
            "decision",
            id=decision.id,
            tbe=decision.tbe,
            reasons=list(decision.reasons),
            cause=decision.cause,
            counts=dict(sorted(decision.counts.items())),
            keep={name: victim.keep for name, victim in victims},
            asked={name: victim.asked for name, victim in victims},
            state=decision.state,
            **({"on_disk": True} if decision.on_disk else {}),
        )

    def finished(self, decision: operator.Decision) -> None:
        self.decisions.settle(decision.id)
        del self.pending[decision.id]
        self._archive(decision)
        self.outcomes[decision.state] += 1
        freed = {name: victim.freed for name, victim in sorted(decision.victims.items())}
        self.info(
            "outcome", id=decision.id, state=decision.state, freed=freed, seconds=round(decision.seconds, 4)
        )

    def shares_changed(self, change: operator.ShareChange) -> None:
        self.archive.add_share_change(change)
        self.share_moves += change.applied
        shares = {name: move.after for name, move in sorted(change.moves.items())}
        self.info("shares_moved" if change.applied else "shares_advised", cause=change.cause, shares=shares)

    def disk_period_ended(self, period: operator.DiskPeriod) -> None:
        self.archive.add_disk_period(period)

    def freed(self, table: str, reason: str, ids: int, row_bytes: int) -> None:
        self.tables[table].evicted_ids[reason] += ids
        self.tables[table].evicted_bytes += ids * row_bytes

    def acknowledged(self, seconds: float) -> None:
        self.latency.buckets[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.latency.sum += seconds

    def keep_only(self, tables: set[str], tbes: set[str]) -> None:
        """Drop the totals of an earlier job's tables, so that the number of series stays bounded."""
        for name in self.tables.keys() - tables:
            del self.tables[name]
        self.triggers = Counter({key: total for key, total in self.triggers.items() if key[0] in tbes})
