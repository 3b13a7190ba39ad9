"""Runs the state machine on the event loop, and carries its messages over the workers' streams."""

import asyncio
import contextlib
import math
from dataclasses import dataclass

import grpc
from google.protobuf.message import DecodeError

from evictd.daemon.access import Context, Tokens
from evictd.job.checks import HELLO_TIMEOUT, MAX_WORKERS, Refusal, check_limit, malformed
from evictd.job.machine import CoordinatorMachine
from evictd.job.roster import Stream
from evictd_proto.v1 import coordinator_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["CoordinatorService"].full_name


@dataclass(slots=True)
class _Link:
    context: Context
    writer: asyncio.Task[None] | None = None
    """Exists only while there is something to write, so a peer that never reads holds up nobody else."""


class Pump:
    def __init__(self, machine: CoordinatorMachine, tokens: Tokens) -> None:
        self._machine, self._tokens = machine, tokens
        self._loop = asyncio.get_running_loop()
        self._links: dict[Stream, _Link] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def handler(self) -> grpc.GenericRpcHandler:
        # Requests arrive as bytes, so that garbage earns a status and not a traceback in the log.
        attach: grpc.RpcMethodHandler[bytes, pb.AttachResponse] = grpc.stream_stream_rpc_method_handler(
            self._attach, response_serializer=pb.AttachResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Attach": attach})

    def run(self) -> None:
        """Call after anything has touched the machine."""
        machine = self._machine
        if (due := machine.next_due) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(due, self._advance), due
        for stream in machine.take_woken():
            link = self._links.get(stream)
            if link and not link.writer:
                link.writer = self._loop.create_task(self._write(stream, link))

    def stop(self) -> None:
        """End every stream with a status that tells the worker to come back."""
        for stream in self._links:
            self._machine.end(stream, Refusal(grpc.StatusCode.UNAVAILABLE, "the daemon is shutting down"))
        self.run()

    def _advance(self) -> None:
        now = max(self._loop.time(), self._timer_at)  # a timer may fire a clock tick early
        self._timer, self._timer_at = None, math.inf
        try:
            self._machine.advance(now)
        finally:
            self.run()

    async def _attach(self, _requests: object, context: Context) -> None:
        machine, clock = self._machine, self._loop.time
        stream = machine.open(clock())
        link = self._links[stream] = _Link(context)
        impatience = self._loop.call_later(HELLO_TIMEOUT, self._give_up_on_hello, stream)
        try:
            try:
                self._tokens.check(context, changes=False)
                check_limit("the number of streams", len(self._links), 2 * MAX_WORKERS)
            except Refusal as refusal:
                machine.refuse(stream, refusal)
                self.run()
            while not stream.ended and isinstance(data := await context.read(), bytes):
                try:
                    machine.receive(stream, pb.AttachRequest.FromString(data), clock())
                except DecodeError:
                    machine.refuse(stream, malformed("the message is not an AttachRequest"))
                self.run()
            machine.close(stream)
            if link.writer:
                await asyncio.wait([link.writer], timeout=1)  # it has the status to send
        finally:
            impatience.cancel()
            machine.close(stream)
            del self._links[stream]

    def _give_up_on_hello(self, stream: Stream) -> None:
        if not stream.worker and not stream.ended:
            reason = f"no hello within {HELLO_TIMEOUT:.0f} s"
            self._machine.refuse(stream, Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, reason))
            self.run()

    async def _write(self, stream: Stream, link: _Link) -> None:
        # A write fails only when the call is over, and then the reader sees that too and cleans up.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while (message := self._machine.next_message(stream)) is not None:
                await link.context.write(message)
            if stream.ended and stream.ended.code is not grpc.StatusCode.OK:
                await link.context.abort(stream.ended.code, str(stream.ended))
        link.writer = None
