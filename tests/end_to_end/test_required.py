"""A trainer that gets no budget says why."""

import logging
import queue
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from evictd.client import Client
from evictd_core.errors import InputError
from evictd_proto.diagnosis import PROBE_TIMEOUT, Diagnosis, diagnose
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import coordinator_pb2_grpc as services
from evictd_worker import Agent, Credentials
from tests.support.counting import CountingStore, spec
from tests.support.credentials import make_files
from tests.support.daemon import Daemon
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

SERVE = ("--memory-target", "1MiB")
FOR_EVER = 3600
"""A start_timeout for causes that must not be waited out."""


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path)


@pytest.fixture
def nobody(tmp_path):
    return f"unix:{tmp_path}/s"


def messages(caplog, level=logging.WARNING):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


@pytest.fixture
def all_say(caplog):
    """Checks that a required agent, one that is not, and an operator's command give the same cause."""

    def check(cause, address, start_timeout=FOR_EVER, **files):
        options = {"credentials": Credentials(**files), "start_timeout": start_timeout}
        with pytest.raises(InputError, match=f"evictd is required.*{cause}"):
            Agent([], address, required=True, **options)
        caplog.clear()
        with Agent([], address, **options):
            (warning,) = messages(caplog)
        assert cause in warning
        with Client(address, Credentials(**files)) as client, pytest.raises(InputError, match=cause):
            client.status()

    return check


def test_tokens_and_tls_against_a_plain_daemon(files, all_say):
    with Daemon(*SERVE, "--token-file", files.worker) as daemon:
        all_say("a token is needed", daemon.address)
        all_say("the token is wrong", daemon.address, token_file=files.wrong)
        all_say("it does not use TLS", daemon.address, tls_ca=files.ca)


def test_a_daemon_with_mutual_tls(files, all_say):
    with Daemon(*SERVE, *files.tls, "--tls-client-ca", files.ca) as daemon:
        address = daemon.address
        all_say("it uses TLS, and this client does not", address)
        all_say("its TLS certificate is not trusted", address, tls_ca=files.stranger_ca)
        all_say("holds no PEM certificate", address, tls_ca=files.worker)
        all_say("it needs a client certificate", address, tls_ca=files.ca)
        for cause, cert, key in (
            ("it refuses the client certificate", files.stranger_cert, files.stranger_key),
            ("it refuses the client certificate", files.expired_cert, files.expired_key),
            ("its unencrypted key", files.client_cert, files.stranger_key),
        ):
            all_say(cause, address, tls_ca=files.ca, client_cert=cert, client_key=key)
        good = Credentials(tls_ca=files.ca, client_cert=files.client_cert, client_key=files.client_key)
        assert diagnose(address, good, "Socket closed") == Diagnosis("Socket closed", lasting=False)


@pytest.mark.parametrize(("kind", "cause"), [("expired", "has expired"), ("misnamed", "is for another name")])
def test_a_bad_certificate(files, all_say, kind, cause):
    tls = ("--tls-cert", getattr(files, f"{kind}_cert"), "--tls-key", getattr(files, f"{kind}_key"))
    with Daemon(*SERVE, *tls) as daemon:
        all_say(f"its TLS certificate {cause}", daemon.address, tls_ca=files.ca)
        assert cause in diagnose(daemon.address, Credentials(tls_ca=files.ca), "Socket closed").cause


def test_nothing_listens(all_say):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        all_say("nothing listens there", f"127.0.0.1:{closed.getsockname()[1]}", start_timeout=1)


def test_an_unknown_name(all_say):
    class NoSuchName(socketserver.BaseRequestHandler):
        def handle(self):
            query, server = self.request
            server.sendto(query[:2] + b"\x81\x83" + query[4:], self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), NoSuchName) as dns:
        threading.Thread(target=dns.serve_forever, daemon=True).start()
        address = f"dns://127.0.0.1:{dns.server_address[1]}/evictd.test:7451"
        all_say("not a known HOST:PORT", address, start_timeout=1)
        dns.shutdown()


