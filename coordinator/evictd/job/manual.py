"""An operator's eviction."""

import numpy as np

from evictd.job.job import Job
from evictd.job.names import no_table, no_tbe
from evictd.job.refusals import conflict
from evictd_core.division import apportion
from evictd_core.rule import Reason, Rule, TableRule
from evictd_proto.v1 import operator_pb2 as operator


def evict(job: Job, request: operator.EvictRequest, now: float) -> operator.EvictResponse:
    job.advance(now)
    budget, subject = job.budget, request.WhichOneof("subject") or "tbe"
    on_disk = subject.startswith("spilled_")
    tier, by_name = (job.disk_budget, job.catalog.stand_ins) if on_disk else (budget, job.catalog.by_name)
    rule, ids = tier.rule(), tier.totals()
    if subject.endswith("tbe"):
        tables = _tables_of(getattr(request, subject), rule, job, on_disk=on_disk)
    else:
        tables = [_table_named(getattr(request, subject), job, on_disk=on_disk)]
    if budget.config.observe and not request.dry_run:
        raise conflict("the daemon is only observing, and commands nothing")

    if request.HasField("keep"):
        limit = request.keep
        keep = apportion(min(limit, sum(ids.values())), {table.name: ids[table.name] for table in tables})
    elif obstacle := _why_no_disk_limit(job) if on_disk else budget.halt:
        raise conflict(f"{obstacle}, so there is no keep limit to go by; give --keep")
    else:
        shares = rule.shares(ids)
        limits = (rule.keep_limit(table, shares[table.name]) for table in tables)
        limit = sum(ids[t.name] if own is None else own for t, own in zip(tables, limits, strict=True))
        keep = rule.trim(tables, ids, shares)

    over = [by_name[name] for name, count in keep.items() if ids[name] > count]
    busy = any(map(job.commands.is_busy, over))
    orders = [job.commands.divide(t, keep[t.shown_name], np.arange(t.definition.shards), now) for t in over]
    decision = operator.Decision(
        tbe=tables[0].tbe,
        reasons=[Reason.MANUAL],
        cause="an operator asked",
        counts={table.name: ids[table.name] for table in rule.tbes[tables[0].tbe]},
        on_disk=on_disk,
    )
    if job.commands.decide(decision, orders, now, dry_run=request.dry_run):
        return operator.EvictResponse(decision=decision, busy=busy)
    if over:
        return operator.EvictResponse(
            why_not="its shards have yet to carry out an earlier command", busy=busy
        )
    held = sum(ids[table.name] for table in tables)
    return operator.EvictResponse(
        why_not=f"it holds {held:,} IDs{' on disk' * on_disk}, and may keep {limit:,}"
    )


def _why_no_disk_limit(job: Job) -> str:
    if not job.disk_budget.target:
        return "there is no disk_target"
    return "the daemon's settings are held back" if job.disk_budget.held_back or job.budget.held_back else ""


def _tables_of(tbe: str, rule: Rule, job: Job, *, on_disk: bool) -> list[TableRule]:
    if tbe not in rule.tbes:
        kind = "TBE with tables that spill" if on_disk else "TBE with evictable tables"
        raise no_tbe(kind, tbe, rule.tbes, job.catalog)
    return rule.tbes[tbe]


def _table_named(name: str, job: Job, *, on_disk: bool) -> TableRule:
    names = [name for name in job.budget.rule().tables if not job.catalog.by_name[name].is_stand_in]
    if name not in names:
        raise no_table(name, names, job.catalog, for_a_tbe="give it with --tbe, or name one of its tables")
    table = (job.disk_budget if on_disk else job.budget).rule().tables.get(name)
    if table is None:
        raise conflict(f"table {name!r} does not spill")
    if not table.evictable:
        raise conflict(f"table {name!r} is not evictable")
    return table
