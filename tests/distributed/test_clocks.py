"""Replicas of a table with `ttl_seconds`, when one host's clock goes wrong."""

import math

import pytest
import torch
import torch.distributed as dist

from evictd_worker import Table
from evictd_worker.distributed import ReplicatedTBE


def one_bad_clock(rank, off):
    readings = (40 * step + (off if (dist.get_rank(), step) == (rank, 4) else 0) for step in range(8))
    tbe, held = ReplicatedTBE("tbe", [Table("user", 4, ttl_seconds=100)], clock=readings.__next__), []
    for step in range(8):
        tbe({"user": torch.tensor([step])})
        held.append(tbe.ids("user").tolist())
    return held


@pytest.mark.parametrize(
    ("rank", "off"), [(0, 86_400), (1, -86_400), (0, math.nan), (1, math.nan), (1, math.inf)]
)
def test_replicas_expire_the_same_rows_and_none_early(jobs, rank, off):
    first, second = jobs[2].run(one_bad_clock, rank, off)
    assert first == second
    assert first[4][-3:] == [2, 3, 4]
    assert first[-1] in ([5, 6, 7], [4, 5, 6, 7]), "a step with a bad reading is dated by the next"
