"""Incidents that need only counts, and no rows."""

import random
from contextlib import suppress
from unittest import mock

from evictd.config import TableConfig
from evictd_core.errors import InputError
from evictd_core.footprint import Footprint, TierUse
from evictd_core.spill import spilled_name
from evictd_core.tables import TableStats
from tests.runbook.stage import InMemory, command, counts, incident, setting
from tests.support.counting import spec
from tests.support.rig import Rig, Trainer
from tests.support.spilling import with_stand_ins

MB = 10**6
ONE = {"tbe": [spec("t")]}
TWO = {"a": [spec("t", 10**6)], "b": [spec("u", 10**6)]}
SPILLING = {"tbe": with_stand_ins([spec("t")], "t")}


class Job(InMemory):
    """Rank 0 gets `new` IDs at each step."""

    def __init__(self, rig, tbes=ONE, ids=None, new=None, **declared):
        super().__init__(rig, lambda: self.trainer.step(**self.new))
        self.new, self.trainer = new or {}, rig.join(0, tbes, ids, **declared)

    def restart(self, tbes, **declared):
        ids = self.trainer.ids
        self.trainer.leave()
        self.trainer = self.job.join(0, tbes, ids, **declared)


# Ranks


@incident("EvictdNeverReached", {"wait": lambda stage: stage.job.join(0, ONE)})
def still_starting():
    return InMemory(Rig())


@incident(
    "EvictdWorkerMissing",
    {"wait": lambda job: job.job.join(1, ONE), "run `evictd remove-rank RANK`": command("remove-rank 1")},
)
def one_rank_of_two():
    return Job(Rig(world_size=2))


@incident(
    "EvictdWorkerSilent",
    {
        "mend its connection": lambda job: job.other.connect(),
        "restart it": lambda job: job.job.join(1, ONE),
        "run `evictd remove-rank RANK`": command("remove-rank 1"),
    },
)
def a_rank_cut_off():
    job = Job(Rig(world_size=2))
    job.other = job.job.join(1, ONE)
    job.other.disconnect()
    return job


class Refused(Job):
    """A second process, which calls again until it is let in."""

    def __init__(self, **caller):
        super().__init__(Rig(world_size=2))
        self.call(**caller)

    def call(self, rig=None, tbes=ONE, **declared):
        self.caller = Trainer(rig or self.job, tbes, {}, **{"rank": 1, "world_size": 2} | declared)

    def work(self):
        if self.caller and not self.caller.machine.answered:
            self.caller.machine.disconnect()
            with suppress(InputError):
                self.caller.connect()
        super().work()


def admitted(**caller):
    def cure(job):
        job.call(**caller)
        job.caller.connect()
        assert job.caller.machine.answered

    return cure


@incident("EvictdWorkersRefused", {"give it its own daemon": lambda job: admitted(rig=Rig(), job="b")(job)})
def another_job():
    return Refused(job="b")


@incident("EvictdWorkersRefused", {"restart the odd one with matching settings": admitted()})
def another_world_size():
    return Refused(world_size=3)


@incident("EvictdWorkersRefused", {"stop the stray one": lambda job: setattr(job, "caller", None)})
def a_rank_claimed_twice():
    return Refused(rank=0)


@incident("EvictdWorkersRefused", {"upgrade the daemon": lambda job: job.close() or admitted()(job)})
def an_old_daemon():
    job = Refused()
    job.enter_context(mock.patch("evictd.job.checks.PROTOCOL", 0))
    return job


@incident("EvictdWorkersRefused", {"bring the trainer within it": admitted()})
def rows_too_large():
    return Refused(tbes={"tbe": [spec("t", row_bytes=2**25)]})


# The target


@incident("EvictdOverTarget", {"run `evictd resume`": command("resume")})
@incident("EvictdOverrideForgotten", {"run `evictd clear-overrides`": command("clear-overrides")})
def paused():
    job = Job(Rig(MB), ids={"t": 9900}, new={"t": 20})
    job.run("pause")
    return job


@incident(
    "EvictdOverTarget",
    {"get the stuck rank to call `agent.step()`": lambda job: setattr(job, "step", job.trainer.step)},
)
def a_rank_that_does_not_step():
    job = Job(Rig(MB), ids={"t": 10_500})
    job.step = lambda: None
    return job


@incident("EvictdOverTarget", {"shorten `cooldown`": setting(cooldown=0)})
def a_long_cooldown():
    job = Job(Rig(MB, cooldown=15), ids={"t": 10_500}, new={"t": 20})
    for _ in range(6):
        job.work()
    job.settling = 8
    return job


@incident(
    "EvictdOverTarget",
    {
        "lower `keep_count`": counts("t", trigger_count=10**6, keep_count=500_000),
        "raise the target": command("set-target 4MB"),
    },
)
def ids_that_arrive_as_fast_as_they_go():
    rig, tables = Rig(MB, ceiling=2 * MB, world_size=8), {"tbe": [spec("t", 10**6, keep_count=990_000)]}
    trainers = [rig.join(rank, tables, {"t": 1250}) for rank in range(8)]
    whose_turn = random.Random(0).choice
    return InMemory(rig, lambda: whose_turn(trainers).step(t=100))


@incident(
    "EvictdSettingsHeldBack",
    {
        "mend the config": setting(memory_target=20 * MB),
        "run `evictd set-target SIZE`": command("set-target 20MB"),
        "run `evictd set-target SIZE --force`": command("set-target 20000 --force"),
    },
)
def a_target_without_its_unit():
    return Job(Rig(20_000), ids={"t": 100_000})


@incident("EvictdSettingsHeldBack", {"run `evictd evict TABLE --keep N`": command("evict t --keep 1000")})
def a_tiny_count():
    return Job(Rig(tables={"t": TableConfig(trigger_count=200)}), TWO, {"t": 100_000})


