"""A trainer in its own process, with a real table. It prints a line of JSON after each step."""

import itertools
import json
import subprocess
import sys
import threading
import time

from tests.support.programs import ROOT
from tests.support.waiting import wait_until


class Trainer:
    def __init__(self, address, rank, world_size):
        command = [sys.executable, "-m", __name__, address, str(rank), str(world_size)]
        self.process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        self.steps = []
        threading.Thread(
            target=lambda: self.steps.extend(map(json.loads, self.process.stdout)), daemon=True
        ).start()

    def wait_for(self, condition, what):
        """Until a step from now on meets the condition."""
        first = len(self.steps)
        wait_until(lambda: any(map(condition, self.steps[first:])), what, 120)

    def wait_for_evictions(self, count):
        wait_until(lambda: self.steps, "a first step", 120)
        before = self.steps[-1]["evictions"]
        self.wait_for(lambda step: step["evictions"] >= before + count, f"{count} evictions")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def train(address, rank, world_size):
    import torch

    from evictd_worker import Agent, DynamicTBE, Table

    torch.set_num_threads(1)
    tbe = DynamicTBE("tbe", [Table("t", dim=8)])
    evictions, deadline = 0, time.monotonic() + 300
    with Agent([tbe], address, rank=rank, world_size=world_size, start_timeout=60) as agent:
        for step in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            tbe({"t": torch.arange(step * 50, (step + 1) * 50) * world_size + rank})["t"].sum().backward()
            peak = tbe.nbytes
            agent.step()
            evictions += tbe.nbytes < peak
            print(
                json.dumps(
                    {
                        "time": time.monotonic(),
                        "peak": peak,
                        "bytes": tbe.nbytes,
                        "evictions": evictions,
                        "connected": agent.connected,
                    }
                ),
                flush=True,
            )
            time.sleep(0.01)  # stands for the dense part of a step


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
