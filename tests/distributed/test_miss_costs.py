"""A table's miss cost is the same however it is sharded."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from evictd_core.accounting import COLUMN_SPLITS, SHARDING_TYPES
from evictd_worker import DynamicTBE, Table
from evictd_worker.distributed import ReplicatedTBE
from evictd_worker.tables.gradients import miss_costs
from tests.distributed import models

pytestmark = pytest.mark.xdist_group("ranks")


def costs_of(model):
    tbes = (module for module in model.modules() if isinstance(module, DynamicTBE))
    return {name: curve.cost for tbe in tbes for name, curve in tbe.miss_curves().items() if curve.cost}


@mock.patch.object(miss_costs, "_PASSES_TAKEN", 1)
def sharded_and_whole(kind, pooled):
    model, twin = models.sharded(kind, pooled=pooled), models.unsharded(pooled=pooled)
    models.train_both(model, twin, 6, pooled=pooled)
    return costs_of(model), costs_of(twin)


@pytest.mark.parametrize(
    ("kind", "pooled"), [*((kind, True) for kind in SHARDING_TYPES), ("row_wise", False)]
)
def test_under_torchrec(jobs, kind, pooled):
    results = jobs[4].run(sharded_and_whole, kind, pooled)
    for name in models.DYNAMIC:
        samples, first, second = np.sum([own[name] for own, _ in results if name in own], axis=0)
        # The twin's loss is the mean of the ranks', and a cost is in one rank's own.
        whole = results[0][1][name]
        assert first / samples == pytest.approx(4 * whole.first_order / whole.samples, rel=1e-3)
        error = (
            0.7 if kind in COLUMN_SPLITS else 1e-3
        )  # A block takes the others to be like it, and these are not.
        assert second / samples == pytest.approx(16 * whole.second_order / whole.samples, rel=error)


@mock.patch.object(miss_costs, "_PASSES_TAKEN", 1)
def replicated_and_plain():
    tbes = [kind("tbe", [Table("t", 8)], lr=0.0) for kind in (ReplicatedTBE, DynamicTBE)]
    for tbe in tbes * 2:
        tbe({"t": torch.arange(10) + 10 * dist.get_rank()})["t"].exp().sum().backward()
    return [costs_of(tbe)["t"] for tbe in tbes]


def test_replicas_compare_with_plain_tables_in_the_same_job(jobs):
    results = jobs[2].run(replicated_and_plain)
    assert results[0][0] == pytest.approx(np.sum([plain for _, plain in results], axis=0), rel=1e-4)
