"""Estimating a table's miss curve at every size, from a small sample of its lookups.

A sampled lookup starts a *watch* on its ID, which ends at that ID's next lookup. Meanwhile the ID sinks through
bands of worth, as its row would. Counting the watches in each band estimates the rows there, and the band
in which a watch ends is the one that a table must reach to serve that lookup.

So that IDs which never return do not fill the sample, a watch lives to an age of n steps with probability
1 / n, and counts n-fold when it does. Every scale of age then gets the same attention, with nothing to tune.
Sampling lookups, not IDs, lets the error shrink with time even when the sample is tiny.
"""

from typing import Annotated, TypeAlias

import numpy as np

from evictd_core.summaries import MAX_BANDS
from evictd_worker.tables.estimate_bytes import SAMPLE_FIXED_BYTES, sample_bytes
from evictd_worker.tables.eviction.policies import GRACE_STEPS, MOST_LOOKUPS, is_blend, merit
from evictd_worker.tables.lookup.distinct import Batch
from evictd_worker.tables.native import memory, threads
from evictd_worker.tables.native.jit import Array, Floats, Ints, Scalar, inline, kernel, record
from evictd_worker.tables.native.memory import Regions, resize
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    address,
    copy_bytes,
    elements,
    mix32,
    pointer,
    prefetch_span,
    record_at,
    spread,
    zero_bytes,
)
from evictd_worker.tables.storage import (
    ABSENT,
    Handles,
    RowStore,
    prefetch_record,
    records_of,
    row_count,
    score_of,
)

_WATCH = record(tag=np.uint32, born=np.uint32, weight=np.float32, merit=np.float32)
"""`tag` is the top of the ID's hash. `weight` is the lookups that it stood for at birth, and 0 in a free slot."""
_WATCH_BYTES = _WATCH.itemsize
_FEWEST_WATCHES, _USUAL_WATCHES, _MOST_WATCHES = 16, 128, 2048
"""With fewer than the usual watches, a table has as much fewer and wider bands."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

_CLOCK = record(step=int, taken_at=int, slots=int)
_Clocks: TypeAlias = Annotated[Array, _CLOCK]


class Tracker:
    """A table's region has its watches, then the rows in each band, and then the hits."""

    def __init__(self, store: RowStore, formulas: Ints) -> None:
        tables = len(formulas)
        self._samples = memory.new_regions(
            self, np.full(tables, _MOST_WATCHES * _WATCH_BYTES + 8 * MAX_BANDS)
        )
        memory.set_sizes(self._samples, np.full(tables, SAMPLE_FIXED_BYTES))
        self._clocks = np.zeros(tables, _CLOCK)
        self._clocks["slots"] = _FEWEST_WATCHES
        self._store, self._formulas = store, formulas

    def note(self, batch: Batch) -> None:
        """One step's distinct IDs, after admission. Policies other than "blend" are estimated as LRU."""
        found, handles = batch.found, self._store.handles
        _fit(found.parts, handles, self._samples, self._clocks, False)
        own = self._samples, self._clocks, self._formulas
        arguments = handles, *own, found.ids, found.counts, batch.rows
        threads.share(
            _note, found.parts, *arguments, work=4 * len(found.ids), whole=True, scratch=6 * _USUAL_WATCHES
        )

    def take_curves(self) -> tuple[Ints, Ints, Floats]:
        """The tables that had steps since the last call, how many, and each one's rows and hits in each band."""
        steps = self._clocks["step"] - self._clocks["taken_at"]
        tables = np.flatnonzero(steps)
        bands = np.empty((len(tables), 2, MAX_BANDS), np.float32)
        _take_bands(tables, self._samples, self._clocks, bands.reshape(-1))
        _fit(self._store.all_rows(tables)[0], self._store.handles, self._samples, self._clocks, True)
        return tables, steps[tables], bands


@inline
def _watch(watches: Scalar, slot: Scalar) -> Scalar:
    return record_at(watches, slot, _WATCH)


