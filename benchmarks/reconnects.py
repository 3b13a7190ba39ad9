"""The daemon's resident memory over 100,000 reconnects, beside a bare server's. Takes about six minutes."""

import asyncio
import contextlib
import sys

import grpc

from benchmarks.control.fleet import Worker, hello, server
from evictd_proto.v1 import coordinator_pb2 as pb

RANKS = 16
BARE_RECONNECTS = 20_000


async def reconnect(address, rank, number):
    """Streams end in turn by a dropped connection, a goodbye, a refusal, and a newer stream that takes over."""
    message = hello(rank, RANKS, 10**9, tables=10)
    message.hello.incarnation = f"process{number}"
    workers = [Worker(address) for _ in range(2 if number % 4 == 3 else 1)]
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
        for worker in workers:
            await worker.call.write(message)
            await worker.call.read()
        if number % 4 in (1, 2):
            await worker.call.write(
                pb.AttachRequest(report=pb.Report(goodbye=True, ids=[1] * (number % 4 - 1)))
            )
            while await worker.call.read() is not grpc.aio.EOF:
                pass
    for worker in workers:
        await worker.channel.close()


async def growth(kind, numbers):
    """Bytes of resident memory for each reconnect, after the first tenth."""
    with server(kind) as target:
        sizes, tenth = [], len(numbers) // 10

        async def churn(rank, waiting):
            for number in waiting:
                await asyncio.wait_for(reconnect(target.address, rank, number), 30)

        for start in range(0, 10 * tenth, tenth):
            waiting = iter(numbers[start : start + tenth])
            await asyncio.gather(*(churn(rank, waiting) for rank in range(RANKS)))
            sizes.append(target.process.memory_info().rss)
            print(f"{kind}: {start + tenth:>7,} reconnects, {sizes[-1] / 2**20:.1f} MiB", flush=True)
    return (sizes[-1] - sizes[0]) / (9 * tenth)


async def main(total):
    ours = await growth("evictd", range(total))
    bare = await growth("bare", range(0, 4 * BARE_RECONNECTS, 4))  # it knows only dropped connections
    print(f"bytes for each reconnect: {ours:.0f}, bare {bare:.0f} (target: flat)")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
