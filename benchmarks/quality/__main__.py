"""What a memory budget costs a model, under evictd and under TorchRec's managed collision (MCH).

    EVICTD_MOVIELENS=ratings.csv python -m benchmarks.quality [--results FILE.json] [--plot FILE.svg] [LOG ...]

All methods share the model, the optimizer and the first weights. They differ in which ID has which row, and each is
charged its own bytes for that. Takes about 45 minutes, most of it in the search for MCH's best set-up.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality import picture
from benchmarks.quality.model import LOGS, make_tbe, read_log, train
from benchmarks.quality.ours import Setup
from benchmarks.quality.peer import Peer

FRACTIONS = (0.05, 0.1, 0.25)
SEEDS = range(5)
PEERS = {"MCH": torch.float32, "MCH, float16": torch.float16}
OURS = {
    "misses, not tight": Setup(objective="misses", tight=False),
    "misses": Setup(objective="misses"),
    "loss": Setup(),
    "loss, int8": Setup(dtype=torch.int8),
    "spilling": Setup(objective="misses", spills=True),
}
TARGETS = {"loss": 1.1, "loss, int8": 0.5}


class Results:
    """Each figure is kept once it is known, so that a run can go on where one stopped."""

    def __init__(self, path):
        self._path, self._known = path, json.loads(path.read_text()) if path and path.exists() else {}

    def get(self, *key, otherwise):
        if (name := " / ".join(map(str, key))) not in self._known:
            self._known[name] = otherwise()
            if self._path:
                self._path.write_text(json.dumps(self._known, indent=1))
        return self._known[name]


def measure(log, peer, fraction, results):
    """Each method's AUC for each seed. A seed changes only the first weights, so those without a daemon need few."""
    budget, get = int(fraction * log.full_bytes), partial(results.get, log.name, fraction)
    setup = get("MCH's set-up", otherwise=partial(peer.best_setup, budget))

    def of_the_peer(dtype):
        return [peer.train(budget, *setup, dtype, seed) for seed in SEEDS[:2]]

    runs = {name: partial(of_the_peer, dtype) for name, dtype in PEERS.items()}
    for name, ours in OURS.items():
        runs[name] = partial(ours.train, log, budget, SEEDS[: 1 if ours.spills else None])
    return {name: get(name, otherwise=run) for name, run in runs.items()}


def show(aucs, unlimited):
    peers_loss = np.mean(unlimited[:2]) - np.mean(aucs["MCH"])
    for name, own in aucs.items():
        lost = np.subtract(unlimited[: len(own)], own)
        line = f"  {name:18}{np.mean(own):.4f} ± {np.ptp(own) / 2:.4f}   loses {lost.mean():7.4f}"
        if name in OURS and peers_loss > 0:
            line += f"   {lost.mean() / peers_loss:5.2f}× MCH's"
        if name in TARGETS:
            met = lost.mean() <= TARGETS[name] * peers_loss
            line += f"   (target {TARGETS[name]}×: {'met' if met else 'MISSED'})"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", nargs="*", metavar="LOG", help=f"of {', '.join(LOGS)}; by default all")
    parser.add_argument(
        "--results", type=Path, help="keep the figures in this file, and reuse those that it has"
    )
    parser.add_argument("--plot", type=Path, help="draw them into this SVG file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results, drawn = Results(arguments.results), {}
    for log in filter(None, map(read_log, arguments.logs or LOGS)):
        unlimited = results.get(
            log.name,
            "no limit",
            otherwise=lambda log=log: [train(log, make_tbe(log, seed)) for seed in SEEDS],
        )
        print(
            f"{log.name}: AUC {np.mean(unlimited):.4f} with no limit. Figures are means ± half their range."
        )
        peer, aucs = Peer(log), {}
        for fraction in FRACTIONS:
            print(f"{fraction:.0%} of {log.full_bytes / 2**20:.1f} MiB", flush=True)
            aucs[fraction] = measure(log, peer, fraction, results)
            show(aucs[fraction], unlimited)
        drawn[log.name] = np.mean(unlimited), aucs
    if arguments.plot:
        picture.draw(drawn, arguments.plot)


if __name__ == "__main__":
    main()
