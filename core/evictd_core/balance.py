"""Spreading sizes evenly over ranks."""

import heapq
import operator
from collections.abc import Iterable

from evictd_core.errors import InputError

ALIGNMENT = 64
"""Sizes are rounded up to a cache line."""


def balance(sizes: Iterable[int], ranks: int) -> list[tuple[int, int]]:
    """Give each size to one of `ranks` ranks, and return `(aligned size, rank)` for each, in input order.

    The largest goes first, to the least loaded rank. Ties go to the earlier size and the lower rank, so
    every process that asks gets the same answer.

    >>> balance([128, 64, 500, 256], 2)
    [(128, 1), (64, 1), (512, 0), (256, 1)]
    """
    aligned = [-(-_whole("a size", size, least=0) // ALIGNMENT) * ALIGNMENT for size in sizes]
    ranks = _whole("the number of ranks", ranks, least=1 if aligned else 0)

    loads = [(0, rank) for rank in range(min(ranks, len(aligned)))]
    owners = [0] * len(aligned)
    for position in sorted(range(len(aligned)), key=lambda position: -aligned[position]):
        load, rank = loads[0]
        owners[position] = rank
        heapq.heapreplace(loads, (load + aligned[position], rank))
    return list(zip(aligned, owners, strict=True))


def _whole(what: str, value: int, *, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{what} is {value!r}; use an integer of {least} or more")
    return operator.index(value)
