"""The hash index from ID to row.

A bucket is one cache line: 12 one-byte tags, 4 counters of the IDs that overflowed past it, and 12 rows.
One vector comparison checks every tag, and the ID itself is read from the row's record. So no ID is reserved,
removal leaves no tombstones, and the index can be rebuilt in place from the records.
"""

import numpy as np

from evictd_worker.tables.native.jit import Ints, Scalar, inline, kernel
from evictd_worker.tables.native.memory import hash_bytes, hash_suits, resize
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    AHEAD,
    CACHE_LINE,
    choose,
    elements,
    lowest_bit,
    match_bytes,
    mix64,
    pointer,
    prefetch,
    spread,
    zero_bytes,
)
from evictd_worker.tables.storage.layout import ABSENT, RECORD_BYTES, Handles, record_of, records_of

_TAGS, _LAST_SLOT = 0xFFF, 0x800  # Bits of a match.
_COUNTERS = 12  # The byte at which they begin.
_FIRST_ROW = 4  # The word at which rows begin.
_STUCK = 255  # A counter that gets here has lost count, and stays until the index is rebuilt.


@inline
def index_bytes(rows: Scalar) -> Scalar:
    return hash_bytes(rows, CACHE_LINE)


@inline
def reset(handle: Scalar) -> None:
    """Forget every row, and take the size that suits their number."""
    resize(handle.index, index_bytes(handle.count))
    zero_bytes(handle.index.address, handle.index.size)
    handle.indexed = 0


@inline
def _home(first: Scalar, buckets: Scalar, code: Scalar) -> Scalar:
    """The address of the first bucket that an ID with this hash may be in."""
    return first + CACHE_LINE * spread(code, buckets)


@inline
def _next(first: Scalar, buckets: Scalar, bucket: Scalar) -> Scalar:
    return first if bucket == first + CACHE_LINE * (buckets - 1) else bucket + CACHE_LINE


@inline
def _tag(code: Scalar) -> Scalar:
    """A free slot has tag 0."""
    return np.uint8(choose(code & 0xFF == 0, 1, code))


@inline
def _counter(code: Scalar) -> Scalar:
    return _COUNTERS + (code >> 8 & 3)


@inline
def _probe(first: Scalar, buckets: Scalar, records: Scalar, wanted: Scalar) -> Scalar:
    code = mix64(wanted)
    bucket = _home(first, buckets, code)
    for _ in range(buckets):
        matches = match_bytes(bucket, _tag(code)) & _TAGS
        while matches:
            row = pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)]
            if record_of(records, row).id == wanted:
                return row
            matches &= matches - 1
        if not pointer(bucket, np.uint8)[_counter(code)]:
            break
        bucket = _next(first, buckets, bucket)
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
        first, buckets, records = handle.index.address, handle.index.size // CACHE_LINE, records_of(handle)
        for i in range(start - AHEAD, stop + AHEAD):
            if i + AHEAD < stop:
                found[i + AHEAD] = code = mix64(wanted[i + AHEAD])
                prefetch(_home(first, buckets, code))
            if start <= i < stop:
                code = found[i]
                bucket = _home(first, buckets, code)
                matches = match_bytes(bucket, _tag(code)) & _TAGS
                guess = pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches | _LAST_SLOT)]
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
                    found[i - AHEAD] = _probe(first, buckets, records, id_)


@kernel
def catch_up(parts: Parts, handles: Handles) -> None:
    """Enter the rows that were added to these tables."""
    for part in parts:
        handle = handles[part.table]
        if handle.indexed == handle.count:
            continue
        if not hash_suits(handle.index.size, handle.count):
            reset(handle)
        first, buckets, records = handle.index.address, handle.index.size // CACHE_LINE, records_of(handle)
        start, stop = handle.indexed, handle.count
        for row in range(start - AHEAD, stop):
            if row + AHEAD < stop:
                prefetch(_home(first, buckets, mix64(record_of(records, row + AHEAD).id)))
            if row < start:
                continue
            code = mix64(record_of(records, row).id)
            bucket = _home(first, buckets, code)
            while not match_bytes(bucket, np.uint8(0)) & _TAGS:
                counters = pointer(bucket, np.uint8)
                counters[_counter(code)] += counters[_counter(code)] != _STUCK
                bucket = _next(first, buckets, bucket)
            slot = lowest_bit(match_bytes(bucket, np.uint8(0)))
            pointer(bucket, np.uint8)[slot] = _tag(code)
            pointer(bucket, np.int32)[_FIRST_ROW + slot] = row
        handle.indexed = stop


@inline
def prefetch_slot(first: Scalar, buckets: Scalar, id_: Scalar) -> None:
    prefetch(_home(first, buckets, mix64(id_)))


@inline
def redirect(first: Scalar, buckets: Scalar, id_: Scalar, row: Scalar, target: Scalar) -> None:
    """Point an ID away from its present row: at `target`, or nowhere if that is `ABSENT`."""
    code = mix64(id_)
    bucket = _home(first, buckets, code)
    matches = match_bytes(bucket, _tag(code)) & _TAGS
    while not matches or pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)] != row:
        matches &= matches - 1
        if not matches:
            if target == ABSENT and pointer(bucket, np.uint8)[_counter(code)] != _STUCK:
                pointer(bucket, np.uint8)[_counter(code)] -= 1
            bucket = _next(first, buckets, bucket)
            matches = match_bytes(bucket, _tag(code)) & _TAGS
    if target == ABSENT:
        pointer(bucket, np.uint8)[lowest_bit(matches)] = 0
    else:
        pointer(bucket, np.int32)[_FIRST_ROW + lowest_bit(matches)] = target
