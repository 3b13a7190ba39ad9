"""The sharders that a user hands to `DistributedModelParallel`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from evictd_core.accounting import SHARDING_TYPES
from evictd_core.errors import InputError
from evictd_worker.tables import Table
from evictd_worker.tables.spill.disk import prepare_folder
from evictd_worker.tables.spill.settings import as_settings
from evictd_worker.torchrec.collections import (
    DynamicCollection,
    ShardedDynamicEmbeddingBagCollection,
    ShardedDynamicEmbeddingCollection,
)
from evictd_worker.torchrec.plans import PlanFile, PlanSource
from evictd_worker.torchrec.settings import dynamic_table
from evictd_worker.torchrec.store import CollectionStore
from evictd_worker.torchrec.upstream import (
    EmbeddingBagCollectionSharder,
    EmbeddingCollectionSharder,
    EmbeddingComputeKernel,
    ShardingEnv2D,
)

_VIRTUAL_ROWS = 1_000_000
"""The size that TorchRec's planner is told for a virtual table without a trigger count."""
_OPTIMIZER_MARKS = ("_optimizer_classes", "_optimizer_kwargs", "_in_backward_optimizers")
_TBE_OPTIONS = (
    "seed",
    "grad_scaler",
    "clock",
    "update",
    "weight_decay",
    "weight_decay_mode",
    "max_gradient",
    "spill",
)
_owners: WeakKeyDictionary[object, dict[str, str]] = WeakKeyDictionary()
"""For the environment of each sharded model, the first collection that had a table of each name."""


