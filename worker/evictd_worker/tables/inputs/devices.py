"""Copies between a trainer's device and host memory: one for any number of tensors.

Large copies go through pinned memory, and are queued on the caller's current stream. torch's allocator keeps pinned
buffers for reuse, and hands one out again only after the copies that were queued on it have finished.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, repeat
from math import prod
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from evictd_worker.tables.native.jit import Floats, Ints
from evictd_worker.tables.native.primitives import CACHE_LINE

LARGE_BYTES = 64 << 10
"""Below this, CUDA stages a copy from ordinary memory without waiting, so pinning gains nothing."""

_HOST = torch.device("cpu")
_LINE = CACHE_LINE // 4


def _can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device=_HOST, pin_memory=True)


def _mark_stream(device: torch.device) -> Callable[[], None]:
    """A function that waits for what has been queued so far on the device's current stream."""
    return torch.cuda.current_stream(device).record_event().synchronize  # type: ignore[no-any-return]


class Fetch:
    """Tensors on their way to host memory. Those that are there already are not copied."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._waits: list[Callable[[], None]] = []
        places = [tensor.device for tensor in tensors]
        for device in set(places) - {_HOST}:
            with torch.no_grad():
                self._start([k for k, place in enumerate(places) if place == device], device)

    def wait(self) -> list[Tensor]:
        while self._waits:
            self._waits.pop()()
        self._tensors = in_own_memory(self._tensors)
        return self._tensors

    def _start(self, which: list[int], device: torch.device) -> None:
        # Wider types go first, so that each is aligned among the bytes.
        dtypes = sorted({self._tensors[k].dtype for k in which}, key=attrgetter("itemsize"), reverse=True)
        groups = [[k for k in which if self._tensors[k].dtype == dtype] for dtype in dtypes]
        flats = [_joined([self._tensors[k] for k in group]) for group in groups]
        if len(flats) == 1:
            copies = [self._copy(flats[0], device)]
        else:
            raw = [_as_bytes(flat) for flat in flats]
            pieces = self._copy(torch.cat(raw), device).split_with_sizes(list(map(len, raw)))
            copies = [piece.view(dtype) for piece, dtype in zip(pieces, dtypes, strict=True)]
        for group, copy in zip(groups, copies, strict=True):
            shapes = [self._tensors[k].shape for k in group]
            views = map(Tensor.view, copy.split_with_sizes(list(map(prod, shapes))), shapes)
            for k, view in zip(group, views, strict=True):
                self._tensors[k] = view

    def _copy(self, flat: Tensor, device: torch.device) -> Tensor:
        if flat.nbytes < LARGE_BYTES or not _can_pin(device):
            return flat.to(_HOST)
        copy = _pinned(len(flat), flat.dtype).copy_(flat, non_blocking=True)
        self._waits.append(_mark_stream(device))
        return copy


def fetch_joined(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each group of tensors as one flat tensor in host memory."""
    tensors = list(chain.from_iterable(groups))
    places = {tensor.device for tensor in tensors}
    if len(places) > 1:
        fetched, ends = Fetch(tensors).wait(), accumulate(map(len, groups))
        groups = [fetched[end - len(group) : end] for group, end in zip(groups, ends, strict=True)]
    joined = list(map(_joined, groups))
    return in_own_memory(joined) if places == {_HOST} else Fetch(joined).wait()


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if {tensor.ndim for tensor in tensors} != {1}:
        tensors = list(map(Tensor.reshape, tensors, repeat(-1)))
    return tensors[0] if len(tensors) == 1 else concatenate(tensors)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which under autocast would refuse the other 16-bit type."""
    kind = tensors[0].device.type
    if (
        tensors[0].is_floating_point()
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    ):
        with torch.autocast(kind, enabled=False):
            return torch.cat(list(tensors))
    return torch.cat(list(tensors))


def in_own_memory(tensors: list[Tensor]) -> list[Tensor]:
    """Host tensors whose `data_ptr` leads to their values.

    Not so a wrapper, such as the result of a collective that is still running, or zeros that autograd never stored.
    """
    if set(map(type, tensors)) <= {Tensor} and not any(map(Tensor._is_zerotensor, tensors)):
        return tensors
    with torch.no_grad():
        return [
            each
            if type(each) is Tensor and not each._is_zerotensor()
            else torch.empty(each.shape, dtype=each.dtype, device=_HOST).copy_(each)
            for each in tensors
        ]


def _as_bytes(flat: Tensor) -> Tensor:
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


class Outbox:
    """Host memory in which kernels write float32 tensors, for `send` to take to their devices."""

    def __init__(self, floats: int, devices: Sequence[torch.device]) -> None:
        self._devices, self._elsewhere = devices, set(devices) - {_HOST}
        self._pinned: Tensor | None = None
        if any(map(_can_pin, self._elsewhere)) and 4 * floats >= LARGE_BYTES:
            self._pinned = _pinned(floats, torch.float32)
            self.floats: Floats = self._pinned.numpy()
            self.address = self._pinned.data_ptr()
        else:  # torch's aligned allocations would fragment glibc's heap.
            spare = np.empty(floats + _LINE, np.float32)
            address = spare.__array_interface__["data"][0]
            start = -address % CACHE_LINE // 4
            self.floats, self.address = spare[start : start + floats], address + 4 * start

    def send(self, starts: list[int], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The tensors that begin at these floats. Autograd sees no views in them, so they can be changed in place."""
        offsets = [4 * start for start in starts]
        array: Callable[..., Floats] = np.ndarray
        arrays = map(array, shapes, repeat(np.float32), repeat(self.floats), offsets)
        tensors = list(map(torch.from_numpy, arrays))
        for device in self._elsewhere:
            if self._pinned is None:
                whole = torch.from_numpy(self.floats).to(device)
            else:
                whole = self._pinned.to(device, non_blocking=_can_pin(device))
            which = [k for k, place in enumerate(self._devices) if place == device]
            own = [shapes[k] for k in which]
            flats = map(whole.narrow, repeat(0), [starts[k] for k in which], map(prod, own))
            for k, view in zip(which, map(Tensor.view, flats, own), strict=True):
                tensors[k] = view.data
        return tensors


def aligned_starts(shapes: Sequence[tuple[int, ...]]) -> tuple[Ints, int]:
    """Where tensors begin if each gets whole cache lines, and the floats that they take in all."""
    bounds = [0, *accumulate([(size + _LINE - 1) & -_LINE for size in map(prod, shapes)])]
    return np.array(bounds[:-1], np.int64), bounds[-1]
