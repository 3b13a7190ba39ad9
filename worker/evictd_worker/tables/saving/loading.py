"""Building tables from stored pieces, a chunk at a time. Every loader comes here, so all have one set of checks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import gcd

import numpy as np
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.row_shards import row_shard, scramble
from evictd_worker.tables.config import Table
from evictd_worker.tables.native.parts import one_part
from evictd_worker.tables.saving import snapshots
from evictd_worker.tables.saving.frames import Tensors
from evictd_worker.tables.saving.pieces import Contents, Label, Piece
from evictd_worker.tables.saving.reading_ahead import read_ahead
from evictd_worker.tables.saving.snapshots import ROW_KEYS
from evictd_worker.tables.storage import ABSENT, Chunk

_STATES_PER_COLUMN = {"adagrad": 1, "adam": 2}
"""A row's optimizer state is this many numbers for each column, and then any that are for the whole row."""


class TableLoad:
    """Fills one table from its pieces, which are in order of shard. Making it only checks their labels."""

    def __init__(
        self, contents: Contents, number: int, placement: Placement, pieces: Sequence[Piece], *, strict: bool
    ) -> None:
        self._contents, self._number, self._placement = contents, number, placement
        self._table: Table = contents.store.tables[number]
        self._columns = list(self._table.columns or range(self._table.dim))
        self._same_shards = pieces[0].label.shards == placement.shards
        self._shards = [self._choose_blocks(list(blocks)) for blocks in self._choose_shards(pieces)]
        # Shards may have counted different numbers of steps. Ages are what matters, so those are kept.
        labels = [piece.label for piece in (self._shards[0] if self._same_shards else pieces)]
        self._newest = max(labels, key=lambda label: label.step)

        self.drops_optimizer_state = contents.optimizer not in (None, self._newest.optimizer)
        if self.drops_optimizer_state and strict:
            there = (
                f"was trained with {self._newest.optimizer}" if self._newest.optimizer else "has only weights"
            )
            raise InputError(
                f"table {self._table.name!r} {there}, not {contents.optimizer}; "
                "pass strict=False to load its weights without optimizer state"
            )
        self.cautions = list(self._cautions()) if strict and contents.life else []
        """Differences that are no reason to refuse, but mean that the run will not go on bit for bit."""

    @property
    def can_be_undone(self) -> bool:
        """Whether the table is as new, so that `fill` can do the checking, and `clear` undo it."""
        store, life, *_ = self._contents
        return not store.counts[self._number] and not (life and life.steps[self._number])

    @property
    def takes_one_piece_whole(self) -> bool:
        return self._same_shards and [each.label.column_list for each in self._shards[0]] == [self._columns]

    def verify(self) -> None:
        """Read all that `fill` would."""
        for _ in self._chunks():
            pass

    def clear(self) -> None:
        (store, life, *_), number = self._contents, self._number
        if life:
            snapshots.reset(life, number)
        else:
            store.clear(number)

    def fill(self) -> None:
        self.clear()
        (store, life, *_), number = self._contents, self._number
        memories = self._start_memories()
        for piece, is_first_block, chunk in self._chunks():
            if is_first_block:
                store.append(number, self._as_rows(piece.label, chunk))
                for key, rest in memories.items():
                    size = len(chunk[key])
                    rest[:size], memories[key] = chunk[key].numpy(), rest[size:]
            else:
                self._add_columns(piece.label, chunk)
        rows = int(store.counts[number])
        store.prepare_to_find(one_part(number, rows), rows)
        if life:
            life.ghosts.fit_one(number, rows)

    # Which pieces are needed.

    def _choose_shards(self, pieces: Sequence[Piece]) -> Iterator[Iterable[Piece]]:
        shards, here = pieces[0].label.shards, self._placement
        stored = {
            shard: list(blocks) for shard, blocks in groupby(pieces, key=lambda piece: piece.label.shard)
        }
        common = gcd(shards, here.shards)
        for shard in [here.shard] if self._same_shards else range(shards):
            if shard not in stored:
                raise InputError(f"row shard {shard} of {shards} of table {self._table.name!r} is missing")
            if shard % common == here.shard % common or not all(each.label.routed for each in stored[shard]):
                yield stored[shard]

    def _choose_blocks(self, blocks: list[Piece]) -> list[Piece]:
        stored, wanted = {column for each in blocks for column in each.label.column_list}, set(self._columns)
        is_whole = self._table.columns is None and self._placement.blocks == 1
        if not stored >= wanted or (is_whole and stored != wanted):
            raise InputError(
                f"table {self._table.name!r} has {len(stored)} columns there, from {min(stored)} to {max(stored)},"
                f" and {len(wanted)} here, from {min(wanted)} to {max(wanted)}"
            )
        return [each for each in blocks if not wanted.isdisjoint(each.label.column_list)]

    def _cautions(self) -> Iterator[str]:
        label, table = self._newest, self._table
        if label.seed not in (None, self._contents.seed):
            yield f"the seed was {label.seed} and is {self._contents.seed}, so new rows will start differently"
        if label.dtype != str(table.dtype):
            yield f"table {table.name!r} is converted from {label.dtype} to {table.dtype}"
        if label.scored_by_trainer not in (None, table.policy == "score"):
            source = "came from the trainer" if label.scored_by_trainer else "counted lookups"
            yield f"the scores of table {table.name!r} {source}, and are kept under policy {table.policy!r}"

    # Reading.

    def _chunks(self) -> Iterator[tuple[Piece, bool, Tensors]]:
        """This shard's rows, chunk by chunk, and whether they come from the first block of their columns."""
        may_overlap = len(self._shards) > 1 and not all(each[0].label.routed for each in self._shards)
        all_ids = []
        for blocks in self._shards:
            digests = set()
            for piece in blocks:
                digest = 0
                chunks = map(self._own_rows, piece.chunks())
                for chunk in read_ahead(chunks) if piece.label.chunks > 2 else chunks:
                    if len(blocks) > 1:
                        digest += int(scramble(chunk["ids"]).sum()) + len(chunk["ids"])
                    if may_overlap and piece is blocks[0]:
                        all_ids.append(chunk["ids"].numpy().copy())
                    yield piece, piece is blocks[0], chunk
                digests.add(digest % 2**64)
            if len(digests) > 1:
                raise self._blocks_differ()
        if may_overlap:
            ids = np.concatenate(all_ids)
            del all_ids
            ids.sort()
            if len(repeated := ids[1:][ids[1:] == ids[:-1]]):
                raise InputError(
                    f"table {self._table.name!r} has ID {repeated[0]} in two row shards, so it loads only into as many"
                )

    def _own_rows(self, chunk: Tensors) -> Tensors:
        if self._same_shards or self._placement.shards == 1:
            return chunk
        own = (row_shard(chunk["ids"], self._placement.shards) == self._placement.shard).nonzero()[:, 0]
        return {key: chunk[key].index_select(0, own) for key in ROW_KEYS if key in chunk}

    def _blocks_differ(self) -> InputError:
        return InputError(f"the column blocks of table {self._table.name!r} hold different IDs")

    # Writing.

    def _start_memories(self) -> dict[str, np.ndarray]:
        """Set the table's clocks, and return the places for its ghosts and its sketch, if those are kept."""
        life, number, label = self._contents.life, self._number, self._shards[0][0].label
        if not life:
            return {}
        life.steps[number] = self._newest.step
        life.expiry.restore(number, np.array(self._newest.clock_marks, np.float64).reshape(-1, 2))
        memories = {}
        if self._same_shards and label.ghosts:  # Neither can be split by ID.
            life.ghosts.reset(number, label.ghosts)
            memories["ghosts"] = life.ghosts.view(number)
        same_hashes = label.seed in (None, self._contents.seed)
        if self._same_shards and same_hashes and 0 < label.sketch == life.admission.nbytes[number]:
            life.admission.sightings[number] = label.sightings
            memories["sketch"] = life.admission.view(number)
        return memories

    def _as_rows(self, label: Label, chunk: Tensors) -> Chunk:
        ids, weights = chunk["ids"].numpy(), chunk["weights"]
        trains = self._contents.life is not None
        state = chunk["optimizer_state"] if trains and not self.drops_optimizer_state else None
        if label.column_list != self._columns:
            weights = weights.new_zeros(len(ids), len(self._columns))
            state = (
                None
                if state is None
                else state.new_zeros(len(ids), self._contents.store.state_widths[self._number])
            )
            self._copy_columns(label, chunk, weights, state)
        if not trains:
            return Chunk(ids, weights)
        counts_lookups = self._table.policy != "score"
        scores = (
            chunk["scores"].numpy() if "scores" in chunk else np.full(len(ids), counts_lookups, np.float32)
        )
        seen = chunk["last_seen"].numpy() + (self._newest.step - label.step) if "last_seen" in chunk else None
        return Chunk(ids, weights, state, np.maximum(scores, 0) if counts_lookups else scores, seen)

    def _add_columns(self, label: Label, chunk: Tensors) -> None:
        store, ids = self._contents.store, chunk["ids"].numpy()
        rows = store.find(one_part(self._number, len(ids)), ids)
        if (rows == ABSENT).any():
            raise self._blocks_differ()
        whole = store.view(self._number, rows)
        keeps_state = self._contents.life and not self.drops_optimizer_state
        self._copy_columns(label, chunk, whole.weights, whole.state if keeps_state else None)
        store.write(self._number, whole)

    def _copy_columns(self, label: Label, chunk: Tensors, weights: Tensor, state: Tensor | None) -> None:
        pairs = [(weights, chunk["weights"])]
        if state is not None:
            stored, dim = chunk["optimizer_state"], len(self._columns)
            count = _STATES_PER_COLUMN.get(label.optimizer or "", 0)
            pairs += [(state[:, k * dim :], stored[:, k * label.dim :]) for k in range(count)]
            state[:, count * dim :] = stored[:, count * label.dim :]
        for here, there, width in _shared_runs(self._columns, label.column_list):
            for target, source in pairs:
                target[:, here : here + width] = source[:, there : there + width]


