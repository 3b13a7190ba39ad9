"""One run of a replay: batches of IDs through real tables, under a real coordinator's budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import add, mul
from pathlib import Path
from typing import Literal

import torch

from evictd.config import Config, TableConfig
from evictd.trials.fates import disk_figures
from evictd.trials.hashing import Ids
from evictd.trials.replay.local_job import LocalJob
from evictd.trials.replay.options import DEFAULT_DTYPE, DEFAULT_OPTIMIZER
from evictd.trials.replay.results import DiskResult, Run, SpillResult, TableResult, Unlimited
from evictd.trials.replay.tables import ReplayTBE
from evictd.trials.spilling import trial_spill
from evictd.trials.timeline import Timeline
from evictd_core.tables import TableSpec
from evictd_worker import Table
from evictd_worker.tables.config import Policy
from evictd_worker.tables.optimizers import Method

DEFAULT_TBE = "tbe"

Batch = Mapping[str, Ids]
Split = Literal["thresholds", "adaptive"]


def replay(
    batches: Iterable[Batch],
    dims: Mapping[str, int],
    memory_target: int,
    *,
    trigger_counts: Mapping[str, int] | None = None,
    split: Split = "thresholds",
    policy: Policy = "blend",
    optimizer: Method = DEFAULT_OPTIMIZER,
    dtypes: Mapping[str, str] | None = None,
    settings: Config | None = None,
    seed: int = 0,
    spill: Path | None = None,
) -> Run:
    """Look up each batch of IDs, by table, as a training step would.

    Args:
        batches: int64 arrays by table. A batch may leave tables out.
        dims: The tables, and the width of each.
        memory_target: The budget in bytes.
        trigger_counts: For every table or for none, which gives equal shares. They override `settings`.
        split: As in the config.
        policy: The eviction policy of every table.
        optimizer: The job's, whose state is part of each row.
        dtypes: How each table stores its weights, by torch's names. By default as float32.
        settings: The rest of the config. Tables share one TBE unless it gives them a `tbe`.
        seed: For the tables' hashing and sampling.
        spill: A folder for the evicted rows: of the tables that `settings` say spill, or of all if they name none.
    """
    config = _config(settings or Config(memory_target="auto"), memory_target, split, trigger_counts or {})
    dtypes = {name: (dtypes or {}).get(name, DEFAULT_DTYPE) for name in dims}
    tbes = _tbes(dims, dtypes, config, policy, optimizer, seed, spill)
    job = LocalJob(tbes, config)
    specs = job.declaration.specs
    names = [spec.name for spec in specs]
    fixed_bytes, row_bytes = [spec.fixed_bytes for spec in specs], [spec.row_bytes for spec in specs]
    timeline, most_ids, trims = Timeline(), [0] * len(specs), dict.fromkeys(names, 0)
    for batch in batches:
        for tbe in tbes:
            tbe.look_up(batch)
        counts = job.stores.counts()
        timeline.add(dict(zip(names, map(add, fixed_bytes, map(mul, counts, row_bytes)), strict=True)))
        most_ids = list(map(max, most_ids, counts))
        job.step()
        if (left := job.stores.counts()) != counts:
            for name, before, after in zip(names, counts, left, strict=True):
                trims[name] += after < before

    status, stats = job.status(), job.stores.stats()
    results = {
        spec.name: TableResult(
            tbe=status.tables[spec.name].tbe,
            lookups=stats[spec.name].lookups,
            misses=stats[spec.name].misses,
            evictions=trims[spec.name],
            evicted_ids=sum(stats[spec.name].age_buckets),
            returns=stats[spec.name].returns,
            turned_away=stats[spec.name].turned_away,
            peak_bytes=spec.fixed_bytes + most * spec.row_bytes if timeline.steps else 0,
            ids=status.tables[spec.name].ids,
            share=status.tables[spec.name].share,
            dtype=dtypes[spec.name],
            row_bytes=spec.row_bytes,
            fixed_bytes=spec.fixed_bytes,
        )
        for spec, most in zip(specs, most_ids, strict=True)
        if not spec.spill_of
    }
    return Run(
        config=config,
        memory_target=memory_target,
        policy=policy,
        optimizer=optimizer,
        peak_bytes=timeline.peak,
        tables={name: results[name] for name in dims},
        timeline=timeline.samples(),
        warnings=tuple(status.warnings),
        disk=_disk_result(tbes, specs) if spill else None,
    )


def _disk_result(tbes: Sequence[ReplayTBE], specs: Sequence[TableSpec]) -> DiskResult:
    disks = [tbe.disk_stats() for tbe in tbes]
    row_bytes = {spec.spill_of: spec.disk_row_bytes for spec in specs}
    return DiskResult(
        tables={
            name: SpillResult(**own, row_bytes=row_bytes[name])
            for tbe in tbes
            for name, own in disk_figures(tbe).items()
        },
        wait_seconds=sum(disk.wait_seconds for disk in disks),
        written_bytes=sum(disk.written_bytes for disk in disks),
    )


def replay_unlimited(
    batches: Iterable[Batch],
    dims: Mapping[str, int],
    *,
    optimizer: Method = DEFAULT_OPTIMIZER,
    dtypes: Mapping[str, str] | None = None,
) -> Unlimited:
    """The same lookups with no agent. Memory grows with the log's distinct IDs."""
    tables = [Table(name, dim, dtype=_dtype(dtypes or {}, name)) for name, dim in dims.items()]
    tbe = ReplayTBE(DEFAULT_TBE, tables, optimizer=optimizer)
    tbe.stop_tracking()
    for batch in batches:
        tbe.look_up(batch)
    stats = tbe.stats().values()
    misses, lookups = sum(table.misses for table in stats), sum(table.lookups for table in stats)
    return Unlimited(peak_bytes=tbe.nbytes, miss_rate=misses / max(1, lookups))


def _dtype(dtypes: Mapping[str, str], table: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtypes.get(table, DEFAULT_DTYPE))
    return dtype


def _config(settings: Config, memory_target: int, split: Split, trigger_counts: Mapping[str, int]) -> Config:
    overridden = {
        name: replace(settings.table(name) or TableConfig(), trigger_count=count, keep_count=None)
        for name, count in trigger_counts.items()
    }
    return replace(
        settings,
        memory_target=memory_target,
        ceiling=settings.ceiling and max(memory_target + 1, settings.ceiling_for(memory_target)),
        split=split,
        observe=False,
        tables={**settings.tables, **overridden},
    )


def _tbes(
    dims: Mapping[str, int],
    dtypes: Mapping[str, str],
    config: Config,
    policy: Policy,
    optimizer: Method,
    seed: int,
    spill: Path | None,
) -> list[ReplayTBE]:
    all_spill = not any(table.spill for table in config.tables.values())
    groups: dict[str, list[Table]] = {}
    for name, dim in dims.items():
        configured = config.table(name) or TableConfig()
        table = Table(
            name,
            dim,
            dtype=_dtype(dtypes, name),
            policy=policy,
            evictable=configured.evictable,
            spill=all_spill or configured.spill,
        )
        groups.setdefault(configured.tbe or DEFAULT_TBE, []).append(table)
    tbes = [
        ReplayTBE(name, tables, optimizer=optimizer, seed=seed, spill=spill and trial_spill(spill))
        for name, tables in groups.items()
    ]
    if config.split != "adaptive":  # Curves would only make advice, which a replay does not show.
        for tbe in tbes:
            tbe.stop_tracking()
    return tbes
