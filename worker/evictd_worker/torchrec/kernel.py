"""A `DynamicTBE` in the place of one of FBGEMM's kernels, between TorchRec's input and output distribution."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup, GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule

from evictd_worker.distributed.rows import recover_ids
from evictd_worker.tables import DynamicTBE


class LearningRate(FusedOptimizer):  # type: ignore[misc]
    """Passes on the rate that schedulers set on `model.fused_optimizer`, at the same moments as FBGEMM's."""

    def __init__(self, tbe: DynamicTBE) -> None:
        self._target = tbe.optimizer.param_groups[0]
        super().__init__({}, {}, [{"params": [], "lr": self._target["lr"]}])

    def step(self, closure: object = None) -> None:
        self._target["lr"] = self.param_groups[0]["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()


class DynamicKernel(BaseEmbedding, FusedOptimizerModule):  # type: ignore[misc]
    """Serves one of TorchRec's groups of tables, in which a table appears once for each of its local shards."""

    def __init__(
        self,
        config: Any,
        tbe: DynamicTBE,
        *,
        pooled: bool,
        row_split: tuple[int, int] | None,
        scores: Mapping[str, Mapping[str, float | None]],
    ) -> None:
        super().__init__()
        self.emb_module = tbe
        self._config = config
        self._optimizer = LearningRate(tbe)
        self._pooled = pooled
        self._row_split = row_split
        output_type = (config.fused_params or {}).get("output_dtype")
        self._output_dtype = output_type.as_dtype() if output_type else torch.float32

        # For each key of the input: its name in the TBE, and which of that table's local shards it asks for.
        self._keys: list[tuple[str, int]] = []
        self._widths: dict[str, list[int]] = {}
        self._scored_keys: list[tuple[int, str, float | None]] = []
        for table in config.embedding_tables:
            for feature in table.feature_names:
                widths = self._widths.setdefault(key := f"{feature}@{table.name}", [])
                if not widths and feature in scores.get(table.name, ()):
                    self._scored_keys.append((len(self._keys), table.name, scores[table.name][feature]))
                self._keys.append((key, len(widths)))
                widths.append(table.local_cols)
        self._features = list(self._widths)

    @property
    def config(self) -> Any:
        return self._config

    @property
    def fused_optimizer(self) -> LearningRate:
        return self._optimizer

    def forward(self, features: Any) -> torch.Tensor:
        ids = features.values()
        if self._row_split:
            ids = recover_ids(ids, *self._row_split)
        weights = features.weights_or_none() if self._config.is_weighted else None
        rows: torch.Tensor
        if len(self._keys) == len(self._features) and not features.variable_stride_per_key():
            rows = self.emb_module.jagged(
                ids, features.offsets(), weights, features=self._features, pooled=self._pooled
            )
        else:
            rows = self._look_up_by_feature(features, ids, weights)
        if self.training and self._scored_keys:
            self._add_scores(features, ids)
        return rows.to(features.device(), self._output_dtype)

    def _add_scores(self, features: Any, ids: torch.Tensor) -> None:
        bounds, weights = features.offset_per_key(), features.weights_or_none()
        for position, table, score in self._scored_keys:
            span = slice(bounds[position], bounds[position + 1])
            if score is None and weights is not None:
                added = weights[span].detach()
            else:
                added = torch.full((span.stop - span.start,), 1.0 if score is None else float(score))
            self.emb_module.add_scores(table, ids[span], added)

    def _look_up_by_feature(
        self, features: Any, ids: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """For a rank with several column shards of a table, and for batch sizes that differ by feature."""
        bounds, bags = features.offset_per_key(), features.lengths_offset_per_key()
        inputs: dict[str, Any] = {}
        for position, (key, shard) in enumerate(self._keys):
            if shard == 0:
                span = slice(bounds[position], bounds[position + 1])
                offsets = features.offsets()[bags[position] : bags[position + 1]] - span.start
                bagged = (ids[span], offsets) if weights is None else (ids[span], offsets, weights[span])
                inputs[key] = bagged if self._pooled else ids[span]
        found = dict(zip(inputs, self.emb_module(inputs).values(), strict=True))
        shards = {key: rows.split(self._widths[key], dim=1) for key, rows in found.items()}
        outputs = [shards[key][shard] for key, shard in self._keys]

        if not self._pooled:
            return torch.cat(outputs)
        if not features.variable_stride_per_key():
            return torch.cat(outputs, dim=1)
        by_sender = map(torch.split, outputs, features.stride_per_key_per_rank())
        return torch.cat([rows.flatten() for sender in zip(*by_sender, strict=True) for rows in sender])

    # The rows are no parameters. The collection's store saves and loads them.

    def state_dict(self, destination: Any = None, *_: object, **__: object) -> Any:
        return {} if destination is None else destination

    def named_parameters_by_table(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())

    def flush(self) -> None:
        """There is no cache to write back."""

    def purge(self) -> None:
        """There is no cache to drop."""


class _MixedLookup:
    """Gives the dynamic groups of a lookup to `make_kernel`, and leaves the static ones to TorchRec."""

    def __init__(self, make_kernel: Callable[[Any], DynamicKernel], options: Mapping[str, Any]) -> None:
        self._make_kernel = make_kernel
        super().__init__(**options)
        del self._make_kernel

    def _create_embedding_kernel(self, config: Any, *arguments: object) -> Any:
        if config.compute_kernel == EmbeddingComputeKernel.CUSTOMIZED_KERNEL:
            return self._make_kernel(config)
        return super()._create_embedding_kernel(config, *arguments)  # type: ignore[misc]

    @property
    def module(self) -> "_MixedLookup":
        """TorchRec expects DDP around a data-parallel lookup, but one without static tables has none."""
        return self


class PooledLookup(_MixedLookup, GroupedPooledEmbeddingsLookup):  # type: ignore[misc]
    def _forward_with_vbe_merging(self, features_by_group: list[Any], device: torch.device) -> torch.Tensor:
        # Only FBGEMM's kernels can write into one shared buffer.
        outputs = [rows.flatten() for rows in self._forward(features_by_group)]
        merged: torch.Tensor = self._merge_variable_batch_embeddings(
            outputs, self._vbe_splits(features_by_group)
        )
        return merged


class SequenceLookup(_MixedLookup, GroupedEmbeddingsLookup):  # type: ignore[misc]
    pass
