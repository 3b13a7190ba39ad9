"""Tables and the operating system: pages, forks, signals, threads and the kernel cache."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from evictd_worker.tables import jit
from evictd_worker.tables.memory import Region
from evictd_worker.tables.weights import Weights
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


@linux
def test_growth_copies_nothing():
    region = Region(np.uint8)
    region.resize(256 << 20)
    region.array[-1] = 7
    before = resident()
    region.resize(1 << 30)
    assert resident() - before < 16 << 20  # A copy would have written all the untouched pages.
    assert region.array[(256 << 20) - 1] == 7


@linux
def test_training_never_holds_a_view_that_would_force_a_copy(monkeypatch):
    tbe, pending = one_table(64), []
    tbe.export()
    monkeypatch.setattr(Region, "_map", lambda *_: pytest.fail("a table was copied"))
    for batch in torch.arange(300_000).split(30_000):
        pending.append(tbe({"t": batch})["t"].sum())
        pending[len(pending) // 2].backward(retain_graph=True)
        tbe.evict({"t": tbe.counts()["t"] - 100})
    assert tbe.counts() == {"t": 299_000}


def test_a_region_grows_even_while_someone_holds_a_view():
    region = Region(np.int64)
    region.resize(3)
    view = region.array
    view[:] = 1, 2, 3
    region.resize(1 << 20)
    assert region.array[:3].tolist() == view.tolist() == [1, 2, 3]


@linux
def test_dataloader_workers_do_not_inherit_the_rows():
    tbe = filled(10_000)

    def words_in_use(_=None):
        rows = tbe._rows["t"]
        return int(np.count_nonzero(rows.weights.words) + np.count_nonzero(rows.records["id"]))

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


def test_ctrl_c_waits_for_an_eviction_to_finish(monkeypatch):
    tbe, resize = filled(100, dim=4), Weights.resize

    def interrupted(*arguments):
        resize(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Weights, "resize", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tbe.evict({"t": 50})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
        monkeypatch.undo()
    assert live(tbe) == list(range(50, 100))
    assert torch.equal(look(tbe, *range(50, 100)), look(filled(100, dim=4), *range(50, 100)))


def test_threads_can_share_a_tbe():
    tbe, batches = one_table(), torch.randint(50_000, (40, 5000))

    def use(batch):
        rows = tbe({"t": batch})["t"]
        tbe.evict({"t": 3000})
        return rows

    with ThreadPoolExecutor(4) as pool:
        rows = torch.stack(list(pool.map(use, batches)))
    assert torch.equal(rows, one_table()({"t": batches})["t"])


HASH_ONCE = """
import sys, numpy, importlib.util as loading
spec = loading.spec_from_file_location("jit", sys.argv[1])
jit = sys.modules["jit"] = loading.module_from_spec(spec)
spec.loader.exec_module(jit)
print(jit.hashed(numpy.array([1]))[0], len(jit._hash.stats.cache_hits))
"""


def test_kernels_are_cached_where_possible_and_run_where_not(tmp_path):
    install, file = tmp_path / "install", tmp_path / "file"
    install.mkdir()
    source = shutil.copy(jit.__file__, install)
    # A file in the place of a folder cannot be written into, even by root.
    file.touch()
    (install / "__pycache__").touch()

    def cache_hits(home):
        environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
        command = [sys.executable, "-c", HASH_ONCE, source]
        value, hits = subprocess.check_output(command, env=environment, text=True).split()
        assert int(value) == jit.hashed(np.array([1]))[0]
        return int(hits)

    assert [cache_hits(home) for home in (file, tmp_path, tmp_path)] == [0, 0, 1]
