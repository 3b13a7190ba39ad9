"""A sharded two-tower model that outlives a crash, resumes on more ranks, and feeds a server.

    evictd serve --memory-target 1MiB &
    python examples/two_towers/serve.py run &
    torchrun --nproc-per-node 2 examples/two_towers/train.py run --crash-at 80
    torchrun --nproc-per-node 3 examples/two_towers/train.py run

The first job is killed in the middle of its second checkpoint, and the next goes on from the first. After each export,
the trainer and the server score the same batch.
"""

import argparse
import os
import signal
import sys
import time
from multiprocessing.connection import Client
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import RowWiseAdagrad
from towers import DIM, Towers

from evictd_worker import Agent, Table
from evictd_worker.distributed import load_checkpoint, save_checkpoint, save_export
from evictd_worker.torchrec import DynamicEmbeddingBagCollectionSharder, dynamic_stores

BATCH, STEPS, EXPORT_EVERY, CHECKPOINT_EVERY = 128, 100, 5, 40


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(10_000, DIM, name) for name in ("user", "item")]
        self.tables, self.towers = EmbeddingBagCollection(tables, device=torch.device("meta")), Towers()
        _apply_optimizer_in_backward(RowWiseAdagrad, self.tables.parameters(), {"lr": 0.1})

    def forward(self, ids):
        values = torch.cat(list(ids.values()))
        batch = KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))
        return self.towers(self.tables(batch).to_dict())


def sharded(model):
    sharder = DynamicEmbeddingBagCollectionSharder([Table("user", DIM), Table("item", DIM)])
    constraints = {name: ParameterConstraints(sharding_types=["row_wise"]) for name in ("user", "item")}
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), BATCH, constraints=constraints)
    plan = planner.collective_plan(model, [sharder], dist.group.WORLD)
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=[sharder])


def clicks(step):
    """Users come and go, and whether they click depends on the item."""
    user = torch.randint(2000, (BATCH,)) + 100 * step + 2**50
    item = (torch.rand(BATCH) ** 4 * 5000).long() * 7919
    return {"user": user, "item": item}, (item % 2).float()


def ask_server(folder, ids):
    while not (folder / "server").exists():
        time.sleep(0.1)
    with Client(str(folder / "server")) as server:
        server.send({feature: values.tolist() for feature, values in ids.items()})
        return torch.tensor(server.recv())


def export_and_compare(model, folder, step):
    report = save_export(model, folder / "exports")  # all ranks together
    ids, _ = clicks(step)
    with torch.no_grad():
        scores = model.eval()(ids)
    model.train()
    if dist.get_rank() == 0:
        torch.save(model.module.towers.state_dict(), folder / "towers.pt")
        gap = (ask_server(folder, ids) - scores).abs().max()
        print(f"step {step}: export {report.number}; the server's scores differ by {gap:g}", flush=True)


def crash_before_the_next_rename():
    """A save has then written its files, but not yet replaced the index."""
    sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.SIGKILL))


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--crash-at", type=int, metavar="STEP", help="kill -9 rank 0 in this step's checkpoint")
options = parser.parse_args()
checkpoint = options.folder / "checkpoint"

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = sharded(TwoTowers())
optimizer = torch.optim.Adam(model.module.towers.parameters(), lr=0.01)

state = {"step": 0, "optimizer": optimizer}
if (checkpoint / ".metadata").exists():
    load_checkpoint(model, checkpoint, state)  # under any number of ranks, before the agent starts

with Agent(dynamic_stores(model)) as agent:
    for step in range(state["step"] + 1, STEPS + 1):
        ids, labels = clicks(step)
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(model(ids), labels)
        loss.backward()
        optimizer.step()
        agent.step()
        if step % EXPORT_EVERY == 0:
            export_and_compare(model, options.folder, step)
        if step % CHECKPOINT_EVERY == 0:
            if step == options.crash_at and dist.get_rank() == 0:
                crash_before_the_next_rename()
            save_checkpoint(model, checkpoint, {"step": step, "optimizer": optimizer})
if dist.get_rank() == 0:
    print(f"done, at a loss of {loss:.3f}")
dist.destroy_process_group()
