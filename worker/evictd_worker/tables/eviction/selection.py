"""Finding the items of least worth in each part, without sorting."""

import numpy as np

from evictd_worker.tables.native import threads
from evictd_worker.tables.native.jit import Flags, Floats, Ints, Scalar, inline, kernel
from evictd_worker.tables.native.parts import PART, Parts, set_part
from evictd_worker.tables.native.primitives import (
    address,
    choose,
    elements,
    float_bits,
    lowest_bit,
    match_at_most,
    pointer,
    zero_bytes,
)

_SAMPLE = 2048
_BINS = 1024


def lowest(parts: Parts, values: Floats, ids: Ints, counts: Ints) -> Flags:
    """Flags exactly `counts[k]` of the lowest values in part k. Among equals the smaller ID is lower."""
    chosen, keys = np.empty(len(values), np.bool_), np.empty(len(values), np.int64)
    work = len(values) * 4
    threads.share(_lowest, parts, values, ids, counts, chosen, keys, work=work, whole=True, scratch=_BINS)
    return chosen


def shortlist(parts: Parts, values: Floats, counts: Ints) -> tuple[Parts, Ints, Floats]:
    """Positions within parts, and their values, that include what `lowest` would choose and all its equals.

    A sample keeps the others few, so that little more than the victims' IDs must be read.
    """
    limits, sizes = np.empty(len(parts), np.float32), np.empty(len(parts), np.int64)
    scratch = _BINS + 2 * _SAMPLE
    threads.share(
        _limit, parts, values, counts, limits, sizes, work=len(values) // 4, whole=True, scratch=scratch
    )
    listed, total = np.empty(len(parts), PART), int(sizes.sum())
    positions, kept = np.empty(total, np.int64), np.empty(total, np.float32)
    arguments = values, limits, sizes.cumsum() - sizes, listed, positions, kept
    threads.share(_list, parts, *arguments, work=len(values), whole=True)
    return listed, positions, kept


@inline
def _key(value: Scalar) -> Scalar:
    """An integer in the order of the floats, in which −0 equals 0."""
    bits = np.int64(float_bits(value))
    return choose(bits >> 31 != 0, (1 << 31) - bits, bits)


@inline
def _select(keys: Scalar, count: Scalar, rank: Scalar, bins: Scalar) -> Scalar:
    """The key that has `rank` keys before it in rising order. It overwrites the keys."""
    tally = pointer(bins, np.int32)
    while True:  # Each turn keeps one bin of a histogram over the keys' range.
        least = most = keys[0]
        for i in range(count):
            least, most = min(least, keys[i]), max(most, keys[i])
        if least == most:
            return least
        width, shift = np.uint64(most) - np.uint64(least), np.uint64(0)
        while width >> shift >= np.uint64(min(_BINS, 2 * count)):
            shift += np.uint64(1)
        zero_bytes(bins, 4 * np.int64(width >> shift) + 4)
        for i in range(count):
            tally[np.int64(np.uint64(keys[i]) - np.uint64(least) >> shift)] += 1
        wanted = 0
        while rank >= tally[wanted]:
            rank -= tally[wanted]
            wanted += 1
        kept = 0
        for i in range(count):
            keys[kept] = key = keys[i]
            kept += np.int64(np.uint64(key) - np.uint64(least) >> shift) == wanted
        count = kept


@kernel
def _lowest(
    parts: Parts, values: Floats, ids: Ints, counts: Ints, chosen: Flags, room: Ints, scratch: Floats
) -> None:
    for part in parts:
        start, size, wanted = part.start, part.stop - part.start, counts[part.number]
        own, names = pointer(address(values, start), np.float32), pointer(address(ids, start), np.int64)
        keys, flags = pointer(address(room, start), np.int64), pointer(address(chosen, start), np.uint8)
        if wanted <= 0:
            zero_bytes(address(chosen, start), size)
            continue
        for i in range(size):
            keys[i] = _key(own[i])
        cutoff = _select(keys, size, wanted - 1, address(scratch, 0))
        tied = 0
        for i in range(size):
            keys[tied], key = names[i], _key(own[i])
            tied, wanted = tied + (key == cutoff), wanted - (key < cutoff)
        last_id = _select(keys, tied, wanted - 1, address(scratch, 0))
        for i in range(size):
            key = _key(own[i])
            flags[i] = (key < cutoff) | (key == cutoff) & (names[i] <= last_id)


@kernel
def _limit(parts: Parts, values: Floats, counts: Ints, limits: Floats, sizes: Ints, scratch: Floats) -> None:
    """For each part, a value that enough items are at or under, and how many are."""
    keys = pointer(address(scratch, _BINS), np.int64)
    for part in parts:
        own, size = pointer(address(values, part.start), np.float32), part.stop - part.start
        stride = np.int64(size / min(8 * np.sqrt(size), _SAMPLE)) + 1 | 1
        sampled = (size + stride - 1) // stride
        for i in range(sampled):
            keys[i] = _key(own[i * stride])
        expected = sampled * counts[part.number] / size
        rank = min(np.int64(expected + 3 * np.sqrt(expected)) + 2, sampled - 1)  # Three deviations to spare.
        key, limit = _select(keys, sampled, rank, address(scratch, 0)), np.float32(0)
        for i in range(sampled):
            limit = own[i * stride] if _key(own[i * stride]) == key else limit
        count = 0
        for i in range(size):
            count += own[i] <= limit
        enough = count >= counts[part.number]
        limits[part.number], sizes[part.number] = (limit, count) if enough else (np.float32(np.inf), size)


@kernel
def _list(
    parts: Parts, values: Floats, limits: Floats, starts: Ints, listed: Parts, positions: Ints, kept: Floats
) -> None:
    for part in parts:
        own, size = pointer(address(values, part.start), np.float32), part.stop - part.start
        count, limit = starts[part.number], limits[part.number]
        for first in range(0, size, 64):
            matches = np.int64(0)
            if first + 64 <= size:
                matches = match_at_most(address(values, part.start + first), limit)
            else:
                for i in range(size - first):
                    matches |= np.int64(own[first + i] <= limit) << i
            while matches:
                position = first + lowest_bit(matches)
                elements(positions)[count], elements(kept)[count] = position, own[position]
                count += 1
                matches &= matches - 1
        set_part(listed[part.number], part.table, starts[part.number], count, part.number)
