"""Saving under one sharding, and loading under another."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner import Topology as Hardware

from evictd_core.errors import InputError
from evictd_worker import DynamicTBE, Table
from evictd_worker.distributed import ReplicatedTBE, load_checkpoint, row_shard, save_checkpoint
from evictd_worker.torchrec import DynamicEmbeddingBagCollectionSharder, dynamic_stores
from tests.distributed import models, trainer
from tests.distributed.models import DIM, DYNAMIC, assert_parts_of, rows_of, sharded, train_both, unsharded
from tests.distributed.trainer import settle, training
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("ranks")


def own_rows(model):
    return {
        name: (
            table.placement,
            table.columns or range(DIM),
            {key: each.numpy() for key, each in rows.items()},
        )
        for name, (table, rows) in rows_of(model).items()
    }


def by_id(ranks):
    """Every number that the ranks hold, keyed by table, ID and meaning, so that sharding makes no difference."""
    found = {}
    for name, (_, columns, rows) in (item for tables in ranks for item in tables.items()):
        states, for_the_row = divmod(rows["optimizer_state"].shape[1], len(columns))
        labels = [(state, column) for state in range(states) for column in columns] + ["row"] * for_the_row
        for position, one in enumerate(rows["ids"].tolist()):
            numbers = dict(zip(columns, rows["weights"][position].tolist(), strict=True))
            numbers |= zip(labels, rows["optimizer_state"][position].tolist(), strict=True)
            numbers |= {key: rows[key][position].item() for key in ("scores", "last_seen")}
            known = found.setdefault((name, one), {})
            assert all(known.get(label, number) == number for label, number in numbers.items())
            known |= numbers
    return found


def train_and_save(kind, optimizer, path):
    model, twin = sharded(kind, static=["tag"], optimizer=optimizer), unsharded(optimizer=optimizer)
    train_both(model, twin, 3)
    save_checkpoint(model, path, {"epoch": 7})
    if dist.get_rank() == 0:
        torch.save(twin.state_dict(), path / "twin.pt")
    return own_rows(model), static_rows(model)


def static_rows(model):
    return model.eval()(models.jagged({"tag": [[tag] for tag in range(models.TAGS)]}))["tag"].tolist()


def load_and_train(kind, optimizer, path):
    model, twin = sharded(kind, static=["tag"], optimizer=optimizer), unsharded(optimizer=optimizer)
    model(models.jagged({"user": [[123]]}))  # a row that the checkpoint must replace
    extra = {"epoch": 0}
    load_checkpoint(model, path, extra)
    assert extra == {"epoch": 7}
    loaded = own_rows(model), static_rows(model)

    twin.load_state_dict(torch.load(path / "twin.pt"))
    train_both(model.train(), twin, 2, first=3)
    assert_parts_of(twin, model)
    return loaded


@pytest.mark.parametrize(
    ("saved_as", "world", "loaded_as", "optimizer"),
    [
        ("row_wise", 3, "row_wise", "rowwise_adagrad"),
        ("row_wise", 4, "grid_shard", "adam"),
        ("grid_shard", 2, "column_wise", "adam"),
        ("grid_shard", 4, "table_row_wise", "rowwise_adagrad"),
        ("column_wise", 2, "row_wise", "adagrad"),
        ("column_wise", 4, "table_column_wise", "rowwise_adagrad"),
        ("table_column_wise", 2, "data_parallel", "sgd"),
        ("table_row_wise", 1, "table_wise", "adam"),
        ("table_wise", 4, "column_wise", "adam"),
        ("data_parallel", 3, "row_wise", "adam"),
    ],
)
def test_everything_survives_another_world_size_or_sharding(
    jobs, tmp_path, saved_as, world, loaded_as, optimizer
):
    saved = jobs[4].run(train_and_save, saved_as, optimizer, tmp_path)
    loaded = jobs[world].run(load_and_train, loaded_as, optimizer, tmp_path)

    rows = by_id([tables for tables, _ in saved])
    assert {("user", one) for one in models.AWKWARD_IDS} <= rows.keys()
    assert by_id([tables for tables, _ in loaded]) == rows
    assert loaded[0][1] == saved[0][1]


def resume_in_place(path):
    tables = [Table(name, DIM, admit_after=2) for name in DYNAMIC]
    kinds = ["row_wise", "column_wise", "data_parallel"]

    def train(model, first):
        for step in range(first, first + 3):
            models.loss_of(model(models.jagged(models.random_bags(step, dist.get_rank())))).backward()
            (store,) = dynamic_stores(model)
            store.evict(dict.fromkeys(store.counts(), 6))

    original, through_dcp, by_state_dict = (sharded(kinds, tables=tables) for _ in range(3))
    train(original, 0)
    save_checkpoint(original, path)
    load_checkpoint(through_dcp, path)
    assert not any(by_state_dict.load_state_dict(original.state_dict()))
    for model in (original, through_dcp, by_state_dict):
        train(model, 3)
        torch.testing.assert_close(dict(model.state_dict()), dict(original.state_dict()), rtol=0, atol=0)
    return set(original.state_dict())


def test_the_same_sharding_resumes_bit_for_bit(jobs, tmp_path):
    first, second = jobs[2].run(resume_in_place, tmp_path)
    assert not first & second, "torch.distributed.checkpoint would take equal keys for replicas"


def plain(path, action, ids=None):
    """Row shards that the trainer routes IDs to by itself."""
    tbe = DynamicTBE("tbe", [Table("user", 4)])
    if action == "load":
        load_checkpoint(tbe, path)
    else:
        ids = torch.tensor(ids)
        routed = ids[row_shard(ids, dist.get_world_size()) == dist.get_rank()]
        tbe({"user": routed if action == "route and save" else ids})
        save_checkpoint(tbe, path)
    return tbe.ids("user").tolist()


def test_plain_tables_load_at_another_size_and_into_one_process(jobs, tmp_path):
    ids = list(range(-50, 50))
    jobs[2].run(plain, tmp_path, "route and save", ids)
    shards = row_shard(torch.tensor(ids), 3).tolist()
    expected = [[one for one, shard in zip(ids, shards, strict=True) if shard == rank] for rank in range(3)]
    assert jobs[3].run(plain, tmp_path, "load") == expected

    alone = DynamicTBE("tbe", [Table("user", 4)])
    load_checkpoint(alone, tmp_path)
    assert alone.ids("user").tolist() == ids


def under_ddp(path, load):
    torch.manual_seed(load)
    parts = {"tbe": ReplicatedTBE("tbe", [Table("user", 4)]), "dense": torch.nn.Linear(4, 1)}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.ModuleDict(parts))
    if load:
        load_checkpoint(model, path)
    else:
        parts["tbe"]({"user": torch.tensor([dist.get_rank()])})
        save_checkpoint(model, path)
    return parts["tbe"].ids("user").tolist(), parts["dense"].weight.tolist()


def test_a_ddp_model_loads_on_more_replicas(jobs, tmp_path):
    saved = jobs[2].run(under_ddp, tmp_path, False)
    assert saved[0][0] == [0, 1]
    assert jobs[3].run(under_ddp, tmp_path, True) == [saved[0]] * 3


def refused(path, name="user", dim=4, optimizer="rowwise_adagrad"):
    tbe = DynamicTBE("tbe", [Table(name, dim)], optimizer=optimizer)
    tbe({name: torch.tensor([777])})
    with pytest.raises(InputError) as error:
        load_checkpoint(tbe, path)
    assert tbe.ids(name).tolist() == [777]
    return str(error.value)


def test_a_mismatch_is_refused_by_all_ranks_and_changes_nothing(jobs, tmp_path):
    jobs[2].run(plain, tmp_path, "save the same IDs everywhere", [1, 2, 3])
    for world, path, options, message in [
        (2, tmp_path, {"name": "item"}, "no dynamic table 'item', but ['user']"),
        (2, tmp_path, {"dim": 8}, "has 4 columns there"),
        (2, tmp_path, {"dim": 2}, "has 4 columns there"),
        (2, tmp_path, {"optimizer": "adam"}, "was trained with rowwise_adagrad, not adam"),
        (3, tmp_path, {}, "in two row shards"),
        (2, tmp_path / "nowhere", {}, "cannot be read"),
    ]:
        assert all(message in error for error in jobs[world].run(refused, path, **options))


@pytest.mark.parametrize("damage", ["a changed byte", "a cut file", "a lost file"])
def test_damage_to_one_ranks_file_is_refused_by_all(jobs, tmp_path, damage):
    jobs[2].run(plain, tmp_path, "route and save", list(range(100)))
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    place = next(place for index, place in metadata.storage_data.items() if index.fqn.startswith("evictd/1"))
    file = tmp_path / place.relative_path
    content = bytearray(file.read_bytes())
    if damage == "a changed byte":
        content[place.offset + place.length // 2] ^= 1
    file.write_bytes(content[: place.offset + 10] if damage == "a cut file" else content)
    if damage == "a lost file":
        file.unlink()
    assert all("damaged" in error or "cannot be read" in error for error in jobs[2].run(refused, tmp_path))


def save_hundred(path):
    model = sharded("row_wise", tables=[Table("user", DIM, policy="lfu")])
    model(models.jagged({"user": [[*range(100), *range(50, 100)]]}))
    save_checkpoint(model, path)


def restored(path, kind, trigger, keep):
    model = sharded(kind, tables=[Table("user", DIM, policy="lfu", trigger_count=trigger, keep_count=keep)])
    load_checkpoint(model, path)
    return model, dynamic_stores(model), {}


@pytest.mark.parametrize(
    ("kind", "limit", "kept"), [("row_wise", 101, range(100)), ("column_wise", 50, range(50, 100))]
)
def test_resuming_under_a_limit_keeps_all_rows_or_the_best(jobs, tmp_path, kind, limit, kept):
    jobs[4].run(save_hundred, tmp_path)
    with (
        Daemon("--memory-target", "1GiB") as daemon,
        training(jobs[2], daemon.address, restored, tmp_path, kind, limit, limit),
    ):
        wait_until(lambda: settle(jobs[2], daemon)["user"][0] == len(kept), "the rule to be applied")
        assert {one for held in jobs[2].run(trainer.holdings) for one in held["user"].ids} == set(kept)


class WithDense(models.Model):
    def __init__(self):
        super().__init__(models.collection(["user", "tag"]))
        self.dense = torch.nn.Linear(DIM, 1)

    def forward(self, features):
        return self.dense(sum(super().forward(features).values()))


def whole_script(path, kind, load):
    """A model as scripts have it: dense layers under DDP, and one optimizer for everything."""
    torch.manual_seed(load)
    model = WithDense()
    sharder = DynamicEmbeddingBagCollectionSharder(
        ["user"], fused_params={"optimizer": models.OPTIMIZERS["adagrad"]}
    )
    constraints = {name: ParameterConstraints([kind]) for name in ("user", "tag")}
    planner = EmbeddingShardingPlanner(Hardware(dist.get_world_size(), "cpu"), constraints=constraints)
    model = DistributedModelParallel(model, plan=planner.plan(model, [sharder]), sharders=[sharder])
    batch = models.jagged(models.random_bags(0, 0))
    if load:
        load_checkpoint(model, path, {"optimizer": model.fused_optimizer})
    else:
        model(batch).sum().backward()
        save_checkpoint(model, path, {"optimizer": model.fused_optimizer})
    model(batch).sum().backward()
    return model(batch).flatten().tolist()


def test_dense_layers_static_tables_and_their_optimizer_come_along(jobs, tmp_path):
    uninterrupted = jobs[2].run(whole_script, tmp_path, "row_wise", False)[0]
    assert jobs[3].run(whole_script, tmp_path, "table_wise", True)[0] == pytest.approx(
        uninterrupted, abs=1e-5
    )


def restored_table_wise(path):
    model = sharded("table_wise", tables=["user"])
    load_checkpoint(model, path)
    return model, dynamic_stores(model), {}


def test_no_row_is_lost_when_one_of_four_ranks_restores_most_of_the_target(jobs, tmp_path):
    jobs[4].run(save_hundred, tmp_path)
    with (
        Daemon(
            "--memory-target", int((100 * models.SPEC.row_bytes + models.SPEC.fixed_bytes) / 0.7)
        ) as daemon,
        training(jobs[4], daemon.address, restored_table_wise, tmp_path),
    ):
        held = jobs[4].run(trainer.train_on, {"user": [[0, 1]]})
        assert [len(tables["user"].ids) for tables in held if tables] == [100]
        assert settle(jobs[4], daemon)["user"][0] == 100
        assert daemon.history() == []
