"""Events in training order, kept in scratch files so that any number of runs can read them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evictd.trials.hashing import Ids

Lengths = NDArray[np.int32]

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Events:
    """Some consecutive events. Each has a bag of IDs for each table, most often of one ID."""

    ids: Mapping[str, Ids]
    """Each table's bags, end to end."""
    lengths: Mapping[str, Lengths]
    labels: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.labels)

    def lookups(self) -> dict[str, Ids]:
        """The IDs that these events look up in each table."""
        return dict(self.ids)


@dataclass(frozen=True, kw_only=True)
class EventFile:
    """A handle that can be sent to another process. The files live as long as their scratch folder.

    One has a record for each event, with its label and the lengths of its bags. The other has the IDs, event by event.
    """

    path: Path
    tables: tuple[str, ...]
    events: int

    @classmethod
    def write(cls, path: Path, tables: Sequence[str], chunks: Iterable[Events]) -> "EventFile":
        events = 0
        with path.open("wb") as record_file, _ids_path(path).open("wb") as id_file:
            for chunk in chunks:
                records = np.empty(len(chunk), _record_type(len(tables)))
                records["label"] = chunk.labels
                records["lengths"] = lengths = np.column_stack([chunk.lengths[table] for table in tables])
                ids = np.empty(lengths.sum(), np.int64)
                for table, places in zip(tables, _places_by_table(lengths), strict=True):
                    ids[places] = chunk.ids[table]
                record_file.write(records.data)
                id_file.write(ids.data)
                events += len(chunk)
        return cls(path=path, tables=tuple(tables), events=events)

    def reorder(self, order: NDArray[np.intp]) -> None:
        """Rewrite the files with event `order[i]` in place i."""
        paths = self.path, _ids_path(self.path)
        records = np.memmap(paths[0], _record_type(len(self.tables)), mode="r")
        ids = np.memmap(paths[1], np.int64, mode="r") if paths[1].stat().st_size else np.empty(0, np.int64)
        ends, block = records["lengths"].sum(axis=1).cumsum(), self._events_in_block()
        new_paths = [path.with_name(f"{path.name}.reordered") for path in paths]
        with new_paths[0].open("wb") as record_file, new_paths[1].open("wb") as id_file:
            for start in range(0, self.events, block):
                chosen = order[start : start + block]
                sizes = (moved := records[chosen])["lengths"].sum(axis=1)
                record_file.write(moved.data)
                id_file.write(ids[_spans(ends[chosen], sizes)].data)
        for new_path, path in zip(new_paths, paths, strict=True):
            new_path.replace(path)

    def batches(self, size: int) -> Iterator[Events]:
        """All the events, `size` at a time. The last batch may be smaller."""
        block = min(self.events, size * (self._events_in_block() // size + 1))
        with self.path.open("rb") as record_file, _ids_path(self.path).open("rb") as id_file:
            while len(records := np.fromfile(record_file, _record_type(len(self.tables)), block)):
                lengths, labels = records["lengths"].T.copy(), records["label"].copy()
                mixed = np.fromfile(id_file, np.int64, int(lengths.sum()))
                ids = [np.ascontiguousarray(mixed[places]) for places in _places_by_table(records["lengths"])]
                starts = range(0, len(records), size)
                in_batches = np.add.reduceat(lengths, starts, axis=1, dtype=np.int64)
                cuts = np.pad(in_batches.cumsum(axis=1), ((0, 0), (1, 0))).tolist()
                for number, start in enumerate(starts):
                    yield Events(
                        ids={
                            table: own[cut[number] : cut[number + 1]]
                            for table, own, cut in zip(self.tables, ids, cuts, strict=True)
                        },
                        lengths=dict(zip(self.tables, lengths[:, start : start + size], strict=True)),
                        labels=labels[start : start + size],
                    )

    def _events_in_block(self) -> int:
        return (
            _BLOCK_BYTES * self.events // (self.path.stat().st_size + _ids_path(self.path).stat().st_size) + 1
        )


def _ids_path(path: Path) -> Path:
    return path.with_suffix(".ids")


def _record_type(tables: int) -> np.dtype[np.void]:
    return np.dtype([("label", np.float64), ("lengths", np.int32, (tables,))])


def _places_by_table(lengths: Lengths) -> Iterator[NDArray[np.int64] | slice]:
    """Where each table's IDs are among all of them. `lengths` is indexed [event, table]."""
    if (lengths == 1).all():  # the usual case, and the quick one
        return (slice(table, None, lengths.shape[1]) for table in range(lengths.shape[1]))
    ends = lengths.cumsum(dtype=np.int64).reshape(lengths.shape)
    return map(_spans, ends.T, lengths.T)


def _spans(ends: NDArray[np.int64], lengths: Lengths) -> NDArray[np.int64]:
    """The positions in each span, end to end."""
    positions: NDArray[np.int64] = np.repeat(ends - lengths.cumsum(), lengths)
    positions += np.arange(len(positions))
    return positions
