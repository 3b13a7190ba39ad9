"""TorchRec's planner, pipeline, optimizers and eviction settings, with dynamic tables."""

import json
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner import Topology as Hardware
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D, ShardingPlan
from torchrec.modules import embedding_configs as policies
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.optim import RowWiseAdagrad
from torchrec.streamable import Pipelineable

from evictd.cli.plan import plan
from evictd_core.accounting import SHARDING_TYPES
from evictd_core.errors import InputError
from evictd_worker import Table
from evictd_worker.torchrec import (
    DynamicEmbeddingBagCollectionSharder,
    DynamicEmbeddingCollectionSharder,
    dynamic_stores,
)
from evictd_worker.torchrec.settings import dynamic_table, optimizer_options
from tests.distributed import models
from tests.distributed.models import DIM, DYNAMIC, LR, Model, assert_parts_of, jagged, train_both, unsharded

pytestmark = pytest.mark.xdist_group("ranks")

FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR}


def planned(model, sharder, constraints):
    hardware = Hardware(dist.get_world_size(), "cpu", local_world_size=2)
    planner = EmbeddingShardingPlanner(hardware, batch_size=6, constraints=constraints)
    made = planner.collective_plan(model, [sharder], dist.group.WORLD)
    return DistributedModelParallel(model, plan=made, sharders=[sharder])


def constrained_to(kind):
    constraints = {name: ParameterConstraints(sharding_types=[kind], min_partition=128) for name in DYNAMIC}
    sharder = DynamicEmbeddingBagCollectionSharder(DYNAMIC, fused_params=FUSED)
    model, twin = planned(Model(models.collection(DYNAMIC)), sharder, constraints), unsharded()
    train_both(model, twin, 2)
    assert_parts_of(twin, model)
    return {sharding.sharding_type for sharding in model.plan.plan["sparse"].values()}


@pytest.mark.parametrize("kind", SHARDING_TYPES)
def test_the_planner_follows_constraints(jobs, kind):
    assert jobs[4].run(constrained_to, kind) == [{kind}] * 4


def with_no_plan(pooled):
    sparse = models.collection(DYNAMIC, pooled=pooled, device="cpu")
    _apply_optimizer_in_backward(RowWiseAdagrad, sparse.parameters(), {"lr": LR})
    sharder = (DynamicEmbeddingBagCollectionSharder if pooled else DynamicEmbeddingCollectionSharder)(DYNAMIC)
    model, twin = DistributedModelParallel(Model(sparse), sharders=[sharder]), unsharded(pooled=pooled)
    train_both(model, twin, 2, pooled=pooled)
    assert_parts_of(twin, model)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_script_with_no_plan_and_an_optimizer_applied_in_backward(jobs, pooled):
    jobs[2].run(with_no_plan, pooled)


def scheduled():
    model, twin = models.sharded(["row_wise", "table_wise", "data_parallel"]), unsharded()
    optimizers = model.fused_optimizer, twin.sparse.tbe.optimizer
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for step in range(3):
        model.fused_optimizer.zero_grad()
        train_both(model, twin, 1, first=step)
        model.fused_optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_parts_of(twin, model)
    return {group["lr"] for group in model.fused_optimizer.param_groups}


def test_schedulers_drive_the_learning_rate(jobs):
    assert jobs[2].run(scheduled) == [{LR / 8}] * 2


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


class Task(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = models.collection(DYNAMIC)

    def forward(self, batch):
        rows = self.sparse(batch.features).values()
        loss = ((rows.view(-1, DIM) - torch.linspace(-1, 2, DIM)) ** 2).sum() / DIM
        return loss, loss.detach()


def pipelined():
    kinds = dict(zip(DYNAMIC, ["column_wise", "row_wise", "data_parallel"], strict=True))
    constraints = {name: ParameterConstraints(sharding_types=[kind]) for name, kind in kinds.items()}
    model = planned(Task(), DynamicEmbeddingBagCollectionSharder(DYNAMIC, fused_params=FUSED), constraints)
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, torch.device("cpu"))
    batches = (Batch(jagged(models.random_bags(step, dist.get_rank()))) for step in range(4))
    twin = unsharded()
    for step in range(4):
        pipeline.progress(batches)
        both = models.everyones([models.random_bags(step, rank) for rank in range(2)])
        (models.loss_of(twin(jagged(both))) / 2).backward()
    assert_parts_of(twin, model)
    return [type(module).__name__ for module in pipeline._pipelined_modules]


