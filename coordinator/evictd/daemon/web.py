"""/metrics, /healthz and /readyz. They are served from threads, so a slow scraper cannot hold up a command."""

import asyncio
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import Metric

from evictd.daemon.access import cannot_listen, split_address
from evictd.daemon.metrics import Reading, families

Answer = TypeVar("Answer")
_LOOP_TIMEOUT = 5.0


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, read: Callable[[], Reading]) -> None:
        self._loop, self._read = asyncio.get_running_loop(), read
        self.ready = False
        """Whether workers can connect. It never waits for one, since in a pod they start only after it is set."""
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        host, port = split_address("metrics_listen", address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise cannot_listen("metrics_listen", address, error) from None
        self.address = f"{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="web", daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        return families(self.on_loop(self._read))

    def on_loop(self, function: Callable[[], Answer]) -> Answer:
        async def call() -> Answer:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(_LOOP_TIMEOUT)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up early is no event."""


class _Handler(MetricsHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            if path == "/metrics":
                self.registry = self.server.registry
                super().do_GET()
            elif path == "/healthz":
                self._answer(self.server.on_loop(lambda: HTTPStatus.OK))
            elif path == "/readyz":
                self._answer(HTTPStatus.OK if self.server.ready else HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                self._answer(HTTPStatus.NOT_FOUND)
        except TimeoutError:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE)

    def _answer(self, status: HTTPStatus) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{status.phrase}\n".encode())
