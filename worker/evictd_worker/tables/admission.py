"""What gets in: every new ID, those seen often enough, or a seeded sample."""

import numpy as np

from evictd_worker.tables.config import Table
from evictd_worker.tables.jit import (
    AHEAD,
    CACHE_LINE,
    Array,
    Scalar,
    address,
    inline,
    kernel,
    later,
    mix64,
    pointer,
    prefetch,
    spread,
)
from evictd_worker.tables.memory import Region

_COUNTERS = 4
_BYTES_PER_ID = 16


class Admission:
    """Judges IDs that have no row. Its answers do not depend on their order within a batch.

    Sightings are counted in a count-min sketch of bytes, with an ID's four counters in one cache line. All
    counters are halved after one sighting for every 16 bytes, so that the sketch never fills up.
    """

    def __init__(self, table: Table, seed: int) -> None:
        self._after, self._probability = table.admit_after, float(table.admit_probability)
        self._salt = table.salt(seed, "admission")
        self._sketch = Region(np.uint8, (CACHE_LINE,))
        self._sightings = 0
        if self._after > 1:
            size = table.sketch_bytes or _BYTES_PER_ID * (table.trigger_count or 1 << 16)
            self._sketch.resize(max(1, size // CACHE_LINE))

    @property
    def takes_all(self) -> bool:
        return self._after == 1 and self._probability == 1

    @property
    def nbytes(self) -> int:
        return self._sketch.array.nbytes

    def judge(self, ids: Array, counts: Array, step: int) -> Array:
        """Count `counts` sightings of these distinct IDs, and say which of them deserve a row."""
        passed = np.ones(len(ids), np.bool_)
        if self._after > 1:
            if self._sightings >= self.nbytes // _BYTES_PER_ID:
                self._sketch.array >>= 1
                self._sightings = 0
            self._sightings += len(ids)
            _sight(self._sketch.array, ids, counts, self._salt, self._after, passed)
        if self._probability < 1:
            _draw(ids, counts, self._salt ^ step, self._probability, passed)
        return passed

    def state(self) -> Array:
        """The counters, then the sightings since they were last halved."""
        return np.append(self._sketch.array, np.array([self._sightings], np.int64).view(np.uint8))

    def restore(self, state: Array | None) -> None:
        """Counting starts afresh if there is no state, or if it is for a sketch of another size."""
        if state is None or len(state) != self.nbytes + 8:
            state = np.zeros(self.nbytes + 8, np.uint8)
        self._sketch.array.ravel()[:] = state[:-8]
        self._sightings = int(state[-8:].view(np.int64)[0])


@inline
def _counter(hashed: Scalar, which: Scalar) -> Scalar:
    return 16 * which + (hashed >> 4 * which & 15)


@kernel
def _sight(sketch: Array, ids: Array, counts: Array, salt: int, needed: int, passed: Array) -> None:
    for i in range(len(ids)):
        prefetch(address(sketch, spread(mix64(later(ids, i, AHEAD) ^ salt), len(sketch))))
        hashed = mix64(ids[i] ^ salt)
        line = pointer(address(sketch, spread(hashed, len(sketch))), np.uint8)
        for which in range(_COUNTERS):
            line[_counter(hashed, which)] = min(line[_counter(hashed, which)] + counts[i], needed)
    for i in range(len(ids)):
        hashed = mix64(ids[i] ^ salt)
        line = pointer(address(sketch, spread(hashed, len(sketch))), np.uint8)
        for which in range(_COUNTERS):
            passed[i] &= line[_counter(hashed, which)] >= needed


@kernel
def _draw(ids: Array, counts: Array, salt: int, probability: float, passed: Array) -> None:
    for i in range(len(ids)):
        uniform = spread(mix64(ids[i] ^ mix64(salt)), 1 << 32) / 2.0**32
        passed[i] &= uniform >= (1 - probability) ** counts[i]
