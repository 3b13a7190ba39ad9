"""Times to live, turned into the greatest age in steps that a row may have."""

import numpy as np

from evictd_worker.tables.config import Table
from evictd_worker.tables.jit import Array

_SWEEPS = 16
"""Sweeps for each time to live. A sweep reads every record, so it is not done at every step."""


class Expiry:
    """Rows carry only the step of their last lookup; a few marks of (step, time) say when steps happened."""

    def __init__(self, table: Table) -> None:
        self._steps, self._seconds = table.ttl_steps, table.ttl_seconds
        self._marks: list[tuple[int, float]] = []
        """Spans of steps: the last step of each, and the latest time in it. The last span is still open."""

    def oldest_allowed(self, step: int, now: float) -> int | None:
        """Called as each step begins. If a sweep is due, says above what age rows go."""
        limits = []
        if self._steps is not None and step % max(1, self._steps // _SWEEPS) == 0:
            limits.append(self._steps)
        if self._seconds is not None:
            while self._marks and now - self._marks[0][1] > self._seconds:
                limits.append(step - self._marks.pop(0)[0] - 1)
            self._mark(step, now, self._seconds / _SWEEPS)
        return min(limits) if limits else None

    def postpone(self, step: int) -> None:
        """Date the latest step by the next one, since rows were added to it after an unknown time."""
        if self._marks and self._marks[-1][0] == step:
            self._marks[-1] = step - 1, self._marks[-1][1]

    def _mark(self, step: int, now: float, span: float) -> None:
        if self._marks and now // span <= self._marks[-1][1] // span:
            now = max(now, self._marks.pop()[1])
        self._marks.append((step, now))

    def state(self) -> Array:
        return np.array(self._marks, np.float64).reshape(-1, 2)

    def restore(self, state: Array | None) -> None:
        self._marks = [] if state is None else [(int(step), time) for step, time in state.tolist()]
