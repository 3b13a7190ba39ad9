"""Who is in the job: its workers, their streams and their hosts."""

from dataclasses import dataclass, field

from evictd.job.catalog import Holding
from evictd.job.checks import RateLimit
from evictd.job.refusals import Refusal
from evictd_core.footprint import Footprint, TierUse
from evictd_proto.v1 import coordinator_pb2 as pb


@dataclass(eq=False, slots=True)
class Stream:
    """One connection of one worker, and what has been sent on it."""

    rate: RateLimit
    worker: "Worker | None" = None
    ended: Refusal | None = None
    """Set when the coordinator ends the stream from its side."""
    grant: pb.Grant | None = None
    """The newest grant, until it is sent."""
    grant_serial: int = 0
    pace: int = 0
    sent_pace: int = 0
    has_commands: bool = False
    sent_command_id: int = 0


@dataclass(eq=False, slots=True)
class Host:
    name: str
    workers: dict[int, "Worker"] = field(default_factory=dict)
    total: int = 0
    """0 until a rank has reported it."""
    free: int = 0
    untouchable: int = 0
    """Free bytes that no allowance may reach into: half of `min_free`, so that pressure fires well before."""
    used: int = 0
    """DDR that its ranks account for: dynamic tables and footprints."""


@dataclass(eq=False, slots=True)
class Worker:
    rank: int
    incarnation: str
    host: Host
    holding: Holding
    footprint: Footprint
    stream: Stream | None = None
    live: bool = False
    heard_at: float = 0.0

    step: int = 0
    bytes: int = 0
    held: int = 0
    """Its bytes as they are charged against its allowance."""
    demand: int = 0
    needs: int = 0

    granted: int | None = None
    """The allowance that it was last told of."""
    booked: int = 0
    """The most that it may hold, for all the coordinator knows."""
    granted_at: float = 0.0
    granted_room: int = 0
    refused_step: int = -1
    restored: bool = False
    """It arrived with rows that no allowance had covered."""


def footprint_in(hello: pb.Hello) -> Footprint:
    ddr, hbm = (
        TierUse(static=tier.static_bytes, dense=tier.dense_bytes, kjt=tier.kjt_bytes)
        for tier in (hello.footprint.ddr, hello.footprint.hbm)
    )
    return Footprint(ddr=ddr, hbm=hbm, hbm_total=hello.footprint.hbm_total_bytes)


class Roster:
    """Each rank is live, silent, left (by a goodbye or an operator's word) or missing (never seen)."""

    def __init__(self, job: str, world_size: int) -> None:
        self.job = job
        self.world_size = world_size
        self.workers: dict[int, Worker] = {}
        self.hosts: dict[str, Host] = {}
        self.left: set[int] = set()
        self.bytes = 0
        """Charged to all workers together."""

    @property
    def missing(self) -> int:
        return self.world_size - len(self.workers) - len(self.left)

    def add(self, hello: pb.Hello, holding: Holding) -> Worker:
        host = self.hosts.setdefault(hello.host, Host(hello.host))
        worker = Worker(hello.rank, hello.incarnation, host, holding, footprint_in(hello))
        self.workers[worker.rank] = host.workers[worker.rank] = worker
        self.left.discard(worker.rank)
        host.used += worker.footprint.ddr.total
        return worker

    def resize(self, worker: Worker, size: int, held: int) -> None:
        worker.host.used += size - worker.bytes
        self.bytes += held - worker.held
        worker.bytes, worker.held = size, held

    def remove(self, worker: Worker) -> None:
        self.resize(worker, 0, 0)
        host = worker.host
        host.used -= worker.footprint.ddr.total
        del self.workers[worker.rank], host.workers[worker.rank]
        if not host.workers:
            del self.hosts[host.name]
        self.left.add(worker.rank)
