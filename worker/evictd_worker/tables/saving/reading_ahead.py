"""Reading and checking chunks on another thread, so that the disk is busy while rows are written to a table."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from evictd_worker.tables.saving.frames import Bytes, new_bytes

_T = TypeVar("_T")
_AHEAD = 2


def read_ahead(items: Iterator[_T]) -> Iterator[_T]:
    """The same items, none of which may be None. An error is raised in its turn."""
    with ThreadPoolExecutor(1, "evictd-load") as reader:
        started = deque(reader.submit(next, items, None) for _ in range(_AHEAD))
        while (item := started.popleft().result()) is not None:
            started.append(reader.submit(next, items, None))
            yield item


class Memories:
    """Buffers for `read_ahead`'s items, used in turn, since new memory costs more than reading into it."""

    def __init__(self) -> None:
        self._buffers = deque(new_bytes(0) for _ in range(_AHEAD + 1))

    def next(self, size: int) -> Bytes:
        buffer = self._buffers.popleft()
        self._buffers.append(buffer if len(buffer) >= size else new_bytes(size + size // 64))
        return self._buffers[-1][:size]
