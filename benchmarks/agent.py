"""What the agent costs a training loop of 10 ms steps. Takes about a minute.

The loop pays for the time in `step()` and the gate, and for all the time that it spends off the CPU, which is when a
background thread has the interpreter. The last column adds up the CPU of every thread instead, gRPC's too: that is the
cost on a host with no core to spare. The tables stay near their trigger, where reports are most frequent.
"""

import time

import numpy as np

from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon

STEP, STEPS = 0.010, 1500


def measure(tables):
    specs = [spec(f"table{n}", 3000) for n in range(tables)]
    store = CountingStore("tbe", specs, {spec.name: 2700 for spec in specs})
    wanted, weights = dict.fromkeys(store.ids, 1), np.ones(2**18, np.float32)
    with Daemon("--memory-target", "1GiB") as daemon, Agent([store], daemon.address) as agent:
        inside = 0.0
        wall, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
        for _ in range(STEPS):
            until = time.perf_counter() + STEP
            while time.perf_counter() < until:
                np.sqrt(weights, out=weights)  # like torch, it frees the interpreter and cools the caches
            for name in wanted:
                store.ids[name] += 1
            began = time.perf_counter()
            store.gate.admit(wanted)
            agent.step()
            inside += time.perf_counter() - began
        thread = time.thread_time() - thread
        waiting, background = time.perf_counter() - wall - thread, time.process_time() - process - thread
        rate = daemon.metric("evictd_reports_total") / (STEP * STEPS)
    print(
        f"{tables:6}{rate:11.1f}{inside / STEPS * 1e6:15.0f}{waiting / STEPS * 1e6:13.0f}"
        f"{(inside + waiting) / (STEP * STEPS):29.2%}{(inside + background) / (STEP * STEPS):13.2%}"
    )


if __name__ == "__main__":
    print("tables  reports/s  in step(), us  waiting, us  the loop pays (target 0.5%)  all threads")
    for count in (2, 26, 100):
        measure(count)
