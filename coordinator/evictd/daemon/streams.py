"""Runs the state machine on the event loop, and carries its messages over the workers' streams."""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass

import grpc
from google.protobuf.message import DecodeError

from evictd.daemon.access import Access, Context
from evictd.job.checks import HELLO_TIMEOUT, MAX_WORKERS, check_limit
from evictd.job.machine import CoordinatorMachine
from evictd.job.refusals import Code, Refusal, malformed
from evictd.job.streams import Stream
from evictd_proto.v1 import coordinator_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["CoordinatorService"].full_name
_STREAMS_AT_ONCE = 256
_LARGEST_BATCH = 32
_GATHERING = 0.01


@dataclass(slots=True)
class _Link:
    context: Context
    writer: asyncio.Task[None] | None = None
    """Exists only while there is something to write, so a peer that never reads holds up nobody else."""


class StreamServer:
    def __init__(self, machine: CoordinatorMachine, access: Access) -> None:
        self._machine, self._access = machine, access
        self._loop = asyncio.get_running_loop()
        self._links: dict[Stream, _Link] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._waking = self._gathering = False
        self._inbox: list[tuple[Stream, bytes]] = []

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
        if machine.woken and not self._waking:
            self._wake_some()

    def stop(self) -> None:
        """End every stream with a status that tells the worker to come back."""
        for stream in self._links:
            self._machine.end(stream, Refusal(Code.UNAVAILABLE, "the daemon is shutting down"))
        self.run()

    def end_unwelcome(self) -> int:
        """End the streams whose token or authority has been removed. Returns how many."""
        ended = 0
        for stream, link in self._links.items():
            try:
                if not (stream.ended or link.context.done()):
                    self._access.check(link.context, changes=False)
            except Refusal as refusal:
                self._machine.end(stream, Refusal(refusal.code, f"after a rotation, {refusal}"))
                ended += 1
        self.run()
        return ended

    def _deliver(self) -> None:
        """Hand the machine what has come, and gather what comes next for a moment.

        Between two reads gRPC leaves the CPU's caches cold, so reports cost less in a batch.
        """
        inbox, self._inbox, now = self._inbox, [], self._loop.time()
        for stream, data in inbox:
            try:
                self._machine.receive(stream, pb.AttachRequest.FromString(data), now)
            except DecodeError:
                self._machine.refuse(stream, malformed("the message is not an AttachRequest"), now)
            except Exception:
                # A bug must not cost the rest of the batch. This worker starts clean on a new stream.
                logging.getLogger("evictd").exception("message_failed")
                self._machine.refuse(stream, Refusal(Code.INTERNAL, "see the daemon's log"), now)
        # A small job sends too few to gain anything, and its short steps would feel the wait.
        if inbox and not self._gathering and len(self._links) > _LARGEST_BATCH:
            self._gathering = True
            self._loop.call_later(_GATHERING, self._end_gathering)
        self.run()

    def _end_gathering(self) -> None:
        self._gathering = False
        self._deliver()

    def _wake_some(self) -> None:
        """A few streams at each turn of the loop, so that a round's first command does not wait for its last."""
        for stream in self._machine.take_woken(_STREAMS_AT_ONCE):
            if link := self._links.get(stream):
                self._start_writer(stream, link)
        self._waking = bool(self._machine.woken)
        if self._waking:
            self._loop.call_soon(self._wake_some)

    def _start_writer(self, stream: Stream, link: _Link) -> None:
        link.writer = link.writer or self._loop.create_task(self._write(stream, link))

    def _advance(self) -> None:
        now = max(self._loop.time(), self._timer_at)  # a timer may fire a clock tick early
        self._timer, self._timer_at = None, math.inf
        try:
            self._machine.advance(now)
        finally:
            self.run()

    async def _attach(self, _requests: object, context: Context) -> None:
        machine = self._machine
        stream = machine.open(self._loop.time())
        link = self._links[stream] = _Link(context)
        impatience = self._loop.call_later(HELLO_TIMEOUT, self._give_up_on_hello, stream)
        try:
            try:
                self._access.check(context, changes=False)
                check_limit("the number of streams", len(self._links), 2 * MAX_WORKERS)
            except Refusal as refusal:
                machine.refuse(stream, refusal, self._loop.time())
                self.run()
            while not stream.ended and isinstance(data := await context.read(), bytes):
                self._inbox.append((stream, data))
                if not self._gathering or len(self._inbox) >= _LARGEST_BATCH:
                    self._deliver()
            self._deliver()
            machine.close(stream)
            if stream.ended:
                self._start_writer(stream, link)
            if link.writer:
                await asyncio.wait([link.writer], timeout=1)  # it has the status to send
        finally:
            impatience.cancel()
            self._deliver()
            machine.close(stream)
            del self._links[stream]

    def _give_up_on_hello(self, stream: Stream) -> None:
        if not (stream.ended or self._machine.has_greeted(stream)):
            reason = f"no hello within {HELLO_TIMEOUT:.0f} s"
            self._machine.refuse(stream, Refusal(Code.DEADLINE_EXCEEDED, reason), self._loop.time())
            self.run()

    async def _write(self, stream: Stream, link: _Link) -> None:
        # A write fails only when the call is over, and then the reader sees that too and cleans up.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while (message := self._machine.next_message(stream)) is not None:
                await link.context.write(message)
            if stream.ended and stream.ended.code is not Code.OK and not link.context.done():
                await link.context.abort(grpc.StatusCode[stream.ended.code.name], str(stream.ended))
        link.writer = None
