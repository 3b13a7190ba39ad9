"""Times to live, turned into the greatest age in steps that a row may have."""

from collections.abc import Sequence

import numpy as np

from evictd_worker.tables.config import Table
from evictd_worker.tables.eviction.clock import SWEEPS, Mark, StepDates
from evictd_worker.tables.native.jit import Array, Ints

_NEVER = np.iinfo(np.int64).max


class Expiry:
    """Tables with the same time to live and the same past share their dates, so a step reads the clock once for all."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._ttl_steps = np.array([table.ttl_steps or _NEVER for table in tables], np.int64)
        self._sweep_every = np.maximum(1, self._ttl_steps // SWEEPS)
        self._dates = {
            number: StepDates(table.name, table.ttl_seconds)
            for number, table in enumerate(tables)
            if table.ttl_seconds is not None
        }
        self._sharers: list[tuple[StepDates, Ints]] | None = None
        self._applies = bool(self._dates) or any(table.ttl_steps for table in tables)

    def __bool__(self) -> bool:
        return self._applies

    def due(self, steps: Ints, now: float) -> tuple[Ints, Ints]:
        """Called as each step begins. The tables in which a sweep is due, and above what age their rows go."""
        limits = np.where(steps % self._sweep_every == 0, self._ttl_steps, _NEVER)
        if self._sharers is None:
            self._sharers = self._share_dates(steps)
        for dates, tables in self._sharers:
            step = int(steps[tables[0]])
            if (expired := dates.advance(step, now)) is not None:
                limits[tables] = np.minimum(limits[tables], step - expired - 1)
        tables = np.flatnonzero(limits != _NEVER)
        return tables, limits[tables]

    def postpone(self, table: int, step: int) -> None:
        """Date the latest step by the next one, since rows were added to it after an unknown time."""
        if table in self._dates:
            self.restore(table, self.state(table))
            self._dates[table].postpone(step)

    def state(self, table: int) -> Array:
        return np.array(self._dates[table].state() if table in self._dates else [], np.float64).reshape(-1, 2)

    def restore(self, table: int, state: Array | None) -> None:
        """The table gets dates of its own, until the next step finds that they equal others."""
        if table in self._dates:
            dates = self._dates[table] = self._dates[table].blank(self._tables[table].name)
            dates.restore([] if state is None else [Mark(int(step), time) for step, time in state.tolist()])
            self._sharers = None

    def _share_dates(self, steps: Ints) -> list[tuple[StepDates, Ints]]:
        alike: dict[object, list[int]] = {}
        for table, dates in self._dates.items():
            alike.setdefault((dates.ttl, steps[table], *dates.state()), []).append(table)
        for tables in alike.values():
            self._dates.update(dict.fromkeys(tables, self._dates[tables[0]]))
        return [(self._dates[tables[0]], np.array(tables)) for tables in alike.values()]
