"""Sampling what lookups owe to their rows, from the gradients of a backward pass.

Without its row w, a lookup with the gradient g would lose about −g·w + c (g·w)² / 2. The factor c depends on the scale
of the loss, so the two terms are summed apart and the coordinator joins them.
"""

from collections.abc import Sequence
from random import Random
from typing import Annotated, TypeAlias

import numpy as np

from evictd_worker.tables.config import Table
from evictd_worker.tables.gradients.sums import BagGradients
from evictd_worker.tables.native.jit import Array, Flags, Floats, Ints, Scalar, inline, kernel, record
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import elements, mix32, pointer, prefetch_span
from evictd_worker.tables.storage import Handles, RowStore, prefetch_weights, weights_of

_SUMS = record(samples=int, first_order=float, second_order=float)
_Sums: TypeAlias = Annotated[Array, _SUMS]

_PASSES_TAKEN = 0.25
_LEAST_SAMPLE, _LONGEST_STRIDE = 512, 16
"""A pass that is taken gives so many lookups, or one in so many if that is more."""
_MOST_SURPRISE, _USUAL_PASSES = 16, 16
"""A step counts for at most so many times a table's usual second term, so that a bad batch cannot move shares."""
_AHEAD = 4


class MissCosts:
    def __init__(self, store: RowStore, dims: Ints, means: Flags) -> None:
        self._store, self._dims, self._means = store, dims, means
        self._sums, self._random = np.zeros(len(dims), _SUMS), Random(0)
        self._unsettled: Array | None = None
        self._usual = np.zeros(len(dims), np.float32)
        self._scratch = np.empty(dims.max(initial=0), np.float32)
        self._tables: Sequence[Table] | None = None

    def note(self, forwards: Sequence[BagGradients], factor: float) -> None:
        """`factor` turns the gradients into those of one rank's own loss. Call it before the rows are updated."""
        if self._random.random() >= _PASSES_TAKEN:
            return
        if self._tables is not self._store.tables:
            self._tables = self._store.tables
            self._blocks = np.array([each.placement.blocks if each.placement else 1 for each in self._tables])
        if self._unsettled is None:
            self._unsettled = np.zeros_like(self._sums)
        for bags, batch, places in forwards:
            stride = min(max(len(bags.ids) // _LEAST_SAMPLE, 1), _LONGEST_STRIDE)
            features = bags.features, bags.bounds, bags.scales, places.addresses, places.strides
            found = batch.found.positions, batch.rows, batch.admitted
            tables = self._store.handles, self._dims, self._means, self._blocks
            draw = self._random.getrandbits(31)
            _sample(*features, *found, *tables, factor, stride, draw, self._unsettled, self._scratch)

    def settle(self, *, applied: bool) -> None:
        """Gradients count only once they are applied, since a loop drops those that it does not trust."""
        noted, self._unsettled = self._unsettled, None
        if noted is not None and applied:
            _add_bounded(noted, self._usual, self._sums)

    def take(self, tables: Ints) -> Array:
        """These tables' samples, first-order sum and second-order sum since the last call."""
        sums, self._sums[tables] = self._sums[tables], 0
        return sums


@kernel
def _add_bounded(noted: _Sums, usual: Floats, sums: _Sums) -> None:
    for table in range(len(noted)):
        new, own, kept = noted[table], sums[table], 1.0
        if not new.samples:
            continue
        # The mean of a few samples varies widely, so they are allowed as much as more would be.
        most = _MOST_SURPRISE * usual[table] * max(new.samples, _MOST_SURPRISE)
        if 0 < most < new.second_order:
            kept = most / new.second_order
        mean = max(kept * new.second_order, 0.0) / new.samples
        usual[table] += (mean - usual[table]) / (_USUAL_PASSES if usual[table] else 1)
        own.samples += new.samples
        own.first_order += np.sqrt(kept) * new.first_order
        own.second_order += kept * new.second_order


@inline
def _first_above(rising: Scalar, low: Scalar, high: Scalar, value: Scalar) -> Scalar:
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if rising[middle] > value else (middle + 1, high)
    return low


@kernel
def _sample(
    features: Parts,
    bounds: Ints,
    scales: Floats,
    addresses: Ints,
    strides: Ints,
    positions: Ints,
    rows: Ints,
    admitted: Ints,
    handles: Handles,
    dims: Ints,
    means: Flags,
    blocks: Ints,
    factor: float,
    stride: int,
    draw: int,
    sums: _Sums,
    scratch: Floats,
) -> None:
    edges, places, found = elements(bounds), elements(positions), elements(rows)
    for part in features:
        if not addresses[part.number]:
            continue
        handle, dim, own, bag = handles[part.table], dims[part.table], sums[part.table], part.start
        first, stop = (
            edges[part.start] + np.int64(mix32(np.uint32(draw + part.number))) % stride,
            edges[part.stop],
        )
        for i in range(first, stop, stride):
            prefetch_weights(handle, found[places[min(i + _AHEAD * stride, stop - 1)]])
            while edges[bag + 1] <= i:
                bag += 1
            after = _first_above(elements(admitted), 0, len(admitted), places[i])
            if found[places[i]] < 0 or (after and admitted[after - 1] == places[i]):
                continue  # A miss, and its fresh row says nothing of a trained one.
            location = addresses[part.number] + strides[part.number] * (bag - part.start)
            prefetch_span(
                location + strides[part.number] * min(_AHEAD * stride, part.stop - 1 - bag), 4 * dim
            )
            scale = factor * scales[i] if len(scales) else factor
            scale /= edges[bag + 1] - edges[bag] if means[part.table] else 1
            gradient, weights = (
                pointer(location, np.float32),
                weights_of(handle, found[places[i]], elements(scratch)),
            )
            total = squares = 0.0
            for j in range(dim):
                product = np.float64(gradient[j]) * weights[j]
                total, squares = total + product, squares + product * product
            # A block of columns stands for the whole row: its products for all, and their pairs for all pairs.
            times = blocks[part.table]
            pairs = times * (times * dim - 1) / (dim - 1) if dim > 1 else 0.0
            square = (times * squares + pairs * (total * total - squares)) * scale * scale
            if abs(square) < np.inf:
                own.samples += 1
                own.first_order -= times * total * scale
                own.second_order += square
