"""One run of one training job: a report comes in, and grants, paces and commands follow from it."""

from collections.abc import Callable

from evictd.config import Config
from evictd.job.allowances import Allowances
from evictd.job.catalog import Catalog, Declaration, Holding
from evictd.job.commands import Commands
from evictd.job.journal import Journal
from evictd.job.judge import Judge
from evictd.job.pace import Timing
from evictd.job.pressure import automatic_target
from evictd.job.refusals import Code, Refusal, conflict
from evictd.job.roster import Roster, Stream, Worker
from evictd.job.shards import Shards
from evictd.job.tuner import SplitInputs, Tuner
from evictd_core.division import Counts
from evictd_core.units import format_size
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator


class Job:
    def __init__(
        self,
        roster: Roster,
        config: Config,
        overrides: operator.Overrides,
        journal: Journal,
        wake: Callable[[Stream], None],
        daemon_started: float,
    ) -> None:
        self.roster, self.journal, self._wake = roster, journal, wake
        self.timing = Timing(roster.world_size)
        self.catalog = Catalog()
        self.shards = Shards(roster.world_size)
        self.commands = Commands(self.catalog, self.shards, roster, journal)
        self.allowances = Allowances(roster, daemon_started, wake)
        self.judge = Judge(config, roster, self.catalog, self.shards, self.commands, journal, wake)
        self.tuner = Tuner(journal)
        self.peak_bytes = 0
        self.exhausted = False
        self._next_sweep = self._next_judgement = self._next_rebalance = self._next_tuning = 0.0
        self.configure(config, overrides)

    def configure(self, config: Config, overrides: operator.Overrides) -> None:
        self.config, self.overrides = config, overrides
        if config.split != "adaptive":
            self.shards.scores.clear()
        self._refresh()
        for worker in self.roster.workers.values():
            if worker.stream:
                worker.stream.sent_pace = 0  # the step trigger travels in the pace

    def check(self, hello: pb.Hello, declarations: list[Declaration]) -> Holding:
        """Refuse a hello that does not fit this job. Changes nothing."""
        if hello.world_size != self.roster.world_size:
            raise conflict(
                f"ranks disagree about the world size: {hello.world_size} on rank {hello.rank}, "
                f"but {self.roster.world_size} on the ranks that are running"
            )
        holding = self.catalog.holding(hello, declarations, self.config)
        if rival := self.shards.rival(hello.rank, holding):
            other, declared = rival[0], declarations[rival[1]]
            raise conflict(
                f"ranks {hello.rank} and {other} both hold shard {declared.shard}, block {declared.block}, "
                f"replica {declared.replica} of table {declared.name!r}"
            )
        return holding

    def admit(
        self, stream: Stream, hello: pb.Hello, declarations: list[Declaration], holding: Holding, now: float
    ) -> None:
        measured = holding.measure(hello.report.ids)
        earlier = worker = self.roster.workers.get(hello.rank)
        was_missing = earlier is None and hello.rank not in self.roster.left
        if earlier and earlier.stream:
            self._end_stream(earlier, "a newer stream took over this rank")
        if worker and not (worker.incarnation == hello.incarnation and worker.holding.same_as(holding)):
            self.remove(worker, now)
            worker = None
        brings_tables = False
        if worker is None:
            self.catalog.add(declarations)
            self.shards.make_room(len(self.catalog.tables))
            brings_tables = not self.shards.present[holding.columns].all()
            self.shards.seat(hello.rank, holding)
            worker = self.roster.add(hello, holding)
            self.judge.partial_tbes.update(tbe.name for tbe in hello.tbes if tbe.partial)
            self._changed = True

        stream.worker, worker.stream = worker, stream
        worker.step = hello.report.step
        self.judge.join(worker, replaces=earlier not in (None, worker))
        self.journal.last_id = max(self.journal.last_id, hello.last_command_id)
        self._take_figures(worker, hello.report, measured, now)
        if was_missing:
            self.tuner.note_brought(self.shards.totals.copy())
        self.allowances.join(worker, hello.report, was_missing=was_missing)
        if brings_tables:
            self._refresh()  # other changes can wait for `advance`, which spares a storm of hellos much work
        stream.pace = self.judge.note(worker)
        stream.has_commands = bool(self.commands.pending)
        self._wake(stream)
        event = {None: "worker_joined", worker: "worker_returned"}.get(earlier, "worker_replaced")
        self.journal.info(event, rank=worker.rank, host=worker.host.name, bytes=worker.bytes)

    def report(self, stream: Stream, worker: Worker, report: pb.Report, now: float) -> None:
        measured = worker.holding.measure(ids) if (ids := report.ids) else None
        moved = self._take_figures(worker, report, measured, now)
        if report.goodbye:
            self.journal.info("worker_left", rank=worker.rank, step=worker.step)
            stream.worker = worker.stream = None
            stream.ended = Refusal(Code.OK, "goodbye")
            self.remove(worker, now)
            self._wake(stream)
            return
        self.allowances.note(worker, report, stream)
        stream.pace = self.judge.note(worker, moved)
        if stream.pace != stream.sent_pace:
            self._wake(stream)

    def detach(self, worker: Worker) -> None:
        """The worker's stream has ended. It keeps its rows and its allowance."""
        worker.stream = None
        self._set_live(worker, False)

    def remove(self, worker: Worker, now: float) -> None:
        if worker.stream:
            self._end_stream(worker, "this rank was removed")
        self.shards.live[worker.rank] = False
        self.commands.abandon(worker, self.shards.unseat(worker.holding), now)
        self.roster.remove(worker)
        self.judge.leave(worker)
        self._changed = True

    def write_off(self, rank: int) -> None:
        """Stop waiting for a rank that was never seen."""
        self.roster.left.add(rank)
        self._changed = True

    def is_live(self, worker: Worker, now: float) -> bool:
        return worker.stream is not None and now - worker.heard_at < self.timing.silence

    @property
    def next_due(self) -> float:
        """When `advance` next has something to do."""
        due = self._next_sweep
        if self.judge.has_work:
            due = min(due, self._next_judgement)
        if self._changed or self.allowances.stale:
            due = min(due, self._next_rebalance)
        return due

    def advance(self, now: float) -> None:
        """Do the work that reports and the passing of time have made due."""
        if now >= self._next_sweep:
            self._sweep(now)
        judging = self.judge.has_work and now >= self._next_judgement
        if self._changed and (judging or now >= self._next_rebalance):
            self._refresh()
        if self.judge.has_work and now >= self._next_judgement:
            # With commands out, the counts to judge take a pass over all shards.
            self._next_judgement = now + self.timing.pass_gap * bool(self.commands.pending)
            self.judge.run(now, paused=self.overrides.paused, over_ceiling=self.roster.bytes > self.ceiling)
        if self.allowances.stale and now >= self._next_rebalance:
            self._next_rebalance = now + self.timing.pass_gap
            self._rebalance(now)

    def next_message(self, stream: Stream, worker: Worker) -> pb.AttachResponse | None:
        if stream.has_commands and (command := self.commands.next_for(stream, worker)):
            return command
        if stream.pace != stream.sent_pace:
            stream.sent_pace = stream.pace
            return pb.AttachResponse(pace=self.timing.pace(stream.pace, self.config))
        grant, stream.grant = stream.grant, None
        return None if grant is None else pb.AttachResponse(grant=grant)

    def _take_figures(
        self, worker: Worker, report: pb.Report, measured: tuple[Counts, int, int] | None, now: float
    ) -> int:
        """Returns by how many IDs the counts moved."""
        moved, previous_step, worker.step, worker.heard_at = 0, worker.step, report.step, now
        if not worker.live:
            self._set_live(worker, True)
        if measured:
            ids, size, held = measured
            moved = self.shards.record(worker.holding, ids, worker.step)
            self.roster.resize(worker, size, held)
            self.peak_bytes = max(self.peak_bytes, self.roster.bytes)
        memory, host = report.host_memory, worker.host
        if total := memory.total_bytes:
            self._changed |= total != host.total and self.config.memory_target == "auto"
            host.total, host.free = total, min(total, memory.free_bytes)
            host.untouchable = int(total * self.config.min_free / 2)
            self.judge.note_host(host)
        if evictions := report.evictions:  # protobuf is slow to loop over nothing
            for eviction in evictions:
                self.commands.acknowledge(worker, eviction, now)
        if report.stats:
            self._add_stats(worker, report)
        if self.config.every_steps:
            self.judge.note_step(worker, previous_step)
        return moved

    def _add_stats(self, worker: Worker, report: pb.Report) -> None:
        columns, seats = worker.holding.columns.tolist(), worker.holding.seats.tolist()
        for stats in report.stats:
            table = self.catalog.tables[columns[stats.table]]
            if seats[stats.table] % table.copies == 0:  # the first copy speaks for all
                self.journal.tables[table.name].add(stats)
                self.tuner.note(table, stats, seats[stats.table] // table.copies)
                if stats.scores and self.config.split == "adaptive":
                    self.shards.record_scores(table, seats[stats.table] // table.copies, stats.scores[:])

    def _refresh(self) -> None:
        """Work out again what follows from the settings and from who is in the job."""
        self._changed = False
        target = self.overrides.memory_target or self.config.memory_target
        self.target = (
            automatic_target(self.roster.hosts.values(), self.config) if target == "auto" else target
        )
        self.ceiling = self.config.ceiling_for(self.target)
        # Part of the hosts would give too small a target to judge by.
        known = target != "auto" or (self.roster.workers and not self.roster.missing)
        self.judge.configure(self.config, self.target if known else None)
        if self.config.split == "adaptive":
            weights = self.tuner.weights(self._split_inputs())
            self.judge.configure(self.config, self.target if known else None, weights)
        self.judge.look_again()
        self.allowances.stale = True

    def _sweep(self, now: float) -> None:
        self._next_sweep = now + self.timing.heartbeat / 4
        for worker in self.roster.workers.values():
            if worker.live and not self.is_live(worker, now):
                self._set_live(worker, False)
        if now >= self._next_tuning and self.tuner.has_news:
            may_move = (
                self.config.split == "adaptive" and not self.overrides.paused and not self.roster.missing
            )
            self._next_tuning = now + max(1.0 if may_move else 3.0, len(self.catalog.tables) / 100)
            self._changed |= self.tuner.tune(self._split_inputs(), now, may_move=may_move)
        self.judge.look_again()
        self.allowances.look_again(now, self.timing.heartbeat)

    def _split_inputs(self) -> SplitInputs:
        return SplitInputs(
            self.config,
            self.catalog,
            self.judge.rule(),
            self.judge.totals(),
            self.shards.present,
            self.timing.stats_interval,
        )

    def _rebalance(self, now: float) -> None:
        exhausted = self.judge.rule().exhausted(self.judge.totals())
        if exhausted and not self.exhausted:
            cause = f"tables that are not evictable leave nothing of {format_size(self.target)}"
            self.journal.warn("target_exhausted", cause=cause)
        self.exhausted = exhausted
        if self.config.observe:
            self.allowances.lift()
        elif exhausted:
            self.allowances.freeze(now)
        else:
            relief = self.commands.relief_is_coming(now)
            self.allowances.rebalance(
                self.ceiling, now, relief_is_coming=relief, even=self.config.scope == "rank"
            )

    def _set_live(self, worker: Worker, live: bool) -> None:
        if worker.live and not live:
            cause = "no report" if worker.stream else "its stream ended"
            self.journal.warn("worker_silent", rank=worker.rank, host=worker.host.name, cause=cause)
        worker.live = live
        self.shards.live[worker.rank] = live

    def _end_stream(self, worker: Worker, reason: str) -> None:
        assert worker.stream is not None
        worker.stream.ended, worker.stream.worker = Refusal(Code.ABORTED, reason), None
        self._wake(worker.stream)
        worker.stream = None
