"""The new IDs that each table has lately asked for.

Only a full worker reads this, so a step merely keeps what was asked, and the sums are made on the first read.
Copies of a table ask alike, and so expect alike if they all `look_back` at every step.
"""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from evictd_core.division import Counts

WINDOW = 64
"""The steps that count as lately."""
LONGEST_GAP = 1024
"""A burst that comes again within so many steps is a habit."""
_BURSTS = 8
_MOST_CALLS = 32

Asks = list[Mapping[str, int]]


class Demand:
    def __init__(self, names: Sequence[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(names)}
        self._this_step: Asks = []
        self._unread: deque[Asks] = deque(maxlen=WINDOW)
        self._steps = np.zeros((WINDOW, len(names)), np.int64)
        self._newest = self._step = 0
        self._unpaid, self._twice, self._once = np.zeros((3, len(names)), np.int64)
        self._bursts = _Bursts(len(names))

    def note(self, wanted: Mapping[str, int]) -> None:
        if len(self._this_step) >= _MOST_CALLS:
            self._this_step = [dict(zip(self.numbers, self.so_far().tolist(), strict=True))]
        self._this_step.append(dict(wanted))

    def end_step(self) -> None:
        self._unread.append(self._this_step)
        self._this_step = []
        self._step += 1

    def so_far(self) -> Counts:
        """In the step under way."""
        return self.by_number(self._this_step)

    def last(self) -> Counts:
        """In the last finished step."""
        self.look_back()
        last: Counts = self._steps[self._newest]
        return last

    def expected(self, ids: Counts) -> Counts:
        """The room that a step may want: a little over the most that was asked twice. One burst is no habit."""
        self.look_back()
        twice = np.maximum(self._twice, self.rare())
        expected: Counts = np.maximum(twice + twice // 8, np.minimum(self._once, ids // 64 + 1))
        return expected

    def rare(self) -> Counts:
        """What each table asks for only now and then, as of the last `look_back`."""
        return self._bursts.due(self._step)

    def unpaid(self) -> Counts:
        """What each table has asked for lately, and since it last made room."""
        self.look_back()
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

    def look_back(self) -> None:
        """Read the steps since the last call. Only the newest is examined for a burst."""
        if not self._unread:
            return
        several = len(self._unread) > 1
        while self._unread:
            asked = self.by_number(self._unread.popleft())
            if not self._unread:
                usual = self._largest_two()[0] if several else self._twice
                self._bursts.note(asked * (asked > 2 * usual), self._step)
            self._newest = (self._newest + 1) % WINDOW
            self._steps[self._newest] = asked
            self._unpaid += asked
        self._unpaid = np.minimum(self._unpaid, self._steps.sum(axis=0))
        self._twice, self._once = self._largest_two()

    def _largest_two(self) -> Counts:
        return np.partition(self._steps, WINDOW - 2, axis=0)[-2:]


class _Bursts:
    """Asks that stand out from a table's recent ones. One that comes again is due for twice as long as it took."""

    def __init__(self, tables: int) -> None:
        self._sizes, self._steps = np.zeros((2, _BURSTS, tables), np.int64)
        self._habit, self._until = np.zeros((2, tables), np.int64)

    def note(self, asked: Counts, step: int) -> None:
        if not len(at := asked.nonzero()[0]):
            return
        sizes, steps, habit = self._sizes[:, at], self._steps[:, at], self.due(step)[at]
        earlier = sizes * (step - steps <= LONGEST_GAP)
        twice = np.minimum(asked[at], earlier.max(axis=0))
        gap = step - (steps * (2 * earlier >= twice)).max(axis=0)
        self._habit[at] = np.maximum(twice, habit)
        self._until[at] = np.maximum(self._until[at], (step + 2 * gap) * (2 * twice > habit))
        self._sizes[1:, at], self._steps[1:, at] = sizes[:-1], steps[:-1]
        self._sizes[0, at], self._steps[0, at] = asked[at], step

    def due(self, step: int) -> Counts:
        due: Counts = self._habit * (step <= self._until)
        return due
