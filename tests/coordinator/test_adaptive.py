"""Shares that follow the miss curves."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evictd.config import TableConfig
from evictd.job.splitting import Curves, fit
from evictd_core.division import divide_by_cutoff
from evictd_core.summaries import SCORE_EDGES, SCORE_POINTS, MissCurve
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker.agent.binding import Stores
from tests.support.counting import CountingStore, spec
from tests.support.rig import Rig

TARGET = 1_000_000
TABLES = {"first": [spec("hot", 100)], "second": [spec("cold", 900)]}
MIDDLES = (SCORE_EDGES[:-1] + SCORE_EDGES[1:]) / 2


def curve(hits_per_row):
    """As good for each of 20,000 rows, which is twice what fits."""
    return MissCurve(steps=1, rows=[20_000], hits=[20_000 * hits_per_row])


def run(steps=200, *, hot=0.8, cold=0.2, rig=None, filled=False, **settings):
    rig = rig or Rig(TARGET, **{"split": "adaptive"} | settings)
    (trainer,) = rig.join_all(TABLES)
    if filled:
        trainer.step(hot=900, cold=8100)
    for store, curves in zip(trainer.tables, ({"hot": curve(hot)}, {"cold": curve(cold)}), strict=True):
        store.curves = curves
    for _ in range(steps):
        trainer.step(hot=100, cold=100)
        assert sum(store.nbytes for store in trainer.tables) <= 1.1 * TARGET
    return rig, trainer


def shares(rig):
    return {name: table.share for name, table in rig.status().tables.items()}


def test_trigger_counts_give_only_the_starting_split():
    rig = Rig(TARGET, split="adaptive")
    (trainer,) = rig.join_all(TABLES)
    assert shares(rig) == {"hot": 100_000, "cold": 900_000}
    trainer.step(hot=1000)
    trainer.step(hot=1)
    trainer.step()
    assert [(list(d.reasons), d.victims["hot"].keep) for d in rig.decisions] == [(["memory"], 900)]


def test_shares_move_gradually_across_tbes_and_say_why():
    rig, trainer = run(filled=True)
    assert shares(rig)["hot"] > 0.95 * TARGET
    assert sum(shares(rig).values()) == TARGET
    assert trainer.ids["hot"] > 8000
    changes = list(rig.coordinator.journal.share_changes)
    assert all(0 < c.moves["hot"].after - c.moves["hot"].before <= 0.1 * TARGET + 1 for c in changes)
    assert changes[0].applied
    assert changes[0].cause.startswith("bytes save more in hot than in cold")


def test_importance_weighs_a_tables_misses():
    rig, _ = run(tables={"cold": TableConfig(importance=50)})
    assert shares(rig)["cold"] > 0.95 * TARGET


@pytest.mark.parametrize(
    "bound", [{"hot": TableConfig(max_share=600_000)}, {"cold": TableConfig(min_share=400_000)}]
)
def test_floors_and_caps_hold(bound):
    rig, _ = run(tables=bound)
    assert shares(rig) == pytest.approx({"hot": 600_000, "cold": 400_000}, abs=2)


def test_a_difference_that_could_be_noise_moves_nothing():
    rig, _ = run(hot=0.201, filled=True)
    assert shares(rig) == {"hot": 100_000, "cold": 900_000}


def test_a_half_empty_table_gives_up_unused_room_without_proof():
    rig, _ = run(hot=0.201)
    assert shares(rig)["hot"] > 300_000
    causes = {change.cause for change in rig.coordinator.journal.share_changes}
    assert causes == {"hot is full, and cold has room to spare"}


def test_a_pause_stops_shares_too():
    rig = Rig(TARGET, split="adaptive")
    rig.coordinator.override(operator.Overrides(paused=True))
    assert shares(run(50, rig=rig)[0]) == {"hot": 100_000, "cold": 900_000}


def test_under_thresholds_the_same_figures_are_advice():
    rig, _ = run(split="thresholds", hot=0.1, cold=0.025)
    status = rig.status()
    assert shares(rig) == {"hot": 100_000, "cold": 900_000}
    hot, cold = status.tables["hot"].advice, status.tables["cold"].advice
    assert hot.share > 0.95 * TARGET
    assert hot.byte_value / cold.byte_value == pytest.approx(4)
    # A tenth more is 90 rows for one table and 810 for the other, and each stretch has 2,000 misses.
    assert status.saving_from_more_memory == pytest.approx((90 * 0.1 + 810 * 0.025) / 2000, rel=0.15)
    (advice,) = rig.coordinator.journal.share_changes
    assert not advice.applied


def test_a_store_without_curves_keeps_its_share_though_it_is_never_looked_up():
    rig = Rig(TARGET, split="adaptive")
    (trainer,) = rig.join_all({"first": [spec("hot"), spec("idle")], "second": [spec("plain")]})
    trainer.tables[0].curves = {"hot": curve(0.8)}
    trainer.stores = Stores([trainer.tables[0], CountingStore("second", [spec("plain")])])
    for _ in range(200):
        trainer.step(hot=100)
    assert shares(rig)["plain"] == pytest.approx(TARGET / 3, abs=10)
    assert shares(rig)["hot"] > 0.6 * TARGET


def three_ranks(tables):
    """Equally good tables, placed as `tables` has it for each rank."""
    rig = Rig(TARGET, world_size=3, split="adaptive")
    trainers = [rig.join(rank, {name: [spec(name)] for name in names}) for rank, names in enumerate(tables)]
    for trainer in trainers:
        for store in trainer.tables:
            store.curves = {store.name: curve(0.5)}
    return rig, trainers


def train(rig, trainers, steps):
    for _ in range(steps):
        for trainer in trainers:
            for store in trainer.tables:
                store.add({store.name: 500})
            trainer.stores.step(trainer.machine, rig.now)
        rig.exchange(0.1)


@pytest.mark.parametrize("fault", ["stops stepping", "hangs", "is cut off"])
@pytest.mark.parametrize("steps", [15, 300])
def test_no_table_pays_for_a_rank_that_is_not_heard_from(fault, steps):
    rig, trainers = three_ranks(["a", "b", "c"])
    train(rig, trainers, 100)
    before, last = shares(rig), trainers[-1]
    last.peer.frozen = fault == "hangs"
    if fault == "is cut off":
        last.disconnect()
    train(rig, trainers[:-1] if fault == "stops stepping" else trainers, steps)
    assert shares(rig) == before
    last.peer.frozen = False
    if fault == "is cut off":
        last.connect()
    train(rig, trainers, 100)
    assert shares(rig) == before


def test_the_others_go_on_adapting_while_one_shard_of_a_table_stands_still():
    rig, trainers = three_ranks(["ac", "b", "c"])
    train(rig, trainers, 50)
    train(rig, trainers[:-1], 15)
    trainers[0].tables[0].curves = {"a": curve(2)}
    train(rig, trainers[:-1], 300)
    assert shares(rig)["c"] == pytest.approx(TARGET / 3, abs=10)
    assert shares(rig)["a"] > 0.6 * TARGET


def test_a_restart_does_not_evict_what_was_learned():
    rig, trainer = run()
    trainer.step()
    before = trainer.ids
    rig.restart()
    trainer.connect()
    trainer.step()
    assert trainer.ids == before


@pytest.mark.parametrize(("split", "kept"), [("adaptive", (6000, 3000)), ("thresholds", (4500, 4500))])
def test_a_hot_shard_loses_no_better_rows_than_a_cold_one_keeps(split, kept):
    rig = Rig(TARGET, world_size=2, split=split, ceiling=2 * TARGET)
    trainers = rig.join_all({"tbe": [spec("t")]})
    for trainer, lowest in zip(trainers, (10, 0), strict=True):
        trainer.tables[0].scores = {"t": (lowest + MIDDLES).tolist()}
    for _ in range(30):
        for trainer in trainers:
            trainer.step()
    for trainer in trainers:
        trainer.tables[0].ids["t"] = 6000
        trainer.stores.step(trainer.machine, rig.now)
    rig.wait(1)
    for trainer in trainers:
        trainer.step()
    assert tuple(trainer.ids["t"] for trainer in trainers) == kept


def test_overlapping_scores_meet_at_one_cutoff_and_ties_are_shared():
    held = np.array([10_000, 10_000])
    overlapping = np.array([MIDDLES, 0.1 + MIDDLES], np.float32)
    assert divide_by_cutoff(17_000, held, overlapping).tolist() == pytest.approx([8000, 9000], abs=200)
    assert divide_by_cutoff(17_000, held, np.ones((2, SCORE_POINTS), np.float32)).tolist() == [8500, 8500]


@given(st.integers(0, 10**7), st.lists(st.integers(0, 10**6), min_size=1, max_size=8), st.integers(0, 99))
def test_a_cutoff_divides_a_limit_exactly(keep, held, seed):
    scores = np.sort(np.random.default_rng(seed).integers(0, 9, (len(held), SCORE_POINTS))).astype(np.float32)
    limits = divide_by_cutoff(keep, np.array(held), scores)
    assert limits.sum() == min(keep, sum(held))
    assert ((limits >= 0) & (limits <= held)).all()


def test_the_best_split_climbs_a_cliff_only_if_it_can_reach_the_top():
    curves = Curves(np.array([[0, 59, 60], [0, 100, 200.0]]), np.array([[0, 0, 120], [0, 100, 120.0]]))
    floors, caps = np.zeros(2), np.full(2, 1000.0)
    assert curves.best_split(100, floors, caps).tolist() == pytest.approx([60, 40])
    assert curves.best_split(50, floors, caps).tolist() == pytest.approx([0, 50], abs=0.01)


@given(st.integers(0, 999))
def test_no_split_on_a_grid_beats_the_best_split_of_concave_curves(seed):
    rng = np.random.default_rng(seed)
    gains = -np.sort(-rng.random((3, 6)))
    curves = Curves(
        np.tile(np.arange(7) * 20.0, (3, 1)), np.column_stack([np.zeros(3), gains.cumsum(axis=1)])
    )
    best = curves.at(curves.best_split(100, np.zeros(3), np.full(3, 100.0))).sum()
    splits = (
        np.array([a, b, 100 - a - b])
        for a, b in itertools.product(range(0, 101, 20), repeat=2)
        if a + b <= 100
    )
    assert best >= max(curves.at(split).sum() for split in splits) * 0.999


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 10), st.floats(50, 100)), min_size=2, max_size=8))
def test_fitted_shares_sum_to_the_total_within_their_bounds(tables):
    weights, floors, caps = np.array(tables).T
    fitted = fit(weights, 100, floors, caps)
    assert fitted.sum() == pytest.approx(100)
    assert ((fitted >= floors - 1e-4) & (fitted <= caps + 1e-4)).all()