@inline
def _bands(slots: Scalar) -> Scalar:
    return min(slots, _USUAL_WATCHES) * MAX_BANDS // _USUAL_WATCHES


@inline
def _bytes_for(slots: Scalar) -> Scalar:
    return slots * _WATCH_BYTES + 8 * _bands(slots)


@inline
def _move(watches: Scalar, slot: Scalar, target: Scalar) -> None:
    if slot != target:
        copy_bytes(watches + _WATCH_BYTES * target, watches + _WATCH_BYTES * slot, _WATCH_BYTES)


@inline
def _stands_for(watch: Scalar, step: int) -> Scalar:
    """The lookups that a watch stands for at the end of a step, or 0 if it has not lived that long."""
    age = np.float32(np.uint32(step - watch.born)) + np.float32(1)
    luck = np.float32(mix32(np.uint32(watch.tag + watch.born * 0x9E3779B9)))
    return watch.weight * age if luck * age < np.float32(2**32) else np.float32(0)


@inline
def _band(watch: Scalar, step: int, blend: bool, bands: Scalar) -> Scalar:
    """Of all the bands, eight go to an octave of worth at the top, where short cycles make cliffs, and two at 2^-16."""
    age = np.float32(np.uint32(step - watch.born))
    staleness = (age + GRACE_STEPS) / watch.merit if blend else age + np.float32(1)
    band = bands * (1 - 1 / np.sqrt(np.sqrt(np.sqrt(staleness))))
    return np.int32(min(band, bands - 1.0) if band > 0 else 0.0)


@kernel
def _take_bands(tables: Ints, regions: Regions, clocks: _Clocks, out: Floats) -> None:
    for k in range(len(tables)):
        clock = clocks[tables[k]]
        own, width = regions[tables[k]].address + clock.slots * _WATCH_BYTES, MAX_BANDS // _bands(clock.slots)
        for band in range(2 * _bands(clock.slots)):
            for part in range(width):
                out[2 * MAX_BANDS * k + width * band + part] = pointer(own, np.float32)[band] / width
        zero_bytes(own, 8 * _bands(clock.slots))
        clock.taken_at = clock.step


@kernel
def _fit(parts: Parts, handles: Handles, regions: Regions, clocks: _Clocks, may_grow: bool) -> None:
    """Have as many watches as the rows pay for. A slot is the top of a tag, so slots split and merge in pairs.

    A sample may grow only while its bands are empty.
    """
    for part in parts:
        region, step = regions[part.table], clocks[part.table].step
        watches, slots = region.address, clocks[part.table].slots
        paid_for = SAMPLE_FIXED_BYTES + sample_bytes(row_count(handles[part.table]))
        while _bytes_for(slots) > paid_for:
            # Of two watches, one is drawn by what it stands for, and then stands for both. The sum is thus kept
            # exactly, so no series of merges can inflate it. The draw is new at each step.
            slots //= 2
            for slot in range(slots):
                left, right = (
                    _stands_for(_watch(watches, 2 * slot), step),
                    _stands_for(_watch(watches, 2 * slot + 1), step),
                )
                draw = mix32(np.uint32(mix32(np.uint32(step)) + slots + slot)) / 2**32
                _move(watches, 2 * slot + (draw * (left + right) >= left), slot)
                if left > 0 and right > 0:
                    _watch(watches, slot).weight *= (left + right) / _stands_for(_watch(watches, slot), step)
            old, new = pointer(watches + 2 * slots * _WATCH_BYTES, np.float32), watches + slots * _WATCH_BYTES
            for band in range(2 * _bands(slots)):
                is_wider = slots < _USUAL_WATCHES
                pointer(new, np.float32)[band] = old[2 * band] + old[2 * band + 1] if is_wider else old[band]
        # Merging loses detail, so leave room for an ordinary eviction.
        while may_grow and _bytes_for(2 * slots) <= paid_for * 0.8 and slots < _MOST_WATCHES:
            for slot in range(slots - 1, -1, -1):
                own = (
                    np.int64(_watch(watches, slot).tag) * 2 * slots >> 32
                    if _watch(watches, slot).weight > 0
                    else -1
                )
                for half in range(2 * slot + 1, 2 * slot - 1, -1):
                    if half == own:
                        _move(watches, slot, half)
                    else:
                        zero_bytes(region.address + half * _WATCH_BYTES, _WATCH_BYTES)
            slots *= 2
            zero_bytes(watches + slots * _WATCH_BYTES, 8 * _bands(slots))
        if slots != clocks[part.table].slots:
            clocks[part.table].slots = slots
            resize(region, _bytes_for(slots))


