"""A grpc.aio server that only reads reports, and writes a command to every stream when a report says goodbye."""

import asyncio
import resource

import grpc

from evictd.daemon.serve import SERVER_OPTIONS
from evictd.daemon.streams import SERVICE
from evictd_proto.v1 import coordinator_pb2 as pb

TABLES = 100
COMMAND = pb.AttachResponse(command=pb.Command(id=1, tables=range(TABLES), keep_ids=[900] * TABLES))


async def main():
    contexts = set()

    async def attach(_requests, context):
        await context.read()
        await context.write(pb.AttachResponse(grant=pb.Grant(serial=1)))
        contexts.add(context)
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                if request.report.goodbye:
                    await asyncio.gather(*(other.write(COMMAND) for other in contexts))
        finally:
            contexts.discard(context)

    method = grpc.stream_stream_rpc_method_handler(
        attach, pb.AttachRequest.FromString, pb.AttachResponse.SerializeToString
    )
    server = grpc.aio.server(options=SERVER_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Attach": method})])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await server.wait_for_termination(timeout=900)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main())
