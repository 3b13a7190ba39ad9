"""Which rows have changed, and which IDs have gone, since a table was last exported."""

import numpy as np

from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.jit import Array
from evictd_worker.tables.memory import Region

_EXPORTED, _CLEAN = 1, 2


class Changes:
    """A byte for each row, and a tombstone for each exported ID that was evicted.

    A reader never hears of a row that came and went between two exports, so there are never more tombstones
    than rows at the last export.
    """

    ROW_BYTES = 1

    def __init__(self, rows: int) -> None:
        self._flags = Region(np.uint8)
        self._tombstones: list[Array] = []
        self.grow(rows)

    def grow(self, rows: int) -> None:
        before = len(self._flags.array)
        self._flags.resize(rows)
        self._flags.array[before:] = 0

    def note_written(self, rows: Array) -> None:
        self._flags.array[rows[rows != ABSENT]] &= _EXPORTED

    def note_removed(self, rows: Array, ids: Array, sources: Array, targets: Array) -> None:
        """`rows` are gone, and `sources` have moved to `targets`."""
        flags = self._flags.array
        if len(exported := ids[flags[rows] & _EXPORTED != 0]):
            self._tombstones.append(exported)
        flags[targets] = flags[sources]
        self._flags.resize(len(flags) - len(rows))

    def pending(self) -> tuple[Array, Array]:
        """The rows to export, and the IDs that were evicted, some of which may have come back."""
        evicted = np.concatenate([np.empty(0, np.int64), *self._tombstones])
        return np.flatnonzero(self._flags.array & _CLEAN == 0), evicted

    def note_exported(self) -> None:
        self._flags.array[:] = _EXPORTED | _CLEAN
        self._tombstones.clear()
