"""Replacing tables with those of a checkpoint or a state dict, with all that training keeps beside their rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.tables.config import Table
from evictd_worker.tables.native.jit import Array
from evictd_worker.tables.saving import snapshots, spilled
from evictd_worker.tables.saving.filling import Filling
from evictd_worker.tables.saving.fitting import Fit, OwnRows
from evictd_worker.tables.saving.pieces import Contents, Piece
from evictd_worker.tables.saving.respilling import Respilling
from evictd_worker.tables.saving.tasks import Task, do_all


class TableLoad:
    """Fills one table from its pieces, which are in order of shard. Making it only checks their labels."""

    def __init__(
        self, contents: Contents, number: int, placement: Placement, pieces: Sequence[Piece], *, strict: bool
    ) -> None:
        self._contents, self._number = contents, number
        self._table: Table = contents.store.tables[number]
        shards = pieces[0].label.shards
        self._same_shards = shards == placement.shards
        needed = {placement.shard} if self._same_shards else set(range(shards))
        if missing := needed - {piece.label.shard for piece in pieces}:
            raise InputError(f"row shard {min(missing)} of {shards} of table {self._table.name!r} is missing")
        self._fit = Fit(self._table, placement, pieces, as_stored=self._same_shards)
        # Shards may have counted different numbers of steps. Ages are what matters, so those are kept.
        counted = [take.piece for take in self._fit.takes] if self._same_shards else pieces
        self._newest = max((piece.label for piece in counted), key=lambda label: label.step)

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
        has_spilled = life and life.spill and life.spill.counts[self._number]
        return not (store.counts[self._number] or has_spilled or (life and life.steps[self._number]))

    @property
    def takes_one_piece_whole(self) -> bool:
        return self._same_shards and self._fit.is_one_whole_piece

    def verify(self) -> list[Task]:
        return self._fit.verify()

    def clear(self, *, to_refill: bool = False) -> None:
        (store, life, *_), number = self._contents, self._number
        store.clear(number, room_for=self._fit.rows * to_refill)
        if life:
            snapshots.reset(life, number)

    def fill(self) -> list[Task]:
        """Give a cleared table its IDs, and return the tasks that do the rest."""
        (store, life, *_), number = self._contents, self._number
        filling = Filling(store, number, keeps_state=(keeps_state := not self.drops_optimizer_state))
        memories, written, respilling = self._start_memories(), Counter[str](), None
        if life and life.spill and life.spill.spills[number]:
            respilling = cache(partial(Respilling, life.spill, number, keeps_state=keeps_state))
        for own in self._fit.own_rows():
            if respilling and spilled.FIELD in own.chunk.fields:
                respilling().add(own, self._scores(own), self._seen(own))
            elif not life or own.take.block:
                filling.add(own)
            else:
                filling.add(own, self._scores(own), self._seen(own))
            for key, write in () if own.take.block else memories.items():
                write(written[key], part := own.chunk.fields[key].numpy())
                written[key] += len(part)
        if life:
            life.ghosts.fit_one(number, int(store.counts[number]))
        return filling.tasks()

    def _cautions(self) -> Iterator[str]:
        label, table = self._newest, self._table
        if label.seed not in (None, self._contents.seed):
            yield f"the seed was {label.seed} and is {self._contents.seed}, so new rows will start differently"
        if label.dtype != str(table.dtype):
            yield f"table {table.name!r} is converted from {label.dtype} to {table.dtype}"
        if label.scored_by_trainer not in (None, table.policy == "score"):
            source = "came from the trainer" if label.scored_by_trainer else "counted lookups"
            yield f"the scores of table {table.name!r} {source}, and are kept under policy {table.policy!r}"

    def _start_memories(self) -> Mapping[str, Callable[[int, Array], None]]:
        """Set the table's clocks, and return how to write its ghosts and its sketch, if those are kept."""
        life, number = self._contents.life, self._number
        if not life:
            return {}
        life.steps[number] = self._newest.step
        life.expiry.restore(number, np.array(self._newest.clock_marks, np.float64).reshape(-1, 2))
        if not self._same_shards:  # Neither can be split by ID.
            return {}
        label, memories = self._fit.takes[0].piece.label, {}
        if label.ghosts:
            life.ghosts.reset(number, label.ghosts)
            memories["ghosts"] = partial(life.ghosts.write, number)
        if label.seed in (None, self._contents.seed) and 0 < label.sketch == life.admission.nbytes[number]:
            life.admission.sightings[number] = label.sightings
            memories["sketch"] = partial(life.admission.write, number)
        return memories

    def _scores(self, own: OwnRows) -> Array:
        counts_lookups = self._table.policy != "score"
        if (scores := own.field("scores")) is None:
            return np.full(len(own.ids), counts_lookups, np.float32)
        return np.maximum(scores, 0) if counts_lookups else scores

    def _seen(self, own: OwnRows) -> Array | None:
        seen = own.field("last_seen")
        return None if seen is None else seen + (self._newest.step - own.take.piece.label.step)


class Load:
    """Replaces several tables: all of them, or none if one is refused. Hold their guards throughout."""

    def __init__(self, tables: Sequence[TableLoad]) -> None:
        self._tables = tables
        self._fills_at_once = all(table.can_be_undone for table in tables)

    def verify(self) -> None:
        do_all(task for table in self._tables for task in table.verify())

    def prepare(self) -> None:
        """Check every byte. Tables that are all as new are filled meanwhile, which spares a second reading."""
        if self._fills_at_once:
            self._replace()
        else:
            self.verify()

    def undo(self) -> None:
        for table in self._tables if self._fills_at_once else ():
            table.clear()

    def commit(self) -> None:
        if not self._fills_at_once:
            self._replace()

    def run(self) -> None:
        self.prepare()
        self.commit()

    def _replace(self) -> None:
        # All go first: one's new rows and another's old ones may not fit together.
        for table in self._tables:
            table.clear(to_refill=True)
        try:
            do_all(task for table in self._tables for task in table.fill())
        except BaseException:
            for table in self._tables:  # No ID may keep a row that was never read.
                table.clear()
            raise
