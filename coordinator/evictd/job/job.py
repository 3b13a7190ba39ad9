"""One run of one training job. It owns no figures: it hands each event to the parts that do, in their order."""

from evictd.config import Config
from evictd.job.allowances import Allowances
from evictd.job.budget import Budget
from evictd.job.catalog import Assignment, Catalog, Declaration, Measure
from evictd.job.commands import Commands
from evictd.job.disk_budget import DiskBudget
from evictd.job.disk_periods import DiskPeriods
from evictd.job.disks import Disks
from evictd.job.freed import FreedRows
from evictd.job.hosts import Hosts
from evictd.job.journal import Journal
from evictd.job.pace import Pacer
from evictd.job.parts import Parts
from evictd.job.pressure import Pressure
from evictd.job.refusals import Code, Refusal, conflict
from evictd.job.roster import Roster, Worker
from evictd.job.shards import Shards
from evictd.job.statistics import take_statistics
from evictd.job.streams import Stream, Streams
from evictd.job.triggers import DiskTriggers, Triggers
from evictd.job.tuner import SplitInputs, Tuner
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

_ADVICE_GAP = 3.0


class Job:
    def __init__(
        self,
        name: str,
        world_size: int,
        config: Config,
        overrides: operator.Overrides,
        streams: Streams,
        journal: Journal,
        *,
        was_running: bool = False,
    ) -> None:
        self.journal = journal
        self.roster = roster = Roster(name, world_size, streams, journal)
        self.catalog = catalog = Catalog()
        self.shards = shards = Shards(world_size)
        self.hosts = Hosts(config)
        self.tuner = Tuner(journal)
        self.budget = budget = Budget(config, roster, catalog, shards, journal)
        self.disk_budget = DiskBudget(budget, roster, catalog, shards, journal)
        self.disks = disks = Disks(catalog, shards, journal)
        self.disk_periods = DiskPeriods(catalog, shards, journal)
        self.commands = commands = Commands(
            catalog,
            shards,
            roster,
            FreedRows(catalog, disks, journal),
            streams,
            journal,
            observe=config.observe,
        )
        self.triggers = Triggers(budget, roster, catalog, commands)
        self.disk_triggers = DiskTriggers(budget, self.disk_budget, roster, catalog, commands)
        self.pacer = Pacer(budget, roster, catalog, shards, streams, self.triggers.may_have_fired)
        self.pressure = Pressure(budget, catalog, shards, commands, journal)
        self.parts = Parts(budget, roster, catalog, shards, commands)
        self.allowances = Allowances(
            *(budget, roster, self.hosts, self.pressure, self.parts, commands, streams),
            daemon_started=journal.started,
            was_running=was_running,
        )
        self._next_sweep = self._next_judgement = self._next_rebalance = self._next_tuning = 0.0
        self.configure(config, overrides)

    def configure(self, config: Config, overrides: operator.Overrides, *, force: bool = False) -> None:
        self.budget.configure(config, overrides, force=force)
        self.hosts.configure(config)
        if config.split != "adaptive":
            self.shards.forget_scores()
        self._refresh()
        self.triggers.reconsider()
        self.disk_triggers.reconsider()
        self.pacer.forget_paces()

    # Who is in it

    def check(self, hello: pb.Hello, declarations: list[Declaration]) -> Assignment:
        """Refuse a hello that does not fit this job. Changes nothing."""
        if hello.world_size != self.roster.world_size:
            raise conflict(
                f"ranks disagree about the world size: {hello.world_size} on rank {hello.rank}, "
                f"but {self.roster.world_size} on the ranks that are running"
            )
        assignment = self.catalog.assignment(hello, declarations, self.budget.config)
        if rival := self.shards.rival(hello.rank, assignment):
            other, declared = rival[0], declarations[rival[1]]
            raise conflict(
                f"ranks {hello.rank} and {other} both hold shard {declared.shard}, block {declared.block}, "
                f"replica {declared.replica} of table {declared.definition.spill_of or declared.name!r}"
            )
        return assignment

    def admit(
        self, stream: Stream, hello: pb.Hello, assignment: Assignment, measure: Measure, now: float
    ) -> None:
        earlier = worker = self.roster.workers.get(hello.rank)
        was_missing = earlier is None and hello.rank not in self.roster.left
        if earlier:
            self.roster.hang_up(earlier, Refusal(Code.ABORTED, "a newer stream took over this rank"))
        if worker and not (worker.incarnation == hello.incarnation and worker.assignment.same_as(assignment)):
            self.remove(worker, now)
            worker = None
        brings_tables = False
        if worker is None:
            for part in (self.shards, self.commands, self.parts):
                part.widen(len(self.catalog.tables))
            brings_tables = not self.shards.present[assignment.columns].all()
            self.shards.add_holder(hello.rank, assignment)
            worker = self.roster.add(hello, assignment)
            self.hosts.join(worker, hello.memory_limit_id, measure.bytes)
            was_ruled = hello.report.HasField("allowance_bytes") or hello.last_command_id > 0
            self.commands.note_arrival(worker, measure.ids, was_ruled=was_ruled)
        self._changed = True

        self.roster.attach(worker, stream)
        self.commands.join(worker)
        self.disks.join(worker, now)
        if assignment.spilling:
            self.disk_periods.start(now)
        for triggers in (self.triggers, self.disk_triggers):
            triggers.join(worker, hello.report.step, replaces=earlier not in (None, worker))
        self.journal.last_id = max(self.journal.last_id, hello.last_command_id)
        self._take_figures(worker, hello.report, measure, now)
        if was_missing:
            self.tuner.note_brought(self.shards.totals.copy())
        self.allowances.join(worker, hello.report, was_missing=was_missing)
        if brings_tables:
            self._refresh_budget()  # other changes can wait for `advance`, which spares a storm of hellos much work
        self.pacer.join(worker)
        event = {None: "worker_joined", worker: "worker_returned"}.get(earlier, "worker_replaced")
        self.journal.info(event, rank=worker.rank, host=worker.host_name, bytes=worker.bytes)

    def remove(self, worker: Worker, now: float) -> None:
        host = self.hosts.of[worker]
        self.hosts.leave(worker)
        self.pressure.leave(worker, host)
        self.commands.leave(worker, self.shards.remove_holder(worker.assignment), now)
        self.roster.remove(worker)
        for part in (self.triggers, self.disk_triggers, self.disks, self.pacer, self.allowances):
            part.leave(worker)
        self._changed = True

    def write_off(self, rank: int) -> None:
        self.roster.write_off(rank)
        self._changed = True

    # Messages

    def report(self, worker: Worker, report: pb.Report, now: float) -> None:
        measure = worker.assignment.measure(ids) if (ids := report.ids) else None
        previous_step = worker.step
        moved = self._take_figures(worker, report, measure, now)
        if report.goodbye:
            self.journal.info("worker_left", rank=worker.rank, step=worker.step)
            self.roster.hang_up(worker, Refusal(Code.OK, "goodbye"))
            self.remove(worker, now)
            return
        if self.budget.config.every_steps:
            self.triggers.note_step(worker, previous_step)
        self.allowances.note(worker, report)
        self.pacer.note(worker, moved)
        if moved and worker.assignment.spilling:
            self.disk_triggers.note(worker)

    def next_message(self, worker: Worker) -> pb.AttachResponse | None:
        return (
            self.commands.next_message(worker)
            or self.pacer.next_message(worker)
            or self.allowances.next_message(worker)
        )

    def _take_figures(self, worker: Worker, report: pb.Report, measure: Measure | None, now: float) -> int:
        """Returns by how many IDs the counts moved."""
        moved, size = 0, worker.bytes
        self.roster.hear(worker, report.step, now)
        if measure:
            moved = self.shards.record(worker.assignment, measure.ids, worker.step)
            self.roster.resize(worker, measure.bytes, measure.charged)
        memory = report.host_memory
        if self.budget.is_automatic and memory.total_bytes not in (0, self.hosts.of[worker].total):
            self._changed = True
        if host := self.hosts.note(worker, worker.bytes - size, memory, now):
            self.pressure.note(host)
        if worker.assignment.spilling and report.HasField("disk"):
            self.disks.note(worker, report.disk, now)
        if evictions := report.evictions:  # protobuf is slow to loop over nothing
            for eviction in evictions:
                self.commands.acknowledge(worker, eviction, now)
        if report.stats or report.dropped_statistics:
            shards = self.shards if self.budget.config.split == "adaptive" else None
            take_statistics(worker, report, self.catalog, self.journal, self.tuner, shards)
        return moved

    # Time

    @property
    def next_due(self) -> float:
        """When `advance` next has something to do."""
        due = self._next_sweep
        if self._has_to_judge():
            due = min(due, self._next_judgement)
        if self._has_to_tune():
            due = min(due, self._next_tuning)
        if self._changed or self.allowances.stale:
            due = min(due, self._next_rebalance)
        return due

    def advance(self, now: float) -> None:
        """Do the work that reports and the passing of time have made due."""
        pass_gap = self.roster.timing.pass_gap
        if now >= self._next_sweep:
            self._sweep(now)
        if self._has_to_tune() and now >= self._next_tuning:
            self._tune(now)
        judging = self._has_to_judge() and now >= self._next_judgement
        if self._changed and (judging or now >= self._next_rebalance):
            self._refresh()
        if self._has_to_judge() and now >= self._next_judgement:
            # With commands out, the counts to judge take a pass over all shards.
            self._next_judgement = now + pass_gap * bool(self.commands.pending)
            self.triggers.run(now)
            if self.disk_triggers.due:
                self.disk_triggers.run(now)
            if self.pressure.run(now):
                self.allowances.mark_stale()
        if self.allowances.stale and now >= self._next_rebalance:
            self._next_rebalance = now + pass_gap
            self.budget.look_again()
            self.allowances.rebalance(now)

    def _has_to_judge(self) -> bool:
        return bool(self.triggers.due or self.pressure.due or self.disk_triggers.due)

    def _has_to_tune(self) -> bool:
        return self.tuner.has_news and not self.budget.halt

    def _tune(self, now: float) -> None:
        inputs = self._split_inputs()
        self._next_tuning = now + inputs.gap
        self._changed |= self.tuner.tune(inputs, now, may_move=self._shares_may_move)
        self._pace_stats()

    @property
    def _shares_may_move(self) -> bool:
        return self.budget.config.split == "adaptive" and not (
            self.budget.overrides.paused or self.roster.missing
        )

    @property
    def _tuning_gap(self) -> float:
        least = self.roster.timing.tuning_gap if self._shares_may_move else _ADVICE_GAP
        return max(least, len(self.catalog.tables) / 100)

    def _pace_stats(self) -> None:
        """Shares must keep up with the tables, however fast those turn over. That is cheap only in a small job."""
        hurry = (gap := self._tuning_gap) < 1
        self.pacer.hurry_stats(self.tuner.round_steps * hurry, gap * hurry)

    def _sweep(self, now: float) -> None:
        self._next_sweep = now + self.roster.timing.heartbeat / 4
        self.roster.look_again(now)
        self.disk_periods.look_again(now)
        self._changed |= bool(self.budget.held_back)  # an operator may have trimmed the tables
        self.pacer.look_again()
        self.disk_triggers.look_again()
        self.pressure.look_again()
        self.allowances.look_again(now)

    def _refresh(self) -> None:
        """Work out again what follows from the settings and from who is in the job."""
        self._changed = False
        self._refresh_budget()
        self.pacer.look_again()
        self.disk_triggers.look_again()
        self.allowances.shares_changed()

    def _refresh_budget(self) -> None:
        budget = self.budget
        budget.refresh(self.hosts.automatic_target() if budget.is_automatic else 0)
        if budget.config.split == "adaptive":
            budget.split_by(self.tuner.weights(self._split_inputs()))
        self.pacer.forget_rules()
        self._pace_stats()
        self.disk_budget.forget_rules()
        self.parts.look_again()

    def _split_inputs(self) -> SplitInputs:
        budget = self.budget
        return SplitInputs(
            budget.config,
            self.catalog,
            budget.rule(),
            budget.totals(),
            self.shards.present,
            self.roster.timing.stats_interval,
            self._tuning_gap,
        )
