"""Who may connect."""

import json
import socket

import pytest

from evictd.client import Client
from evictd_core.errors import InputError
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import Agent, Credentials
from tests.support.credentials import OPERATOR_TOKEN, WORKER_TOKEN, make_files
from tests.support.daemon import Daemon, evictd
from tests.support.waiting import wait_until

SERVE = ("--memory-target", "1MiB")


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path)


def may(daemon, request, **credentials):
    """True, or the reason why not."""
    with Client(daemon.address, Credentials(**credentials)) as client:
        try:
            client.call(request)
        except InputError as error:
            return str(error)
    return True


READ, CHANGE = operator.GetStatusRequest(), operator.SetPausedRequest(paused=True)


def test_tokens(files, caplog):
    tokens = ("--token-file", files.worker, "--operator-token-file", files.operator)
    with Daemon(*SERVE, *tokens, credentials=Credentials(token_file=files.worker)) as daemon:
        assert "a token is needed" in may(daemon, READ)
        assert "the token is wrong" in may(daemon, READ, token_file=files.wrong)
        assert (
            may(daemon, READ, token_file=files.worker) is may(daemon, READ, token_file=files.operator) is True
        )
        for change in (
            CHANGE,
            operator.EvictRequest(table="t"),
            operator.SetTargetRequest(memory_target=1),
            operator.ClearOverridesRequest(),
            operator.RemoveRankRequest(),
        ):
            assert "needs the operator's token" in may(daemon, change, token_file=files.worker)
        assert daemon.run("pause", "--token-file", files.operator).returncode == 0

        with Agent([], daemon.address, credentials=Credentials(token_file=files.wrong)) as agent:
            assert not agent.connected
            assert "the token is wrong" in caplog.text
            files.worker.write_text("guess")  # both ends take up a rotated token without a restart
            wait_until(lambda: agent.connected, "the agent")
            shown = daemon.run("status", "--json", "--token-file", files.operator).stdout
            assert json.loads(shown)["overrides"]["paused"]
        everything = "".join([*daemon.lines, daemon.get("/metrics"), shown, caplog.text])
        assert not any(secret in everything for secret in (WORKER_TOKEN, OPERATOR_TOKEN, "guess"))


def test_without_an_operators_token_a_protected_daemon_takes_no_changes(files):
    with Daemon(*SERVE, "--token-file", files.worker) as daemon:
        assert "has no operator_token_file" in may(daemon, CHANGE, token_file=files.worker)


def test_tls(files, monkeypatch):
    with Daemon(*SERVE, *files.tls) as daemon:
        assert "give --tls-ca" in may(daemon, READ)
        assert "check the certificates" in may(daemon, READ, tls_ca=files.stranger_ca)
        monkeypatch.setenv("EVICTD_TLS_CA", str(files.ca))
        with Agent([], daemon.address) as agent:
            assert agent.connected


def test_mutual_tls(files):
    own = {"tls_ca": files.ca, "client_cert": files.client_cert, "client_key": files.client_key}
    with Daemon(*SERVE, *files.tls, "--tls-client-ca", files.ca) as daemon:
        assert "cannot reach" in may(daemon, READ, tls_ca=files.ca)
        assert "cannot reach" in may(
            daemon, READ, tls_ca=files.ca, client_cert=files.stranger_cert, client_key=files.stranger_key
        )
        assert "needs the operator's token" in may(daemon, CHANGE, **own)
        with Agent([], daemon.address, credentials=Credentials(**own)) as agent:
            assert agent.connected


def test_an_address_beyond_loopback_needs_protection_or_insecure(files):
    # The port is taken, so a daemon that passes the check still never listens beyond loopback.
    with socket.create_server(("127.0.0.1", 0)) as taken:

        def problem(*flags):
            return evictd("serve", *SERVE, "--listen", f"0.0.0.0:{taken.getsockname()[1]}", *flags).stderr

        for flags in ((), files.tls, ("--token-file", files.worker)):
            assert "or pass --insecure" in problem(*flags)
        for flags in (("--insecure",), (*files.tls, "--token-file", files.worker)):
            assert "is in use" in problem(*flags)


def test_bad_files_are_named(files):
    def problem(*flags):
        (line,) = evictd("serve", *SERVE, "--listen", "127.0.0.1:0", *flags).stderr.splitlines()
        return line

    assert "its unencrypted key" in problem("--tls-cert", files.server_cert, "--tls-key", files.client_key)
    assert "the same token" in problem("--token-file", files.worker, "--operator-token-file", files.worker)
    assert "one line of" in problem("--token-file", files.ca)
    with pytest.raises(InputError, match="cannot read the token file"):
        Agent([], f"unix:{files.ca}.socket", credentials=Credentials(token_file=f"{files.ca}.absent"))
