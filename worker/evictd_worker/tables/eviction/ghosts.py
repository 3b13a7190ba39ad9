"""Each table's memory of the IDs that it evicted lately, and of the scores that they had.

Each bucket is a queue of four ghosts, newest first. A *whole* ghost, which is what checkpoints hold, is 47 bits of
an ID's hash, a set bit, and the top 16 bits of its score. In memory it takes half of that: its bucket implies the top
of the hash, so it keeps the next 27 bits, and a score of up to 31.
"""

import numpy as np

from evictd_worker.tables.estimate_bytes import GHOST_FIXED_BYTES, ghost_bytes
from evictd_worker.tables.native import memory, threads
from evictd_worker.tables.native.jit import Array, Flags, Floats, Ints, Scalar, inline, kernel
from evictd_worker.tables.native.memory import Regions, populate, reserve, resize
from evictd_worker.tables.native.parts import Parts, one_part
from evictd_worker.tables.native.primitives import (
    AHEAD,
    address,
    bit_length,
    bits_float,
    choose,
    elements,
    float_bits,
    later,
    mix64,
    pointer,
    prefetch,
    spread,
    zero_bytes,
)

WAYS = 4
_BUCKET_BYTES = 4 * WAYS
_SCORE = 0xFFFF
_PRESENT = 1 << 16
_HASH = ~(_PRESENT | _SCORE)
_SHORT_SCORE = 31
_UNCOMPARED_BITS = 9
"""The score, and four bits of hash. Each doubling of the buckets uses one up, so a ghost outlasts four."""
_NEW_SIZE, _LEAST_SIZE = 0.9, 0.68
"""Of the bytes that the rows pay for."""
_MOST_RADIX_BITS = 11
_ALL_FIT = -1


