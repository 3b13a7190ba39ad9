"""A snapshot of the job, for `evictd status` and for `/metrics` alike."""

import heapq
from collections.abc import Iterable
from importlib.metadata import version

from evictd.job import pressure
from evictd.job.job import Job
from evictd.job.roster import Host, Worker
from evictd_core.footprint import TierUse, usable
from evictd_core.rule import Rule
from evictd_core.units import format_size
from evictd_proto.v1 import operator_pb2 as operator

VERSION = version("evictd")


def snapshot(job: Job, now: float, limit: int = 0) -> operator.GetStatusResponse:
    """`limit` bounds the workers and hosts listed; those most in need of a look are kept."""
    roster, config = job.roster, job.config
    workers, hosts = list(roster.workers.values()), list(roster.hosts.values())
    live = int(job.shards.live.sum())
    status = operator.GetStatusResponse(
        version=VERSION,
        job=roster.job,
        memory_target=job.target,
        ceiling=job.ceiling,
        peak_bytes=job.peak_bytes,
        allowance_bytes=0 if config.observe else sum(worker.booked for worker in workers),
        scope=config.scope,
        split=config.split,
        observing=config.observe,
        overrides=job.overrides,
        world_size=roster.world_size,
        ranks={
            "live": live,
            "silent": len(workers) - live,
            "missing": roster.missing,
            "left": len(roster.left),
        },
        exhausted=job.exhausted,
        host_count=len(hosts),
        saving_from_more_memory=job.tuner.saving_from_more_memory,
        saving_from_advice=job.tuner.saving_from_advice,
    )
    job.journal.describe(status, now)
    rule = job.judge.rule()
    _add_tables(status, job, rule)
    status.warnings.extend(_warnings(job, rule, status))
    if limit:
        workers = heapq.nlargest(limit, workers, key=lambda w: (not w.live, w.needs > 0, w.held))
        hosts = heapq.nlargest(limit, hosts, key=lambda host: 1 - host.free / host.total if host.total else 0)
    for worker in sorted(workers, key=lambda worker: worker.rank):
        _describe_worker(status.workers.add(), job, worker, now)
    for host in sorted(hosts, key=lambda host: host.name):
        entry = status.hosts.add(name=host.name, ranks=len(host.workers), free_bytes=host.free)
        _describe_memory(entry, list(host.workers.values()), host.total, config.reserved)
    return status


def _add_tables(status: operator.GetStatusResponse, job: Job, rule: Rule) -> None:
    ids = job.judge.totals()
    shares = rule.shares(ids)
    for table in job.catalog.tables:
        name, definition, totals = table.name, table.definition, job.journal.tables[table.name]
        entry = status.tables[name]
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
        entry.trigger_count = rule.trigger_counts.get(name, 0)
        entry.keep_limit = rule.keep_limit(judged, entry.share) or 0
        trigger, _, per_rank = table.thresholds(job.config)
        if trigger and entry.trigger_count and (per_rank or job.config.scope == "rank"):
            entry.trigger_count_per_rank = trigger
        tbe = status.tbes[definition.tbe]
        tbe.ids += entry.ids
        tbe.bytes += entry.bytes
        tbe.share += entry.share
        tbe.trigger_count += entry.trigger_count


def _describe_worker(entry: operator.WorkerStatus, job: Job, worker: Worker, now: float) -> None:
    entry.rank, entry.host, entry.step = worker.rank, worker.host.name, worker.step
    entry.state = "live" if worker.live else "silent"
    entry.seconds_since_report = now - worker.heard_at
    entry.ids = int(job.shards.ids[worker.holding.at].sum())
    entry.bytes, entry.charged_bytes, entry.full = worker.bytes, worker.held, worker.needs > 0
    entry.allowance_bytes = 0 if job.config.observe else worker.booked
    _describe_memory(entry, [worker], worker.host.total // len(worker.host.workers), job.config.reserved)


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


def _warnings(job: Job, rule: Rule, status: operator.GetStatusResponse) -> list[str]:
    roster, warnings = job.roster, []
    if job.journal.config_problem:
        warnings.append(
            f"The changed config was refused, and the old one holds: {job.journal.config_problem}."
        )
    if job.exhausted:
        warnings.append("Tables that are not evictable leave nothing of the target: no new ID is admitted.")
    if status.ranks["silent"]:
        silent = sorted(rank for rank, worker in roster.workers.items() if not worker.live)
        warnings.append(f"Silent ranks keep their rows and allowances: {_some(silent)}.")
    if roster.missing:
        missing = sorted(set(range(roster.world_size)) - roster.workers.keys() - roster.left)
        warnings.append(f"Ranks not seen yet have room reserved: {_some(missing)}.")
    elif roster.workers:
        declared = [job.config.table(name) for name in job.catalog.by_name]
        used = set(map(id, declared))
        if unused := [name for name, table in job.config.tables.items() if id(table) not in used]:
            warnings.append(f"No worker has these tables of the config: {_some(unused)}.")
    if job.commands.stubborn:
        warnings.append(f"Eviction falls short in these tables: {_some(sorted(job.commands.stubborn))}.")
    if cramped := [t.name for t in rule.tables.values() if t.fixed_bytes > status.tables[t.name].share > 0]:
        warnings.append(f"The fixed bytes of these tables are more than their shares: {_some(cramped)}.")
    pressed: list[Host] = [host for host in roster.hosts.values() if pressure.shortfall(host, job.config) > 0]
    warnings += [f"Under pressure: {pressure.describe_pressure(host, job.config)}." for host in pressed[:5]]
    if status.bytes > status.ceiling and not job.config.observe:
        warnings.append(f"The tables are {format_size(status.bytes - status.ceiling)} over the ceiling.")
    return warnings


def _some(items: list[int] | list[str]) -> str:
    more = f" and {len(items) - 8:,} more" if len(items) > 8 else ""
    return ", ".join(map(str, items[:8])) + more
