"""The distinct IDs of a batch."""

from typing import NamedTuple

import numpy as np

from evictd_worker.tables.jit import AHEAD, Array, address, choose, elements, kernel, mix64, prefetch


class Distinct(NamedTuple):
    ids: Array
    """In the order of their first appearance."""
    counts: Array
    positions: Array
    """For each ID of the batch, where it stands in `ids`."""


def distinct(ids: Array) -> Distinct:
    slots = np.zeros(1 << (3 * len(ids)).bit_length(), np.int32)
    found = Distinct(np.empty(len(ids), np.int64), np.zeros(len(ids), np.int32), np.empty(len(ids), np.int32))
    count = _number(ids, slots, *found)
    return Distinct(found.ids[:count], found.counts[:count], found.positions)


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
