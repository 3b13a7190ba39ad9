"""Tables and the operating system: pages, forks, signals and threads."""

import gc
import multiprocessing
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from evictd_worker.tables.native import memory
from tests.worker.tables.driving import live, look, one_table, train

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says at once what is resident")


def resident():
    return psutil.Process().memory_info().rss


def filled(rows, dim=256):
    tbe = one_table(dim)
    for batch in torch.arange(rows).split(2000):
        tbe({"t": batch})["t"].sum().backward()
    return tbe


@pytest.fixture(autouse=True, scope="module")
def kernels_loaded():
    tbe = filled(100)
    tbe.evict({"t": 50})
    tbe.load_state_dict(tbe.state_dict())


@linux
def test_evicted_memory_goes_back_to_the_operating_system():
    tbe = filled(100_000)
    before, declared = resident(), tbe.nbytes
    tbe.evict({"t": 50_000})
    assert before - resident() > 0.9 * (declared - tbe.nbytes)


@linux
def test_restoring_again_and_again_does_not_leak():
    tbe = filled(100_000, dim=64)
    state, sizes = tbe.state_dict(), []
    for _ in range(20):
        tbe.load_state_dict(state)
        sizes.append(resident())
    assert sizes[-1] - sizes[4] < tbe.nbytes / 4


@linux
def test_observed_rows_take_no_memory_for_weights():
    tbe, before = one_table(1024), resident()
    tbe.observe({"t": torch.arange(100_000)})
    tbe.evict({"t": 90_000})
    assert resident() - before < tbe.nbytes / 10


class Owner:
    def __init__(self, size):
        self.regions = memory.new_regions(self, np.array([size]))

    def bytes(self):
        return memory.view(self.regions[0], np.uint8)


@linux
def test_growth_copies_nothing():
    owner = Owner(256 << 20)
    owner.bytes()[-1] = 7
    before = resident()
    memory.set_sizes(owner.regions, np.array([1 << 30]))
    assert resident() - before < 16 << 20  # A copy would have written all the untouched pages.
    assert owner.bytes()[(256 << 20) - 1] == 7


def test_tables_grow_and_move_while_gradients_are_in_flight():
    tbe, pending = one_table(64), []
    tbe.export()
    for batch in torch.arange(300_000).split(30_000):
        pending.append(tbe({"t": batch})["t"].sum())
        pending[len(pending) // 2].backward(retain_graph=True)
        tbe.evict({"t": tbe.counts()["t"] - 100})
    assert tbe.counts() == {"t": 299_000}


@linux
def test_a_tbe_that_is_dropped_gives_its_memory_back_at_once():
    tbe = filled(100_000)
    before, declared = resident(), tbe.nbytes
    gc.disable()
    try:
        del tbe
        assert before - resident() > 0.9 * declared
    finally:
        gc.enable()


@linux
def test_growth_that_the_system_refuses_is_an_error_that_costs_no_row():
    def child():
        tbe = one_table(65_536)
        rows = look(tbe, 1, 2).detach()
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), -1))
        with pytest.raises(MemoryError, match="refused table 't' the memory for 20000 rows"):
            tbe.observe({"t": torch.arange(20_000)})
        assert live(tbe) == [1, 2]
        assert torch.equal(look(tbe, 1, 2), rows)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def flags_of_mapping(address):
    for block in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, stop = (int(each, 16) for each in block.split()[0].split("-"))
        if start <= address < stop:
            return block.partition("VmFlags:")[2].split()
    raise LookupError(address)


@pytest.mark.skipif(not memory.huge_page_size(), reason="the system has no huge pages")
@pytest.mark.parametrize(("text", "huge"), [(f"{2 << 20}\n", True), (f"{512 << 20}\n", False), (None, False)])
def test_huge_pages_are_asked_for_by_their_size_on_this_system(text, huge, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_HUGE_PAGE_SIZE", tmp_path / "size")
    if text:
        (tmp_path / "size").write_text(text)
    owner = Owner(64 << 20)
    assert ("hg" in flags_of_mapping(owner.regions["address"][0])) == huge


@linux
def test_dataloader_workers_do_not_inherit_the_rows():
    tbe = filled(10_000)

    def words_in_use(_=None):
        regions = (tbe._store.handles[name][0] for name in ("records", "blocks", "index"))
        return sum(int(np.count_nonzero(memory.view(region, np.int32))) for region in regions)

    # A worker that sees only zeros shares no page, so training in the parent has none to copy.
    (in_worker,) = DataLoader([0], num_workers=1, collate_fn=words_in_use, multiprocessing_context="fork")
    assert in_worker == 0
    assert words_in_use() > 10_000 * 256


@linux
def test_a_forked_child_may_use_an_empty_tbe_but_not_a_filled_one():
    empty, used = one_table(), filled(10)

    def child():
        train(empty, 1)
        assert live(empty) == [1]
        with pytest.raises(RuntimeError, match="a fork does not inherit"):
            look(used, 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_threads_can_share_a_tbe():
    tbe, batches = one_table(), torch.randint(50_000, (40, 5000))

    def use(batch):
        rows = tbe({"t": batch})["t"]
        tbe.evict({"t": 3000})
        return rows

    with ThreadPoolExecutor(4) as pool:
        rows = torch.stack(list(pool.map(use, batches)))
    assert torch.equal(rows, one_table()({"t": batches})["t"])
