"""The hash index from ID to row.

A bucket is one cache line: 15 slots of 32 bits, and 4 counters of the IDs that overflowed past it. A slot's low bits
are a row, and those that the table's size leaves free are a tag from the ID's hash: 11 bits at a million rows, and 4 at
a hundred million. One vector comparison checks every tag, and the ID itself is read from the row's record. So no ID is
reserved, removal leaves no tombstones, and the index can be rebuilt in place from the records.
"""

import numpy as np

from evictd_worker.tables.native.jit import Ints, Scalar, inline, kernel
from evictd_worker.tables.native.memory import resize
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    AHEAD,
    CACHE_LINE,
    bit_length,
    choose,
    elements,
    lowest_bit,
    match_words,
    mix64,
    pointer,
    prefetch,
    spread,
    zero_bytes,
)
from evictd_worker.tables.storage.layout import (
    ABSENT,
    INDEX_FIXED_BYTES,
    INDEX_ROW_BYTES,
    MAX_ROWS,
    RECORD_BYTES,
    Handles,
    record_of,
    records_of,
)

_SLOTS, _LAST_SLOT = 0x7FFF, 0x4000  # Bits of a match.
_COUNTERS = 60  # The byte at which they begin.
_STUCK = 255  # A counter that gets here has lost count, and stays until the index is rebuilt.
_NEW_ROW_BYTES, _LEAST_ROW_BYTES = 7.5, 5.6  # 57% and 76% of the slots are then full.


@inline
def index_bytes(rows: Scalar) -> Scalar:
    """The size of a new index."""
    return np.int64(rows * _NEW_ROW_BYTES) + INDEX_FIXED_BYTES & -CACHE_LINE


@inline
def suits(size: Scalar, rows: Scalar) -> Scalar:
    return rows * _LEAST_ROW_BYTES <= size <= rows * INDEX_ROW_BYTES + INDEX_FIXED_BYTES


@inline
def reset(handle: Scalar) -> None:
    """Forget every row, and take the size that suits their number."""
    resize(handle.index, index_bytes(handle.count))
    zero_bytes(handle.index.address, handle.index.size)
    handle.indexed = 0
    handle.row_bits = bit_length(min(np.int64(handle.index.size / _LEAST_ROW_BYTES), MAX_ROWS))


@inline
def shape_of(handle: Scalar) -> Scalar:
    """What the functions below take as `shape`: the first bucket's address, the buckets, and a mask for rows."""
    return handle.index.address, handle.index.size // CACHE_LINE, (1 << handle.row_bits) - 1


@inline
def _home(shape: Scalar, code: Scalar) -> Scalar:
    """The address of the first bucket that an ID with this hash may be in."""
    return shape[0] + CACHE_LINE * spread(code, shape[1])


@inline
def _next(shape: Scalar, bucket: Scalar) -> Scalar:
    return shape[0] if bucket == shape[0] + CACHE_LINE * (shape[1] - 1) else bucket + CACHE_LINE


@inline
def _tag(shape: Scalar, code: Scalar) -> Scalar:
    """A free slot is 0, so no tag is."""
    return np.uint32(max(code & ~shape[2] & 0xFFFFFFFF, shape[2] + 1))


@inline
def _matches(shape: Scalar, bucket: Scalar, code: Scalar) -> Scalar:
    return match_words(bucket, np.uint32(~shape[2]), _tag(shape, code)) & _SLOTS


@inline
def _equals(bucket: Scalar, slot: Scalar) -> Scalar:
    return match_words(bucket, np.uint32(0xFFFFFFFF), np.uint32(slot)) & _SLOTS


@inline
def _first_row(shape: Scalar, bucket: Scalar, matches: Scalar) -> Scalar:
    return np.int64(pointer(bucket, np.uint32)[lowest_bit(matches)]) & shape[2]


@inline
def _counter(code: Scalar) -> Scalar:
    return _COUNTERS + (code & 3)


