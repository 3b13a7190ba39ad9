"""The parts of a train step that go to estimating miss curves, and what a miss costs. Takes half a minute.

They are timed in place, in steps with row-wise Adagrad and no model, with summaries taken once a second.
"""

import time
from collections import Counter

import torch

from benchmarks.tables_speed import SHAPES, bags, dynamic_tbe
from benchmarks.workloads import zipf_batches
from evictd_worker import DynamicTBE
from evictd_worker.tables.gradients.miss_costs import MissCosts
from evictd_worker.tables.lifecycle import Lifecycle
from evictd_worker.tables.lookup.tracking import Tracker
from evictd_worker.tables.training import Trainable

TIMED = {
    "curves": ((Tracker, "note"), (DynamicTBE, "miss_curves"), (DynamicTBE, "score_quantiles")),
    "costs": ((Lifecycle, "note_costs"), (Trainable, "_to_own_loss"), (MissCosts, "take")),
}
spent = Counter()


def timed(method, purpose):
    def wrapper(*arguments):
        began = time.perf_counter()
        try:
            return method(*arguments)
        finally:
            spent[purpose] += time.perf_counter() - began

    return wrapper


def measure(tables, batch_size, dim):
    tbe, (offsets, gradient) = dynamic_tbe(tables, dim), bags(tables, batch_size, dim)
    steps, summarised = min(8000, 150 * 65_536 // (tables * batch_size)), 0.0
    # Misses are not sampled, so few IDs are the dearest case.
    for step, ids in enumerate(zipf_batches(steps, tables * batch_size, universe=10**6 // tables)):
        if step == steps // 2:  # the samples have their full size
            spent.clear()
            began = time.perf_counter()
        tbe.jagged(torch.from_numpy(ids), offsets).backward(gradient)
        if time.monotonic() - summarised >= 1:
            summarised = time.monotonic()
            tbe.miss_curves()
            tbe.score_quantiles()
    curves, costs = (spent[purpose] / (time.perf_counter() - began) for purpose in TIMED)
    print(f"{tables:6,}{batch_size:10,}{dim:5}{curves:20.1%}{costs:19.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for purpose, methods in TIMED.items():
        for owner, name in methods:
            setattr(owner, name, timed(getattr(owner, name), purpose))
    print("tables  IDs each  dim  curves (target 5%)  costs (target 3%)")
    for case in ((1, 65_536, 64), *SHAPES, (2, 256, 64)):
        measure(*case)
