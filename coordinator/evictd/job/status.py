"""A snapshot of the job, for `evictd status` and for `/metrics` alike."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import islice

from evictd.job.disk_status import add_disk, describe_disk, disk_needs_a_look, disk_warnings
from evictd.job.job import Job
from evictd.job.journal import Drop
from evictd.job.pressure import State
from evictd.job.roster import Worker
from evictd_core.footprint import TierUse, usable
from evictd_core.rule import Floor, Rule
from evictd_core.units import format_size
from evictd_proto.v1 import operator_pb2 as operator

VERSION = version("evictd")
_PRESSURE = {
    State.WAITING: "growth is stopped until that passes or a cut is made",
    State.CUTTING: "its tables are being cut",
    State.INCURABLE: "no cut can cure that, so growth is stopped",
}
_COPIES = "a checkpoint holds a copy of the tables, so growth is stopped and no row is cut"
_FLOORS = {
    Floor.UNEVICTABLE_TABLES: "{} leave under a tenth of the target to these",
    Floor.FIXED_BYTES: "The fixed bytes of these tables leave their rows little or nothing of their shares",
}


def snapshot(job: Job, now: float, limit: int = 0) -> operator.GetStatusResponse:
    """`limit` bounds the workers and hosts listed; those most in need of a look are kept."""
    roster, budget, config, accounts = job.roster, job.budget, job.budget.config, job.allowances.accounts
    workers, hosts = list(roster.workers.values()), list(job.hosts.all.values())
    live, pressure = int(roster.live.sum()), Counter(map(job.pressure.state, hosts))
    status = operator.GetStatusResponse(
        version=VERSION,
        job=roster.job,
        memory_target=budget.target,
        ceiling=budget.ceiling,
        peak_bytes=roster.peak_held,
        allowance_bytes=0 if config.observe else sum(account.booked for account in accounts.values()),
        scope=config.scope,
        split=config.split,
        objective=config.objective,
        tight=config.tight,
        observing=config.observe,
        overrides=budget.overrides,
        world_size=roster.world_size,
        ranks={
            "live": live,
            "silent": len(workers) - live,
            "missing": roster.missing,
            "left": len(roster.left),
        },
        exhausted=budget.exhausted,
        held_back=budget.held_back,
        hosts_under_pressure={state.value: pressure[state] for state in State if state},
        host_count=len(hosts),
        checkpoint_copies=config.checkpoint_copies if budget.is_automatic else None,
        saving_from_more_memory=job.tuner.saving_from_more_memory,
        saving_from_advice=job.tuner.saving_from_advice,
    )
    job.journal.describe(status, now)
    rule = budget.rule()
    _add_tables(status, job, rule)
    add_disk(status, job)
    status.warnings.extend(_warnings(job, status))
    if limit:
        workers = heapq.nlargest(
            limit,
            workers,
            key=lambda w: (not w.live, disk_needs_a_look(job, w), accounts[w].needs > 0, w.held),
        )
        hosts = heapq.nlargest(
            limit, hosts, key=lambda host: host.shortfall / host.total if host.total else -1
        )
    for worker in sorted(workers, key=lambda worker: worker.rank):
        _describe_worker(status.workers.add(), job, worker, now)
    for host in sorted(hosts, key=lambda host: host.name):
        entry = status.hosts.add(name=host.name, ranks=len(host.workers), free_bytes=host.free)
        entry.pressure, entry.shortfall_bytes = job.pressure.state(host).value, max(0, host.shortfall)
        _describe_memory(entry, list(host.workers.values()), host.total, config.reserved)
    return status


def _add_tables(status: operator.GetStatusResponse, job: Job, rule: Rule) -> None:
    ids = job.budget.totals()
    shares = rule.shares(ids)
    for table in job.catalog.tables:
        if table.is_stand_in:
            continue
        name, definition, totals = table.name, table.definition, job.journal.tables[table.name]
        entry, causes = status.tables[name], list(Drop) if name in job.catalog.stand_ins else [Drop.EVICTION]
        entry.MergeFrom(
            operator.TableStatus(
                tbe=definition.tbe,
                row_bytes=table.size.row_bytes,
                shards=definition.shards,
                blocks=definition.blocks,
                replicas=definition.replicas,
                evictable=definition.evictable,
                evicted=totals.evicted_ids.total(),
                evicted_bytes=totals.evicted_bytes,
                lookups=totals.lookups,
                misses=totals.misses,
                turned_away=totals.turned_away,
                returns=totals.returns,
                dropped=totals.dropped_ids.total(),
                dropped_by={why.value: totals.dropped_ids[why] for why in causes},
            )
        )
        if (judged := rule.tables.get(name)) is None:
            continue  # its ranks have all left
        entry.ids, entry.bytes, entry.share = ids[name], judged.bytes(ids[name]), shares[name]
        status.bytes += entry.bytes
        if not judged.evictable:
            continue
        if advice := job.tuner.advice.get(name):
            entry.advice.CopyFrom(advice)
        if floor := job.budget.at_floor.get(name):
            entry.at_floor = job.budget.floor_cause(floor)
        entry.trigger_count = rule.trigger_counts.get(name, 0)
        entry.keep_limit = entry.ids if (limit := rule.keep_limit(judged, entry.share)) is None else limit
        trigger, _, per_rank = table.thresholds(job.budget.config)
        if trigger and entry.trigger_count and (per_rank or job.budget.config.scope == "rank"):
            entry.trigger_count_per_rank = trigger
        tbe = status.tbes[definition.tbe]
        tbe.ids += entry.ids
        tbe.bytes += entry.bytes
        tbe.share += entry.share
        tbe.trigger_count += entry.trigger_count


def _describe_worker(entry: operator.WorkerStatus, job: Job, worker: Worker, now: float) -> None:
    account, host, config = job.allowances.accounts[worker], job.hosts.of[worker], job.budget.config
    entry.rank, entry.host, entry.step = worker.rank, worker.host_name, worker.step
    entry.state = "live" if worker.live else "silent"
    entry.seconds_since_report = now - worker.heard_at
    entry.ids = int(job.shards.ids[worker.assignment.at].sum())
    entry.bytes, entry.charged_bytes, entry.full = worker.bytes, worker.held, account.needs > 0
    entry.allowance_bytes = 0 if config.observe else account.booked
    describe_disk(entry, job, worker)
    _describe_memory(entry, [worker], host.total // len(host.workers), config.reserved)


def _describe_memory(
    entry: operator.WorkerStatus | operator.HostStatus, workers: list[Worker], ddr_total: int, reserved: float
) -> None:
    prints = [worker.footprint for worker in workers]
    dynamic = sum(worker.bytes for worker in workers)
    _describe_tier(entry.memory["ddr"], dynamic, (p.ddr for p in prints), usable(ddr_total, reserved))
    hbm_total = sum(p.hbm_total for p in prints)
    if hbm_total or any(p.hbm.total for p in prints):
        _describe_tier(entry.memory["hbm"], 0, (p.hbm for p in prints), usable(hbm_total, reserved))


def _describe_tier(
    tier: operator.TierStatus, dynamic: int, uses: Iterable[TierUse], usable_bytes: int
) -> None:
    tier.dynamic_bytes, tier.usable_bytes = dynamic, usable_bytes
    for use in uses:
        tier.static_bytes += use.static
        tier.dense_bytes += use.dense
        tier.kjt_bytes += use.kjt
    if usable_bytes:
        tier.usage = (dynamic + tier.static_bytes + tier.dense_bytes + tier.kjt_bytes) / usable_bytes


def _warnings(job: Job, status: operator.GetStatusResponse) -> Iterator[str]:
    yield from _of_the_settings(job)
    yield from _of_the_ranks(job)
    yield from disk_warnings(job)
    if failing := {job.catalog.by_name[name].shown_name for name in job.commands.falling_short}:
        yield f"Eviction falls short in these tables: {_some(sorted(failing))}."
    short = (host for host in job.hosts.all.values() if job.pressure.state(host))
    for host in islice(short, 5):
        outlook = _COPIES if host.is_short_for_copies else _PRESSURE[job.pressure.state(host)]
        yield f"Under pressure: {host.describe_shortfall()}; {outlook}."
    if status.bytes > status.ceiling and not (status.observing or status.held_back):
        yield f"The tables are {format_size(status.bytes - status.ceiling)} over the ceiling."


def beyond_hosts(job: Job) -> str:
    """What is wrong with a target, or a ceiling set by hand, that the hosts cannot hold; or an empty text."""
    budget, hosts = job.budget, job.hosts.all.values()
    if budget.is_automatic or not (hosts and all(host.total for host in hosts)):
        return ""
    room = budget.in_all(sum(max(0, host.left_for_tables) for host in hosts))
    for line, size in (("target", budget.target), ("ceiling", budget.overrides.ceiling)):
        if size > room:
            return (
                f"the {line}, {format_size(size)}, is more than the {format_size(room)} that the job's hosts "
                "have for tables, so they will run short of memory first"
            )
    return ""


def _of_the_settings(job: Job) -> Iterator[str]:
    budget, config = job.budget, job.budget.config
    reserved_for, cure = budget.reserved_for.capitalize(), ""
    if budget.index_matters:
        verb = "Lower" if config.disk_target else "Set"
        cure = f" {verb} disk_target to shrink the index, which takes {format_size(budget.index_bytes)} of memory."
    if job.journal.config_problem:
        yield f"The changed config was refused, and the old one holds: {job.journal.config_problem}."
    for kind, problem in job.journal.credential_problems.items():
        yield f"The changed {kind} were refused, and the old ones hold: {problem}."
    if budget.overrides.memory_target and (problem := beyond_hosts(job)):
        yield f"As an operator has set it, {problem}."
    if budget.held_back:
        yield f"Nothing is evicted, and no new ID is admitted: {budget.held_back}."
    elif budget.exhausted:
        outcome = "memory does not grow" if job.catalog.stand_ins else "no new ID is admitted"
        yield f"{reserved_for} leave nothing of the target: {outcome}.{cure}"
    else:
        for floor, sentence in _FLOORS.items():
            if tables := [name for name, why in budget.at_floor.items() if why is floor]:
                yield f"{sentence.format(reserved_for)}: {_some(tables)}.{cure * (floor is Floor.UNEVICTABLE_TABLES)}"
    if job.roster.workers and not job.roster.missing:
        used = {id(config.table(table.shown_name)) for table in job.catalog.tables}
        if unused := [name for name, table in config.tables.items() if id(table) not in used]:
            yield f"No worker has these tables of the config: {_some(unused)}."


def _of_the_ranks(job: Job) -> Iterator[str]:
    roster = job.roster
    if silent := sorted(rank for rank, worker in roster.workers.items() if not worker.live):
        yield f"Silent ranks keep their rows and allowances: {_some(silent)}."
    if roster.missing:
        missing = sorted(set(range(roster.world_size)) - roster.workers.keys() - roster.left)
        yield f"Ranks not seen yet have room reserved: {_some(missing)}."


def _some(items: list[int] | list[str]) -> str:
    more = f" and {len(items) - 8:,} more" if len(items) > 8 else ""
    return ", ".join(map(str, items[:8])) + more
