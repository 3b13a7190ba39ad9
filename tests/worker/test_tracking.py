"""Estimated miss curves against real tables of each size, and adaptive shares with real tables."""

from itertools import cycle

import numpy as np
import pytest
import torch

from evictd.trials.replay.engine import replay
from evictd_core.summaries import MAX_BANDS, SCORE_EDGES
from evictd_worker import DynamicTBE, Table
from evictd_worker.tables.storage.layout import REGIONS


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


SHRINKS_BELOW = [2048, 6144, 14_336, 30_720]
GROWS_AT = [3264, 8384, 18_624, 39_104]


def watches(tbe):
    return int(tbe._life.tracker._clocks["slots"][0])


def test_the_sample_changes_its_size_at_these_rows():
    tbe = DynamicTBE("tbe", [Table("t", 1, policy="lru")])

    def places(rows):
        tbe.observe({"t": torch.arange(rows)})
        tbe.evict({"t": rows})
        tbe.miss_curves()
        return watches(tbe)

    grows_at, shrinks_below = [176, 470, 1056, *GROWS_AT], [118, 352, 822, *SHRINKS_BELOW]
    assert [(places(rows - 1), places(rows)) for rows in grows_at] == [(16 << n, 32 << n) for n in range(7)]
    assert [places(rows) // places(rows - 1) for rows in shrinks_below[::-1]] == [2] * 7
    assert [places(rows) // places(rows - 1) for rows in grows_at] == [1] * 7, "it does not flap"


@pytest.mark.parametrize("rows", [60, 250, 600])
def test_a_tiny_table_with_its_few_wide_bands_still_sees_far_beyond_its_size(rows):
    batches = zipf(0, 2000, 20_000, 64)
    curve = run(batches, rows, "lru").miss_curves()["t"]
    sizes, hits = np.cumsum([0, *curve.rows]) / curve.steps, np.cumsum([0, *curve.hits])
    real = run(batches, 3000, "lru").stats()["t"].misses / batches.size
    assert 1 - np.interp(3000, sizes, hits) / batches.size == pytest.approx(real, abs=0.1)


def test_bands_that_merge_keep_what_was_counted_in_them():
    batches = zipf(0, 100, 20_000)
    kept, shrunk = (run(batches, 5000, "lru") for _ in range(2))
    for tbe, rows in ((kept, 5000), (shrunk, 10)):
        tbe.miss_curves()
        for ids in batches:
            tbe.observe({"t": torch.from_numpy(ids)})
        tbe.evict({"t": rows})
        tbe.observe({"t": torch.arange(1) - 1})
    assert (watches(kept), watches(shrunk)) == (256, 16)
    fine, wide = (np.reshape(tbe.miss_curves()["t"].hits, (12, 8)).sum(1) for tbe in (kept, shrunk))
    assert wide == pytest.approx(fine, rel=1e-4)


def estimated_and_exact(seed, sizes, steps=300, universe=300_000):
    """Two curves of (rows, hit rate) for a table that grows and is trimmed, to each of `sizes` in turn."""
    rng, tbe = np.random.default_rng(seed), DynamicTBE("tbe", [Table("t", 1, policy="lru")])
    last_seen, used_in = np.full(universe, -1), np.zeros(steps)
    estimated, exact, size = np.zeros((2, MAX_BANDS)), np.zeros((2, steps)), next(sizes)
    for step, ids in enumerate(batches := zipf(seed, steps, universe, 4096)):
        before = last_seen[ids]
        exact[1] += np.bincount(step - 1 - before[before >= 0], minlength=steps)
        before = last_seen[distinct := np.unique(ids)]
        used_in -= np.bincount(before[before >= 0], minlength=steps)
        last_seen[distinct], used_in[step] = step, len(distinct)
        exact[0, : step + 1] += used_in[step::-1]

        tbe.observe({"t": torch.from_numpy(ids)})
        if tbe.counts()["t"] >= size:
            tbe.evict({"t": size})
            size = next(sizes)
        if rng.random() < 0.8 or step == steps - 1:
            curve = tbe.miss_curves()["t"]
            estimated += curve.rows, curve.hits
    return [curve.cumsum(axis=1) / [[steps], [batches.size]] for curve in (estimated, exact)]


def test_the_estimate_is_near_the_exact_curve_whatever_the_growth_and_the_evictions():
    rng = np.random.default_rng(0)
    around = [rows + off for rows in SHRINKS_BELOW + GROWS_AT for off in (-1, 0, 1)]
    histories = [
        *(cycle([rows - 1, rows, rows + 1]) for rows in SHRINKS_BELOW + GROWS_AT),
        *(cycle([low - 1, high]) for low, high in zip(SHRINKS_BELOW, GROWS_AT, strict=True)),
        *(iter(rng.choice(around, 301).tolist()) for _ in range(4)),
        *(iter(rng.integers(0, 60_000, 301).tolist()) for _ in range(4)),
        cycle([32_768, 29_491]),
        cycle([0, 50_000]),
    ]
    sizes, errors, ratios = [5000, 15_000, 40_000], [], []
    for seed, history in enumerate(histories):
        estimated, exact = estimated_and_exact(seed, history)
        errors.append(np.interp(sizes, *estimated) - np.interp(sizes, *exact))
        ratios.append(estimated[0, -1] / exact[0, -1])
    assert np.abs(errors).max() < 0.06
    assert np.abs(np.mean(errors, axis=0)).max() < 0.03
    assert 0.7 < min(ratios) <= max(ratios) < 1.4
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


def test_the_bookkeeping_follows_the_rows_and_never_outgrows_what_is_charged_for_it():
    tbe, sizes = DynamicTBE("tbe", [Table("t", 1)], optimizer="sgd"), set()
    life, rng = tbe._life, np.random.default_rng(0)
    tbe.export()
    for rows in (60_000 ** rng.random(150)).astype(int).tolist():
        tbe.evict({"t": rows})
        tbe.observe({"t": torch.from_numpy(rng.integers(2**60, size=1 + rows - tbe.counts()["t"]))})
        assert tbe.miss_curves()["t"].steps == 1
        life.store.prepare_to_find(life.store.all_rows(np.arange(1))[0], 1)
        regions = [life.store.handles[name] for name in REGIONS] + [
            life.ghosts._regions,
            life.tracker._samples,
        ]
        arrays = life.tracker._clocks, life.miss_costs._sums
        used = sum(region["size"][0] for region in regions) + sum(array.nbytes for array in arrays)
        assert 0.8 * tbe.nbytes < used <= tbe.nbytes == 480 + (4 + 30) * (rows + 1)
        sizes.add(watches(tbe))
    assert (min(sizes), max(sizes)) == (16, 2048)
    assert tbe.miss_curves() == {}


def test_a_tbe_that_stops_tracking_has_no_curves_and_the_same_rows():
    batches = zipf(0, 20, 10_000)
    tracked, untracked = run(batches, 500, "blend"), run([], 500, "blend")
    untracked.stop_tracking()
    for ids in batches:
        untracked.observe({"t": torch.from_numpy(ids)})
        untracked.evict({"t": 500})
    assert (list(tracked.miss_curves()), untracked.miss_curves()) == (["t"], {})
    assert torch.equal(tracked.ids("t"), untracked.ids("t"))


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
