"""From the sections of a full copy or delta to changes in a server's tables, whatever the two shardings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.distributed.exports import contents, runs
from evictd_worker.distributed.exports.columns import columns_of, shared_columns
from evictd_worker.distributed.exports.contents import Section
from evictd_worker.distributed.exports.runs import Span, Weights, runs_in
from evictd_worker.row_shards import row_shard
from evictd_worker.tables import ServingTBE, Table
from evictd_worker.tables.native.parts import one_part
from evictd_worker.tables.saving import exports
from evictd_worker.tables.storage import ABSENT, Chunk, RowStore


@dataclass(frozen=True)
class Target:
    """A table that takes some of a section."""

    tbe: ServingTBE
    table: int
    placement: Placement | None
    """None if it takes every row."""
    columns: list[tuple[slice, slice]] | None
    """Which of the table's are which of the section's. None if they are the same."""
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
            rows[new] = store.counts[target.table] + np.arange(len(new))
            store.append_ids(target.table, ids[new])
        weights = store.all_weights(target.table)
        in_line = len(rows) and (np.diff(rows) == 1).all()
        where = slice(int(rows[0]), int(rows[-1]) + 1) if in_line else torch.from_numpy(rows)
        for here, there in target.columns:
            weights[:, here][where] = self.weights[:, there].to(weights.dtype)
        return len(ids) * target.first, 0


class _Stretch(NamedTuple):
    """A section's evicted IDs, or its rows."""

    path: Path
    span: Span
    targets: list[Target]

    @property
    def nbytes(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def goes_as_it_is(self) -> bool:
        return len(self.targets) == 1 and not (self.targets[0].placement or self.targets[0].columns)


class Source:
    """What some TBEs need of one full copy or delta. Making it checks that their tables are there."""

    def __init__(self, export: Path, tbes: Sequence[ServingTBE]) -> None:
        sections, by_table = contents.read_index(export).sections, dict[str, list[int]]()
        for place, section in enumerate(sections):
            by_table.setdefault(section.table, []).append(place)
        targets: dict[int, list[Target]] = {}
        for tbe in tbes:
            for number, table in enumerate(tbe.tables.values()):
                if table.name not in by_table:
                    raise InputError(
                        f"{export} has no table {table.name!r}; it has {sorted(by_table)!r:.300}"
                    )
                own = {place: sections[place] for place in by_table[table.name]}
                _check_columns(export, table, list(own.values()))
                for place, target in _targets(tbe, number, table, own):
                    targets.setdefault(place, []).append(target)
        # An ID may have moved from one shard to another, so all that went comes first.
        needed = [(sections[place], targets[place]) for place in sorted(targets)]
        self._stretches = [_Stretch(export / section.file, section.evicted, own) for section, own in needed]
        self._stretches += [_Stretch(export / section.file, section.rows, own) for section, own in needed]
        self.nbytes = sum(stretch.nbytes for stretch in self._stretches)

    def verify(self) -> None:
        found = (weights for path, span, _ in self._stretches for _, weights in runs_in(path, span))
        for _ in runs.ahead((weights.verify for weights in found if weights), self.nbytes):
            pass

    def edits(self, *, keep: bool = False) -> Iterator[Edit]:
        """Unless `keep`, each holds only until the next is asked for."""
        return _edits(self._stretches, keep=keep)

    def fill(self, stores: Mapping[ServingTBE, RowStore]) -> int:
        """Put a full copy into empty stores, and return how many rows they got."""
        for edit in _edits([each for each in self._stretches if not each.goes_as_it_is], keep=False):
            edit.apply(stores[edit.target.tbe], full=True)

        # All IDs go in before any weights, since a table may move as it grows.
        waiting: list[tuple[RowStore, int, int, Weights]] = []
        for path, span, (target, *_) in (each for each in self._stretches if each.goes_as_it_is):
            store = stores[target.tbe]
            for ids, weights in runs_in(path, span):
                assert weights, "a full copy evicts nothing"
                waiting.append((store, target.table, int(store.counts[target.table]), weights))
                store.append_ids(target.table, ids.numpy())
        tasks = [partial(finish, store) for store in stores.values()]
        for store, table, first, weights in waiting:
            tasks.append(
                partial(weights.read_into, store.all_weights(table)[first : first + weights.shape[0]])
            )
        runs.do_all(tasks, self.nbytes)
        return sum(int(store.counts.sum()) for store in stores.values())


def finish(store: RowStore) -> None:
    """Do what the next lookup would have to do first. It touches no weights."""
    store.prepare_to_find(*store.all_rows(np.arange(len(store.tables))))


def _edits(stretches: Sequence[_Stretch], *, keep: bool) -> Iterator[Edit]:
    memories = cycle([None if keep else np.empty(runs.RUN_BYTES, np.uint8) for _ in range(runs.THREADS + 1)])
    tasks = (
        partial(_read, targets, ids, partial(weights.read, next(memories)) if weights else None)
        for path, span, targets in stretches
        for ids, weights in runs_in(path, span)
    )
    for edits in runs.ahead(tasks, sum(stretch.nbytes for stretch in stretches)):
        yield from edits


def _read(targets: Sequence[Target], ids: Tensor, read_weights: Callable[[], Tensor] | None) -> list[Edit]:
    weights, edits = read_weights() if read_weights else None, []
    for target in targets:
        if target.placement:
            (own,) = (row_shard(ids, target.placement.shards) == target.placement.shard).nonzero().T
            edits.append(Edit(target, ids[own], None if weights is None else weights.index_select(0, own)))
        else:
            edits.append(Edit(target, ids, weights))
    return edits


def _check_columns(export: Path, table: Table, sections: Sequence[Section]) -> None:
    stored = {
        column
        for section in sections
        if section.shard == sections[0].shard
        for column in section.column_list()
    }
    if not stored.issuperset(columns_of(table)) or (table.columns is None and len(stored) != table.dim):
        wanted = f"dim {table.dim}" if table.columns is None else f"columns {list(table.columns)!r:.80}"
        raise InputError(
            f"{export} has {len(stored)} columns of table {table.name!r}, from {min(stored)} to {max(stored)}, "
            f"and the table here has {wanted}"
        )


def _targets(
    tbe: ServingTBE, number: int, table: Table, sections: dict[int, Section]
) -> Iterator[tuple[int, Target]]:
    own, columns, begun = table.placement or Placement(), list(columns_of(table)), set()
    for place, section in sections.items():
        if section.routed and (section.shard - own.shard) % gcd(section.shards, own.shards):
            continue
        stored = section.column_list()
        shared = None if stored == columns else shared_columns(columns, stored)
        if shared != []:
            takes_all = own.shards == 1 or (section.routed and section.shards % own.shards == 0)
            yield place, Target(tbe, number, None if takes_all else own, shared, section.shard not in begun)
            begun.add(section.shard)
