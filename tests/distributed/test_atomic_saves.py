"""What was saved stays saved: through kills, full disks, damage, and other jobs at the same path."""

import errno
import io
import os
import resource
import shutil
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from evictd_core.errors import InputError
from evictd_worker.distributed import load_checkpoint, save_checkpoint
from evictd_worker.distributed.checkpoint import folder
from evictd_worker.tables.saving import pieces
from tests.distributed.ranks import Job
from tests.distributed.small import Small, contents, trained

pytestmark = pytest.mark.xdist_group("ranks")

OLD, NEW = 1, 2


@cache
def version(number):
    return trained(Small(dense_seed=number), range(number), size=300)


def save(path, number):
    save_checkpoint(version(number), path, {"version": number})


def loaded_version(path):
    model, extra = Small(dense_seed=9), {"version": None}
    load_checkpoint(model, path, extra)
    assert contents(model) == contents(version(extra["version"]))
    return extra["version"]


def save_watched(path, rank, at_each_write):
    """Save the new version, and call a function on one rank before each call that can change the disk."""

    def watch(frame, event, call):
        if event == "c_call":
            on_a_file = isinstance(getattr(call, "__self__", None), io.BufferedWriter)
            if (on_a_file and call.__name__ in ("write", "flush", "close")) or call in changes:
                at_each_write(call.__name__)

    changes = (os.mkdir, os.fsync, os.rename, os.replace, os.unlink, os.rmdir)
    model = version(NEW)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_LEAST_CHUNK_BYTES", 4096)
        sys.setprofile(watch if dist.get_rank() == rank else None)
        try:
            save_checkpoint(model, path, {"version": NEW})
        finally:
            sys.setprofile(None)


def is_tidy(path):
    return sorted(entry.name[:5] for entry in path.iterdir()) == [".meta", "notes", "save-"]


def start_with_old(path):
    save(path, OLD)
    (path / "notes.txt").write_text("not evictd's")


def crash_everywhere(path, rank):
    """A copy of the folder is what would be left if all ranks were killed then."""
    start_with_old(path / "live")
    writes = []

    def take_image(name):
        shutil.copytree(path / "live", path / str(len(writes)))
        writes.append(name)

    save_watched(path / "live", rank, take_image)
    dist.broadcast_object_list(shared := [writes], rank)
    versions = []
    for image in (path / str(number) for number in range(len(shared[0]))):
        versions.append(loaded_version(image))
        save(image, NEW)
        dist.barrier()
        assert is_tidy(image)
    return shared[0], versions


@pytest.mark.parametrize("rank", [0, 1])
def test_a_crash_before_any_write_leaves_a_whole_checkpoint_and_the_next_save_tidies_up(jobs, tmp_path, rank):
    writes, versions = jobs[2].run(crash_everywhere, tmp_path, rank)[0]
    assert {"mkdir", "write", "fsync"} <= set(writes)
    commit = writes.index("replace") + 1 if rank == 0 else len(writes)
    assert versions == [OLD] * commit + [NEW] * (len(writes) - commit)


def fill_the_disk_everywhere(path, rank):
    outcomes = []
    while not outcomes or outcomes[-1][0]:
        start_with_old(path)
        left = [len(outcomes)]

        def count_down(name, left=left):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            save_watched(path, rank, count_down)
            error = None
        except OSError as caught:
            error = caught.errno, str(caught)
        dist.broadcast_object_list(left, rank)
        dist.barrier()
        outcomes.append((left[0] < 0, error, loaded_version(path), is_tidy(path)))
    return outcomes


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_at_any_write_is_an_ordinary_error_on_all_ranks_and_loses_nothing(jobs, tmp_path, rank):
    outcomes, others = jobs[2].run(fill_the_disk_everywhere, tmp_path, rank)
    assert [each[:3] for each in outcomes] == [each[:3] for each in others]
    failed = [(error, found, tidy) for _, error, found, tidy in outcomes if error]
    assert len(failed) > 5
    for (number, text), found, tidy in failed:
        assert (number, found, tidy) == (errno.ENOSPC, OLD, True)
        assert f"cannot save checkpoint {tmp_path}: No space left on device on rank {rank}" in text
    assert {found for _, error, found, _ in outcomes if not error} == {NEW}