def _shared_runs(ours: Sequence[int], theirs: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each run of columns that both lists have: where it begins in each, and its width."""
    places = {column: place for place, column in enumerate(ours)}
    shared = [(places[column], there) for there, column in enumerate(theirs) if column in places]
    for _, run in groupby(enumerate(shared), key=lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        pairs = [pair for _, pair in run]
        yield *pairs[0], len(pairs)


class Load:
    """Replaces several tables: all of them, or none if one is refused. Hold their guards throughout."""

    def __init__(self, tables: Sequence[TableLoad]) -> None:
        self._tables = tables
        self._fills_at_once = all(table.can_be_undone for table in tables)

    def prepare(self) -> None:
        """Check every byte. Tables that are all as new are filled meanwhile, which spares a second reading."""
        for table in self._tables:
            if self._fills_at_once:
                table.fill()
            else:
                table.verify()

    def undo(self) -> None:
        for table in self._tables if self._fills_at_once else ():
            table.clear()

    def commit(self) -> None:
        if not self._fills_at_once:
            for (
                table
            ) in self._tables:  # All go first: one's new rows and another's old ones may not fit together.
                table.clear()
            for table in self._tables:
                table.fill()

    def run(self) -> None:
        try:
            self.prepare()
        except BaseException:
            self.undo()
            raise
        self.commit()