@inline
def _probe(shape: Scalar, records: Scalar, wanted: Scalar) -> Scalar:
    code = mix64(wanted)
    bucket = _home(shape, code)
    for _ in range(shape[1]):
        matches = _matches(shape, bucket, code)
        while matches:
            row = _first_row(shape, bucket, matches)
            if record_of(records, row).id == wanted:
                return row
            matches &= matches - 1
        if not pointer(bucket, np.uint8)[_counter(code)]:
            break
        bucket = _next(shape, bucket)
    return ABSENT


@kernel
def find(parts: Parts, handles: Handles, ids: Ints, rows: Ints) -> None:
    # Hits and misses alternate at random, so the usual case has no branch: the first tag that matches is taken as a
    # guess, which is checked some turns later, when its record has arrived. `found` holds hash, guess and row in turn.
    wanted, found = elements(ids), elements(rows)
    for part in parts:
        handle, start, stop = handles[part.table], part.start, part.stop
        if not handle.count:
            for i in range(start, stop):
                found[i] = ABSENT
            continue
        shape, records = shape_of(handle), records_of(handle)
        for i in range(start - AHEAD, stop + AHEAD):
            if i + AHEAD < stop:
                found[i + AHEAD] = code = mix64(wanted[i + AHEAD])
                prefetch(_home(shape, code))
            if start <= i < stop:
                code = found[i]
                bucket = _home(shape, code)
                matches = _matches(shape, bucket, code)
                guess = _first_row(shape, bucket, matches | _LAST_SLOT)
                guess = choose(matches == 0, 0, guess)  # After an overflow, row 0 leads to `_probe`.
                overflowed = pointer(bucket, np.uint8)[_counter(code)]
                prefetch(
                    choose(
                        matches == 0, bucket + CACHE_LINE * (overflowed != 0), records + RECORD_BYTES * guess
                    )
                )
                found[i] = choose(matches | overflowed == 0, ABSENT, guess)
            if i - AHEAD >= start:
                guess, id_ = found[i - AHEAD], wanted[i - AHEAD]
                if (
                    choose(guess == ABSENT, id_, record_of(records, choose(guess == ABSENT, 0, guess)).id)
                    != id_
                ):
                    found[i - AHEAD] = _probe(shape, records, id_)


@kernel
def catch_up(parts: Parts, handles: Handles) -> None:
    """Enter the rows that were added to these tables."""
    for part in parts:
        handle = handles[part.table]
        if handle.indexed == handle.count:
            continue
        if not suits(handle.index.size, handle.count):
            reset(handle)
        shape, records, start, stop = shape_of(handle), records_of(handle), handle.indexed, handle.count
        for row in range(start - AHEAD, stop):
            if row + AHEAD < stop:
                prefetch_slot(shape, record_of(records, row + AHEAD).id)
            if row < start:
                continue
            code = mix64(record_of(records, row).id)
            bucket = _home(shape, code)
            while not _equals(bucket, 0):
                counters = pointer(bucket, np.uint8)
                counters[_counter(code)] += counters[_counter(code)] != _STUCK
                bucket = _next(shape, bucket)
            pointer(bucket, np.uint32)[lowest_bit(_equals(bucket, 0))] = _tag(shape, code) | row
        handle.indexed = stop


@inline
def prefetch_slot(shape: Scalar, id_: Scalar) -> None:
    prefetch(_home(shape, mix64(id_)))


@inline
def redirect(shape: Scalar, id_: Scalar, row: Scalar, target: Scalar) -> None:
    """Point an ID away from its present row: at `target`, or nowhere if that is `ABSENT`."""
    code = mix64(id_)
    bucket, tag = _home(shape, code), np.int64(_tag(shape, code))
    while not _equals(bucket, tag | row):
        if target == ABSENT and pointer(bucket, np.uint8)[_counter(code)] != _STUCK:
            pointer(bucket, np.uint8)[_counter(code)] -= 1
        bucket = _next(shape, bucket)
    pointer(bucket, np.uint32)[lowest_bit(_equals(bucket, tag | row))] = (
        0 if target == ABSENT else tag | target
    )
