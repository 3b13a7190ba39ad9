"""From the pieces of a full copy or delta to changes in a server's tables, whatever the two shardings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.distributed.exports import contents
from evictd_worker.distributed.exports.columns import columns_of, shared_columns
from evictd_worker.distributed.exports.contents import Piece
from evictd_worker.row_shards import row_shard
from evictd_worker.tables import ServingTBE, Table
from evictd_worker.tables.native.parts import one_part
from evictd_worker.tables.saving import exports
from evictd_worker.tables.storage import ABSENT, Chunk, RowStore


@dataclass(frozen=True)
class Target:
    """A table that takes some of a piece."""

    tbe: ServingTBE
    table: int
    placement: Placement | None
    """None if it takes every row."""
    columns: list[tuple[slice, slice]] | None
    """Which of the table's are which of the piece's. None if they are the same."""
    first: bool
    """Whether this is the first block of its row shard that the table takes."""


class Edit(NamedTuple):
    target: Target
    ids: Tensor
    weights: Tensor | None
    """None for IDs that were evicted."""

    def apply(self, store: RowStore, *, full: bool) -> tuple[int, int]:
        """Returns the rows written and removed. The tables were empty when a full copy began."""
        target, ids = self.target, self.ids.numpy()
        if self.weights is None:
            return 0, exports.remove(store, target.table, ids)
        distinct = full and target.first
        if target.columns is None:
            (store.append if distinct else store.write)(target.table, Chunk(ids, self.weights))
            return len(ids), 0

        rows = np.full(len(ids), ABSENT) if distinct else store.find(one_part(target.table, len(ids)), ids)
        if len(new := np.flatnonzero(rows == ABSENT)):
            definition, rows[new] = (
                store.tables[target.table],
                store.counts[target.table] + np.arange(len(new)),
            )
            zeros = torch.zeros((), dtype=definition.dtype, device="cpu").expand(len(new), definition.dim)
            store.append(target.table, Chunk(ids[new], zeros))
        weights = store.all_weights(target.table)
        in_line = len(rows) and (np.diff(rows) == 1).all()
        where = slice(int(rows[0]), int(rows[-1]) + 1) if in_line else torch.from_numpy(rows)
        for here, there in target.columns:
            weights[:, here][where] = self.weights[:, there].to(weights.dtype)
        return len(ids) * target.first, 0


class Source:
    """What some TBEs need of one full copy or delta. Making it checks that their tables are there."""

    def __init__(self, export: Path, tbes: Sequence[ServingTBE]) -> None:
        pieces, by_table = contents.read_index(export).pieces, dict[str, list[int]]()
        for place, piece in enumerate(pieces):
            by_table.setdefault(piece.table, []).append(place)
        targets: dict[int, list[Target]] = {}
        for tbe in tbes:
            for number, table in enumerate(tbe.tables.values()):
                if table.name not in by_table:
                    raise InputError(
                        f"{export} has no table {table.name!r}; it has {sorted(by_table)!r:.300}"
                    )
                own = {place: pieces[place] for place in by_table[table.name]}
                _check_columns(export, table, list(own.values()))
                for place, target in _targets(tbe, number, table, own):
                    targets.setdefault(place, []).append(target)
        # An ID may have moved from one shard to another, so all that went comes first.
        places = sorted(targets)
        self._spans = [(export / pieces[k].file, pieces[k].evicted) for k in places]
        self._spans += [(export / pieces[k].file, pieces[k].rows) for k in places]
        self._targets = [targets[k] for k in places] * 2
        self.nbytes = sum(stop - start for _, (start, stop) in self._spans)

    def verify(self) -> None:
        for _ in contents.read_frames(self._spans):
            pass

    def edits(self, *, keep: bool = False) -> Iterator[Edit]:
        """Unless `keep`, each holds only until the next is asked for."""
        for span, chunk in contents.read_frames(self._spans, keep=keep):
            for target in self._targets[span]:
                ids, weights = chunk["ids"], chunk.get("weights")
                if target.placement:
                    (own,) = (row_shard(ids, target.placement.shards) == target.placement.shard).nonzero().T
                    ids, weights = ids[own], None if weights is None else weights.index_select(0, own)
                yield Edit(target, ids, weights)


def _check_columns(export: Path, table: Table, pieces: Sequence[Piece]) -> None:
    stored = {column for piece in pieces if piece.shard == pieces[0].shard for column in piece.column_list()}
    if not stored.issuperset(columns_of(table)) or (table.columns is None and len(stored) != table.dim):
        wanted = f"dim {table.dim}" if table.columns is None else f"columns {list(table.columns)!r:.80}"
        raise InputError(
            f"{export} has {len(stored)} columns of table {table.name!r}, from {min(stored)} to {max(stored)}, "
            f"and the table here has {wanted}"
        )


def _targets(
    tbe: ServingTBE, number: int, table: Table, pieces: dict[int, Piece]
) -> Iterator[tuple[int, Target]]:
    own, columns, begun = table.placement or Placement(), list(columns_of(table)), set()
    for place, piece in pieces.items():
        if piece.routed and (piece.shard - own.shard) % gcd(piece.shards, own.shards):
            continue
        stored = piece.column_list()
        shared = None if stored == columns else shared_columns(columns, stored)
        if shared != []:
            takes_all = own.shards == 1 or (piece.routed and piece.shards % own.shards == 0)
            yield place, Target(tbe, number, None if takes_all else own, shared, piece.shard not in begun)
            begun.add(piece.shard)
