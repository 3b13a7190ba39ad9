"""Dividing whole bytes and rows so that none is lost or made up."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from evictd_core.summaries import SCORE_EDGES

Counts = NDArray[np.int64]


def apportion(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Split `total` by weight. Leftovers go to the largest remainders, ties by name, so order is no matter."""
    weight_sum = sum(weights.values())
    if weight_sum == 0:
        return dict.fromkeys(weights, 0)
    parts = {name: total * weight // weight_sum for name, weight in weights.items()}
    if leftover := total - sum(parts.values()):
        by_remainder = sorted(weights, key=lambda name: (-(total * weights[name] % weight_sum), name))
        for name in by_remainder[:leftover]:
            parts[name] += 1
    return parts


def divide_keep(keep: int, held: Counts) -> Counts:
    """Split a keep limit among shards in proportion to what they hold, each within a row of its exact part."""
    running = held.cumsum()
    if len(held) == 0 or running[-1] <= keep:
        return held.copy()
    # Rounding the running sum, not the parts, makes the total exact without a sort.
    limits: Counts = (running / running[-1] * keep).astype(np.int64)
    limits[1:] -= limits[:-1].copy()
    return limits


def divide_evenly_first(keep: int, held: Counts) -> Counts:
    """Split a keep limit so that no shard is taken under an even part. What is left goes by what they hold beyond."""
    even: Counts = np.minimum(held, keep // max(1, len(held)))
    return even + divide_keep(keep - int(even.sum()), held - even)


def divide_by_cutoff(keep: int, held: Counts, scores: NDArray[np.float32]) -> Counts:
    """Split a keep limit so that every shard loses its rows below one score. `scores` are each shard's quantiles."""
    surplus = int(held.sum()) - keep
    if surplus <= 0:
        return held.copy()
    slices = held[:, None] * np.diff(SCORE_EDGES)
    order = scores.argsort(axis=None)
    crossing = int(np.searchsorted(slices.take(order).cumsum(), surplus))
    cutoff = scores.flat[order[min(crossing, len(order) - 1)]]
    below, tied = (slices.sum(axis=1, where=chosen) for chosen in (scores < cutoff, scores == cutoff))
    lost = below + tied * (surplus - below.sum()) / max(tied.sum(), 1e-9)
    # Round up, and let the exact division take off the few rows that are then too many.
    return divide_keep(keep, np.clip(held - lost.astype(np.int64), 0, held))
