"""What a worker tells of a table so that memory can go where it helps. None of it holds an ID."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evictd_core.units import LARGEST

MAX_EVENTS = 2**46
"""Lookups, misses and the like, in one table and one report."""
MAX_BANDS = 96
SCORE_POINTS = 32
SCORE_EDGES = (np.arange(SCORE_POINTS + 1) / SCORE_POINTS) ** 2
"""Cuts a shard's rows, worst first, into slices. They are thinnest at the end where evictions happen."""


class MissCost(NamedTuple):
    """Sums over a sample of the lookups that found a row w, with g the gradient of one rank's unscaled loss."""

    samples: int
    first_order: float
    """Of −g·w."""
    second_order: float
    """Of (g·w)²."""


@dataclass(frozen=True, kw_only=True)
class MissCurve:
    """One stretch of training, with the table's IDs sorted into bands from the last to be evicted to the first.

    The bands take in IDs that have no row, too. A table with room for the first k bands would have had
    their hits, and missed every other lookup. A band means the same on every shard.
    """

    steps: int
    rows: Sequence[float]
    """For each band, the IDs in it, summed over the steps."""
    hits: Sequence[float]
    """For each band, the lookups of IDs that were in it."""
    cost: MissCost | None = None


def is_sound_curve(rows: Sequence[float], hits: Sequence[float], limit: float = LARGEST) -> bool:
    """Whether a coordinator can use these bands. `limit` is for their sum."""
    if not len(rows) == len(hits) <= MAX_BANDS:
        return False
    # A NaN fails every comparison, and so this one.
    return sum(rows) + sum(hits) <= limit and min(rows, default=0) >= 0 and min(hits, default=0) >= 0


def is_sound_cost(samples: int, first_order: float, second_order: float) -> bool:
    return samples <= MAX_EVENTS and abs(first_order) + abs(second_order) < 1e100


def are_sound_scores(scores: Sequence[float]) -> bool:
    """The same for a table's score quantiles, once they are float32."""
    return len(scores) == SCORE_POINTS and math.isfinite(sum(scores))
