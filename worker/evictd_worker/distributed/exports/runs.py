"""A file of rows, in *runs*: each is a frame with some IDs, and then the bare bytes of their weights, if any.

The frame has the weights' checksum, so they can be read straight into a table. It also names the file and the place
that it was written to, so no run can be taken for another.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from operator import call
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from evictd_core.errors import InputError
from evictd_worker.distributed.files import EagerFile
from evictd_worker.tables.saving import frames
from evictd_worker.tables.saving.frames import Bytes

RUN_BYTES = 4 << 20
"""At most, of IDs and weights."""
THREADS = 2

_LARGEST_FRAME = RUN_BYTES + 4096
_READ_AT_ONCE = 1 << 19
"""So much is still in the core's cache when its checksum is taken."""

_Result = TypeVar("_Result")
Span = Sequence[int]
"""The first byte, and the one past the last."""


class Writer:
    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._file = EagerFile(path)

    def write(self, runs: Iterable[tuple[Tensor, Tensor | None]]) -> Span:
        """Each run is given as its IDs and weights."""
        start = self.size
        for ids, weights in runs:
            facts, values = _address(self.path, self.size), np.empty(0, np.uint8)
            if weights is not None:
                values = frames.bytes_of(weights)
                form = [str(weights.dtype).removeprefix("torch."), weights.shape[1]]
                facts["weights"] = [*form, xxh3_64_intdigest(values.data)]
            self.size += self._file.write(frames.pack(facts, {"ids": ids}).data) + self._file.write(
                values.data
            )
        return start, self.size

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


@dataclass(frozen=True)
class Weights:
    """Those of one run, which are still on the disk."""

    path: Path
    start: int
    shape: tuple[int, int]
    dtype: torch.dtype
    checksum: int

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def read(self, memory: Bytes | None = None) -> Tensor:
        memory = np.empty(self.nbytes, np.uint8) if memory is None else memory[: self.nbytes]
        self._read_through(memory[start : start + _READ_AT_ONCE] for start in self._starts())
        return torch.from_numpy(memory).view(self.dtype).view(self.shape)

    def read_into(self, rows: Tensor) -> None:
        if rows.dtype == self.dtype and rows.is_contiguous():
            self.read(frames.bytes_of(rows))
        else:
            with torch.inference_mode():  # The thread that made `rows` may be in it.
                rows.copy_(self.read())

    def verify(self) -> None:
        memory = np.empty(min(self.nbytes, _READ_AT_ONCE), np.uint8)
        self._read_through(memory[: self.nbytes - start] for start in self._starts())

    def _starts(self) -> range:
        return range(0, self.nbytes, _READ_AT_ONCE)

    def _read_through(self, memories: Iterable[Bytes]) -> None:
        found = xxh3_64()
        with self.path.open("rb") as file:
            file.seek(self.start)
            for memory in memories:
                found.update(memory[: file.readinto(memory.data)].data)
        if found.intdigest() != self.checksum:
            raise InputError(f"{self.path} is damaged: a checksum is wrong")


def runs_in(path: Path, span: Span) -> Iterator[tuple[Tensor, Weights | None]]:
    """The IDs of each, checked, and where its weights are."""
    start, stop = span
    if start == stop:
        return
    with path.open("rb") as file:
        while start < stop:
            file.seek(start)
            head = np.frombuffer(file.read(frames.HEAD_BYTES), np.uint8)
            if not len(head) <= (size := frames.length(head, str(path))) <= _LARGEST_FRAME:
                raise InputError(f"{path} is damaged: a frame has an impossible length")
            file.seek(start)
            frame = np.empty(size, np.uint8)
            facts, tensors = frames.unpack(frame[: file.readinto(frame.data)], str(path))
            ids, form, weights = tensors["ids"], facts.pop("weights", None), None
            if facts != _address(path, start):
                raise InputError(f"{path} is damaged: part of it belongs elsewhere")
            start += size
            if form:
                dtype, width, checksum = form
                weights = Weights(path, start, (len(ids), width), getattr(torch, dtype), checksum)
                start += weights.nbytes
            yield ids, weights


def ahead(tasks: Iterable[Callable[[], _Result]], nbytes: int) -> Iterator[_Result]:
    """The results in turn. While one is used, the next `THREADS` are under way, unless all read few bytes."""
    tasks = iter(tasks)
    if nbytes <= RUN_BYTES:
        yield from (task() for task in tasks)
        return
    with ThreadPoolExecutor(THREADS, "evictd-export") as pool:
        started = deque(map(pool.submit, islice(tasks, THREADS)))
        while started:
            started.extend(map(pool.submit, islice(tasks, 1)))
            yield started.popleft().result()


def do_all(tasks: Sequence[Callable[[], None]], nbytes: int) -> None:
    """In any order. None is still running when this returns or raises."""
    if nbytes <= RUN_BYTES:
        deque(map(call, tasks), 0)
        return
    with ThreadPoolExecutor(THREADS, "evictd-export") as pool:
        deque(pool.map(call, tasks), 0)


def _address(path: Path, start: int) -> dict[str, object]:
    return {"file": f"{path.parent.name}/{path.name}", "at": start}
