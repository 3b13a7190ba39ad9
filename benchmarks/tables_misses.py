"""Misses under evictd's default policy, beside the best of the three policies of TorchRec's MCH.

    EVICTD_MOVIELENS=ratings.csv python -m benchmarks.tables_misses

Neither side ever holds more than the same number of rows. MCH evicts at every step, which suits it best, and so
does evictd, as it admits. The last column is evictd as an agent runs it: trimmed to 90% whenever a batch leaves
it within that batch's new IDs of the limit, and turning IDs away when full. Takes about a minute and a half.
"""

import numpy as np
import torch

from benchmarks.tables_peers import MCH_POLICIES, jagged, managed_collision
from benchmarks.workloads import drifting, flights, in_batches, movielens
from evictd_worker import DynamicTBE, Table

TARGET = 1.03


class Limit:
    """A gate that holds a table to `rows`, by evicting to make room or else by turning IDs away."""

    def __init__(self, tbe, rows, *, make_room):
        self.tbe, self.rows, self.make_room, self.wanted = tbe, rows, make_room, 0

    def admit(self, wanted):
        self.wanted = wanted["t"]
        if self.make_room:
            self.tbe.evict({"t": max(0, self.rows - self.wanted)})
        return {"t": min(self.wanted, self.rows - self.tbe.counts()["t"])}


def evictd_misses(batches, rows, *, make_room):
    tbe = DynamicTBE("tbe", [Table("t", 1)])
    tbe.set_gate(limit := Limit(tbe, rows, make_room=make_room))
    for ids in batches:
        tbe.observe({"t": ids})
        assert tbe.counts()["t"] <= rows
        if not make_room and tbe.counts()["t"] + limit.wanted > rows:
            tbe.evict({"t": rows * 9 // 10})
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
        f"{'log':<22}{'rows':>7}{'evictd':>8}{'MCH':>8} {'its policy':<12}{'ratio':>6}  {'target':<16}in 10% rounds"
    )
    for name, ids, batch_size, parts in cases():
        batches = [torch.tensor(batch) for batch in in_batches(ids, batch_size)]
        for part in parts:
            rows = int(len(np.unique(ids)) * part)
            best, policy = min((mch_misses(batches, rows, policy), policy) for policy in MCH_POLICIES)
            ours, in_rounds = (evictd_misses(batches, rows, make_room=room) for room in (True, False))
            verdict = f"<= {TARGET}: {'met' if ours <= TARGET * best else 'MISSED'}"
            print(
                f"{name:<22}{rows:>7}{ours / len(ids):>8.3f}{best / len(ids):>8.3f} {policy:<12}"
                f"{ours / best:>6.3f}  {verdict:<16}{in_rounds / best:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
