"""The new IDs that each table has lately asked for.

Only a full worker reads this, so a step merely keeps what was asked, and the sums are made on the first read.
Copies of a table ask alike, and so expect alike.
"""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from evictd_core.division import Counts

WINDOW = 64
"""The steps that count as lately."""
_MOST_CALLS = 32

Asks = list[Mapping[str, int]]


class Demand:
    def __init__(self, names: Sequence[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(names)}
        self._this_step: Asks = []
        self._unread: deque[Asks] = deque(maxlen=WINDOW)
        self._steps = np.zeros((WINDOW, len(names)), np.int64)
        self._newest = 0
        self._unpaid, self._twice, self._once = np.zeros((3, len(names)), np.int64)

    def note(self, wanted: Mapping[str, int]) -> None:
        if len(self._this_step) >= _MOST_CALLS:
            self._this_step = [dict(zip(self.numbers, self.so_far().tolist(), strict=True))]
        self._this_step.append(dict(wanted))

    def end_step(self) -> None:
        self._unread.append(self._this_step)
        self._this_step = []

    def so_far(self) -> Counts:
        """In the step under way."""
        return self.by_number(self._this_step)

    def last(self) -> Counts:
        """In the last finished step."""
        self._catch_up()
        last: Counts = self._steps[self._newest]
        return last

    def expected(self, ids: Counts) -> Counts:
        """The room that a step may want: a little over the most that was asked twice. One burst is no habit."""
        self._catch_up()
        expected: Counts = np.maximum(self._twice + self._twice // 8, np.minimum(self._once, ids // 64 + 1))
        return expected

    def unpaid(self) -> Counts:
        """What each table has asked for lately, and since it last made room."""
        self._catch_up()
        unpaid: Counts = self._unpaid
        return unpaid

    def pay(self, rows: Counts) -> None:
        self._unpaid = np.where(rows > 0, 0, self.unpaid())

    def by_number(self, asks: Asks) -> Counts:
        counts = np.zeros(len(self.numbers), np.int64)
        for wanted in asks:
            tables = np.fromiter(map(self.numbers.__getitem__, wanted), np.intp, len(wanted))
            counts[tables] += np.fromiter(wanted.values(), np.int64, len(wanted))
        return counts

    def _catch_up(self) -> None:
        if not self._unread:
            return
        while self._unread:
            self._newest = (self._newest + 1) % WINDOW
            self._steps[self._newest] = self.by_number(self._unread.popleft())
            self._unpaid += self._steps[self._newest]
        self._unpaid = np.minimum(self._unpaid, self._steps.sum(axis=0))
        self._twice, self._once = np.partition(self._steps, WINDOW - 2, axis=0)[-2:]
