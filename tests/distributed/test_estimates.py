"""The accounting beside TorchRec's own planner, and the estimates that a worker makes of its model."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner import Topology as Hardware
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.optim import RowWiseAdagrad

from evictd_core.accounting import KERNELS, SHARDING_TYPES, Feature, Shard, StaticTable, rank_footprints
from evictd_core.errors import InputError
from evictd_core.footprint import Footprint, TierUse
from evictd_worker import DynamicTBE, Table
from evictd_worker.estimates import estimate_footprint
from evictd_worker.torchrec import dynamic_stores
from tests.distributed import models
from tests.distributed.models import DIM, TAGS
from tests.distributed.trainer import training
from tests.support.daemon import Daemon

pytestmark = pytest.mark.xdist_group("ranks")


def planners_shards(sparse, name, sharding, kernel, device, batch_size, pooling_factors):
    constraint = ParameterConstraints(
        [sharding], [kernel], pooling_factors=pooling_factors, min_partition=128
    )
    enumerator = EmbeddingEnumerator(Hardware(4, device, local_world_size=2), batch_size, {name: constraint})
    sharder = EmbeddingBagCollectionSharder()
    sharder.sharding_types = lambda _: list(SHARDING_TYPES)
    (option,) = enumerator.enumerate(sparse, [sharder])
    return option.shards


@pytest.mark.parametrize(
    ("sharding", "kernel"),
    [*((s, k) for s in SHARDING_TYPES if s != "data_parallel" for k in KERNELS), ("data_parallel", "dense")],
)
def test_gpu_accounting_equals_torchrecs_planner(sharding, kernel):
    config = EmbeddingBagConfig(100_003, 256, "a", feature_names=["x", "y"])
    sparse = EmbeddingBagCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, sparse.parameters(), {"lr": 0.1})
    theirs = planners_shards(sparse, "a", sharding, kernel, "cuda", 512, [7.5, 0.5])

    table = StaticTable(
        dim=256,
        sharding=sharding,
        shards=[
            Shard(rank=rank, rows=shard.size[0], columns=shard.size[1]) for rank, shard in enumerate(theirs)
        ],
        features=[Feature(batch_size=512, pooling_factor=factor) for factor in (7.5, 0.5)],
        kernel=kernel,
        optimizer="rowwise_adagrad",
    )
    ours = rank_footprints([table], world_size=4, dense=0, kjt=0, hbm_total=2**36)[: len(theirs)]
    assert [rank.ddr.static for rank in ours] == [shard.storage.ddr for shard in theirs]
    assert [rank.hbm.static for rank in ours] == pytest.approx([shard.storage.hbm for shard in theirs], abs=1)


def estimated(kind):
    model = models.sharded(kind, static=["tag"], optimizer="adagrad")
    ranks = model.plan.plan["sparse"]["tag"].ranks
    return estimate_footprint(model, 32, pooling_factors={"tag": 3, "friend": 10}), ranks


@pytest.mark.parametrize("kind", [kind for kind in SHARDING_TYPES if kind != "column_wise"])
def test_a_sharded_model_is_estimated_as_the_planner_would(jobs, kind):
    sparse = models.collection(["tag"])
    _apply_optimizer_in_backward(torch.optim.Adagrad, sparse.parameters(), {"lr": 0.1})
    theirs = planners_shards(
        sparse, "tag", kind, "dense" if kind == "data_parallel" else "fused", "cpu", 32, [3]
    )
    for rank, (footprint, ranks) in enumerate(jobs[4].run(estimated, kind)):
        static = sum(shard.storage.ddr for shard, holder in zip(theirs, ranks, strict=True) if holder == rank)
        assert footprint == Footprint(ddr=TierUse(static=static, kjt=20 * 8 * 32 * (3 + 10 + 1 + 1)))


def test_an_unsharded_model():
    shared = torch.nn.Linear(10, 10, bias=False)
    tbe = DynamicTBE("tbe", [Table("user", 8, features=["user", "friend"])])
    parts = [shared, shared, torch.nn.BatchNorm1d(4), tbe, models.collection(["tag"], device="cpu")]
    footprint = estimate_footprint(torch.nn.ModuleList(parts), 100, pooling_factors={"friend": 2.5})

    assert footprint.ddr.dense == 6 * 4 * (100 + 8) + (4 * 8 + 8)
    assert footprint.ddr.kjt == 20 * 8 * 100 * (1 + 2.5 + 1)
    assert footprint.ddr.static == TAGS * DIM * 4 + 100 * (8 + DIM * 4)
    assert (footprint.hbm, footprint.hbm_total) == (TierUse(), 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_is_charged_to_hbm():
    footprint = estimate_footprint(torch.nn.Linear(10, 10, bias=False).cuda(), 1)
    assert (footprint.hbm.dense, footprint.ddr.total) == (2400, 0)
    assert footprint.hbm_total == torch.cuda.mem_get_info()[1]


@pytest.mark.parametrize(
    ("batch_size", "factors", "message"),
    [(0, {}, "batch_size is 0"), (1, {"usr": 2}, "has 'usr', but"), (1, {"user": -1}, "'user' is -1")],
)
def test_bad_arguments_are_named(batch_size, factors, message):
    with pytest.raises(InputError, match=message):
        estimate_footprint(DynamicTBE("tbe", [Table("user", 8)]), batch_size, pooling_factors=factors)


def with_footprint():
    # These ranks share one memory limit, which would make them one host whatever their names.
    patch("evictd_worker.agent.agent.memory_limit_id", return_value="").start()
    model = models.sharded("table_wise", static=["tag"])
    return (
        model,
        dynamic_stores(model),
        {"footprint": estimate_footprint(model, 32), "host": f"h{dist.get_rank() // 2}"},
    )


def test_the_estimates_reach_the_coordinator(jobs):
    with Daemon("--memory-target", "1MiB") as daemon, training(jobs[4], daemon.address, with_footprint):
        hosts = {host.name: host.memory["ddr"] for host in daemon.status().hosts}
    jobs[4].run(patch.stopall)
    assert hosts["h0"].static_bytes > TAGS * DIM * 4
    assert hosts["h1"].static_bytes == 0
    assert hosts["h0"].kjt_bytes == hosts["h1"].kjt_bytes == 2 * 20 * 8 * 32 * 4
