import numpy as np
import pytest

from evictd.config import Config, TableConfig
from evictd.trials.replay.engine import replay, replay_unlimited
from evictd.trials.synthetic import drifting_events
from evictd_core.errors import InputError
from evictd_worker import DynamicTBE, Table

DIMS = {"user": 8, "item": 16}
UNIT = 9 * DynamicTBE("tbe", [Table("item", DIMS["item"])]).table_specs()[0].row_bytes
"""Budgets count in rows, whatever a row takes."""


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    events = drifting_events(tmp_path_factory.mktemp("stream"), events=20_000)
    return [batch.lookups() for batch in events.batches(100)]


def first_sightings(batches, table):
    seen, misses = set(), 0
    for batch in batches:
        misses += sum(id_ not in seen for id_ in batch[table].tolist())
        seen.update(batch[table].tolist())
    return misses, len(seen)


def test_with_room_for_all_only_first_sightings_miss(batches):
    run, unlimited = replay(batches, DIMS, 2**30), replay_unlimited(batches, DIMS)
    for name, table in run.tables.items():
        assert (table.misses, table.ids) == first_sightings(batches, name)
        assert (table.lookups, table.evictions, table.returns) == (20_000, 0, 0)
        assert table.peak_bytes == table.fixed_bytes + table.ids * table.row_bytes
    assert (run.peak_bytes, run.miss_rate) == (unlimited.peak_bytes, unlimited.miss_rate)


def test_a_run_that_can_be_worked_out_by_hand():
    # Step 2 passes the trigger. Its command lands at the end of step 3, and keeps the 5 most recent IDs.
    steps = [range(6), range(6, 11), range(6, 11), [0, 0, 1, 10]]
    settings = Config(memory_target=1, tables={"t": TableConfig(trigger_count=10, keep_count=5)})
    run = replay([{"t": np.array(ids)} for ids in steps], {"t": 4}, 2**20, policy="lru", settings=settings)
    table = run.tables["t"]
    assert (table.lookups, table.misses, table.evictions, table.evicted_ids, table.ids) == (20, 14, 1, 6, 7)
    assert [(sample.total - table.fixed_bytes) // table.row_bytes for sample in run.timeline] == [
        6,
        11,
        11,
        7,
    ]


def test_less_memory_misses_more_and_the_ceiling_holds(batches):
    runs = [replay(batches, DIMS, size * UNIT) for size in (8, 32, 128)]
    assert runs[0].miss_rate > runs[1].miss_rate > runs[2].miss_rate
    for run in runs:
        assert run.memory_target < run.peak_bytes <= run.memory_target * 1.1
        assert run.total("evictions") > 0
    assert runs[0].total("turned_away") > 0 == runs[2].total("turned_away")
    assert runs[1].total("returns") > 0


def test_trigger_counts_set_the_shares(batches):
    run = replay(batches, DIMS, 64 * UNIT, trigger_counts={"user": 10**6, "item": 3 * 10**6})
    assert [table.share for table in run.tables.values()] == [16 * UNIT, 48 * UNIT]


def test_a_table_with_a_tbe_of_its_own_cannot_borrow(batches):
    counts = {"user": 9 * 10**6, "item": 10**6}
    apart = Config(memory_target=1, tables={"item": TableConfig(tbe="items")})
    shared, alone = (
        replay(batches, DIMS, 256 * UNIT, trigger_counts=counts, settings=s) for s in (None, apart)
    )
    assert alone.tables["item"].peak_bytes < 50 * UNIT < 100 * UNIT < shared.tables["item"].peak_bytes


def test_what_the_coordinator_refuses_is_an_input_error(batches):
    with pytest.raises(InputError, match=r"trigger_count.*'item'"):
        replay(batches, DIMS, 64 * UNIT, trigger_counts={"user": 100})


def test_a_budget_too_small_for_one_row_misses_everything(batches):
    assert replay(batches, DIMS, 10).miss_rate == 1
