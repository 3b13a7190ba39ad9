"""From the running totals of a worker's disk tiers to what has happened since its last report of them."""

from collections import Counter
from collections.abc import Sequence

from evictd_core.spill import DiskStats
from evictd_core.tables import LONGEST_ERROR
from evictd_proto.v1 import coordinator_pb2 as pb

_EVENTS = ("spilled", "restored", "dropped", "damaged")
_WHOLE_DISK = -1


class DiskReporter:
    def __init__(self, names: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._sent: Counter[tuple[int, str]] = Counter()
        """By the number of a table, and a field of the message."""

    def news(self, disks: Sequence[DiskStats]) -> pb.DiskStats:
        totals: Counter[tuple[int, str]] = Counter()
        for disk in disks:
            totals[_WHOLE_DISK, "wait_microseconds"] += round(disk.wait_seconds * 1e6)
            totals[_WHOLE_DISK, "written_bytes"] += disk.written_bytes
            for name, stats in disk.tables.items():
                totals.update({(self._numbers[name], event): getattr(stats, event) for event in _EVENTS})
        trouble = next((disk.trouble for disk in disks if disk.trouble), "")[:LONGEST_ERROR]
        message = pb.DiskStats(
            file_bytes=sum(disk.file_bytes for disk in disks),
            trouble=trouble.encode(errors="backslashreplace").decode(),  # A path need not be UTF-8.
        )
        tables: dict[int, pb.SpillStats] = {}
        for (table, field), rise in (totals - self._sent).items():
            if table != _WHOLE_DISK and table not in tables:
                tables[table] = message.tables.add(table=table)
            setattr(tables.get(table, message), field, rise)
        self._sent = totals
        return message
