"""What `tight` gains in memory and costs in speed, beside the default, through a daemon. Takes about three minutes.

Both have the same ceiling and train on the same batches, with no model around the tables. Each is measured once its
tables have filled.
"""

import statistics
import time

import torch

from benchmarks.tables_report import compare, heading
from benchmarks.tables_speed import REPEATS, bags, dynamic_tbe
from benchmarks.workloads import zipf_batches
from evictd_worker import Agent
from tests.support.daemon import Daemon

CASES = (
    (1, 65_536, 64, 1_000_000),
    (1, 4096, 64, 1_000_000),
    (26, 2048, 64, 1_000_000),
    (26, 128, 16, 500_000),
)
"""Tables, the IDs of each in a batch, dim, and the rows that fill the ceiling."""


def run(tables, batch, dim, rows, batches, *, tight):
    """The mean part of the ceiling that is held before and after a lookup, and the milliseconds of a step."""
    tbe, (offsets, gradient), sizes = dynamic_tbe(tables, dim), bags(tables, batch, dim), []
    ceiling = rows * tbe.table_specs()[0].row_bytes
    flags = "--memory-target", ceiling * 100 // (101 if tight else 110), *["--tight"] * tight
    with Daemon(*flags) as daemon, Agent([tbe], daemon.address, required=True) as agent:
        for step, ids in enumerate(batches):
            if step == len(batches) // 2:
                sizes, began = [], time.perf_counter()
            sizes.append(tbe.nbytes)
            tbe.jagged(ids, offsets).backward(gradient)
            sizes.append(tbe.nbytes)
            agent.step()
        return 2000 * (time.perf_counter() - began) / len(sizes), statistics.mean(sizes) / ceiling


def main():
    torch.set_num_threads(1)
    for tables, batch, dim, rows in CASES:
        heading(f"{tables} × {batch:,} IDs of dim {dim}, in {rows:,} rows", "tight", "default")
        batches = list(map(torch.from_numpy, zipf_batches(8 * rows // (tables * batch), tables * batch)))
        runs = [
            [run(tables, batch, dim, rows, batches, tight=t) for t in (True, False)] for _ in range(REPEATS)
        ]
        (time_tight, fill_tight), (time_default, fill_default) = map(
            statistics.median_low, zip(*runs, strict=True)
        )
        compare("a step", time_tight, time_default, "ms")
        print(f"of the ceiling: {fill_tight:.1%} (target 97%), and {fill_default:.1%} by default")


if __name__ == "__main__":
    main()
