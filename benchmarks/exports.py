"""The time and the peak of resident memory of `save_export` and `load_export`, with 1 GiB of tables.

    python -m benchmarks.exports [--folder PATH] [--dim 64] [--threads 1]

Each time is the median of three, beside plain I/O of as many bytes in the same folder: writing from memory with one
fsync, and reading into new memory with huge pages. Cold reads follow POSIX_FADV_DONTNEED. Memory is counted from before
the first row, in a new process for each side. It runs on Linux, and takes about two minutes and 3 GB.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.tables_report import compare, heading
from benchmarks.workloads import scramble
from evictd_worker import DynamicTBE, Placement, ServingTBE, Table
from evictd_worker.distributed import load_export, row_shard, save_export
from evictd_worker.tables.native.memory import trim_heap

GIB, MIB, REPEATS = 2**30, 2**20, 3


def resident(key="VmRSS"):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work):
    """Its seconds, and the peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    began = time.perf_counter()
    work()
    return time.perf_counter() - began, resident("VmHWM")


def files_in(folder, pattern="*"):
    return sorted(folder.glob(f"{pattern}/*.rows"))


def write_plainly(path, size):
    block = np.random.default_rng(0).integers(256, size=4 * MIB, dtype=np.uint8)
    began = time.perf_counter()
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    os.sync()
    return seconds


def read_plainly(paths):
    began = time.perf_counter()
    held = [np.fromfile(path, np.uint8) for path in paths]
    seconds = time.perf_counter() - began
    del held
    return seconds


def forget(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(what, runs, start, tables):
    """Each run has our seconds, our peak and the plain seconds."""
    seconds, peaks, plain = zip(*runs, strict=True)
    compare(what, median(seconds), median(plain), "s", at_most=1.5)
    compare(
        "    peak memory, beside the tables", (max(peaks) - start) / MIB, tables / MIB, "MiB", at_most=1.15
    )


def job(dim, shards, blocks):
    """All the ranks' parts in one process."""
    width = dim // blocks
    parts = [
        Table(
            "t",
            width,
            columns=range(block * width, (block + 1) * width),
            placement=Placement(shard=shard, shards=shards, block=block, blocks=blocks),
        )
        for shard in range(shards)
        for block in range(blocks)
    ]
    return torch.nn.ModuleList(DynamicTBE("tbe", [table], optimizer="sgd") for table in parts)


def train(model, numbers):
    for batch in np.array_split(numbers, -(-len(numbers) // 8192)):
        ids = torch.from_numpy(scramble(batch))
        for tbe in model:
            own = tbe.tables["t"].placement
            tbe({"t": ids[row_shard(ids, own.shards) == own.shard]})["t"].sum().backward()


def warm_up(folder, dim):
    """So that code which is paged in does not count as tables."""
    model = job(dim, 2, 2)
    train(model, np.arange(100))
    save_export(model, folder / "small")
    load_export(ServingTBE("tbe", [Table("t", dim)]), folder / "small")
    shutil.rmtree(folder / "small")


def save(folder, dim, shards, blocks, threads):
    torch.set_num_threads(threads)
    warm_up(folder, dim)
    model, start = job(dim, shards, blocks), resident()
    rows = GIB // (blocks * model[0].table_specs()[0].row_bytes)
    train(model, np.arange(rows))
    trim_heap()

    def run(exports, pattern):
        seconds, peak = measured(lambda: save_export(model, exports))
        size = sum(path.stat().st_size for path in files_in(exports, pattern))
        return seconds, peak, write_plainly(folder / "plain", size)

    runs, tables = [], sum(tbe.nbytes for tbe in model)
    for _ in range(REPEATS):
        shutil.rmtree(folder / "full", ignore_errors=True)
        os.sync()
        runs.append(run(folder / "full", "full-*"))
    report("save a full copy", runs, start, tables)
    if blocks == 1:
        # Links keep the folder as it was after each export.
        shutil.copytree(folder / "full", folder / "before", copy_function=os.link)
        runs = []
        for number in range(1, REPEATS + 1):
            train(model, np.random.default_rng(number).choice(rows, rows // 10, replace=False))
            trim_heap()
            runs.append(run(folder / "full", f"delta-{number:06}-*"))
            shutil.copytree(folder / "full", folder / f"delta{number}", copy_function=os.link)
        report("save a delta of a tenth of the rows", runs, start, tables)


def longest_wait(serving, work):
    """Of a thread that looks up a few IDs every millisecond."""
    waits, done, ids = [0.0], threading.Event(), {"t": torch.arange(100)}

    def serve():
        while not done.wait(0.001):
            began = time.perf_counter()
            serving(ids)
            waits.append(time.perf_counter() - began)

    thread = threading.Thread(target=serve)
    thread.start()
    work()
    done.set()
    thread.join()
    return max(waits)


def load(folder, dim, blocks, threads):
    torch.set_num_threads(threads)
    warm_up(folder, dim)
    start, before = resident(), folder / ("before" if blocks == 1 else "full")
    paths = files_in(before)

    def new(placement=None):
        return ServingTBE("tbe", [Table("t", dim, placement=placement)])

    def run(serving, exports, paths, cold):
        forget(paths * cold)
        plain = read_plainly(paths)
        forget(paths * cold)
        return *measured(lambda: load_export(serving, exports)), plain

    def nbytes(serving):
        return int((serving._store.counts * serving._store.row_bytes).sum())

    cases = {"into an empty server": None}
    if blocks == 1:
        cases |= {"over old rows": None, "into one row shard of three": Placement(shards=3)}
    for cold in (True, False):
        for what, placement in cases.items():
            runs, serving = [], new()
            if what == "over old rows":
                load_export(serving, before)
            for _ in range(REPEATS):
                serving = serving if what == "over old rows" else new(placement)
                serving._position = None  # As if the trainer had restarted.
                runs.append(run(serving, before, paths, cold))
            report(f"load {what}, {'cold' if cold else 'cached'}", runs, start, nbytes(serving))
        if blocks == 1:
            serving = new()
            load_export(serving, before)
            deltas = {folder / f"delta{number}": f"delta-{number:06}-*" for number in range(1, REPEATS + 1)}
            runs = [run(serving, each, files_in(each, pattern), cold) for each, pattern in deltas.items()]
            report(f"load a delta of a tenth, {'cold' if cold else 'cached'}", runs, start, nbytes(serving))

    if blocks == 1:
        for what, exports, options in [
            ("a full copy", before, {}),
            ("a full copy with second_copy", before, {"second_copy": True}),
            ("a delta of a tenth", folder / "delta1", {}),
        ]:
            if exports == before:
                serving._position = None
            wait = longest_wait(serving, partial(load_export, serving, exports, **options))
            print(f"the longest lookup during {what}: {wait * 1000:.0f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for title, shards, blocks in [("two row shards", 2, 1), ("two column blocks", 1, 2)]:
        heading(f"from {title} of dim {options.dim}", theirs="plain")
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for side, layout in [(save, (shards, blocks)), (load, (blocks,))]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    pool.submit(side, Path(folder), options.dim, *layout, options.threads).result()


if __name__ == "__main__":
    main()
