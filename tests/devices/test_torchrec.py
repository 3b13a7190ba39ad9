"""TorchRec's collections on another device. Their tables' copies are counted apart from TorchRec's own."""

from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from evictd_worker import Table
from tests.devices.copies import ON_GPUS, Copies, device

pytestmark = [
    pytest.mark.xdist_group("devices"),
    pytest.mark.skipif(not find_spec("torchrec"), reason="needs TorchRec"),
    pytest.mark.skipif(ON_GPUS and torch.cuda.device_count() < 2, reason="needs two GPUs, for NCCL"),
]


@cache
def teach_the_emulated_device():
    """FBGEMM gives the operator that puts column shards in order a gradient only on the devices that it knows."""

    def permute(rows, offsets, order, *_):
        blocks = rows.split(offsets.held.diff().tolist(), dim=1)
        return torch.cat([blocks[k] for k in order.held.tolist()], dim=1)

    library = torch.library.Library("fbgemm", "IMPL")
    library.impl("permute_pooled_embs_auto_grad_split", permute, "AutogradPrivateUse1")
    return library


def sharded_step(kind, pooled, weighted):
    from evictd_worker.torchrec.kernel import DynamicKernel
    from tests.distributed import models

    if not ON_GPUS:
        teach_the_emulated_device()
    options = {"tables": [Table("user", models.DIM, policy="score"), "item", "seller"], "pooled": pooled}
    # These stand for a virtual table's feature scores, which take the IDs and weights on the host too.
    with patch("evictd_worker.torchrec.collections.feature_scores", return_value={"user": 0, "friend": 0}):
        ours = models.sharded(kind, weighted=weighted, device=device(), **options)
    twin = models.unsharded(weighted=weighted, **options)
    lookups = ours.module.sparse._lookups
    kernels = [each for lookup in lookups for each in lookup.modules() if isinstance(each, DynamicKernel)]
    forwards = Copies()
    for kernel in kernels:
        kernel.register_forward_pre_hook(lambda *_: forwards.__enter__() and None)
        kernel.register_forward_hook(lambda *_: forwards.__exit__(None, None, None))

    bags = [models.random_bags(0, rank) for rank in range(dist.get_world_size())]
    outputs = ours(models.jagged(bags[dist.get_rank()], weighted).to(device()))
    assert {rows.device for rows in outputs.values()} == {device()}
    loss = models.loss_of(outputs)
    with Copies() as backwards:
        loss.backward()
    (models.loss_of(twin(models.jagged(models.everyones(bags), weighted))) / len(bags)).backward()
    models.assert_parts_of(twin, ours)
    return len(kernels), forwards.counts, backwards.counts


@pytest.mark.parametrize(
    ("kind", "pooled", "weighted"),
    [
        *((kind, True, True) for kind in ("table_wise", "row_wise", "column_wise", "data_parallel")),
        ("row_wise", True, False),
        ("table_wise", False, False),
        ("data_parallel", False, False),
    ],
)
def test_each_tbe_under_a_sharder_copies_twice_to_the_host_and_once_back(jobs, kind, pooled, weighted):
    for tbes, forward, backward in jobs[2].run(sharded_step, kind, pooled, weighted):
        assert tbes > 0
        assert (forward, backward) == ((tbes, tbes), (tbes, 0))


def keyed_step(pooled):
    from tests.distributed import models

    ours, theirs = (models.unsharded(pooled=pooled, weighted=pooled) for _ in range(2))
    batch = models.jagged(models.random_bags(0, 0), weighted=True)
    given = batch.to(device())
    with Copies() as copies:
        outputs = ours(given)
        sum(rows.square().sum() for rows in outputs.values()).backward()
    sum(rows.square().sum() for rows in theirs(batch).values()).backward()
    assert_close(ours.sparse.tbe.read("user"), theirs.sparse.tbe.read("user"))
    return copies.counts


@pytest.mark.parametrize("pooled", [True, False])
def test_a_keyed_tbe_copies_twice_to_the_host_and_once_back(jobs, pooled):
    assert jobs[1].run(keyed_step, pooled) == [(2, 1)]
