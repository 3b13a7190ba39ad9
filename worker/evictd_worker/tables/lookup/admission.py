"""What gets in: every new ID, those seen often enough, or a seeded sample."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np

from evictd_worker.tables.config import Table
from evictd_worker.tables.native import memory, threads
from evictd_worker.tables.native.jit import Array, Flags, Ints, Scalar, inline, kernel, record
from evictd_worker.tables.native.memory import Regions
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    AHEAD,
    CACHE_LINE,
    elements,
    later,
    mix64,
    pointer,
    prefetch,
    spread,
)

_COUNTERS = 4
_BYTES_PER_ID = 16

_TERMS = record(after=int, probability=np.float64, salt=int, sightings=int)
_Terms: TypeAlias = Annotated[Array, _TERMS]


class Admission:
    """Judges IDs that have no row. Its answers do not depend on their order within a batch.

    Sightings are counted in a count-min sketch of bytes, with an ID's four counters in one cache line. All
    counters are halved after one sighting for every 16 bytes, so that the sketch never fills up.
    """

    def __init__(self, tables: Sequence[Table], seed: int) -> None:
        terms = [
            (each.admit_after, each.admit_probability, each.salt(seed, "admission"), 0) for each in tables
        ]
        self._terms = np.array(terms, _TERMS)
        self.nbytes = np.array([_sketch_bytes(table) for table in tables], np.int64)
        self._sketches = memory.new_regions(self, self.nbytes)
        self.takes_all = all(table.admit_after == 1 and table.admit_probability == 1 for table in tables)

    def judge(self, parts: Parts, ids: Ints, counts: Ints, steps: Ints) -> Flags:
        """Count `counts` sightings of these distinct IDs, and say which of them deserve a row."""
        passed = np.ones(len(ids), np.bool_)
        arguments = self._terms, self._sketches, steps, ids, counts, passed
        threads.share(_judge, parts, *arguments, work=len(ids) * threads.ID_WORK, whole=True)
        return passed

    def view(self, table: int) -> Array:
        """A table's counters, to read or write."""
        return memory.view(self._sketches[table], np.uint8)

    def write(self, table: int, first: int, counters: Array) -> None:
        self.view(table)[first : first + len(counters)] = counters

    @property
    def sightings(self) -> Ints:
        """Each table's, since its counters were last halved."""
        return self._terms["sightings"]

    def state(self, table: int) -> Array:
        return np.append(self.view(table), np.array([self.sightings[table]], np.int64).view(np.uint8))

    def restore(self, table: int, state: Array | None) -> None:
        """Counting starts afresh if there is no state, or if it is for a sketch of another size."""
        if state is None or len(state) != self.nbytes[table] + 8:
            self.view(table)[:] = self.sightings[table] = 0
        else:
            self.view(table)[:], self.sightings[table] = state[:-8], state[-8:].view(np.int64)[0]


def _sketch_bytes(table: Table) -> int:
    size = table.sketch_bytes or _BYTES_PER_ID * (table.trigger_count or 1 << 16)
    return max(1, size // CACHE_LINE) * CACHE_LINE if table.admit_after > 1 else 0


@inline
def _counter(hashed: Scalar, which: Scalar) -> Scalar:
    return 16 * which + (hashed >> 4 * which & 15)


@inline
def _line(sketch: Scalar, hashed: Scalar) -> Scalar:
    return sketch.address + CACHE_LINE * spread(hashed, sketch.size // CACHE_LINE)


@kernel
def _judge(
    parts: Parts, terms: _Terms, sketches: Regions, steps: Ints, ids: Ints, counts: Ints, passed: Flags
) -> None:
    for part in parts:
        own, sketch, start, stop = terms[part.table], sketches[part.table], part.start, part.stop
        needed, salt = own.after, own.salt
        if needed > 1:
            if own.sightings >= sketch.size // _BYTES_PER_ID:
                counters = pointer(sketch.address, np.uint8)
                for j in range(sketch.size):
                    counters[j] >>= 1
                own.sightings = 0
            own.sightings += stop - start
            for i in range(start, stop):
                prefetch(_line(sketch, mix64(later(elements(ids), i + AHEAD, stop) ^ salt)))
                hashed = mix64(ids[i] ^ salt)
                line = pointer(_line(sketch, hashed), np.uint8)
                for which in range(_COUNTERS):
                    line[_counter(hashed, which)] = min(line[_counter(hashed, which)] + counts[i], needed)
            for i in range(start, stop):
                hashed = mix64(ids[i] ^ salt)
                line = pointer(_line(sketch, hashed), np.uint8)
                for which in range(_COUNTERS):
                    passed[i] &= line[_counter(hashed, which)] >= needed
        if own.probability < 1:
            salt = mix64(salt ^ steps[part.table])
            for i in range(start, stop):
                uniform = spread(mix64(ids[i] ^ salt), np.int64(1 << 32)) / 2.0**32
                passed[i] &= uniform >= (1 - own.probability) ** counts[i]
