"""Settings that would wipe the tables are held back on every path."""

from dataclasses import replace

import pytest

from evictd.config import TableConfig
from evictd.job import manual
from evictd_core.errors import InputError
from evictd_proto.v1 import operator_pb2 as operator
from tests.support.counting import spec
from tests.support.rig import Rig

TABLES = {"tbe": [spec("t", 200_000)], "other": [spec("u", 200_000)]}
SLIPS = {
    "a unit": {"memory_target": 10_000},
    "a unit, beside a ceiling": {"memory_target": 10_000, "ceiling": 10**8},
    "a trigger count": {"tables": {"t": TableConfig(trigger_count=200)}},
    "a keep count": {"tables": {"t": TableConfig(keep_count=180)}},
    "another table's trigger count": {"tables": {"u": TableConfig(trigger_count=2 * 10**10)}},
    "a largest share": {"split": "adaptive", "tables": {"t": TableConfig(max_share=16_384)}},
}


def holds_back(rig, trainer):
    for _ in range(100):
        trainer.step(t=100)
    assert "under 1%" in rig.status().held_back
    return trainer.ids["t"] == 100_000 and rig.decisions == []


@pytest.mark.parametrize("slip", SLIPS)
def test_at_a_hello(slip):
    rig = Rig(**SLIPS[slip])
    trainer = rig.join(0, TABLES, {"t": 100_000})
    assert holds_back(rig, trainer)
    assert len(rig.logged("settings_held_back")) == 1
    rig.coordinator.reconfigure(Rig().coordinator.config)
    trainer.step()
    trainer.step(t=1)
    assert (trainer.ids["t"], rig.status().warnings) == (100_001, [])


@pytest.mark.parametrize("slip", SLIPS)
def test_at_a_reload_and_then_at_a_restart(slip):
    rig = Rig()
    trainer = rig.join(0, TABLES, {"t": 100_000})
    config = replace(rig.coordinator.config, **SLIPS[slip])
    with pytest.raises(InputError, match="under 1%"):
        rig.coordinator.reconfigure(config)
    rig.coordinator.config = config
    rig.restart()
    trainer.connect()
    assert holds_back(rig, trainer)


@pytest.mark.parametrize(
    "tables", [{"typo": TableConfig(trigger_count=200_000)}, {}], ids=["misnamed", "lost"]
)
def test_when_the_section_that_overrode_a_small_declared_count_goes(tables):
    rig = Rig(tables={"t": TableConfig(trigger_count=200_000)})
    trainer = rig.join(0, {"tbe": [spec("t", 200)]}, {"t": 100_000})
    config = replace(rig.coordinator.config, tables=tables)
    with pytest.raises(InputError, match="under 1%"):
        rig.coordinator.reconfigure(config)
    rig.coordinator.config = config
    rig.restart()
    trainer.connect()
    # With no section at all, nothing casts doubt on what the trainers declare.
    assert bool(rig.status().held_back) == bool(tables)


def test_small_counts_are_no_slip_where_they_only_give_the_starting_split():
    rig = Rig(split="adaptive", tables={"t": TableConfig(trigger_count=2)})
    rig.join(0, TABLES, {"t": 100_000})
    assert not rig.status().held_back


def test_when_an_override_that_hid_it_is_cleared():
    rig = Rig(10_000)
    rig.coordinator.override(operator.Overrides(memory_target=10**8))
    trainer = rig.join(0, TABLES, {"t": 100_000})
    rig.coordinator.override(operator.Overrides())
    rig.exchange()
    assert holds_back(rig, trainer)


def test_when_no_rank_alone_holds_enough_to_show_it():
    rig = Rig(50_000, world_size=64)
    trainers = []
    for rank in range(64):
        trainers.append(rig.join(rank, TABLES, {"t": 1000}))
        trainers[-1].step()
        trainers[-1].step()
    assert [trainer.ids["t"] for trainer in trainers] == [1000] * 64


def test_force_holds_for_one_job():
    rig = Rig()
    trainer = rig.join(0, TABLES, {"t": 100_000})
    rig.coordinator.override(operator.Overrides(memory_target=10_000), force=True)
    trainer.step()
    trainer.step()
    assert trainer.ids["t"] == 45
    trainer.leave()
    assert rig.join(0, TABLES, {"t": 100_000}).allowance == 10**7
    assert rig.status().held_back


def test_a_count_that_was_meant_applies_once_the_table_is_trimmed_by_hand():
    rig = Rig(**SLIPS["a trigger count"])
    trainer = rig.join(0, TABLES, {"t": 100_000})
    manual.evict(rig.coordinator.job, operator.EvictRequest(table="t", keep=1000), rig.now)
    for _ in range(10):
        trainer.step()
    assert trainer.ids["t"] == 180


def test_a_command_is_withdrawn_when_its_target_is_put_right():
    rig = Rig()
    trainer = rig.join(0, TABLES, {"t": 100_000})
    rig.coordinator.override(operator.Overrides(memory_target=10**6))
    rig.wait(1)
    rig.coordinator.override(operator.Overrides(memory_target=5 * 10**6))
    rig.wait(1)
    for _ in range(20):
        trainer.step()
    assert trainer.ids["t"] == 22_500
    assert [decision.state for decision in rig.decisions] == ["withdrawn", "done"]
