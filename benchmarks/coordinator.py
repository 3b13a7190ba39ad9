"""The coordinator beside a bare grpc.aio server: CPU for a report, memory for a worker, and time to command.

Workers have 100 tables and a connection each. Takes about four minutes; name `reports` or `commands` for one part.
Name `released` too, and the released daemon takes the bare server's place.
"""

import asyncio
import statistics
import sys
import time
from contextlib import AsyncExitStack

from benchmarks.control.bare_server import TABLES
from benchmarks.control.fleet import ROWS, cpu_seconds, fleet, server
from evictd_proto.v1 import coordinator_pb2 as pb

REPORTS_A_SECOND = 2000
REPORTS_A_TURN = 4096
TURNS = 7
PEER = "released" if "released" in sys.argv[1:] else "bare"
COMMANDED = 2048
ROUNDS, PEER_ROUNDS = (100, 20) if PEER == "bare" else (40, 40)


def target_of(ratio):
    return f" (target {ratio if PEER == 'bare' else 1})"


async def cost_of_reports(size):
    """Microseconds of CPU for a report, and KiB for a worker, by kind of server. The two take turns."""
    costs, memory, fleets = {"evictd": [], PEER: []}, {}, []
    async with AsyncExitStack() as stack:
        for kind in costs:
            target = stack.enter_context(server(kind))
            before = target.process.memory_info().rss
            fleets.append(
                (target, await stack.enter_async_context(fleet(target, size, 100 * ROWS * size)), before)
            )
        for turn in range(TURNS + 1):
            for target, workers, before in fleets:
                cpu, began = cpu_seconds(target), time.monotonic()
                for number in range(REPORTS_A_TURN):
                    step = (turn * REPORTS_A_TURN + number) // size + 1
                    await workers[number % size].report([ROWS + step] * TABLES, step=step)
                    if number % 8 == 0:
                        await asyncio.sleep(began + number / REPORTS_A_SECOND - time.monotonic())
                await asyncio.sleep(0.1)
                if turn:  # the first warms up
                    costs[target.kind].append((cpu_seconds(target) - cpu) / REPORTS_A_TURN * 1e6)
                memory[target.kind] = (target.process.memory_info().rss - before) / size / 1024
        assert fleets[0][0].daemon.metric("evictd_reports_total") >= (TURNS + 1) * REPORTS_A_TURN
    return {kind: statistics.median(values) for kind, values in costs.items()}, memory


async def reports():
    print(
        f"workers  CPU for a report, us: evictd  {PEER:.4}  ratio{target_of(1.5):13}"
        f"  KiB for a worker: evictd  {PEER:.4}  ratio{target_of(2)}"
    )
    for size in (64, 512, 4096):
        cpu, memory = await cost_of_reports(size)
        print(
            f"{size:7}{cpu['evictd']:30.0f}{cpu[PEER]:6.0f}{cpu['evictd'] / cpu[PEER]:7.2f}"
            f"{memory['evictd']:39.0f}{memory[PEER]:6.0f}{memory['evictd'] / memory[PEER]:7.2f}",
            flush=True,
        )


async def one_round(target, workers):
    """Milliseconds from the deciding report to the first command's arrival and to the last's, and of server CPU."""
    arrivals, commands, everyone = [], {}, asyncio.Event()

    def on_command(worker, command):
        arrivals.append(time.perf_counter())
        commands[worker] = command
        if len(commands) == len(workers):
            everyone.set()

    for worker in workers:
        worker.on_command = on_command
    scrape = None
    if target.kind != "bare":
        scrape = asyncio.create_task(asyncio.to_thread(target.daemon.get, "/metrics"))
        # So that reports meet every phase of a scrape.
        await asyncio.sleep(time.perf_counter_ns() % 20 / 1000)
    cpu, began = cpu_seconds(target), time.perf_counter()
    await workers[0].report([ROWS + 1] * TABLES, goodbye=target.kind == "bare")
    await asyncio.wait_for(everyone.wait(), 30)
    cpu = cpu_seconds(target) - cpu
    if scrape:
        await scrape
        for worker, command in commands.items():  # each has trimmed, and grown back to just under the trigger
            assert len(command.tables) == TABLES
            done = pb.Eviction(
                command_id=command.id,
                tables=command.tables,
                freed_ids=[100] * TABLES,
                left_ids=command.keep_ids,
            )
            await worker.report([ROWS] * TABLES, evictions=[done])
        while (await asyncio.to_thread(target.daemon.history))[-1].state != "done":
            await asyncio.sleep(0.05)
    await asyncio.sleep(0.15)
    return (arrivals[0] - began) * 1000, (arrivals[-1] - began) * 1000, cpu * 1000


async def commands():
    times = {"evictd": [], PEER: []}
    async with AsyncExitStack() as stack:
        targets = {kind: stack.enter_context(server(kind)) for kind in times}
        fleets = {
            kind: await stack.enter_async_context(fleet(targets[kind], COMMANDED, ROWS * COMMANDED))
            for kind in times
        }
        for number in range(ROUNDS):
            for kind in times if number % (ROUNDS // PEER_ROUNDS) == 0 else ["evictd"]:
                times[kind].append(await one_round(targets[kind], fleets[kind]))
    print(f"{COMMANDED} workers, all {TABLES} tables evicted, a scrape under way, {ROUNDS} rounds")
    for kind in (kind for kind in times if kind != "bare"):
        first = [round_[0] for round_ in times[kind]]
        p99 = statistics.quantiles(first, n=100, method="inclusive")[-1]
        print(
            f"{kind}'s first command: median {statistics.median(first):.0f} ms, p99 {p99:.0f} ms (target 50)"
        )
    for column, what in ((1, "all have arrived"), (2, "server CPU until then")):
        ours, peers = (statistics.median(round_[column] for round_ in times[kind]) for kind in times)
        print(
            f"{what}: {ours:.0f} ms, {PEER} {peers:.0f} ms, ratio {ours / peers:.2f}"
            + target_of(1.5) * (column == 1)
        )


async def main():
    for part in (reports, commands):
        if set(sys.argv[1:]) - {"released"} in (set(), {part.__name__}):
            await part()


if __name__ == "__main__":
    asyncio.run(main())
