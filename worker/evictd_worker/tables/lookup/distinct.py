"""The distinct IDs of each table in a batch, and those among them that have no row."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evictd_worker.tables.native import threads
from evictd_worker.tables.native.jit import Flags, Floats, Ints, kernel
from evictd_worker.tables.native.parts import PART, Parts, set_part, where
from evictd_worker.tables.native.primitives import (
    AHEAD,
    address,
    choose,
    elements,
    mix64,
    pointer,
    prefetch,
    zero_bytes,
)
from evictd_worker.tables.storage import ABSENT

SPILLED = ABSENT - 1
"""In a batch, the row of an ID that has gone to the disk since the forward. It is brought back before it is used."""
_NONE = np.empty(0, np.int64)


class Distinct(NamedTuple):
    parts: Parts
    """Each starts where the table's lookups do."""
    ids: Ints
    """In the order of their first appearance."""
    counts: Ints
    positions: Ints
    """For each lookup, where its ID stands in `ids`."""

    @classmethod
    def room_for(cls, parts: Parts, lookups: int) -> "Distinct":
        ids, counts = np.empty(lookups, np.int64), np.empty(lookups, np.int64)
        return cls(np.empty(len(parts), PART), ids, counts, np.empty(lookups, np.int64))

    def number(self, parts: Parts, ids: Ints) -> None:
        """Fill in the fields."""
        slots = 1 << (3 * len(ids)).bit_length()  # A part touches only as many as it needs.
        threads.share(_number, parts, ids, *self, work=len(ids) * threads.ID_WORK, whole=True, scratch=slots)


@dataclass(eq=False)
class Batch:
    """The distinct IDs of one training forward, and their rows."""

    found: Distinct
    rows: Ints
    """Kept true for as long as the batch lives. An ID that is evicted stays `ABSENT`, even if it returns."""
    has_spilled: bool = False
    """Whether some of the rows may be `SPILLED`."""
    had_gradients: bool = False
    admitted: Ints = field(default_factory=lambda: _NONE)
    """Where the IDs that this forward gave a row stand, in rising order."""

    def rows_of_lookups(self) -> Ints:
        rows = np.empty(len(self.found.positions), np.int64)
        _gather(self.rows, self.found.positions, rows)
        return rows

    def give_rows(self, new: "Misses", rows: Ints) -> None:
        _scatter(rows, new.places, self.rows)
        self.admitted = new.places


class Misses(NamedTuple):
    """Some of a batch's distinct IDs, which have no row."""

    parts: Parts
    ids: Ints
    counts: Ints
    places: Ints
    """Where each stands among the distinct IDs."""

    def where(self, chosen: Flags) -> "Misses":
        parts, indices = where(self.parts, chosen)
        return Misses(parts, self.ids[indices], self.counts[indices], self.places[indices])


def misses(found: Distinct, rows: Ints, lookups: Ints, missed_lookups: Ints) -> Misses:
    """Also adds to the two running totals of each table."""
    parts, (ids, counts, places) = np.empty(len(found.parts), PART), np.empty((3, len(rows) + 1), np.int64)
    count = _misses(
        found.parts, found.ids, found.counts, rows, parts, ids, counts, places, lookups, missed_lookups
    )
    return Misses(parts, ids[:count], counts[:count], places[:count])


@kernel
def _gather(values: Ints, indices: Ints, out: Ints) -> None:
    """NumPy would check each index, here and in `_scatter`."""
    for i in range(len(indices)):
        elements(out)[i] = elements(values)[elements(indices)[i]]


@kernel
def _scatter(values: Ints, indices: Ints, out: Ints) -> None:
    for i in range(len(indices)):
        elements(out)[elements(indices)[i]] = elements(values)[i]


@kernel
def _misses(
    parts: Parts,
    ids: Ints,
    counts: Ints,
    rows: Ints,
    new_parts: Parts,
    new_ids: Ints,
    new_counts: Ints,
    places: Ints,
    lookups: Ints,
    missed_lookups: Ints,
) -> int:
    count = 0
    for part in parts:
        first, total, missed = count, 0, 0
        for i in range(part.start, part.stop):
            times, absent = elements(counts)[i], elements(rows)[i] == ABSENT
            elements(new_ids)[count], elements(new_counts)[count] = elements(ids)[i], times
            elements(places)[count] = i
            count, total, missed = count + absent, total + times, missed + times * absent
        set_part(new_parts[part.number], part.table, first, count, part.number)
        lookups[part.table] += total
        missed_lookups[part.table] += missed
    return count


@kernel
def _number(
    parts: Parts, ids: Ints, found_parts: Parts, found: Ints, counts: Ints, positions: Ints, scratch: Floats
) -> None:
    slots = pointer(address(scratch, 0), np.int32)
    for part in parts:
        start, size = part.start, part.stop - part.start
        given, known = pointer(address(ids, start), np.int64), pointer(address(found, start), np.int64)
        places, tally = (
            pointer(address(positions, start), np.int64),
            pointer(address(counts, start), np.int64),
        )
        mask = 0
        while mask < 3 * size:
            mask = 2 * mask + 1
        zero_bytes(address(scratch, 0), 4 * (mask + 1))
        for i in range(size):
            places[i] = mix64(given[i]) & mask
        count = 0
        for i in range(size):
            if i + AHEAD < size:
                prefetch(address(scratch, places[i + AHEAD]))
            # The ID is entered as if it were new, so a free slot and a repeat both end the search on a match.
            wanted, slot = given[i], places[i]
            known[count], tally[count] = wanted, 0
            while True:
                position = choose(slots[slot] == 0, count, slots[slot] - 1)
                if known[position] == wanted:
                    break
                slot = (slot + 1) & mask
            slots[slot] = position + 1
            places[i] = start + position
            tally[position] += 1
            count += position == count
        set_part(found_parts[part.number], part.table, start, start + count, part.number)
