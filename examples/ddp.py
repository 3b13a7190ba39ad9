"""Replicated dynamic tables under plain DistributedDataParallel, on synthetic clicks. No TorchRec is needed.

evictd serve --memory-target 1MiB &
torchrun --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

from evictd_worker import Agent, Table
from evictd_worker.distributed import ReplicatedTBE
from evictd_worker.estimates import estimate_footprint

DIM, BATCH, STEPS = 16, 256, 200


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [Table("user", DIM, trigger_count=4000), Table("item", DIM, trigger_count=6000)]
        self.tbe = ReplicatedTBE("tbe1", tables, optimizer="rowwise_adagrad", lr=0.1)
        self.top = nn.Sequential(nn.Linear(2 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user, item):
        rows = self.tbe({"user": user, "item": item})
        return self.top(torch.cat([rows["user"], rows["item"]], dim=1)).squeeze(1)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(Clicks())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
tbe = model.module.tbe

with Agent([tbe], footprint=estimate_footprint(model, BATCH)) as agent:
    for step in range(1, STEPS + 1):
        # Users come and go, and whether they click depends on the item.
        user = torch.randint(2000, (BATCH,)) + 100 * step + 2**50
        item = (torch.rand(BATCH) ** 4 * 20_000).long() * 7919
        loss = nn.functional.binary_cross_entropy_with_logits(model(user, item), (item % 2).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        agent.step()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}, IDs on every rank: {tbe.counts()}")
dist.destroy_process_group()
