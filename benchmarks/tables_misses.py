"""Misses under evictd's default policy, beside the best of the three policies of TorchRec's MCH.

    EVICTD_MOVIELENS=ratings.csv python -m benchmarks.tables_misses

The first figures are evictd as it ships, evicting in rounds under the production coordinator, with its ceiling at
MCH's rows. Then come the same with its target there, and the policy alone, made to evict at every step as MCH does.
Takes about two minutes.
"""

import numpy as np
import torch

from benchmarks.tables_peers import MCH_POLICIES, jagged, managed_collision
from benchmarks.workloads import drifting, flights, in_batches, movielens
from evictd.config import Config
from evictd.trials.replay.local_job import LocalJob
from evictd_worker import DynamicTBE, Table

TARGET = 1.03


def misses_in_rounds(batches, rows, line):
    """`line` says which of the budget's lines lies at `rows`: "ceiling", or "target"."""
    tbe = DynamicTBE("tbe", [Table("t", 1)])
    (spec,) = tbe.table_specs()
    size = spec.fixed_bytes + rows * spec.row_bytes
    job = LocalJob([tbe], Config(memory_target=size * 10 // 11 if line == "ceiling" else size))
    for ids in batches:
        tbe.observe({"t": ids})
        assert line == "target" or tbe.counts()["t"] <= rows
        job.step()
    return tbe.stats()["t"].misses


class AlwaysFull:
    """A gate that holds a table to `rows` by evicting just enough for each batch."""

    def __init__(self, tbe, rows):
        self.tbe, self.rows = tbe, rows

    def admit(self, wanted):
        self.tbe.evict({"t": max(0, self.rows - wanted["t"])})
        return {"t": min(wanted["t"], self.rows)}


def misses_at_every_step(batches, rows):
    tbe = DynamicTBE("tbe", [Table("t", 1)])
    tbe.set_gate(AlwaysFull(tbe, rows))
    for ids in batches:
        tbe.observe({"t": ids})
        assert tbe.counts()["t"] <= rows
    return tbe.stats()["t"].misses


def mch_misses(batches, rows, policy):
    mch, misses = managed_collision(rows, policy, interval=1), 0
    for ids in batches:
        misses += int((mch.remap(jagged(ids))["ids"].values() == rows).sum())
        mch.profile(jagged(ids))
        mch.evict()
    return misses


def cases():
    """A name, IDs, a batch size, and the parts of the distinct IDs that there is room for."""
    if ratings := movielens():
        yield "MovieLens movies", ratings["movieId"], 256, (0.1, 0.2, 0.4)
    yield "drifting stream", drifting(), 2048, (0.05, 0.2)
    if log := flights():
        yield "flights: planes", log["plane"], 256, (0.1, 0.2, 0.4)
        for column in ("flight", "plane+dest", "dest+slot"):
            yield f"flights: {column}", log[column], 256, (0.2,)


def main():
    torch.set_num_threads(1)
    print(
        f"{'log':<22}{'rows':>7}{'evictd':>8}{'MCH':>8} {'its policy':<12}{'ratio':>6}  {'target':<16}"
        "target at the rows  at every step"
    )
    for name, ids, batch_size, parts in cases():
        batches = [torch.tensor(batch) for batch in in_batches(ids, batch_size)]
        for part in parts:
            rows = int(len(np.unique(ids)) * part)
            best, policy = min((mch_misses(batches, rows, policy), policy) for policy in MCH_POLICIES)
            ours, at_target = (misses_in_rounds(batches, rows, line) for line in ("ceiling", "target"))
            every_step = misses_at_every_step(batches, rows)
            verdict = f"<= {TARGET}: {'met' if ours <= TARGET * best else 'MISSED'}"
            print(
                f"{name:<22}{rows:>7}{ours / len(ids):>8.3f}{best / len(ids):>8.3f} {policy:<12}"
                f"{ours / best:>6.3f}  {verdict:<16}{at_target / best:<20.3f}{every_step / best:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
