"""Incidents of real tables and their real files. Only the size and the speed of the disk are made up."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from evictd.config import Config
from evictd.trials.replay.local_job import LocalJob
from evictd_worker import DynamicTBE, Spill, Table
from evictd_worker.tables.spill.disk import reading
from tests.runbook.stage import InMemory, command, counts, incident, setting
from tests.support.disks import disk_of, finish_merging, run_files

ROW_BYTES = DynamicTBE("tbe", [Table("t", 4)]).table_specs()[0].row_bytes


class Training(InMemory):
    """Each step looks up 256 of `universe` IDs in table `t`. The table `idle` has an equal share, and no use for it.

    There is memory for so many `rows`. The two tables are in one TBE only if they are `together`.
    """

    def __init__(self, universe, rows, trigger_count=10**6, *, together=False, spills=False, **settings):
        super().__init__(None, self.train)
        self.universe, self.together, self.spills = universe, together, spills
        self.tables = [Table(name, 4, trigger_count=trigger_count) for name in ("t", "idle")]
        self.config, self.rng = Config(memory_target=rows * ROW_BYTES, **settings), np.random.default_rng(0)
        self.before_lookup = lambda ids: None
        self.start()
        self.work()

    def start(self, checkpoint=None):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        spill = Spill(self.folder, min_free=0) if self.spills else None
        self.tbe = DynamicTBE("tbe", self.tables[: 1 + self.together], spill=spill)
        if checkpoint:
            self.tbe.load_state_dict(checkpoint)
        others = [] if self.together else [DynamicTBE("other", self.tables[1:])]
        self.local = LocalJob([self.tbe, *others], self.config)
        self.job = self.local._job

    def train(self):
        ids = torch.from_numpy(self.rng.integers(self.universe, size=256))
        self.before_lookup(ids)
        self.tbe({"t": ids} | ({"idle": ids % 10} if self.together else {}))
        self.local.step()
        if self.spills:
            finish_merging(self.tbe)


@incident(
    "EvictdThrashing",
    {
        'set `split = "adaptive"`': setting(split="adaptive"),
        "raise the table's `trigger_count`": counts("t", trigger_count=20_000),
    },
)
def a_trigger_count_under_the_working_set():
    """So small that it forgets most evicted IDs before they return."""
    stage = Training(15_000, 40_000, trigger_count=5000, together=True)
    stage.settling = 30
    for _ in range(stage.settling):
        stage.work()
    return stage


@incident(
    "EvictdThrashing",
    {'set `split = "adaptive"`': setting(split="adaptive"), "raise the target": command("set-target 1MB")},
)
def a_share_under_the_working_set():
    stage = Training(1500, 2400)
    stage.settling = 8
    return stage


def restart_from_the_checkpoint(stage):
    stage.start(stage.checkpoint)
    assert stage.tbe.counts()["t"] + stage.tbe.spilled_counts()["t"] == stage.saved_rows


def leave_the_files_alone(stage):
    stage.spoilt = None
    stage.tbe({"t": torch.arange(stage.universe)})  # old damage comes to light only as its rows are read


@incident(
    "EvictdDiskLosesRows",
    {
        "stop what touches the spill folder": leave_the_files_alone,
        "restart with another folder": Training.start,
        "restart from an earlier checkpoint": restart_from_the_checkpoint,
    },
)
def something_that_overwrites_the_files():
    stage = Training(1500, 1600, spills=True)
    stage.checkpoint, stage.spoilt = stage.tbe.state_dict(), stage.folder
    stage.saved_rows = stage.tbe.counts()["t"] + stage.tbe.spilled_counts()["t"]

    def overwrite(_):
        for path in run_files(stage.spoilt) if stage.spoilt else ():
            with path.open("r+b") as file:
                file.seek(path.stat().st_size // 2)
                file.write(bytes(1000))

    stage.before_lookup, stage.settling = overwrite, 2
    return stage


@incident(
    "EvictdDiskFailing",
    {
        "free space on it": lambda stage: setattr(stage, "disk_size", 10**9),
        "set a `disk_target` that fits": setting(disk_target=60_000),
        "run `evictd evict TABLE --spilled --keep N`": command("evict t --spilled --keep 100"),
        "restart with another folder": Training.start,
    },
)
@incident("EvictdDiskLosesRows", {"raise the target": command("set-target 100MB")})
def a_full_disk():
    stage = Training(2**40, 2000, spills=True)
    stage.disk_size, small = 600_000, stage.folder

    def usage(_):
        size, used = stage.disk_size if stage.folder == small else 10**9, disk_of(stage.tbe).file_bytes
        return size, used, size - used

    stage.enter_context(mock.patch("shutil.disk_usage", usage))
    for _ in range(3):
        stage.work()
    stage.steps, stage.settling = 4, 4
    return stage


def prefetch(stage):
    def ahead(ids):
        stage.tbe.prefetch({"t": ids})
        disk_of(stage.tbe)._prefetcher.submit(tuple).result(30)

    stage.before_lookup = ahead


@incident(
    "EvictdStepsWaitForDisk",
    {
        "stop what else uses its disk": lambda stage: setattr(stage, "read_seconds", 1e-5),
        "raise the target": command("set-target 100MB"),
        "raise the table's `trigger_count`": counts("t", trigger_count=10**7),
        "call `prefetch`": prefetch,
    },
)
def a_slow_disk():
    stage, cached = Training(1500, 2400, spills=True), set()
    disk, tier = disk_of(stage.tbe), stage.tbe.disk_tiers()[0]
    read, stats = disk.read, type(tier).disk_stats
    stage.read_seconds, stage.waited = 2e-3, 0.0

    def slowly(places):
        reads = set(disk._runs.reads(places, np.zeros(len(places), np.int64))[["file", "offset"]].tolist())
        stage.waited += len(reads - cached) * stage.read_seconds
        cached.clear()
        return read(places)

    def advise(reads):
        cached.update(reads[["file", "offset"]].tolist())

    def with_waits(own):
        return replace(stats(own), wait_seconds=stage.waited)

    for patch in (
        (disk, "read", slowly),
        (reading, "advise", advise),
        (type(tier), "disk_stats", with_waits),
    ):
        stage.enter_context(mock.patch.object(*patch))
    return stage