def test_the_train_pipeline_sends_ids_ahead(jobs):
    assert jobs[2].run(pipelined) == [["ShardedDynamicEmbeddingBagCollection"]] * 2


def virtual(name, policy, **options):
    return EmbeddingBagConfig(
        2**50,
        8,
        name,
        use_virtual_table=True,
        total_num_buckets=64,
        virtual_table_eviction_policy=policy,
        **options,
    )


def virtual_tables(factor):
    scored = policies.FeatureScoreBasedEvictionPolicy(
        training_id_eviction_trigger_count=1000,
        training_id_keep_count=700,
        enable_auto_feature_score_collection=True,
        feature_score_mapping={"user": 5.0},
        feature_score_default_value=0.25,
    )
    counted = policies.CountBasedEvictionPolicy(training_id_eviction_trigger_count=300)
    configs = [virtual("user", scored, feature_names=["user", "friend"]), virtual("item", counted)]
    by_rows = ParameterConstraints(sharding_types=["row_wise"], use_virtual_table=True)
    sparse = EmbeddingBagCollection(configs, device=torch.device("meta"))
    model = planned(Model(sparse), DynamicEmbeddingBagCollectionSharder(), {"user": by_rows, "item": by_rows})
    (store,) = dynamic_stores(model)
    if factor != 1:
        add_scores = store.tbe_of("user").add_scores
        store.tbe_of("user").add_scores = lambda table, ids, scores: add_scores(table, ids, factor * scores)
    rows = model(jagged({"user": [[1], []], "friend": [[1, 2], [2]]}))["user"]
    assert 0.01 < rows.abs().max() <= 0.05

    held = store.tbe_of("user").read("user")
    specs = {
        s.name: (s.trigger_count, s.keep_count, s.counts_per_rank, s.placement.shards)
        for s in store.table_specs()
    }
    return specs, dict(zip(held["ids"].tolist(), held["scores"].tolist(), strict=True))


@pytest.mark.parametrize("factor", [1, 3], ids=["plain", "add_scores replaced"])
def test_virtual_tables_bring_their_counts_and_scores(jobs, factor):
    (specs, first), (_, second) = jobs[2].run(virtual_tables, factor)
    assert specs == {"user": (1000, 700, True, 2), "item": (300, None, True, 2)}
    assert first | second == {1: factor * 2 * 5.25, 2: factor * 2 * 0.5}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, {"policy": "blend", "evictable": True}),
        (policies.NoEvictionPolicy(), {"evictable": False}),
        (policies.CountBasedEvictionPolicy(), {"policy": "lfu", "trigger_count": None}),
        (policies.TimestampBasedEvictionPolicy(eviction_ttl_mins=2), {"policy": "ttl", "ttl_seconds": 120}),
        (policies.TimestampBasedEvictionPolicy(eviction_ttl_mins=0), {"policy": "lru"}),
        (policies.CountTimestampMixedEvictionPolicy(), {"policy": "blend"}),
        (policies.FeatureL2NormBasedEvictionPolicy(), {"policy": "l2"}),
        (policies.FeatureScoreBasedEvictionPolicy(), {"policy": "score"}),
        (policies.FeatureScoreBasedEvictionPolicy(eviction_ttl_mins=1), {"policy": "ttl", "ttl_seconds": 60}),
        (policies.FeatureScoreBasedEvictionPolicy(enable_eviction=False), {"evictable": False}),
    ],
)
def test_virtual_tables_bring_their_policy(policy, expected):
    table = dynamic_table(virtual("user", policy, data_type=DataType.FP16), None)
    assert {key: getattr(table, key) for key in expected} == expected
    assert table.dtype == torch.float16


