"""The peers of the table benchmarks: TorchRec's managed collision (MCH) and FBGEMM's static TBE."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LFU_EvictionPolicy,
    LRU_EvictionPolicy,
    MCHManagedCollisionModule,
)
from torchrec.sparse.jagged_tensor import JaggedTensor

MCH_POLICIES = {
    "LFU": LFU_EvictionPolicy,
    "LRU": LRU_EvictionPolicy,
    "DistanceLFU": DistanceLFU_EvictionPolicy,
}


def managed_collision(rows, policy, interval):
    """MCH with room for `rows` IDs. Its one further row, number `rows`, is shared by all IDs that have none."""
    return MCHManagedCollisionModule(
        zch_size=rows + 1,
        device=torch.device("cpu"),
        eviction_policy=MCH_POLICIES[policy](),
        eviction_interval=interval,
    )


def jagged(ids):
    return {"ids": JaggedTensor(values=ids, lengths=torch.ones_like(ids))}


def remap(mch, ids):
    """One training step of MCH: note the IDs, evict if it is time, and return their rows."""
    rows = mch(jagged(ids))["ids"].values()
    mch.evict()
    return rows


def static_tbe(tables, rows, dim, lr):
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * tables,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
