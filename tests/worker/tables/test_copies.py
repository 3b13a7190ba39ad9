"""Replicas and column shards make the same choices."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tests.worker.tables.driving import Allowance, one_table, same_tensors


@pytest.mark.parametrize("policy", ["blend", "lru", "lfu"])
def test_copies_agree_whatever_their_dim_and_the_order_of_their_ids(policy):
    options = {"policy": policy, "admit_after": 2, "admit_probability": 0.7, "ttl_steps": 9}
    first, second = one_table(2, **options), one_table(9, optimizer="adam", **options)
    for step in range(40):
        batch = (torch.rand(2000) ** 3 * 9000).long()
        for tbe in (first, second):
            tbe.set_gate(Allowance(200))
            tbe({"t": batch[torch.randperm(2000)]})
            if step % 3 == 0:
                tbe.evict({"t": 900})
        assert torch.equal(first.ids("t"), second.ids("t"))
    assert first.stats() == second.stats()
    assert min(first.stats()["t"].returns, first.stats()["t"].turned_away) > 0


def test_a_column_shard_starts_with_its_columns_of_the_whole():
    batch, columns = {"t": torch.arange(50)}, [0, 1, 40, 63]
    assert torch.equal(one_table(4, columns=columns)(batch)["t"], one_table(64)(batch)["t"][:, columns])


class Sum:
    """An all-reduce between two threads."""

    def __init__(self):
        self.barrier, self.parts = threading.Barrier(2, timeout=60), {}

    def __call__(self, arrays):
        self.parts[threading.get_ident()] = arrays["t"].copy()
        self.barrier.wait()
        arrays["t"][:] = sum(self.parts.values())
        self.barrier.wait()


def test_column_shards_train_evict_and_skip_overflows_as_one_table():
    batches, gradients = torch.randint(60, (4, 50)), torch.randn(4, 50, 8)
    gradients[2, 0, 0] = torch.inf
    total = Sum()

    def run(columns):
        options = {"columns": columns} if len(columns) < 8 else {}
        tbe = one_table(len(columns), optimizer="rowwise_adagrad", policy="l2", **options)
        tbe.sum_over_blocks, tbe.grad_scaler = total, torch.amp.GradScaler("cpu", init_scale=1)
        for batch, gradient in zip(batches, gradients, strict=True):
            tbe({"t": batch})["t"].backward(gradient[:, columns])
            tbe.evict({"t": 30})
        return tbe.read("t")

    with ThreadPoolExecutor(2) as pool:
        left, right = pool.map(run, [range(3), range(3, 8)])
    joined = torch.cat([left.pop("weights"), right.pop("weights")], 1)
    assert same_tensors(left, right)
    assert_close(left | {"weights": joined}, run(range(8)))
