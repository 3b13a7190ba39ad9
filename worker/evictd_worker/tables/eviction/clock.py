"""When steps happened, by a clock that may jump.

All that is decided here follows from the sequence of clock readings, which copies of a table share. A *jump* is
logged, and believed at the third reading in a row that shows it: after downtime a clock stays where it is.

    jumps for one or two readings, or is not finite   rows expire again once the readings are sound
    jumps ahead and stays, as after a pause           they have aged by the gap, and expire at the third step
    moves in big steps, as event time can             they expire on time from the fourth reading
    jumps back and stays                              they keep their ages, and age on by the new clock
    was set back, and later jumps about as far ahead  they keep their ages, since that puts the clock right

A clock that is wrongly ahead for three readings cannot be told from downtime. If that may be, use `ttl_steps`.
"""

import logging
import math
import sys
from itertools import pairwise
from typing import NamedTuple

log = logging.getLogger("evictd")

SWEEPS = 16
"""Sweeps for each time to live. A sweep reads every record, so it is not done at every step."""
_LEAST_JUMP = 300.0
"""Seconds. A shorter gap between readings is a slow step, and so is one shorter than the time between sweeps."""
_READINGS_TO_BELIEVE = 3
_NO_STEP = -1
"""A stored mark with this step dates no row. Its time is the clock's setback, and doubted readings follow it."""
_PACE = -2
"""A stored mark with this step comes last, and its time is the clock's pace."""
_PACE_KEPT = 0.75
"""Each step keeps this much of the pace, so it fades once a clock has caught up with the present."""


class Mark(NamedTuple):
    step: int
    time: float


class StepDates:
    """Rows carry only the step of their last lookup; a few marks say when steps happened.

    A step without a believed reading takes the date of the next step that has one, which errs towards keeping.
    """

    def __init__(self, table: str, ttl: float) -> None:
        self._table, self.ttl, self._span = table, ttl, ttl / SWEEPS
        self._longest_gap = max(self._span, _LEAST_JUMP)
        self._marks: list[Mark] = []
        """Spans of steps: the last step of each, and the latest time in it. The last span is still open."""
        self._doubts: list[Mark] = []
        """The latest readings, while they are a jump away from the last mark."""
        self._setback = 0.0
        """How far the clock was set back. A jump ahead by about as much puts that right, and is no downtime."""
        self._pace = 0.0
        """Seconds a step, for a clock whose every step would otherwise be a jump. Event time can be one."""
        self._odd_readings = 0

    def blank(self, table: str) -> "StepDates":
        """Dates without marks, which go on warning as rarely as these."""
        dates = StepDates(table, self.ttl)
        dates._odd_readings = self._odd_readings
        return dates

    def advance(self, step: int, now: float) -> int | None:
        """Take a step's reading. Returns the last step whose time has run out since the call before."""
        if not math.isfinite(now):
            self._warn(f"read {now}, which is ignored")
            return None
        # The very first gap may be the clock's pace, so its warning waits.
        opening = bool(self._marks) and self._marks[-1].step <= 1
        if self._is_jump(step, now):
            if not (self._doubts or opening):
                self._warn_of_jump(now - self._marks[-1].time)
            self._doubts.append(Mark(step, now))
        doubted = self._doubts[0].time - self._marks[-1].time if self._doubts else 0
        if len(self._doubts) == _READINGS_TO_BELIEVE:
            self._settle_doubts()
        if not self._is_jump(step, now):
            self._doubts.clear()
            self._mark(step, now)
        if opening and doubted and self._marks[-1].step > 1 and not self._pace:
            self._warn_of_jump(doubted)

        expired, believed = None, min(now, self._marks[-1].time)
        while believed - self._marks[0].time > self.ttl:
            expired = self._marks.pop(0).step
        return expired

    def postpone(self, step: int) -> None:
        marks = self._doubts or self._marks
        if marks and marks[-1].step == step:
            marks[-1] = marks[-1]._replace(step=step - 1)

    def state(self) -> list[Mark]:
        if not (self._setback or self._doubts or self._pace):
            return self._marks
        pace = [Mark(_PACE, self._pace)] if self._pace else []
        return [*self._marks, Mark(_NO_STEP, self._setback), *self._doubts, *pace]

    def restore(self, marks: list[Mark]) -> None:
        self._pace = marks[-1].time if marks and marks[-1].step == _PACE else 0.0
        marks = [mark for mark in marks if mark.step != _PACE]
        end = next((place for place, mark in enumerate(marks) if mark.step == _NO_STEP), len(marks))
        self._marks, self._doubts = marks[:end], marks[end + 1 :][1 - _READINGS_TO_BELIEVE :]
        self._setback = marks[end].time if end < len(marks) else 0.0

    def _is_jump(self, step: int, now: float) -> bool:
        if not self._marks:
            return False
        last = self._marks[-1]
        ahead = max(self._longest_gap, self._pace * (step - last.step + 1))
        return not -self._longest_gap <= now - last.time <= ahead

    def _settle_doubts(self) -> None:
        """Believe as much of the jump as all the doubted readings show."""
        last = self._marks[-1].time
        if len({doubt.time > last for doubt in self._doubts}) > 1:
            del self._doubts[0]
            return
        nearest = min(self._doubts, key=lambda doubt: abs(doubt.time - last))
        strides = [(b.time - a.time) / max(b.step - a.step, 1) for a, b in pairwise(self._doubts)]
        del self._doubts[: self._doubts.index(nearest) + 1]
        if nearest.time < last:
            self._setback = min(self._setback + last - nearest.time, sys.float_info.max)
            self._redate(nearest.time)
        elif self._setback / 2 <= nearest.time - last <= self._setback * 2:
            self._redate(nearest.time)
            self._setback = 0.0
        self._mark(*nearest)
        self._set_pace(min(strides))
        while self._pace and self._doubts and not self._is_jump(*self._doubts[0]):
            self._mark(*self._doubts.pop(0))

    def _set_pace(self, pace: float) -> None:
        self._pace = pace if self._longest_gap < 2 * pace < math.inf else 0.0

    def _redate(self, time: float) -> None:
        """Move the last mark to `time`. The others keep their ages, less any jump, which may have been false."""
        later, redated = self._marks[-1].time, []
        for mark in reversed(self._marks):
            gap, later = later - mark.time, mark.time
            time -= gap if gap <= max(self._longest_gap, 2 * self._pace) + self._span else 0
            redated.append(Mark(mark.step, time))
        self._marks = redated[::-1]

    def _mark(self, step: int, now: float) -> None:
        if self._pace and self._marks:
            last = self._marks[-1]
            self._set_pace(max((now - last.time) / max(step - last.step, 1), self._pace * _PACE_KEPT))
        if self._marks and now // self._span <= self._marks[-1].time // self._span:
            now = max(now, self._marks.pop().time)
        self._marks.append(Mark(step, now))

    def _warn_of_jump(self, seconds: float) -> None:
        self._warn(
            f"jumped by {seconds:+.6g} s, which is ignored unless"
            f" {_READINGS_TO_BELIEVE} readings in a row bear it out"
        )

    def _warn(self, what: str) -> None:
        """Ever more rarely, since a broken clock is read at every step."""
        self._odd_readings += 1
        if self._odd_readings.bit_count() == 1:
            log.warning("evictd: the clock for ttl_seconds of table %r %s", self._table, what)
