"""The distinct IDs of a batch, and those among them that have no row."""

from typing import NamedTuple

import numpy as np

from evictd_worker.tables.jit import AHEAD, Array, address, choose, elements, kernel, mix64, prefetch


class Distinct(NamedTuple):
    ids: Array
    """In the order of their first appearance."""
    counts: Array
    positions: Array
    """For each ID of the batch, where it stands in `ids`."""


class Misses(NamedTuple):
    """Some of a batch's distinct IDs, which have no row."""

    ids: Array
    counts: Array
    places: Array
    """Where each stands among the distinct IDs."""

    def where(self, chosen: Array) -> "Misses":
        return Misses(*(field.compress(chosen) for field in self))


def distinct(ids: Array) -> Distinct:
    slots = np.zeros(1 << (3 * len(ids)).bit_length(), np.int32)
    found = Distinct(np.empty(len(ids), np.int64), np.zeros(len(ids), np.int32), np.empty(len(ids), np.int32))
    count = _number(ids, slots, *found)
    return Distinct(found.ids[:count], found.counts[:count], found.positions)


def misses(found: Distinct, rows: Array) -> Misses:
    missed = Misses(
        np.empty(len(rows), np.int64), np.empty(len(rows), np.int32), np.empty(len(rows), np.int64)
    )
    count = _misses(found.ids, found.counts, rows, *missed)
    return Misses(missed.ids[:count], missed.counts[:count], missed.places[:count])


@kernel
def _misses(ids: Array, counts: Array, rows: Array, new_ids: Array, new_counts: Array, places: Array) -> int:
    count = 0
    for i in range(len(ids)):
        elements(new_ids)[count], elements(new_counts)[count], elements(places)[count] = ids[i], counts[i], i
        count += rows[i] < 0
    return count


@kernel
def _number(ids: Array, slots: Array, found: Array, counts: Array, positions: Array) -> int:
    table, known, tally = elements(slots), elements(found), elements(counts)
    mask, count = len(slots) - 1, 0
    for i in range(len(ids)):
        positions[i] = mix64(ids[i]) & mask
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch(address(slots, elements(positions)[i + AHEAD]))
        # The ID is entered as if it were new, so a free slot and a repeat both end the search on a match.
        wanted, slot = ids[i], np.int64(positions[i])
        known[count] = wanted
        while True:
            position = choose(table[slot] == 0, count, table[slot] - 1)
            if known[position] == wanted:
                break
            slot = (slot + 1) & mask
        table[slot] = position + 1
        positions[i] = position
        count += position == count
    for i in range(len(ids)):
        tally[positions[i]] += 1
    return count
