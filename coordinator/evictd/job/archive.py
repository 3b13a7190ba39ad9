"""What is worth remembering for months: routine evictions folded together, and everything rare as it happened.

Each kind has room of its own, so that a flood of one, such as the faults of a failing disk, buries no other.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import NamedTuple

from evictd.job.history import History
from evictd_core.rule import Reason
from evictd_core.units import LARGEST
from evictd_proto.v1 import operator_pb2 as operator

FOLD_SECONDS = 3600
FOLDS_LENGTH, FOLDS_BYTES = 2000, 2**20
RARE_LENGTH, RARE_BYTES = 500, 2**18
EVENTS_LENGTH, EVENTS_BYTES = 100, 2**15
SHARE_CHANGES_LENGTH, SHARE_CHANGES_BYTES = 100, 2**20
DISK_PERIODS_LENGTH, DISK_PERIODS_BYTES = 180, 2**20
_LONGEST_DETAIL = 1000

_ROUTINE_REASONS = {Reason.ID_COUNT, Reason.MEMORY, Reason.STEPS, Reason.LOCAL, Reason.DISK}
_NOTABLE_EVENTS = {
    *("listening", "stopping", "job_started", "overridden", "rank_removed", "config_reloaded"),
    *("tokens_rotated", "certificates_rotated", "tokens_accepted", "certificates_accepted"),
    *("settings_applied", "host_recovered", "disk_recovered"),
}
"""Those that are kept although they are no warnings."""


class Kind(NamedTuple):
    field: str
    """Of a GetHistoryResponse."""
    entries: list[bytes]
    """Encoded, newest first."""


def rare_kind(decision: operator.Decision) -> str:
    """An empty text for a routine decision."""
    if reasons := set(decision.reasons) - _ROUTINE_REASONS:
        return min(reasons)
    return "" if decision.state in ("pending", "done", "observed") else "unfinished"


class Archive:
    def __init__(self) -> None:
        self._folds = History(operator.Decision, FOLDS_LENGTH, FOLDS_BYTES)
        self._rare: dict[str, History[operator.Decision]] = {}
        self._events: dict[str, History[operator.Event]] = {}
        self.share_changes = History(operator.ShareChange, SHARE_CHANGES_LENGTH, SHARE_CHANGES_BYTES)
        self.disk_periods = History(operator.DiskPeriod, DISK_PERIODS_LENGTH, DISK_PERIODS_BYTES)
        self._fold_ids: dict[tuple[object, ...], int] = {}
        """The ID of the last decision in each fold that may still grow."""
        self._keys = count(1)
        self.additions = self.rare_additions = 0
        """They only rise, and tell whoever stores the archive how urgent that is."""

    def note_rare_addition(self) -> None:
        self.additions += 1
        self.rare_additions += 1

    def add_decision(self, decision: operator.Decision) -> None:
        """One that has ended. It is changed if it joins a fold."""
        if kind := rare_kind(decision):
            self.note_rare_addition()
            if kind not in self._rare:
                self._rare[kind] = History(operator.Decision, RARE_LENGTH, RARE_BYTES)
            self._rare[kind].add(decision.id, decision)
            return
        self.additions += 1
        hour = decision.time // FOLD_SECONDS
        likeness = hour, decision.tbe, decision.state, decision.on_disk, *decision.reasons
        if earlier := self._folds.pop(self._fold_ids.pop(likeness, 0)):
            decision = _folded(*sorted((earlier, decision), key=lambda each: each.id))
        self._folds.add(decision.id, decision)
        self._fold_ids[likeness] = decision.id
        if len(self._fold_ids) > FOLDS_LENGTH:
            del self._fold_ids[next(iter(self._fold_ids))]

    def add_share_change(self, change: operator.ShareChange) -> None:
        self.additions += 1
        self.share_changes.add(next(self._keys), change)

    def add_disk_period(self, period: operator.DiskPeriod) -> None:
        self.additions += 1
        self.disk_periods.add(next(self._keys), period)

    def note_logged(self, time: float, level: int, name: str, fields: Mapping[str, object]) -> None:
        """Keep an event of the log if it is a warning, or changes what the daemon does."""
        warning = level >= logging.WARNING
        if warning or name in _NOTABLE_EVENTS:
            details = {key: _as_detail(value) for key, value in fields.items() if value is not None}
            self._add_event(operator.Event(time=time, name=name, warning=warning, details=details))

    def restore(self, stored: operator.GetHistoryResponse) -> None:
        for decision in sorted(stored.decisions, key=lambda decision: decision.id):
            self.add_decision(decision)
        for change in stored.share_changes:
            self.add_share_change(change)
        for period in stored.disk_periods:
            self.add_disk_period(period)
        for event in sorted(stored.events, key=lambda event: event.time):
            self._add_event(event)

    def by_kind(self) -> list[Kind]:
        return [
            *(Kind("decisions", list(kind.encoded())) for kind in (self._folds, *self._rare.values())),
            Kind("share_changes", list(self.share_changes.encoded())),
            Kind("disk_periods", list(self.disk_periods.encoded())),
            *(Kind("events", list(kind.encoded())) for kind in self._events.values()),
        ]

    def decisions(self) -> dict[int, bytes]:
        """Encoded, by ID."""
        return dict(chain.from_iterable(kind.items() for kind in (self._folds, *self._rare.values())))

    def events(self) -> Iterator[bytes]:
        """Encoded, newest first."""
        keyed = chain.from_iterable(kind.items() for kind in self._events.values())
        return (data for _, data in sorted(keyed, reverse=True))

    def _add_event(self, event: operator.Event) -> None:
        self.note_rare_addition()
        if event.name not in self._events:
            self._events[event.name] = History(operator.Event, EVENTS_LENGTH, EVENTS_BYTES)
        self._events[event.name].add(next(self._keys), event)


def _as_detail(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_LONGEST_DETAIL].encode(errors="backslashreplace").decode()  # a path need not be UTF-8


def _folded(first: operator.Decision, last: operator.Decision) -> operator.Decision:
    """`last`, standing for both. Either may be a fold already."""
    before, total = _as_fold(first), _as_fold(last)
    total.decisions += before.decisions
    total.since = min(total.since, before.since)
    for name, freed in before.freed.items():
        total.freed[name] = min(total.freed[name] + freed, LARGEST)
    return last


def _as_fold(decision: operator.Decision) -> operator.Fold:
    fold = decision.fold
    if not fold.decisions:
        fold.decisions, fold.since = 1, decision.time
        fold.freed.update({name: victim.freed for name, victim in decision.victims.items()})
    return fold
