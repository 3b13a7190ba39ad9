"""Where the rows that workers free are written down: in their decision, and in their table's totals."""

from evictd.job.catalog import Catalog, JobTable
from evictd.job.disks import Disks
from evictd.job.journal import Drop, Journal
from evictd.job.roster import Worker
from evictd_core.rule import Reason
from evictd_core.tables import LONGEST_ERROR
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

_DROPS: dict[str, Drop] = {
    Reason.DISK: Drop.DISK_TARGET,
    Reason.MANUAL: Drop.MANUAL,
    Reason.LOCAL: Drop.DISK_FAULT,
}
"""By the reason for which spilled rows were freed."""


class FreedRows:
    def __init__(self, catalog: Catalog, disks: Disks, journal: Journal) -> None:
        self._catalog, self._disks, self._journal = catalog, disks, journal

    def add_victim(self, decision: operator.Decision, table: JobTable) -> operator.Victim:
        victim = decision.victims[table.shown_name]
        if table.name in self._catalog.stand_ins:
            victim.spilled = 0
        return victim

    def note(self, worker: Worker, table: JobTable, victim: operator.Victim, reason: str, ids: int) -> None:
        victim.freed += ids
        if table.is_stand_in:
            self._journal.tables[table.shown_name].drop(_DROPS[reason], ids)
            return
        self._journal.freed(table.name, reason, ids, table.size.row_bytes)
        if table.name not in worker.assignment.spilling:
            self._journal.tables[table.name].drop(Drop.EVICTION, ids)
        elif not self._disks.of[worker].trouble:
            victim.spilled += ids

    def note_local(self, worker: Worker, eviction: pb.Eviction, now: float) -> None:
        """The worker evicted by itself, which goes on record as a decision for each TBE."""
        decisions: dict[tuple[str, bool], operator.Decision] = {}
        for number, freed, left in zip(eviction.tables, eviction.freed_ids, eviction.left_ids, strict=True):
            table = self._catalog.tables[worker.assignment.columns[number]]
            if worker.assignment.pieces[number] % table.copies:
                continue  # the first copy speaks for all
            tbe, on_disk = table.definition.tbe, table.is_stand_in
            decision = decisions.setdefault((tbe, on_disk), operator.Decision(tbe=tbe, on_disk=on_disk))
            decision.counts[table.shown_name] = left + freed
            victim = self.add_victim(decision, table)
            victim.keep, victim.asked = left, freed
            self.note(worker, table, victim, Reason.LOCAL, freed)
        for decision in decisions.values():
            decision.reasons.append(Reason.LOCAL)
            decision.time, decision.error = self._journal.epoch + now, eviction.error[:LONGEST_ERROR]
            decision.cause = f"rank {worker.rank} made room by itself"
            decision.state = "failed" if eviction.error else "done"
            self._journal.decided(decision)
