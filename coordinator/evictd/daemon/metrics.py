"""The Prometheus metrics. They are read off the job at each scrape, so what has left the job has no series."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from evictd.job.budget import SPILLED_INDEX
from evictd.job.journal import LATENCY_BOUNDS, Histogram, TableTotals
from evictd.job.machine import CoordinatorMachine
from evictd.job.status import snapshot
from evictd_core.rule import Reason
from evictd_core.tables import AGE_BOUNDS
from evictd_proto.v1 import operator_pb2 as operator

MOST_RANKS_AND_HOSTS = 64
"""Only so many of each get series of their own: the silent and the fullest."""

Rows = Iterable[tuple[Sequence[str], float]]
_USES = ("dynamic", "static", "dense", "kjt")
_TABLE = ("tbe", "table")
_FLOORS = ("unevictable_tables", "fixed_bytes")
_MEMORY_REASONS = tuple(reason for reason in Reason if reason is not Reason.DISK)
_PRESSURES = ("waiting", "cutting", "incurable")
_OUTCOMES = ("done", "failed", "abandoned", "withdrawn")


@dataclass(frozen=True)
class Reading:
    """A copy of everything that a scrape shows, so that it stays whole while it is written out."""

    status: operator.GetStatusResponse
    tables: Mapping[str, TableTotals]
    triggers: Counter[tuple[str, str]]
    outcomes: Counter[str]
    refusals: Counter[str]
    reports: int
    commands: int
    share_moves: int
    pending: int
    latency: Histogram
    config_is_loaded: bool
    certificate_expiry: float | None

    @classmethod
    def of(cls, machine: CoordinatorMachine, now: float) -> Self:
        journal, status = machine.journal, snapshot(machine.job, now, MOST_RANKS_AND_HOSTS)
        return cls(
            status,
            {name: journal.tables[name].copy() for name in status.tables},
            journal.triggers.copy(),
            journal.outcomes.copy(),
            journal.refusals.copy(),
            journal.reports,
            journal.commands,
            journal.share_moves,
            machine.job.commands.pending,
            journal.latency.copy(),
            not (journal.config_problem or journal.credential_problems),
            journal.certificate_expiry,
        )


def families(reading: Reading) -> Iterator[Metric]:
    for part in (_job, _tbes, _tables, _costs, _disk, _advice, _control, _workers, _hosts):
        yield from part(reading)


def _job(reading: Reading) -> Iterator[Metric]:
    status = reading.status
    yield _gauge(
        "build_info", "Always 1; the label is the daemon's version.", ["version"], [([status.version], 1)]
    )
    for name, meaning, value in (
        ("memory_target_bytes", "The soft line.", status.memory_target),
        ("ceiling_bytes", "The hard line.", status.ceiling),
        ("used_bytes", "Bytes of all tables, for one replica of the model.", status.bytes),
        ("allowance_bytes", "The sum of all allowances.", status.allowance_bytes),
        ("reached", "1 once a worker has been let in.", status.reached),
        ("held_back", "1 while settings that would wipe the tables are held back.", bool(status.held_back)),
        ("paused", "1 while an operator has paused the rule.", status.overrides.paused),
        ("observing", "1 if the daemon commands and limits nothing.", status.observing),
        (
            "target_exhausted",
            "1 if tables that are not evictable, or the index of spilled rows, leave nothing of the target.",
            status.exhausted,
        ),
        (
            "config_reload_successful",
            "0 while the config file, or a file of credentials, holds a refused change.",
            reading.config_is_loaded,
        ),
    ):
        yield _gauge(name, meaning, [], [([], value)])
    active = (([key], bool(getattr(status.overrides, key))) for key in ("memory_target", "ceiling", "paused"))
    yield _gauge("override_active", "1 while an operator's override is in force.", ["setting"], active)
    if reading.certificate_expiry is not None:
        meaning = "When the certificates in use stop letting clients connect."
        yield _gauge("certificate_expiry_timestamp_seconds", meaning, [], [([], reading.certificate_expiry)])


def _tbes(reading: Reading) -> Iterator[Metric]:
    tbes = sorted(reading.status.tbes.items())
    for name, meaning, field in (
        ("tbe_ids", "IDs in the TBE's evictable tables.", "ids"),
        ("tbe_bytes", "Bytes of the TBE's evictable tables.", "bytes"),
        ("tbe_share_bytes", "The TBE's memory trigger.", "share"),
    ):
        yield _gauge(name, meaning, ["tbe"], (([tbe], getattr(entry, field)) for tbe, entry in tbes))
    triggers = (([tbe], entry.trigger_count) for tbe, entry in tbes if entry.trigger_count)
    yield _gauge("tbe_trigger_ids", "The TBE's ID trigger, if it has one.", ["tbe"], triggers)
    # Every reason is there from the start, at 0, so that increase() sees the first of its kind.
    names = sorted({table.tbe for table in reading.status.tables.values()})
    spilling = {table.tbe for table in reading.status.tables.values() if table.HasField("spill")}
    fired = (
        ([tbe, reason], reading.triggers[tbe, reason])
        for tbe in names
        for reason in (Reason if tbe in spilling else _MEMORY_REASONS)
    )
    yield _counter("triggers", "Decisions, by what fired.", ["tbe", "reason"], fired)


def _tables(reading: Reading) -> Iterator[Metric]:
    tables = sorted(reading.status.tables.items())
    for name, meaning, field in (
        ("table_ids", "Distinct IDs that the table holds in memory.", "ids"),
        ("table_bytes", "Bytes of the table.", "bytes"),
        ("table_share_bytes", "The table's part of the target.", "share"),
        ("table_keep_ids", "The IDs that an eviction would leave now.", "keep_limit"),
    ):
        yield _gauge(name, meaning, _TABLE, (([t.tbe, table], getattr(t, field)) for table, t in tables))
    triggers = (([t.tbe, table], t.trigger_count) for table, t in tables if t.trigger_count)
    yield _gauge("table_trigger_ids", "The table's trigger count, if it has one.", _TABLE, triggers)
    causes = (*_FLOORS, SPILLED_INDEX) if _spills(reading) else _FLOORS
    floors = (([t.tbe, table, cause], t.at_floor == cause) for table, t in tables for cause in causes)
    yield _gauge(
        "table_at_floor", "1 while this cause has the table at its floor.", [*_TABLE, "cause"], floors
    )


def _costs(reading: Reading) -> Iterator[Metric]:
    tables = [
        ([reading.status.tables[name].tbe, name], totals) for name, totals in sorted(reading.tables.items())
    ]
    evicted = (
        ([*labels, reason], totals.evicted_ids[reason])
        for labels, totals in tables
        for reason in _MEMORY_REASONS
    )
    yield _counter(
        "evicted_ids", "IDs evicted, by the first reason of the decision.", [*_TABLE, "reason"], evicted
    )
    for name, meaning, field in (
        ("evicted_bytes", "Bytes evicted.", "evicted_bytes"),
        ("short_evictions", "Commands that left a shard with more rows than they asked.", "short_evictions"),
        ("lookups", "IDs looked up in training, repeats included.", "lookups"),
        ("misses", "Lookups of an ID that had no row when its batch began.", "misses"),
        ("turned_away_ids", "New IDs that got no row because a worker was full.", "turned_away"),
        ("returned_ids", "Evicted IDs that were given a row again.", "returns"),
        ("non_finite_gradients", "Gradients of rows that were dropped as NaN or infinite.", "non_finite"),
    ):
        yield _counter(name, meaning, _TABLE, ((labels, getattr(totals, field)) for labels, totals in tables))
    ages = ((labels, totals.age) for labels, totals in tables)
    yield _histogram(
        "eviction_age_steps", "Steps since an evicted row's last lookup.", _TABLE, AGE_BOUNDS, ages
    )


def _spills(reading: Reading) -> bool:
    return any(table.HasField("spill") for table in reading.status.tables.values())


def _disk(reading: Reading) -> Iterator[Metric]:
    """A job in which no table spills has none of these."""
    if not _spills(reading):
        return
    status, disk = reading.status, reading.status.disk
    for make, name, meaning, value in (
        (_gauge, "disk_target_bytes", "The soft line for spilled rows, or 0.", disk.target),
        (_gauge, "disk_used_bytes", "Bytes on disk of the rows that are spilled now.", disk.bytes),
        (_gauge, "disk_index_bytes", "The memory that finds spilled rows.", disk.index_bytes),
        (_gauge, "disk_file_bytes", "The size of all ranks' files.", disk.file_bytes),
        (_gauge, "disk_held_back", "1 while the disk target is held back.", bool(disk.held_back)),
        (_gauge, "disks_in_trouble", "Ranks that cannot spill now, listed or not.", disk.ranks_in_trouble),
        (_counter, "disk_written_bytes", "Bytes written by all ranks.", disk.written_bytes),
        (_counter, "disk_wait_seconds", "Time waited for the disk, summed over ranks.", disk.wait_seconds),
    ):
        yield make(name, meaning, [], [([], value)])

    tables = [([table.tbe, name], table) for name, table in sorted(status.tables.items())]
    spills = [(labels, table.spill) for labels, table in tables if table.HasField("spill")]
    for make, name, meaning, field in (
        (_gauge, "table_disk_ids", "IDs that the table has on disk.", "ids"),
        (_gauge, "table_disk_bytes", "Their bytes on disk.", "bytes"),
        (_gauge, "table_disk_share_bytes", "The table's part of the disk target, or 0.", "share"),
        (_counter, "spilled_ids", "Rows written to disk.", "spilled"),
        (_counter, "restored_ids", "Rows brought back into memory.", "restored"),
    ):
        yield make(name, meaning, _TABLE, ((labels, getattr(spill, field)) for labels, spill in spills))
    dropped = (([*labels, cause], ids) for labels, t in tables for cause, ids in sorted(t.dropped_by.items()))
    yield _counter("dropped_ids", "Rows that are gone for good.", [*_TABLE, "cause"], dropped)

    disks = [([str(worker.rank)], worker.disk) for worker in status.workers if worker.HasField("disk")]
    sizes = ((rank, own.file_bytes) for rank, own in disks)
    yield _gauge("worker_disk_file_bytes", "The size of the rank's files.", ["rank"], sizes)
    troubles = ((rank, bool(own.trouble)) for rank, own in disks)
    yield _gauge("worker_disk_trouble", "1 while the rank cannot spill.", ["rank"], troubles)
    waits = ((rank, own.wait_seconds) for rank, own in disks)
    yield _counter("worker_disk_wait_seconds", "Time that the rank waited for its disk.", ["rank"], waits)


def _advice(reading: Reading) -> Iterator[Metric]:
    status = reading.status
    tables = [([t.tbe, name], t.advice) for name, t in sorted(status.tables.items()) if t.HasField("advice")]
    for name, meaning, field in (
        ("table_advised_share_bytes", "The table's share in the best split.", "share"),
        (
            "table_more_memory_saving_ratio",
            "Misses of the job that 10% more share would save.",
            "saving_from_more_memory",
        ),
        ("table_byte_value_ratio", "Misses that one more byte saves, over the job's average.", "byte_value"),
    ):
        yield _gauge(name, meaning, _TABLE, ((labels, getattr(advice, field)) for labels, advice in tables))
    costed = [(labels, advice) for labels, advice in tables if advice.HasField("miss_cost")]
    for name, meaning, field in (
        ("table_miss_cost_ratio", "The loss that a miss costs, over the job's average.", "miss_cost"),
        (
            "table_share_for_loss_bytes",
            "The table's share in the split with the least loss.",
            "share_for_loss",
        ),
    ):
        yield _gauge(name, meaning, _TABLE, ((labels, getattr(advice, field)) for labels, advice in costed))
    for name, meaning, field in (
        ("more_memory_saving_ratio", "Misses that 10% more memory would save.", "saving_from_more_memory"),
        ("advice_saving_ratio", "Misses that the advised shares would save.", "saving_from_advice"),
    ):
        yield _gauge(name, meaning, [], [([], getattr(status, field))] if tables else [])
    yield _counter("share_moves", "Times that adaptive shares moved.", [], [([], reading.share_moves)])


def _control(reading: Reading) -> Iterator[Metric]:
    yield _counter("reports", "Reports and heartbeats received.", [], [([], reading.reports)])
    yield _counter("commands", "Commands sent.", [], [([], reading.commands)])
    yield _gauge(
        "pending_decisions", "Decisions that some shard has yet to acknowledge.", [], [([], reading.pending)]
    )
    outcomes = (([state], reading.outcomes[state]) for state in _OUTCOMES)
    yield _counter("outcomes", "Commanded decisions, by how they ended.", ["state"], outcomes)
    dropped = reading.status.dropped_statistics
    yield _counter(
        "dropped_statistics", "Statistics left out because they made no sense.", [], [([], dropped)]
    )
    meaning = "From the deciding report to a shard's acknowledgement."
    yield _histogram("acknowledgement_seconds", meaning, [], LATENCY_BOUNDS, [([], reading.latency)])
    refusals = (([code], count) for code, count in sorted(reading.refusals.items()))
    yield _counter(
        "refused_streams", "Workers' streams that were refused, by gRPC status.", ["code"], refusals
    )


def _workers(reading: Reading) -> Iterator[Metric]:
    states = (([state], count) for state, count in sorted(reading.status.ranks.items()))
    yield _gauge("workers", "Ranks that are live, silent, missing or have left.", ["state"], states)
    workers = [(str(worker.rank), worker) for worker in reading.status.workers]
    for name, meaning, field in (
        ("worker_allowance_bytes", "The rank's allowance.", "allowance_bytes"),
        ("worker_charged_bytes", "The bytes that count against the rank's allowance.", "charged_bytes"),
        ("worker_report_age_seconds", "Time since the rank's last message.", "seconds_since_report"),
    ):
        yield _gauge(name, meaning, ["rank"], (([rank], getattr(worker, field)) for rank, worker in workers))
    yield from _memory("worker", "rank", [(rank, worker.memory) for rank, worker in workers])


def _hosts(reading: Reading) -> Iterator[Metric]:
    hosts = reading.status.hosts
    yield from _memory("host", "host", [(host.name, host.memory) for host in hosts])
    free = (([host.name], host.free_bytes) for host in hosts if host.memory["ddr"].usable_bytes)
    yield _gauge("host_free_bytes", "DDR that the host or container could still allocate.", ["host"], free)
    shortfalls = (([host.name], host.shortfall_bytes) for host in hosts)
    yield _gauge("host_shortfall_bytes", "The bytes that the host is short of.", ["host"], shortfalls)
    states = (([host.name, state], host.pressure == state) for host in hosts for state in _PRESSURES)
    yield _gauge("host_pressure", "1 while the host is in this state of pressure.", ["host", "state"], states)
    totals = (([state], reading.status.hosts_under_pressure.get(state, 0)) for state in _PRESSURES)
    yield _gauge("hosts_under_pressure", "Hosts in each state of pressure, listed or not.", ["state"], totals)


def _memory(
    prefix: str, label: str, owners: Sequence[tuple[str, Mapping[str, operator.TierStatus]]]
) -> Iterator[Metric]:
    tiers = [([owner, name], tier) for owner, memory in owners for name, tier in sorted(memory.items())]
    used = (([*labels, use], getattr(tier, f"{use}_bytes")) for labels, tier in tiers for use in _USES)
    yield _gauge(
        f"{prefix}_memory_bytes", f"The {label}'s memory, by tier and use.", [label, "tier", "use"], used
    )
    usable = ((labels, tier.usable_bytes) for labels, tier in tiers if tier.usable_bytes)
    yield _gauge(f"{prefix}_usable_bytes", f"The {label}'s memory less the reserve.", [label, "tier"], usable)


def _maker(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
) -> Callable[[str, str, Sequence[str], Rows], Metric]:
    def make(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
        family = kind(f"evictd_{name}", meaning, labels=labels)
        for values, value in rows:
            family.add_metric(values, float(value))
        return family

    return make


_gauge, _counter = _maker(GaugeMetricFamily), _maker(CounterMetricFamily)


def _histogram(
    name: str,
    meaning: str,
    labels: Sequence[str],
    bounds: Sequence[float],
    rows: Iterable[tuple[Sequence[str], Histogram]],
) -> Metric:
    family = HistogramMetricFamily(f"evictd_{name}", meaning, labels=labels)
    edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
    for values, histogram in rows:
        family.add_metric(values, list(zip(edges, accumulate(histogram.buckets), strict=True)), histogram.sum)
    return family
