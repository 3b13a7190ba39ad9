"""Events in training order, kept in a scratch file so that any number of runs can read them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evictd.trials.hashing import Ids

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Events:
    """Some consecutive events. Every array has an entry for each of them."""

    ids: Mapping[str, Ids]
    present: Mapping[str, NDArray[np.bool_]]
    """False where an event has no ID for the table."""
    labels: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.labels)

    def lookups(self) -> dict[str, Ids]:
        """The IDs that these events look up in each table."""
        return {table: ids[self.present[table]] for table, ids in self.ids.items()}


@dataclass(frozen=True, kw_only=True)
class EventFile:
    """A handle that can be sent to another process. The file lives as long as its scratch folder."""

    path: Path
    tables: tuple[str, ...]
    events: int

    @classmethod
    def write(cls, path: Path, tables: Sequence[str], chunks: Iterable[Events]) -> "EventFile":
        events = 0
        with path.open("wb") as file:
            for chunk in chunks:
                records = np.empty(len(chunk), _record_type(len(tables)))
                records["label"] = chunk.labels
                for column, table in enumerate(tables):
                    records["ids"][:, column] = chunk.ids[table]
                    records["present"][:, column] = chunk.present[table]
                file.write(records.data)
                events += len(chunk)
        return cls(path=path, tables=tuple(tables), events=events)

    def reorder(self, order: NDArray[np.intp]) -> None:
        """Rewrite the file with event `order[i]` in place i."""
        records = np.memmap(self.path, _record_type(len(self.tables)), mode="r")
        block = _BLOCK_BYTES // records.itemsize + 1
        reordered = self.path.with_suffix(".reordered")
        with reordered.open("wb") as file:
            for start in range(0, self.events, block):
                file.write(records[order[start : start + block]].data)
        reordered.replace(self.path)

    def batches(self, size: int) -> Iterator[Events]:
        """All the events, `size` at a time. The last batch may be smaller."""
        record = _record_type(len(self.tables))
        block = min(self.events, size * (_BLOCK_BYTES // (size * record.itemsize) + 1))
        with self.path.open("rb") as file:
            while len(records := np.fromfile(file, record, block)):
                ids, present = records["ids"].T.copy(), records["present"].T.copy()
                labels = records["label"].copy()
                for start in range(0, len(records), size):
                    part = slice(start, start + size)
                    yield Events(
                        ids=dict(zip(self.tables, ids[:, part], strict=True)),
                        present=dict(zip(self.tables, present[:, part], strict=True)),
                        labels=labels[part],
                    )


def _record_type(tables: int) -> np.dtype[np.void]:
    return np.dtype([("ids", np.int64, (tables,)), ("label", np.float64), ("present", np.bool_, (tables,))])
