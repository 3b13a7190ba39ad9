"""Servers in processes of their own, and workers that each hold a connection to one."""

import asyncio
import os
import resource
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import grpc
import psutil

from benchmarks.control.bare_server import TABLES
from evictd_proto import OLDEST_PROTOCOL, PROTOCOL
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.support.daemon import Daemon
from tests.support.released import released_environment

ROWS = 1000
"""In each table of each worker, at the start."""
OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))
HOST = pb.HostMemory(total_bytes=2**40, free_bytes=2**39)


@contextmanager
def server(kind, *flags):
    """`kind` is "evictd", "released" or "bare". Runs on the last core, and leaves this process the others."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])
    try:
        if kind != "bare":
            env = released_environment() if kind == "released" else None
            running = Daemon("--memory-target", "1PiB", *flags, env=env)
            address, process = running.address, running.process
        else:
            running = process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.control.bare_server"], stdout=subprocess.PIPE
            )
            address = f"127.0.0.1:{int(process.stdout.readline())}"
    finally:
        os.sched_setaffinity(0, cores)
    with running:
        try:
            yield SimpleNamespace(
                kind=kind, address=address, process=psutil.Process(process.pid), daemon=running
            )
        finally:
            process.kill()


def cpu_seconds(target):
    return sum(target.process.cpu_times()[:2])


def hello(rank, world_size, trigger_count, tables=TABLES):
    declared = [pb.Table(name=f"table{n}", row_bytes=300, trigger_count=trigger_count) for n in range(tables)]
    return pb.AttachRequest(
        hello=pb.Hello(
            protocol=OLDEST_PROTOCOL,
            newest_protocol=PROTOCOL,
            rank=rank,
            world_size=world_size,
            incarnation=f"process{rank}",
            host=f"host{rank // 8}",
            tbes=[pb.Tbe(name="tbe", tables=declared)],
            report=pb.Report(ids=[ROWS] * tables, host_memory=HOST),
        )
    )


class Worker:
    """Sends what it is told to, and keeps the grants and commands that come."""

    def __init__(self, address):
        self.channel = grpc.aio.insecure_channel(address, OWN_CONNECTION)
        self.call = CoordinatorServiceStub(self.channel).Attach()
        self.grant = asyncio.get_running_loop().create_future()
        self.on_command = None

    async def listen(self):
        while (response := await self.call.read()) is not grpc.aio.EOF:
            if response.HasField("command"):
                self.on_command(self, response.command)
            elif response.HasField("grant"):
                self.latest = response.grant
                if not self.grant.done():
                    self.grant.set_result(None)

    async def report(self, ids, **fields):
        state = {
            "grant_serial": self.latest.serial,
            "allowance_bytes": self.latest.allowance_bytes,
            "demand_bytes": 30_000,
        }
        await self.call.write(
            pb.AttachRequest(report=pb.Report(ids=ids, host_memory=HOST, **state, **fields))
        )


@asynccontextmanager
async def fleet(target, size, trigger_count):
    workers, listeners, message = [], [], hello(0, size, trigger_count)
    for rank in range(size):
        workers.append(worker := Worker(target.address))
        message.hello.rank, message.hello.incarnation, message.hello.host = (
            rank,
            f"process{rank}",
            f"host{rank // 8}",
        )
        await worker.call.write(message)
        listeners.append(asyncio.create_task(worker.listen()))
    try:
        waiting = {worker.grant for worker in workers}
        while waiting := (await asyncio.wait(waiting, timeout=1))[1]:
            # One that fell silent while the others connected gets its grant once it is heard again.
            await asyncio.gather(
                *(w.call.write(pb.AttachRequest(report=pb.Report())) for w in workers if w.grant in waiting)
            )
        yield workers
    finally:
        for listener in listeners:
            listener.cancel()
        await asyncio.gather(*(worker.channel.close() for worker in workers))
