"""The files of one full copy or delta.

    RANK.rows   frames: for each part of a table on that rank, the evicted IDs and then the rows
    index       a frame that says where each of those *pieces* is

Each frame names the file and the place that it was written to, so none can be taken for another.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from evictd_core.errors import InputError
from evictd_worker.tables.saving import frames
from evictd_worker.tables.saving.frames import Bytes, Tensors

FRAME_BYTES = 4 << 20
_LARGEST_FRAME = FRAME_BYTES + 4096
_INDEX = "index"
_AHEAD = 2
"""Frames that are read and checked on other threads, while one is used."""

Span = Sequence[int]
"""The first byte, and the one past the last."""


@dataclass(frozen=True)
class Piece:
    table: str
    shard: int
    shards: int
    columns: Sequence[Sequence[int]]
    """Runs of the whole table's columns, each as its start and stop."""
    routed: bool
    """Whether `row_shard` gives this shard for every ID here."""
    file: str
    evicted: Span
    rows: Span

    def column_list(self) -> list[int]:
        return [column for run in self.columns for column in range(*run)]


@dataclass(frozen=True)
class Index:
    sizes: Mapping[str, int]
    """Of each file of rows."""
    pieces: Sequence[Piece]


def write_index(export: Path, index: Index) -> None:
    write_facts(export / _INDEX, export.name, asdict(index))


def read_index(export: Path) -> Index:
    """It also checks that the files are there, and have their sizes."""
    facts = read_facts(export / _INDEX, export.name)
    for name, size in facts["sizes"].items():
        if (found := (export / name).stat().st_size) != size:
            raise InputError(f"{export / name} is damaged: it has {found} bytes, not {size}")
    return Index(facts["sizes"], [Piece(**piece) for piece in facts["pieces"]])


def size_of(export: Path) -> int:
    return sum(path.stat().st_size for pattern in (_INDEX, "*.rows") for path in export.glob(pattern))


def write_facts(path: Path, subject: str, facts: Mapping[str, Any]) -> None:
    with path.open("xb") as file:
        file.write(frames.pack({"subject": subject, **facts}, {}).data)
        file.flush()
        os.fsync(file.fileno())


def read_facts(path: Path, subject: str) -> dict[str, Any]:
    facts, _ = frames.unpack(np.frombuffer(bytearray(path.read_bytes()), np.uint8), str(path))
    if facts.get("subject") != subject:
        raise InputError(f"{path} is damaged: it belongs elsewhere")
    return facts


class Writer:
    """A new file of frames, whose tensors have up to `FRAME_BYTES` in all."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._memory = np.empty(_LARGEST_FRAME, np.uint8)
        self._file = path.open("xb")

    def write(self, chunks: Iterable[Tensors]) -> Span:
        start = self.size
        for tensors in chunks:
            frame = frames.pack(_address(self.path, self.size), tensors, lambda size: self._memory[:size])
            self._file.write(frame.data)
            if len(frame) > FRAME_BYTES // 8 and hasattr(os, "posix_fadvise"):
                # The disk starts on it now, rather than at the sync.
                os.posix_fadvise(self._file.fileno(), self.size, len(frame), os.POSIX_FADV_DONTNEED)
            self.size += len(frame)
        return start, self.size

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def read_frames(spans: Sequence[tuple[Path, Span]], *, keep: bool = False) -> Iterator[tuple[int, Tensors]]:
    """Each frame's tensors, with the number of its span. Unless `keep`, they hold only until the next is asked for."""
    memories = cycle([np.empty(_LARGEST_FRAME, np.uint8) for _ in range(0 if keep else _AHEAD + 1)])
    reads = (
        partial(_read_frame, number, path, start, np.empty(size, np.uint8) if keep else next(memories)[:size])
        for number, (path, span) in enumerate(spans)
        for start, size in _frames_in(path, *span)
    )
    if sum(stop - start for _, (start, stop) in spans) <= FRAME_BYTES:
        yield from (read() for read in reads)
        return
    with ThreadPoolExecutor(_AHEAD, "evictd-export") as pool:
        started = deque(map(pool.submit, islice(reads, _AHEAD)))
        while started:
            started.extend(map(pool.submit, islice(reads, 1)))
            yield started.popleft().result()


def _frames_in(path: Path, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The start and size of each."""
    while start < stop:
        head = _fill(path, start, np.empty(frames.HEAD_BYTES, np.uint8))
        if not len(head) <= (size := frames.length(head, str(path))) <= _LARGEST_FRAME:
            raise InputError(f"{path} is damaged: a frame has an impossible length")
        yield start, size
        start += size


def _read_frame(number: int, path: Path, start: int, memory: Bytes) -> tuple[int, Tensors]:
    facts, tensors = frames.unpack(_fill(path, start, memory), str(path))
    if facts != _address(path, start):
        raise InputError(f"{path} is damaged: part of it belongs elsewhere")
    return number, tensors


def _fill(path: Path, start: int, memory: Bytes) -> Bytes:
    """As much of it as the file has."""
    with path.open("rb") as file:
        file.seek(start)
        return memory[: file.readinto(memory.data)]


def _address(path: Path, start: int) -> dict[str, object]:
    return {"file": f"{path.parent.name}/{path.name}", "at": start}
