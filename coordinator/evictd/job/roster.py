"""Who is in the job, whether they are heard from, and how much they hold."""

from dataclasses import dataclass

import numpy as np

from evictd.job.catalog import Assignment
from evictd.job.journal import Journal
from evictd.job.refusals import Code, Refusal
from evictd.job.streams import Stream, Streams
from evictd.job.timing import Timing
from evictd_core.footprint import Footprint, TierUse
from evictd_proto.v1 import coordinator_pb2 as pb


@dataclass(eq=False, slots=True)
class Worker:
    """One process. Only the roster writes to it."""

    rank: int
    incarnation: str
    host_name: str
    protocol: int
    assignment: Assignment
    footprint: Footprint
    stream: Stream | None = None
    live: bool = False
    heard_at: float = 0.0
    step: int = 0
    bytes: int = 0
    held: int = 0
    """Its bytes as they are charged against its allowance."""


class Roster:
    """Each rank is live, silent, left (by a goodbye or an operator's word) or missing (never seen)."""

    def __init__(self, job: str, world_size: int, streams: Streams, journal: Journal) -> None:
        self.job, self.world_size, self.timing = job, world_size, Timing(world_size)
        self._streams, self._journal = streams, journal
        self.workers: dict[int, Worker] = {}
        self.by_stream: dict[Stream, Worker] = {}
        self.left: set[int] = set()
        self.live = np.zeros(world_size + 1, np.bool_)
        """By rank. The spare last entry, always False, answers for a rank of -1."""
        self.held = self.peak_held = 0
        """Charged to all workers together."""

    @property
    def missing(self) -> int:
        return self.world_size - len(self.workers) - len(self.left)

    def is_live(self, worker: Worker, now: float) -> bool:
        return worker.stream is not None and self.was_heard_lately(worker, now)

    def was_heard_lately(self, worker: Worker, now: float) -> bool:
        return now - worker.heard_at < self.timing.silence

    def add(self, hello: pb.Hello, assignment: Assignment) -> Worker:
        protocol = max(hello.protocol, hello.newest_protocol)
        worker = Worker(hello.rank, hello.incarnation, hello.host, protocol, assignment, _footprint_in(hello))
        self.workers[worker.rank] = worker
        self.left.discard(worker.rank)
        return worker

    def remove(self, worker: Worker) -> None:
        self.hang_up(worker, Refusal(Code.ABORTED, "this rank was removed"))
        self.resize(worker, 0, 0)
        self.live[worker.rank] = False
        del self.workers[worker.rank]
        self.left.add(worker.rank)

    def write_off(self, rank: int) -> None:
        """Stop waiting for a rank that was never seen."""
        self.left.add(rank)

    def attach(self, worker: Worker, stream: Stream) -> None:
        worker.stream, self.by_stream[stream] = stream, worker

    def hang_up(self, worker: Worker, refusal: Refusal) -> None:
        """End the worker's stream from this side, if it has one."""
        if worker.stream:
            self._streams.end(worker.stream, refusal)
            del self.by_stream[worker.stream]
            worker.stream = None

    def detach(self, stream: Stream, *, expected: bool) -> None:
        """A stream has ended. Its worker keeps its rows and its allowance."""
        if worker := self.by_stream.pop(stream, None):
            worker.stream = None
            self._fall_silent(worker, "" if expected else "its stream ended")

    def hear(self, worker: Worker, step: int, now: float) -> None:
        worker.step, worker.heard_at = step, now
        if not worker.live:
            worker.live = self.live[worker.rank] = True

    def resize(self, worker: Worker, size: int, held: int) -> None:
        self.held += held - worker.held
        worker.bytes, worker.held = size, held
        if self.held > self.peak_held:
            self.peak_held = self.held

    def look_again(self, now: float) -> None:
        heard_since = now - self.timing.silence
        for worker in self.workers.values():
            if worker.live and worker.heard_at <= heard_since:
                self._fall_silent(worker, "no report")

    def _fall_silent(self, worker: Worker, cause: str) -> None:
        if worker.live and cause:
            self._journal.warn("worker_silent", rank=worker.rank, host=worker.host_name, cause=cause)
        worker.live = self.live[worker.rank] = False


def _footprint_in(hello: pb.Hello) -> Footprint:
    ddr, hbm = (
        TierUse(static=tier.static_bytes, dense=tier.dense_bytes, kjt=tier.kjt_bytes)
        for tier in (hello.footprint.ddr, hello.footprint.hbm)
    )
    return Footprint(ddr=ddr, hbm=hbm, hbm_total=hello.footprint.hbm_total_bytes)
