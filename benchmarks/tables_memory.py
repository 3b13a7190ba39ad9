"""Resident memory beside `nbytes`, what eviction gives back, and how both scale from 1 M to 10 M rows.

    python -m benchmarks.tables_memory

Each case runs in a new process, on Linux. It fills its tables, trains on 200 batches of the speed workload while
holding that size, and evicts half. Resident memory is counted from just before the first row, so it includes
whatever the allocator keeps of a step's temporary arrays. Takes about a minute, and 4 GB.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import torch

from benchmarks.tables_report import compare, heading
from benchmarks.workloads import scramble, zipf_batches
from evictd_worker import DynamicTBE, Table

BATCH, BATCHES, MIB = 65_536, 200, 2**20


def resident():
    return psutil.Process().memory_info().rss


def measure(rows, tables, dim):
    torch.set_num_threads(1)
    bags = BATCH // tables
    offsets, gradient = torch.arange(tables * bags + 1), torch.randn(bags, tables * dim)
    batches = zipf_batches(BATCHES, tables * bags, universe=50 * rows // tables)

    def make():
        return DynamicTBE("tbe", [Table(f"t{n}", dim) for n in range(tables)])

    def train(tbe, ids):
        tbe.jagged(torch.from_numpy(ids), offsets).backward(gradient)

    def trim(tbe, part):
        tbe.evict({name: int(count * part) for name, count in tbe.counts().items()})

    warm = make()
    for part in (0.99, 0.5, 0.5):
        train(warm, batches[0])
        trim(warm, part)
    del warm

    tbe, start, figures = make(), resident(), {"rounds": 0}
    for first in range(1, rows // tables, bags):
        train(tbe, np.tile(scramble(np.arange(first, first + bags)), tables))
    figures["filled"] = resident() - start, tbe.nbytes

    began, most = time.process_time(), tbe.nbytes
    for ids in batches:
        train(tbe, ids)
        most = max(most, tbe.nbytes)
        if sum(tbe.counts().values()) > 1.1 * rows:
            trim(tbe, 1 / 1.1)
            figures["rounds"] += 1
    figures["ns"] = (time.process_time() - began) / BATCHES / (tables * bags) * 1e9
    figures["churned"] = used, declared = resident() - start, tbe.nbytes
    figures["bytes"] = used / sum(tbe.counts().values())

    trim(tbe, 0.5)
    figures["returned"] = used - (resident() - start), declared - tbe.nbytes
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - start, most
    return figures


def report(rows, tables=1, dim=64):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(measure, rows, tables, dim).result()
    heading(
        f"{rows // 10**6} M rows of dim {dim}, in {tables} table{'s' * (tables > 1)}", "resident", "nbytes"
    )
    for key, what, limits in (
        ("filled", "when filled", {"at_least": 0.9, "at_most": 1.1}),
        ("churned", f"after {figures['rounds']} rounds of eviction", {"at_least": 0.9, "at_most": 1.1}),
        ("returned", "given back by evicting half", {"at_least": 0.9}),
        ("peak", "at the peak, a step's tensors included", {}),
    ):
        compare(what, *(size / MIB for size in figures[key]), "MiB", **limits)
    return figures


def main():
    small, large = report(10**6), report(10**7)
    report(10**6, tables=26)
    report(10**6, dim=16)
    heading("scaling, at dim 64", "10 M rows", "1 M rows")
    compare("train step, for each ID", large["ns"], small["ns"], "ns")
    compare("resident memory, for each row", large["bytes"], small["bytes"], "bytes")


if __name__ == "__main__":
    main()
