"""The hash index from ID to row.

A bucket is one cache line: 12 one-byte tags, 4 counters of the IDs that overflowed past it, and 12 rows.
One vector comparison checks every tag, and the ID itself is read from the row's record. So no ID is reserved,
removal leaves no tombstones, and the index can be rebuilt in place from the records.
"""

import numpy as np

from evictd_worker.tables.jit import (
    AHEAD,
    CACHE_LINE,
    Array,
    Scalar,
    address,
    choose,
    elements,
    hashed,
    inline,
    kernel,
    lowest_bit,
    match_bytes,
    pointer,
    prefetch,
    spread,
)
from evictd_worker.tables.memory import HashSpace

ABSENT = -1
"""The row of an ID that has none."""
MAX_ROWS = 2**31 - 1

_TAGS, _LAST_SLOT = 0xFFF, 0x800  # Bits of a match.
_COUNTERS = 12  # The byte at which they begin.
_FIRST_ROW = 4  # The word at which rows begin.
_STUCK = 255  # A counter that gets here has lost count, and stays until the index is rebuilt.
_BLOCK = 1 << 16


class Index:
    """Finds rows. `records` is always the table's array of records, each of which begins with its ID."""

    ROW_BYTES = HashSpace.ROW_BYTES

    def __init__(self) -> None:
        self._space = HashSpace(np.int32, 16)
        self._entered = 0

    def catch_up(self, records: Array) -> None:
        """Take in the rows that were appended. It is put off until needed, when it may overlap other work."""
        if self._entered == len(records):
            return
        if not self._space.suits(len(records)):
            self.clear(len(records))
        for first in range(self._entered, len(records), _BLOCK):
            _add(self._space.buckets, hashed(records["id"][first : first + _BLOCK]), first)
        self._entered = len(records)

    def clear(self, rows: int) -> None:
        """Forget every row, and take the size for so many."""
        self._space.reset(self._space.buckets_for(rows))
        self._entered = 0

    def find(self, records: Array, ids: Array, rows: Array) -> None:
        """Write the row of each ID into `rows`. Once the index has caught up, threads may do so at once."""
        self.catch_up(records)
        if len(records) and len(ids):
            _find(self._space.buckets, records, ids, hashed(ids), rows)
        else:
            rows.fill(ABSENT)

    def suits(self, rows: int) -> bool:
        """Whether the index has the right size for so many rows. If not, rebuilding beats editing."""
        return self._space.suits(rows)

    def remove(self, ids: Array, rows: Array) -> None:
        _redirect(self._space.buckets, hashed(ids), rows, rows[:0])
        self._entered -= len(ids)

    def move(self, ids: Array, rows: Array, targets: Array) -> None:
        _redirect(self._space.buckets, hashed(ids), rows, targets)


@inline
def _home(buckets: Array, code: Scalar) -> Scalar:
    """The address of the first bucket that an ID with this hash may be in."""
    return address(buckets, 0) + CACHE_LINE * spread(code, len(buckets))


@inline
def _next(buckets: Array, bucket: Scalar) -> Scalar:
    return address(buckets, 0) if bucket == address(buckets, len(buckets) - 1) else bucket + CACHE_LINE


@inline
def _tag(code: Scalar) -> Scalar:
    """A free slot has tag 0."""
    return np.uint8(max(code & 0xFF, 1))


@inline
def _counter(code: Scalar) -> Scalar:
    return _COUNTERS + (code >> 8 & 3)


@inline
def _probe(buckets: Array, records: Array, wanted: Scalar, code: Scalar) -> Scalar:
    bucket = _home(buckets, code)
    for _ in range(len(buckets)):
        matches = match_bytes(bucket, _tag(code)) & _TAGS
        while matches:
            row = pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)]
            if pointer(address(records, row), np.int64)[0] == wanted:
                return row
            matches &= matches - 1
        if not pointer(bucket, np.uint8)[_counter(code)]:
            break
        bucket = _next(buckets, bucket)
    return ABSENT


@kernel
def _find(buckets: Array, records: Array, ids: Array, hashes: Array, rows: Array) -> None:
    # Hits and misses alternate at random, so the usual case has no branch: the first tag that matches is
    # taken as a guess, which is checked some turns later, when its record has arrived.
    codes, guesses, count = elements(hashes), elements(rows), len(ids)
    for i in range(count + AHEAD):
        if i + AHEAD < count:
            prefetch(_home(buckets, codes[i + AHEAD]))
        if i < count:
            bucket = _home(buckets, codes[i])
            matches = match_bytes(bucket, _tag(codes[i])) & _TAGS
            first = pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches | _LAST_SLOT)]
            guess = choose(
                matches == 0, 0, first
            )  # After an overflow, row 0 is a guess that leads to `_probe`.
            prefetch(address(records, guess))
            guesses[i] = choose(matches | pointer(bucket, np.uint8)[_counter(codes[i])] == 0, ABSENT, guess)
        if i >= AHEAD:
            j = i - AHEAD
            holder = choose(guesses[j] == ABSENT, address(ids, j), address(records, guesses[j]))
            if pointer(holder, np.int64)[0] != elements(ids)[j]:
                guesses[j] = _probe(buckets, records, elements(ids)[j], codes[j])


@kernel
def _add(buckets: Array, hashes: Array, first_row: int) -> None:
    for i in range(len(hashes)):
        if i + AHEAD < len(hashes):
            prefetch(_home(buckets, elements(hashes)[i + AHEAD]))
        code = hashes[i]
        bucket = _home(buckets, code)
        while not match_bytes(bucket, np.uint8(0)) & _TAGS:
            pointer(bucket, np.uint8)[_counter(code)] += pointer(bucket, np.uint8)[_counter(code)] != _STUCK
            bucket = _next(buckets, bucket)
        slot = lowest_bit(match_bytes(bucket, np.uint8(0)))
        pointer(bucket, np.uint8)[slot] = _tag(code)
        pointer(bucket, np.int32)[_FIRST_ROW + slot] = first_row + i


@kernel
def _redirect(buckets: Array, hashes: Array, rows: Array, targets: Array) -> None:
    """Point IDs away from their present rows: at `targets`, or nowhere if there are none."""
    gone = len(targets) == 0
    for i in range(len(hashes)):
        if i + AHEAD < len(hashes):
            prefetch(_home(buckets, elements(hashes)[i + AHEAD]))
        code = hashes[i]
        bucket = _home(buckets, code)
        matches = match_bytes(bucket, _tag(code)) & _TAGS
        while not matches or pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)] != rows[i]:
            matches &= matches - 1
            if not matches:
                if gone and pointer(bucket, np.uint8)[_counter(code)] != _STUCK:
                    pointer(bucket, np.uint8)[_counter(code)] -= 1
                bucket = _next(buckets, bucket)
                matches = match_bytes(bucket, _tag(code)) & _TAGS
        if gone:
            pointer(bucket, np.uint8)[lowest_bit(matches)] = 0
        else:
            pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)] = targets[i]
