"""What the agent costs a training loop of 10 ms steps. Takes about a minute and a half.

The loop pays for the time in `step()` and the gate, and for all the time that it spends off the CPU, which is when a
background thread has the interpreter. The last column adds up the CPU of every thread instead, gRPC's too: that is the
cost on a host with no core to spare. The tables stay near their trigger, where reports are most frequent.

A store that only counts shows the agent alone. With a `DynamicTBE`, `step()` also evicts rows and reads miss curves.
"""

import argparse
import time

import numpy as np
import torch

from evictd_worker import Agent, DynamicTBE, Table
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon

STEP, TRIGGER, START = 0.010, 3000, 2700


def counting(names):
    """A store, and a function that gives each of its tables a new ID."""
    store = CountingStore("tbe", [spec(name, TRIGGER) for name in names], dict.fromkeys(names, START))

    def grow(_):
        for name in names:
            store.ids[name] += 1

    return store, grow


def dynamic(names):
    tbe = DynamicTBE("tbe", [Table(name, 16, trigger_count=TRIGGER) for name in names])
    tbe.observe(dict.fromkeys(names, torch.arange(START)))
    return tbe, lambda step: tbe.observe(dict.fromkeys(names, torch.arange(START - 31, START + 1) + step))


def measure(kind, tables, steps):
    names = [f"table{n}" for n in range(tables)]
    (store, grow), gates = kind(names), []
    store.set_gate = gates.append  # the loop asks the gate itself, to time it apart from the lookup
    wanted, weights = dict.fromkeys(names, 1), np.ones(2**18, np.float32)
    with Daemon("--memory-target", "1GiB") as daemon, Agent([store], daemon.address) as agent:
        inside, gate = 0.0, gates[0]
        wall, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
        for step in range(steps):
            until = time.perf_counter() + STEP
            grow(step)
            while time.perf_counter() < until:
                np.sqrt(weights, out=weights)  # like torch, it frees the interpreter and cools the caches
            began = time.perf_counter()
            gate.admit(wanted)
            agent.step()
            inside += time.perf_counter() - began
        thread = time.thread_time() - thread
        waiting, background = time.perf_counter() - wall - thread, time.process_time() - process - thread
        rate = daemon.metric("evictd_reports_total") / (STEP * steps)
    print(
        f"{kind.__name__:8}{tables:8}{rate:11.1f}{inside / steps * 1e6:15.0f}{waiting / steps * 1e6:13.0f}"
        f"{(inside + waiting) / (STEP * steps):29.2%}{(inside + background) / (STEP * steps):13.2%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, nargs="+", default=[2, 26, 100])
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("store     tables  reports/s  in step(), us  waiting, us  the loop pays (target 0.5%)  all threads")
    for kind in (counting, dynamic):
        for tables in options.tables:
            measure(kind, tables, options.steps)


if __name__ == "__main__":
    main()