def test_the_probe_of_a_mute_peer_ends():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        start = time.monotonic()
        found = diagnose(f"127.0.0.1:{mute.getsockname()[1]}", Credentials(), "Socket closed")
        assert found == Diagnosis("Socket closed", lasting=False)
        assert time.monotonic() - start < 5 * PROBE_TIMEOUT


def test_a_refusal_raises_at_once_and_a_rank_that_is_held_is_waited_for():
    with Daemon(*SERVE, "--job", "ads") as daemon, ThreadPoolExecutor() as pool:
        with pytest.raises(InputError, match="serves job 'ads'"):
            Agent([], daemon.address, job="feed", required=True, start_timeout=FOR_EVER)
        with Agent([], daemon.address, job="ads", required=True):
            heir = pool.submit(Agent, [], daemon.address, job="ads", required=True, start_timeout=60)
            wait_until(lambda: daemon.metric("evictd_refused_streams_total", code="ALREADY_EXISTS"), "a try")
        with heir.result() as agent:
            assert agent.allowance


def test_a_daemon_that_waits_for_other_ranks():
    store = CountingStore("tbe", [spec("t")])
    with Daemon(*SERVE) as daemon, pytest.raises(InputError, match=r"1 s: .* waiting for other ranks"):
        Agent([store], daemon.address, rank=0, world_size=2, required=True, start_timeout=1)
    assert store.gate is None


def test_a_daemon_that_comes_up_with_a_bad_certificate_is_warned_of_anew(files, nobody, caplog):
    with Agent([], nobody, credentials=Credentials(tls_ca=files.stranger_ca), start_timeout=0.5):
        with Daemon(*SERVE, *files.tls, listen=nobody):
            wait_until(lambda: "is not trusted" in caplog.text, "the second warning")
        assert len(messages(caplog)) == 2


def test_the_variables(nobody, monkeypatch):
    monkeypatch.setenv("EVICTD_REQUIRED", "1")
    monkeypatch.setenv("EVICTD_START_TIMEOUT", "0.25")
    with pytest.raises(InputError, match=r"start_timeout of 0\.25 s"):
        Agent([], nobody)
    Agent([], nobody, required=False).close()
    monkeypatch.setenv("EVICTD_REQUIRED", "off")
    Agent([], nobody).close()
    monkeypatch.setenv("EVICTD_REQUIRED", "maybe")
    with pytest.raises(InputError, match="EVICTD_REQUIRED: 'maybe' is not a switch"):
        Agent([], nobody)
    monkeypatch.setenv("EVICTD_START_TIMEOUT", "nan")
    with pytest.raises(InputError, match="EVICTD_START_TIMEOUT: 'nan' is not a number"):
        Agent([], nobody, required=False)


def test_the_example_trainer_fails_without_a_daemon(nobody, monkeypatch):
    monkeypatch.setenv("EVICTD_ADDRESS", nobody)
    monkeypatch.setenv("EVICTD_START_TIMEOUT", "1")
    command = [sys.executable, ROOT / "deploy/trainer/train.py", "--seconds=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout) == (1, "")
    assert "nothing listens there" in result.stderr.splitlines()[-1]


def test_a_halt_is_logged_when_it_begins_changes_and_ends(nobody, caplog):
    caplog.set_level(logging.INFO, "evictd")
    grants = queue.Queue()
    for serial, halt in enumerate(["", "a typo", "a typo", "a host\x1b", "", ""], start=1):
        grants.put(pb.AttachResponse(grant=pb.Grant(serial=serial, allowance_bytes=serial, halt=halt)))

    class Coordinator(services.CoordinatorServiceServicer):
        def Attach(self, requests, context):
            yield from iter(grants.get, None)

    server = grpc.server(ThreadPoolExecutor(2))
    services.add_CoordinatorServiceServicer_to_server(Coordinator(), server)
    server.add_insecure_port(nobody)
    server.start()
    try:
        with Agent([], nobody, required=True) as agent:
            wait_until(lambda: agent.allowance == 6, "the last grant")
    finally:
        grants.put(None)
        server.stop(0)
    assert messages(caplog) == ["evictd: growth is stopped: a typo", r"evictd: growth is stopped: a host\x1b"]
    assert messages(caplog, logging.INFO) == ["evictd: growth is allowed again"]
