"""From a decision to a command for each shard, and from acknowledgements back to the decision.

A shard has at most one command out for a table, and its acknowledgement comes with fresh counts, so it is
never commanded twice on the same counts. Commands are not queued: they are read off `Shards` when a stream
is ready for them, which also sends them again after a reconnect.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evictd.job.catalog import Catalog, Index, Table
from evictd.job.journal import Journal
from evictd.job.roster import Roster, Stream, Worker
from evictd.job.shards import NOBODY, Mask, Shards
from evictd_core.division import Counts, divide_by_cutoff, divide_keep
from evictd_core.rule import Reason
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

FIRST_RETRY = 1.0
LONGEST_RETRY = 60.0
OVERDUE = 5.0
"""Seconds after which a command that is still out no longer counts as relief on its way."""


class Order(NamedTuple):
    """The shards of one table that are to trim, and how far."""

    table: Table
    keep: int
    shards: Index
    limits: Counts


@dataclass
class _Open:
    decision: operator.Decision
    began: float
    waiting: int
    abandoned: bool = False


class _Backoff(NamedTuple):
    command_id: int
    seconds: float


class Commands:
    def __init__(self, catalog: Catalog, shards: Shards, roster: Roster, journal: Journal) -> None:
        self._catalog, self._shards, self._roster, self._journal = catalog, shards, roster, journal
        self._open: dict[int, _Open] = {}
        self.stubborn: dict[str, _Backoff] = {}
        """Tables with a shard that did not trim as asked."""

    @property
    def pending(self) -> int:
        return len(self._open)

    def relief_is_coming(self, now: float) -> bool:
        newest = next(reversed(self._open.values()), None)
        return newest is not None and now - newest.began < OVERDUE

    def divide(self, table: Table, keep: int, shards: Index, now: float) -> Order:
        """Divide a keep limit among shards: by a common score cut-off if all have sent scores, or by what they hold.

        A shard that still owes an eviction keeps the part that it was given then. Otherwise each new
        round would squeeze the others further to make up for it, until they were empty.
        """
        at = shards, table.column
        ids, owed_part = self._shards.ids[at], self._shards.owed_part[at]
        if (owing := owed_part > 0).any():
            limits = np.minimum(ids, np.rint(owed_part * keep).astype(np.int64))
            limits[~owing] = divide_keep(max(0, keep - int(limits[owing].sum())), ids[~owing])
            return self.order(table, keep, shards, limits, now)
        scores = self._shards.scores.get(table.column)
        if scores is None or np.isnan(scores[shards[ids > 0], 0]).any():
            limits = divide_keep(keep, ids)
        else:
            limits = divide_by_cutoff(keep, ids, scores[shards])
        over = limits < ids
        return Order(table, keep, shards[over], limits[over])

    def order(self, table: Table, keep: int, shards: Index, limits: Counts, now: float) -> Order:
        """Leave out the shards that are within their limit, or cannot be asked yet."""
        at = shards, table.column
        ready = (self._shards.command_id[at] == 0) & (self._shards.retry_at[at] <= now)
        ready &= limits < self._shards.ids[at]
        return Order(table, keep, shards[ready], limits[ready])

    def is_busy(self, table: Table) -> bool:
        """Whether a live shard of the table has a command to carry out."""
        commanded = self._shards.command_id[: table.definition.shards, table.column] != 0
        return bool(self._shards.live[self._shards.holders(table)[commanded]].any())

    def describe(self, decision: operator.Decision, orders: list[Order], now: float) -> None:
        decision.time = self._journal.epoch + now
        for table, keep, shards, limits in orders:
            victim = decision.victims[table.name]
            victim.keep, victim.asked = keep, int((self._shards.ids[shards, table.column] - limits).sum())

    def issue(self, decision: operator.Decision, orders: list[Order], now: float) -> list[Stream]:
        """Record a decision. Returns the streams that now have a command to send."""
        decision.state = "pending"
        self._journal.decided(decision)
        self._open[decision.id] = _Open(decision, now, waiting=sum(len(order.shards) for order in orders))
        commanded = np.zeros(self._roster.world_size + 1, np.bool_)
        for table, keep, shards, limits in orders:
            at = shards, table.column
            self._shards.command_id[at] = decision.id
            self._shards.asked[at] = limits
            self._shards.owed_part[at] = np.maximum(limits / max(1, keep), np.finfo(np.float64).tiny)
            commanded[self._shards.holders(table)[shards]] = True
        commanded[NOBODY] = False
        workers = (self._roster.workers[rank] for rank in np.flatnonzero(commanded).tolist())
        streams = [worker.stream for worker in workers if worker.stream]
        for stream in streams:
            stream.has_commands = True
        return streams

    def next_for(self, stream: Stream, worker: Worker) -> pb.AttachResponse | None:
        """The oldest command that is out for the worker's shards and was not yet sent on this stream."""
        cells = worker.holding.cells
        oldest = _oldest_command(self._shards.command_id[cells].tobytes(), stream.sent_command_id)
        stream.has_commands = oldest is not None and oldest.more
        if oldest is None:
            return None
        message = pb.AttachResponse()
        message.CopyFrom(oldest.heading)
        message.command.keep_ids.extend(self._shards.asked[cells][oldest.tables].tolist())
        stream.sent_command_id = oldest.id
        self._journal.commands += 1
        return message

    def acknowledge(self, worker: Worker, eviction: pb.Eviction, now: float) -> None:
        if eviction.command_id == 0:
            self._record_local(worker, eviction, now)
            return
        pending = self._open.get(eviction.command_id)
        if pending is None:
            return  # a repeat, or the answer to an earlier coordinator
        numbers = np.array(eviction.tables[:], np.intp)
        shards, columns = (index[numbers] for index in worker.holding.at)
        first = self._shards.command_id[shards, columns] == eviction.command_id  # copies all answer
        if not first.any():
            return
        at = shards[first], columns[first]
        freed = np.array(eviction.freed_ids[:], np.int64)[first]
        short = np.array(eviction.left_ids[:], np.int64)[first] > self._shards.asked[at]
        self._shards.command_id[at] = 0
        self._shards.owed_part[at] *= short

        decision = pending.decision
        decision.error = decision.error or eviction.error[:500]
        for shard, column, count, fell_short in zip(*(a.tolist() for a in (*at, freed, short)), strict=True):
            table = self._catalog.tables[column]
            decision.victims[table.name].freed += count
            self._journal.freed(table.name, decision.reasons[0], count, table.size.row_bytes)
            if fell_short:
                self._shards.retry_at[shard, column] = now + self._back_off(table, worker, eviction)
            elif table.name in self.stubborn:
                self._forgive(table)
        self._journal.acknowledged(now - pending.began)
        self._count_off(pending, len(freed), now)

    def abandon(self, worker: Worker, emptied: Mask, now: float) -> None:
        """Give up on the shards that lost their last holder."""
        at = worker.holding.at[0][emptied], worker.holding.columns[emptied]
        ids, counts = np.unique(self._shards.command_id[at], return_counts=True)
        self._shards.command_id[at] = self._shards.owed_part[at] = self._shards.retry_at[at] = 0
        for command_id, count in zip(ids.tolist(), counts.tolist(), strict=True):
            if command_id:
                self._open[command_id].abandoned = True
                self._count_off(self._open[command_id], count, now)
        for name in list(self.stubborn):
            self._forgive(self._catalog.by_name[name])

    def _count_off(self, pending: _Open, shards: int, now: float) -> None:
        pending.waiting -= shards
        if pending.waiting == 0:
            decision = pending.decision
            decision.state = "failed" if decision.error else "abandoned" if pending.abandoned else "done"
            decision.seconds = now - pending.began
            del self._open[decision.id]
            self._journal.finished(decision)

    def _back_off(self, table: Table, worker: Worker, eviction: pb.Eviction) -> float:
        self._journal.tables[table.name].short_evictions += 1
        last = self.stubborn.get(table.name)
        if last is None:
            cause = eviction.error[:500] or "its rows may not go"
            self._journal.warn("eviction_fell_short", table=table.name, rank=worker.rank, cause=cause)
            self.stubborn[table.name] = _Backoff(eviction.command_id, FIRST_RETRY)
        elif last.command_id < eviction.command_id:
            self.stubborn[table.name] = _Backoff(eviction.command_id, min(2 * last.seconds, LONGEST_RETRY))
        return self.stubborn[table.name].seconds

    def _forgive(self, table: Table) -> None:
        at = slice(None), table.column
        if not ((self._shards.owed_part[at] > 0) & (self._shards.retry_at[at] > 0)).any():
            self._shards.retry_at[at] = 0
            del self.stubborn[table.name]

    def _record_local(self, worker: Worker, eviction: pb.Eviction, now: float) -> None:
        decisions: dict[str, operator.Decision] = {}
        for number, freed, left in zip(eviction.tables, eviction.freed_ids, eviction.left_ids, strict=True):
            table = self._catalog.tables[worker.holding.columns[number]]
            if worker.holding.seats[number] % table.copies:
                continue  # the first copy speaks for all
            decision = decisions.setdefault(table.definition.tbe, operator.Decision(tbe=table.definition.tbe))
            decision.counts[table.name] = left + freed
            decision.victims[table.name].CopyFrom(operator.Victim(keep=left, asked=freed, freed=freed))
            self._journal.freed(table.name, Reason.LOCAL, freed, table.size.row_bytes)
        for decision in decisions.values():
            decision.reasons.append(Reason.LOCAL)
            decision.time, decision.error = self._journal.epoch + now, eviction.error[:500]
            decision.cause = f"rank {worker.rank} was full, and refused or cut off"
            decision.state = "failed" if eviction.error else "done"
            self._journal.decided(decision)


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
