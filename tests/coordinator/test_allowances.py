"""Promise 1, as timelines."""

import pytest

from evictd.job.machine import RunningJob
from evictd.job.refusals import Refusal
from evictd_core.errors import InputError
from evictd_proto.v1 import operator_pb2 as operator
from tests.support.counting import spec
from tests.support.rig import Rig, Trainer

TARGET, CEILING = 1_000_000, 1_100_000
TABLES = {"tbe": [spec("t")]}


def reasons(rig):
    return {reason for decision in rig.decisions for reason in decision.reasons}


def skewed(world_size=2):
    """A job whose first rank has come to hold most of the memory."""
    rig = Rig(TARGET, world_size=world_size)
    trainers = rig.join_all(TABLES)
    for _ in range(90):
        trainers[0].step(t=100)
    rig.wait(1)
    assert trainers[0].allowance > 900_000
    return rig, trainers


def test_a_rank_with_70_percent_of_the_ids_turns_none_away():
    rig = Rig(TARGET, world_size=4)
    trainers = rig.join_all(TABLES)
    for _ in range(500):
        for trainer, count in zip(trainers, (70, 10, 10, 10), strict=True):
            trainer.step(t=count)
            assert sum(trainer.allowance for trainer in trainers) <= CEILING
    assert [trainer.turned_away for trainer in trainers] == [0] * 4
    assert reasons(rig) == {"memory"}
    assert trainers[0].ids["t"] > 6000


def test_a_rank_not_yet_seen_has_an_even_part_reserved():
    rig = Rig(TARGET, world_size=4)
    trainer = rig.join(0, TABLES)
    assert not trainer.machine.has_grant, "a new daemon first listens for holders of earlier grants"
    rig.wait(3.25)
    for _ in range(100):
        trainer.step(t=100)
        assert trainer.allowance == CEILING // 4


def test_unused_bytes_move_without_a_step():
    _, (_, idle) = skewed()
    assert idle.machine.steps == 0
    assert idle.allowance < 100_000


def test_bytes_move_only_once_the_giver_has_confirmed():
    rig = Rig(TARGET, world_size=2)
    busy, deaf = rig.join_all(TABLES)
    deaf.peer.frozen = True
    for _ in range(200):
        busy.step(t=100)
        assert busy.allowance <= CEILING // 2
    assert reasons(rig) == {"local"}, "refused, it goes on learning within its half"
    assert rig.status().workers[1].allowance_bytes == CEILING // 2


@pytest.mark.parametrize("how", ["returns", "is replaced", "is removed", "says goodbye"])
def test_a_silent_rank_keeps_its_allowance_until_it(how):
    rig = Rig(TARGET, world_size=2)
    busy, other = rig.join_all(TABLES)
    other.disconnect()
    for _ in range(1000):
        busy.step(t=10)
    assert busy.allowance == CEILING // 2

    if how == "is replaced":
        rig.join(1, TABLES)
    elif how == "is removed":
        rig.coordinator.remove_rank(1, rig.now)
    else:
        other.connect()
        if how == "says goodbye":
            other.leave()
    for _ in range(40):
        busy.step(t=100)
    assert busy.allowance > 0.8 * CEILING


def test_a_live_rank_cannot_be_removed_or_replaced():
    rig = Rig(TARGET)
    rig.join(0, TABLES, host="here")
    with pytest.raises(Refusal, match="rank 0 is live"):
        rig.coordinator.remove_rank(0, rig.now)
    with pytest.raises(InputError, match="rank 0 is held by a live process on host 'here'"):
        rig.join(0, TABLES)


def test_cut_off_a_worker_keeps_its_allowance_and_goes_on_learning():
    rig = Rig(TARGET)
    (trainer,) = rig.join_all(TABLES)
    trainer.disconnect()
    for _ in range(500):
        trainer.step(t=100)
        assert trainer.tables[0].nbytes <= CEILING
    assert trainer.turned_away < 0.15 * 50_000

    trainer.connect()
    assert rig.status().tables["t"].evicted == 50_000 - trainer.turned_away - trainer.ids["t"]


def test_a_worker_that_never_connected_uses_its_own_thresholds_and_limit():
    rig = Rig()
    by_count = Trainer(rig, {"tbe": [spec("t", 1000)]}, {}, rank=0, world_size=2)
    by_bytes = Trainer(rig, TABLES, {}, offline_limit=30_000)
    sizes = set()
    for _ in range(100):
        by_count.step(t=10)
        by_bytes.step(t=10)
        sizes.add(by_count.ids["t"])
        assert by_bytes.tables[0].nbytes <= 30_000
    assert (max(sizes), by_count.turned_away) == (500, 0)
    assert by_count.tables[0].evictions[0] == {"t": 450}
    assert by_bytes.tables[0].evictions


def test_a_restarted_coordinator_grants_no_more_until_it_has_heard_from_everyone():
    rig, (large, small) = skewed()
    before = small.allowance
    rig.restart()
    small.connect()
    for _ in range(300):
        small.step(t=20)
        assert small.allowance <= before
    large.connect()
    for _ in range(300):
        small.step(t=20)
        large.step()
    assert small.allowance > before


def test_with_the_mark_of_a_running_job_a_new_rank_gets_nothing_that_others_may_hold():
    rig, (large, small) = skewed()
    rig.restart(RunningJob("", 2))
    small = rig.join(1, TABLES)
    rig.wait(4)
    assert small.allowance == 0
    large.connect()
    assert 0 < small.allowance <= CEILING - large.allowance


def test_without_the_mark_three_faults_pass_the_ceiling_until_the_others_call():
    rig, (large, small) = skewed()
    rig.restart()
    small = rig.join(1, TABLES)
    rig.wait(4)
    assert large.allowance + small.allowance > CEILING
    large.connect()
    assert large.allowance + small.allowance <= CEILING


def test_a_skewed_resume_loses_no_row():
    rig = Rig(TARGET, world_size=4)
    restored = rig.join(0, TABLES, {"t": 7000})
    rig.wait(3.25)
    for _ in range(200):
        restored.step(t=5)
    assert restored.ids == {"t": 7000}
    for rank in (1, 2, 3):
        rig.join(rank, TABLES)
    restored.step(t=5)
    assert restored.ids == {"t": 7005}
    assert rig.decisions == []


@pytest.mark.parametrize(("trigger", "kept"), [(101, 100), (56, 50)])
def test_restored_rows_are_judged_by_the_rule(trigger, kept):
    trainer = Rig(TARGET).join(0, {"tbe": [spec("t", trigger)]}, {"t": 100})
    trainer.step()
    assert trainer.ids == {"t": kept}


def test_paused_the_ceiling_still_holds_even_when_it_is_lowered():
    rig = Rig(TARGET)
    (trainer,) = rig.join_all(TABLES)
    rig.coordinator.override(operator.Overrides(paused=True))
    sizes = []
    for _ in range(300):
        trainer.step(t=100)
        sizes.append(trainer.tables[0].nbytes)
    assert TARGET < max(sizes) <= CEILING
    assert reasons(rig) == {"local"}

    rig.coordinator.override(operator.Overrides(paused=True, memory_target=TARGET // 4))
    trainer.step()
    trainer.step()
    assert trainer.tables[0].nbytes <= trainer.allowance <= CEILING // 4
