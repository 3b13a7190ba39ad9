"""/metrics, /healthz and /readyz. Threads talk to the clients, so a slow scraper cannot hold up a command."""

import asyncio
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

from evictd.daemon.access import cannot_listen, split_address
from evictd.daemon.metrics import Reading, families

_LOOP_TIMEOUT = 5.0
_SCRAPE_TIMEOUT = 30.0
_SAMPLES_AT_ONCE = 200
_LONGEST_YIELD = 2.0


@dataclass
class _Part:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, read: Callable[[], Reading], is_busy: Callable[[], bool]) -> None:
        self._loop, self._read, self._is_busy = asyncio.get_running_loop(), read, is_busy
        self._process = ProcessCollector(registry=None)
        self.ready = False
        """Whether workers can connect. It never waits for one, since in a pod they start only after it is set."""
        host, port = split_address("metrics_listen", address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise cannot_listen("metrics_listen", address, error) from None
        self.address = f"{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="web", daemon=True).start()

    async def scrape(self) -> bytes:
        """Written on the event loop, a little at a time, so that reports and commands go first.

        A thread would take the interpreter at each of gRPC's calls, and put the whole scrape before them.
        """
        parts, patient_until = [], self._loop.time() + _LONGEST_YIELD
        for family in chain(families(self._read()), self._process.collect()):
            samples = family.samples
            for start in range(0, len(samples), _SAMPLES_AT_ONCE):
                yielding = self._is_busy() and self._loop.time() < patient_until
                await asyncio.sleep(0.05 if yielding else 0)
                family.samples = samples[start : start + _SAMPLES_AT_ONCE]
                text = generate_latest(_Part(family))
                parts.append(text.split(b"\n", 2)[2] if start else text)  # HELP and TYPE come once
        return b"".join(parts)

    def on_loop(self, work: Coroutine[None, None, bytes], timeout: float) -> bytes:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up early is no event."""
        if not isinstance(sys.exception(), OSError):
            logging.getLogger("evictd").exception("request_failed")


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        path, server = self.path.partition("?")[0], self.server
        try:
            if path == "/metrics":
                self._answer(HTTPStatus.OK, server.on_loop(server.scrape(), _SCRAPE_TIMEOUT))
            elif path == "/healthz":
                self._answer(HTTPStatus.OK, server.on_loop(asyncio.sleep(0, b""), _LOOP_TIMEOUT))
            elif path == "/readyz":
                self._answer(HTTPStatus.OK if server.ready else HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                self._answer(HTTPStatus.NOT_FOUND)
        except TimeoutError:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are too many to log."""

    def _answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        body = body or f"{status.phrase}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