def save_past_a_size_limit(path):
    start_with_old(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save(path, NEW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return loaded_version(path)


def test_a_write_that_the_system_refuses_loses_nothing(jobs, tmp_path):
    assert jobs[2].run(save_past_a_size_limit, tmp_path) == [OLD, OLD]
    assert is_tidy(tmp_path)


def list_writes(path, rank):
    start_with_old(path)
    writes = []
    save_watched(path, rank, writes.append)
    return writes


def die_at(path, rank, number):
    writes = []

    def count(name):
        if len(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        writes.append(name)

    try:
        save_watched(path, rank, count)
    except RuntimeError:
        threading.Event().wait()  # It noticed, and has tidied up as it saw fit.


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_killed_at_each_kind_of_write_loses_nothing(jobs, tmp_path, tmp_path_factory, rank):
    writes = jobs[2].run(list_writes, tmp_path, rank)[rank]
    last_of_each = {
        name: list(run)[-1][0] for name, run in groupby(enumerate(writes), key=lambda each: each[1])
    }
    for number in last_of_each.values():
        jobs[2].run(start_with_old, tmp_path)
        with pytest.raises(pytest.fail.Exception, match=f"rank {rank}: died"):
            Job(2, tmp_path_factory).run(die_at, tmp_path, rank, number)
        expected = NEW if "replace" in writes[:number] else OLD
        assert jobs[2].run(loaded_version, tmp_path) == [expected] * 2
    jobs[2].run(save, tmp_path, NEW)
    assert is_tidy(tmp_path)


def plain_dcp_save(model, path, extra):
    dcp.save({"model": model.state_dict(), **extra}, checkpoint_id=path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saver", [save_checkpoint, plain_dcp_save])
def test_no_flipped_bit_loads_as_a_wrong_value_or_changes_the_model(tmp_path, saver):
    saver(version(OLD), tmp_path, {"version": OLD})
    (file,) = tmp_path.rglob("*.distcp")
    expected, refused = contents(version(OLD)), 0
    for target in (file, tmp_path / ".metadata") if saver is save_checkpoint else (file,):
        whole = target.read_bytes()
        for place in range(0, len(whole), 29 if target == file else 11):
            target.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
            model, extra = trained(Small(dense_seed=9), range(place % 2)), {"version": None}
            before = contents(model)
            try:
                with warnings.catch_warnings(action="ignore"):
                    load_checkpoint(model, tmp_path, extra)
            except InputError:
                assert (contents(model), extra) == (before, {"version": None})
                refused += 1
            else:  # The bit was padding.
                assert (contents(model), extra) == (expected, {"version": OLD}), (target, place)
        target.write_bytes(whole)
    assert refused > 200


@pytest.mark.parametrize("saver", [save_checkpoint, plain_dcp_save])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_tables_of_many_chunks_come_back_whole(tmp_path, monkeypatch, saver):
    monkeypatch.setattr(pieces, "_LEAST_CHUNK_BYTES", 200)
    saver(version(NEW), tmp_path, {"version": NEW})
    assert version(NEW).tbe._live_piece(0).label.chunks > 20
    assert loaded_version(tmp_path) == NEW


def save_with_a_lost_mount(path):
    start_with_old(path)
    with pytest.raises(InputError, match="the ranks do not all see this folder"):
        save(path / "elsewhere" if dist.get_rank() else path, NEW)
    return loaded_version(path)


def test_a_save_that_lacks_a_ranks_files_does_not_replace_a_good_one(jobs, tmp_path):
    assert jobs[2].run(save_with_a_lost_mount, tmp_path) == [OLD, OLD]


def test_a_url_is_not_taken_for_a_folder():
    for call in (save_checkpoint, load_checkpoint):
        with pytest.raises(InputError, match="is a URL"):
            call(Small(), "memory://checkpoint")


def test_a_file_from_another_save_is_refused(tmp_path):
    for name in "ab":
        save(tmp_path / name, OLD)
    shutil.copy(*(next((tmp_path / name).rglob("*.distcp")) for name in "ab"))
    with pytest.raises(InputError, match="another place or save"):
        loaded_version(tmp_path / "b")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_save_replaces_a_plain_one_and_its_files(tmp_path):
    plain_dcp_save(version(OLD), tmp_path, {"version": OLD})
    start_with_old(tmp_path)
    assert is_tidy(tmp_path)
    with pytest.raises(InputError, match="overwrite=False"):
        save_checkpoint(version(NEW), dcp.FileSystemWriter(tmp_path, overwrite=False))
    assert loaded_version(tmp_path) == OLD


def test_files_that_are_being_read_outlast_a_save(tmp_path):
    start_with_old(tmp_path)
    with folder.loading(tmp_path) as metadata:
        save(tmp_path, NEW)
        assert all((tmp_path / place.relative_path).exists() for place in metadata.storage_data.values())
    save(tmp_path, NEW)
    assert is_tidy(tmp_path)


def test_savers_and_loaders_can_share_a_path(tmp_path):
    models = {number: version(number) for number in (OLD, NEW)}
    expected = {number: contents(model) for number, model in models.items()}
    start_with_old(tmp_path)

    def work(role):
        model, extra = models.get(role) or Small(), {"version": role}
        for _ in range(15):
            (save_checkpoint if role else load_checkpoint)(model, tmp_path, extra)
            assert contents(model) == expected[extra["version"]]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [OLD, NEW, None]))


def test_a_thread_can_save_while_training_goes_on(tmp_path):
    model = Small()
    optimizer = torch.optim.Adam(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(save_checkpoint, model, tmp_path / str(number)) for number in range(15)]
        while not saves[-1].done():
            trained(model, [len(model.tbe.ids("user"))]).tbe.evict({"user": 40})
            optimizer.step()
    for number, done in enumerate(saves):
        done.result()
        assert load_checkpoint(model, tmp_path / str(number)) == ([], [])


def test_a_dense_tensor_that_changes_under_the_writer_fails_the_save(tmp_path, monkeypatch):
    start_with_old(tmp_path)
    model, write = Small(), torch.save

    def meddle(*arguments):
        model.dense.bias.data += 1
        write(*arguments)

    monkeypatch.setattr(torch, "save", meddle)
    with pytest.raises(InputError, match=r"another thread changed 'model\.dense\.bias'"):
        save_checkpoint(model, tmp_path)
    assert loaded_version(tmp_path) == OLD
