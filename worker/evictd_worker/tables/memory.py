"""Arrays that grow without being copied, and give their tail back to the operating system."""

import ctypes
import mmap
import sys
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from evictd_worker.tables.jit import Array

_LINUX = sys.platform == "linux"
_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _LINUX else 0)
# Linux moves a mapping by editing page tables. Elsewhere, address space is set aside to grow into.
_FIRST_RESERVATION = _HUGE_PAGE if _LINUX else 64 << 30


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def trim_heap() -> None:
    """Have glibc give back the freed memory that it keeps for later. Other allocators see to it themselves."""
    if _LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Region:
    """An array in a private anonymous mapping. Pages cost nothing until they are written.

    A forked child sees zeros. If it shared the pages, every row that the parent trained while a DataLoader
    worker was alive would be copied.
    """

    array: Array
    """The items. Do not hold on to it: a view that is alive during `resize` can force a copy."""

    def __init__(self, dtype: DTypeLike, shape: tuple[int, ...] = (), *, huge_from: int = 2 * _HUGE_PAGE):
        """Each item has `shape`. From `huge_from` bytes up, the speed of huge pages is worth their waste."""
        self._dtype, self._shape, self._huge_from = np.dtype(dtype), shape, huge_from
        self._item_bytes = self._dtype.itemsize * prod(shape)
        self._huge = False
        self._map(_FIRST_RESERVATION)
        self._view(0)

    def resize(self, length: int) -> None:
        """Keep the first `length` items. Items that are added hold anything."""
        size, before = length * self._item_bytes, len(self.array)
        if length > len(self._room):
            del self.array, self._room
            try:
                self._extend(_round_up(size * 3 // 2, _HUGE_PAGE), before * self._item_bytes)
            finally:
                self._view(before)
        if self._huge != (size >= self._huge_from):
            self._huge = not self._huge
            self._advise_page_size()
        if length < before and (start := _round_up(size, mmap.PAGESIZE)) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, start)
        self.array = self._room[:length]

    def _view(self, length: int) -> None:
        items = len(self._mapping) // self._item_bytes
        flat = np.frombuffer(self._mapping, self._dtype, items * prod(self._shape))
        self._room = flat.reshape(items, *self._shape)
        self.array = self._room[:length]

    def _map(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        self._advise_page_size()
        if _LINUX:
            with suppress(OSError):  # Older kernels and some sandboxes lack it.
                self._mapping.madvise(_MADV_WIPEONFORK)

    def _extend(self, size: int, used: int) -> None:
        try:
            self._mapping.resize(size)
        except (BufferError, SystemError):  # A debugger holds a view, or the system has no mremap.
            old = self._mapping
            self._map(size)
            self._mapping[:used] = memoryview(old)[:used]

    def _advise_page_size(self) -> None:
        if sys.platform == "linux":
            with suppress(OSError):  # The kernel may be built without huge pages.
                self._mapping.madvise(mmap.MADV_HUGEPAGE if self._huge else mmap.MADV_NOHUGEPAGE)


class HashSpace:
    """The zeroed buckets of a hash table whose size follows a table's rows, at 7.5 to 12 bytes for each."""

    ROW_BYTES = 12
    _LEAST, _FRESH = 7.5, 10.5

    def __init__(self, dtype: DTypeLike, width: int) -> None:
        self._region = Region(dtype, (width,))
        self._bucket_bytes = np.dtype(dtype).itemsize * width
        self.reset(self.buckets_for(0))

    @property
    def buckets(self) -> Array:
        return self._region.array

    def buckets_for(self, rows: int) -> int:
        return max(int(rows * self._FRESH), 4096) // self._bucket_bytes

    def suits(self, rows: int) -> bool:
        return rows * self._LEAST <= self.buckets.nbytes <= max(rows * self.ROW_BYTES, 4096)

    def reset(self, buckets: int) -> None:
        self._region.resize(buckets)
        self.buckets.fill(0)
