"""Placing a job's tables on its ranks, and adding up what each rank and host will need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evictd.config import Config, load_config, offline_tables
from evictd.offline_disk import disk_rule, index_of
from evictd.planned_bounds import Bound, WorstCase
from evictd.planned_disk import DiskPlan, plan_disk, room_on_disk
from evictd.planned_job import Blocks, Hosts, PlannedJob, PlannedTable, read_planned_job
from evictd.planned_tier import Tier
from evictd_core import accounting
from evictd_core.accounting import StaticTable, cut_into_shards
from evictd_core.errors import InputError
from evictd_core.footprint import TierUse, usable
from evictd_core.rule import Rule, TableRule
from evictd_core.units import format_size


@dataclass(frozen=True, kw_only=True)
class Load:
    """The bytes in one tier of a rank or host, and what it may fill. Ranks share their host's DDR."""

    dynamic: int
    static: int
    dense: int
    kjt: int
    copies: int
    """Reserved for checkpoints of the dynamic tables."""
    usable: int

    @property
    def used(self) -> int:
        return self.dynamic + self.static + self.dense + self.kjt + self.copies

    @property
    def excess(self) -> int:
        return max(0, self.used - self.usable)


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The DDR of each rank and host at its worst, as `planned_bounds` has it."""

    ceiling: int
    row_skew: float
    ranks: list[Load]
    hosts: list[Load]
    hard_ranks: list[Load]
    hard_hosts: list[Load]
    disk: Bound | None
    """None unless tables spill, and something limits their rows on disk."""


@dataclass(frozen=True, kw_only=True)
class PlacedTable:
    table: PlannedTable
    ranks: list[int]
    """The rank of each shard, in TorchRec's order."""
    size: int
    """One replica's bytes: a dynamic table's share, or a static one's weights and optimizer state."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    hosts: Hosts
    memory_target: int
    checkpoint_copies: int
    tables: list[PlacedTable]
    rank_ddr: list[Load]
    rank_hbm: list[Load]
    """Empty on CPU hosts."""
    host_ddr: list[Load]
    disk: DiskPlan | None = None
    """None unless a table spills or there is a disk target."""
    bounds: Bounds | None = None
    """None under `observe`, which limits nothing."""

    def problems(self) -> list[str]:
        """What does not fit with each table at its share, and by how much."""
        tiers = (("host", "DDR", self.host_ddr), ("rank", "HBM", self.rank_hbm))
        problems = [
            f"{holder} {number} is {format_size(load.excess)} over: it needs {format_size(load.used)} "
            f"of {tier}, and {format_size(load.usable)} is usable"
            for holder, tier, loads in tiers
            for number, load in enumerate(loads)
            if load.excess
        ]
        if self.disk and (disk := self.hosts.disk):
            problems += [
                f"host {number} needs {format_size(needed)} of disk, and has {format_size(disk)}"
                for number, needed in enumerate(self.disk.host_bytes)
                if needed > disk
            ]
        starved = [placed.table.name for placed in self.tables if not placed.size]
        return problems + [f"nothing is left for the dynamic table {name!r}" for name in starved]

    def risks(self) -> list[str]:
        """What does not fit at the bound."""
        if not self.bounds:
            return ["observe = true limits nothing, so the tables have no bound"]
        risks = [
            f"host {number} may need {format_size(load.used)} of DDR, and {format_size(load.usable)} is usable"
            for number, load in enumerate(self.bounds.hosts)
            if load.excess
        ]
        if self.bounds.disk and (disk := self.hosts.disk):
            risks += [
                f"host {number} may need {format_size(needed)} of disk, and has {format_size(disk)}"
                for number, needed in enumerate(self.bounds.disk.hosts)
                if needed > disk
            ]
        return risks


def make_plan(path: str | Path) -> Plan:
    """Plan the job of a config file: with each dynamic table at its share, and at the worst."""
    config, job = load_config(path), read_planned_job(path)
    rules = offline_tables(config, path)
    for rule in rules:
        if not rule.evictable and not (rule.trigger_count and rule.row_bytes):
            raise InputError(
                f"{path}: tables.{rule.name}: is not evictable, so its size must be given; "
                "set trigger_count to the IDs that it will hold, and row_bytes"
            )
    target = _automatic_target(config, job) if config.memory_target == "auto" else config.memory_target
    on_disk = disk_rule(config, in_memory := Rule(rules, target), path)
    spilled = room_on_disk(job, on_disk)
    indexes = {table.name: _index(table, job.hosts) for table in job.tables if table.name in spilled}
    ids = {rule.name: rule.trigger_count or 0 for rule in rules}
    ids |= {index.name: spilled[name] for name, index in indexes.items()}
    shares = Rule([*rules, *indexes.values()], target).shares(ids)
    index_bytes = {name: shares.pop(index.name) for name, index in indexes.items()}
    # A table's index lies on the ranks that hold the table.
    held = {name: share + index_bytes.get(name, 0) for name, share in shares.items()}
    blocks = _place(job, held)
    plan = _add_up(config, job, target, held, blocks)
    if not config.observe:
        worst = WorstCase(config, job, blocks, in_memory, on_disk, indexes)
        plan = replace(plan, bounds=_bounds(plan, job, worst))
    if not (config.disk_target or spilled):
        return plan
    rows_bytes = (
        on_disk.shares(spilled)
        if config.disk_target
        else {name: table.bytes(spilled[name]) for name, table in on_disk.tables.items()}
    )
    disk = plan_disk(
        config,
        job,
        on_disk,
        memory_target=target,
        shares=shares,
        index_bytes=index_bytes,
        blocks=blocks,
        rank_rows_bytes=_dynamic_bytes(
            config, job, sum(rows_bytes.values()), dict.fromkeys(shares, 0) | rows_bytes, blocks
        ),
    )
    return replace(plan, tables=[replace(p, size=_size(p.table, shares)) for p in plan.tables], disk=disk)


def _bounds(plan: Plan, job: PlannedJob, worst: WorstCase) -> Bounds:
    def loads(at_shares: Sequence[Load], sizes: Sequence[int]) -> list[Load]:
        return [
            replace(load, dynamic=size, copies=size * plan.checkpoint_copies)
            for load, size in zip(at_shares, sizes, strict=True)
        ]

    bound, hard = worst.bound(), worst.hard_bound()
    return Bounds(
        ceiling=worst.ceiling,
        row_skew=job.row_skew,
        ranks=loads(plan.rank_ddr, bound.ranks),
        hosts=loads(plan.host_ddr, bound.hosts),
        hard_ranks=loads(plan.rank_ddr, hard.ranks),
        hard_hosts=loads(plan.host_ddr, hard.hosts),
        disk=worst.disk_bound(),
    )


def _index(table: PlannedTable, hosts: Hosts) -> TableRule:
    by_host = table.sharding in ("table_row_wise", "grid_shard")
    shards = hosts.world_size if table.sharding == "row_wise" else hosts.ranks_each if by_host else 1
    return index_of(table.name, shards=shards, blocks=table.block_count)


def _automatic_target(config: Config, job: PlannedJob) -> int:
    nothing = dict.fromkeys(config.tables, 0)
    empty = _add_up(config, job, 0, nothing, _place(job, nothing))
    replicated = any(table.rows is None and table.sharding == "data_parallel" for table in job.tables)
    replicas = [job.hosts.world_size if replicated else 1]
    return accounting.target_from_hosts(
        ((host.usable - host.used) // (1 + config.checkpoint_copies), replicas) for host in empty.host_ddr
    )


def _static_table(table: PlannedTable, rows: int, blocks: Blocks) -> StaticTable:
    return StaticTable(
        dim=table.dim,
        sharding=table.sharding,
        shards=cut_into_shards(table.sharding, rows, table.dim, blocks),
        features=table.features,
        kernel=table.kernel,
        optimizer=table.optimizer,
        element_bytes=table.element_bytes,
        cache_load_factor=table.cache_load_factor,
    )


def _size(table: PlannedTable, shares: Mapping[str, int]) -> int:
    if table.rows is None:
        return shares[table.name]
    whole = _static_table(table, table.rows, [[0]])
    return accounting.stored_bytes(whole, whole.shards[0])


def _place(job: PlannedJob, shares: Mapping[str, int]) -> dict[str, Blocks]:
    """Balance each tier by itself: what lies in HBM does not crowd what lies in DDR."""
    tiers: dict[bool, list[PlannedTable]] = {}
    for table in job.tables:
        in_hbm = bool(job.hosts.hbm and table.rows) and table.kernel not in accounting.HOST_KERNELS
        tiers.setdefault(in_hbm, []).append(table)
    placed: dict[str, Blocks] = {}
    for tables in tiers.values():
        placed |= Tier(job.hosts, {table.name: _size(table, shares) for table in tables}).place(tables)
    return placed


def _dynamic_bytes(
    config: Config, job: PlannedJob, target: int, shares: Mapping[str, int], blocks: Mapping[str, Blocks]
) -> list[int]:
    held = [0] * job.hosts.world_size
    for table in job.tables:
        if table.rows is None:
            ranks = [rank for block in blocks[table.name] for rank in block]
            each, odd = divmod(shares[table.name], 1 if table.sharding == "data_parallel" else len(ranks))
            for position, rank in enumerate(ranks):
                held[rank] += each + (position < odd)
    if config.scope == "rank":
        return [target // job.hosts.world_size if size else 0 for size in held]
    return held


def _add_up(
    config: Config, job: PlannedJob, target: int, shares: Mapping[str, int], blocks: Mapping[str, Blocks]
) -> Plan:
    hosts = job.hosts
    footprints = accounting.rank_footprints(
        (_static_table(table, table.rows, blocks[table.name]) for table in job.tables if table.rows),
        world_size=hosts.world_size,
        dense=job.dense_bytes,
        kjt=accounting.kjt_bytes(feature for table in job.tables for feature in table.features),
        hbm_total=hosts.hbm,
    )
    dynamic = _dynamic_bytes(config, job, target, shares, blocks)
    if config.memory_target == "auto":
        # The target is the sum over all hosts. Host pressure holds each to its own part.
        for ranks in map(hosts.ranks_of, range(hosts.count)):
            left = usable(hosts.ddr, config.reserved) - sum(footprints[rank].ddr.total for rank in ranks)
            left //= 1 + config.checkpoint_copies
            held = sum(dynamic[rank] for rank in ranks)
            for rank in ranks:
                dynamic[rank] = min(dynamic[rank], dynamic[rank] * max(0, left) // max(1, held))

    def load(total: int, dynamic: int, uses: Sequence[TierUse]) -> Load:
        return Load(
            dynamic=dynamic,
            static=sum(use.static for use in uses),
            dense=sum(use.dense for use in uses),
            kjt=sum(use.kjt for use in uses),
            copies=dynamic * config.checkpoint_copies,
            usable=usable(total, config.reserved),
        )

    def ddr(ranks: Sequence[int]) -> Load:
        return load(hosts.ddr, sum(dynamic[r] for r in ranks), [footprints[r].ddr for r in ranks])

    return Plan(
        hosts=hosts,
        memory_target=target,
        checkpoint_copies=config.checkpoint_copies,
        tables=[
            PlacedTable(
                table=table,
                ranks=[rank for block in blocks[table.name] for rank in block],
                size=_size(table, shares),
            )
            for table in job.tables
        ],
        rank_ddr=[ddr([rank]) for rank in range(hosts.world_size)],
        rank_hbm=[load(hosts.hbm, 0, [footprint.hbm]) for footprint in footprints if hosts.hbm],
        host_ddr=[ddr(hosts.ranks_of(host)) for host in range(hosts.count)],
    )
