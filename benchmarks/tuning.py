"""The CPU time of one tuning pass over 1,000 tables, for which the daemon answers nobody.

Each table has a noisy miss curve of its own, so that adaptive shares keep moving. Takes about ten seconds.
"""

import statistics
import time

import numpy as np

from evictd.job.tuner import Tuner
from evictd_core.summaries import MAX_BANDS, MissCurve
from tests.support.counting import spec
from tests.support.rig import Rig

TABLES, ROWS, PASSES = 1000, 10_000, 12


def milliseconds_of_passes(split):
    names, noise, times = [f"table{number}" for number in range(TABLES)], np.random.default_rng(0), []
    rig = Rig(TABLES * ROWS * 100, split=split)
    (trainer,) = rig.join_all({"tbe": [spec(name) for name in names]})
    hits = noise.lognormal(3, 1, (TABLES, 1)) / np.sqrt(np.arange(1, MAX_BANDS + 1))
    tuner = rig.coordinator.job.tuner

    def timed(*arguments, **options):
        began = time.process_time()
        moved = Tuner.tune(tuner, *arguments, **options)
        times.append((time.process_time() - began) * 1000)
        return moved

    tuner.tune = timed
    while len(times) < PASSES:
        trainer.tables[0].curves = {
            name: MissCurve(steps=1, rows=[ROWS / 30] * MAX_BANDS, hits=own)
            for name, own in zip(names, noise.poisson(hits).astype(float).tolist(), strict=True)
        }
        trainer.step(**dict.fromkeys(names, 100))
        rig.exchange(TABLES / 100)
    return times, sum(change.applied for change in rig.coordinator.journal.share_changes)


def main():
    for split in ("thresholds", "adaptive"):
        times, moves = milliseconds_of_passes(split)
        print(
            f"{split}: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms, {moves} moves"
        )


if __name__ == "__main__":
    main()