class Ghosts:
    def __init__(self, tables: int) -> None:
        self._regions = memory.new_regions(self, np.full(tables, GHOST_FIXED_BYTES))
        self._used = np.zeros(tables, np.bool_)

    def remember(self, parts: Parts, ids: Ints, scores: Floats) -> None:
        arguments = self._regions, self._used, ids, scores, np.empty(2 * len(ids), np.int64)
        work, scratch = len(ids) * threads.ID_WORK, 2 << _MOST_RADIX_BITS
        threads.share(_remember, parts, *arguments, work=work, whole=True, scratch=scratch)

    def recall(self, parts: Parts, ids: Ints, scores: Floats, returns: Ints) -> None:
        """Forget these IDs. Writes their scores, with 0 for strangers, and adds to each table's `returns`."""
        arguments = self._regions, self._used, ids, scores, returns
        threads.share(_recall, parts, *arguments, work=len(ids) * threads.ID_WORK // 2, whole=True)

    def fit(self, parts: Parts, counts: Ints, sign: int) -> None:
        """Take the sizes that suit tables of `counts` rows, once they have gained (1) or lost (−1) these parts.

        With 0 none shrinks, so that a checkpoint with more ghosts than its rows pay for loads whole.
        """
        arguments = parts, self._regions, self._used, counts, sign
        room = _room_to_fit(*arguments)
        if room != _ALL_FIT and not _fit(*arguments, np.empty(room, np.int64)):
            raise MemoryError("the system refused the memory in which tables remember evicted IDs")

    def fit_one(self, table: int, rows: int) -> None:
        self.fit(one_part(table, 1), np.array([rows]), 0)

    def room(self, table: int) -> int:
        """How many ghosts a table has places for."""
        return int(self._regions["size"][table]) // 4

    def read(self, table: int, places: slice) -> Ints:
        """Whole ghosts, with 0 for an empty place."""
        first, stop, _ = places.indices(self.room(table))
        _convert(self._regions, table, first, whole := np.empty(stop - first, np.int64), False)
        return whole

    def write(self, table: int, first: int, whole: Ints) -> None:
        _convert(
            self._regions, table, first, np.array(whole[: max(0, self.room(table) - first)], np.int64), True
        )

    def reset(self, table: int, room: int = 0) -> None:
        """Forget a table's ghosts. `room` is the number that are about to be written."""
        size = max(4 * room & -_BUCKET_BYTES, GHOST_FIXED_BYTES)
        memory.set_sizes(self._regions[table : table + 1], np.array([size]))
        memory.view(self._regions[table], np.uint8)[:] = 0
        self._used[table] = room > 0

    def state(self, table: int) -> Array:
        return self.read(table, slice(None)).reshape(-1, WAYS)

    def restore(self, table: int, state: Array | None) -> None:
        self.reset(table, 0 if state is None else state.size)
        if state is not None:
            self.write(table, 0, state.reshape(-1))


@inline
def _shape_of(region: Scalar) -> Scalar:
    """The first bucket's address, the buckets, and how many bits of a hash they imply."""
    buckets = region.size // _BUCKET_BYTES
    return region.address, buckets, bit_length(buckets) - 1


@inline
def _bucket(shape: Scalar, hashed: Scalar) -> Scalar:
    return shape[0] + _BUCKET_BYTES * spread(hashed, shape[1])


@inline
def _short_hash(shape: Scalar, hashed: Scalar) -> Scalar:
    return (hashed & _HASH) << shape[2] >> 32 & 0xFFFFFFFF & ~_SHORT_SCORE


@inline
def _shorten(shape: Scalar, whole: Scalar) -> Scalar:
    score = bits_float((whole & _SCORE) << 16)  # At least 1, since 0 is a gap.
    return _short_hash(shape, whole) | np.int64(min(score, np.float32(_SHORT_SCORE)) if score > 1 else 1)


@inline
def _make_whole(shape: Scalar, place: Scalar, short: Scalar) -> Scalar:
    """The first hash at or after the start of its bucket that has these bits."""
    start = np.uint64((((place // WAYS) << 32) + shape[1] - 1) // shape[1] << 32)
    bits = np.uint64((short & ~_SHORT_SCORE) << 32) >> np.uint64(shape[2])
    hashed = np.int64(start + (bits - start & ~np.uint64(0) >> np.uint64(shape[2])))
    return hashed & _HASH | _PRESENT | float_bits(np.float32(short & _SHORT_SCORE)) >> 16


@inline
def _push(shape: Scalar, whole: Scalar) -> None:
    queue, carried = pointer(_bucket(shape, whole), np.uint32), _shorten(shape, whole)
    for way in range(WAYS):  # Shift the queue as far as its first gap.
        present = np.int64(queue[way])
        queue[way] = choose(carried == 0, present, carried)
        carried = choose(carried == 0, 0, present)


@inline
def _sort(values: Scalar, spare: Scalar, count: Scalar, scratch: Scalar) -> None:
    """Sort numbers whose top bits are random: by two digits of those, and then by moving the few that are left."""
    bits = 3
    while bits < _MOST_RADIX_BITS and 1 << 2 * bits < 16 * count:
        bits += 1
    mask, starts = (1 << bits) - 1, pointer(scratch, np.int64)
    for digit in range(2):
        shift, sign = 64 - (2 - digit) * bits, digit << bits - 1
        zero_bytes(scratch, 8 << bits)
        for i in range(count):
            starts[values[i] >> shift & mask ^ sign] += 1
        total = 0
        for j in range(mask + 1):
            starts[j], total = total, total + starts[j]
        for i in range(count):
            j = values[i] >> shift & mask ^ sign
            spare[starts[j]] = values[i]
            starts[j] += 1
        values, spare = spare, values
    for i in range(1, count):
        value, j = values[i], i
        while j and values[j - 1] > value:
            values[j], values[j - 1] = values[j - 1], value
            j -= 1


@kernel
def _remember(
    parts: Parts, regions: Regions, used: Flags, ids: Ints, scores: Floats, room: Ints, scratch: Floats
) -> None:
    for part in parts:
        start, count = part.start, part.stop - part.start
        shape = _shape_of(regions[part.table])
        ghosts, spare = pointer(address(room, 2 * start), np.int64), address(room, 2 * start + count)
        for i in range(count):
            score = float_bits(elements(scores)[start + i]) >> 16
            ghosts[i] = mix64(elements(ids)[start + i]) & _HASH | _PRESENT | score
        # Copies of a table must agree, whatever the order of their rows.
        _sort(ghosts, pointer(spare, np.int64), count, address(scratch, 0))
        for i in range(count):
            prefetch(_bucket(shape, later(ghosts, i + AHEAD, count)))
            _push(shape, ghosts[i])
        used[part.table] |= count > 0


@kernel
def _recall(parts: Parts, regions: Regions, used: Flags, ids: Ints, scores: Floats, returns: Ints) -> None:
    for part in parts:
        zero_bytes(address(scores, part.start), 4 * (part.stop - part.start))
        if not used[part.table]:
            continue
        shape = _shape_of(regions[part.table])
        for i in range(part.start, min(part.start + AHEAD, part.stop)):  # In a small part, that is most.
            prefetch(_bucket(shape, mix64(elements(ids)[i])))
        for i in range(part.start, part.stop):
            prefetch(_bucket(shape, mix64(later(elements(ids), i + AHEAD, part.stop))))
            hashed = mix64(elements(ids)[i])
            queue, wanted = pointer(_bucket(shape, hashed), np.uint32), _short_hash(shape, hashed)
            for way in range(WAYS):
                if (queue[way] ^ wanted) >> _UNCOMPARED_BITS == 0 and queue[way]:
                    scores[i] = queue[way] & _SHORT_SCORE
                    queue[way] = 0
                    returns[part.table] += 1


@kernel
def _convert(regions: Regions, table: int, first: int, whole: Ints, writing: bool) -> None:
    shape, short = _shape_of(regions[table]), pointer(regions[table].address, np.uint32)
    for i in range(len(whole)):
        if writing:
            short[first + i] = _shorten(shape, whole[i]) if whole[i] else 0
        else:
            whole[i] = _make_whole(shape, first + i, np.int64(short[first + i])) if short[first + i] else 0


@inline
def _new_size(part: Scalar, region: Scalar, counts: Ints, sign: int) -> Scalar:
    """0 if the present one suits."""
    paid = ghost_bytes(counts[part.number] + sign * (part.stop - part.start))
    is_too_large = sign != 0 and region.size > paid + GHOST_FIXED_BYTES
    suits = part.start == part.stop or not (is_too_large or region.size < _LEAST_SIZE * paid)
    return 0 if suits else np.int64(_NEW_SIZE * paid) + GHOST_FIXED_BYTES & -_BUCKET_BYTES


@kernel
def _room_to_fit(parts: Parts, regions: Regions, used: Flags, counts: Ints, sign: int) -> int:
    """The most ghosts that `_fit` has to set aside, or `_ALL_FIT`."""
    room = _ALL_FIT
    for part in parts:
        if _new_size(part, regions[part.table], counts, sign):
            room = max(room, used[part.table] * regions[part.table].size // 4)
    return room


@kernel
def _fit(parts: Parts, regions: Regions, used: Flags, counts: Ints, sign: int, room: Ints) -> bool:
    """Each table keeps its mapping, since new pages cost more than a copy of the ghosts."""
    ghosts = elements(room)
    for part in parts:
        region = regions[part.table]
        size, old_size = _new_size(part, region, counts, sign), region.size
        if not size:
            continue
        if not reserve(region, size):
            return False
        old, shape, count = pointer(region.address, np.uint32), _shape_of(region), 0
        for way in range(WAYS - 1 if used[part.table] else -1, -1, -1):  # The oldest go in first.
            for i in range(way, old_size // 4, WAYS):
                ghosts[count] = _make_whole(shape, i, np.int64(old[i]))
                count += old[i] != 0
        resize(region, size)
        populate(region, old_size, size)
        # The pages are paid for. Take them now, and not when memory is short.
        zero_bytes(region.address, size)
        shape = _shape_of(region)
        for i in range(count):
            _push(shape, ghosts[i])
    return True
