"""Exports from jobs of several ranks, also ones that fail at any write."""

import errno
import itertools
import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.distributed as dist

from evictd_core.errors import InputError
from evictd_worker import DynamicTBE, Placement, ServingTBE, Table, Topology
from evictd_worker.distributed import ReplicatedTBE, load_export, row_shard, save_export
from evictd_worker.tables.saving import frames
from evictd_worker.torchrec import KeyedTBE, dynamic_stores
from tests.distributed import models
from tests.worker.tables.driving import one_table, train


def held(serving, table="t"):
    return serving.ids(table), serving(
        {f"{serving.tables[table].features[0]}@{table}": serving.ids(table)}
    ).popitem()[1]


def follow_a_sharded_model(kinds, folder):
    """Each rank also plays a whole server, and one of three row shards."""
    model, twin = models.sharded(kinds), models.unsharded()
    tables = list(twin.sparse.tbe.tables.values())
    placement = Placement(shard=dist.get_rank() % 3, shards=3)
    whole = KeyedTBE(ServingTBE("whole", tables))
    shard = ServingTBE("shard", [Table(table.name, table.dim, placement=placement) for table in tables])
    (store,) = dynamic_stores(model)
    for step, samples in enumerate((40, 2, 2)):
        models.loss_of(
            model(models.jagged(models.random_bags(step, dist.get_rank(), samples=samples, span=400)))
        ).backward()
        store.evict({table: count * 19 // 20 for table, count in store.counts().items()})
        saved = save_export(model, folder)
        assert load_export(whole, folder) == saved
        assert (saved.full, saved.evicted > 0) == (step == 0, step > 0)
        load_export(shard, folder)
        batch = models.jagged(models.random_bags(9, dist.get_rank(), samples=100, span=400))
        torch.testing.assert_close(whole(batch).to_dict(), model.eval()(batch))
        model.train()
        for table in tables:
            ids, rows = held(whole.tbe, table.name)
            own = row_shard(ids, 3) == placement.shard
            torch.testing.assert_close(held(shard, table.name), (ids[own], rows[own]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kinds",
    [("row_wise", "column_wise", "table_wise"), ("grid_shard", "data_parallel", "table_row_wise")],
)
def test_servers_answer_as_the_sharded_model_does(jobs, tmp_path, kinds):
    jobs[4].run(follow_a_sharded_model, kinds, tmp_path)


def export_stages(folder):
    """Two pipeline stages of two replicas each."""
    topology = Topology(4, order="dp-pp", pp=2)
    name = f"stage{topology.coordinates(dist.get_rank())['pp']}"
    placed, plain = (
        ReplicatedTBE(name, [Table(name, 4)], topology=topology),
        DynamicTBE("b", [Table(f"{name}b", 4)]),
    )
    placed({name: torch.tensor([dist.get_rank()])})
    plain({f"{name}b": torch.tensor([9])})
    return save_export(torch.nn.ModuleList([placed, plain]), folder, topology=topology).rows


def test_a_topology_tells_replicas_from_shards(jobs, tmp_path):
    assert jobs[4].run(export_stages, tmp_path) == [6] * 4
    serving = ServingTBE("all", [Table(name, 4) for name in ("stage0", "stage1", "stage1b")])
    load_export(serving, tmp_path)
    assert [serving.ids(name).tolist() for name in serving.tables] == [[0, 1], [2, 3], [9]]


def own_ids(start, stop):
    """Routed in a way of the user's own."""
    return range(start + dist.get_rank(), stop, dist.get_world_size())


def export_plain_tbes(folder, count):
    tbe = one_table()
    train(tbe, *own_ids(0, count))
    save_export(tbe, folder)
    train(tbe, count)
    with pytest.raises(InputError, match=f"ID {count} in row shards"):
        save_export(tbe, folder)
    with pytest.raises(InputError, match="rank 1 does not see"):
        save_export(tbe, folder / f"rank{dist.get_rank()}")


def test_a_server_follows_plain_tbes_through_a_restart_on_more_ranks(jobs, tmp_path):
    serving = ServingTBE("tbe", [Table("t", 4, placement=Placement(shard=1, shards=2))])
    for number, (world, count) in enumerate([(2, 100), (3, 60)]):
        jobs[world].run(export_plain_tbes, tmp_path, count)
        assert load_export(serving, tmp_path).number == number
        assert torch.equal(serving.ids("t"), (row_shard(torch.arange(count), 2) == 1).nonzero().flatten())


_watchers = []


@contextmanager
def before_each_write(action):
    """Before each call that makes, fills, syncs, renames or removes a file."""

    def audit(event, arguments):
        writing = event == "open" and arguments[2] & os.O_WRONLY
        if _watchers[-1] and (writing or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")):
            _watchers[-1]()

    def watched(real):
        return lambda *arguments: (action(), real(*arguments))[1]

    if not _watchers:
        sys.addaudithook(audit)
    _watchers.append(action)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", watched(lambda descriptor: None))
            patch.setattr(frames, "pack", watched(frames.pack))
            yield
    finally:
        _watchers.append(None)


def about_to_compact(folder):
    """A job whose next save writes a delta and a full copy, and deletes the old; and a reader that is up to date."""
    tbe, serving = one_table(), ServingTBE("tbe", [Table("t", 4)])
    for count in (400, 390):
        train(tbe, *own_ids(0, count))
        save_export(tbe, folder)
    load_export(serving, folder)
    train(tbe, *own_ids(300, 420))
    tbe.evict({"t": 200})
    return tbe, serving


def everyones(tbe):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, as_dict(tbe.ids("t"), tbe.read("t")["weights"]))
    return {key: row for part in parts for key, row in part.items()}


def as_dict(ids, rows):
    return dict(zip(ids.tolist(), rows.tolist(), strict=True))


def served(folder, serving=None):
    serving = serving or ServingTBE("tbe", [Table("t", 4)])
    load_export(serving, folder)
    return as_dict(*held(serving))


def fill_the_disk_at_each_write(root, victim):
    deltas = 0
    for failing in range(100):
        folder, writes = root / str(failing), itertools.count()
        tbe, serving = about_to_compact(folder)
        old, new, problem = as_dict(*held(serving)), everyones(tbe), None

        def write(writes=writes, failing=failing):
            if dist.get_rank() == victim and next(writes) >= failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_write(write):
                save_export(tbe, folder)
        except OSError as error:
            problem = error
        if not problem:
            assert served(folder) == new
            return failing, deltas
        assert problem.errno == errno.ENOSPC
        assert f"on rank {victim}" in str(problem)
        assert served(folder) in (old, new)
        dist.barrier()
        deltas += save_export(tbe, folder).deltas
        assert served(folder, serving) == served(folder) == new
    raise AssertionError("the save never ends")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_full_disk_at_any_write_loses_nothing(jobs, tmp_path, victim):
    (writes, deltas), _ = jobs[2].run(fill_the_disk_at_each_write, tmp_path, victim)
    assert writes > 8
    assert deltas >= writes - 1, "only after the listing's last sync do the ranks not know where they stand"


def copy_the_folder_at_each_write(root):
    """What a kill at that moment would leave, since a killed process writes no buffer out and cleans nothing up."""
    folder, writes = root / "exports", itertools.count()
    tbe, serving = about_to_compact(folder)

    def write():
        action, _watchers[-1] = _watchers[-1], None
        with suppress(shutil.Error):  # The other rank has made or removed a file meanwhile.
            shutil.copytree(folder, root / f"killed-{dist.get_rank()}-{next(writes)}")
        _watchers[-1] = action

    with before_each_write(write):
        report = save_export(tbe, folder)
    assert (report.full, report.deltas) == (True, 1)
    return as_dict(*held(serving)), everyones(tbe)


def test_a_kill_at_any_write_leaves_a_good_export_and_the_next_save_clears_up(jobs, tmp_path):
    (old, new), _ = jobs[2].run(copy_the_folder_at_each_write, tmp_path)
    restarted, outcomes = one_table(), []
    train(restarted, 1)
    for folder in tmp_path.glob("killed-*"):
        serving = ServingTBE("tbe", [Table("t", 4)])
        outcomes.append([old, new].index(served(folder, serving)))
        save_export(restarted, folder)
        assert list(served(folder, serving)) == [1]
        assert sorted(path.name for path in folder.rglob("*") if path.is_file()) == [
            "0.rows",
            "exports.evictd",
            "index",
        ]
        assert len(list(folder.iterdir())) == 2
    assert outcomes.count(0) > 30
    assert outcomes.count(1) > 3


def die_while_writing(folder):
    tbe, _ = about_to_compact(folder)
    writes = itertools.count()
    with before_each_write(
        lambda: dist.get_rank() and next(writes) == 5 and os.kill(os.getpid(), signal.SIGKILL)
    ):
        save_export(tbe, folder)


def test_a_rank_that_really_dies_leaves_the_folder_to_the_next_job(jobs, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"died|Connection"):
        jobs[2].run(die_while_writing, tmp_path)
    assert sorted(served(tmp_path)) == list(range(400))
    jobs[2].run(export_plain_tbes, tmp_path, 10)
    assert sorted(served(tmp_path)) == list(range(10))
    assert [path.name[:4] for path in tmp_path.glob("*-*")] == ["full"]
