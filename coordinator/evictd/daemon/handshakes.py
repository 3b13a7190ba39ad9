"""Notices clients that connect to a TLS port and never make a call.

A client that distrusts the certificate, or speaks plaintext, never reaches a handler. But gRPC asks for a fresh
certificate at each connection that it accepts, so connections can be counted and set against the calls that follow.
gRPC does not say who connected, so only the number that are left over is known.
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from evictd.job.checks import MAX_WORKERS
from evictd.job.journal import Journal
from evictd.job.refusals import Code

GRACE = 4.0
"""Seconds for a connection to bring its first call. Agents give up on connecting after 3."""
_SAME_CONNECTION = 30.0
"""Calls from one address and port, at most so many seconds apart, are taken to share a connection."""
_MOST_PEERS = 1024


class Handshakes(grpc.aio.ServerInterceptor):
    def __init__(self, journal: Journal) -> None:
        self._journal, self._loop = journal, asyncio.get_running_loop()
        self._cause = ""
        self._unmatched: deque[float] = deque(maxlen=MAX_WORKERS)
        """When each connection came that no call has answered for yet."""
        self._peers: OrderedDict[str, float] = OrderedDict()
        self._credentials: grpc.ServerCredentials | None = None

    def credentials(
        self,
        initial: grpc.ServerCertificateConfiguration,
        renewed: Callable[[], grpc.ServerCertificateConfiguration | None],
        *,
        mutual: bool,
    ) -> grpc.ServerCredentials:
        """TLS with each connection counted. `renewed` gives a certificate to change to, or None."""

        def connected() -> Any:
            self._unmatched.append(time.monotonic())  # on one of gRPC's threads
            return renewed()

        # Kept here, because gRPC calls back through a pointer to them that holds no reference.
        self._credentials = grpc.dynamic_ssl_server_credentials(initial, connected, mutual)
        self._cause = (
            "a connection brought no call; its client may distrust the TLS certificate (authority, name or expiry), "
            f"{'lack a good client certificate, ' * mutual}or speak plaintext"
        )
        self._sweep()
        return self._credentials

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.unary_unary is None:
            # An agent opens a connection for each stream. When thousands queue, the oldest is served first.
            if self._unmatched:
                self._unmatched.popleft()
            return handler

        async def answer(request: object, context: grpc.aio.ServicerContext[Any, Any]) -> object:
            # The newest, or an operator who polls would keep every failed connection looking young.
            if self._is_new(context.peer()) and self._unmatched:
                self._unmatched.pop()
            return await handler.unary_unary(request, context)

        return grpc.unary_unary_rpc_method_handler(
            answer, handler.request_deserializer, handler.response_serializer
        )

    def _is_new(self, peer: str) -> bool:
        if not peer.startswith("ipv"):
            return True  # all clients of a Unix socket have one name
        now, last = time.monotonic(), self._peers.pop(peer, None)
        self._peers[peer] = now
        if len(self._peers) > _MOST_PEERS:
            self._peers.popitem(last=False)
        return last is None or now - last > _SAME_CONNECTION

    def _sweep(self) -> None:
        failed, overdue = 0, time.monotonic() - GRACE
        while self._unmatched and self._unmatched[0] < overdue:
            self._unmatched.popleft()
            failed += 1
        if failed:
            self._journal.refused(Code.UNAVAILABLE.name, self._cause, self._loop.time(), attempts=failed)
        self._loop.call_later(0.5, self._sweep)