@incident(
    "EvictdTargetExhausted EvictdTableAtFloor",
    {
        "raise the target": command("set-target 2MB"),
        "restart with one more table evictable": lambda job: job.restart({"tbe": [spec("t"), spec("u")]}),
    },
)
def a_large_table_that_is_not_evictable():
    return Job(Rig(MB), {"tbe": [spec("t"), spec("u", evictable=False)]}, {"t": 100, "u": 10_100})


@incident(
    "EvictdTargetExhausted EvictdTableAtFloor",
    {
        "set or lower `disk_target`": setting(disk_target=10 * MB),
        "raise the target": command("set-target 2MB"),
    },
)
def a_large_index():
    return Job(Rig(MB), SPILLING, {"t": 100, spilled_name("t"): 260_000})


@incident(
    "EvictdTableAtFloor",
    {
        "raise the table's `trigger_count`": counts("t", trigger_count=3 * 10**6),
        "raise the target": command("set-target 2MB"),
    },
)
def large_fixed_bytes():
    return Job(Rig(MB), TWO | {"a": [spec("t", 10**6, fixed_bytes=490_000)]})


@incident(
    "EvictdEvictionFreesNothing",
    {
        "raise the table's `trigger_count`": counts("t", trigger_count=3 * 10**6),
        "raise the target": command("set-target 2MB"),
    },
)
def pinned_rows():
    job = Job(Rig(MB), TWO, {"t": 6000})
    job.trainer.tables[0].pinned["t"], job.steps = 6000, 30
    return job


@incident("EvictdEvictionFreesNothing", {"mend the store's `evict()`": lambda job: job.close()})
def an_evict_that_raises():
    job = Job(Rig(MB), TWO, {"t": 6000})
    job.enter_context(mock.patch.object(job.trainer.tables[0], "evict", side_effect=RuntimeError))
    job.steps, job.settling = 30, 6
    return job


@incident(
    "EvictdIdsTurnedAway",
    {
        "raise the target": command("set-target 10MB"),
        "raise the table's `trigger_count`": counts("t", trigger_count=2 * 10**6),
    },
)
def steps_too_large_for_the_table():
    tables = {"a": [spec("t", 10**5)], "b": [spec("u", 10**6)]}
    return Job(Rig(MB), tables, {"t": 800, "u": 9000}, {"t": 1500, "u": 50})


@incident(
    "EvictdIdsTurnedAway", {"run `evictd set-target --ceiling SIZE`": command("set-target --ceiling 2MB")}
)
def bursts():
    job = Job(Rig(MB), ids={"t": 9000})
    job.step = lambda: [job.trainer.step(t=new) for new in (6000, *[1] * 9)]
    job.steps = 1
    return job


@incident(
    "EvictdDiskTargetHeldBack",
    {
        "mend the config": setting(disk_target=10 * MB),
        "run `evictd evict TABLE --spilled --keep N`": command("evict t --spilled --keep 5000"),
    },
)
def a_disk_target_without_its_unit():
    return Job(Rig(disk_target=10_000), SPILLING, {spilled_name("t"): 100_000})


@incident("EvictdStatisticsDropped", {"mend its statistics": lambda job: job.close()})
def statistics_that_make_no_sense():
    job = Job(Rig(), new={"t": 1})
    job.enter_context(
        mock.patch.object(job.trainer.tables[0], "stats", return_value={"t": TableStats(lookups=-1)})
    )
    return job


# Hosts


class OnHost(Job):
    """A host of 100 MB, with rows of 100 bytes."""

    def __init__(self, rig, rows, neighbour=0, **declared):
        self.total, self.neighbour, self.trainer = 100 * MB, neighbour, None
        super().__init__(rig, ONE, {"t": rows}, host_memory=self.memory, **declared)

    def memory(self):
        tables = self.trainer.tables[0] if self.trainer else None
        return self.total, max(
            0, self.total - self.neighbour - (tables.nbytes + tables.alive if tables else 0)
        )


def stop_the_neighbour(job):
    job.neighbour = 0


@incident(
    "EvictdHostNearLimit",
    {
        "lower the target": command("set-target 60MB"),
        "run `evictd evict TABLE --keep N`": command("evict t --keep 500000"),
    },
)
def large_tables():
    return OnHost(Rig(84 * MB), 830_000)


@incident("EvictdHostNearLimit", {"stop what else takes the memory": stop_the_neighbour})
@incident(
    "EvictdHostPressureIncurable",
    {
        "stop what else takes the memory": stop_the_neighbour,
        "move to a larger host": lambda job: setattr(job, "total", 200 * MB),
        "run `evictd evict TABLE --keep N`": command("evict t --keep 5000"),
    },
)
def a_greedy_neighbour():
    job = OnHost(Rig(50 * MB), 50_000, neighbour=94 * MB)
    job.job.wait(8)
    return job


@incident("EvictdHostNearLimit", {"set `checkpoint_copies`": setting(checkpoint_copies=1)})
def a_checkpoint_that_doubles_the_tables():
    job = OnHost(Rig("auto"), 490_000)

    def step():
        job.trainer.tables[0].alive = 0
        job.trainer.tables[0].copy()
        job.trainer.step()

    job.step = step
    return job


def on_a_gpu(inputs):
    return Footprint(hbm=TierUse(dense=40 * MB, kjt=inputs), hbm_total=100 * MB)


@incident(
    "EvictdHostNearLimit",
    {
        "restart with a smaller batch or another sharding": lambda job: job.restart(
            ONE, footprint=on_a_gpu(20 * MB)
        )
    },
)
def a_full_gpu():
    return Job(Rig(), footprint=on_a_gpu(44 * MB))
