"""Exports among forks, threads and ranks that disagree."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

from evictd_core.errors import InputError
from evictd_worker import ServingTBE, Topology
from evictd_worker.distributed import between_exports, load_export, save_checkpoint, save_export
from evictd_worker.torchrec import KeyedTBE
from tests.distributed.small import Small, replicated, trained

pytestmark = pytest.mark.xdist_group("ranks")


def test_a_forked_server_refuses_lookups_until_it_has_loaded_for_itself(tmp_path):
    trainer, server, ids = trained(Small()), Small(ServingTBE), torch.arange(800)
    save_export(trainer, tmp_path)
    load_export(server, tmp_path)
    expected = server.tbe({"user": ids})["user"].tolist()

    def child():
        torch.set_num_threads(1)
        assert server.tbe.counts() == {"user": 0}
        with pytest.raises(RuntimeError, match="this process is a fork"):
            server(ids)
        assert load_export(server, tmp_path).full
        assert server.tbe({"user": ids})["user"].tolist() == expected

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert not load_export(server, tmp_path)


def test_a_load_cannot_slip_into_a_block_on_its_own_thread(tmp_path):
    server = Small(ServingTBE)
    save_export(trained(Small()), tmp_path)
    with between_exports(server), pytest.raises(InputError, match="inside between_exports"):
        load_export(server, tmp_path)
    assert load_export(server, tmp_path)


def test_a_frozen_copy_is_told_how_to_take_a_keyed_batch():
    with pytest.raises(InputError, match=r"jagged\(batch.values\(\)"):
        KeyedTBE(Small(ServingTBE).tbe.freeze())


def disagree(path):
    rank = dist.get_rank()
    parted = trained(Small(), size=5 + 50 * rank)
    with pytest.raises(InputError, match="the replicas of table 'user' differ"):
        save_export(parted, path / "parted", topology=Topology(2))
    with pytest.warns(UserWarning, match="the replicas of table 'user' differ"):
        save_checkpoint(parted, path / "checkpoint", topology=Topology(2))

    model = trained(replicated())
    with pytest.raises(InputError, match="all ranks need one folder"):
        save_export(model, path / f"rank {rank}")
    save_export(model, path / "exports")
    assert save_export(model, path / "exports", full=rank == 1).full


def test_ranks_that_disagree_are_noticed(jobs, tmp_path):
    jobs[2].run(disagree, tmp_path)
