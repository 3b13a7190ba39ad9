"""Run the simulation on many seeds, or replay one and print all that happens in it."""

import argparse
import multiprocessing
import sys
from collections import Counter

from tests.simulation.faults import simulate
from tests.simulation.scenario import FIRST_SPILLING_SEED, TIGHT_SEEDS


def attempt(seed):
    try:
        return seed, simulate(seed), None
    except Exception as error:
        return seed, Counter(), repr(error)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument(
        "--spill", action="store_true", help=f"add {FIRST_SPILLING_SEED:,} to it, for jobs that spill"
    )
    parser.add_argument("--tight", action="store_true", help=f"or {TIGHT_SEEDS.start:,}, for a tight budget")
    parser.add_argument("--trace", type=int, metavar="SEED", help="replay this one seed")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    options = parser.parse_args()
    if options.trace is not None:
        simulate(options.trace, trace=print)
        return 0
    options.first += FIRST_SPILLING_SEED if options.spill else TIGHT_SEEDS.start * options.tight
    totals, failures = Counter(), 0
    with multiprocessing.Pool(options.processes) as pool:
        for seed, seen, failure in pool.imap(
            attempt, range(options.first, options.first + options.seeds), 20
        ):
            totals += seen
            if failure:
                failures += 1
                print(f"seed {seed}: {failure}", flush=True)
    for what, count in sorted(totals.items()):
        print(f"{count:>12,}  {what.replace('_', ' ')}")
    print(f"{options.seeds - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
