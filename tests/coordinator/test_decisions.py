"""From reports to commands, with both state machines."""

from itertools import pairwise

import pytest

from evictd.config import TableConfig
from evictd.job import manual
from evictd.job.refusals import Refusal
from evictd_core.tables import Placement
from evictd_proto.v1 import operator_pb2 as operator
from tests.support.counting import spec
from tests.support.rig import Rig

EXAMPLE = {"tbe1": [spec("table0", 200), spec("table1", 300)], "tbe2": [spec("table2", 500)]}
ONE = {"tbe": [spec("t", 500)]}


def settle(*trainers):
    for trainer in trainers:
        trainer.rig.wait(1)
        trainer.step()


def test_counts_are_summed_over_row_shards_and_the_limit_divided_by_what_they_hold():
    rig = Rig(world_size=2)
    first, second = rig.join_all(EXAMPLE)
    first.step(table0=50, table1=300)
    second.step(table0=50, table1=100)
    settle(first, second)
    assert rig.decisions == []

    second.step(table1=50)
    settle(first, second)
    assert (first.ids, second.ids) == (
        {"table0": 50, "table1": 180, "table2": 0},
        {"table0": 50, "table1": 90, "table2": 0},
    )
    (decision,) = rig.decisions
    assert (decision.tbe, decision.reasons, decision.state) == ("tbe1", ["id_count"], "done")
    assert dict(decision.counts) == {"table0": 100, "table1": 450}
    assert dict(decision.victims) == {"table1": operator.Victim(keep=270, asked=180, freed=180)}
    assert len(rig.logged("decision")) == 1


def test_an_uneven_limit_sums_exactly():
    rig = Rig(world_size=2)
    trainers = rig.join_all({"tbe": [spec("t", 5000, keep_count=4091)]})
    for trainer in trainers:
        trainer.step(t=2600)
    settle(*trainers)
    assert sorted(trainer.ids["t"] for trainer in trainers) == [2045, 2046]


def test_ids_that_all_land_on_one_rank_are_not_evicted_while_the_job_has_room():
    rig = Rig(1100 * 100, world_size=4)
    busy, *_ = rig.join_all({"tbe": [spec("t")]})
    while busy.ids["t"] < 1000:
        busy.step(t=1000 - busy.ids["t"])
    settle(busy)
    assert busy.ids["t"] == 1000
    assert rig.decisions == []


def test_rank_scope_judges_each_rank_alone_against_an_even_part():
    rig = Rig(80_000, world_size=2, scope="rank")
    first, second = rig.join_all(ONE)
    first.step(t=390)
    second.step(t=390)
    settle(first, second)
    assert rig.decisions == []
    first.step(t=11)
    settle(first, second)
    assert (first.ids, second.ids) == ({"t": 360}, {"t": 390})
    assert rig.decisions[0].cause.startswith("rank 0")


@pytest.mark.parametrize("where", ["worker", "config"])
def test_counts_for_each_rank_are_multiplied_by_the_row_shards(where):
    tables = (
        {"t": TableConfig(trigger_count=100, keep_count=50, counts_per_rank=True)}
        if where == "config"
        else {}
    )
    declared = spec("t", 7) if where == "config" else spec("t", 100, keep_count=50, counts_per_rank=True)
    rig = Rig(world_size=3, tables=tables)
    first, *_ = rig.join_all({"tbe": [declared]})
    status = rig.status().tables["t"]
    assert (status.trigger_count, status.trigger_count_per_rank, status.keep_limit) == (300, 100, 150)
    first.step(t=301)
    settle(first)
    assert first.ids == {"t": 150}


def test_replicas_and_column_blocks_count_an_id_once():
    rig = Rig(world_size=4)
    for rank in range(4):
        replica, block = divmod(rank, 2)
        part = Placement(block=block, blocks=2, replica=replica, replicas=2, copy_ranks=(0, 1, 2, 3))
        rig.join(rank, {"tbe": [spec("t", 500, (60, 40)[block], fixed_bytes=10, placement=part)]}, {"t": 400})
    status = rig.status()
    assert (status.tables["t"].ids, status.tables["t"].bytes, status.bytes) == (400, 40_020, 40_020)
    assert sum(worker.charged_bytes for worker in status.workers) == 40_020
    assert rig.decisions == []


def test_every_n_steps_takes_every_table_over_its_keep_limit():
    rig = Rig(every_steps=10)
    (trainer,) = rig.join_all(EXAMPLE)
    trainer.step(table0=190, table1=100, table2=460)
    for _ in range(8):
        trainer.step()
    assert rig.decisions == []
    trainer.step()
    trainer.step()
    assert trainer.ids == {"table0": 180, "table1": 100, "table2": 450}
    assert [list(decision.reasons) for decision in rig.decisions] == [["steps"], ["steps"]]


def test_a_cooldown_holds_back_its_own_tbe_and_then_ends_without_a_report():
    rig = Rig(cooldown=10)
    (trainer,) = rig.join_all(EXAMPLE)
    trainer.step(table1=501)
    trainer.step()
    trainer.step(table1=300, table2=501)
    settle(trainer)
    assert trainer.ids == {"table0": 0, "table1": 570, "table2": 450}
    rig.wait(10)
    trainer.step()
    assert trainer.ids["table1"] == 270


