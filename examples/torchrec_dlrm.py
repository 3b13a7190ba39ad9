"""TorchRec's DLRM with two dynamic tables and a static one, on synthetic clicks.

    evictd serve --memory-target 2MiB &
    torchrun --nproc-per-node 2 examples/torchrec_dlrm.py

The lines marked "evictd" are all that an existing script gains.
"""

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from evictd_worker import Agent, Table
from evictd_worker.estimates import estimate_footprint
from evictd_worker.torchrec import DynamicEmbeddingBagCollectionSharder, dynamic_stores

DIM, BATCH, STEPS = 16, 256, 200


def clicks():
    """Users come and go, and whether they click depends on the item."""
    for step in range(STEPS):
        user = torch.randint(2000, (BATCH,)) + 100 * step + 2**50
        item = (torch.rand(BATCH) ** 4 * 20_000).long() * 7919
        country = user % 200
        ids = torch.cat([user, item, country])
        features = KeyedJaggedTensor(["user", "item", "country"], ids, lengths=torch.ones_like(ids))
        yield Batch(torch.rand(BATCH, 4), features, labels=item % 2)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
device = torch.device("cpu")

rows = {"user": 10_000, "item": 10_000, "country": 200}
tables = [EmbeddingBagConfig(count, DIM, name) for name, count in rows.items()]
embeddings = EmbeddingBagCollection(tables, device=torch.device("meta"))
_apply_optimizer_in_backward(RowWiseAdagrad, embeddings.parameters(), {"lr": 0.1})
model = DLRMTrain(DLRM(embeddings, 4, [DIM], [32, 1], dense_device=device))

sharder = DynamicEmbeddingBagCollectionSharder(  # evictd
    [Table("user", DIM, trigger_count=4000, policy="lru"), Table("item", DIM, trigger_count=6000)]
)
constraints = {"user": ParameterConstraints(sharding_types=["row_wise"])}
planner = EmbeddingShardingPlanner(
    Topology(dist.get_world_size(), device.type), BATCH, constraints=constraints
)
plan = planner.collective_plan(model, [sharder], dist.group.WORLD)
model = DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder])

dense = dict(in_backward_optimizer_filter(model.named_parameters()))
adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
pipeline = TrainPipelineSparseDist(model, CombinedOptimizer([model.fused_optimizer, adam]), device)

stores, batches = dynamic_stores(model), clicks()  # evictd
with Agent(stores, footprint=estimate_footprint(model, BATCH)) as agent:  # evictd
    for step in range(1, STEPS + 1):
        loss, _, _ = pipeline.progress(batches)
        agent.step()  # evictd
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}, IDs on rank 0: {stores[0].counts()}")
dist.destroy_process_group()
