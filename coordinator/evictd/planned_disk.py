"""Where a planned job's rows will be, what its disks must hold, and how long a step can wait for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evictd.config import Config
from evictd.offline_disk import disk_doubts, rows_at_shares
from evictd.planned_job import Blocks, PlannedJob, PlannedTable
from evictd_core.rule import Rule
from evictd_core.spill import MOST_DISK_USE


@dataclass(frozen=True, kw_only=True)
class SpilledTable:
    """Once the table has seen its `distinct_ids`, or else with both targets reached."""

    rows_in_memory: int | None
    """None if the size of a row in memory is not given."""
    rows_on_disk: int
    rows_dropped: int | None
    """None if `distinct_ids` is not given."""
    restored_each_step: int
    """If lookups are spread evenly over the IDs. Any skew makes it less."""
    disk_share: int
    index_bytes: int


@dataclass(frozen=True, kw_only=True)
class DiskPlan:
    target: int | None
    tables: dict[str, SpilledTable]
    rank_bytes: list[int]
    """What each rank's files take, with each table at its share of the disk."""
    host_bytes: list[int]
    wait_seconds_each_step: float
    """On the busiest host, if no restored row is cached or prefetched."""
    warnings: list[str]


def room_on_disk(job: PlannedJob, on_disk: Rule) -> dict[str, int]:
    """The most rows that each table that spills has on disk. With neither a target nor `distinct_ids`, none."""
    if on_disk.memory_target:
        return rows_at_shares(on_disk)
    return {table.name: table.distinct_ids or 0 for table in job.tables if table.name in on_disk.tables}


def plan_disk(
    config: Config,
    job: PlannedJob,
    on_disk: Rule,
    *,
    memory_target: int,
    shares: Mapping[str, int],
    index_bytes: Mapping[str, int],
    blocks: Mapping[str, Blocks],
    rank_rows_bytes: Sequence[int],
) -> DiskPlan:
    room = room_on_disk(job, on_disk)
    disk_shares, tables, reads = on_disk.shares(room), {}, [0.0] * job.hosts.count
    for table in (table for table in job.tables if table.name in room):
        own, name = config.tables[table.name], table.name
        fit = max(0, shares[name] - own.fixed_bytes) // own.row_bytes if own.row_bytes else None
        in_memory, spilled, dropped = _fates(table.distinct_ids, fit or 0, room[name])
        lookups = job.hosts.world_size * sum(f.batch_size * f.pooling_factor for f in table.features)
        restored = min(spilled, math.ceil(lookups * spilled / max(1, in_memory + spilled + dropped)))
        tables[name] = SpilledTable(
            rows_in_memory=None if fit is None else in_memory,
            rows_on_disk=spilled,
            rows_dropped=dropped if table.distinct_ids else None,
            restored_each_step=restored,
            disk_share=disk_shares[name],
            index_bytes=index_bytes[name],
        )
        for rank, part in _readers(table, blocks[name]):
            reads[rank // job.hosts.ranks_each] += restored * part
    files = [MOST_DISK_USE * size for size in rank_rows_bytes]
    return DiskPlan(
        target=config.disk_target,
        tables=tables,
        rank_bytes=files,
        host_bytes=[sum(files[rank] for rank in job.hosts.ranks_of(host)) for host in range(job.hosts.count)],
        wait_seconds_each_step=max(reads) / job.hosts.disk_reads,
        warnings=[*disk_doubts(on_disk, index_bytes, memory_target), *_gaps(config, room)],
    )


def _fates(distinct_ids: int | None, fit_in_memory: int, fit_on_disk: int) -> tuple[int, int, int]:
    """The rows in memory, on disk and dropped."""
    ids = distinct_ids or fit_in_memory + fit_on_disk
    in_memory = min(ids, fit_in_memory)
    spilled = min(ids - in_memory, fit_on_disk)
    return in_memory, spilled, ids - in_memory - spilled


def _readers(table: PlannedTable, blocks: Blocks) -> list[tuple[int, float]]:
    """Each piece's rank, and the part of the table's restored rows that it reads. Every copy reads for itself."""
    whole = table.sharding == "data_parallel"
    return [(rank, 1.0 if whole else 1 / len(block)) for block in blocks for rank in block]


def _gaps(config: Config, room: Mapping[str, int]) -> list[str]:
    if not room:
        return ["there is a disk_target, but no table has spill = true."]
    if config.disk_target or all(room.values()):
        return []
    return [
        "without a disk_target, spilled rows grow until the disks are nearly full, and their index takes ever "
        "more of the memory target. This plan counts none for a table without distinct_ids."
    ]
