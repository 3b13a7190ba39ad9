"""From a decision to a command for each shard, and from acknowledgements back to the decision.

A shard has at most one command out for a table, and its acknowledgement comes with fresh counts, so it is
never commanded twice on the same counts. Commands are not queued: they are read off arrays indexed
[shard, table] when a stream is ready for them, which also sends them again after a reconnect.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evictd.job.catalog import Catalog, Index, JobTable
from evictd.job.freed import FreedRows
from evictd.job.journal import Journal
from evictd.job.roster import Roster, Worker
from evictd.job.shards import NOBODY, Mask, Shards, widened
from evictd.job.streams import Streams
from evictd_core.division import Counts, divide_by_cutoff, divide_evenly_first, divide_keep
from evictd_core.tables import LONGEST_ERROR
from evictd_core.units import LARGEST
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

FIRST_RETRY = 1.0
LONGEST_RETRY = 60.0
OVERDUE = 5.0
"""Seconds after which a command that is still out no longer counts as relief on its way."""
OBSERVING_REST = 10.0
"""Seconds between decisions on the same thing when none is carried out."""


class Order(NamedTuple):
    """The shards of one table that are to trim, and how far."""

    table: JobTable
    keep: int
    shards: Index
    limits: Counts
    is_whole: bool = False
    """Whether every shard got its part anew, so that what they hold afterwards is in proportion again."""


class Proviso(NamedTuple):
    """A command that only these ranks are told of, and that lapses once their host has so much memory free."""

    ranks: Collection[int]
    while_free_below: int


@dataclass
class _Open:
    decision: operator.Decision
    began: float
    waiting: int
    proviso: Proviso | None
    abandoned: bool = False
    declined: bool = False


class _Backoff(NamedTuple):
    command_id: int
    seconds: float


class Commands:
    def __init__(
        self,
        catalog: Catalog,
        shards: Shards,
        roster: Roster,
        freed: FreedRows,
        streams: Streams,
        journal: Journal,
        *,
        observe: bool,
    ) -> None:
        self._catalog, self._shards, self._roster, self._freed = catalog, shards, roster, freed
        self._streams, self._journal, self._observe = streams, journal, observe
        shape = (roster.world_size, 0)
        self._command_id = np.zeros(shape, np.int64)
        """The command that the shard has yet to acknowledge, or 0."""
        self._asked = np.zeros(shape, np.int64)
        """The rows that its last command asked it to keep."""
        self._owed_part = np.zeros(shape, np.float64)
        """Until it has trimmed as asked, the fraction of the table's keep limit that it was given; else 0."""
        self._retry_at = np.zeros(shape, np.float64)
        """When a shard that did not trim as asked may be asked again."""
        self._trimmed, self._uneven = np.zeros((2, 1, 0), np.bool_)
        """By table: whether a shard may have been trimmed, and whether another has arrived with rows since."""
        self._open: dict[int, _Open] = {}
        self._sent_id: dict[Worker, int] = {}
        self._unsent: set[Worker] = set()
        self.falling_short: dict[str, _Backoff] = {}
        """Tables with a shard that did not trim as asked."""

    def widen(self, table_count: int) -> None:
        self._command_id, self._asked = (
            widened(self._command_id, table_count),
            widened(self._asked, table_count),
        )
        self._owed_part = widened(self._owed_part, table_count)
        self._retry_at = widened(self._retry_at, table_count)
        self._trimmed, self._uneven = widened(self._trimmed, table_count), widened(self._uneven, table_count)

    def join(self, worker: Worker) -> None:
        self._sent_id[worker] = 0
        if self._open:
            self._unsent.add(worker)

    def note_arrival(self, worker: Worker, ids: Counts, *, was_ruled: bool) -> None:
        """A process that this daemon has not seen brings these rows. One that `was_ruled` has met an earlier one."""
        columns = worker.assignment.cells[1]
        self._trimmed[0, columns] |= was_ruled
        self._uneven[0, columns] |= self._trimmed[0, columns] & (ids > 0)

    def leave(self, worker: Worker, emptied: Mask, now: float) -> None:
        """Give up on the shards that lost their last holder."""
        del self._sent_id[worker]
        self._unsent.discard(worker)
        at = worker.assignment.at[0][emptied], worker.assignment.columns[emptied]
        ids, counts = np.unique(self._command_id[at], return_counts=True)
        self._command_id[at] = self._owed_part[at] = self._retry_at[at] = 0
        for command_id, count in zip(ids.tolist(), counts.tolist(), strict=True):
            if command_id:
                self._open[command_id].abandoned = True
                self._count_off(self._open[command_id], count, now)
        for name in list(self.falling_short):
            self._forgive(self._catalog.by_name[name])

    # What is out

    @property
    def pending(self) -> int:
        return len(self._open)

    def are_owed(self, now: float) -> bool:
        """Whether a command is out or may follow one that fell short. Once no rule asks again, none is."""
        return bool(self._open or (self.falling_short and now < self._retry_at.max() + OVERDUE))

    def standing(self, decision_id: int) -> operator.Decision | None:
        """The decision, if it is still out and was not withdrawn."""
        pending = self._open.get(decision_id)
        return pending.decision if pending and pending.decision.state == "pending" else None

    def relief_is_coming(self, now: float, worker: Worker | None = None) -> bool:
        """Whether a command that is not yet overdue is out, for this worker's shards or for any.

        One that drops spilled rows is no relief: it frees only their index.
        """
        if worker:
            own = worker.assignment
            ids = self._command_id[own.cells]
            newest = int((ids[own.disk_row_bytes == 0] if own.spilling else ids).max(initial=0))
        else:
            newest = next((id_ for id_, own in reversed(self._open.items()) if not own.decision.on_disk), 0)
        return self.standing(newest) is not None and now - self._open[newest].began < OVERDUE

    def awaits(self, worker: Worker) -> bool:
        """Whether one of its shards has yet to answer a command, also one that was withdrawn."""
        return bool(self._command_id[worker.assignment.cells].any())

    def is_busy(self, table: JobTable) -> bool:
        """Whether a live shard of the table has a command to carry out."""
        commanded = self._command_id[: table.definition.shards, table.column] != 0
        return bool(self._roster.live[self._shards.holders(table)[commanded]].any())

    def is_owed(self, table: JobTable, shards: Index) -> bool:
        return bool(self._owed_part[shards, table.column].any())

    def ready(self, at: tuple[Index, Index | int], now: float) -> Mask:
        """Which of some shards can be given a command."""
        ready: Mask = (self._command_id[at] == 0) & (self._retry_at[at] <= now)
        return ready

    def once_obeyed(self, at: tuple[Index, Index | int]) -> Counts:
        """The IDs that some shards will hold once they have carried out their commands."""
        ids = self._shards.ids[at]
        left: Counts = np.where(self._command_id[at] != 0, np.minimum(ids, self._asked[at]), ids)
        return left

    def expected(self, table: JobTable, shards: Index) -> int:
        """The same in all, but a silent shard counts at its last report."""
        at = shards, table.column
        ids = self._shards.ids[at]
        if self._command_id[at].any():
            live = self._roster.live[self._shards.holders(table)[shards]].any(axis=1)
            ids = np.where(live, self.once_obeyed(at), ids)
        return int(ids.sum())

    def reported(self, table: JobTable, shards: Index) -> int:
        return int(self._shards.ids[shards, table.column].sum())

    def once_paid_up(self, limits: NDArray[np.float64]) -> NDArray[np.int64 | np.float64]:
        """The IDs of all shards, with those that owe an eviction at their part of these limits, one for each table."""
        ids = self._shards.ids[:, : len(limits)]
        if not (self._open or self.falling_short):
            return ids
        owed_part = self._owed_part[:, : len(limits)]
        return np.where(owed_part > 0, np.minimum(ids, owed_part * limits), ids)

    # Deciding

    def divide(self, table: JobTable, keep: int, shards: Index, now: float) -> Order:
        """Divide a keep limit among shards: by a common score cut-off if all have sent scores, or by what they hold.

        A shard that still owes an eviction keeps the part that it was given then. Otherwise each new
        round would squeeze the others further to make up for it, until they were empty. For the same reason,
        what shards hold is no guide once one has arrived with rows that missed a round: then each has an even part.
        """
        at, uneven = (shards, table.column), self._uneven[0, table.column]
        ids, owed_part = self._shards.ids[at], self._owed_part[at]
        split = divide_evenly_first if uneven else divide_keep
        if (owing := owed_part > 0).any():
            parts = np.minimum(owed_part, 1 / len(shards)) if uneven else owed_part
            if owing.all():  # No other shard is left to take the rest, as in rank scope.
                parts = parts / min(1, parts.sum())
            limits = np.minimum(ids, np.rint(parts * keep).astype(np.int64))
            limits[~owing] = split(max(0, keep - int(limits[owing].sum())), ids[~owing])
            asked = self.ready(at, now) & (limits < ids)
            return Order(table, keep, shards[asked], limits[asked])
        scores = self._shards.scores.get(table.column)
        if uneven or scores is None or np.isnan(scores[shards[ids > 0], 0]).any():
            limits = split(keep, ids)
        else:
            limits = divide_by_cutoff(keep, ids, scores[shards])
        over = limits < ids
        return Order(table, keep, shards[over], limits[over], is_whole=True)

    def decide(
        self,
        decision: operator.Decision,
        orders: Iterable[Order],
        now: float,
        *,
        dry_run: bool = False,
        proviso: Proviso | None = None,
    ) -> bool:
        """Act on a decision, if it leaves any shard something to do."""
        orders = [order for order in orders if len(order.shards)]
        if not orders:
            return False
        decision.time = self._journal.epoch + now
        for table, keep, shards, limits, _ in orders:
            victim = self._freed.add_victim(decision, table)
            victim.keep, victim.asked = keep, int((self._shards.ids[shards, table.column] - limits).sum())
        decision.state = "dry_run" if dry_run else "observed" if self._observe else "pending"
        if decision.state == "observed":
            self._journal.decided(decision)
        elif not dry_run:
            waiting = sum(len(order.shards) for order in orders)
            record = self._journal.opened(decision)
            self._open[decision.id] = _Open(record, now, waiting, proviso)
            for table, keep, shards, limits, is_whole in orders:
                at = shards, table.column
                self._trimmed[0, table.column] = True
                if is_whole:
                    self._uneven[0, table.column] = False
                self._command_id[at], self._asked[at] = decision.id, limits
                self._owed_part[at] = np.maximum(limits / max(1, keep), np.finfo(np.float64).tiny)
            self._tell(((order.table, order.shards) for order in orders), decision.id)
        return True

    def withdraw(self, decision_id: int) -> None:
        """Send a command again, with limits that ask for nothing. Shards that have carried it out ignore that."""
        if decision := self.standing(decision_id):
            decision.state, self._open[decision_id].proviso = "withdrawn", None
            self._asked[self._command_id == decision_id] = LARGEST
            by_name = self._catalog.stand_ins if decision.on_disk else self._catalog.by_name
            tables = (by_name[name] for name in decision.victims)
            self._tell(
                ((t, np.flatnonzero(self._command_id[:, t.column] == decision_id)) for t in tables),
                decision_id,
            )
            self._journal.info("decision_withdrawn", id=decision_id)

    def _tell(self, commanded: Iterable[tuple[JobTable, Index]], command_id: int) -> None:
        ranks = np.zeros(self._roster.world_size + 1, np.bool_)
        for table, shards in commanded:
            ranks[self._shards.holders(table)[shards]] = True
        ranks[NOBODY] = False
        for rank in np.flatnonzero(ranks).tolist():
            worker = self._roster.workers[rank]
            if self._sent_id[worker] >= command_id:
                self._sent_id[worker] = command_id - 1
            self._unsent.add(worker)
            self._streams.wake(worker.stream)

    # The workers' side

    def next_message(self, worker: Worker) -> pb.AttachResponse | None:
        """The oldest command that is out for the worker's shards and was not yet sent on this stream."""
        cells = worker.assignment.cells
        while worker in self._unsent:
            oldest = _oldest_command(self._command_id[cells].tobytes(), self._sent_id[worker])
            if oldest is None or not oldest.more:
                self._unsent.remove(worker)
            if oldest is None:
                break
            self._sent_id[worker], proviso = oldest.id, self._open[oldest.id].proviso
            if proviso and worker.rank not in proviso.ranks:
                continue  # a copy on another host, which follows the one that can see the cause
            message = pb.AttachResponse()
            message.CopyFrom(oldest.heading)
            message.command.keep_ids.extend(self._asked[cells][oldest.tables].tolist())
            if proviso:
                message.command.while_free_below = proviso.while_free_below
            self._journal.commands += 1
            return message
        return None

    def acknowledge(self, worker: Worker, eviction: pb.Eviction, now: float) -> None:
        if eviction.command_id == 0:
            self._freed.note_local(worker, eviction, now)
            return
        pending = self._open.get(eviction.command_id)
        if pending is None:
            return  # a repeat, or the answer to an earlier coordinator
        numbers = np.array(eviction.tables[:], np.intp)
        shards, columns = (index[numbers] for index in worker.assignment.at)
        first = self._command_id[shards, columns] == eviction.command_id  # copies all answer
        if not first.any():
            return
        at = shards[first], columns[first]
        freed = np.array(eviction.freed_ids[:], np.int64)[first]
        short = (np.array(eviction.left_ids[:], np.int64)[first] > self._asked[at]) & (not eviction.declined)
        self._command_id[at] = 0
        self._owed_part[at] *= short

        decision = pending.decision
        decision.error = decision.error or eviction.error[:LONGEST_ERROR]
        pending.declined |= eviction.declined
        for shard, column, count, fell_short in zip(*(a.tolist() for a in (*at, freed, short)), strict=True):
            table = self._catalog.tables[column]
            self._freed.note(worker, table, decision.victims[table.shown_name], decision.reasons[0], count)
            if fell_short:
                self._retry_at[shard, column] = now + self._back_off(table, worker, eviction)
            elif table.name in self.falling_short:
                self._forgive(table)
        self._journal.acknowledged(now - pending.began)
        self._count_off(pending, len(freed), now)

    def _count_off(self, pending: _Open, shards: int, now: float) -> None:
        pending.waiting -= shards
        if pending.waiting:
            return
        decision = pending.decision
        called_off = pending.declined or decision.state == "withdrawn"
        if decision.error:
            decision.state = "failed"
        elif called_off and any(victim.freed < victim.asked for victim in decision.victims.values()):
            decision.state = "withdrawn"
        else:
            decision.state = "abandoned" if pending.abandoned else "done"
        decision.seconds = now - pending.began
        del self._open[decision.id]
        self._journal.finished(decision)

    def _back_off(self, table: JobTable, worker: Worker, eviction: pb.Eviction) -> float:
        self._journal.tables[table.shown_name].short_evictions += 1
        last = self.falling_short.get(table.name)
        if last is None:
            cause = eviction.error[:LONGEST_ERROR] or "its rows may not go"
            self._journal.warn("eviction_fell_short", table=table.shown_name, rank=worker.rank, cause=cause)
            self.falling_short[table.name] = _Backoff(eviction.command_id, FIRST_RETRY)
        elif last.command_id < eviction.command_id:
            self.falling_short[table.name] = _Backoff(
                eviction.command_id, min(2 * last.seconds, LONGEST_RETRY)
            )
        return self.falling_short[table.name].seconds

    def _forgive(self, table: JobTable) -> None:
        at = slice(None), table.column
        if not ((self._owed_part[at] > 0) & (self._retry_at[at] > 0)).any():
            self._retry_at[at] = 0
            del self.falling_short[table.name]


class _Oldest(NamedTuple):
    id: int
    tables: Index
    heading: pb.AttachResponse
    """The message, but for its limits."""
    more: bool


@lru_cache(maxsize=64)
def _oldest_command(command_ids: bytes, after: int) -> _Oldest | None:
    """Cached, because in one round thousands of workers have the same commands for the same tables."""
    ids = np.frombuffer(command_ids, np.int64)
    unsent = {command_id for command_id in ids.tolist() if command_id > after}
    if not unsent:
        return None
    (tables,) = (ids == min(unsent)).nonzero()
    heading = pb.AttachResponse(command=pb.Command(id=min(unsent), tables=tables.tolist()))
    return _Oldest(min(unsent), tables, heading, more=len(unsent) > 1)
