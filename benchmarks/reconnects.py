"""The daemon's resident memory over 100,000 reconnects, each on a new connection. Takes about ten minutes."""

import asyncio
import contextlib
import itertools
import sys

import grpc

from benchmarks.control.fleet import Worker, hello, server
from evictd_proto.v1 import coordinator_pb2 as pb

RANKS = 16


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


async def main(total):
    with server("evictd") as target:
        numbers, sizes = itertools.count(), []

        async def churn(rank, until):
            while (number := next(numbers)) < until:
                await asyncio.wait_for(reconnect(target.address, rank, number), 30)

        for tenth in range(1, 11):
            await asyncio.gather(*(churn(rank, total * tenth // 10) for rank in range(RANKS)))
            sizes.append(target.process.memory_info().rss)
            target.daemon.lines.clear()
            print(f"{total * tenth // 10:>9,} reconnects: {sizes[-1] / 2**20:.1f} MiB", flush=True)
        refused = target.daemon.metric("evictd_refused_streams_total")
        print(f"last over first: {sizes[-1] / sizes[0]:.3f} (target: flat); refused: {refused:,.0f}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
