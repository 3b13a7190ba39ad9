"""What a memory budget costs a model: the demo's, on MovieLens, under evictd, TorchRec's MCH and plain hashing.

    EVICTD_MOVIELENS=ratings.csv python -m benchmarks.quality [--plot FILE.svg]

Each batch is scored before it is learned from. All methods share the model, the optimizer and the first
weights, and differ only in which ID gets which row. Each is charged its own bytes for a row. evictd's budget is
its ceiling. "Sized" splits the budget by each table's distinct IDs, which takes hindsight.
Takes about two minutes.
"""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.tables_peers import jagged, managed_collision
from benchmarks.workloads import in_batches, movielens
from evictd.config import Config, TableConfig
from evictd.trials import charts
from evictd.trials.demo.model import BATCH_SIZE, DIM, LabelScale, make_tbe, predict
from evictd.trials.hashing import cross
from evictd.trials.replay.local_job import LocalJob
from evictd_core.units import format_size

TABLES = ("userId", "movieId")
FRACTIONS = (0.05, 0.1, 0.25, 0.5)
SEEDS = (0, 1, 2)
MCH_POLICY = "DistanceLFU"
WEIGHT_BYTES = 4 * (DIM + 1)  # float32 weights, and row-wise Adagrad's one float


def train(ids, labels, seed, config=None):
    """The error of the model and of the running mean, and the bytes at the end."""
    tbe, scale = make_tbe(TABLES, seed), LabelScale(labels[0])
    job = config and LocalJob([tbe], config)
    squares = torch.zeros(2, dtype=torch.float64)
    for *columns, batch in zip(*(in_batches(a, BATCH_SIZE) for a in (*ids.values(), labels)), strict=True):
        rows = tbe(dict(zip(TABLES, map(torch.tensor, columns), strict=True)))
        predictions = predict(torch.stack([rows[table] for table in TABLES], dim=1))
        squares += scale.errors(torch.stack([predictions, 0 * predictions]), batch).square().sum(1)
        scale.add(batch)
        (predictions - scale.standard(batch)).square().sum().backward()
        if job:
            job.step()
    return *(squares / len(labels)).sqrt().tolist(), tbe.nbytes


def rows_by_distinct_ids(ids, budget, row_bytes):
    distinct = {table: len(np.unique(column)) for table, column in ids.items()}
    return {
        table: budget * count // (row_bytes * sum(distinct.values())) for table, count in distinct.items()
    }


def hashed(ids, budget, seed):
    rows = rows_by_distinct_ids(ids, budget, WEIGHT_BYTES)
    return {table: cross(np.full_like(column, seed), column) % rows[table] for table, column in ids.items()}


def managed(ids, budget):
    """The row that MCH gives each lookup. A row that changes hands gets a new number, and so starts afresh."""
    probe = managed_collision(999, MCH_POLICY, 1)
    index_bytes = sum(buffer.element_size() for buffer in probe.buffers() if buffer.numel() == 1000)
    mapped = {}
    for table, rows in rows_by_distinct_ids(ids, budget, WEIGHT_BYTES + index_bytes).items():
        mch, numbers, parts = managed_collision(rows - 1, MCH_POLICY, 1), torch.arange(rows), []
        for batch in in_batches(ids[table], BATCH_SIZE):
            slots = mch(jagged(torch.tensor(batch)))["ids"].values()
            if (evicted := mch.evict()) is not None:
                numbers[evicted] += rows
            parts.append(numbers[slots])
        mapped[table] = torch.cat(parts).numpy()
    return mapped


def errors_at(budget, ids, labels):
    equal = Config(memory_target=budget * 10 // 11)
    counts = {table: TableConfig(trigger_count=len(np.unique(column))) for table, column in ids.items()}
    configs = {
        "evictd, equal shares": equal,
        "evictd, adaptive": replace(equal, split="adaptive"),
        "evictd, sized": replace(equal, tables=counts),
    }
    mch = managed(ids, budget)
    return {
        **{name: [train(ids, labels, seed, config)[0] for seed in SEEDS] for name, config in configs.items()},
        "MCH, sized": [train(mch, labels, seed)[0] for seed in SEEDS],
        "hashing, sized": [train(hashed(ids, budget, seed), labels, seed)[0] for seed in SEEDS],
    }


def plot(errors, unlimited, baseline):
    memory = charts.doubling_bytes_axis("memory", list(errors))
    lines = [
        charts.Series(
            name=method,
            points=[(budget, statistics.mean(at[method])) for budget, at in errors.items()],
            colour=colour,
            marked=True,
        )
        for method, colour in zip(next(iter(errors.values())), charts.COLOURS, strict=False)
    ]
    lines.append(charts.level("no eviction", unlimited, memory, charts.BLACK))
    lines.append(charts.level("mean rating", baseline, memory, charts.GREY))
    values = [error for line in lines for _, error in line.points]
    ticks = charts.round_ticks(max(values), lowest=min(values))
    error = charts.Axis(title="RMSE", label="{:.3g}".format, ticks=ticks)
    return charts.line_chart("Error on MovieLens against memory (lower is better)", memory, error, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, help="draw the result into this SVG file")
    arguments = parser.parse_args()
    if (ratings := movielens()) is None:
        sys.exit(1)
    torch.set_num_threads(1)
    ids, labels = {table: ratings[table] for table in TABLES}, ratings["rating"].copy()

    runs = [train(ids, labels, seed) for seed in SEEDS]
    unlimited, (_, baseline, full) = statistics.mean(run[0] for run in runs), runs[0]
    print(f"RMSE: the mean of {len(SEEDS)} seeds ± half their range. There is no target.")
    print(
        f"The running mean of ratings: {baseline:.4f}. No eviction: {unlimited:.4f} in {format_size(full)}.\n"
    )
    errors = {}
    for fraction in FRACTIONS:
        budget = int(fraction * full)
        errors[budget] = errors_at(budget, ids, labels)
        cells = (
            f"{method} {statistics.mean(seeds):.4f} ± {np.ptp(seeds) / 2:.4f}"
            for method, seeds in errors[budget].items()
        )
        print(f"{fraction:4.0%} {format_size(budget):>10}", *cells, sep="   ", flush=True)
    if arguments.plot:
        arguments.plot.write_text(plot(errors, unlimited, baseline), encoding="utf-8")


if __name__ == "__main__":
    main()
