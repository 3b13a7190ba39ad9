"""The plan's bounds, against the real state machines under the growth that is worst for one rank or host."""

import random
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

from evictd.config import load_config
from evictd.planned_job import read_planned_job
from evictd.planning import make_plan
from evictd_core.accounting import SHARDING_TYPES
from evictd_core.footprint import usable
from evictd_core.spill import MOST_DISK_USE, spilled_spec
from evictd_core.summaries import MissCurve
from evictd_core.tables import Placement
from evictd_worker.agent.machine import Agree
from tests.support.counting import spec
from tests.support.rig import Rig

TARGET = 20_000_000
OVERHEAD = 40  # of the made-up rows here, in each column block


class Job:
    """The job of a config file, sharded as its plan says, with each rank's and host's peak."""

    def __init__(self, path, text):
        path.write_text(text)
        self.plan, self.config, self.hosts = make_plan(path), load_config(path), read_planned_job(path).hosts
        self.skew, self.gap = self.plan.bounds.row_skew, self.plan.bounds.ceiling - self.plan.memory_target
        settings = asdict(self.config) | {"tables": self.config.tables}
        self.rig = Rig(settings.pop("memory_target"), world_size=self.hosts.world_size, **settings)
        self.specs = {placed.table.name: self._specs(placed) for placed in self.plan.tables}
        self.holders = [[rank] for rank in range(self.hosts.world_size)]
        self.holders += map(self.hosts.ranks_of, range(self.hosts.count))
        self.peaks, self.disk_peaks = np.zeros((2, len(self.holders)), np.int64)

    def _specs(self, placed):
        """The table as each of its ranks declares it."""
        table, own, ranks = placed.table, self.config.tables[placed.table.name], placed.ranks
        replicas = len(ranks) if table.sharding == "data_parallel" else 1
        shards = len(ranks) // table.block_count // replicas
        held, specs = Counter(ranks), {}
        for rank, blocks in held.items():
            shard = rank % shards
            copies = sorted(other for other in held if other % shards == shard)
            axis = "replica" if replicas > 1 else "block"
            place = {axis: copies.index(rank), f"{axis}s": len(copies), "copy_ranks": tuple(copies)}
            weights = (own.row_bytes or 200) - OVERHEAD * (len(copies) // replicas)
            specs[rank] = spec(
                table.name,
                row_bytes=weights * blocks // table.block_count + OVERHEAD,
                fixed_bytes=own.fixed_bytes,
                evictable=own.evictable,
                placement=Placement(shard=shard, shards=shards, **place),
            )
        return specs

    def start(self, sizes=None, favoured=()):
        """With tables of these sizes, as from a checkpoint."""
        ids = {name: self.new_ids(name, size, favoured) for name, size in (sizes or {}).items()}
        self.trainers = [
            self._join(rank, {name: own.get(rank, 0) for name, own in ids.items()})
            for rank in range(self.hosts.world_size)
        ]
        return self

    def _join(self, rank, ids):
        tbes = {}
        for name, specs in self.specs.items():
            if rank in specs:
                tbes.setdefault(self.tbe_of(name), []).append(specs[rank])
                if self.config.tables[name].spill:
                    tbes[self.tbe_of(name)].append(
                        spilled_spec(
                            specs[rank],
                            0,
                        )
                    )
        host = {"host": f"host{rank // self.hosts.ranks_each}"}
        if self.config.memory_target == "auto":
            host["host_memory"] = lambda: (self.hosts.ddr, self.hosts.ddr)
        return self.rig.join(rank, tbes, ids, **host)

    def tbe_of(self, name):
        return self.config.tables[name].tbe or "the trainer's"

    def new_ids(self, name, size, favoured):
        """Each rank's IDs for `size` bytes of a replica. The favoured ranks' row shards get all that they may."""
        specs = self.specs[name]
        place = next(iter(specs.values())).placement
        rows = size * place.shards * place.replicas // sum(own.row_bytes for own in specs.values())
        full = {specs[rank].placement.shard for rank in favoured if rank in specs}
        part = min(1, 0.995 * self.skew * len(full) / place.shards) if len(full) < place.shards else 1
        return {
            rank: int(rows * part / len(full))
            if own.placement.shard in full
            else int(rows * (1 - part) / (place.shards - len(full)))
            for rank, own in specs.items()
        }

    def part_on(self, name, ranks):
        return sum(
            self.specs[name][r].row_bytes * n
            for r, n in self.new_ids(name, TARGET, ranks).items()
            if r in ranks
        )

    def step(self, sizes, favoured):
        new = {name: self.new_ids(name, size, favoured) for name, size in sizes.items()}
        for rank, trainer in enumerate(self.trainers):
            for store in trainer.tables:
                store.add({name: ids[rank] for name, ids in new.items() if name in store.ids})
        self._measure()
        self._end_step()
        self._measure()
        self.rig.exchange(0.5)

    def _measure(self):
        memory, files = np.zeros((2, len(self.trainers)), np.int64)
        for rank, trainer in enumerate(self.trainers):
            disks = [store.disk for store in trainer.tables if hasattr(store, "disk")]
            memory[rank] = sum(store.nbytes for store in (*trainer.tables, *disks))
            files[rank] = MOST_DISK_USE * sum(
                d.ids[s.name] * s.disk_row_bytes for d in disks for s in d.specs
            )
        for peaks, sizes in ((self.peaks, memory), (self.disk_peaks, files)):
            np.maximum(peaks, [sizes[ranks].sum() for ranks in self.holders], out=peaks)

    def _end_step(self):
        """All ranks in lockstep, so that copies really agree."""
        steps, waiting = {}, {}

        def advance(rank, answer):
            try:
                while not isinstance(request := steps[rank].send(answer), Agree):
                    answer = self.trainers[rank].stores.evict(request.keep)
                waiting[rank] = request
            except StopIteration:
                waiting.pop(rank, None)

        for rank, trainer in enumerate(self.trainers):
            machine, stores = trainer.machine, trainer.stores
            for disk in (store.disk for store in trainer.tables if hasattr(store, "disk")):
                machine.note_room_made(disk.take_room_made(), stores.counts())
            if step := machine.step(stores.counts(), self.rig.now):
                steps[rank] = step
                advance(rank, None)
            if machine.wants_stats(self.rig.now):
                machine.take_stats(stores.measures(), self.rig.now)
        while waiting:
            groups = [request.ranks for request in waiting.values()]
            ranks = next(group for group in groups if groups.count(group) == len(group))
            smallest = list(map(min, *(waiting[rank].values for rank in ranks)))
            for rank in ranks:
                advance(rank, list(smallest))

    def crowd(self, ranks):
        """Start with each TBE's shares in the table of which these ranks hold most, and go on growing."""
        shares, greedy = Counter(), {}
        for placed in sorted(self.plan.tables, key=lambda placed: self.part_on(placed.table.name, ranks)):
            shares[tbe := self.tbe_of(placed.table.name)] += placed.size
            greedy[tbe] = last = placed.table.name
        parts = self.hosts.world_size if self.config.scope == "rank" else 1
        self.start({name: shares[tbe] * 99 // 100 // parts for tbe, name in greedy.items()}, ranks)
        self.grow(6, [last], ranks)
        return self

    def grow(self, steps, names, ranks=()):
        """As fast as the bound allows: a command lands within three steps."""
        for _ in range(steps):
            self.step(dict.fromkeys(names, self.gap // 3 // len(names)), ranks)

    def bounds(self, *, hard=False):
        bounds = self.plan.bounds
        loads = bounds.hard_ranks + bounds.hard_hosts if hard else bounds.ranks + bounds.hosts
        return np.array([load.dynamic for load in loads])


@pytest.fixture
def job(tmp_path):
    return lambda text: Job(tmp_path / "job.toml", text)


def layout(rng):
    hosts, each = rng.choice([(1, 2), (2, 2), (3, 1), (2, 3)])
    lines = [
        f"memory_target = {TARGET}",
        f'hosts = {{count = {hosts}, ranks_each = {each}, ddr = "1TiB"}}',
        f"model.row_skew = {rng.choice([1.1, 1.5, 'inf'])}",
        rng.choice(["", "", "tight = true", f"ceiling = {TARGET * 5 // 4}", 'victims = "over_keep"']),
        rng.choice(["", "", "", 'scope = "rank"']),
    ]
    named = rng.random() < 0.8
    for number in range(rng.randint(2, 5)):
        sharding = rng.choice(["table_wise", "table_wise", *SHARDING_TYPES])
        lines += [f"[tables.t{number}]", f'sharding = "{sharding}"', f"dim = {rng.choice([256, 384])}"]
        lines += [f"row_bytes = {rng.choice([400, 700])}", f'tbe = "tbe{rng.randrange(3)}"' * named]
        lines += [f"trigger_count = {rng.randint(1, 4) * 10**9}"]
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(40))
def test_no_rank_or_host_passes_its_bounds_and_unlucky_growth_comes_close(job, seed):
    rng = random.Random(seed)
    run = job(layout(rng))
    bounds = run.bounds()
    unlucky = rng.choice(np.flatnonzero(bounds).tolist())
    ranks = run.holders[unlucky]
    run.crowd(ranks)
    reached = run.peaks[unlucky]
    for _ in range(3):
        run.grow(5, rng.sample(list(run.specs), rng.randint(1, 2)), ranks)
    assert (run.peaks <= bounds).all()
    if run.config.scope == "job":
        assert reached >= 0.95 * (bounds[unlucky] - run.gap * len(ranks))

    for step in range(6):  # bursts, with any skew, and at last without a daemon
        run.skew = rng.choice([1.1, 100])
        if step == 4:
            for trainer in run.trainers:
                trainer.disconnect()
        run.step({rng.choice(list(run.specs)): TARGET}, ranks)
    assert (run.peaks <= run.bounds(hard=True)).all()
    assert (bounds <= run.bounds(hard=True)).all()


def two_ranks(settings="", a="", b="", target=TARGET):
    """A table on each of two hosts, with a quarter and three quarters of the target."""
    return f"""
        memory_target = {target!r}
        {settings}
        hosts = {{count = 2, ddr = {TARGET}}}
        tables.a = {{ranks = 0, trigger_count = 1_000_000_000, row_bytes = 100 {a}}}
        tables.b = {{ranks = 1, trigger_count = 3_000_000_000, row_bytes = 100 {b}}}
    """


APART = {"a": ', tbe = "one"', "b": ', tbe = "two"'}


def assert_close_under_the_bound(run, rank, fraction=0.9):
    assert (run.peaks <= run.bounds()).all()
    assert run.peaks[rank] > fraction * run.bounds()[rank]


@pytest.mark.parametrize("tbe", ["", ', tbe = "both"'])
def test_a_table_wise_table_takes_the_room_of_its_tbe_on_another_rank(job, tbe):
    run = job(two_ranks(a=tbe, b=tbe)).start()
    run.grow(35, ["a"])
    assert run.peaks[0] > 4 * run.plan.rank_ddr[0].dynamic
    assert_close_under_the_bound(run, 0)


@pytest.mark.parametrize("settings", ["", "tight = true", 'scope = "rank"'])
def test_a_tbe_of_its_own_keeps_a_table_near_its_share(job, settings):
    run = job(two_ranks(settings, **APART))
    run.crowd([0])
    run.grow(15, ["a"])
    assert run.bounds()[0] <= run.plan.rank_ddr[0].dynamic + run.gap
    assert_close_under_the_bound(run, 0, 0.8)


def test_in_a_cooldown_only_the_ceiling_holds(job):
    run = job(two_ranks('cooldown = "1h"', **APART)).start()
    run.grow(50, ["a"])
    assert_close_under_the_bound(run, 0)


def test_a_burst_passes_the_bound_and_comes_close_to_the_hard_one(job):
    run = job(two_ranks(**APART)).start()
    for _ in range(8):
        run.step({"a": TARGET}, [0])
    assert run.bounds()[0] < 0.85 * run.bounds(hard=True)[0] < run.peaks[0] <= run.bounds(hard=True)[0]


def test_adaptive_shares_may_all_go_to_one_rank(job):
    run = job(two_ranks('split = "adaptive"', **APART)).start()
    run.trainers[0].tables[0].curves = {"a": MissCurve(steps=1, rows=[TARGET], hits=[TARGET])}
    run.trainers[1].tables[0].curves = {"b": MissCurve(steps=1, rows=[TARGET], hits=[1])}
    run.grow(150, ["a"])
    assert_close_under_the_bound(run, 0, 0.85)


def test_rank_scope_holds_each_replica_to_an_even_part(job):
    settings = f'memory_target = {TARGET}\nscope = "rank"\nhosts = {{ranks_each = 2, ddr = "1TiB"}}'
    run = job(f'{settings}\ntables.a.sharding = "data_parallel"').start()
    run.grow(25, ["a"])
    assert_close_under_the_bound(run, 2, 0.85)


def test_an_automatic_target_may_not_fit_the_host_that_gets_it_all(job):
    run = job(two_ranks(target="auto", **APART)).start()
    assert run.rig.status().memory_target == pytest.approx(run.plan.memory_target, rel=0.02)
    run.grow(30, ["b"])
    assert usable(TARGET) < run.peaks[1] <= run.bounds()[1]
    assert (run.plan.problems(), [risk[:15] for risk in run.plan.risks()]) == ([], ["host 1 may need"])


@pytest.mark.parametrize(("growing", "rank"), [("b", 1), ("a", 0)])
def test_what_a_table_that_is_not_evictable_leaves_empty_goes_to_the_others(job, growing, rank):
    run = job(two_ranks(a=", evictable = false").replace("1_000_000_000", "100_000")).start()
    run.grow(15 if growing == "a" else 35, [growing])
    assert_close_under_the_bound(run, rank)


def test_fixed_bytes_that_leave_no_room_let_a_table_pass_its_share(job):
    run = job(two_ranks(a=f', tbe = "one", fixed_bytes = {TARGET // 4}', b=APART["b"])).start()
    run.grow(35, ["a"])
    assert_close_under_the_bound(run, 0, 0.85)


def test_the_index_and_the_files_of_spilled_rows_are_bounded_too(job):
    disk_row_bytes = spilled_spec(spec("a"), 0).disk_row_bytes
    spills = f', tbe = "both", spill = true, disk_row_bytes = {disk_row_bytes}'
    others = '\ntables.c = {ranks = 1, trigger_count = 12_000_000_000, row_bytes = 100, tbe = "c"}'
    run = job(two_ranks(f"disk_target = {2 * TARGET}", a=spills, b=spills) + others).start()
    run.grow(150, ["a"])
    assert run.peaks[0] > TARGET // 4 + run.gap, "the index did not matter"
    assert_close_under_the_bound(run, 0, 0.8)
    bound = run.plan.bounds.disk.ranks[0]
    assert 3 * run.plan.disk.rank_bytes[0] < 0.85 * bound < run.disk_peaks[0] <= bound
