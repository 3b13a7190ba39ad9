"""A *piece* is one rank's part of one table, as it is stored: a label, and chunks that each fit a frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from evictd_core.tables import Placement
from evictd_worker.row_shards import row_shard
from evictd_worker.tables.lifecycle import Lifecycle
from evictd_worker.tables.native.jit import Array, Ints
from evictd_worker.tables.native.parts import one_part
from evictd_worker.tables.optimizers import Method
from evictd_worker.tables.saving import spilled
from evictd_worker.tables.saving.bodies import Body
from evictd_worker.tables.saving.copying import copy_rows
from evictd_worker.tables.saving.frames import Tensors
from evictd_worker.tables.saving.snapshots import last_seen, rows_by_id
from evictd_worker.tables.storage import Chunk, RowStore, Selection
from evictd_worker.tables.tensor_bytes import Bytes

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES, _CHUNKS = 4 << 20, 32 << 20, 256
_GROUPS = (60, 12)
"""They have many divisors."""
_IDS_AT_ONCE = 1 << 16


class Contents(NamedTuple):
    """All that a TBE holds. One that only serves has just a store."""

    store: RowStore
    life: Lifecycle | None = None
    optimizer: Method | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Label:
    """What a piece is. A field that is None is not known, and loaders count the rows themselves."""

    table: str
    rows: int = 0
    dim: int
    columns: Sequence[int] | None = None
    shard: int = 0
    shards: int = 1
    placed: bool = True
    """False if nobody said which part this is, so that it is taken for its rank's row shard."""
    routed: bool = False
    """Whether `row_shard` puts all its IDs in its shard."""
    dtype: str | None = None
    optimizer: Method | None = None
    seed: int | None = None
    scored_by_trainer: bool | None = None
    step: int = 0
    clock_marks: Sequence[Sequence[float]] = ()
    ghosts: int = 0
    sketch: int = 0
    sightings: int = 0
    chunks: int = 1
    groups: int = 1
    """Each has as many chunks. Group g is row shard `shard + g * shards` of `groups * shards`."""

    def span(self, total: int, chunk: int) -> slice:
        """Each chunk has an even part of the ghosts and of the sketch."""
        return slice(total * chunk // self.chunks, total * (chunk + 1) // self.chunks)


class StoredChunk(NamedTuple):
    fields: Tensors
    """It has "ids", and whichever other keys were stored."""
    body: Body | None = None
    """Without one, "weights" and any "optimizer_state" are among the fields."""


class Piece(NamedTuple):
    label: Label
    chunks: Callable[[], Iterator[StoredChunk]]
    """The fields of each hold until the next is asked for. Damage to them raises, at the latest at the end."""
    origin: str = ""
    """The module that it was saved from."""
    groups: Callable[[], Sequence["Piece"]] = tuple
    """Smaller pieces that make up this one, if it was stored in groups."""


class StoredTensor(Protocol):
    """A tensor that may be in a file. Indexing it, by a slice of its rows or by `...`, reads only that."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: Any, /) -> Tensor: ...


def chunks_for(nbytes: int) -> int:
    return max(1, -(-nbytes // _chunk_bytes(nbytes)))


def _chunk_bytes(nbytes: int) -> int:
    """Small chunks stay in the cache, but each is an entry in a checkpoint's index."""
    return min(max(nbytes // _CHUNKS, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)


def groups_for(nbytes: int) -> int:
    return next((groups for groups in _GROUPS if nbytes >= groups * _LEAST_CHUNK_BYTES), 1)


class LivePiece:
    """A table of a running TBE, cut into chunks. Hold the TBE's guard for as long as it or a chunk is in use."""

    def __init__(self, contents: Contents, table: int, placement: Placement, *, placed: bool) -> None:
        self._store, life, self._table = contents.store, contents.life, table
        definition, rows = self._store.tables[table], int(self._store.counts[table])
        self._store.view(table, slice(0))  # Blank rows get their weights now, and not on a writer's threads.
        self._trained = life is not None
        self._memories: dict[str, tuple[int, Callable[[slice], Array]]] = {}
        """The length of each, and how to read a part of it."""
        training: dict[str, Any] = {}
        if life:
            sketch = life.admission.view(table)
            self._memories = {
                "ghosts": (life.ghosts.room(table), partial(life.ghosts.read, table)),
                "sketch": (len(sketch), sketch.__getitem__),
            }
            training = {key: length for key, (length, _) in self._memories.items()} | {
                "scored_by_trainer": definition.policy == "score",
                "step": int(life.steps[table]),
                "clock_marks": life.expiry.state(table).tolist(),
                "sightings": int(life.admission.sightings[table]),
            }
        row_bytes, tier = int(self._store.row_bytes[table]), life.spill if life else None
        in_memory = rows * row_bytes + 8 * training.get("ghosts", 0) + training.get("sketch", 0)
        on_disk = int(tier.counts[table]) if tier else 0
        self._spilled = spilled.spilled_rows(tier, table, _chunk_bytes(on_disk * row_bytes))
        self.spilled_chunks = self._spilled.chunks if self._spilled else 0
        """They are the last of the label's."""
        self.most_bytes = in_memory + on_disk * row_bytes
        """The bytes of all its chunks are no more."""
        self.label = Label(
            table=definition.name,
            rows=rows + on_disk,
            dim=definition.dim,
            columns=definition.columns,
            shard=placement.shard,
            shards=placement.shards,
            placed=placed,
            routed=placement.shards == 1 or self._is_routed(placement),
            dtype=str(definition.dtype),
            optimizer=contents.optimizer,
            seed=contents.seed,
            chunks=chunks_for(in_memory) + self.spilled_chunks,
            **training,
        )

    @property
    def minor_version(self) -> int:
        """The least of format 2 that has what it needs: 2 for spilled rows, and 3 for int8 weights."""
        return 3 if self.label.dtype == str(torch.int8) else 2 if self.spilled_chunks else 1

    def _is_routed(self, placement: Placement) -> bool:
        every = chain(self.ids(), map(torch.from_numpy, self._spilled.ids() if self._spilled else ()))
        return all((row_shard(ids, placement.shards) == placement.shard).all() for ids in every)

    def ids(self) -> Iterator[Tensor]:
        """Those of the rows in memory, some at a time."""
        for start in range(0, self._store.counts[self._table], _IDS_AT_ONCE):
            yield torch.from_numpy(self._store.ids(self._table, slice(start, start + _IDS_AT_ONCE)))

    def rows_in(self, label: Label, chunk: int) -> slice:
        """Of a chunk that is not spilled, if there are no groups."""
        in_memory = replace(label, chunks=label.chunks - self.spilled_chunks)
        return in_memory.span(int(self._store.counts[self._table]), chunk)

    def sorted_chunks(self) -> Iterator[Tensors]:
        """Without bodies, and with rows in the order of their IDs, so that equal tables make equal bytes."""
        label, order = self.label, rows_by_id(self._store, self._table)
        for number in range(label.chunks - self.spilled_chunks):
            rows = self._store.view(self._table, order[self.rows_in(label, number)])
            yield self._whole(rows) | self.memories(label, number)
        yield from map(self.spilled_chunk, range(label.chunks - self.spilled_chunks, label.chunks))

    def spilled_chunk(self, number: int) -> Tensors:
        """It has no body, since which of its rows are whole is known only once they are read."""
        assert self._spilled is not None
        rows = self._spilled.chunk(number + self.spilled_chunks - self.label.chunks)
        salt = torch.from_numpy(np.array(self._spilled.salt, np.int64))
        return self._whole(rows) | self.memories(self.label, number) | {spilled.FIELD: salt}

    def _whole(self, rows: Chunk) -> Tensors:
        bulk = {"weights": rows.weights}
        if self._trained and rows.state is not None:
            bulk["optimizer_state"] = rows.state
        return self._as_fields(rows) | bulk

    def fields(self, rows: Ints) -> Tensors:
        """All that these rows have besides their body."""
        return self._as_fields(self._store.select(one_part(self._table, len(rows)), rows))

    def memories(self, label: Label, chunk: int) -> Tensors:
        """A chunk's part of the ghosts and of the sketch."""
        parts = {key: read(label.span(length, chunk)) for key, (length, read) in self._memories.items()}
        return {key: torch.from_numpy(part) for key, part in parts.items()}

    @property
    def body_form(self) -> dict[str, int]:
        row_bytes = self._store.packed(self._table).shape[1]
        return {"row_bytes": row_bytes, "state_width": self._store.state_widths[self._table]}

    def write_body(self, rows: Ints, allocate: Callable[[int], Bytes]) -> None:
        packed = self._store.packed(self._table)
        body = allocate(len(rows) * packed.shape[1]).reshape(-1, packed.shape[1])
        copy_rows(body, slice(None), packed, rows)

    def _as_fields(self, rows: Chunk | Selection) -> Tensors:
        fields = {"ids": torch.from_numpy(rows.ids)}
        if self._trained:
            assert rows.seen is not None
            fields["scores"] = torch.from_numpy(rows.scores)
            fields["last_seen"] = torch.from_numpy(last_seen(rows.seen, self.label.step))
        return fields