class _DynamicSharder:
    """What the two sharders have in common. It comes before TorchRec's class."""

    fused_params: Mapping[str, Any] | None
    qcomm_codecs_registry: Any

    def __init__(
        self,
        tables: Iterable[Table | str] = (),
        *,
        plan: PlanSource | None = None,
        **options: Any,
    ) -> None:
        self._tbe_options = {name: options.pop(name) for name in _TBE_OPTIONS if name in options}
        if settings := as_settings(self._tbe_options.get("spill")):
            prepare_folder(settings)  # Also on ranks that get no shard, so that all raise alike.
        super().__init__(**options)
        self._chosen: dict[str, Table | None] = {}
        for table in [tables] if isinstance(tables, str | Table) else tables:
            if not isinstance(table, str | Table):
                raise InputError(f"tables holds {table!r:.60}; give each as a Table, or by its name")
            name = table if isinstance(table, str) else table.name
            if name in self._chosen:
                raise InputError(f"table {name!r} is given twice")
            self._chosen[name] = None if isinstance(table, str) else table
        self._plan = None if plan is None else PlanFile(plan)
        for name in self._plan.dynamic_tables if self._plan else ():
            self._chosen.setdefault(name, None)

    def _configs(self, module: Any) -> list[Any]:
        raise NotImplementedError

    def _dynamic_tables(self, module: Any) -> dict[str, Table]:
        return {
            config.name: dynamic_table(config, self._chosen.get(config.name))
            for config in self._configs(module)
            if config.name in self._chosen or config.use_virtual_table
        }

    def shardable_parameters(self, module: Any) -> dict[str, torch.nn.Parameter]:
        """Show the planner each dynamic table at its trigger count, since its num_embeddings means nothing."""
        parameters: dict[str, torch.nn.Parameter] = super().shardable_parameters(module)  # type: ignore[misc]
        try:
            tables = self._dynamic_tables(module)
        except InputError:
            return parameters  # only rank 0 plans, so leave it to `shard` to raise on all
        for config in self._configs(module):
            if table := tables.get(config.name):
                rows = table.trigger_count or (
                    _VIRTUAL_ROWS if config.use_virtual_table else config.num_embeddings
                )
                if table.counts_per_rank and torch.distributed.is_initialized():
                    rows *= torch.distributed.get_world_size()
                rows += -rows % (config.total_num_buckets or 1)
                shown = torch.empty(rows, table.dim, dtype=table.dtype, device="meta")
                weight = torch.nn.Parameter(shown, requires_grad=shown.is_floating_point())
                original = vars(parameters[config.name])
                vars(weight).update({mark: original[mark] for mark in _OPTIMIZER_MARKS if mark in original})
                parameters[config.name] = weight
        return parameters

    def shard(
        self,
        module: Any,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        device = device or torch.device("cpu")
        tables = self._dynamic_tables(module)
        if tables and isinstance(env, ShardingEnv2D):
            raise InputError(
                f"table {next(iter(tables))!r} is dynamic, and DMPCollection cannot train it: its replicas average "
                "rows by position, and those of a dynamic table would hold different IDs; use DistributedModelParallel"
            )
        # `params` is changed in place, so that the model's `plan` shows what is really done.
        for name, weight in self.shardable_parameters(module).items():
            if self._plan and name in self._plan.tables:
                rows, dim = weight.shape
                params[name] = self._plan.apply(name, (rows, dim), params[name], env.world_size, device.type)
            if name in tables:
                params[name].compute_kernel = EmbeddingComputeKernel.CUSTOMIZED_KERNEL.value
        if not tables:
            return super().shard(module, params, env, device, module_fqn)  # type: ignore[misc]
        path, owners = module_fqn or "embeddings", _owners.setdefault(env, {})
        for name, table in tables.items():
            if owners.setdefault(name, path) != path:  # Names are unique in a job.
                tables[name] = replace(table, name=f"{path}.{name}")
        return self._shard_dynamic(
            path,
            tables,
            self._tbe_options,
            module=module,
            table_name_to_parameter_sharding=params,
            env=env,
            fused_params=self.fused_params,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
        )

    def _shard_dynamic(self, *arguments: Any, **options: Any) -> DynamicCollection:
        raise NotImplementedError


class DynamicEmbeddingBagCollectionSharder(_DynamicSharder, EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """Shards an `EmbeddingBagCollection`, and makes some of its tables dynamic.

    Those are the `tables`, given as `Table`s or by name, and any with `use_virtual_table`. Each collection's
    dynamic tables form one TBE, named by its path in the model. `plan` is the output of `evictd plan --json`,
    or the path to it: its tables go where it says, and its dynamic ones are dynamic. `seed`, `grad_scaler`,
    `clock`, `update`, `weight_decay`, `weight_decay_mode`, `max_gradient` and `spill` are `DynamicTBE`'s, and other
    arguments, such as `fused_params`, are TorchRec's.

    The config gives a table's data type, unless its `Table` asks for `torch.int8`. Weight decay follows FBGEMM: it is
    decoupled under Adam, as `weight_decay_mode` says under row-wise Adagrad, and otherwise ignored with a warning. If
    an earlier collection has a dynamic table of the same name, the later one is known as `PATH.NAME`.
    """

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """All of them, though TorchRec's planner keeps the row-wise ones from CPUs."""
        return list(SHARDING_TYPES)

    def _configs(self, module: Any) -> list[Any]:
        return list(module.embedding_bag_configs())

    def _shard_dynamic(self, *arguments: Any, **options: Any) -> DynamicCollection:
        order = self._sharded_module_order_overwrite
        return ShardedDynamicEmbeddingBagCollection(
            *arguments, **options, sharded_module_order_overwrite=order
        )


class DynamicEmbeddingCollectionSharder(_DynamicSharder, EmbeddingCollectionSharder):  # type: ignore[misc]
    """As `DynamicEmbeddingBagCollectionSharder`, for an `EmbeddingCollection`."""

    def _configs(self, module: Any) -> list[Any]:
        return list(module.embedding_configs())

    def _shard_dynamic(self, *arguments: Any, **options: Any) -> DynamicCollection:
        return ShardedDynamicEmbeddingCollection(*arguments, **options)


def dynamic_stores(model: torch.nn.Module) -> list[CollectionStore]:
    """What to give the `Agent` of a sharded model: a store for each collection that has dynamic tables."""
    collections = [module for module in model.modules() if isinstance(module, DynamicCollection)]
    found = [name for collection in collections for name in collection._tables]
    for sharder in getattr(model, "sharders", ()):
        if isinstance(sharder, _DynamicSharder) and (unknown := sharder._chosen.keys() - found):
            raise InputError(
                f"table {min(unknown)!r} was given to a sharder, but is no dynamic table of the model"
            )
    if not collections:
        raise InputError("the model has no dynamic tables; shard it with one of evictd's sharders first")
    return [collection.dynamic_tables for collection in collections]
