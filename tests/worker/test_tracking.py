"""Estimated miss curves against real tables of each size, and adaptive shares with real tables."""

import numpy as np
import pytest
import torch

from evictd.trials.replay.engine import replay
from evictd_core.summaries import SCORE_EDGES
from evictd_worker import DynamicTBE, Table
from evictd_worker.tables.tracking import Tracker


def zipf(seed, steps, universe, size=256):
    return (universe ** np.random.default_rng(seed).random((steps, size)) ** 0.6).astype(np.int64)


def run(batches, rows, policy):
    tbe = DynamicTBE("tbe", [Table("t", 1, policy=policy)])
    for ids in batches:
        tbe.observe({"t": torch.from_numpy(ids)})
        tbe.evict({"t": rows})
    return tbe


@pytest.mark.parametrize("policy", ["blend", "lru"])
def test_one_small_table_foretells_the_misses_at_other_sizes(policy):
    batches = zipf(0, 1000, 20_000)
    curve = run(batches, 2000, policy).miss_curves()["t"]
    rows, hits = np.cumsum([0, *curve.rows]) / curve.steps, np.cumsum([0, *curve.hits])
    # Under "blend" a smaller table would have remembered fewer lookups, which the estimate cannot see.
    for size, error in ((600, 0.08), (2000, 0.04), (6000, 0.04)):
        real = run(batches, size, policy).stats()["t"].misses / batches.size
        assert 1 - np.interp(size, rows, hits) / batches.size == pytest.approx(real, abs=error)


def test_the_sample_follows_the_rows_and_never_outgrows_what_is_charged_for_it():
    tbe = DynamicTBE("tbe", [Table("t", 1)])
    tracker, sizes = tbe._ledgers["t"].tracker, set()
    for step, keep in enumerate([10**6] * 6 + [30_000, 5000, 100, 0]):
        tbe.evict({"t": keep})
        tbe.observe({"t": torch.arange(20_000 if keep == 10**6 else 10) + step * 20_000})
        assert tbe.miss_curves()["t"].steps == 1
        used = tracker._watches.nbytes + tracker._bands.nbytes
        assert used <= Tracker.FIXED_BYTES + tbe.counts()["t"] * Tracker.ROW_BYTES
        sizes.add(len(tracker._watches))
    assert (min(sizes), max(sizes)) == (128, 2048)
    assert tbe.table_specs()[0].fixed_bytes == Tracker.FIXED_BYTES
    assert tbe.miss_curves() == {}


def test_score_quantiles_are_those_of_the_rows():
    tbe = DynamicTBE("tbe", [Table("t", 1, policy="score"), Table("norms", 1, policy="l2")])
    ids = torch.arange(1000)
    tbe.observe({"t": ids, "norms": ids})
    tbe.set_scores("t", ids, ids.flip(0).float())
    assert tbe.score_quantiles() == {"t": pytest.approx(500 * (SCORE_EDGES[:-1] + SCORE_EDGES[1:]), abs=1)}


def test_adaptive_shares_follow_a_hot_table_that_changes_and_beat_every_fixed_split():
    steps, once = 400, np.arange(400 * 256).reshape(400, 256) + 10**6
    reused = zipf(1, steps, 4000)
    batches = [
        {"a": a, "b": b} for a, b in [*zip(reused, once, strict=True), *zip(once, reused, strict=True)]
    ]

    def avoidable_misses(split, part):
        counts = {"a": int(part * 10**9), "b": int((1 - part) * 10**9)}
        result = replay(batches, {"a": 16, "b": 16}, 300_000, trigger_counts=counts, split=split)
        return result.total("misses") - 2 * once.size

    assert avoidable_misses("adaptive", 0.1) < 0.85 * min(
        avoidable_misses("thresholds", p) for p in (0.1, 0.5, 0.9)
    )
