"""The side of a TBE that an agent uses: its sizes and statistics, its gate, and eviction."""

from collections.abc import Mapping
from itertools import compress, repeat

import numpy as np

from evictd_core.spill import DiskStats
from evictd_core.summaries import MissCost, MissCurve
from evictd_core.tables import TableSpec, TableStats
from evictd_core.units import LARGEST
from evictd_worker.shortcuts import SoundCurve, SoundTotals
from evictd_worker.stores import Gate, Steering
from evictd_worker.tables.config import check_integer
from evictd_worker.tables.native.jit import Floats, Ints
from evictd_worker.tables.native.memory import trim_heap
from evictd_worker.tables.native.parts import Parts, sizes_of
from evictd_worker.tables.spill.agents_view import SpilledTables
from evictd_worker.tables.totals import instances
from evictd_worker.tables.training import Trainable

_LARGE_EVICTION = 1 << 18
"""From this many rows up, an eviction's scratch arrays are too large to leave with the allocator."""


class Budgeted(Trainable):
    _gate: Gate | None

    @property
    def nbytes(self) -> int:
        """The bytes that count against the budget: weights, optimizer state, scores, indexes, sketches and buffers."""
        with self._guard.lock:
            return self._life.nbytes

    def table_specs(self) -> list[TableSpec]:
        return self._life.specs()

    def stats(self) -> dict[str, TableStats]:
        return dict(zip(self._tables, self._life.totals.stats(), strict=True))

    def miss_curves(self) -> dict[str, MissCurve]:
        tables, steps, bands, costs = self._take_estimates()
        curves = instances(MissCurve, steps.tolist(), bands[:, 0].tolist(), bands[:, 1].tolist(), costs)
        return dict(zip(self._life.names[tables].tolist(), curves, strict=True))

    def _sound_totals(self) -> dict[str, SoundTotals]:
        return dict(zip(self._tables, self._life.totals.in_rows(), strict=True))

    def _sound_curves(self) -> dict[str, MissCurve]:
        tables, steps, bands, costs = self._take_estimates()
        sound = bands.min(initial=0) >= 0 and bands.sum() <= LARGEST / 2  # If not, the agent checks each.
        curves = instances(
            SoundCurve if sound else MissCurve, steps.tolist(), bands[:, 0], bands[:, 1], costs
        )
        return dict(zip(self._life.names[tables].tolist(), curves, strict=True))

    def _take_estimates(self) -> tuple[Ints, Ints, Floats, list[MissCost | None]]:
        with self._access():
            tables, steps, bands = self._life.tracker.take_curves()
            sums = self._life.miss_costs.take(tables).tolist()
        return tables, steps, bands, [MissCost(*own) if own[0] else None for own in sums]

    def stop_tracking(self) -> None:
        """Estimate no more miss curves or costs. They serve only adaptive shares and advice."""
        self._life.tracking = False

    def score_quantiles(self) -> dict[str, list[float]]:
        with self._access():
            tables, quantiles = self._life.policies.quantiles()
        return dict(zip(self._life.names[tables].tolist(), quantiles.tolist(), strict=True))

    def disk_tiers(self) -> list[SpilledTables]:
        return [SpilledTables(self.name, lambda: self._life, self._access)] if self._life.spill else []

    def spilled_counts(self) -> dict[str, int]:
        """The rows that each table has on the disk."""
        counts = self._life.spill.counts.tolist() if self._life.spill else repeat(0)
        return dict(zip(self._tables, counts, strict=False))

    def disk_stats(self) -> DiskStats:
        """What has gone to the disk and come from it, and what that has cost."""
        return tiers[0].disk_stats() if (tiers := self.disk_tiers()) else DiskStats()

    def set_gate(self, gate: Gate | None) -> None:
        self._gate = gate

    def steer(self, steering: Steering) -> None:
        with self._access():
            self._life.swaps.tables[:] = [name in steering.swapping for name in self._tables]
            self._life.policies.blend_for_loss(np.array([name in steering.for_loss for name in self._tables]))

    def take_swapped(self) -> dict[str, int]:
        freed = self._life.swaps.freed
        tables = freed.nonzero()[0]
        swapped = dict(zip(self._life.names[tables].tolist(), freed[tables].tolist(), strict=True))
        freed[tables] = 0
        return swapped

    def evict(self, keep: Mapping[str, int]) -> dict[str, int]:
        """Trim each named table to that many rows, and return how many each lost.

        Pinned IDs, and tables that are not evictable, stay. It is safe between a forward and its backward. If a table
        that has copies spills, it is a collective among them.
        """
        counts = list(keep.values())
        plain = keep.keys() <= self._numbers.keys() and set(map(type, counts)) <= {int}
        if not (plain and min(counts, default=0) >= 0 and max(counts, default=0) < 2**63):
            for name, count in keep.items():
                self._number(name)
                check_integer(f"table {name!r}", "the count to keep", count, 0)
        tables = np.array([self._numbers[name] for name in keep], np.int64)
        order = tables.argsort()  # Column blocks must meet in one order.
        with self._access():
            freed = self._life.evict(tables[order], np.array(counts, np.int64)[order], self.sum_over_blocks)
        if freed.sum() >= _LARGE_EVICTION:
            trim_heap()
        return dict(zip(self._life.names[tables[order]].tolist(), freed.tolist(), strict=True))

    def _ask_gate(self, new: Parts) -> Ints | None:
        if self._gate is None:
            return None
        names, counts = self._life.names[new["table"]].tolist(), sizes_of(new).tolist()
        answer = self._gate.admit(dict(compress(zip(names, counts, strict=True), counts)))
        allowed = list(map(answer.get, names, repeat(0)))
        if allowed == counts:
            return None
        bounded: Ints = np.array(allowed, np.float64).clip(0, counts).astype(np.int64)  # It may say infinity.
        return bounded