@kernel
def _note(
    parts: Parts,
    handles: Handles,
    regions: Regions,
    clocks: _Clocks,
    formulas: Ints,
    all_ids: Ints,
    counts: Ints,
    rows: Ints,
    scratch: Floats,
) -> None:
    ids, weights = elements(all_ids), elements(scratch)
    in_band = pointer(address(scratch, _USUAL_WATCHES), np.int32)
    share = address(scratch, 2 * _USUAL_WATCHES)
    for number in range(len(parts)):
        part, coming = parts[number], parts[min(number + 1, len(parts) - 1)].table
        table, start, stop, size = part.table, part.start, part.stop, part.stop - part.start
        clocks[table].step += 1
        step, blend, records = clocks[table].step, is_blend(formulas[table]), records_of(handles[table])
        watches, slots = regions[table].address, clocks[table].slots
        bands, counted = _bands(slots), min(slots, _USUAL_WATCHES)
        held = pointer(watches + slots * _WATCH_BYTES, np.float32)
        hits = pointer(watches + slots * _WATCH_BYTES + 4 * bands, np.float32)
        prefetch_span(regions[coming].address, _bytes_for(min(clocks[coming].slots, _USUAL_WATCHES)))
        stride = max(size // min(max(slots // 4, _FEWEST_WATCHES), max(size // 12, _USUAL_WATCHES // 4)), 1)
        first, births = start + np.int64(mix32(np.uint32(step))) % stride, 0
        for i in range(first, stop, stride):
            prefetch_record(handles[table], elements(rows)[i])
        for i in range(start, stop):
            hashed = np.uint64(ids[i]) * _GOLDEN
            watch = _watch(watches, spread(hashed, slots))
            if watch.tag == np.uint32(hashed >> np.uint64(32)) and watch.weight > 0:
                hits[_band(watch, step - 1, blend, bands)] += _stands_for(watch, step - 1) * counts[i]
                watch.weight = 0

        # Offer evenly spaced IDs a slot. Those that find theirs free then share the weight of the whole batch.
        for i in range(first, stop, stride):
            hashed = np.uint64(ids[i]) * _GOLDEN
            watch = _watch(watches, spread(hashed, slots))
            if watch.weight >= 0 and _stands_for(watch, step) == 0:
                lookups = np.float32(counts[i]) if rows[i] == ABSENT else score_of(records, rows[i])
                watch.merit = (
                    merit(formulas[table], lookups) / merit(formulas[table], MOST_LOOKUPS) * GRACE_STEPS
                )
                watch.tag, watch.born, watch.weight = hashed >> np.uint64(32), step, -1
                births += 1
        for i in range(first, stop, stride):
            watch = _watch(watches, spread(np.uint64(ids[i]) * _GOLDEN, slots))
            if watch.weight < 0:
                watch.weight = size / births

        # A large sample is counted a share at a time.
        shares = slots // counted
        for k in range(counted):
            copy_bytes(
                share + _WATCH_BYTES * k, watches + _WATCH_BYTES * (step % shares + k * shares), _WATCH_BYTES
            )
        for k in range(counted):  # On its own, this loop vectorises.
            watch = _watch(share, k)
            in_band[k], weights[k] = _band(watch, step, blend, bands), _stands_for(watch, step)
        for k in range(counted):
            held[in_band[k]] += weights[k] * shares
