"""One core and 8,192 workers of 100 tables each, which follow the pace that the coordinator sets.

The workers are the production state machine, on connections with the production settings, all in this
process. They send stats and miss curves too. They grow slowly while far from the trigger, then jump to near
it and cross it. Takes about two minutes. Name `released` to run the released daemon instead.
"""

import asyncio
import sys
import time

import grpc

from benchmarks.control.bare_server import TABLES
from benchmarks.control.fleet import HOST, ROWS, cpu_seconds, server
from evictd_core.summaries import MAX_BANDS, MissCurve
from evictd_core.tables import TableSpec, TableStats
from evictd_proto.channel import CHANNEL_OPTIONS
from evictd_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.machine import WorkerMachine
from evictd_worker.agent.stats import Measures

WORKERS = 8192
STEP = 2.0
PHASE = 30.0
TRIGGER = 10 * ROWS
SPECS = [TableSpec(name=f"table{n}", row_bytes=300, trigger_count=TRIGGER * WORKERS) for n in range(TABLES)]

CURVES = {spec.name: MissCurve(steps=1, rows=[200.0] * MAX_BANDS, hits=[9.0] * MAX_BANDS) for spec in SPECS}


class Worker:
    def __init__(self, rank):
        declaration = Declaration(
            tbes={"tbe": SPECS}, rank=rank, world_size=WORKERS, incarnation=str(rank), host=f"host{rank // 8}"
        )
        self.rows = ROWS
        self.machine = WorkerMachine(declaration, [ROWS] * TABLES)
        self.machine.take_stats(Measures({}), time.monotonic())
        self.news = asyncio.Event()
        self.streams = 0

    async def run(self, address):
        while True:
            async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                self.streams += 1
                self.machine.connect()
                call = CoordinatorServiceStub(channel).Attach(self.requests())
                try:
                    async for response in call:
                        self.machine.receive(response, time.monotonic())
                        self.news.set()
                except grpc.RpcError:
                    self.machine.disconnect()
            await asyncio.sleep(1)

    async def requests(self):
        while True:
            if request := self.machine.poll(time.monotonic()):
                (request.hello.report if request.HasField("hello") else request.report).host_memory.CopyFrom(
                    HOST
                )
                yield request
            timer = asyncio.get_running_loop().call_at(self.machine.next_due, self.news.set)
            await self.news.wait()
            timer.cancel()
            self.news.clear()

    def step(self, growth):
        self.rows += growth
        step, answer, due = (
            self.machine.step([self.rows] * TABLES, time.monotonic()),
            None,
            self.machine.next_due,
        )
        try:
            while step:
                self.rows = min(step.send(answer).keep.values())
                answer = [self.rows] * TABLES, ""
        except StopIteration:
            pass
        if self.machine.wants_stats(now := time.monotonic()):
            count = 1000 * self.machine.steps
            totals = TableStats(lookups=count, misses=count // 10, age_buckets=(count,) * 11)
            self.machine.take_stats(Measures(dict.fromkeys(CURVES, totals), CURVES), now)
        if self.machine.next_due < due:
            self.news.set()


async def train(workers, seconds, growth):
    for _ in range(round(seconds / STEP)):
        began = time.monotonic()
        for rank, worker in enumerate(workers):
            worker.step(growth)
            if rank % 64 == 0:
                await asyncio.sleep(began + STEP * rank / WORKERS - time.monotonic())


async def main():
    workers = [Worker(rank) for rank in range(WORKERS)]
    with server("released" if sys.argv[1:] == ["released"] else "evictd") as target:
        daemon, began, tasks = target.daemon, time.monotonic(), []
        for rank, worker in enumerate(workers):
            tasks.append(asyncio.create_task(worker.run(target.address)))
            if rank % 16 == 0:
                await asyncio.sleep(0)
        while not all(worker.machine.has_grant for worker in workers):
            assert time.monotonic() - began < 180, "not every worker got an allowance"
            await asyncio.sleep(0.5)
        print(
            f"{WORKERS:,} workers have allowances after {time.monotonic() - began:.0f} s, "
            f"for {cpu_seconds(target):.0f} s of the daemon's CPU"
        )
        await train(workers, 10, 0)

        for phase, rows, growth in (
            ("far from the trigger", ROWS, 1),
            ("near it, and across", TRIGGER - 100, 20),
        ):
            for worker in workers:
                worker.rows = rows
            reports, cpu, began = daemon.metric("evictd_reports_total"), cpu_seconds(target), time.monotonic()
            streams = sum(worker.streams for worker in workers)
            await train(workers, PHASE, growth)
            seconds, cpu = time.monotonic() - began, cpu_seconds(target) - cpu
            print(
                f"{phase}: {cpu / seconds:.0%} of one core, "
                f"{(daemon.metric('evictd_reports_total') - reports) / seconds:,.0f} reports/s, "
                f"{daemon.metric('evictd_workers', state='live'):,.0f} live, "
                f"{sum(w.streams for w in workers) - streams} reconnects",
                flush=True,
            )
        for decision in daemon.history():
            print(
                f"decision {decision.id} ({decision.reasons[0]}): "
                f"{decision.state} in {decision.seconds:.1f} s, with steps of {STEP:.0f} s"
            )
        print(f"the daemon's resident memory: {target.process.memory_info().rss / 2**20:.0f} MiB")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(main())
