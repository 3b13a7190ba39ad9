"""The hash index from ID to row, and the search for a batch's distinct IDs.

A bucket is one cache line: 12 one-byte tags, a count of the IDs that overflowed past it, and 12 row numbers.
One vector comparison checks every tag, and the ID itself is read from the row's record. So no ID is reserved,
removal leaves no tombstones, and the index can be rebuilt in place from the records.
"""

from typing import NamedTuple

import numpy as np

from evictd_worker.tables.jit import (
    AHEAD,
    Array,
    Scalar,
    address,
    inline,
    kernel,
    lowest_bit,
    match_bytes,
    mix64,
    pointer,
    prefetch,
    spread,
)
from evictd_worker.tables.memory import HashSpace

ABSENT = -1
"""The row of an ID that has none."""
MAX_ROWS = 2**31 - 1

_TAGS = 0xFFF
_OVERFLOW = 3
_FIRST_ROW = 4


class Distinct(NamedTuple):
    """The distinct IDs of a batch, in the order of their first appearance."""

    ids: Array
    counts: Array
    positions: Array
    """For each ID of the batch, where it stands in `ids`."""


def distinct(ids: Array) -> Distinct:
    slots = np.zeros(1 << (3 * len(ids)).bit_length(), np.int32)
    found = Distinct(np.empty(len(ids), np.int64), np.zeros(len(ids), np.int32), np.empty(len(ids), np.int32))
    count = _distinct(ids, slots, *found)
    return Distinct(found.ids[:count], found.counts[:count], found.positions)


class Index:
    """Finds rows. `records` is always the table's array of records, each of which has an `id`."""

    ROW_BYTES = HashSpace.ROW_BYTES

    def __init__(self) -> None:
        self._space = HashSpace(np.int32, 16)

    def find(self, records: Array, ids: Array) -> Array:
        rows = np.full(len(ids), ABSENT, np.int32)
        if len(records):
            _find(self._space.buckets, records, ids, rows)
        return rows

    def add(self, records: Array, first: int) -> None:
        """Take in the rows from `first` on."""
        if self._space.suits(len(records)):
            _add(self._space.buckets, records, first)
        else:
            self.rebuild(records)

    def rebuild(self, records: Array) -> None:
        self._space.reset(self._space.buckets_for(len(records)))
        _add(self._space.buckets, records, 0)

    def suits(self, rows: int) -> bool:
        """Whether the index has the right size for so many rows. If not, rebuilding beats editing."""
        return self._space.suits(rows)

    def redirect(self, ids: Array, rows: Array, targets: Array) -> None:
        """Point IDs away from their present rows: at other rows, or nowhere with `ABSENT`."""
        _redirect(self._space.buckets, ids, rows, targets)


@inline
def _tag(hashed: Scalar) -> Scalar:
    return max(hashed & 0xFF, 1)


@inline
def _slots(buckets: Array, bucket: Scalar, tag: Scalar) -> Scalar:
    """A bit for each slot that has this tag. A free slot has tag 0."""
    return match_bytes(address(buckets, bucket), np.uint8(tag)) & _TAGS


@inline
def _next(buckets: Array, bucket: Scalar) -> Scalar:
    return bucket + 1 if bucket + 1 < len(buckets) else 0


@inline
def _probe(buckets: Array, records: Array, wanted: Scalar) -> Scalar:
    hashed = mix64(wanted)
    bucket = spread(hashed, len(buckets))
    for _ in range(len(buckets)):
        words = pointer(address(buckets, bucket), np.int32)
        matches = _slots(buckets, bucket, _tag(hashed))
        while matches:
            row = words[_FIRST_ROW + lowest_bit(matches)]
            if records[row]["id"] == wanted:
                return row
            matches &= matches - 1
        if not words[_OVERFLOW]:
            break
        bucket = _next(buckets, bucket)
    return ABSENT


@kernel
def _find(buckets: Array, records: Array, ids: Array, rows: Array) -> None:
    # Hits and misses alternate at random, so both passes settle the usual case without a branch.
    for i in range(len(ids)):
        prefetch(address(buckets, spread(mix64(ids[min(i + AHEAD, len(ids) - 1)]), len(buckets))))
        hashed = mix64(ids[i])
        bucket = spread(hashed, len(buckets))
        words = pointer(address(buckets, bucket), np.int32)
        matches = _slots(buckets, bucket, _tag(hashed))
        guess = words[_FIRST_ROW + lowest_bit(matches | 1 << 11)] & -np.int32(matches != 0)
        rows[i] = guess - np.int32((matches | words[_OVERFLOW]) == 0)
    for i in range(len(ids)):
        prefetch(address(records, rows[min(i + 2 * AHEAD, len(ids) - 1)]))
        guess = rows[i]
        differs = pointer(address(records, guess & ~(guess >> 31)), np.int64)[0] ^ ids[i]
        if differs & ~(guess >> 31):
            rows[i] = _probe(buckets, records, ids[i])


@kernel
def _add(buckets: Array, records: Array, first: int) -> None:
    for row in range(first, len(records)):
        later = records[min(row + AHEAD, len(records) - 1)]["id"]
        prefetch(address(buckets, spread(mix64(later), len(buckets))))
        hashed = mix64(records[row]["id"])
        bucket = spread(hashed, len(buckets))
        while not _slots(buckets, bucket, np.int64(0)):
            buckets[bucket, _OVERFLOW] += 1
            bucket = _next(buckets, bucket)
        free = _slots(buckets, bucket, np.int64(0))
        pointer(address(buckets, bucket), np.uint8)[lowest_bit(free)] = _tag(hashed)
        pointer(address(buckets, bucket), np.int32)[_FIRST_ROW + lowest_bit(free)] = row


@kernel
def _redirect(buckets: Array, ids: Array, rows: Array, targets: Array) -> None:
    for i in range(len(ids)):
        prefetch(address(buckets, spread(mix64(ids[min(i + AHEAD, len(ids) - 1)]), len(buckets))))
        hashed = mix64(ids[i])
        bucket = spread(hashed, len(buckets))
        matches = _slots(buckets, bucket, _tag(hashed))
        while not matches or buckets[bucket, _FIRST_ROW + lowest_bit(matches)] != rows[i]:
            matches &= matches - 1
            if not matches:
                buckets[bucket, _OVERFLOW] -= targets[i] == ABSENT
                bucket = _next(buckets, bucket)
                matches = _slots(buckets, bucket, _tag(hashed))
        buckets[bucket, _FIRST_ROW + lowest_bit(matches)] = targets[i]
        if targets[i] == ABSENT:
            pointer(address(buckets, bucket), np.uint8)[lowest_bit(matches)] = 0


@kernel
def _distinct(ids: Array, slots: Array, found: Array, counts: Array, positions: Array) -> int:
    mask, count = len(slots) - 1, 0
    for i in range(len(ids)):
        prefetch(address(slots, mix64(ids[min(i + AHEAD, len(ids) - 1)]) & mask))
        slot = mix64(ids[i]) & mask
        while slots[slot] and found[slots[slot] - 1] != ids[i]:
            slot = (slot + 1) & mask
        if not slots[slot]:
            found[count] = ids[i]
            count += 1
            slots[slot] = count
        positions[i] = slots[slot] - 1
        counts[positions[i]] += 1
    return count
