"""Reading and checking chunks on another thread, so that the disk is busy while rows are written to a table."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_AHEAD = 2


def read_ahead(items: Iterator[_T]) -> Iterator[_T]:
    """The same items, none of which may be None. An error is raised in its turn."""
    with ThreadPoolExecutor(1, "evictd-load") as reader:
        started = deque(reader.submit(next, items, None) for _ in range(_AHEAD))
        while (item := started.popleft().result()) is not None:
            started.append(reader.submit(next, items, None))
            yield item
