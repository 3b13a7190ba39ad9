"""TorchRec's inputs and outputs for a `DynamicTBE`, without sharding."""

from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from evictd_core.errors import InputError
from evictd_worker.tables import DynamicTBE
from evictd_worker.tables.inputs import forms
from evictd_worker.tables.native.jit import Ints


class KeyedTBE(torch.nn.Module):
    """Takes a `KeyedJaggedTensor`, and answers as an `EmbeddingBagCollection` does.

    With `pooled=False` it answers as an `EmbeddingCollection`. Keys that no table reads are ignored, and the
    batch's weights are used only if `is_weighted`.
    """

    def __init__(self, tbe: DynamicTBE, *, pooled: bool = True, is_weighted: bool = False) -> None:
        super().__init__()
        self.tbe = tbe
        self._pooled = pooled
        self._is_weighted = is_weighted
        read = [feature for table in tbe.tables.values() for feature in table.features]
        self._feature_of = dict(zip(tbe.features, read, strict=True))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> Any:
        positions = dict(zip(features.keys(), count(), strict=False))
        if missing := set(self._feature_of.values()) - positions.keys():
            raise InputError(f"the batch has no key {min(missing)!r}; it has {features.keys()}")
        keys, router = list(self._feature_of), self.tbe.router
        first_bags, bags = bags_of_keys(
            features, np.array([positions[name] for name in self._feature_of.values()])
        )
        weights = features.weights() if self._is_weighted and self._pooled else None
        request = forms.keyed(
            router,
            features.values(),
            features.offsets(),
            weights,
            keys,
            first_bags,
            bags,
            pooled=self._pooled,
        )
        if not self._pooled:
            lengths = map(features.lengths().narrow, repeat(0), first_bags.tolist(), bags.tolist())
            found = zip(keys, self.tbe.answer(request), lengths, strict=True)
            return {key: JaggedTensor(rows, lengths=own) for key, rows, own in found}

        inverse = features.inverse_indices_or_none()
        if inverse is None and (bags == bags[0]).all():
            dims = router.route(keys).dims
            forms.join_outputs(request, dims, side_by_side=True)
            return KeyedTensor(keys, dims.tolist(), self.tbe.answer(request)[0])
        sums = list(self.tbe.answer(request))
        if inverse is not None:
            samples = dict(zip(*inverse, strict=True))
            sums = [rows[samples[name]] for rows, name in zip(sums, self._feature_of.values(), strict=True)]
        return KeyedTensor.from_tensor_list(keys, sums)


def bags_of_keys(features: Any, positions: Ints) -> tuple[Ints, Ints]:
    """For the keys at these positions in a `KeyedJaggedTensor`, the first bag of each and how many it has."""
    if not features.variable_stride_per_key():
        return positions * features.stride(), np.full(len(positions), features.stride())
    bounds = np.array(features.lengths_offset_per_key())
    return bounds[positions], bounds[positions + 1] - bounds[positions]
