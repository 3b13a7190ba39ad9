"""The tight setting: small rounds, a close ceiling, and tables that swap their own rows for new IDs."""

import numpy as np
import pytest
import torch

from evictd.config import Config
from evictd.trials.replay.local_job import LocalJob
from evictd_core.rule import Rule, TableRule
from evictd_core.tables import Placement
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import DynamicTBE, Table
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.machine import WorkerMachine
from evictd_worker.stores import Steering
from tests.support.counting import spec
from tests.support.rig import Rig


def test_it_changes_only_the_defaults_of_the_ceiling_and_of_keep_counts():
    tables = [
        TableRule(name="a", tbe="t", trigger_count=200),
        TableRule(name="b", tbe="t", trigger_count=300, keep_count=150),
    ]
    assert Rule(tables, None, tight=True).decide({"a": 200, "b": 301})[0].keep == {"a": 194, "b": 150}
    assert Config(memory_target=1000, tight=True).ceiling_for(1000) == 1010
    assert Config(memory_target=1000, ceiling=1200, tight=True).ceiling_for(1000) == 1200


class Job:
    def __init__(self, rows, names="t", *, table=None, **settings):
        self.tbe = DynamicTBE("tbe", [Table(name, 1, **table or {}) for name in names])
        config = Config(
            memory_target=rows * self.tbe.table_specs()[0].row_bytes, **{"tight": True} | settings
        )
        self.local, self.ceiling = LocalJob([self.tbe], config), config.ceiling_for(config.memory_target)
        self.next_id = 0

    def fill(self, steps, **new_ids):
        """The mean part of the ceiling that the tables hold, before and after their lookups."""
        sizes = []
        for _ in range(steps):
            sizes.append(self.tbe.nbytes)
            self.tbe.observe({name: torch.arange(count) + self.next_id for name, count in new_ids.items()})
            self.next_id += max(new_ids.values())
            sizes.append(self.tbe.nbytes)
            self.local.step()
        assert max(sizes) <= self.ceiling
        return np.mean(sizes) / self.ceiling

    def turned_away(self):
        return sum(stats.turned_away for stats in self.tbe.stats().values())