def following(path):
    sharder = DynamicEmbeddingBagCollectionSharder(plan=path, fused_params=FUSED)
    model, twin = (
        DistributedModelParallel(Model(models.collection([*DYNAMIC, "tag"])), sharders=[sharder]),
        unsharded(),
    )
    train_both(model, twin, 2)
    assert_parts_of(twin, model)
    return {name: (each.sharding_type, each.ranks) for name, each in model.plan.plan["sparse"].items()}


@pytest.mark.parametrize("kind", SHARDING_TYPES)
def test_the_sharder_accepts_evictds_plan(jobs, tmp_path, kind):
    (tmp_path / "job.toml").write_text(f"""
        memory_target = "1GiB"
        hosts = {{ count = 2, ranks_each = 2, ddr = "8GiB" }}
        tables.user = {{ trigger_count = 100, dim = {DIM}, sharding = "{kind}" }}
        tables.item = {{ trigger_count = 200 }}
        tables.seller = {{ trigger_count = 300 }}
        tables.tag = {{ rows = {models.TAGS}, dim = {DIM}, sharding = "{kind}" }}
    """)
    printed = CliRunner().invoke(plan, [str(tmp_path / "job.toml"), "--json"]).output
    (tmp_path / "plan.json").write_text(printed)
    expected = {
        name: (table["sharding"], table["ranks"]) for name, table in json.loads(printed)["tables"].items()
    }
    assert jobs[4].run(following, tmp_path / "plan.json") == [expected] * 4


def plan_for(world_size, ranks):
    table = {"sharding": "table_wise", "ranks": ranks, "share": 1}
    return {"version": 1, "world_size": world_size, "ranks_each": 1, "tables": {"user": table}}


def refusal(tables, options):
    try:
        sharder = DynamicEmbeddingBagCollectionSharder(tables, **options)
        dynamic_stores(DistributedModelParallel(Model(models.collection(DYNAMIC)), sharders=[sharder]))
    except InputError as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (["user", "usr"], {}, "'usr' was given to a sharder, but is no dynamic table"),
        ([], {}, "the model has no dynamic tables"),
        (["user", "user"], {}, "'user' is given twice"),
        ([Table("user", 8)], {}, "dim is 8, but its embedding_dim is 256"),
        (["user"], {"fused_params": {"optimizer": EmbOptimType.LAMB}}, "cannot be trained with LAMB"),
        (["user"], {"fused_params": {"max_norm": 0.1}}, "have no max_norm"),
        ([], {"plan": plan_for(8, [0])}, "is for 8 ranks, but the job has 2"),
        ([], {"plan": plan_for(2, [2])}, "is not what `evictd plan CONFIG --json` prints"),
        ([], {"plan": {"version": 2}}, "has version 2"),
        ([], {"plan": __file__}, "is not what `evictd plan CONFIG --json` prints"),
        ([], {"plan": "missing.json"}, "missing.json: cannot be read"),
    ],
)
def test_mistakes_are_named_on_every_rank(jobs, tables, options, message):
    assert all(message in error for error in jobs[2].run(refusal, tables, options))


