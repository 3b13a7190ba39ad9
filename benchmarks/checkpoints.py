"""The time and the memory of `save_checkpoint` and `load_checkpoint`, with 1 GiB of tables.

    python -m benchmarks.checkpoints [FOLDER]

The peer moves the same number of bytes plainly, in the same processes: one `write` and an `fsync`, or `readinto`
new memory. Ranks are processes over gloo, with one thread each, and the slowest counts. Times are the best of three,
taken in turn with the peer's. Memory is the sum of each rank's resident peak, from before its first row. Linux only.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.tables_report import compare, heading
from evictd_worker import DynamicTBE, Table
from evictd_worker.distributed import load_checkpoint, row_shard, save_checkpoint
from evictd_worker.tables.native.memory import trim_heap

TABLES, DIM, TOTAL_BYTES, TRIES, MIB = 4, 64, 2**30, 3, 2**20


def make():
    return DynamicTBE("tbe", [Table(f"t{n}", DIM) for n in range(TABLES)])


def fill(tbe, total_bytes):
    rows = total_bytes // TABLES // tbe.table_specs()[0].row_bytes
    for ids in torch.arange(rows).split(8192):
        own = ids[row_shard(ids, dist.get_world_size()) == dist.get_rank()]
        sum(rows.sum() for rows in tbe(dict.fromkeys(tbe.tables, own)).values()).backward()
    return tbe


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def timed(work):
    """Seconds, and this rank's resident peak meanwhile."""
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    dist.barrier()
    began = time.perf_counter()
    kept = work()  # Freeing it is not timed.
    dist.barrier()
    figures = time.perf_counter() - began, resident("VmHWM")
    del kept
    return figures


def write_plainly(file, data):
    with file.open("wb") as stream:
        stream.write(data)
        os.fsync(stream.fileno())


def read_plainly(file, start, size):
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        data = np.empty(size, np.uint8)
        for at in range(0, size, 4 * MIB):  # From a disk, this is faster than one call.
            stream.readinto(data[at : at + 4 * MIB])
    return data


def drop_from_cache(files):
    for file in files:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stored_files(folder):
    return sorted((folder / "checkpoint").rglob("*.distcp"))


def saves(folder):
    tbe = fill(make(), TOTAL_BYTES)
    save_checkpoint(tbe, folder / "checkpoint")
    size, plain = stored_files(folder)[dist.get_rank()].stat().st_size, folder / f"plain{dist.get_rank()}"
    write_plainly(plain, np.ones(size, np.uint8))
    for _ in range(TRIES):  # Each replaces an earlier one.
        ours = timed(partial(save_checkpoint, tbe, folder / "checkpoint"))
        yield "save", ours, timed(partial(write_plainly, plain, np.ones(size, np.uint8))), tbe.nbytes
    plain.unlink()


def loads(folder):
    files, rank, world = stored_files(folder), dist.get_rank(), dist.get_world_size()

    def peer():
        sizes = [file.stat().st_size // world for file in files]
        return [read_plainly(file, rank * size, size) for file, size in zip(files, sizes, strict=True)]

    for _ in range(TRIES):
        for case, before in (
            ("load, from the disk", partial(drop_from_cache, files)),
            ("load, from the cache", list),
        ):
            tbe = None
            before()
            theirs, tbe = timed(peer), make()
            before()
            yield case, timed(partial(load_checkpoint, tbe, folder / "checkpoint")), theirs, tbe.nbytes
        yield (
            "the same, over full tables",
            timed(partial(load_checkpoint, tbe, folder / "checkpoint")),
            theirs,
            tbe.nbytes,
        )


def on_rank(work, folder, world, rank):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/{work.__name__}{world}", world_size=world, rank=rank)
    save_checkpoint(fill(make(), MIB), folder / "warm")
    load_checkpoint(make(), folder / "warm")
    start, cases = resident("VmRSS"), {}
    for case, (seconds, peak), (peers, _), nbytes in work(folder):
        cases.setdefault(case, []).append((seconds, peers, peak - start, nbytes))
    dist.destroy_process_group()
    return cases


def report(title, work, folder, world):
    with ProcessPoolExecutor(world, multiprocessing.get_context("spawn")) as pool:
        ranks = list(pool.map(partial(on_rank, work, folder, world), range(world)))
    heading(title)
    for case in ranks[0]:
        seconds, peers, peaks, nbytes = np.array([cases[case] for cases in ranks]).T
        compare(case, seconds.max(1).min(), peers.max(1).min(), "s", at_most=1.5)
        compare(
            "    its peak, beside nbytes",
            peaks.sum(1).max() / MIB,
            nbytes[0].sum() / MIB,
            "MiB",
            at_most=1.15,
        )


def main():
    for saved_on, loaded_on in ((1, [1]), (2, [2, 1, 3])):
        with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
            report(f"on {saved_on}", saves, Path(name), saved_on)
            for world in loaded_on:
                report(f"from {saved_on} to {world}", loads, Path(name), world)


if __name__ == "__main__":
    main()
