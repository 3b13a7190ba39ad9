"""An operator's eviction."""

import numpy as np

from evictd.job.job import Job
from evictd.job.refusals import Code, Refusal, conflict
from evictd_core.division import apportion
from evictd_core.rule import Reason, Rule, TableRule
from evictd_proto.v1 import operator_pb2 as operator


def evict(job: Job, request: operator.EvictRequest, now: float) -> operator.EvictResponse:
    job.advance(now)
    budget = job.budget
    rule, ids = budget.rule(), budget.totals()
    tables = _tables_named(request, rule)
    if budget.config.observe and not request.dry_run:
        raise conflict("the daemon is only observing, and commands nothing")

    if request.HasField("keep"):
        limit = request.keep
        keep = apportion(min(limit, sum(ids.values())), {table.name: ids[table.name] for table in tables})
    elif budget.held_back or budget.exhausted:
        raise conflict(f"{budget.halt}, so there is no keep limit to go by; give --keep")
    else:
        shares = rule.shares(ids)
        limits = (rule.keep_limit(table, shares[table.name]) for table in tables)
        limit = sum(ids[t.name] if own is None else own for t, own in zip(tables, limits, strict=True))
        keep = rule.trim(tables, ids, shares)

    over = [job.catalog.by_name[name] for name, count in keep.items() if ids[name] > count]
    busy = any(map(job.commands.is_busy, over))
    orders = [job.commands.divide(t, keep[t.name], np.arange(t.definition.shards), now) for t in over]
    decision = operator.Decision(
        tbe=tables[0].tbe,
        reasons=[Reason.MANUAL],
        cause="an operator asked",
        counts={table.name: ids[table.name] for table in rule.tbes[tables[0].tbe]},
    )
    if job.commands.decide(decision, orders, now, dry_run=request.dry_run):
        return operator.EvictResponse(decision=decision, busy=busy)
    if over:
        return operator.EvictResponse(
            why_not="its shards have yet to carry out an earlier command", busy=busy
        )
    held = sum(ids[table.name] for table in tables)
    return operator.EvictResponse(why_not=f"it holds {held:,} IDs, and may keep {limit:,}")


def _tables_named(request: operator.EvictRequest, rule: Rule) -> list[TableRule]:
    if not request.HasField("table"):
        if request.tbe not in rule.tbes:
            raise _not_found("TBE with evictable tables", request.tbe, list(rule.tbes))
        return rule.tbes[request.tbe]
    if request.table not in rule.tables:
        raise _not_found("table", request.table, list(rule.tables))
    if not rule.tables[request.table].evictable:
        raise conflict(f"table {request.table!r} is not evictable")
    return [rule.tables[request.table]]


def _not_found(kind: str, name: str, names: list[str]) -> Refusal:
    known = ", ".join(map(repr, sorted(names)[:20])) + (", ..." if len(names) > 20 else "")
    return Refusal(Code.NOT_FOUND, f"there is no {kind} named {name[:256]!r}; the job has {known or 'none'}")
