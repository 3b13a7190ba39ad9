"""The memory limits that the job's ranks live under, and what each has left.

A host is one limit: a machine, or a container that has its own. Names only label it.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from evictd.config import Config
from evictd.job.roster import Worker
from evictd_core.accounting import target_from_hosts
from evictd_core.footprint import usable
from evictd_core.units import format_size
from evictd_proto.v1 import coordinator_pb2 as pb

_STEPS_OF_A_GRACE = 16
_UNKNOWN_ROOM = 2**62


@dataclass(eq=False, slots=True)
class Host:
    """Only `Hosts` writes to it."""

    key: Hashable
    name: str
    workers: dict[int, Worker] = field(default_factory=dict)
    total: int = 0
    """0 until a rank has reported it."""
    free: int = 0
    usable: int = 0
    min_free: int = 0
    table_bytes: int = 0
    footprint_bytes: int = 0
    reserved_copies: int = 0
    left_for_tables: int = 0
    shortfall: int = 0
    """The bytes that it must get back; 0 or less if it is fine. Every report asks for it, so it is kept."""
    copy_bytes: int = 0
    """What its ranks say that copies of their tables may hold, which is no lasting use."""
    others: deque[tuple[float, int]] = field(default_factory=deque)
    """Rising pairs: since that time, all but the job's tables and their copies have used no less than this."""
    was_fine: bool = False
    left_at: float = -math.inf
    """The first reading after a rank left. Its tables may have gone long before, and hidden what the others used."""

    @property
    def overbooked(self) -> int:
        """By how much the tables and footprints of its ranks pass its usable memory."""
        return self.table_bytes - self.left_for_tables

    @property
    def is_short_for_copies(self) -> bool:
        return self.overbooked <= 0 < self.min_free - self.free <= self.copy_bytes

    def lasting_shortfall(self, since: float) -> int:
        """What would be left of the shortfall if all else went back to the least that it has used since then.

        So a neighbour's need counts once it has lasted, and the tables' own growth counts at once.
        """
        first_seen, least = self.others[0]
        if self.left_at > since or (first_seen > since and not self.was_fine):
            return self.overbooked
        return max(self.overbooked, least + self.table_bytes + self.min_free - self.total)

    def describe_shortfall(self) -> str:
        if self.overbooked > 0:
            used = format_size(self.table_bytes * (1 + self.reserved_copies) + self.footprint_bytes)
            used += " with its checkpoint_copies" * bool(self.reserved_copies)
            return f"host {self.name} uses {used} > usable {format_size(self.usable)}"
        return f"host {self.name} has {format_size(self.free)} free < {format_size(self.min_free)}"


class Hosts:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.all: dict[Hashable, Host] = {}
        self.of: dict[Worker, Host] = {}
        self._names: set[str] = set()
        self._copy_bytes: dict[Worker, int] = {}

    def configure(self, config: Config) -> None:
        self._config = config
        for host in self.all.values():
            self._set_total(host, host.total)

    def join(self, worker: Worker, memory_limit_id: str, table_bytes: int) -> None:
        key = ("limit", memory_limit_id) if memory_limit_id else worker.host_name
        if key not in self.all:
            name = worker.host_name
            while name in self._names:
                name += f"#{worker.rank}"
            self._names.add(name)
            self.all[key] = Host(key, name)
        host = self.of[worker] = self.all[key]
        host.workers[worker.rank] = worker
        # Earlier readings may have taken its tables for a neighbour, and they must not count twice.
        host.others = deque((since, used - table_bytes) for since, used in host.others)
        host.footprint_bytes += worker.footprint.ddr.total
        self._set_total(host, host.total)

    def leave(self, worker: Worker) -> None:
        host = self.of.pop(worker)
        del host.workers[worker.rank]
        host.footprint_bytes -= worker.footprint.ddr.total
        host.table_bytes -= worker.bytes
        host.copy_bytes -= self._copy_bytes.pop(worker, 0)
        host.left_at = math.inf
        self._set_total(host, host.total)
        if not host.workers:
            del self.all[host.key]
            self._names.remove(host.name)

    def note(self, worker: Worker, grown_bytes: int, memory: pb.HostMemory, now: float) -> Host | None:
        """Take in a report. Returns the host if the report had a reading of it."""
        host = self.of[worker]
        host.table_bytes += grown_bytes
        if not (total := memory.total_bytes):
            _weigh(host)
            return None
        if total != host.total:
            self._set_total(host, total)
        host.free = free = free if (free := memory.free_bytes) < total else total
        _weigh(host)
        host.was_fine = host.was_fine or free >= host.min_free
        if (copy_bytes := memory.copy_bytes) or host.copy_bytes:
            host.copy_bytes += copy_bytes - self._copy_bytes.get(worker, 0)
            self._copy_bytes[worker] = copy_bytes

        others, since, grace = host.others, now, self._config.pressure_grace
        used = total - free - host.table_bytes - host.copy_bytes
        while others and others[-1][1] >= used:
            since = others.pop()[0]
        if not others or since - others[-1][0] >= grace / _STEPS_OF_A_GRACE or host.left_at > now:
            others.append((since, used))
            host.left_at = min(host.left_at, now)
        while len(others) > 1 and others[1][0] <= now - grace:
            others.popleft()
        return host

    def room(self, worker: Worker) -> int:
        """The charged bytes that a worker may grow by, however far off the ceiling is.

        A host's ranks together get half of its free memory, so that they cannot outrun the next report. They
        never get the last half of `min_free`, so that pressure fires well before.
        """
        host = self.of[worker]
        if not host.total:
            return _UNKNOWN_ROOM
        sharers = 2 * len(host.workers) * worker.assignment.most_replicas
        return max(0, host.free - host.min_free // 2) // sharers

    def automatic_target(self) -> int:
        """The usable DDR that footprints and reserved copies leave, for one replica of the model."""
        return target_from_hosts(
            (host.left_for_tables, [w.assignment.most_replicas for w in host.workers.values()])
            for host in self.all.values()
        )

    def _set_total(self, host: Host, total: int) -> None:
        host.total, host.usable = total, usable(total, self._config.reserved)
        host.min_free = int(total * self._config.min_free)
        host.reserved_copies = self._config.checkpoint_copies if self._config.memory_target == "auto" else 0
        host.left_for_tables = (host.usable - host.footprint_bytes) // (1 + host.reserved_copies)
        _weigh(host)


def _weigh(host: Host) -> None:
    overbooked, lacking = host.table_bytes - host.left_for_tables, host.min_free - host.free
    host.shortfall = (overbooked if overbooked > lacking else lacking) if host.total else 0
