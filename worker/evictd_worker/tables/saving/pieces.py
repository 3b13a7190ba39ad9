"""A *piece* is one rank's part of one table, as it is stored: a label, and chunks that each fit a frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from evictd_core.tables import Placement
from evictd_worker.row_shards import row_shard
from evictd_worker.tables.lifecycle import Lifecycle
from evictd_worker.tables.native.jit import Array
from evictd_worker.tables.optimizers import Method
from evictd_worker.tables.saving.frames import Tensors
from evictd_worker.tables.saving.snapshots import last_seen
from evictd_worker.tables.storage import RowStore

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES, _CHUNKS = 4 << 20, 32 << 20, 256
_IDS_AT_ONCE = 1 << 16


class Contents(NamedTuple):
    """All that a TBE holds. One that only serves has just a store."""

    store: RowStore
    life: Lifecycle | None = None
    optimizer: Method | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Label:
    """What a piece is. A field that is None is not known."""

    table: str
    rows: int
    dim: int
    columns: Sequence[int] | None = None
    shard: int = 0
    shards: int = 1
    placed: bool = True
    """False if nobody said which part this is, so that it is taken for its rank's row shard."""
    routed: bool = False
    """Whether `row_shard` puts all its IDs in its shard."""
    dtype: str
    optimizer: Method | None = None
    seed: int | None = None
    scored_by_trainer: bool | None = None
    step: int = 0
    clock_marks: Sequence[Sequence[float]] = ()
    ghosts: int = 0
    sketch: int = 0
    sightings: int = 0
    chunks: int = 1

    @property
    def column_list(self) -> list[int]:
        return list(self.columns or range(self.dim))

    def span(self, total: int, chunk: int) -> slice:
        """Each chunk has an even part of the rows, of the ghosts and of the sketch."""
        return slice(total * chunk // self.chunks, total * (chunk + 1) // self.chunks)


class Piece(NamedTuple):
    label: Label
    chunks: Callable[[], Iterator[Tensors]]
    """Each has "ids" and "weights", and whichever other keys were stored. It holds until the next is asked for.

    Damage raises, at the latest at the end.
    """
    origin: str = ""
    """The module that it was saved from."""


class StoredTensor(Protocol):
    """A tensor that may be in a file. Indexing it, by a slice of its rows or by `...`, reads only that."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: Any, /) -> Tensor: ...


def chunks_for(nbytes: int) -> int:
    """Small chunks stay in the cache, but each is an entry in a checkpoint's index."""
    return max(1, -(-nbytes // min(max(nbytes // _CHUNKS, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)))


class LivePiece:
    """A table of a running TBE, cut into chunks. Hold the TBE's guard for as long as it or a chunk is in use."""

    def __init__(self, contents: Contents, table: int, placement: Placement, *, placed: bool) -> None:
        self._store, life, self._table = contents.store, contents.life, table
        definition, rows = self._store.tables[table], int(self._store.counts[table])
        self._store.view(table, slice(0))  # Blank rows get their weights now, and not on a writer's threads.
        self._trained = life is not None
        self._memories: dict[str, Array] = {}
        training: dict[str, Any] = {}
        if life:
            self._memories = {"ghosts": life.ghosts.view(table), "sketch": life.admission.view(table)}
            training = {key: len(memory) for key, memory in self._memories.items()} | {
                "scored_by_trainer": definition.policy == "score",
                "step": int(life.steps[table]),
                "clock_marks": life.expiry.state(table).tolist(),
                "sightings": int(life.admission.sightings[table]),
            }
        self.most_bytes = rows * int(self._store.row_bytes[table]) + sum(
            memory.nbytes for memory in self._memories.values()
        )
        """The bytes of all its chunks are no more."""
        self.label = Label(
            table=definition.name,
            rows=rows,
            dim=definition.dim,
            columns=definition.columns,
            shard=placement.shard,
            shards=placement.shards,
            placed=placed,
            routed=placement.shards == 1 or self._is_routed(placement),
            dtype=str(definition.dtype),
            optimizer=contents.optimizer,
            seed=contents.seed,
            chunks=chunks_for(self.most_bytes),
            **training,
        )

    def _is_routed(self, placement: Placement) -> bool:
        starts = range(0, self._store.counts[self._table], _IDS_AT_ONCE)
        runs = (self._store.view(self._table, slice(start, start + _IDS_AT_ONCE)).ids for start in starts)
        return all(
            (row_shard(torch.from_numpy(ids), placement.shards) == placement.shard).all() for ids in runs
        )

    def sorted_chunks(self) -> Iterator[Tensors]:
        """With rows in the order of their IDs, so that equal tables make equal bytes."""
        order = np.argsort(self._store.ids(self._table))
        return (self.chunk(number, order) for number in range(self.label.chunks))

    def chunk(self, number: int, order: Array | None = None) -> Tensors:
        label = self.label
        span = label.span(label.rows, number)
        rows = self._store.view(self._table, span if order is None else order[span])
        chunk = {"ids": torch.from_numpy(rows.ids), "weights": rows.weights}
        if self._trained:
            assert rows.state is not None
            assert rows.seen is not None
            chunk["optimizer_state"], chunk["scores"] = rows.state, torch.from_numpy(rows.scores)
            chunk["last_seen"] = torch.from_numpy(last_seen(rows.seen, label.step))
        for key, memory in self._memories.items():
            chunk[key] = torch.from_numpy(memory[label.span(len(memory), number)])
        return chunk
