"""What a train step costs when the trainer is on another device than the tables.

    EVICTD_TEST_DEVICE=cuda python -m benchmarks.devices

Each case runs with its tensors on the host, and then on the device. Beside them is the time needed just to
copy the step's outputs and gradients. Without the variable it runs on the emulated device, whose times mean nothing.
"""

import statistics
import time

import numpy as np
import torch

from evictd_worker import DynamicTBE, Table
from tests.devices.copies import ON_GPUS, Copies, device

CASES = (26, 128, 16), (100, 256, 32), (26, 2048, 64), (1, 65_536, 64)
STEPS = 30 if ON_GPUS else 3


def median_ms(work, arguments):
    times = []
    for argument in arguments:
        started = time.perf_counter()
        work(argument)
        if ON_GPUS:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times)


def train(tables, batch, dim, place):
    tbe = DynamicTBE("tbe", [Table(f"t{n}", dim) for n in range(tables)])
    batches = torch.from_numpy(np.random.default_rng(0).zipf(1.1, (STEPS, tables * batch))).to(place)
    offsets, gradient = torch.arange(tables * batch + 1).to(place), torch.randn(batch, tables * dim).to(place)

    def step(ids):
        tbe.jagged(ids, offsets).backward(gradient)

    with Copies() as copies:
        step(batches[0])
    return median_ms(step, batches), copies.counts


def bare_copies(floats, place):
    host = torch.zeros(floats, pin_memory=ON_GPUS)
    return median_ms(lambda _: host.copy_(host.to(place)), range(STEPS))


def main():
    place = device()
    print(
        f"Median ms for a train step, on {torch.cuda.get_device_name() if ON_GPUS else 'the emulated device'}"
    )
    print("tables  IDs each  dim   host  device  bare copies  copies to host, to device")
    for tables, batch, dim in CASES:
        (host, _), (ours, copies) = (train(tables, batch, dim, each) for each in ("cpu", place))
        bare = bare_copies(tables * batch * dim, place)
        print(f"{tables:6}{batch:10,}{dim:5}{host:7.2f}{ours:8.2f}{bare:13.2f}  {copies[0]}, {copies[1]}")


if __name__ == "__main__":
    main()
