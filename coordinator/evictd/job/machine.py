"""The coordinator as a state machine: messages, operators' calls and the time go in, and messages come out.

A shell drives it so. After any event, call `advance` once `next_due` has come. Then, for each stream in
`take_woken`, send what `next_message` gives until it gives None, or end the stream if it is `ended`.
"""

from collections.abc import Callable
from typing import NamedTuple

from evictd.config import Config
from evictd.job.archive import Archive
from evictd.job.catalog import check_thresholds, declarations_in
from evictd.job.checks import RateLimit, check_hello, check_report
from evictd.job.guards import target_slip
from evictd.job.job import Job
from evictd.job.journal import Journal, Log
from evictd.job.refusals import Code, Refusal, conflict, malformed
from evictd.job.status import beyond_hosts
from evictd.job.streams import Stream, Streams
from evictd_core.errors import InputError
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator


class RunningJob(NamedTuple):
    """A job whose workers may hold allowances."""

    name: str
    world_size: int


class CoordinatorMachine:
    def __init__(
        self,
        config: Config,
        now: float,
        *,
        log: Log = lambda *_: None,
        epoch: float = 0.0,
        running: RunningJob | None = None,
        remember: Callable[[RunningJob | None], None] = lambda _: None,
        archive: Archive | None = None,
    ) -> None:
        """`epoch` is the Unix time at which the clock that gives `now` read 0.

        `remember` is told when a job starts, before its first grant, and when it has ended. `running` is what the
        daemon before this one was told last.
        """
        self.config = config
        self.overrides = operator.Overrides()
        self.journal = Journal(log, epoch, now, archive)
        self._streams = Streams()
        self.woken, self.take_woken = self._streams.woken, self._streams.take_woken
        self._running, self._remember = running, remember
        self.job = self._new_job(config.job or "", world_size=0)

    # Streams

    def open(self, now: float) -> Stream:
        return Stream(RateLimit(now))

    def has_greeted(self, stream: Stream) -> bool:
        return stream in self.job.roster.by_stream

    def receive(self, stream: Stream, request: pb.AttachRequest, now: float) -> None:
        """A message that is refused changes nothing, but ends its stream."""
        if stream.ended:
            return
        worker = self.job.roster.by_stream.get(stream)
        try:
            stream.rate.spend(now)
            if request.HasField("report"):
                if worker is None:
                    raise malformed("a report came before the hello")
                report = request.report
                check_report(report, len(worker.assignment.columns))
                self.journal.reports += 1
                self.job.report(worker, report, now)
                if stream.ended:
                    self._note_if_ended()
            elif not request.HasField("hello"):
                raise malformed("the message is neither a hello nor a report")
            elif worker:
                raise malformed("a second hello came on one stream")
            else:
                self._greet(stream, request.hello, now)
        except Refusal as refusal:
            self.refuse(stream, refusal, now)

    def refuse(self, stream: Stream, refusal: Refusal, now: float) -> None:
        self.journal.refused(refusal.code.name, str(refusal), now)
        self.close(stream)
        self.end(stream, refusal)

    def end(self, stream: Stream, refusal: Refusal) -> None:
        """End a stream from this side, through no fault of the worker."""
        self.job.roster.detach(stream, expected=True)
        self._streams.end(stream, refusal)

    def close(self, stream: Stream) -> None:
        self.job.roster.detach(stream, expected=False)

    def next_message(self, stream: Stream) -> pb.AttachResponse | None:
        worker = self.job.roster.by_stream.get(stream)
        return self.job.next_message(worker) if worker else None

    # Time

    @property
    def next_due(self) -> float:
        return self.job.next_due

    def advance(self, now: float) -> None:
        self.job.advance(now)

    # Operators

    def reconfigure(self, config: Config) -> None:
        """Raises InputError, and changes nothing, if the config does not fit the tables that are running."""
        check_thresholds(self.job.catalog.tables, config)
        if config.memory_target not in ("auto", self.config.memory_target):
            self.check_target(int(config.memory_target))
        if (slip := self.job.budget.table_slip(config)) not in ("", self.job.budget.table_slip(self.config)):
            raise InputError(slip)
        if config.disk_target != self.config.disk_target and (slip := self.job.disk_budget.slip(config)):
            raise InputError(slip)
        self.config = config
        self.job.configure(config, self.overrides)
        self._compare_with_hosts()

    def check_target(self, target: int) -> None:
        if slip := target_slip(target, self.job.roster.held):
            raise InputError(slip)

    def override(self, overrides: operator.Overrides, *, force: bool = False) -> None:
        """With `force`, the target is applied to the present job even if it wipes the tables."""
        self.overrides = overrides
        self.job.configure(self.config, overrides, force=force)

    def remove_rank(self, rank: int, now: float) -> None:
        roster = self.job.roster
        if rank >= roster.world_size:
            raise Refusal(Code.NOT_FOUND, f"there is no rank {rank}; the world size is {roster.world_size}")
        if worker := roster.workers.get(rank):
            if roster.is_live(worker, now):
                raise conflict(f"rank {rank} is live; stop its process first")
            self.job.remove(worker, now)
        self.job.write_off(rank)
        self.journal.info("rank_removed", rank=rank)
        self._note_if_ended()

    # Which job is served

    def _greet(self, stream: Stream, hello: pb.Hello, now: float) -> None:
        check_hello(hello)
        job, roster = self.job, self.job.roster
        if hello.job != roster.job:
            self._check_takeover(hello.job, now)
        if self.config.memory_target == "auto" and not hello.report.host_memory.total_bytes:
            raise conflict(
                f'memory_target is "auto", but rank {hello.rank} cannot read the memory of its host'
            )
        holder = roster.workers.get(hello.rank)
        if holder and holder.incarnation != hello.incarnation and roster.is_live(holder, now):
            reason = f"rank {hello.rank} is held by a live process on host {holder.host_name!r}"
            raise Refusal(Code.ALREADY_EXISTS, reason)

        declarations = declarations_in(hello)
        assignment = None
        if hello.job == roster.job and (roster.workers or roster.missing):
            try:
                assignment = job.check(hello, declarations)
            except Refusal:
                # With no rank left alive, a worker that does not fit is the first of a restarted job.
                if any(roster.is_live(worker, now) for worker in roster.workers.values()):
                    raise
        if assignment is None:
            job = self._new_job(hello.job, hello.world_size)
            assignment = job.check(hello, declarations)
        measure = assignment.measure(hello.report.ids)
        if job is not self.job:
            self._replace_job(job, hello, now)
        job.catalog.add(hello, declarations)
        was_incomplete = job.roster.missing
        job.admit(stream, hello, assignment, measure, now)
        self.journal.reached = True
        if was_incomplete and not job.roster.missing:
            self._compare_with_hosts()

    def _compare_with_hosts(self) -> None:
        if problem := beyond_hosts(self.job):
            self.journal.warn("target_beyond_hosts", cause=problem)

    def _check_takeover(self, name: str, now: float) -> None:
        """A job gives way to another once all its ranks have left, or have been silent for longer than a reconnect."""
        roster = self.job.roster
        reason = f"this daemon serves job {roster.job!r}, and the worker is from job {name!r}"
        if self.config.job or any(roster.is_live(worker, now) for worker in roster.workers.values()):
            raise conflict(reason)
        if any(roster.was_heard_lately(worker, now) for worker in roster.workers.values()):
            raise Refusal(Code.ALREADY_EXISTS, f"{reason}; it takes over if that job stays silent")

    def _new_job(self, name: str, world_size: int) -> Job:
        was_running = not self.journal.reached and self._running == (name, world_size)
        return Job(
            name,
            world_size,
            self.config,
            self.overrides,
            self._streams,
            self.journal,
            was_running=was_running,
        )

    def _replace_job(self, job: Job, hello: pb.Hello, now: float) -> None:
        self.job.disk_periods.close(now)
        for worker in list(self.job.roster.workers.values()):
            self.job.remove(worker, now)
        self.job = job
        tables = {table.name for tbe in hello.tbes for table in tbe.tables}
        self.journal.keep_only(tables, {tbe.name for tbe in hello.tbes})
        self.journal.info("job_started", job=hello.job, world_size=hello.world_size)
        self._note_running(RunningJob(hello.job, hello.world_size))

    def _note_if_ended(self) -> None:
        if not (self.job.roster.workers or self.job.roster.missing):
            self._note_running(None)

    def _note_running(self, running: RunningJob | None) -> None:
        if running != self._running:
            self._running = running
            self._remember(running)
