"""A table's memory of the IDs that it evicted lately, and of the scores that they had.

A ghost is 48 bits of an ID's hash and the top 16 bits of its score. Each bucket is a queue of four, newest
first. There is about one ghost for each live row.
"""

import numpy as np

from evictd_worker.tables.jit import (
    AHEAD,
    Array,
    address,
    bits_float,
    choose,
    elements,
    hashed,
    kernel,
    pointer,
    prefetch,
    spread,
)
from evictd_worker.tables.memory import HashSpace

WAYS = 4
_SCORE = 0xFFFF
_PRESENT = 1 << 16


class Ghosts:
    ROW_BYTES = HashSpace.ROW_BYTES

    def __init__(self) -> None:
        self._space = HashSpace(np.int64, WAYS)
        self._empty = True

    def remember(self, ids: Array, scores: Array) -> None:
        ghosts = hashed(ids)
        ghosts &= ~_SCORE
        ghosts |= scores.view(np.uint32) >> 16 | _PRESENT
        ghosts.sort()  # Copies of a table must agree, whatever the order of their rows.
        _push(self._space.buckets, ghosts)
        self._empty = False

    def recall(self, ids: Array) -> tuple[int, Array]:
        """Forget these IDs. Returns how many were remembered, and their scores, with 0 for the others."""
        scores = np.zeros(len(ids), np.float32)
        return (0 if self._empty else _recall(self._space.buckets, hashed(ids), scores)), scores

    def fit(self, rows: int) -> None:
        """Keep the size in proportion to the table's rows."""
        if self._space.suits(rows):
            return
        oldest_first = None if self._empty else self._space.buckets[:, ::-1].T.copy()
        self._space.reset(self._space.buckets_for(rows))
        if oldest_first is not None:
            _push(self._space.buckets, oldest_first.ravel())

    def state(self) -> Array:
        return self._space.buckets.copy()

    def restore(self, state: Array | None) -> None:
        self._space.reset(self._space.buckets_for(0) if state is None else len(state))
        self._empty = state is None
        if state is not None:
            self._space.buckets[:] = state


@kernel
def _push(buckets: Array, ghosts: Array) -> None:
    for i in range(len(ghosts)):
        if i + AHEAD < len(ghosts):
            prefetch(address(buckets, spread(elements(ghosts)[i + AHEAD], len(buckets))))
        queue = pointer(address(buckets, spread(ghosts[i], len(buckets))), np.int64)
        carried = ghosts[i]
        for way in range(WAYS):  # Shift the queue as far as its first gap.
            present = queue[way]
            queue[way] = choose(carried == 0, present, carried)
            carried = choose(carried == 0, 0, present)


@kernel
def _recall(buckets: Array, hashes: Array, scores: Array) -> int:
    count = 0
    for i in range(len(hashes)):
        if i + AHEAD < len(hashes):
            prefetch(address(buckets, spread(elements(hashes)[i + AHEAD], len(buckets))))
        wanted = hashes[i] | _PRESENT | _SCORE
        queue = pointer(address(buckets, spread(wanted, len(buckets))), np.int64)
        for way in range(WAYS):
            if queue[way] | _SCORE == wanted:
                scores[i] = bits_float((queue[way] & _SCORE) << 16)
                queue[way] = 0
                count += 1
    return count
