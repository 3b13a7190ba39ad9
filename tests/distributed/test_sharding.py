"""Every sharding type, beside the unsharded model. No coordinator is involved here."""

import pytest
import torch
import torch.distributed as dist

from evictd_core.accounting import SHARDING_TYPES
from evictd_worker import Table
from evictd_worker.stores import TrackingStore
from evictd_worker.torchrec import dynamic_stores
from tests.distributed import models
from tests.distributed.models import DIM, DYNAMIC, assert_parts_of, sharded, train_both, unsharded

pytestmark = pytest.mark.xdist_group("ranks")

SEQUENCE_TYPES = ["table_wise", "row_wise", "column_wise", "data_parallel"]


def equals_unsharded(kinds, optimizer="rowwise_adagrad", **form):
    model, twin = sharded(kinds, optimizer=optimizer, **form), unsharded(optimizer=optimizer, **form)
    train_both(model, twin, 3, **form)
    assert_parts_of(twin, model)
    held = {
        name: (table.placement, table.dim, len(rows["ids"]))
        for name, (table, rows) in models.rows_of(model).items()
    }
    return held, twin.sparse.tbe.counts()


def assert_nothing_missing(results):
    for name, distinct in results[0][1].items():
        parts = [held[name] for held, _ in results if name in held]
        assert all(ids > 0 for _, _, ids in parts)
        assert sum(dim * ids for place, dim, ids in parts if place.replica == 0) == distinct * DIM


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
@pytest.mark.parametrize("kind", SHARDING_TYPES)
def test_pooled_outputs_and_updates_equal_the_unsharded_models(jobs, kind, optimizer):
    assert_nothing_missing(jobs[4].run(equals_unsharded, kind, optimizer))


@pytest.mark.parametrize("kind", SHARDING_TYPES)
def test_weighted_bags(jobs, kind):
    assert_nothing_missing(jobs[4].run(equals_unsharded, kind, "sgd", weighted=True))


@pytest.mark.parametrize("kind", SEQUENCE_TYPES)
def test_sequence_outputs_and_updates_equal_the_unsharded_models(jobs, kind):
    assert_nothing_missing(jobs[4].run(equals_unsharded, kind, "sgd", pooled=False))


@pytest.mark.parametrize(
    ("world", "kinds"),
    [
        (4, ["grid_shard", "row_wise", "data_parallel"]),
        (4, ["column_wise", "table_row_wise", "table_wise"]),
        (3, "row_wise"),
        (2, "grid_shard"),
        (1, ["row_wise", "column_wise", "data_parallel"]),
    ],
)
def test_mixed_types_and_other_world_sizes(jobs, world, kinds):
    assert_nothing_missing(jobs[world].run(equals_unsharded, kinds, "adagrad"))


def static_beside_dynamic(kind, pooled):
    model = sharded(kind, static=["tag"], optimizer="sgd", pooled=pooled)
    twin = unsharded(optimizer="sgd", pooled=pooled)
    torch.manual_seed(0)
    static_twin = models.Model(models.collection(["tag"], pooled=pooled, device="cpu"))
    model.load_state_dict(static_twin.state_dict(), strict=False)
    optimizers = [torch.optim.SGD(static_twin.parameters(), models.LR)]
    if kind == "data_parallel":
        optimizers.append(torch.optim.SGD(model.parameters(), models.LR))

    def both(features):
        return twin(features) | static_twin(features)

    for step in range(3):
        train_both(model, both, 1, pooled=pooled, first=step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_parts_of(twin, model)
    return [key for key in model.state_dict() if "dynamic_tables" not in key], list(static_twin.state_dict())


@pytest.mark.parametrize(
    ("kind", "pooled"),
    [*((kind, True) for kind in SHARDING_TYPES), *((kind, False) for kind in SEQUENCE_TYPES[:3])],
)
def test_static_tables_train_beside_dynamic_ones_and_keep_their_keys(jobs, kind, pooled):
    for keys, unsharded_keys in jobs[4].run(static_beside_dynamic, kind, pooled):
        assert keys == unsharded_keys


def batch_sizes_by_feature(kinds):
    """Each feature sends only its distinct bags, and inverse indices say which sample has which."""
    rank, world = dist.get_rank(), dist.get_world_size()

    def deduplicated(rank):
        bags = models.random_bags(0, rank)
        sizes = {"item": 2, "tag": 1, "user": 3, "friend": 4}
        inverse = torch.stack([torch.arange(6) % size for size in sizes.values()])
        flat = [bag for key, size in sizes.items() for bag in bags[key][:size]]
        features = models.KeyedJaggedTensor(
            list(sizes),
            torch.tensor([one for bag in flat for one in bag]),
            lengths=torch.tensor([len(bag) for bag in flat]),
            stride_per_key_per_rank=[[size] for size in sizes.values()],
            inverse_indices=(list(sizes), inverse),
        )
        return features, {key: [bags[key][i % size] for i in range(6)] for key, size in sizes.items()}

    model, twin = sharded(kinds), unsharded()
    features = deduplicated(rank)[0]
    outputs = model(features)
    torch.testing.assert_close(outputs, unsharded()(features), rtol=1e-4, atol=1e-5)
    models.loss_of(outputs).backward()
    expanded = models.everyones([deduplicated(other)[1] for other in range(world)])
    (models.loss_of(twin(models.jagged(expanded))) / world).backward()
    for name, (table, rows) in models.rows_of(model).items():
        expected = twin.sparse.tbe.read(name, rows["ids"])["weights"][:, table.columns or slice(None)]
        torch.testing.assert_close(rows["weights"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_batch_sizes_may_differ_by_feature(jobs, kind):
    jobs[4].run(batch_sizes_by_feature, kind)


def evict_by_norm(kind):
    tables = [Table(name, DIM, policy="l2") for name in DYNAMIC]
    model, twin = sharded(kind, tables=tables), unsharded(tables=tables)
    train_both(model, twin, 2)
    (store,) = dynamic_stores(model)
    store.evict(dict.fromkeys(store.counts(), 9))
    twin.sparse.tbe.evict(dict.fromkeys(DYNAMIC, 9))
    assert_parts_of(twin, model)


@pytest.mark.parametrize("kind", ["column_wise", "data_parallel"])
def test_copies_evict_by_the_norm_of_the_whole_row(jobs, kind):
    jobs[4].run(evict_by_norm, kind)


def tracked():
    model = sharded(["row_wise", "column_wise", "data_parallel"])
    train_both(model, unsharded(), 2)
    (store,) = dynamic_stores(model)
    assert isinstance(store, TrackingStore)
    return {name: curve.steps for name, curve in store.miss_curves().items()}, set(store.score_quantiles())


def test_the_store_passes_on_what_the_adaptive_split_needs(jobs):
    assert jobs[2].run(tracked) == [(dict.fromkeys(DYNAMIC, 2), set(DYNAMIC))] * 2
