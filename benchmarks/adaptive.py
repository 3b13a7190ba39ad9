"""Adaptive shares beside the best fixed split in hindsight, the split that they start from, and TorchRec's MCH.

    EVICTD_MOVIELENS=ratings.csv python -m benchmarks.adaptive

Every evictd figure is a whole replay through the production coordinator and tables. The best fixed split is found
by growing or shrinking one table's share for as long as a replay has fewer misses. MCH gets the best of that
split, equal sizes, and sizes by distinct IDs. Takes about a quarter of an hour; name a log to run only that one.
"""

import itertools
import sys
from functools import cache

import numpy as np
import torch

from benchmarks.workloads import flights, in_batches, movielens, scramble, zipf_ranks
from evictd.config import Config
from evictd.trials.replay.local_job import LocalJob
from evictd_worker import DynamicTBE, Table

DIM = 16
PARTS = (0.05, 0.10, 0.25)


def changing(steps=600, batch_size=1024, seed=0):
    """Three tables. Midway, the one whose IDs come back often changes places with one whose IDs hardly do."""
    rng, half = np.random.default_rng(seed), steps * batch_size // 2

    def hot():
        return zipf_ranks(rng, half, 100_000, 0.7)

    def cold():
        """A few hundred regulars, and one lookup in five of an ID that never comes again."""
        return np.where(
            rng.random(half) < 0.2, rng.integers(10**6, 10**15, half), rng.integers(300, size=half)
        )

    log = {
        "early": [hot(), cold()],
        "late": [cold(), hot()],
        "steady": [zipf_ranks(rng, 2 * half, 20_000, 1.1)],
    }
    return {name: scramble(np.concatenate(parts)) for name, parts in log.items()}


def logs():
    if ratings := movielens():
        yield "MovieLens", {"user": ratings["userId"], "movie": ratings["movieId"]}, 256
    if log := flights():
        yield "flights", log, 256
    yield "changing", changing(), 1024


class Trial:
    def __init__(self, log, batch_size, part):
        self.names = list(log)
        columns = [map(torch.tensor, in_batches(ids, batch_size)) for ids in log.values()]
        self.batches = [dict(zip(log, batch, strict=True)) for batch in zip(*columns, strict=True)]
        self.distinct = np.array([len(np.unique(ids)) for ids in log.values()])
        self.lookups = sum(map(len, log.values()))
        self.spec = DynamicTBE("tbe", [Table("t", DIM)]).table_specs()[0]
        self.target = int(part * self.distinct.sum() * self.spec.row_bytes)
        self.misses = cache(self._misses)

    def _misses(self, weights, split="thresholds"):
        """In the whole log, and in its second half. The trigger counts are so large that only memory fires."""
        tables = [
            Table(name, DIM, trigger_count=max(1, int(w * 10**12)))
            for name, w in zip(self.names, weights, strict=True)
        ]
        tbe = DynamicTBE("tbe", tables)
        job, totals = LocalJob([tbe], Config(memory_target=self.target, split=split)), []
        for half in (self.batches[: len(self.batches) // 2], self.batches[len(self.batches) // 2 :]):
            for batch in half:
                tbe.observe(batch)
                job.step()
            totals.append(sum(stats.misses for stats in tbe.stats().values()))
        self.advised = tuple(job.status().tables[name].advice.share / self.target for name in self.names)
        return totals[1], totals[1] - totals[0]

    def best_fixed(self, starts):
        best = min(starts, key=self.misses)
        for amount in (0.08, 0.02):
            improved = True
            while improved:
                improved = False
                for table, change in itertools.product(range(len(best)), (amount, -amount)):
                    share = max(best[table] + change, best[table] / 2)
                    if share < 0.999:
                        others = (1 - share) / (1 - best[table])
                        moved = tuple(
                            round(share if n == table else w * others, 4) for n, w in enumerate(best)
                        )
                        if self.misses(moved)[0] < 0.998 * self.misses(best)[0]:
                            best, improved = moved, True
        return best

    def mch(self, weights):
        """Each table under the best of its policies, in its part of the same bytes."""
        return sum(
            mch_best_misses([batch[name] for batch in self.batches], int(weight * self.target))
            for name, weight in zip(self.names, weights, strict=True)
        )


def mch_best_misses(batches, size):
    """`size` bytes hold its weights, optimizer state and metadata."""
    from benchmarks.tables_misses import mch_misses
    from benchmarks.tables_peers import MCH_POLICIES, managed_collision

    def rows(policy):
        metadata = sum(buffer.nbytes for buffer in managed_collision(999, policy, 1).state_dict().values())
        return max(1, size // (4 * (DIM + 1) + metadata // 1000))

    return min(mch_misses(batches, rows(policy), policy) for policy in MCH_POLICIES)


def verdict(ratio, target):
    return f"{ratio:.3f} ({'met' if ratio <= target else 'MISSED'})"


def main():
    torch.set_num_threads(1)
    for name, log, batch_size in logs():
        for part in PARTS if sys.argv[1:] in ([], [name]) else ():
            trial = Trial(log, batch_size, part)
            starts = {
                "by distinct IDs": trial.distinct / trial.distinct.sum(),
                "equal": np.full(len(log), 1 / len(log)),
                "inverse": 1 / trial.distinct / (1 / trial.distinct).sum(),
            }
            starts = {label: tuple(weights.round(4)) for label, weights in starts.items()}
            trial.misses(starts["equal"])
            starts["best fixed"] = best = trial.best_fixed([trial.advised, *starts.values()])
            by_split = {label: trial.mch(weights) for label, weights in starts.items() if label != "inverse"}
            mch = min(by_split.values())
            print(f"{name} at {part:.0%}: best fixed split {np.round(best, 3)}")
            print("  MCH:", ", ".join(f"{label} {n / trial.lookups:.3f}" for label, n in by_split.items()))
            print("  start            fixed  adaptive  over its start  over the best   over MCH")
            print(
                f"  {'target':34}{'1.02':16}{'1, whole log' if name == 'changing' else '1.03, 2nd half':16}0.75"
            )
            stretch, limit = (0, 1) if name == "changing" else (1, 1.03)
            for label, weights in starts.items():
                fixed, adaptive = trial.misses(weights), trial.misses(weights, "adaptive")
                print(
                    f"  {label:17}{fixed[0] / trial.lookups:.3f}  {adaptive[0] / trial.lookups:<10.3f}"
                    f"{verdict(adaptive[0] / fixed[0], 1.02):16}"
                    f"{verdict(adaptive[stretch] / trial.misses(best)[stretch], limit):16}"
                    f"{verdict(adaptive[0] / mch, 0.75)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
