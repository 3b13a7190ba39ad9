"""Neither its history nor its callers can fill the daemon's memory, or lock others out."""

import gzip
import http.client
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from evictd.daemon.web import MOST_CONNECTIONS, MOST_HEAD_BYTES
from evictd_core.errors import InputError
from tests.support.crowds import connect, crowd, job_with_history, peak_mib, scrapers_that_never_read
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.xdist_group("bounded memory"),
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

NAMES = [f"user_clicked_category_cross_{number:04}" for number in range(1000)]
DECISIONS = 100
"""Enough to fill the history. benchmarks/daemon_memory.py makes 500."""


@pytest.fixture(scope="module")
def daemon():
    with Daemon("--memory-target", "1TiB") as daemon, job_with_history(daemon, NAMES, DECISIONS):
        yield daemon


def is_dropped(connection):
    with suppress(ConnectionError):
        while connection.recv(2**16):
            pass
    return True


def test_1000_tables_a_full_history_and_a_crowd_stay_under_128_mib(daemon):
    assert min(crowd(daemon)) > 5 * 2**20
    assert peak_mib(daemon) < 128
    ids = [decision.id for decision in daemon.history()]
    assert ids[0] > 1
    assert ids == list(range(ids[0], DECISIONS + 1))


def test_idle_connections_and_scrapers_that_never_read_lock_nobody_out(daemon):
    files = daemon.metric("process_open_fds")
    with ExitStack() as stack:
        stack.enter_context(scrapers_that_never_read(daemon, 1, 2 * MOST_CONNECTIONS))
        idle = [stack.enter_context(connect(daemon, b"GET /met")) for _ in range(4 * MOST_CONNECTIONS)]
        assert daemon.get("/healthz") == daemon.get("/readyz") == "OK\n"
        assert daemon.metric("process_open_fds") < files + 2 * MOST_CONNECTIONS + 5
        assert is_dropped(idle[-1]), "even the newest runs out of time"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 501),
        (b"\x16\x03\x01\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nPadding: ".ljust(MOST_HEAD_BYTES, b"x"), 431),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_requests(daemon, request_, status):
    with connect(daemon, request_) as connection:
        assert connection.recv(12) == b"HTTP/1.0 %d" % status


@pytest.mark.parametrize(
    ("accepted", "encoding"), [("br, gzip", "gzip"), ("gzip;q=0", None), ("identity", None)]
)
def test_the_page_is_whole_with_or_without_gzip(daemon, accepted, encoding):
    with closing(http.client.HTTPConnection(daemon.metrics_address, timeout=30)) as connection:
        connection.request("GET", "/metrics", headers={"Accept-Encoding": accepted})
        response = connection.getresponse()
        assert response.getheader("Content-Encoding") == encoding
        page = gzip.decompress(response.read()) if encoding else response.read()
    assert page.count(b"\nevictd_table_ids{") == len(NAMES)
    assert page.splitlines()[-1].startswith(b"process_max_fds")


def test_a_caller_that_freezes_in_mid_history_holds_up_only_histories_and_only_while_it_lives(daemon):
    code = """if True:
        import os, signal, sys, grpc
        options = ("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)
        channel = grpc.insecure_channel(sys.argv[1], options)
        call = channel.stream_stream("/evictd_proto.v1.OperatorService/GetHistory")(iter([b""]))
        call.initial_metadata()
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with subprocess.Popen([sys.executable, "-c", code, daemon.address]) as frozen, daemon.client() as client:
        try:
            stat = f"/proc/{frozen.pid}/stat"
            wait_until(lambda: ") T " in Path(stat).read_text(), "the caller to freeze")
            with pytest.raises(InputError, match="other callers have yet to read their answers"):
                client.history()
            assert len(client.status().tables) == len(NAMES)
        finally:
            frozen.send_signal(signal.SIGKILL)
        assert client.history(limit=1)
