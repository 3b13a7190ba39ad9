"""The released commit writes each kind of file, and today's code loads it whole.

Its config and state file are in `tests/end_to_end/test_released.py`.
"""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from evictd_core.errors import InputError
from evictd_worker import DynamicTBE, ServingTBE, Table
from evictd_worker.distributed import ReplicatedTBE, load_checkpoint
from evictd_worker.tables.saving import checksums, pieces
from evictd_worker.torchrec.plans import PlanFile
from tests.distributed import models, released_writer
from tests.distributed.released_writer import sharded, snapshots, tables, unsharded
from tests.support.programs import ROOT
from tests.support.released import COMMIT, released_environment

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("released"), released_environment()
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2"}
    model, exports = unsharded(), []
    for step in range(3):
        released_writer.train(model, step)
        exports.append(model["tbe"].export())
    torch.save(exports, folder / "todays exports.pt")
    command = [sys.executable, released_writer.__file__, folder]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(280) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert "tbe.header" in torch.load(folder / "state_dict.pt"), "the released code wrote them"
    return folder


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def as_kept(tables):
    """Every ghost stays in its place, with the top of its hash and a score from 1 to 31."""

    def ghosts(whole):
        scores = (whole & 0xFFFF).short().view(torch.bfloat16).clamp(1, 31).long()
        return (whole >> 32, scores, whole != 0)

    return {name: table | {"ghosts": ghosts(table["ghosts"])} for name, table in tables.items()}


@pytest.mark.parametrize("kind", ["state_dict.pt", "modules.pickle", "checkpoint", "dcp"])
def test_the_files_of_one_process(stored, kind, monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_CHUNK_BYTES", 500)
    model, (rows, dense, moments) = unsharded(), torch.load(stored / "expected.pt")
    if kind == "state_dict.pt":
        model.load_state_dict(torch.load(stored / kind))
    elif kind == "modules.pickle":
        model = pickle.loads((stored / kind).read_bytes())[0]
    elif kind == "dcp":
        assert load_checkpoint(model, stored / kind) == ([], [])
    else:
        extra = {"optimizer": torch.optim.Adam(model.parameters()), "step": 0}
        assert load_checkpoint(model, stored / kind, extra) == ([], [])
        assert_same((extra["optimizer"].state_dict()["state"], extra["step"]), (moments["state"], 4))
    assert_same((as_kept(snapshots(model)), model["header"].state_dict()), (as_kept(rows), dense))
    assert rows["a.b"]["ghosts"].any()
    assert rows["a.b"]["sketch"].any()


def test_a_damaged_state_dict_is_refused_and_changes_nothing(stored):
    state, model = torch.load(stored / "state_dict.pt"), unsharded()
    before = snapshots(model)
    for key in (key for key in state if key.startswith("tbe.") and state[key].numel()):
        flipped = state[key].clone()
        flipped.view(-1).view(torch.uint8)[-1] ^= 1
        for value in (flipped, state[key].to(torch.int16), state[key].view(-1)[:-1]):
            with pytest.raises(InputError, match=r"damaged|no header"):
                model.load_state_dict(state | {key: value})
    assert_same(snapshots(model), before)


def test_exports_and_a_pickled_server(stored):
    rows, followed = torch.load(stored / "expected.pt")[0], ServingTBE("tbe", tables())
    for export in torch.load(stored / "exports.pt"):
        followed.apply_export(export)
    for serving in (followed, pickle.loads((stored / "modules.pickle").read_bytes())[1]):
        for table in ("a.b", "c"):
            assert torch.equal(serving.ids(table), rows[table]["ids"])
            assert torch.equal(
                serving({"f": rows[table]["ids"]})[f"f@{table}"], rows[table]["weights"].float()
            )


def test_a_released_server_follows_todays_exports(stored):
    old, new = torch.load(stored / "exports.pt"), torch.load(stored / "todays exports.pt")
    versions = [checksums.read_header("export", each[0]["header"]) for each in (old, new)]
    assert [(each["version"], each.get("minor_version")) for each in versions] == [(1, None), (1, 2)]
    served = torch.load(stored / "served.pt")
    assert_same(served, released_writer.follow(new))
    assert all(rows.any() for rows in served.values())


def test_a_released_program_that_names_only_some_extras_still_runs(stored):
    with pytest.warns(UserWarning, match="the checkpoint also has"):
        released_writer.load_some_extras(stored / "checkpoint")


def load_on_the_same_ranks(stored):
    rank = dist.get_rank()
    rows, replicas = torch.load(stored / f"expected on rank {rank}.pt")
    for kind in ("sharded checkpoint", "sharded dcp"):
        model = sharded()
        assert load_checkpoint(model, stored / kind) == ([], [])
        assert_same(as_kept(snapshots(model)), as_kept(rows))
    model = sharded()
    assert not any(model.load_state_dict(torch.load(stored / f"sharded rank {rank}.pt")))
    assert_same(as_kept(snapshots(model)), as_kept(rows))
    with pytest.raises(RuntimeError, match="Missing key"):
        sharded().load_state_dict(torch.load(stored / f"sharded rank {1 - rank}.pt"))
    load_checkpoint(model := unsharded(ReplicatedTBE), stored / "replicated dcp")
    assert_same(as_kept(snapshots(model)), as_kept(replicas))


def test_the_files_of_two_ranks(stored, jobs):
    jobs[2].run(load_on_the_same_ranks, stored)


def load_on_other_ranks(stored, kind):
    whole = DynamicTBE("tbe", [Table(name, models.DIM) for name in models.FEATURES], optimizer="adagrad")
    whole.restore(torch.load(stored / "merged.pt"))
    model = models.sharded("row_wise", tables=list(models.FEATURES), optimizer="adagrad")
    load_checkpoint(model, stored / kind)
    models.assert_parts_of(whole, model, exactly=True)


@pytest.mark.parametrize("kind", ["sharded checkpoint", "sharded dcp"])
def test_they_load_under_another_sharding(stored, jobs, kind):
    whole = DynamicTBE("tbe", [Table(name, models.DIM) for name in models.FEATURES], optimizer="adagrad")
    load_checkpoint(whole, stored / kind)
    ranks = [torch.load(stored / f"expected on rank {rank}.pt")[0] for rank in range(2)]
    for name in models.FEATURES:
        ids = torch.cat([rows[name]["ids"] for rows in ranks if name in rows]).unique()
        assert torch.equal(whole.ids(name), ids)
    for rows in ranks:
        assert_same(whole.read("user", rows["user"]["ids"])["weights"], rows["user"]["weights"])
    blocks = torch.cat([rows["item"]["weights"] for rows in ranks], 1)
    assert_same(whole.read("item")["weights"].sort(1).values, blocks.sort(1).values)
    torch.save(snapshots(whole), stored / "merged.pt")
    jobs[3].run(load_on_other_ranks, stored, kind)


def test_a_plan(tmp_path):
    environment = released_environment()
    example = subprocess.check_output(["git", "show", f"{COMMIT}:examples/plan.toml"], cwd=ROOT)
    (tmp_path / "plan.toml").write_bytes(example)
    command = [sys.executable, "-m", "evictd", "plan", tmp_path / "plan.toml", "--json"]
    for name, chosen in (("old", environment), ("new", None)):
        (tmp_path / name).write_bytes(
            subprocess.run(command, env=chosen, capture_output=True, check=True).stdout
        )
    old, new = PlanFile(tmp_path / "old"), PlanFile(tmp_path / "new")
    assert (old.tables, old.dynamic_tables) == (new.tables, new.dynamic_tables)
    assert old.dynamic_tables
