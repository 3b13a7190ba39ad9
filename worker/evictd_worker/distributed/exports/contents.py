"""The files of one full copy or delta.

    RANK.rows   frames: for each part of a table on that rank, the evicted IDs and then the rows
    index       a frame that says where each of those *pieces* is

Each frame names the file and the place that it was written to, so none can be taken for another.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from evictd_core.errors import InputError
from evictd_worker.tables.saving import frames
from evictd_worker.tables.saving.frames import Bytes, Tensors

FRAME_BYTES = 4 << 20
_LARGEST_FRAME = FRAME_BYTES + 4096
_INDEX = "index"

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


def reused_memory() -> Callable[[int], Bytes]:
    """Gives the same memory for each frame."""
    memory = np.empty(_LARGEST_FRAME, np.uint8)
    return lambda size: memory[:size]


def new_memory(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Writer:
    """A new file of frames, whose tensors have up to `FRAME_BYTES` in all."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._allocate = reused_memory()
        self._file = path.open("xb")

    def write(self, chunks: Iterable[Tensors]) -> Span:
        start = self.size
        for tensors in chunks:
            frame = frames.pack(_address(self.path, self.size), tensors, self._allocate)
            self._file.write(frame.data)
            self.size += len(frame)
        return start, self.size

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def read_frames(path: Path, span: Span, allocate: Callable[[int], Bytes]) -> Iterator[Tensors]:
    start, stop = span
    if start == stop:
        return
    with path.open("rb") as file:
        file.seek(start)
        while start < stop:
            facts, tensors, size = _read_frame(file, str(path), allocate)
            if facts != _address(path, start):
                raise InputError(f"{path} is damaged: part of it belongs elsewhere")
            start += size
            yield tensors


def _read_frame(
    file: BinaryIO, what: str, allocate: Callable[[int], Bytes]
) -> tuple[dict[str, Any], Tensors, int]:
    head = np.frombuffer(file.read(frames.HEAD_BYTES), np.uint8)
    if not len(head) <= (size := frames.length(head, what)) <= _LARGEST_FRAME:
        raise InputError(f"{what} is damaged: a frame has an impossible length")
    frame = allocate(size)
    frame[: len(head)] = head
    found = len(head) + file.readinto(frame[len(head) :].data)  # type: ignore[attr-defined]
    return *frames.unpack(frame[:found], what), size


def _address(path: Path, start: int) -> dict[str, object]:
    return {"file": f"{path.parent.name}/{path.name}", "at": start}
