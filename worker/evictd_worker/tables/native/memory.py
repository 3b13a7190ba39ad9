"""Memory that grows without being copied, and gives its tail back to the operating system.

A *region* is a private anonymous mapping, whose pages cost nothing until they are written. Kernels resize regions
themselves, so a thousand tables can grow or shrink in one call. A forked child sees zeros: if it shared the pages,
every row that the parent trained while a DataLoader worker was alive would be copied.
"""

import ctypes
import mmap
import sys
import weakref
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types
from numpy.typing import DTypeLike

from evictd_worker.tables.native.jit import Array, Ints, Scalar, inline, kernel, record
from evictd_worker.tables.native.primitives import copy_bytes

REGION = record(address=int, size=int, reserved=int, page=int, huge_page=int, huge_from=int)
"""Sizes are in bytes. Those of pages are no constants, since a cached kernel may have been built on another host."""
Regions: TypeAlias = Annotated[Array, REGION]

_HUGE_PAGE_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
_LEAST_RESERVED = 256 << 10

_LINUX = sys.platform == "linux"
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000 if _LINUX else 0)
_DONTNEED, _HUGEPAGE, _NOHUGEPAGE, _WIPEONFORK, _POPULATE = mmap.MADV_DONTNEED, 14, 15, 18, 23
_MAY_MOVE, _FAILED = 1, -1

_libc = ctypes.CDLL(None)


def system_call(name: str, arguments: int) -> Any:
    return types.ExternalFunction(name, types.int64(*[types.int64] * arguments))


_mmap, _munmap = system_call("mmap", 6), system_call("munmap", 2)
_mremap, _madvise = system_call("mremap", 4), system_call("madvise", 3)


def huge_page_size() -> int:
    """As the system gives it: 2 MiB on x86, and up to 512 MiB on Arm. It is 0 if there are none."""
    try:
        return int(_HUGE_PAGE_SIZE.read_text())
    except (OSError, ValueError):
        return 0


def own_regions(owner: object, regions: Array, *, huge_pages_from: int = 2) -> None:
    """Set up zeroed regions, to be unmapped when `owner` goes.

    From `huge_pages_from` huge pages up, their speed is worth the waste of half a one.
    """
    huge = huge_page_size()
    regions["page"], regions["huge_page"] = mmap.PAGESIZE, huge or _LEAST_RESERVED
    regions["huge_from"] = huge_pages_from * huge or sys.maxsize
    weakref.finalize(owner, unmap, regions).atexit = False


def new_regions(owner: object, sizes: Ints) -> Regions:
    regions = np.zeros(len(sizes), REGION)
    own_regions(owner, regions)
    set_sizes(regions, sizes)
    return regions


def set_sizes(regions: Regions, sizes: Ints) -> None:
    if not _set_sizes(regions, sizes):
        raise MemoryError(f"the system refused to map {sizes.sum()} bytes for embedding tables")


def unmap(regions: Array) -> None:
    for address, size in zip(regions["address"].tolist(), regions["reserved"].tolist(), strict=True):
        if size:
            _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))
    regions["address"] = regions["size"] = regions["reserved"] = 0


def view(region: Any, dtype: DTypeLike) -> Array:
    """A region's bytes as an array. It dangles once the region is resized, so never keep it."""
    if not region["size"]:
        return np.empty(0, dtype)
    interface = {"data": (int(region["address"]), False), "shape": (int(region["size"]),), "typestr": "|u1"}
    return np.asarray(_Foreign(interface)).view(dtype)


class _Foreign:
    def __init__(self, interface: object) -> None:
        self.__array_interface__ = interface


def trim_heap() -> None:
    """Have glibc give back the freed memory that it keeps for later. Other allocators see to it themselves."""
    if _LINUX and (trim := getattr(_libc, "malloc_trim", None)):
        trim(0)


@inline
def _round_up(size: Scalar, unit: Scalar) -> Scalar:
    return (size + unit - 1) & -unit


@inline
def reserve(region: Scalar, size: Scalar) -> bool:
    """Set aside address space for `size` bytes, which may move the region. False if the system refuses."""
    if size <= region.reserved:
        return True
    wanted = _round_up(size * 3 // 2, region.huge_page if size >= region.huge_page else _LEAST_RESERVED)
    if _LINUX and region.reserved:  # Linux moves a mapping by editing page tables.
        address = _mremap(region.address, region.reserved, wanted, _MAY_MOVE)
    else:
        address = _mmap(0, wanted, _READ_WRITE, _FLAGS, -1, 0)
        if address != _FAILED and _LINUX:  # Advice that a system does not know is harmless.
            _madvise(address, wanted, _NOHUGEPAGE)
            _madvise(address, wanted, _WIPEONFORK)
        if address != _FAILED and region.reserved:
            copy_bytes(address, region.address, region.size)
            _munmap(region.address, region.reserved)
    if address == _FAILED:
        return False
    region.address, region.reserved = address, wanted
    return True


@inline
def resize(region: Scalar, size: Scalar) -> None:
    """Keep the first `size` bytes, which must be reserved. Bytes that are added hold anything."""
    huge, was_huge = size >= region.huge_from, region.size >= region.huge_from
    if huge != was_huge:
        _madvise(region.address, region.reserved, _HUGEPAGE if huge else _NOHUGEPAGE)
    kept = _round_up(size, region.page)
    if size < region.size and (kept < region.size or was_huge):
        _madvise(region.address + kept, region.reserved - kept, _DONTNEED)
    region.size = size


@inline
def populate(region: Scalar, start: Scalar, stop: Scalar) -> None:
    """Say that these bytes are about to be written. One call costs less than a fault for each page."""
    start = _round_up(start, region.page)
    if _LINUX and stop - start > region.page and region.size < region.huge_from:
        _madvise(region.address + start, stop - start, _POPULATE)


@kernel
def _set_sizes(regions: Regions, sizes: Ints) -> bool:
    for i in range(len(regions)):
        if not reserve(regions[i], sizes[i]):
            return False
        resize(regions[i], sizes[i])
    return True
