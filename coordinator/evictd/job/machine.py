"""The coordinator as a state machine: messages, operators' calls and the time go in, and messages come out.

A shell drives it so. After any event, call `advance` once `next_due` has come. Then, for each stream in
`take_woken`, send what `next_message` gives until it gives None, or end the stream if it is `ended`.
"""

from itertools import islice

import numpy as np

from evictd.config import Config
from evictd.job.catalog import check_thresholds, declarations_in
from evictd.job.checks import RateLimit, check_hello, check_report
from evictd.job.job import Job
from evictd.job.journal import Journal, Log
from evictd.job.refusals import Code, Refusal, conflict, malformed
from evictd.job.roster import Roster, Stream
from evictd_core.division import apportion
from evictd_core.errors import InputError
from evictd_core.rule import Reason
from evictd_core.units import format_size
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator


class CoordinatorMachine:
    def __init__(self, config: Config, now: float, *, log: Log = lambda *_: None, epoch: float = 0.0) -> None:
        """`epoch` is the Unix time at which the clock that gives `now` read 0."""
        self.config = config
        self.overrides = operator.Overrides()
        self.journal = Journal(log, epoch, now)
        self._started = now
        self.woken: dict[Stream, None] = {}
        self.job = self._new_job(config.job or "", world_size=0)

    def open(self, now: float) -> Stream:
        return Stream(RateLimit(now))

    def receive(self, stream: Stream, request: pb.AttachRequest, now: float) -> None:
        """A message that is refused changes nothing, but ends its stream."""
        if stream.ended:
            return
        try:
            stream.rate.spend(now)
            if request.HasField("report"):
                if stream.worker is None:
                    raise malformed("a report came before the hello")
                report = request.report
                check_report(report, len(stream.worker.holding.columns))
                self.journal.reports += 1
                self.job.report(stream, stream.worker, report, now)
            elif not request.HasField("hello"):
                raise malformed("the message is neither a hello nor a report")
            elif stream.worker:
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
        if stream.worker:
            stream.worker.live = False  # so that `close` has nothing to warn of
        stream.ended = refusal.with_traceback(None)
        self.close(stream)
        self._wake(stream)

    def close(self, stream: Stream) -> None:
        if stream.worker:
            self.job.detach(stream.worker)
            stream.worker = None

    @property
    def next_due(self) -> float:
        return self.job.next_due

    def advance(self, now: float) -> None:
        self.job.advance(now)

    def take_woken(self, most: int | None = None) -> list[Stream]:
        """The streams that have a message to send, or have ended, since the last call."""
        woken = list(islice(self.woken, most))
        for stream in woken:
            del self.woken[stream]
        return woken

    def next_message(self, stream: Stream) -> pb.AttachResponse | None:
        return self.job.next_message(stream, stream.worker) if stream.worker else None

    def reconfigure(self, config: Config) -> None:
        """Raises InputError, and changes nothing, if the config does not fit the tables that are running."""
        check_thresholds(self.job.catalog.tables, config)
        if config.memory_target not in ("auto", self.config.memory_target):
            self.check_target(int(config.memory_target))
        self.config = config
        self.job.configure(config, self.overrides)

    def check_target(self, target: int) -> None:
        """Eviction cannot be undone, and a target that would empty the tables is most likely a slip."""
        if target * 100 < (held := self.job.roster.bytes):
            problem = f"a target of {format_size(target)} is under 1% of the {format_size(held)} that the tables hold"
            raise InputError(f"{problem}; if no unit is missing, use set-target --force")

    def override(self, overrides: operator.Overrides) -> None:
        self.overrides = overrides
        self.job.configure(self.config, overrides)

    def evict(self, request: operator.EvictRequest, now: float) -> operator.EvictResponse:
        """An operator's eviction."""
        job = self.job
        job.advance(now)
        rule, ids = job.judge.rule(), job.judge.totals()
        if request.HasField("table"):
            if request.table not in rule.tables:
                raise _not_found("table", request.table, list(rule.tables))
            tables = [rule.tables[request.table]]
            if not tables[0].evictable:
                raise conflict(f"table {request.table!r} is not evictable")
        elif request.tbe in rule.tbes:
            tables = rule.tbes[request.tbe]
        else:
            raise _not_found("TBE with evictable tables", request.tbe, list(rule.tbes))
        if self.config.observe and not request.dry_run:
            raise conflict("the daemon is only observing, and commands nothing")

        shares = rule.shares(ids)
        if request.HasField("keep"):
            keep = apportion(min(request.keep, sum(ids.values())), {t.name: ids[t.name] for t in tables})
        else:
            keep = rule.trim(tables, ids, shares)
        orders, busy = [], False
        for name, limit in keep.items():
            table = job.catalog.by_name[name]
            busy |= ids[name] > limit and job.commands.is_busy(table)
            orders.append(job.commands.divide(table, limit, np.arange(table.definition.shards), now))
        decision = operator.Decision(
            tbe=tables[0].tbe,
            reasons=[Reason.MANUAL],
            cause="an operator asked",
            counts={table.name: ids[table.name] for table in rule.tbes[tables[0].tbe]},
        )
        if job.judge.decide(decision, orders, now, dry_run=request.dry_run):
            return operator.EvictResponse(decision=decision, busy=busy)
        held = sum(ids[table.name] for table in tables)
        if any(ids[name] > limit for name, limit in keep.items()):
            return operator.EvictResponse(
                why_not="its shards have yet to carry out an earlier command", busy=busy
            )
        limit = (
            request.keep
            if request.HasField("keep")
            else sum(rule.keep_limit(t, shares[t.name]) or 0 for t in tables)
        )
        return operator.EvictResponse(why_not=f"it holds {held:,} IDs, and may keep {limit:,}")

    def remove_rank(self, rank: int, now: float) -> None:
        roster = self.job.roster
        if rank >= roster.world_size:
            raise Refusal(Code.NOT_FOUND, f"there is no rank {rank}; the world size is {roster.world_size}")
        if worker := roster.workers.get(rank):
            if self.job.is_live(worker, now):
                raise conflict(f"rank {rank} is live; stop its process first")
            self.job.remove(worker, now)
        self.job.write_off(rank)
        self.journal.info("rank_removed", rank=rank)

    def _greet(self, stream: Stream, hello: pb.Hello, now: float) -> None:
        check_hello(hello)
        job = self.job
        if hello.job != job.roster.job and (self.config.job or job.roster.workers):
            raise conflict(
                f"this daemon serves job {job.roster.job!r}, and the worker is from job {hello.job!r}"
            )
        if self.config.memory_target == "auto" and not hello.report.host_memory.total_bytes:
            raise conflict(
                f'memory_target is "auto", but rank {hello.rank} cannot read the memory of its host'
            )
        holder = job.roster.workers.get(hello.rank)
        if holder and holder.incarnation != hello.incarnation and job.is_live(holder, now):
            reason = f"rank {hello.rank} is held by a live process on host {holder.host.name!r}"
            raise Refusal(Code.ALREADY_EXISTS, reason)

        declarations = declarations_in(hello)
        holding = None
        has_ended = not job.roster.workers and not job.roster.missing
        if hello.job == job.roster.job and not has_ended:
            try:
                holding = job.check(hello, declarations)
            except Refusal:
                # With no rank left alive, a worker that does not fit is the first of a restarted job.
                if any(job.is_live(worker, now) for worker in job.roster.workers.values()):
                    raise
        if holding is None:
            job = self._new_job(hello.job, hello.world_size)
            holding = job.check(hello, declarations)
        holding.measure(hello.report.ids)
        if job is not self.job:
            self._replace_job(job, hello, now)
        job.admit(stream, hello, declarations, holding, now)
        self.journal.reached = True

    def _new_job(self, name: str, world_size: int) -> Job:
        return Job(
            Roster(name, world_size), self.config, self.overrides, self.journal, self._wake, self._started
        )

    def _replace_job(self, job: Job, hello: pb.Hello, now: float) -> None:
        for worker in list(self.job.roster.workers.values()):
            self.job.remove(worker, now)
        self.job = job
        tables = {table.name for tbe in hello.tbes for table in tbe.tables}
        self.journal.keep_only(tables, {tbe.name for tbe in hello.tbes})
        self.journal.info("job_started", job=hello.job, world_size=hello.world_size)

    def _wake(self, stream: Stream) -> None:
        self.woken[stream] = None


def _not_found(kind: str, name: str, names: list[str]) -> Refusal:
    known = ", ".join(map(repr, sorted(names)[:20])) + (", ..." if len(names) > 20 else "")
    return Refusal(Code.NOT_FOUND, f"there is no {kind} named {name[:256]!r}; the job has {known or 'none'}")
