"""The part of a host's used memory that checkpoint code may hold for a while, and for which no row is cut.

A saver can copy a state dict again, and drop the original long before it is done. So a copy is excused until it is
gone and the host has its memory back, or until it has stayed so long that it is a neighbour like any other.
"""

import logging
import threading
from collections.abc import Iterable
from typing import NamedTuple

from evictd_core.footprint import HostMemory
from evictd_core.units import LARGEST
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker.stores import CopyingStore, CopyTallyingStore

log = logging.getLogger("evictd")

LONGEST_EXCUSE = 30 * 60.0
"""In seconds."""
_TIMES_COPIED = 3
"""The state dict, a staged copy of it, and that one serialised."""


class _Copy(NamedTuple):
    size: int
    made_at: float
    alive_before: int
    free_before: int

    def is_excused(self, alive: int, free: int, now: float) -> bool:
        may_be_held = alive > self.alive_before or free < self.free_before - self.size // 4
        return may_be_held and now - self.made_at < LONGEST_EXCUSE


class Copies:
    """Give it every reading of the host's memory, from any thread, so that it knows the one before each copy."""

    def __init__(self, stores: Iterable[object]) -> None:
        self._stores = [store for store in stores if isinstance(store, CopyingStore)]
        self._tallying = [store for store in self._stores if isinstance(store, CopyTallyingStore)]
        self._lock = threading.Lock()
        self._copies: list[_Copy] = []
        self._alive = self._made = self._free = 0
        self._has_failed = False

    def excused_bytes(self, free: int, now: float) -> int:
        if not self._stores:
            return 0
        with self._lock:
            alive, made = self._count()
            if (size := max(alive - self._alive, made - self._made)) > 0:
                self._copies.append(_Copy(size, now, self._alive, self._free))
            self._alive, self._made, self._free = alive, made, free
            self._copies = [copy for copy in self._copies if copy.is_excused(alive, free, now)]
            return min(LARGEST, _TIMES_COPIED * sum(copy.size for copy in self._copies))

    def fill(self, report: pb.Report, memory: HostMemory, now: float) -> None:
        reading = report.host_memory
        reading.total_bytes, reading.free_bytes = memory.total, memory.free
        reading.copy_bytes = self.excused_bytes(memory.free, now)

    def _count(self) -> tuple[int, int]:
        """A store that fails here must not end the stream."""
        try:
            return (
                sum(int(store.copy_bytes()) for store in self._stores),
                sum(int(store.copied_bytes()) for store in self._tallying),
            )
        except Exception:
            if not self._has_failed:
                log.exception("evictd: a store failed to count its copies; training goes on")
            self._has_failed = True
            return self._alive, self._made
