"""Full ranks make room, with copies too."""

import pytest
import torch
import torch.distributed as dist

from evictd_worker import Table
from evictd_worker.distributed import ReplicatedTBE
from tests.distributed import models, trainer
from tests.distributed.trainer import here, torchrec_model, totals, training
from tests.support.daemon import Daemon

pytestmark = pytest.mark.xdist_group("ranks")

ROWS, STEPS = 400, 200
"""Each table's share holds so many rows, and a quarter as many new IDs come in each step."""
EACH_RANK = ROWS // 4 // 2


def new_ids():
    return torch.arange(EACH_RANK) + (2 * here.step + dist.get_rank()) * EACH_RANK


def replicated_tbes():
    tbes = [ReplicatedTBE(name, [Table(name, models.DIM)]) for name in models.DYNAMIC]
    return torch.nn.ModuleList(tbes), tbes, {}


def train(kinds):
    for _ in range(STEPS):
        if kinds:
            held = trainer.train_on({"user": [new_ids().tolist()], "item": [new_ids().tolist()]})
        else:
            sum(tbe({tbe.name: new_ids()})[tbe.name].sum() for tbe in here.model).backward()
            held = trainer.step()
    return held


@pytest.mark.parametrize(
    "kinds",
    [None, "column_wise", ["row_wise", "column_wise", "data_parallel"]],
    ids=["replicas", "columns", "mixed"],
)
def test_under_1_percent_of_large_steps_are_turned_away(jobs, kinds):
    build = (torchrec_model, kinds) if kinds else (replicated_tbes,)
    share = ROWS * models.SPEC.row_bytes + 2 * models.SPEC.fixed_bytes
    with Daemon("--memory-target", 3 * share) as daemon, training(jobs[2], daemon.address, *build):
        held = jobs[2].run(train, kinds)
    for name, (ids, _) in totals(held).items():
        first_copies = [
            own[name] for own in held if not (own[name].placement.block or own[name].placement.replica)
        ]
        assert sum(part.turned_away for part in first_copies) < 0.01 * STEPS * ROWS / 4, name
        assert ids > 0.5 * ROWS, name
