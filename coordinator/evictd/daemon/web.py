"""/metrics, /healthz and /readyz, for callers who need no credentials and so may be anyone.

A thread with its own event loop talks to them, so that none can hold up a command. What they can make the daemon hold
is bounded. At a bound the oldest connection goes, never the newest, so idle ones cannot lock out a probe or Prometheus.
"""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

from evictd.daemon.listening import cannot_listen, split_address
from evictd.daemon.metrics import Reading
from evictd.daemon.scrapes import Page, scrape

MOST_CONNECTIONS = 64
"""Of each kind: those that have yet to finish their request, probes, and scrapers."""
MOST_HEAD_BYTES = 16 * 2**10
HEAD_TIMEOUT = 5.0
_LOOP_TIMEOUT = 5.0
_ANSWER_TIMEOUT = 30.0
_MOST_OLD_PAGE_BYTES = 4 * 2**20
_SOCKET_BUFFER_BYTES = 64 * 2**10

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_ACCEPTS_GZIP = re.compile(rb"^accept-encoding:.*\bgzip\b(?! *; *q=0(?:\.0*)?(?![.\d]))", re.I | re.M)
_Result = TypeVar("_Result")


class _Room:
    """Connections at one stage, oldest first, and the page that each is being sent."""

    def __init__(self) -> None:
        self._pages: dict[asyncio.Task[Any], Page | None] = {}

    @contextmanager
    def enter(self) -> Iterator[None]:
        if len(self._pages) >= MOST_CONNECTIONS:
            self._drop(next(iter(self._pages)))
        self._pages[task := _this_task()] = None
        try:
            yield
        finally:
            self._pages.pop(task, None)

    def hold(self, page: Page) -> None:
        """Scrapers that do not read keep older pages alive, and are dropped once those are large."""
        older = {task: held for task, held in self._pages.items() if held and held is not page}
        while sum(len(held.gzipped) for held in set(older.values())) > _MOST_OLD_PAGE_BYTES:
            self._drop(oldest := next(iter(older)))
            del older[oldest]
        self._pages[_this_task()] = page

    def _drop(self, task: asyncio.Task[Any]) -> None:
        del self._pages[task]
        task.cancel()


class WebServer:
    def __init__(self, address: str, read: Callable[[], Reading], is_busy: Callable[[], bool]) -> None:
        self._daemons_loop, self._read, self._is_busy = asyncio.get_running_loop(), read, is_busy
        self.ready = False
        """Whether workers can connect. It never waits for one, since in a pod they start only after it is set."""
        self._arrivals, self._probes, self._scrapers = _Room(), _Room(), _Room()
        self._writing = asyncio.Lock()
        self._next_page: asyncio.Task[Page] | None = None
        host, port = split_address("metrics_listen", address)
        try:
            listener = _listen(host, port)
        except OSError as error:
            raise cannot_listen("metrics_listen", address, error) from None
        self.address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        threading.Thread(target=asyncio.run, args=(self._accept(listener),), name="web", daemon=True).start()

    async def _accept(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # such as no free file descriptor
                    await asyncio.sleep(0.1)
                else:
                    connections.create_task(self._serve(client))
                    await asyncio.sleep(0)  # it is read before the next can push it out

    async def _serve(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError):  # a caller that hangs up or runs out of time is no event
                with self._arrivals.enter():
                    head = await _read_head(client)
                async with asyncio.timeout(_ANSWER_TIMEOUT):
                    await self._answer(client, head)
        except Exception:
            logging.getLogger("evictd").exception("request_failed")

    async def _answer(self, client: socket.socket, head: bytes) -> None:
        words = head.partition(b"\n")[0].split()
        if not _END_OF_HEAD.search(head):
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        elif len(words) != 3:
            status = HTTPStatus.BAD_REQUEST
        elif words[0] != b"GET":
            status = HTTPStatus.NOT_IMPLEMENTED
        elif (path := words[1].partition(b"?")[0]) == b"/metrics":
            await self._send_page(client, gzipped=bool(_ACCEPTS_GZIP.search(head)))
            return
        elif path == b"/healthz":
            status = HTTPStatus.OK if await self._is_healthy() else HTTPStatus.SERVICE_UNAVAILABLE
        elif path == b"/readyz":
            status = HTTPStatus.OK if self.ready else HTTPStatus.SERVICE_UNAVAILABLE
        else:
            status = HTTPStatus.NOT_FOUND
        body = f"{status.phrase}\n".encode()
        await _send(client, status, len(body), [body])

    async def _is_healthy(self) -> bool:
        with self._probes.enter(), suppress(TimeoutError):
            async with asyncio.timeout(_LOOP_TIMEOUT):
                return await self._on_daemons_loop(asyncio.sleep(0, True))
        return False

    async def _send_page(self, client: socket.socket, *, gzipped: bool) -> None:
        with self._scrapers.enter():
            self._next_page = self._next_page or asyncio.create_task(self._write_page())
            page = await asyncio.shield(self._next_page)
            self._scrapers.hold(page)
            if gzipped:
                await _send(
                    client, HTTPStatus.OK, len(page.gzipped), [page.gzipped], "Content-Encoding: gzip"
                )
            else:
                await _send(client, HTTPStatus.OK, page.length, page.text())

    async def _write_page(self) -> Page:
        """One at a time. All who ask meanwhile share the next, so nobody gets figures older than the request."""
        async with self._writing:
            self._next_page = None
            return await self._on_daemons_loop(scrape(self._read, self._is_busy))

    async def _on_daemons_loop(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        if self._daemons_loop.is_closed():
            work.close()
            raise asyncio.CancelledError
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._daemons_loop))


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit these. The kernel's buffers grow to megabytes, and count against a container's limit.
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            listener.setsockopt(socket.SOL_SOCKET, buffer, _SOCKET_BUFFER_BYTES)
        listener.bind((host, port))
        listener.listen(2 * MOST_CONNECTIONS)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


async def _read_head(client: socket.socket) -> bytes:
    """The request line and the headers, or as much of them as is allowed."""
    head = b""
    async with asyncio.timeout(HEAD_TIMEOUT):
        while len(head) < MOST_HEAD_BYTES and not _END_OF_HEAD.search(head):
            if not (more := await asyncio.get_running_loop().sock_recv(client, MOST_HEAD_BYTES - len(head))):
                raise ConnectionResetError
            head += more
    return head


async def _send(
    client: socket.socket, status: HTTPStatus, length: int, body: Iterable[bytes | bytearray], *headers: str
) -> None:
    lines = (
        f"HTTP/1.0 {status.value} {status.phrase}",
        "Content-Type: text/plain; version=0.0.4; charset=utf-8",
        f"Content-Length: {length}",
        *headers,
    )
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(client, "".join(f"{line}\r\n" for line in (*lines, "")).encode())
    for piece in body:
        await loop.sock_sendall(client, piece)
        await asyncio.sleep(0)  # a fast reader never blocks, and probes must have their turn


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
