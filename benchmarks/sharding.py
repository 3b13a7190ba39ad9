"""The sharded training step beside TorchRec's sharded static tables, on two processes over gloo.

Takes about 80 seconds. Both models have 8 tables of dim 64 under row-wise Adagrad, and each rank brings 4,096 IDs
for each table in a step. The static tables fold the IDs into 1 M rows. The dynamic ones start empty, and a real
daemon holds them to 1 M rows; their time includes `agent.step()`, growth and evictions.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from benchmarks.tables_report import compare, heading
from benchmarks.workloads import zipf_batches
from evictd_worker import Agent, Table
from evictd_worker.torchrec import DynamicEmbeddingBagCollectionSharder, dynamic_stores
from tests.support.daemon import Daemon

RANKS, DIM, BATCH, STEPS, TURN, REPEATS = 2, 64, 4096, 50, 10, 3
NAMES = [f"t{number}" for number in range(8)]
ROWS = 1_000_000 // len(NAMES)
FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
LAYOUTS = {
    "table_wise": lambda number: sharding_plan.table_wise(number % RANKS, compute_kernel="fused"),
    "row_wise": lambda _: sharding_plan.row_wise(compute_kernel="fused"),
    "column_wise": lambda _: sharding_plan.column_wise(list(range(RANKS)), compute_kernel="fused"),
}


def shard(kind, sharder):
    tables = EmbeddingBagCollection(
        [EmbeddingBagConfig(ROWS, DIM, name) for name in NAMES], device=torch.device("meta")
    )
    layouts = {name: LAYOUTS[kind](number) for number, name in enumerate(NAMES)}
    plan = sharding_plan.construct_module_sharding_plan(tables, layouts, sharder, device_type="cpu")
    return DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=[sharder])


def seconds(model, batches, after_step):
    """The time until the slower rank is through."""
    lengths, gradient = (
        torch.ones(len(NAMES) * BATCH, dtype=torch.int32),
        torch.randn(BATCH, len(NAMES) * DIM),
    )
    dist.barrier()
    start = time.perf_counter()
    for ids in batches:
        model(KeyedJaggedTensor(NAMES, ids, lengths=lengths)).wait().values().backward(gradient)
        after_step()
    dist.barrier()
    return time.perf_counter() - start


def race(kind, batches, address, steps):
    """The two models take turns, so that a busy machine slows both alike."""
    static = shard(kind, EmbeddingBagCollectionSharder(FUSED))
    tables = [Table(name, DIM, trigger_count=ROWS) for name in NAMES]
    dynamic = shard(kind, DynamicEmbeddingBagCollectionSharder(tables, fused_params=FUSED))
    ours = theirs = 0.0
    with Agent(dynamic_stores(dynamic), address) as agent:
        for first in range(0, steps, TURN):
            turn = batches[first : first + TURN]
            ours += seconds(dynamic, turn, agent.step)
            theirs += seconds(static, [ids % ROWS for ids in turn], lambda: None)
    return ours, theirs


def race_under_a_daemon(kind, batches, steps=STEPS):
    if dist.get_rank() != 0:
        dist.broadcast_object_list(address := [None])
        return race(kind, batches, address[0], steps)
    with Daemon("--memory-target", "1GiB") as daemon:
        dist.broadcast_object_list([daemon.address])
        times = race(kind, batches, daemon.address, steps)
        tables = daemon.status().tables.values()
    assert steps < STEPS or all(table.evicted and not table.turned_away for table in tables)
    return times


def run_rank(rank, rendezvous, kinds):
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)  # TorchRec's use of torch
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=RANKS, rank=rank)
    streams = [zipf_batches(STEPS, BATCH, seed=RANKS * table + rank) for table in range(len(NAMES))]
    batches = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*streams, strict=True)]
    race_under_a_daemon("column_wise", batches, TURN)  # loads or compiles the kernels

    if rank == 0:
        heading("2 processes, 1 thread each", theirs="static")
    for kind in kinds:
        runs = [race_under_a_daemon(kind, batches) for _ in range(REPEATS)]
        ours, theirs = (
            RANKS * STEPS * len(batches[0]) / statistics.median(each) / 1e6
            for each in zip(*runs, strict=True)
        )
        if rank == 0:
            compare(f"train step, {kind}", ours, theirs, "M IDs/s", at_least=0.7)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharding", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/rendezvous", parser.parse_args().sharding), RANKS)


if __name__ == "__main__":
    main()
