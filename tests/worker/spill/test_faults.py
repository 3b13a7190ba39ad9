"""A disk that is full, slow, failing, damaged or gone costs rows, and never training."""

import errno
import gc
import logging
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from evictd_core.errors import InputError
from evictd_core.spill import SpillStats
from evictd_worker import DynamicTBE, ServingTBE, Spill, Table
from evictd_worker.distributed import load_checkpoint, save_checkpoint
from evictd_worker.tables.eviction import ghosts
from evictd_worker.tables.spill.disk import files
from tests.support.disks import (
    assert_same_rows,
    damage,
    disk_of,
    finish_merging,
    run_files,
    spilling,
    train_on,
)
from tests.support.programs import ROOT
from tests.support.waiting import wait_until
from tests.worker.tables.driving import ids, weights

FIRST = 1 << 40
IDS = range(FIRST, FIRST + 100)
"""Large, so that their bytes are found nowhere else in a file."""


def all_spilled(folder, **options):
    train_on(tbe := spilling(folder, **options), IDS)
    tbe.evict({"t": 0})
    return tbe


def first_weights(*values):
    return spilling(None)({"t": ids(*values)})["t"].detach()


def open_paths():
    paths = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.append(str(descriptor.readlink()))
    return paths


def stats_of(tbe):
    return tbe.disk_stats().tables["t"]


@contextmanager
def hanging(monkeypatch, owner, name):
    """Calls of this function do not return until the block ends."""
    released, function = threading.Event(), getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: released.wait(30) and function(*arguments))
        yield
    released.set()


def test_a_part_of_the_disk_stays_free(tmp_path, caplog):
    tbe = all_spilled(tmp_path, spill={"min_free": 1})
    assert (stats_of(tbe), run_files(tmp_path)) == (SpillStats(dropped=100), [])
    assert "the disk is full" in tbe.disk_stats().trouble
    assert torch.equal(tbe({"t": ids(*IDS)})["t"], first_weights(*IDS))
    assert tbe.stats()["t"].returns == ghosts.WAYS  # an empty table has one bucket of ghosts
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_full_disk_gets_its_room_back_from_dead_records(tmp_path, monkeypatch):
    def usage(_):
        used = disk_of(tbe).file_bytes
        return size, used, size - used

    size, tbe = 1 << 20, spilling(tmp_path, spill={"min_free": 0.1})
    monkeypatch.setattr(shutil, "disk_usage", usage)

    def step(some):
        train_on(tbe, some)
        tbe.evict({"t": 0})
        finish_merging(tbe)

    known = 0
    while not tbe.disk_stats().trouble:
        step(range(known, known := known + 200))
    most, generator = tbe.spilled_counts()["t"], torch.Generator().manual_seed(0)
    for _ in range(150):
        step(torch.randint(known, (200,), generator=generator))
        assert tbe.spilled_counts()["t"] > 0.75 * most


