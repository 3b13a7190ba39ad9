"""All that evictd takes from TorchRec. Importing it checks that the installed release has the private names too."""

import inspect
import re
from collections.abc import Iterator
from importlib import metadata

OLDEST, NEWEST_TESTED = (1, 7), (1, 9)


def _installed() -> str:
    """A build from source may not say."""
    try:
        return metadata.version("torchrec")
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _unsupported(cause: str) -> ImportError:
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST_TESTED))
    return ImportError(
        f"evictd works with TorchRec {oldest} to {newest}, and this is TorchRec {_installed()}, which {cause}; "
        f"run `pip install --no-deps 'torchrec>={oldest},<={newest}.99'`, "
        "or use DynamicTBE without evictd_worker.torchrec"
    )


if (_release := re.match(r"(\d+)\.(\d+)", _installed())) and tuple(map(int, _release.groups())) < OLDEST:
    raise _unsupported("is older")

import torchrec  # noqa: E402, F401  Its own failures, such as a missing FBGEMM, are not about versions.

try:
    from torchrec.distributed.comm import get_local_size
    from torchrec.distributed.comm_ops import get_gradient_division
    from torchrec.distributed.embedding import EmbeddingCollectionSharder, ShardedEmbeddingCollection
    from torchrec.distributed.embedding_kernel import BaseEmbedding
    from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup, GroupedPooledEmbeddingsLookup
    from torchrec.distributed.embedding_sharding import FusedKJTListSplitsAwaitable, KJTListSplitsAwaitable
    from torchrec.distributed.embedding_types import EmbeddingComputeKernel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
    from torchrec.distributed.planner.utils import placement
    from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
    from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding
    from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding
    from torchrec.distributed.types import (
        Awaitable,
        CacheParams,
        EnumerableShardingSpec,
        ShardingEnv2D,
        ShardingType,
        ShardMetadata,
    )
    from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
    from torchrec.modules import embedding_configs as configs
    from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
    from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule
    from torchrec.optim.keyed import KeyedOptimizerWrapper
    from torchrec.optim.warmup import WarmupOptimizer
    from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt
except ImportError as error:
    raise _unsupported(f"differs from them ({error})") from error

__all__ = [
    "Awaitable", "BaseEmbedding", "CacheParams", "EmbeddingBagCollection", "EmbeddingBagCollectionSharder",
    "EmbeddingCollection", "EmbeddingCollectionSharder", "EmbeddingComputeKernel", "EnumerableShardingSpec",
    "FusedKJTListSplitsAwaitable", "FusedOptimizer", "FusedOptimizerModule", "GroupedEmbeddingsLookup",
    "GroupedPooledEmbeddingsLookup", "JaggedTensor", "KJTListSplitsAwaitable", "KeyedTensor", "ShardMetadata",
    "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection", "ShardingEnv2D", "ShardingType", "configs",
    "get_gradient_division", "get_local_size", "maybe_td_to_kjt", "optimizer_type_to_emb_opt_type", "placement",
]  # fmt: skip

_OF_COLLECTIONS = (
    "_create_input_dist _create_lookups _device _env _input_dists _lookups _table_name_to_config"
)
_OF_LOOKUPS = "_create_embedding_kernel _emb_modules _feature_splits"
PRIVATE_NAMES = {
    ShardedEmbeddingBagCollection: f"""{_OF_COLLECTIONS} _dim_per_key _embedding_bag_configs _embedding_dims
        _embedding_names _embedding_shardings _has_mean_pooling_callback _pooling_type_to_rs_features
        _sharding_types""",
    ShardedEmbeddingCollection: f"{_OF_COLLECTIONS} _embedding_configs _sharding_type_to_sharding _use_index_dedup",
    EmbeddingBagCollectionSharder: "_sharded_module_order_overwrite",
    GroupedEmbeddingsLookup: _OF_LOOKUPS,
    GroupedPooledEmbeddingsLookup: f"{_OF_LOOKUPS} _forward _forward_with_vbe_merging _vbe_splits",
    Awaitable: "_wait_impl",
    BaseRwEmbeddingSharding: "_grouped_embedding_configs _grouped_embedding_configs_per_rank",
    BaseTwRwEmbeddingSharding: "_grouped_embedding_configs_per_node _grouped_embedding_configs_per_rank",
    BaseGridEmbeddingSharding: "_grouped_embedding_configs_per_node _grouped_embedding_configs_per_rank",
    KeyedJaggedTensor: "_jt_dict _values",
    KeyedOptimizerWrapper: "_optimizer",
    WarmupOptimizer: "_get_warmup_state _optimizer _warmup_param",
}
"""The methods that evictd calls or overrides, and the attributes that it reads or sets."""


def _names_in(kind: type) -> Iterator[str]:
    """An attribute exists only on instances, so it is looked for in the code of the methods."""
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("torchrec") else ():
            yield name
            if inspect.isfunction(member):
                yield from inspect.unwrap(member).__code__.co_names


def check_private_names() -> None:
    for kind, names in PRIVATE_NAMES.items():
        if missing := set(names.split()).difference(_names_in(kind)):
            raise _unsupported(f"has no {kind.__name__}.{min(missing)}")


check_private_names()
