"""Train steps of several TBEs on the batches of `tables_speed`, in turns of ten, so that drift strikes all alike."""

import statistics
import time

import torch

from benchmarks.tables_speed import DIM, REPEATS, ROWS, SHAPES, bags, hold
from benchmarks.workloads import zipf_batches


def step_milliseconds(make_tbes, after_backward=lambda tbe: None):
    """For each shape: its name, and the median time of a step for each of `make_tbes(tables, dim)`."""
    for tables, batch, dim in ((1, 65_536, DIM), *SHAPES):
        steps = min(400, 100 * 65_536 // (tables * batch))
        batches = [torch.from_numpy(ids) for ids in zipf_batches(steps, tables * batch)]
        given = bags(tables, batch, dim)
        runs = [_take_turns(make_tbes(tables, dim), batches, *given, after_backward) for _ in range(REPEATS)]
        yield (
            f"{tables:,} × {batch:,} IDs of dim {dim}",
            list(map(statistics.median, zip(*runs, strict=True))),
        )


def _take_turns(tbes, batches, offsets, gradient, after_backward):
    seconds = [0.0] * len(tbes)
    for first in range(0, len(batches), 10):
        for number, tbe in enumerate(tbes):
            start = time.perf_counter()
            for ids in batches[first : first + 10]:
                tbe.jagged(ids, offsets).backward(gradient)
                after_backward(tbe)
                hold(tbe, ROWS)
            seconds[number] += time.perf_counter() - start
    return [1e3 * each / len(batches) for each in seconds]
