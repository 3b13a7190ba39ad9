"""What the agent costs a training loop of 10 ms steps. Takes about a minute.

The charge is all the CPU that it uses: in `step()`, in the gate, and on every background thread, gRPC's too,
as if none of that could run beside training. The tables stay near their trigger, where reports are most frequent.
"""

import time

import numpy as np

from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon

STEP, STEPS = 0.010, 1500


def measure(tables):
    store = CountingStore(
        "tbe", [spec(f"table{n}", 3000) for n in range(tables)], {f"table{n}": 2700 for n in range(tables)}
    )
    wanted, weights = dict.fromkeys(store.ids, 1), np.ones(2**18, np.float32)
    with Daemon("--memory-target", "1GiB") as daemon, Agent([store], daemon.address) as agent:
        inside = 0.0
        process, thread = time.process_time(), time.thread_time()
        for _ in range(STEPS):
            until = time.perf_counter() + STEP
            while time.perf_counter() < until:
                np.sqrt(
                    weights, out=weights
                )  # as torch does, it lets go of the interpreter and cools the caches
            for name in wanted:
                store.ids[name] += 1
            began = time.thread_time()
            store.gate.admit(wanted)
            agent.step()
            inside += time.thread_time() - began
        background = time.process_time() - process - (time.thread_time() - thread)
        rate = daemon.metric("evictd_reports_total") / (STEP * STEPS)
    print(
        f"{tables:6}{inside / STEPS * 1e6:19.0f}{background / STEPS * 1e6:17.0f}{rate:11.0f}{len(store.evictions):11}"
        f"{(inside + background) / (STEP * STEPS):20.2%}"
    )


if __name__ == "__main__":
    print("tables  in the loop, us/step  background, us  reports/s  evictions  of a step (target 1%)")
    for count in (2, 26, 100):
        measure(count)