def test_a_command_is_applied_once_and_sets_no_standing_limit():
    rig = Rig()
    (trainer,) = rig.join_all(ONE)
    trainer.step(t=501)
    trainer.stores.step(trainer.machine, rig.now)
    trainer.disconnect()  # before the acknowledgement has left
    trainer.step(t=40)
    trainer.connect()
    settle(trainer)
    assert trainer.ids == {"t": 490}
    assert [(d.state, d.victims["t"].freed) for d in rig.decisions] == [("done", 51)]


def test_a_trainer_that_does_not_step_gets_no_second_command():
    rig = Rig()
    (trainer,) = rig.join_all(ONE)
    trainer.step(t=600)
    rig.wait(30)
    assert len(rig.decisions) == rig.coordinator.journal.commands == 1


def test_a_silent_shard_counts_at_its_last_report_and_does_not_drain_the_others():
    rig = Rig(world_size=2)
    silent, live = rig.join_all(ONE)
    silent.step(t=480)
    rig.wait(1)
    silent.disconnect()
    live.step(t=120)
    settle(live)
    assert live.ids == {"t": 90}
    for _ in range(200):
        live.step(t=1)
        assert 90 <= live.ids["t"] < 120
    assert rig.status().tables["t"].ids >= 480 + 90

    silent.connect()
    settle(silent)
    assert silent.ids == {"t": 360}


def test_an_eviction_that_frees_nothing_warns_once_and_backs_off():
    rig = Rig()
    (trainer,) = rig.join_all(ONE)
    trainer.tables[0].pinned["t"] = 600
    trainer.step(t=600)
    for _ in range(400):
        trainer.step()
    times = [decision.time for decision in rig.decisions]
    assert [round(later - earlier) for earlier, later in pairwise(times)] == [
        1,
        2,
        4,
        8,
        16,
    ]
    assert len(rig.logged("eviction_fell_short")) == 1
    assert rig.coordinator.journal.tables["t"].short_evictions == 6
    assert "falls short" in rig.status().warnings[0]

    trainer.tables[0].pinned["t"] = 0
    rig.wait(40)
    trainer.step()
    assert trainer.ids == {"t": 450}
    assert rig.status().warnings == []


def test_a_tbe_with_tables_on_unseen_ranks_is_not_judged_yet():
    rig = Rig(world_size=2)
    first = rig.join(0, {"tbe": [spec("a", 300, placement=Placement())]}, {"a": 350})
    rig.wait(10)
    second = rig.join(1, {"tbe": [spec("b", 200, placement=Placement())]}, {"b": 100})
    settle(first, second)
    assert rig.decisions == []
    second.step(b=51)
    settle(first)
    assert first.ids == {"a": 270}


def test_a_rank_that_never_came_does_not_hold_up_row_shards():
    rig = Rig(world_size=2)
    trainer = rig.join(0, ONE, {"t": 600})
    settle(trainer)
    assert trainer.ids == {"t": 450}


def test_tables_that_are_not_evictable_can_freeze_the_job_but_not_empty_it():
    rig = Rig(100_000)
    trainer = rig.join(0, {"tbe": [spec("t"), spec("fixed", evictable=False)]}, {"t": 50, "fixed": 1000})
    for _ in range(100):
        trainer.step(t=1, fixed=1)
    assert trainer.ids == {"t": 50, "fixed": 1000}
    assert rig.status().exhausted
    assert len(rig.logged("target_exhausted")) == 1


def test_observing_decides_but_commands_and_limits_nothing():
    rig = Rig(10_000, observe=True)
    (trainer,) = rig.join_all(ONE)
    for _ in range(50):
        trainer.step(t=100)
    assert trainer.ids == {"t": 5000}
    assert [decision.state for decision in rig.decisions] == ["observed"]
    assert rig.coordinator.journal.commands == 0
    with pytest.raises(Refusal, match="only observing"):
        manual.evict(rig.coordinator.job, operator.EvictRequest(table="t"), rig.now)


def test_the_pace_is_slow_far_from_a_trigger_and_prompt_near_it():
    rig = Rig()
    (trainer,) = rig.join_all({"tbe": [spec("t", 100_000)]})

    def reports_in_100_steps():
        before = rig.coordinator.journal.reports
        for _ in range(100):
            trainer.step(t=1)
        return rig.coordinator.journal.reports - before

    assert reports_in_100_steps() <= 11
    trainer.step(t=100_000 - 100 - 149)
    trainer.step(t=50)
    assert reports_in_100_steps() >= 15
    assert len(rig.decisions) == 1


def test_a_worker_whose_counts_stand_still_sends_only_heartbeats():
    rig = Rig()
    (trainer,) = rig.join_all(ONE)
    trainer.step(t=499)
    rig.wait(2)
    sent = []
    for tick in range(1, 501):
        trainer.stores.step(trainer.machine, now := rig.now + tick / 100)
        sent += filter(None, [trainer.machine.poll(now)])
    assert 4 <= len(sent) <= 5
    assert not any(request.report.ids for request in sent)


def test_the_ranks_of_a_large_job_spread_their_stats_over_the_interval():
    rig = Rig(world_size=4000)
    trainers = [rig.join(rank, ONE) for rank in (999, 1999, 3999)]
    due = [next(s for s in range(100) if trainer.machine.wants_stats(rig.now + s)) for trainer in trainers]
    assert due == pytest.approx([20, 40, 80], abs=1)
