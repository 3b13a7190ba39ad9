"""How fast `evictd replay` is on one core, beside TorchRec's MCH on the same log.

    python -m benchmarks.replay

Each run has a tenth of full memory, and MCH has as many rows. The target is 2 M lookups a second.
A log is read once for all its runs, so reading is timed apart. Times are CPU time, and the
median of three interleaved runs. Takes about a minute. MovieLens is included if EVICTD_MOVIELENS names it.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from benchmarks.tables_peers import managed_collision, remap
from benchmarks.workloads import drifting, flights, movielens
from evictd.trials.logs import read_log
from evictd.trials.replay.engine import replay, replay_unlimited

DIM = 64
MCH_INTERVAL = 10  # its faster setting; with 1 it admits IDs at once, as evictd does
MCH_BATCHES = 200


def logs():
    yield "drifting", {f"table{seed}": drifting(events=1_000_000, seed=seed) for seed in range(2)}
    if ratings := movielens():
        yield "MovieLens", {name: ratings[name] for name in ("userId", "movieId")}
    if columns := flights():
        yield "flights", {name.replace("+", "_"): ids for name, ids in columns.items()}  # crossed already


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def compare(events, batch_size, distinct, budget):
    """Lookups a second of replay and of MCH. MCH is slow, so it is timed on the start of the log."""
    dims = dict.fromkeys(events.tables, DIM)
    start = [batch for _, batch in zip(range(MCH_BATCHES), events.batches(batch_size), strict=False)]

    def ours():
        replay((batch.lookups() for batch in events.batches(batch_size)), dims, budget)

    def theirs():
        peers = {t: managed_collision(distinct[t] // 10, "DistanceLFU", MCH_INTERVAL) for t in events.tables}
        for batch in start:
            for table, ids in batch.ids.items():
                remap(peers[table], torch.from_numpy(ids))

    seconds = zip(*((cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(3)), strict=True)
    counts = events.events, sum(map(len, start))
    return [
        count * len(dims) / statistics.median(times) for count, times in zip(counts, seconds, strict=True)
    ]


def measure(name, columns, scratch):
    path = scratch / "log.csv"
    pa.csv.write_csv(pa.table(columns), path)
    started = time.process_time()
    events = read_log(path, scratch, id_columns=list(columns)).events
    reading = events.events * len(columns) / (time.process_time() - started)

    full = replay_unlimited((batch.lookups() for batch in events.batches(4096)), dict.fromkeys(columns, DIM))
    distinct = {table: len(np.unique(ids)) for table, ids in columns.items()}
    for batch_size in (256, 1024, 4096):
        ours, theirs = compare(events, batch_size, distinct, full.peak_bytes // 10)
        verdict = "met" if ours >= 2e6 else "MISSED"
        rates = "".join(f"{rate / 1e6:>10.2f}" for rate in (reading, ours, theirs))
        print(f"{name:<12}{batch_size:>6}{rates}{ours / theirs:>8.1f}  {verdict}", flush=True)


def main():
    torch.set_num_threads(1)
    print("M lookups a second. Target: replay >= 2.\n")
    print(f"{'log':<12}{'batch':>6}{'read CSV':>10}{'replay':>10}{'MCH':>10}{'ratio':>8}")
    for name, columns in logs():
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, columns, Path(scratch))


if __name__ == "__main__":
    main()
