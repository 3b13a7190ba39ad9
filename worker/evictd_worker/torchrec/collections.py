"""TorchRec's sharded collections, with some of their tables dynamic.

Dynamic tables stay in the same shardings as static ones, and share their all-to-all calls. Three things are
changed: the kernel that serves them, the IDs on their way to row shards, and the division for mean pooling.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from evictd_core.accounting import COLUMN_SPLITS, ROW_SPLITS
from evictd_core.errors import InputError
from evictd_worker.distributed.column_blocks import ColumnBlockTBE
from evictd_worker.distributed.overflows import Ballot, ballot_among
from evictd_worker.distributed.replicas import ReplicatedTBE
from evictd_worker.row_shards import scramble
from evictd_worker.tables import DynamicTBE, Table
from evictd_worker.tables.saving.static_tables import hand_down
from evictd_worker.torchrec.kernel import DynamicKernel, PooledLookup, SequenceLookup
from evictd_worker.torchrec.layout import check_equal_widths, local_table
from evictd_worker.torchrec.prefetching import prefetch_on_arrival
from evictd_worker.torchrec.settings import feature_scores, optimizer_options
from evictd_worker.torchrec.store import CollectionStore
from evictd_worker.torchrec.upstream import (
    EmbeddingComputeKernel,
    KeyedTensor,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    ShardingType,
    configs,
    get_gradient_division,
    maybe_td_to_kjt,
)


class DynamicCollection:
    """What the pooled and the sequence collection have in common. It comes before TorchRec's class."""

    pooled: bool
    _is_in_forward = False
    _env: Any
    _device: torch.device
    _lookups: list[Any]
    _input_dists: list[Any]
    _table_name_to_config: Mapping[str, Any]
    module_sharding_plan: Mapping[str, Any]

    def __init__(
        self, tbe: str, tables: Mapping[str, Table], tbe_options: Mapping[str, Any], **torchrec_options: Any
    ) -> None:
        self._tbe_name = tbe
        self._tables = tables
        self._tbe_options = dict(tbe_options)
        self._optimizers: dict[str, dict[str, Any]] = {}
        self._tbes: list[DynamicTBE] = []
        self._built = False
        self.updates_at_the_step = tbe_options.get("update") == "step"
        self.job_ranks = tuple(dist.get_process_group_ranks(torchrec_options["env"].process_group))
        scaler = tbe_options.get("grad_scaler")
        self._ballot = ballot_among(self.job_ranks, scaler) if scaler else None
        super().__init__(**torchrec_options)
        dims = {table.name: table.dim for table in tables.values()}
        self.dynamic_tables = CollectionStore(tbe, dims, dist.get_rank(), self._tbes)
        self._built = True

    def _shardings(self) -> list[tuple[str, Any]]:
        """Each sharding type in use, and TorchRec's object for it, in the order of `_lookups`."""
        raise NotImplementedError

    def _forget_dynamic_configs(self) -> None:
        """Keep TorchRec from initialising dynamic tables, checking their IDs' range or scoring them."""
        raise NotImplementedError

    def create_grouped_sharding_infos(self, *arguments: Any) -> dict[str, list[Any]]:
        grouped: dict[str, list[Any]] = super().create_grouped_sharding_infos(*arguments)  # type: ignore[misc]
        self._forget_dynamic_configs()
        for kind, infos in grouped.items():
            static = [info for info in infos if info.embedding_config.name not in self._tables]
            dynamic = [self._disguise(info) for info in infos if info.embedding_config.name in self._tables]
            # Copies must reach their TBEs in one order on every rank, for the gate and for collectives.
            grouped[kind] = static + sorted(dynamic, key=lambda info: info.fused_params["evictd_group"])
        return grouped

    def _disguise(self, info: Any) -> Any:
        """Describe a dynamic table so that TorchRec groups it with just those that one TBE can serve."""
        name, sharding = info.embedding_config.name, info.param_sharding
        self._optimizers[name] = optimizer_options(name, info.fused_params)
        holders = sorted(set(sharding.ranks)) if sharding.sharding_type in COLUMN_SPLITS else []
        fused_params = {key: value for key, value in info.fused_params.items() if key == "output_dtype"}
        fused_params["evictd_group"] = repr((holders, self._optimizers[name]))
        config = replace(
            info.embedding_config,
            # With one row in all, TorchRec sends an ID to shard `ID % shards` as `ID // shards`, unsigned.
            num_embeddings=1,
            data_type=configs.DataType.FP32,
            pooling=configs.PoolingType.SUM if self.pooled else configs.PoolingType.NONE,
            use_virtual_table=False,
            virtual_table_eviction_policy=None,
            stash_weights=False,
        )
        return replace(info, embedding_config=config, fused_params=fused_params)

    def _create_lookups(self) -> None:
        plan, rank = self.module_sharding_plan, self._env.rank
        if not self.pooled:
            check_equal_widths(plan)
        local = {
            name: local_table(table, plan[name], rank, self.job_ranks)
            for name, table in self._tables.items()
            if plan[name].sharding_type == "data_parallel" or rank in plan[name].ranks
        }
        for kind, sharding in self._shardings():
            groups = sharding._grouped_embedding_configs_per_rank[rank]
            options = {
                "grouped_configs": groups,
                "pg": self._env.process_group,
                "device": self._device,
                "env": self._env,
            }
            make_kernel = partial(self._make_kernel, kind, local)
            if not any(map(_is_dynamic, groups)):
                self._lookups.append(sharding.create_lookup())
            elif self.pooled:
                options["sharding_type"] = ShardingType.ROW_WISE if kind in ROW_SPLITS else None
                options["scale_weight_gradients"] = kind != "data_parallel"
                self._lookups.append(PooledLookup(make_kernel, options))
            else:
                self._lookups.append(SequenceLookup(make_kernel, options))
            if self._ballot:
                self._lookups[-1].register_forward_hook(partial(_expect_a_vote, self._ballot))

    def _make_kernel(self, kind: str, local: Mapping[str, Table], group: Any) -> DynamicKernel:
        by_name = {name: local[name] for name in group.table_names()}
        tables = list(by_name.values())
        placement = tables[0].placement
        assert placement is not None
        options = self._optimizers[next(iter(by_name))] | self._tbe_options
        tbe: DynamicTBE
        if placement.replicas > 1:
            tbe = ReplicatedTBE(self._tbe_name, tables, **options)
        elif placement.blocks > 1:
            tbe = ColumnBlockTBE(self._tbe_name, tables, **options)
        else:
            tbe = DynamicTBE(self._tbe_name, tables, **options)
        tbe._act_as_a_static_shard(self._ballot, self._env.world_size if get_gradient_division() else 1)
        self._tbes.append(tbe)
        row_split = (placement.shard, placement.shards) if kind in ROW_SPLITS else None
        scored = (name for name, table in by_name.items() if table.policy == "score")
        scores = {name: feature_scores(self._table_name_to_config[name]) for name in scored}
        names = {name: table.name for name, table in by_name.items()}
        return DynamicKernel(group, tbe, pooled=self.pooled, row_split=row_split, scores=scores, names=names)

    def init_data_parallel(self) -> None:
        """As TorchRec's, except that DDP refuses a lookup with no parameters."""
        for position, (kind, _) in enumerate(self._shardings()):
            lookup = self._lookups[position]
            if kind == "data_parallel" and list(lookup.parameters()):
                self._lookups[position] = DistributedDataParallel(
                    lookup,
                    device_ids=[self._device] if self._device.type == "cuda" else None,
                    process_group=self._env.process_group,
                    gradient_as_bucket_view=True,
                    static_graph=True,
                )

    def _create_input_dist(self, *arguments: Any, **options: Any) -> None:
        super()._create_input_dist(*arguments, **options)  # type: ignore[misc]
        for (kind, sharding), input_dist in zip(self._shardings(), self._input_dists, strict=True):
            if kind not in ROW_SPLITS:
                continue
            by_host = getattr(sharding, "_grouped_embedding_configs_per_node", None)
            spans, start = [], 0
            for group in chain(*by_host) if by_host else sharding._grouped_embedding_configs:
                if _is_dynamic(group):
                    spans.append((start, start + group.num_features()))
                start += group.num_features()
            if spans:
                input_dist.register_forward_pre_hook(partial(_scramble_keys, spans))

    def forward(self, *arguments: Any, **options: Any) -> Any:
        self._is_in_forward = True
        try:
            return super().forward(*arguments, **options)  # type: ignore[misc]
        finally:
            self._is_in_forward = False

    def input_dist(self, ctx: Any, features: Any) -> Any:
        request = super().input_dist(ctx, features)  # type: ignore[misc]
        if self._tbe_options.get("spill") and not self._is_in_forward:  # Only a pipeline comes ahead of time.
            lookups = (getattr(lookup, "module", lookup) for lookup in self._lookups)
            prefetchers = [getattr(lookup, "prefetch_spilled", None) for lookup in lookups]
            prefetch_on_arrival(request, self._env.process_group, prefetchers)
        return request

    def update_shards(self, *arguments: Any, **options: Any) -> None:
        raise InputError(
            f"{self._tbe_name!r} has dynamic tables, which TorchRec cannot move while it runs; "
            "save a checkpoint, and load it under the new plan"
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        if not self._built:
            # TorchRec is copying the unsharded module's weights, and a dynamic table starts empty.
            state_dict = {
                key: value for key, value in state_dict.items() if key.split(".")[1] not in self._tables
            }
        return super().load_state_dict(state_dict, *arguments, **options)  # type: ignore[misc]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if self._built:
            hand_down(state_dict, prefix, "dynamic_tables", self._tables)
        super()._load_from_state_dict(state_dict, prefix, *arguments)  # type: ignore[misc]


def _expect_a_vote(ballot: Ballot, _lookup: object, _features: object, output: torch.Tensor) -> None:
    ballot.expect(output)


def _is_dynamic(group: Any) -> bool:
    return bool(group.compute_kernel == EmbeddingComputeKernel.CUSTOMIZED_KERNEL)


def _scramble_keys(spans: Sequence[tuple[int, int]], _: torch.nn.Module, inputs: tuple[Any]) -> tuple[Any]:
    """Scramble the IDs of the keys in `spans`, and leave the caller's batch as it was."""
    features = copy.copy(inputs[0])
    values, chosen = features.values().long(), None
    if sum(end - first for first, end in spans) < len(features.keys()):
        # Slicing by `offset_per_key` would wait for a copy from the device.
        places = torch.arange(len(values), device=values.device)
        offsets, bags = features.offsets(), features.lengths_offset_per_key()
        inside = [(offsets[bags[first]] <= places) & (places < offsets[bags[end]]) for first, end in spans]
        chosen = reduce(torch.logical_or, inside)
    values = scramble(values) if chosen is None else torch.where(chosen, scramble(values), values)
    features._values, features._jt_dict = values, None
    return (features,)


class ShardedDynamicEmbeddingBagCollection(DynamicCollection, ShardedEmbeddingBagCollection):  # type: ignore[misc]
    pooled = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Static tables get TorchRec's own division, as if they were alone. It misses grid shards, takes weights for
        # lengths, and also hits tables that are not split by rows, so dynamic tables get ours.
        self._pooling_type_to_rs_features: dict[str, list[str]] = defaultdict(list)
        self._mean_features: dict[str, tuple[str, int | None]] = {}
        """For outputs, their feature and its padding."""
        dynamic_outputs = set()
        for kind, infos in self.sharding_type_to_sharding_infos.items():
            for config in (info.embedding_config for info in infos):
                pooling = self._table_name_to_config[config.name].pooling
                if table := self._tables.get(config.name):
                    dynamic_outputs.update(config.embedding_names)
                    if kind in ROW_SPLITS and pooling == configs.PoolingType.MEAN:
                        outputs = zip(config.embedding_names, config.feature_names, strict=True)
                        self._mean_features |= {
                            name: (feature, table.padding_id) for name, feature in outputs
                        }
                elif kind in ("row_wise", "table_row_wise"):
                    self._pooling_type_to_rs_features[pooling.value] += config.feature_names
        self._has_mean_pooling_callback = configs.PoolingType.MEAN.value in self._pooling_type_to_rs_features
        self._is_dynamic_output = torch.tensor(
            [name in dynamic_outputs for name in self._embedding_names], device=self._device
        )

    def _shardings(self) -> list[tuple[str, Any]]:
        return list(zip(self._sharding_types, self._embedding_shardings, strict=True))

    def _forget_dynamic_configs(self) -> None:
        configs: list[Any] = self._embedding_bag_configs
        self._embedding_bag_configs: list[Any] = [
            config for config in configs if config.name not in self._tables
        ]

    def input_dist(self, ctx: Any, features: Any) -> Any:
        features = maybe_td_to_kjt(features)
        awaitable = super().input_dist(ctx, features)
        sizes = self._by_column(self._bag_sizes(features)) if self._mean_features else 1
        if self._has_mean_pooling_callback:
            ctx.divisor = torch.where(self._by_column(self._is_dynamic_output), sizes, ctx.divisor)
        elif self._mean_features:
            ctx.divisor = sizes
        return awaitable

    def output_dist(self, ctx: Any, output: list[torch.Tensor]) -> Any:
        return self._then_divide(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return self._then_divide(ctx, super().compute_and_output_dist(ctx, input))

    def _bag_sizes(self, features: Any) -> torch.Tensor:
        """For each sample and output key, what its sum is to be divided by."""
        inverse = features.inverse_indices_or_none()
        sizes = {}
        for name, (feature, padding_id) in self._mean_features.items():
            bags = features[feature]
            lengths = bags.lengths()
            if padding_id is not None:
                real_before = functional.pad((bags.values() != padding_id).cumsum(0), (1, 0))
                lengths = real_before[bags.offsets()].diff()
            lengths = lengths.clamp(min=1)
            sizes[name] = lengths if inverse is None else lengths[inverse[1][inverse[0].index(feature)]]
        ones = torch.ones_like(next(iter(sizes.values())))
        return torch.stack([sizes.get(name, ones) for name in self._embedding_names], dim=1)

    def _by_column(self, by_output: torch.Tensor) -> torch.Tensor:
        return by_output.repeat_interleave(self._dim_per_key, dim=-1, output_size=sum(self._embedding_dims))

    def _then_divide(self, ctx: Any, awaitable: Any) -> Any:
        def divide(sums: Any) -> Any:
            return KeyedTensor(sums.keys(), sums.length_per_key(), sums.values() / ctx.divisor)

        if self._mean_features and not self._has_mean_pooling_callback:
            awaitable.callbacks.append(divide)
        return awaitable


class ShardedDynamicEmbeddingCollection(DynamicCollection, ShardedEmbeddingCollection):  # type: ignore[misc]
    pooled = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._use_index_dedup = False  # it needs IDs below num_embeddings

    def _shardings(self) -> list[tuple[str, Any]]:
        return list(self._sharding_type_to_sharding.items())

    def _forget_dynamic_configs(self) -> None:
        configs: list[Any] = self._embedding_configs
        self._embedding_configs: list[Any] = [config for config in configs if config.name not in self._tables]