@pytest.mark.parametrize("new", [40, 200, 400, 1000, 4000])
@pytest.mark.parametrize("names", ["t", "abcd"])
def test_tables_hold_97_percent_of_the_ceiling_and_turn_nothing_away(names, new):
    job, asks = Job(20_000, names), dict.fromkeys(names, new // len(names))
    job.fill(12, **dict.fromkeys(names, 2000 // len(names)))
    job.fill(80, **asks)
    before = job.turned_away()
    assert job.fill(150, **asks) >= 0.97
    assert job.turned_away() == before


def test_the_default_leaves_a_seventh_empty():
    job = Job(20_000, tight=False)
    job.fill(120, t=200)
    assert job.fill(100, t=200) == pytest.approx(6 / 7, abs=0.02)


def test_a_job_of_several_ranks_is_as_full():
    rig = Rig(4_000_000, world_size=4, tight=True)
    trainers, sizes = [rig.join(rank, {"tbe": [spec("t")]}, {"t": 9000}) for rank in range(4)], []
    for _ in range(300):
        for trainer in trainers:
            trainer.step(t=20)
        sizes.append(sum(trainer.tables[0].nbytes for trainer in trainers) / 4_040_000)
    assert 0.97 <= np.mean(sizes[100:]) <= max(sizes) <= 1
    assert sum(trainer.turned_away for trainer in trainers) == 0


def test_every_swapped_row_is_on_record_and_an_idle_table_loses_none():
    job = Job(20_000, ("busy", "idle"))
    job.fill(1, idle=5000)
    job.fill(60, busy=2000)
    for _ in range(30):
        job.local.step()
    stats, status = job.tbe.stats()["busy"], job.local.status()
    assert (
        status.tables["busy"].evicted == stats.misses - stats.turned_away - job.tbe.counts()["busy"] > 90_000
    )
    assert job.tbe.counts()["idle"] == 5000


def test_a_table_under_its_share_grows_to_it_beside_one_that_swaps():
    job = Job(20_000, "ab")
    job.fill(30, a=2000)
    job.fill(40, a=2000, b=1000)
    assert job.tbe.counts()["b"] > 9500


def test_a_swap_spares_pinned_rows_and_the_batchs_own_whose_gradients_then_arrive():
    job = Job(2000, table={"pinned": range(-10, 0), "policy": "lfu"})
    job.tbe.observe({"t": torch.arange(-10, 0)})
    job.fill(30, t=300)
    tbe, old = job.tbe, job.tbe.ids("t")[10:410]
    batch = torch.cat([old, torch.arange(500) + 10**6])
    (rows := tbe({"t": batch})["t"]).sum().backward()
    assert tbe.nbytes <= job.ceiling
    assert tbe.ids("t")[:10].tolist() == list(range(-10, 0))
    assert (tbe.read("t", batch)["weights"] < rows).all()


def test_nothing_is_swapped_while_growth_is_stopped():
    job = Job(20_000)
    job.fill(30, t=2000)
    job.local._job.coordinator.override(operator.Overrides(memory_target=4))
    job.fill(3, t=2000)
    kept = job.tbe.ids("t")
    job.fill(10, t=2000)
    assert torch.equal(job.tbe.ids("t"), kept)


def test_tables_with_copies_are_not_steered_and_a_closed_agent_steers_none():
    replicas = Placement(replica=0, replicas=2, copy_ranks=(0, 1))
    specs = [spec("alone"), spec("copied", placement=replicas), spec("fixed", evictable=False), spec("plain")]
    declaration = Declaration(tbes={"tbe": specs}, world_size=2, incarnation="a")
    machine = WorkerMachine(declaration, [0] * 4, steerable=["alone", "copied", "fixed"])
    machine.receive(pb.AttachResponse(pace=pb.Pace(heartbeat_ms=1000, tight=True, for_loss=True)), 0)
    machine.receive(pb.AttachResponse(grant=pb.Grant(allowance_bytes=1000, firm=True)), 0)
    machine.step([0] * 4, 0)
    assert machine.steering == Steering(frozenset({"alone"}), frozenset({"alone"}))

    job = Job(2000, split="adaptive", objective="loss")
    job.fill(30, t=300)
    steered = job.tbe.score_quantiles()
    job.local.stores.set_gate(None)
    assert (steered["t"][-1], job.tbe.score_quantiles()["t"][-1]) == pytest.approx((1 / 8, 2**0.5 / 8))


@pytest.mark.parametrize("update", ["backward", "step"])
@pytest.mark.parametrize("policy", ["lfu", "l2"])
def test_a_swap_spares_the_rows_of_earlier_calls_that_await_their_gradients(policy, update):
    tbe = DynamicTBE("tbe", [Table("t", 2, policy=policy)], update=update)
    tbe.insert("t", old := torch.arange(3000), torch.ones(3000, 2))
    tbe.observe({"t": old.repeat(3)})
    config = Config(memory_target=tbe.nbytes, tight=True)
    job = LocalJob([tbe], config)
    for _ in range(3):
        job.step()
    calls = torch.arange(5000, 5600).split(200)
    loss = sum(tbe({"t": ids})["t"].sum() for ids in calls)
    assert tbe.nbytes <= config.ceiling_for(config.memory_target)
    assert torch.isin(torch.cat(calls), tbe.ids("t")).all()
    loss.backward()


def test_a_swap_does_not_spare_rows_whose_gradients_have_come():
    tbe = DynamicTBE("tbe", [Table("t", 2, policy="lfu")])
    tbe.observe({"t": torch.arange(3000).repeat(3)})
    job = LocalJob([tbe], Config(memory_target=tbe.nbytes, tight=True))
    for _ in range(3):
        job.step()
    first, second = torch.arange(5000, 5400).split(200)
    outputs = tbe({"t": first})["t"]
    outputs.sum().backward()
    tbe({"t": second})
    assert not torch.isin(first, tbe.ids("t")).any()
