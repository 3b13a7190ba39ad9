"""What each worker says of its disk. Control does not depend on it, so what makes no sense is dropped and counted."""

from collections import defaultdict
from dataclasses import dataclass

from evictd.job.catalog import Catalog
from evictd.job.journal import Drop, Journal
from evictd.job.roster import Worker
from evictd.job.shards import Shards
from evictd_core.summaries import MAX_EVENTS
from evictd_core.tables import LONGEST_ERROR
from evictd_core.units import LARGEST
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

_MOST_FILE_BYTES = 2**47
"""On one rank. The sum over all ranks then fits 64 bits."""


@dataclass(slots=True)
class Disk:
    heard_at: float
    file_bytes: int = 0
    wait_seconds: float = 0.0
    wait_fraction: float = 0.0
    trouble: str = ""


class Disks:
    def __init__(self, catalog: Catalog, shards: Shards, journal: Journal) -> None:
        self._catalog, self._shards, self._journal = catalog, shards, journal
        self.of: dict[Worker, Disk] = {}
        """For the workers that have a table that spills."""

    def join(self, worker: Worker, now: float) -> None:
        if worker.assignment.spilling:
            self.of.setdefault(worker, Disk(now))

    def leave(self, worker: Worker) -> None:
        self.of.pop(worker, None)

    def note(self, worker: Worker, stats: pb.DiskStats, now: float) -> None:
        disk, journal = self.of[worker], self._journal
        self._note_trouble(worker, stats.trouble[:LONGEST_ERROR])
        dropped = self._note_tables(worker, stats, now)
        if max(stats.wait_microseconds, stats.written_bytes, stats.file_bytes) > _MOST_FILE_BYTES:
            dropped += 1
        else:
            waited = stats.wait_microseconds / 1e6
            if now > disk.heard_at:
                disk.wait_fraction = min(1.0, waited / (now - disk.heard_at))
            disk.heard_at, disk.file_bytes = now, stats.file_bytes
            disk.wait_seconds += waited
            journal.disk_wait_seconds += waited
            journal.disk_written_bytes = min(journal.disk_written_bytes + stats.written_bytes, LARGEST)
        journal.statistics_dropped(worker.rank, by_daemon=dropped)

    def _note_trouble(self, worker: Worker, trouble: str) -> None:
        disk = self.of[worker]
        if trouble and not disk.trouble:
            self._journal.warn("disk_trouble", rank=worker.rank, host=worker.host_name, cause=trouble)
        elif disk.trouble and not trouble:
            self._journal.info("disk_recovered", rank=worker.rank)
        disk.trouble = trouble

    def _note_tables(self, worker: Worker, stats: pb.DiskStats, now: float) -> int:
        """Returns how many entries made no sense."""
        own = worker.assignment
        columns, pieces = own.columns.tolist(), own.pieces.tolist()
        losses: defaultdict[tuple[str, Drop], dict[str, int]] = defaultdict(dict)
        taken: set[int] = set()
        for entry in stats.tables[: len(columns)]:
            if entry.table >= len(columns) or entry.table in taken:
                continue
            table = self._catalog.tables[columns[entry.table]]
            largest = max(entry.spilled, entry.restored, entry.dropped, entry.damaged)
            if table.name not in own.spilling or largest > MAX_EVENTS:
                continue
            taken.add(entry.table)
            # The first copy speaks for all, but each has records of its own to be damaged.
            if pieces[entry.table] % table.copies == 0:
                self._journal.tables[table.name].add_spills(entry)
                if entry.dropped:
                    losses[table.definition.tbe, Drop.DISK_FAULT][table.name] = entry.dropped
            if entry.damaged:
                losses[table.definition.tbe, Drop.DAMAGE][table.name] = entry.damaged
        for (tbe, why), rows in losses.items():
            self._record_loss(worker, tbe, why, rows, now)
        return len(stats.tables) - len(taken)

    def _record_loss(self, worker: Worker, tbe: str, why: Drop, rows: dict[str, int], now: float) -> None:
        """Nobody decided it, but `history` is where one looks for rows that are gone."""
        if why is Drop.DAMAGE:
            cause = f"rank {worker.rank} found records that it could not read"
        else:
            trouble = self.of[worker].trouble or "its disk, or a copy's, was full, slow or failing"
            cause = f"rank {worker.rank} could not keep rows on disk: {trouble}"
        decision = operator.Decision(tbe=tbe, reasons=[why], cause=cause, state="done", on_disk=True)
        decision.time = self._journal.epoch + now
        for name, count in rows.items():
            decision.counts[name] = int(self._shards.totals[self._catalog.stand_ins[name].column])
            decision.victims[name].freed = count
            self._journal.tables[name].drop(why, count)
        self._journal.decided(decision)
