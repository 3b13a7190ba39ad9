"""The life of a table's rows in training: looked up, admitted, scored, evicted and counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import numpy as np

from evictd_core.tables import AGE_BOUNDS, TableSpec, TableStats
from evictd_worker.tables import policies, threads
from evictd_worker.tables.admission import Admission
from evictd_worker.tables.config import Table
from evictd_worker.tables.distinct import Misses, distinct, misses
from evictd_worker.tables.expiry import Expiry
from evictd_worker.tables.ghosts import Ghosts
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.jit import Array
from evictd_worker.tables.rows import Rows
from evictd_worker.tables.tracking import Tracker

SumOverBlocks = Callable[[dict[str, Array]], None]
"""Adds to each table's float32 array, in place, the arrays of the ranks that hold its other columns."""


@dataclass(eq=False)
class Batch:
    """The distinct IDs of one training forward in one table."""

    ids: Array
    counts: Array
    positions: Array
    """For each lookup, where its ID stands in `ids`."""
    rows: Array
    """Kept true for as long as the batch lives. An ID that is evicted stays `ABSENT`, even if it returns."""
    missed: Misses
    wanted: Misses
    """Those of `missed` that passed admission."""


class Ledger:
    """A training forward calls `tick`, `look_up` and `admit`, in that order."""

    def __init__(self, table: Table, seed: int, state_width: int) -> None:
        self.table = table
        self.rows = Rows(table, seed, state_width)
        self.step = 0
        self.admission = Admission(table, seed)
        self.expiry = Expiry(table)
        self.ghosts = Ghosts()
        self.tracker = Tracker(table.policy)
        self.rounding_salt = table.salt(seed, "rounding")
        self._pinned = np.array(table.pinned, np.int64)
        self._in_flight: WeakSet[Batch] = WeakSet()
        self._lookups = self._misses = self._turned_away = self._returns = self._age_sum = 0
        self._age_buckets = np.zeros(len(AGE_BOUNDS) + 1, np.int64)
        self.spec: TableSpec = table.spec(
            row_bytes=self.rows.row_bytes + Ghosts.ROW_BYTES + Tracker.ROW_BYTES,
            fixed_bytes=self.admission.nbytes + self._pinned.nbytes + Tracker.FIXED_BYTES,
        )

    def stats(self) -> TableStats:
        return TableStats(
            lookups=self._lookups,
            misses=self._misses,
            turned_away=self._turned_away,
            returns=self._returns,
            age_buckets=tuple(self._age_buckets.tolist()),
            age_sum=self._age_sum,
        )

    def tick(self, now: float) -> None:
        """Begin a step, and drop the rows whose time is up."""
        self.step += 1
        oldest = self.expiry.oldest_allowed(self.step, now)
        if oldest is not None:
            expired = policies.ages(self.rows.records, self.step) > oldest
            expired[self._pinned_rows()] = False
            self._remove(np.flatnonzero(expired))

    def look_up(self, ids: Array) -> Batch:
        """Find and score the IDs that have rows, and see which of the others deserve one."""
        found, _ = threads.both(partial(distinct, ids), self.rows.catch_up, len(ids) * threads.ID_WORK)
        rows = np.empty(len(found.ids), np.int32)

        def find(part: slice) -> None:
            own = self.rows.find(found.ids[part], rows[part])
            policies.touch(self.table.policy, self.rows.records, own, found.counts[part], self.step)

        threads.split(find, len(rows), threads.ID_WORK)
        wanted = missed = misses(found, rows)
        if not self.admission.takes_all:
            passed = self.admission.judge(missed.ids, missed.counts, self.step)
            wanted = missed.where(passed | self._is_pinned(missed.ids))
        self._lookups += len(ids)
        self._misses += int(np.add.reduce(missed.counts))
        batch = Batch(*found, rows, missed, wanted)
        self._in_flight.add(batch)
        return batch

    def admit(self, batch: Batch, allowed: int) -> None:
        """Give rows to `allowed` of the wanted IDs: pinned ones first, then the batch's most frequent."""
        new, first = batch.wanted, len(self.rows)
        if len(new.ids) > allowed:
            new = new.where(self.ration(new.ids, new.counts, allowed))
        if not len(new.ids):
            return

        def append() -> None:
            batch.rows[new.places] = self.rows.append(new.ids)

        def recall() -> Array:
            self.ghosts.fit(first + len(new.ids))
            returns, scores = self.ghosts.recall(new.ids)
            self._returns += returns
            return scores

        _, scores = threads.both(append, recall, len(new.ids) * threads.ID_WORK)
        policies.start(self.table.policy, self.rows.records[first:], new.counts, scores, self.step)

    def ration(self, ids: Array, merits: Array, allowed: int) -> Array:
        """Mark the best `allowed` of some new IDs, and count the others as turned away."""
        admitted = np.ones(len(ids), np.bool_)
        if (refused := len(ids) - allowed) > 0:
            admitted[policies.lowest(np.where(self._is_pinned(ids), np.inf, merits), ids, refused)] = False
            self._turned_away += refused
        return admitted

    def worth(self, sum_over_blocks: SumOverBlocks | None) -> Array:
        """What each row is worth under the table's policy. Pinned rows, and only they, are infinite."""
        if self.table.policy == "l2":
            self.rows.fill()
            values = self.rows.weights.norms()
            if sum_over_blocks and self.table.columns:
                by_id = np.argsort(self.rows.records["id"])
                sum_over_blocks({self.table.name: (whole := values[by_id])})
                values[by_id] = whole
            np.nan_to_num(values, copy=False, nan=-1, posinf=-1)  # A row that has diverged goes first.
        else:
            values = policies.worth(self.table.policy, self.rows.records, self.step)
        values[self._pinned_rows()] = np.inf
        return values

    def evict(self, keep: int, sum_over_blocks: SumOverBlocks | None) -> int:
        """Trim to `keep` rows, or as near as pinned rows allow. Returns the rows freed."""
        count = len(self.rows) - max(keep, len(self._pinned_rows()))
        if count <= 0 or not self.table.evictable:
            return 0
        self._remove(policies.lowest(self.worth(sum_over_blocks), self.rows.records["id"], count))
        return count

    def clear(self) -> None:
        self.rows.clear()
        self._follow_rows()

    def _remove(self, rows: Array) -> None:
        if not len(rows):
            return
        ids, scores, ages = policies.retire(self.rows.records, rows, self.step)
        remember = partial(self._remember, ids, scores, ages, len(self.rows) - len(rows))
        threads.both(partial(self.rows.remove, rows, ids), remember, len(rows) * threads.ID_WORK)
        self._follow_rows()

    def _remember(self, ids: Array, scores: Array, ages: Array, rows_left: int) -> None:
        self.ghosts.fit(rows_left)
        self.ghosts.remember(ids, scores)
        up_to = [np.count_nonzero(ages <= bound) for bound in AGE_BOUNDS]
        self._age_buckets += np.diff([0, *up_to, len(ages)])
        self._age_sum += int(ages.sum(dtype=np.int64))

    def _follow_rows(self) -> None:
        """Point gradients in flight at the rows that their IDs have now, before any evicted ID can return."""
        for batch in self._in_flight:
            batch.rows = np.where(batch.rows == ABSENT, batch.rows, self.rows.find(batch.ids))

    def _pinned_rows(self) -> Array:
        if not len(self._pinned):
            return self._pinned
        rows = self.rows.find(self._pinned)
        return rows[rows != ABSENT]  # type: ignore[no-any-return]

    def _is_pinned(self, ids: Array) -> Array:
        if not len(self._pinned):
            return np.zeros(len(ids), np.bool_)
        return np.equal(self._pinned.take(np.searchsorted(self._pinned, ids), mode="clip"), ids)
