"""The part of a train step that goes to estimating miss curves. The target is at most 5%. Takes 20 seconds.

It is timed in place, in steps of dim 64 with row-wise Adagrad, with summaries taken once a second.
"""

import time

import torch

from benchmarks.workloads import zipf_batches
from evictd_worker import DynamicTBE, Table
from evictd_worker.tables.lookup.tracking import Tracker

spent = 0.0


def timed(method):
    def wrapper(*arguments):
        global spent
        began = time.perf_counter()
        try:
            return method(*arguments)
        finally:
            spent += time.perf_counter() - began

    return wrapper


def measure(tables, batch_size, steps):
    global spent
    tbe = DynamicTBE("tbe", [Table(f"table{n}", 64) for n in range(tables)])
    streams = {name: zipf_batches(steps, batch_size, seed=seed) for seed, name in enumerate(tbe.tables)}
    gradients = [torch.ones(batch_size, 64)] * tables
    summarised = 0.0
    for step in range(steps):
        if step == steps // 2:  # the samples have their full size
            spent, began = 0.0, time.perf_counter()
        rows = tbe({name: torch.from_numpy(batches[step]) for name, batches in streams.items()})
        torch.autograd.backward(list(rows.values()), gradients)
        if time.monotonic() - summarised >= 1:
            summarised = time.monotonic()
            tbe.miss_curves()
            tbe.score_quantiles()
    print(f"{tables:6}{batch_size:10,}{spent / (time.perf_counter() - began):10.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for owner, name in ((Tracker, "note"), (DynamicTBE, "miss_curves"), (DynamicTBE, "score_quantiles")):
        setattr(owner, name, timed(getattr(owner, name)))
    print("tables  IDs each  tracking (target 5%)")
    for case in ((1, 65_536, 100), (26, 2048, 300), (2, 256, 8000)):
        measure(*case)