def unequal_columns():
    sparse, sharder = models.collection(["user"], pooled=False), DynamicEmbeddingCollectionSharder(["user"])
    layouts = {"user": sharding_plan.column_wise(size_per_rank=[DIM // 4, 3 * DIM // 4])}
    made = sharding_plan.construct_module_sharding_plan(sparse, layouts, sharder, device_type="cpu")
    with pytest.raises(InputError, match=r"must all have one width, not \[64, 192\]"):
        DistributedModelParallel(Model(sparse), plan=ShardingPlan({"sparse": made}), sharders=[sharder])


def test_unpooled_column_shards_of_unequal_widths_are_refused(jobs):
    jobs[2].run(unequal_columns)


def two_dimensional():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    env = ShardingEnv2D(mesh.get_group("shard"), mesh.get_group("replicate"), dist.group.WORLD, mesh)
    with pytest.raises(InputError, match="DMPCollection cannot train it"):
        DynamicEmbeddingBagCollectionSharder(DYNAMIC).shard(models.collection(DYNAMIC), {}, env)


def test_two_dimensional_parallelism_is_refused(jobs):
    jobs[2].run(two_dimensional)


def test_fbgemms_optimizer_settings_carry_over():
    fused = {
        "optimizer": EmbOptimType.ADAM,
        "learning_rate": 0.3,
        "eps": 1e-3,
        "beta1": 0.5,
        "weight_decay": 0,
    }
    assert optimizer_options("user", fused) == {
        "optimizer": "adam",
        "lr": 0.3,
        "eps": 1e-3,
        "betas": (0.5, 0.999),
    }


def test_unsharded_tables_train_as_torchrecs_own_collection_does():
    stock = Model(models.collection(DYNAMIC, device="cpu"))
    ours = unsharded(optimizer="sgd")
    for name in DYNAMIC:
        ours.sparse.tbe.insert(name, torch.arange(models.TAGS), stock.sparse.embedding_bags[name].weight)
    optimizer = torch.optim.SGD(stock.parameters(), LR)
    for step in range(3):
        tags = [models.random_bags(step, rank)["tag"] for rank in range(3)]
        batch = jagged(dict(zip(["user", "friend", "item"], tags, strict=True)))
        expected, outputs = stock(batch), ours(batch)
        assert list(outputs) == list(expected)
        torch.testing.assert_close(outputs, expected)
        (models.loss_of(expected) + models.loss_of(outputs)).backward()
        optimizer.step()
        optimizer.zero_grad()


def from_managed_collision(kind):
    """By hand, without a checkpoint."""
    torch.manual_seed(0)
    mch = MCHManagedCollisionModule(
        models.TAGS, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=1
    )
    bags = models.collection(["user"], device="cpu").embedding_bags["user"]
    seen = torch.arange(30) * 10**12
    slots = mch({"user": JaggedTensor(seen, lengths=torch.ones_like(seen))})["user"].values()

    model = models.sharded(kind)
    (store,) = dynamic_stores(model)
    state = mch.state_dict()
    ids, rows = state["_mch_sorted_raw_ids"], state["_mch_remapped_ids_mapping"]
    taken = ids != torch.iinfo(torch.int64).max
    store.insert("user", ids[taken], bags.weight[rows[taken]])

    found = model.eval()(jagged({"user": seen[:, None].tolist()}))["user"]
    assert len(slots.unique()) == 30
    assert torch.equal(found, bags.weight[slots])
    with pytest.raises(InputError, match=r"must have the shape \[30, 256\]"):
        store.insert("user", seen, found[:, :128])


@pytest.mark.parametrize("kind", ["table_wise", "grid_shard", "data_parallel"])
def test_rows_carry_over_from_managed_collision(jobs, kind):
    jobs[4].run(from_managed_collision, kind)


def moved_while_running():
    model = models.sharded("table_wise")
    with pytest.raises(InputError, match="save a checkpoint"):
        model.reshard({"sparse": (0.0, model.plan.plan["sparse"])})


def test_resharding_a_running_model_is_refused(jobs):
    jobs[2].run(moved_while_running)


def on_a_gpu(kind):
    device = torch.device("cuda", 0)
    env = ShardingEnv.from_process_group(dist.new_group(backend="nccl"))
    sharder = DynamicEmbeddingBagCollectionSharder(DYNAMIC, fused_params=FUSED)
    model = Model(models.collection([*DYNAMIC, "tag"]))
    constraints = {name: ParameterConstraints(sharding_types=[kind]) for name in DYNAMIC}
    made = EmbeddingShardingPlanner(Hardware(1, "cuda"), constraints=constraints).plan(model, [sharder])
    model, twin = DistributedModelParallel(model, env, device, made, [sharder]), unsharded()

    def through_the_gpu(features):
        outputs = model(features.to(device))
        assert all(rows.is_cuda for rows in outputs.values())
        return {key: rows.cpu() for key, rows in outputs.items()}

    through_the_gpu.plan = model.plan
    train_both(through_the_gpu, twin, 2)
    assert_parts_of(twin, model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_a_model_on_a_gpu(jobs, kind):
    jobs[1].run(on_a_gpu, kind)
