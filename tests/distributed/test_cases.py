"""Inputs that broke other systems, under every sharding type."""

import pytest
import torch
import torch.distributed as dist

from evictd_core.accounting import SHARDING_TYPES
from evictd_worker.distributed import row_shard
from evictd_worker.torchrec import dynamic_stores
from tests.distributed.models import (
    AWKWARD_IDS,
    assert_parts_of,
    jagged,
    loss_of,
    rows_of,
    sharded,
    unsharded,
)

pytestmark = pytest.mark.xdist_group("ranks")

every_type = pytest.mark.parametrize("kind", SHARDING_TYPES)


def users(*ids):
    return jagged({"user": [[one] for one in ids]})


def build(kind, optimizer="adam"):
    model = sharded(kind, optimizer=optimizer)
    return model, dynamic_stores(model)[0], unsharded(optimizer=optimizer)


def evict_users(store):
    store.evict({"user": 0} if "user" in store.counts() else {})


def reserved_values(kind):
    model, store, _ = build(kind)
    rows = model(users(*AWKWARD_IDS))["user"]
    return len(rows.unique(dim=0)), store.ids("user").tolist() if "user" in store.counts() else []


@every_type
def test_reserved_key_values_get_six_rows(jobs, kind):
    results = jobs[4].run(reserved_values, kind)
    assert [distinct for distinct, _ in results] == [6] * 4
    assert {one for _, ids in results for one in ids} == set(AWKWARD_IDS)


def empty_work(kind):
    model, store, _ = build(kind)
    nothing = jagged({"user": [[], []]})
    outputs = model(nothing)
    loss_of(outputs).backward()
    assert not any(rows.any() for rows in outputs.values())
    assert not any(store.counts().values())

    outputs = model(nothing if dist.get_rank() else users(1, 2))
    loss_of(outputs).backward()
    return bool(outputs["user"].any())


@every_type
def test_empty_bags_give_zeros_and_every_rank_finishes(jobs, kind):
    assert jobs[4].run(empty_work, kind) == [True, False, False, False]


def evaluation(kind):
    model, _, _ = build(kind)
    loss_of(model(users(1, 2))).backward()
    before = {name: rows for name, (_, rows) in rows_of(model).items()}
    rows = model.eval()(users(1, 3, 4))["user"]
    torch.testing.assert_close(
        {name: rows for name, (_, rows) in rows_of(model).items()}, before, rtol=0, atol=0
    )
    return rows.any(dim=1).tolist()


@every_type
def test_evaluation_changes_nothing(jobs, kind):
    assert jobs[4].run(evaluation, kind) == [[True, False, False]] * 4


def rows_in_flight(kind):
    model, store, twin = build(kind)
    first = model(users(1, 2))
    evict_users(store)
    model(users(3, 4))
    loss_of(first).backward()

    twin(jagged({"user": [[]]}))
    twin(users(*[3, 4] * 4))
    assert_parts_of(twin, model, exactly=True)


@every_type
def test_a_gradient_in_flight_reaches_no_other_id(jobs, kind):
    jobs[4].run(rows_in_flight, kind)


def stale_state(kind):
    model, store, twin = build(kind)
    loss_of(model(users(1))).backward()
    evict_users(store)
    loss_of(model(users(2))).backward()

    twin(jagged({"user": [[]]}))
    (loss_of(twin(users(2, 2, 2, 2))) / 4).backward()
    assert_parts_of(twin, model)


@every_type
def test_a_new_row_inherits_no_optimizer_state(jobs, kind):
    jobs[4].run(stale_state, kind)


def shared_feature(kind):
    model, store, _ = build(kind)
    batch = jagged({"item": [[1], [2]]})
    before = model(batch)
    store.evict({"item": 0} if "item" in store.counts() else {})
    after = model.eval()(batch)
    return bool(after["item@item"].any()), torch.equal(after["item@seller"], before["item@seller"])


@every_type
def test_evicting_one_reader_of_a_feature_leaves_the_other(jobs, kind):
    assert jobs[4].run(shared_feature, kind) == [(False, True)] * 4


@pytest.mark.parametrize("shards", [3, 8])
@pytest.mark.parametrize("stride", [1, 4, 1000, 2**16, 2**32, 2**32 + 1, 2**40, 2**50])
def test_patterned_ids_spread_evenly_over_row_shards(shards, stride):
    held = row_shard(torch.arange(8000) * stride, shards).bincount(minlength=shards)
    assert held.min() > 0.9 * 8000 / shards
