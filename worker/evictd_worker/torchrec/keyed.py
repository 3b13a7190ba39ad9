"""TorchRec's inputs and outputs for a `DynamicTBE`, without sharding."""

from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from evictd_core.errors import InputError
from evictd_worker.tables import DynamicTBE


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

    def forward(self, features: Any) -> Any:
        by_feature = features.to_dict()
        if missing := set(self._feature_of.values()) - by_feature.keys():
            raise InputError(f"the batch has no key {min(missing)!r}; it has {features.keys()}")
        jagged = {key: by_feature[feature] for key, feature in self._feature_of.items()}
        if not self._pooled:
            rows = self.tbe({key: bags.values() for key, bags in jagged.items()})
            return {key: JaggedTensor(rows[key], lengths=bags.lengths()) for key, bags in jagged.items()}

        sums = self.tbe(
            {
                key: (bags.values(), bags.offsets()[:-1], *([bags.weights()] if self._is_weighted else []))
                for key, bags in jagged.items()
            }
        )
        if (inverse := features.inverse_indices_or_none()) is not None:
            samples = dict(zip(*inverse, strict=True))
            sums = {key: sums[key][samples[feature]] for key, feature in self._feature_of.items()}
        return KeyedTensor.from_tensor_list(list(jagged), [sums[key] for key in jagged])