def test_a_write_that_fails_halfway_drops_those_rows_alone_and_the_next_is_tried(tmp_path):
    tbe, limits = all_spilled(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    train_on(tbe, range(1000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        tbe.evict({"t": 200})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (stats_of(tbe), tbe.counts()) == (SpillStats(spilled=100, dropped=800), {"t": 200})
    assert os.strerror(errno.EFBIG) in tbe.disk_stats().trouble
    tbe.evict({"t": 0})
    assert (len(tbe.read("t")["ids"]), tbe.disk_stats().trouble) == (300, "")


@pytest.mark.parametrize("gone", ["folder", "subfolder"])
def test_rows_outlive_the_deletion_of_their_files(tmp_path, gone):
    tbe, twin = all_spilled(folder := tmp_path / "volume"), spilling(None)
    train_on(twin, IDS)
    shutil.rmtree(folder if gone == "folder" else next(folder.iterdir()))
    assert_same_rows(tbe, twin)
    train_on(tbe, range(10))
    tbe.evict({"t": 0})
    assert stats_of(tbe).dropped == 10 * (gone == "folder")
    assert folder.exists() == (gone == "subfolder"), "what lies under a volume that has gone is not ours"


def test_a_write_that_hangs_is_given_up_and_the_disk_is_used_again_once_it_answers(tmp_path, monkeypatch):
    tbe = all_spilled(tmp_path)
    disk_of(tbe).patience.timeout = 0.05
    with hanging(monkeypatch, os, "pwrite"):
        for first in range(0, 50, 10):
            train_on(tbe, range(first, first + 10))
            tbe.evict({"t": 0})
        assert (stats_of(tbe).dropped, tbe.spilled_counts()) == (50, {"t": 100})
        assert "did not answer within 0.05 s" in tbe.disk_stats().trouble
    disk_of(tbe).patience.timeout = 30
    wait_until(lambda: [train_on(tbe, [1]), tbe.evict({"t": 0})] and not tbe.disk_stats().trouble, "a spill")
    assert len(tbe.read("t")["ids"]) == 101


def test_a_read_that_hangs_gives_fresh_rows_and_their_old_ones_never_return(tmp_path, monkeypatch):
    tbe = all_spilled(tmp_path)
    finish_merging(tbe)
    disk_of(tbe).patience.timeout = 0.05
    with hanging(monkeypatch, files, "read_all"):
        assert not tbe.eval()({"t": ids(FIRST)})["t"].any()
        assert tbe.spilled_counts() == {"t": 100}
        assert torch.equal(tbe.train()({"t": ids(FIRST)})["t"], first_weights(FIRST))
        assert (stats_of(tbe).dropped, tbe.spilled_counts()) == (1, {"t": 99})
        assert tbe.disk_stats().wait_seconds >= 0.05


def test_a_save_is_refused_while_the_disk_hides_rows_and_the_last_one_stays(tmp_path, monkeypatch):
    save_checkpoint(tbe := all_spilled(tmp_path / "spill"), path := tmp_path / "checkpoint")
    disk_of(tbe).patience.timeout = 0.05
    with hanging(monkeypatch, files, "read_all"):
        with pytest.raises(InputError, match=r"spilled rows of table 't' cannot be read: .*did not answer"):
            save_checkpoint(tbe, path)
        load_checkpoint(other := spilling(None), path)
        assert other.counts() == {"t": 100}
        tbe.disk_tiers()[0].evict({"t (spilled)": 0})
        save_checkpoint(tbe, path)


def test_a_load_that_the_disk_cannot_take_is_refused(tmp_path):
    state, full = all_spilled(tmp_path).state_dict(), spilling(tmp_path, spill={"min_free": 1})
    with pytest.raises(InputError, match=r"cannot be loaded: .*the disk is full"):
        full.load_state_dict(state)


def refuse_reads(run):
    """The system calls really fail."""
    os.dup2(folder := os.open("/", os.O_RDONLY), run.file.descriptor)
    os.close(folder)


def test_a_file_that_cannot_be_read_is_damage_and_a_disk_that_cannot_is_trouble(tmp_path, monkeypatch):
    tbe = all_spilled(tmp_path)
    finish_merging(tbe)
    for run in disk_of(tbe)._runs.all:
        refuse_reads(run)
    assert torch.equal(tbe({"t": ids(FIRST)})["t"], first_weights(FIRST))
    assert (stats_of(tbe).damaged, tbe.disk_stats().trouble) == (1, "")

    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    train_on(tbe, [FIRST + 1])
    assert (stats_of(tbe).dropped, tbe.disk_stats().trouble) == (1, f"{tmp_path}: Input/output error")


def test_every_bit_of_a_record_is_checked(tmp_path):
    tbe, size = spilling(tmp_path, 1, tbe={"optimizer": "sgd"}), 28
    for bit in range(8 * size):
        train_on(tbe, [FIRST])
        tbe.evict({"t": 0})
        finish_merging(tbe)
        (path,) = run_files(tmp_path)
        data = bytearray(path.read_bytes())
        data[bit // 8 - size] ^= 1 << bit % 8
        path.write_bytes(data)
    train_on(tbe, [FIRST])
    assert stats_of(tbe) == SpillStats(spilled=8 * size, damaged=8 * size)


@pytest.mark.parametrize("harm", ["a bit", "zeros", "cut short"])
def test_a_damaged_record_becomes_a_fresh_row(tmp_path, harm):
    tbe = all_spilled(tmp_path)
    before, expected = weights(tbe, *IDS), first_weights(*IDS)
    if harm == "a bit":
        damage(tbe, FIRST)
        expected[1:] = before[1:]
    for path in run_files(tmp_path) if harm != "a bit" else ():
        path.write_bytes(bytes(path.stat().st_size if harm == "zeros" else 0))
    assert not tbe.eval()({"t": ids(FIRST)})["t"].any()
    assert stats_of(tbe).damaged == 1
    assert torch.equal(tbe.train()({"t": ids(*IDS)})["t"], expected)
    assert (stats_of(tbe).damaged, tbe.spilled_counts()) == (1 if harm == "a bit" else 100, {"t": 0})


@pytest.mark.parametrize("head", [False, True])
def test_a_damaged_row_is_left_out_of_a_checkpoint_and_of_the_next_export(tmp_path, head):
    tbe, server = all_spilled(tmp_path), ServingTBE("tbe", [Table("t", 4)])
    server.apply_export(tbe.export())
    damage(tbe, FIRST, head=head)
    with pytest.warns(UserWarning, match="damaged rows"):
        (other := spilling(None)).load_state_dict(tbe.state_dict())
    server.apply_export(tbe.export())
    assert other.ids("t").tolist() == server.ids("t").tolist() == list(IDS[1:])


@pytest.mark.parametrize("head", [False, True])
def test_a_merge_does_not_launder_damage(tmp_path, head):
    tbe = all_spilled(tmp_path)
    damage(tbe, FIRST, head=head)
    before = run_files(tmp_path)
    train_on(tbe, IDS[4:])
    finish_merging(tbe)
    assert not set(before) & set(run_files(tmp_path))
    assert torch.equal(tbe({"t": ids(FIRST)})["t"], first_weights(FIRST))
    assert (len(tbe.read("t")["ids"]), stats_of(tbe).damaged) == (100, 1)


def test_a_merge_that_fails_halfway_loses_nothing(tmp_path, monkeypatch):
    tbe, twin, write, failed = spilling(tmp_path), spilling(None), files.Files.write, threading.Event()

    def fail_in_merges(self, file, offset, data):
        if (
            threading.current_thread().name.endswith("merge")
            and os.fstat(file.descriptor).st_size > offset > 500
        ):
            failed.set()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, file, offset, data)

    monkeypatch.setattr(files.Files, "write", fail_in_merges)
    for first in range(0, 4000, 100):
        for each in (tbe, twin):
            train_on(each, range(first, first + 100))
        tbe.evict({"t": 0})
    assert failed.wait(30)
    assert_same_rows(tbe, twin)


def test_no_step_waits_for_a_merge(tmp_path, monkeypatch):
    tbe, twin, read = spilling(tmp_path), spilling(None), files.Files.read
    merging, released = threading.Event(), threading.Event()

    def hang_in_merges(*arguments):
        if threading.current_thread().name.endswith("merge"):
            merging.set()
            released.wait(30)
        read(*arguments)

    monkeypatch.setattr(files.Files, "read", hang_in_merges)
    for step in range(44):
        for each in (tbe, twin):
            train_on(each, [*range(100 * step, 100 * step + 100), *range(step, 100 * step, 300)])
        tbe.evict({"t": 0})
        assert step < 36 or merging.wait(30)
    assert_same_rows(tbe, twin)
    released.set()
    finish_merging(tbe)
    assert_same_rows(tbe, twin)


# The folder.

HOLDER = """
import sys
from tests.support.disks import spilling, train_on
train_on(tbe := spilling(sys.argv[1]), range(100))
tbe.evict({"t": 0})
print(flush=True)
sys.stdin.read()
"""


def test_jobs_share_a_folder_and_only_a_dead_ones_own_files_are_reclaimed(tmp_path):
    command, pipes = (
        [sys.executable, "-c", HOLDER, tmp_path],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    strangers = [tmp_path / name for name in ("1.run", "evictd-spill-mine/1.run", "evictd-spill-mine/lock")]
    (tmp_path / "evictd-spill-mine").mkdir()
    with subprocess.Popen(command, cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        theirs = run_files(tmp_path)
        strangers.append(theirs[0].with_name("notes.txt"))
        for path in strangers:
            path.write_text("mine")
        tbe = all_spilled(tmp_path)
        assert all(path.exists() for path in theirs)
        other.send_signal(signal.SIGKILL)
    spilling(tmp_path)
    assert not any(path.exists() for path in theirs)
    assert [path.read_text() for path in strangers] == ["mine"] * 4
    assert len(tbe.read("t")["ids"]) == 100


def test_files_are_their_owners_alone_and_go_with_their_tbe(tmp_path):
    before, threads = os.umask(0), set(threading.enumerate())
    try:
        tbe = all_spilled(tmp_path)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    for first in range(0, 6000, 100):  # Some files are then spare.
        train_on(tbe, range(first, first + 100))
        tbe.evict({"t": 0})
    finish_merging(tbe)
    del tbe
    wait_until(lambda: [gc.collect()] and not any(tmp_path.iterdir()), "the files to go")
    wait_until(lambda: not any(str(tmp_path) in path for path in open_paths()), "the files to be closed")
    wait_until(lambda: set(threading.enumerate()) <= threads, "the threads to end")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_uses_nor_deletes_the_files(tmp_path):
    tbe = all_spilled(tmp_path)
    if not (child := os.fork()):
        try:
            tbe.prefetch({"t": ids(FIRST)})
            with pytest.raises(RuntimeError, match="another process"):
                train_on(tbe, [FIRST])
            del tbe
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (len(tbe.read("t")["ids"]), len(run_files(tmp_path))) == (100, 3)


@pytest.mark.parametrize(
    ("spill", "problem"),
    [
        (lambda _: True, "give the path of a folder"),
        (lambda _: "", "give the path of a folder"),
        (lambda file: file, "it is no folder"),
        (lambda file: file / "below", "Not a directory"),
        (lambda file: Spill(file.parent, min_free=10), "min_free is 10"),
        (lambda file: Spill(file.parent, timeout=0), "timeout is 0"),
    ],
)
def test_a_folder_that_is_no_use_is_refused_at_once(tmp_path, spill, problem):
    (file := tmp_path / "file").touch()
    with pytest.raises(InputError, match=problem):
        DynamicTBE("tbe", [Table("t", 4)], spill=spill(file))


def test_a_folder_in_memory_is_warned_of():
    with pytest.warns(UserWarning, match="is in memory"):
        spilling("/dev/shm")
