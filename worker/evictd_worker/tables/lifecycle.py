"""The life of a TBE's rows in training: looked up, admitted, trained and evicted.

Each method serves all tables in a fixed number of calls. It decides what happens to rows, and the store does it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from evictd_core.spill import BUFFER_ROW_BYTES, FIXED_BYTES, INDEX_ROW_BYTES
from evictd_core.tables import TableSpec
from evictd_worker.tables import estimate_bytes
from evictd_worker.tables.blocks import SumOverBlocks, sum_parts
from evictd_worker.tables.config import Table
from evictd_worker.tables.eviction import selection
from evictd_worker.tables.eviction.expiry import Expiry
from evictd_worker.tables.eviction.ghosts import Ghosts
from evictd_worker.tables.eviction.pins import Pins
from evictd_worker.tables.eviction.policies import Policies
from evictd_worker.tables.eviction.swaps import Swaps
from evictd_worker.tables.eviction.victims import Victims
from evictd_worker.tables.gradients import sums
from evictd_worker.tables.gradients.in_flight import InFlight
from evictd_worker.tables.gradients.miss_costs import MissCosts
from evictd_worker.tables.gradients.waiting import Waiting
from evictd_worker.tables.lookup.admission import Admission
from evictd_worker.tables.lookup.distinct import SPILLED, Batch, Distinct, Misses, misses
from evictd_worker.tables.lookup.tracking import Tracker
from evictd_worker.tables.native import threads
from evictd_worker.tables.native.jit import Array, Flags, Ints
from evictd_worker.tables.native.parts import Parts, parts_of, sizes_of, where
from evictd_worker.tables.native.threads import ID_WORK
from evictd_worker.tables.optimizers import Hyperparameters, Method, RowGradients, state_width
from evictd_worker.tables.spill import sweeps
from evictd_worker.tables.spill.overdraft import Overdraft
from evictd_worker.tables.spill.settings import Spill
from evictd_worker.tables.spill.tier import SpillTier
from evictd_worker.tables.storage import ABSENT, Newcomers, RowStore
from evictd_worker.tables.totals import Totals

AskGate = Callable[[Parts], Ints | None]
"""Given parts of new IDs, how many of each may have rows, or None if all may."""


class Lifecycle:
    def __init__(
        self, tables: Sequence[Table], seed: int, method: Method, spill: Spill | None = None
    ) -> None:
        self.store = store = RowStore(tables, seed, [state_width(method, table.dim) for table in tables])
        self.steps = np.zeros(len(tables), np.int64)
        self.admission, self.expiry = Admission(tables, seed), Expiry(tables)
        self.policies, self._pins = Policies(tables, store, self.steps), Pins(tables, store)
        self.ghosts, self.totals = Ghosts(len(tables)), Totals(len(tables))
        self.tracker = Tracker(store, self.policies.formulas)
        self.tracking = True
        self._in_flight = InFlight(store)

        self.names = np.array([table.name for table in tables], object)
        self.dims = np.array([table.dim for table in tables], np.int64)
        self.means = np.array([table.pooling == "mean" for table in tables], np.bool_)
        self._evictable = np.array([table.evictable for table in tables], np.bool_)
        self._has_blocks = np.array([bool(table.columns) for table in tables], np.bool_)
        self._frozen: Flags | None = None
        self._admits_at_once = np.array(
            [each.admit_after == each.admit_probability == 1 for each in tables], np.bool_
        )
        self._victims = Victims(store, self.policies, self._pins, self.names, self._has_blocks)
        self.miss_costs, self.swaps = MissCosts(store, self.dims, self.means), Swaps(len(tables))
        self.waiting = Waiting(self.dims, self._in_flight.add)
        self.row_bytes = store.row_bytes + estimate_bytes.ROW_BYTES
        self.fixed_bytes = (
            self.admission.nbytes + self._pins.nbytes + store.fixed_bytes + estimate_bytes.FIXED_BYTES
        )

        tier = spill and SpillTier(spill, store)
        self.spill = tier if tier and tier.spills.any() else None
        spills = self.spill.spills if self.spill else np.zeros(len(tables), np.bool_)
        self.row_bytes += BUFFER_ROW_BYTES * spills
        self._overdraft = Overdraft(spills, self.row_bytes, self._has_blocks)

    @property
    def nbytes(self) -> int:
        own = int((self.fixed_bytes + self.store.counts * self.row_bytes).sum())
        if not self.spill:
            return own
        return own + int(INDEX_ROW_BYTES * self.spill.counts.sum() + FIXED_BYTES * self.spill.spills.sum())

    def has_rows(self) -> bool:
        return bool(self.store.counts.any() or (self.spill and self.spill.disk.is_started))

    def specs(self) -> list[TableSpec]:
        sizes = zip(self.store.tables, self.row_bytes.tolist(), self.fixed_bytes.tolist(), strict=True)
        return [table.spec(row_bytes=row, fixed_bytes=fixed) for table, row, fixed in sizes]

    def freeze(self, tables: Sequence[int]) -> None:
        """From now on, these tables alone gain, change and expire no row."""
        self._frozen = np.isin(np.arange(len(self.steps)), tables) if tables else None

    # A training forward.

    def step(self, parts: Parts, ids: Ints, now: float, ask_gate: AskGate, *, begins: bool = True) -> Batch:
        """Drop the rows whose time is up, find and score these IDs, and give rows to those that get in."""
        if begins:
            self.steps += 1
            if self.expiry:
                self._expire(now)
        batch = self._look_up(parts, ids)
        restored = self._restore(batch, ABSENT, as_use=True) if self.spill else None
        new = misses(batch.found, batch.rows, self.totals.lookups, self.totals.misses)
        if self._frozen is not None:
            new = new.where(np.repeat(~self._frozen[new.parts["table"]], sizes_of(new.parts)))
        if not self.admission.takes_all:
            passed = self.admission.judge(new.parts, new.ids, new.counts, self.steps)
            new = new.where(passed | self._pins.among(new.parts, new.ids))
        if (allowed := self.find_room(new.parts, ask_gate, restored)) is not None:
            if self.swaps.tables.any():
                allowed = allowed + self._swap_out(new.parts, allowed, batch)
            new = new.where(self.ration(new.parts, new.ids, new.counts, allowed))
        if len(new.ids):
            self._admit(batch, new)
        if self.tracking:
            self.tracker.note(batch)
        return batch

    def find_room(self, new: Parts, ask_gate: AskGate, restored: Ints | None = None) -> Ints | None:
        """How many of each part's IDs may have a row, or None if all may. Follow it with `repay`."""
        if not self.spill:
            return ask_gate(new) if sizes_of(new).any() else None
        fresh = np.zeros_like(self.steps)
        fresh[new["table"]] = sizes_of(new)
        wanted = fresh if restored is None else fresh + restored
        tables = wanted.nonzero()[0]
        if not len(tables) or (given := ask_gate(parts_of(tables, wanted[tables])[0])) is None:
            return None
        allowed, unpinned = np.zeros_like(fresh), self.store.counts - self._pins.counts
        allowed[tables] = given
        admitted = self._overdraft.cover(
            fresh, wanted - fresh, allowed, unpinned, can_spill=not self.spill.is_dropping
        )
        return admitted.take(new["table"])

    def repay(self, sum_over_blocks: SumOverBlocks | None, needed: Batch | None = None) -> None:
        """Spill as many rows as the call that now ends has taken on credit. Those that are `needed` go last."""
        if self.spill and len(tables := (owed := self._overdraft.rows).nonzero()[0]):
            keep, owed[:] = np.maximum(self.store.counts - owed, 0)[tables], 0
            self.spill.made_room[tables] += self.evict(
                tables, keep, sum_over_blocks, [needed] if needed else ()
            )

    def find(self, parts: Parts, ids: Ints) -> AbstractContextManager[Ints]:
        """The row of each ID, to read meanwhile, wherever it is kept. It changes nothing."""
        rows = self.store.find(parts, ids)
        return self.spill.lending(parts, ids, rows) if self.spill else nullcontext(rows)

    def peek(self, parts: Parts, ids: Ints, *, restoring: bool = True) -> Batch:
        """Find rows to train, and change none. Spilled ones come back on credit."""
        found = Distinct.room_for(parts, len(ids))
        found.number(parts, ids)
        self._in_flight.add(batch := Batch(found, self.store.find(found.parts, found.ids)))
        if self.spill and restoring:
            self._overdraft.rows += self._restore(batch, ABSENT)
        return batch

    def newcomers(self, ids: Ints) -> Newcomers:
        """For lookups whose `step` is yet to come."""
        return Newcomers(
            ids, self._admits_at_once if self._frozen is None else self._admits_at_once & ~self._frozen
        )

    def ration(self, parts: Parts, ids: Ints, merits: Array, allowed: Ints) -> Flags:
        """Flag the best `allowed` of each part's new IDs, pinned ones first, and count the others as turned away."""
        refused = np.maximum(sizes_of(parts) - np.maximum(allowed, 0), 0)
        self.totals.turned_away[parts["table"]] += refused
        merits = merits.astype(np.float32)
        if self._pins:
            merits[self._pins.among(parts, ids)] = np.inf
        return ~selection.lowest(parts, merits, ids, refused)

    def _look_up(self, parts: Parts, ids: Ints) -> Batch:
        found = Distinct.room_for(parts, len(ids))
        if threads.side_by_side(parts, work := len(ids) * ID_WORK):
            prepare = partial(self.store.prepare_to_find, parts, len(ids))
            threads.both(partial(found.number, parts, ids), prepare, parts, work=work)
        else:
            found.number(parts, ids)
        batch = Batch(found, self.store.find(found.parts, found.ids))
        self.policies.note_lookups(found.parts, batch.rows, found.counts)
        self._in_flight.add(batch)
        return batch

    def _restore(self, batch: Batch, which: int, *, as_use: bool = False) -> Ints:
        """Look on the disk for the batch's IDs that have this for a row. Returns how many each table gained."""
        assert self.spill is not None
        found, before = batch.found, self.store.counts.copy()
        parts, items = where(found.parts[self.spill.spills[found.parts["table"]]], batch.rows == which)
        if len(items):
            parts = parts_of(parts["table"], sizes_of(parts))[0]
            batch.rows[items] = rows = self.spill.restore(parts, found.ids.take(items))
            self.ghosts.fit(parts, self.store.counts[parts["table"]], 0)
            if as_use:
                self.policies.note_lookups(parts, rows, found.counts.take(items))
        gained: Ints = self.store.counts - before
        return gained

    def _swap_out(self, new: Parts, allowed: Ints, batch: Batch) -> Ints:
        """Evict a row for each new ID that the gate had no room for. Returns how many each part lost."""
        tables, counts = new["table"], self.store.counts[new["table"]]
        spare = counts - self._pins.counts[tables] - (sizes_of(batch.found.parts) - sizes_of(new))
        wanted = self.swaps.wanted(tables, sizes_of(new) - allowed, counts, spare)
        # Earlier calls of the same step may still await their gradients.
        earlier = *self._in_flight.awaiting_gradients, *self.waiting.batches
        needed = [*(other for other in earlier if other is not batch), batch]
        freed = self.evict(tables, counts - wanted, None, needed) if wanted.any() else wanted
        self.swaps.freed[tables] += freed
        return freed

    def _admit(self, batch: Batch, new: Misses) -> None:
        self.ghosts.fit(new.parts, self.store.counts[new.parts["table"]], +1)
        rows, remembered = self.store.add(new.parts, new.ids), np.empty(len(new.ids), np.float32)
        # The index is in the cache now. Another thread can do it later for free.
        if threads.available() == 1:
            self.store.prepare_to_find(new.parts, len(new.ids))
        self.ghosts.recall(new.parts, new.ids, remembered, self.totals.returns)
        self.policies.note_new(new.parts, rows, new.counts, remembered)
        batch.give_rows(new, rows)
        if self.spill:
            self._in_flight.note_admission(new.parts)

    # A backward pass.

    def overflowed(
        self, forwards: Sequence[sums.BagGradients], sum_over_blocks: SumOverBlocks | None
    ) -> bool:
        """Whether a gradient is not finite, here or in another block of columns."""
        overflowed = not all(forward.all_finite(self.dims) for forward in forwards)
        names = self.names[self._has_blocks].tolist()
        if not (sum_over_blocks and names):
            return overflowed
        votes = np.full((len(names), 1), overflowed, np.float32)
        sum_over_blocks(dict(zip(names, votes, strict=True)))
        return bool(votes.any())

    def update(
        self,
        forwards: Sequence[sums.BagGradients],
        factor: float,
        settings: Hyperparameters,
        sum_over_blocks: SumOverBlocks | None,
    ) -> None:
        """Apply the gradients of one backward pass, multiplied by `factor`."""
        self._apply(self._by_row(forwards, factor), settings, sum_over_blocks)

    def note_costs(self, forwards: Sequence[sums.BagGradients], factor: float | None) -> None:
        if self.tracking and factor:
            self.miss_costs.note(forwards, factor)

    def count_non_finite(self, forwards: Sequence[sums.BagGradients]) -> None:
        """For a pass that is dropped whole."""
        gradients = self._by_row(forwards, 1.0)
        self.totals.note_non_finite(gradients.parts, ~np.isfinite(self.store.gradient_squares(gradients)))

    def keep_waiting(self, forwards: Sequence[sums.BagGradients], factor: float) -> None:
        self._bring_back(self.waiting.batches)
        for forward in forwards:
            gradients = self._by_row([forward], factor / self.waiting.factor)
            squares = self.waiting.add(gradients, forward.batch)
            if not squares.max(initial=0) < np.inf:
                self.totals.note_non_finite(gradients.parts, ~np.isfinite(squares))

    def rescale_waiting(self, factor: float) -> None:
        """A factor that is not finite spoils all that waits, and all that is added to it."""
        self.waiting.factor *= factor
        if not (factor and self.waiting.factor):
            self._drop_waiting()

    def apply_waiting(self, settings: Hyperparameters, sum_over_blocks: SumOverBlocks | None) -> None:
        if self.waiting and math.isfinite(self.waiting.factor):
            self._bring_back(self.waiting.batches)
            self._apply(self.waiting.by_row(), settings, sum_over_blocks, counted=True)
        self._drop_waiting()

    def _drop_waiting(self) -> None:
        self.waiting.clear()
        self.miss_costs.settle(applied=False)

    def _bring_back(self, batches: Iterable[Batch]) -> None:
        """Restore, on credit, the rows that were spilled since these batches' forwards."""
        for batch in batches if self.spill else ():
            if batch.has_spilled:
                self._in_flight.find_returned(batch)
                self._overdraft.rows += self._restore(batch, SPILLED)
                batch.has_spilled = False

    def _by_row(self, forwards: Sequence[sums.BagGradients], factor: float) -> RowGradients:
        self._bring_back(forward.batch for forward in forwards)
        for forward in forwards:
            forward.batch.had_gradients = True
        gradients = sums.by_row(forwards, self.means, factor)
        if self._frozen is None:
            return gradients
        return gradients._replace(parts=gradients.parts[~self._frozen[gradients.parts["table"]]])

    def _apply(
        self,
        gradients: RowGradients,
        settings: Hyperparameters,
        sum_over_blocks: SumOverBlocks | None,
        *,
        counted: bool = False,
    ) -> None:
        if sum_over_blocks and settings.method == "rowwise_adagrad":
            gradients = self._with_whole_rows(gradients, settings.l2_decay, sum_over_blocks)
        non_finite = self.store.update(gradients, settings, self.steps)
        self.miss_costs.settle(applied=True)
        if not counted:
            self.totals.note_non_finite(gradients.parts, non_finite)

    def _with_whole_rows(
        self, gradients: RowGradients, l2_decay: float, sum_over_blocks: SumOverBlocks
    ) -> RowGradients:
        shared = self._has_blocks[gradients.parts["table"]]
        if not shared.any():
            return gradients
        squares = self.store.gradient_squares(gradients, l2_decay)
        parts, totals = sums.with_column_counts(gradients.parts, squares, self.dims)
        sum_parts(sum_over_blocks, self.names, parts[shared], totals)
        sums.mean_squares(gradients.parts, parts, totals, squares)
        return gradients._replace(mean_squares=squares)

    # Eviction.

    def evict(
        self, tables: Ints, keep: Ints, sum_over_blocks: SumOverBlocks | None, needed: Sequence[Batch] = ()
    ) -> Ints:
        """Trim tables to `keep` rows, or as near as pinned rows allow. Returns the rows that each lost."""
        if self._pins:
            keep = np.maximum(keep, sizes_of(self._pins.rows(tables)[0]))
        freed: Ints = np.maximum(self.store.counts[tables] - keep, 0) * self._evictable[tables]
        spills = self.spill.spills[tables] if self.spill else False
        for to_disk in (False, True):
            if len(losing := (freed * (spills == to_disk)).nonzero()[0]):
                victims = self._victims.least_valuable(tables[losing], freed[losing], sum_over_blocks, needed)
                self._remove(*victims, to_disk=to_disk)
        return freed

    def trim_spilled(self, tables: Ints, keep: Ints) -> None:
        assert self.spill is not None
        sweeps.trim(self.spill, self._pins, self.policies, tables, keep)

    def drop(self, tables: Ints, ids: Ints) -> None:
        """Remove the row of one ID in each of these tables, if it has one."""
        parts = parts_of(tables, np.ones_like(tables))[0]
        rows = self.store.find(parts, ids)
        if (found := rows != ABSENT).any():
            self._remove(where(parts, found)[0], rows[found])
        for table, id_ in zip(tables.tolist(), ids[:, None], strict=True):
            if self.spill and self.spill.counts[table]:
                self.spill.take_out(table, id_)

    def clear(self, table: int) -> None:
        self.store.clear(table)
        if self.spill:
            self.spill.clear(table)
        self._in_flight.forget(table)

    def _expire(self, now: float) -> None:
        tables, limits = self.expiry.due(self.steps, now)
        if self._frozen is not None:
            tables, limits = tables[~self._frozen[tables]], limits[~self._frozen[tables]]
        if len(tables):
            parts, rows = self._victims.older_than(tables, limits)
            if len(rows):
                self._remove(parts, rows)
            if self.spill:
                sweeps.expire(self.spill, self._pins, tables, limits, self.steps)

    def _remove(self, parts: Parts, rows: Ints, *, to_disk: bool = False) -> None:
        tables = parts["table"]
        self.ghosts.fit(parts, self.store.counts[tables], -1)
        leaving = self.store.select(parts, rows)
        is_spilled = to_disk and self.spill is not None and self.spill.spill(leaving)

        def remember() -> None:
            if not is_spilled:
                self.ghosts.remember(parts, leaving.ids, leaving.scores)
            self.totals.note_evicted(leaving, self.steps)

        remove = partial(self.store.remove, leaving, for_good=not is_spilled)
        threads.both(remove, remember, parts, work=len(leaving.ids) * ID_WORK)
        self._in_flight.follow(tables, SPILLED if is_spilled else ABSENT)
