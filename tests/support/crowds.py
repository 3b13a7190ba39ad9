"""A job of many tables, and callers who crowd its daemon. Used by a test and by a benchmark."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc

from evictd_proto.channel import CHANNEL_OPTIONS
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.waiting import wait_until

SCRAPE = b"GET /metrics HTTP/1.1\r\n\r\n"


def peak_mib(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


def connect(daemon, sent=b""):
    """A connection to the HTTP port that has sent so much, or as much of it as the daemon took."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", int(daemon.metrics_address.rpartition(":")[2])))
    with suppress(ConnectionError):
        connection.sendall(sent)
    return connection


@contextmanager
def job_with_history(daemon, names, decisions):
    """One TBE, all of whose tables are victims in each decision."""
    store = CountingStore("tbe", [spec(name, 1000) for name in names])
    with Agent([store], daemon.address, required=True, start_timeout=60) as agent, daemon.client() as client:
        for done in range(decisions):
            store.ids = dict.fromkeys(names, 1001 + done)
            wait_until(lambda done=done: agent.step() or len(store.evictions) > done, "a command")
        wait_until(lambda: client.history(limit=1)[0].state == "done", "the last outcome")
        yield


@contextmanager
def unfinished_requests(daemon, number=40):
    head = b"GET /metrics HTTP/1.1\r\n" + (b"Padding: " + b"x" * 60_000 + b"\r\n") * 99
    with ExitStack() as stack:
        yield [stack.enter_context(connect(daemon, head)) for _ in range(number)]


@contextmanager
def scrapers_that_never_read(daemon, pages, each):
    """So many for each of several pages."""
    with ExitStack() as stack:
        for _ in range(pages):
            for scraper in [stack.enter_context(connect(daemon, SCRAPE)) for _ in range(each)]:
                with suppress(ConnectionError):
                    scraper.recv(1, socket.MSG_PEEK)
        yield


def ask_at_once(daemon, request, callers):
    """The size of each answer, or None where the daemon was too busy. Each caller has its own connection."""
    method = f"/evictd_proto.v1.OperatorService/{request.DESCRIPTOR.name.removesuffix('Request')}"

    def ask(_):
        with grpc.insecure_channel(daemon.address, CHANNEL_OPTIONS) as channel:
            try:
                return len(channel.unary_unary(method)(request.SerializeToString(), timeout=60))
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
        return None

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(ask, range(callers)))


def crowd(daemon, callers=40):
    """Everything at once. Returns the sizes of the histories that were answered."""
    with unfinished_requests(daemon), scrapers_that_never_read(daemon, 3, 30), ThreadPoolExecutor(8) as pool:
        scrapes = [pool.submit(daemon.get, "/metrics") for _ in range(6)]
        statuses = pool.submit(ask_at_once, daemon, operator.GetStatusRequest(), callers)
        histories = ask_at_once(daemon, operator.GetHistoryRequest(), callers)
        assert any(statuses.result())
        assert all("process_open_fds" in scrape.result() for scrape in scrapes)
        assert daemon.get("/healthz") == "OK\n"
    return [size for size in histories if size]
