"""The daemon as a process: its start, its stop, its log and its endpoints."""

import json
import signal
import socket
import subprocess
import sys
import urllib.error

import pytest

from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon, evictd
from tests.support.programs import program
from tests.support.waiting import step_until, wait_until


def one_line(result):
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    return line


def test_a_round_over_grpc_shows_in_the_log_the_metrics_and_the_status():
    store = CountingStore("tbe1", [spec("table0", 200), spec("table1", 300)])
    with Daemon("--memory-target", "1MiB") as daemon, Agent([store], daemon.address) as agent:
        store.add({"table0": 100, "table1": 450})
        agent.step()
        wait_until(lambda: daemon.metric("evictd_commands_total"), "the command")
        assert store.ids["table1"] == 450, "nothing is evicted outside step()"
        step_until(agent, lambda: daemon.events("outcome"), "the acknowledgement")
        assert store.ids == {"table0": 100, "table1": 270}

        (line,) = daemon.events("decision")
        assert (line["tbe"], line["reasons"], line["keep"]) == ("tbe1", ["id_count"], {"table1": 270})
        assert (line["counts"], line["asked"]) == ({"table0": 100, "table1": 450}, {"table1": 180})
        for name, labels, value in [
            ("table_ids", {"table": "table1"}, 270),
            ("table_bytes", {"table": "table1"}, 27_000),
            ("table_trigger_ids", {"table": "table1"}, 300),
            ("table_share_bytes", {}, 2**20),
            ("tbe_ids", {"tbe": "tbe1"}, 370),
            ("tbe_trigger_ids", {}, 500),
            ("triggers_total", {"reason": "id_count"}, 1),
            ("evicted_ids_total", {"table": "table1"}, 180),
            ("evicted_bytes_total", {}, 18_000),
            ("acknowledgement_seconds_count", {}, 1),
            ("workers", {"state": "live"}, 1),
        ]:
            assert daemon.metric(f"evictd_{name}", **labels) == value, name
        step_until(agent, lambda: daemon.metric("evictd_lookups_total") == 550, "the stats")

        status = json.loads(daemon.run("status", "--json").stdout)
        assert {"ids": 270, "bytes": 27_000, "evicted": 180}.items() <= status["tables"]["table1"].items()
        assert [worker["rank"] for worker in status["workers"]] == [0]


def test_the_daemon_never_loads_torch_or_the_worker():
    code = "import sys, evictd.cli.main, evictd.cli.serve, evictd.daemon.serve; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "evictd.job.machine" in loaded
    assert not {"torch", "numba", "evictd_worker"} & set(loaded)


def test_it_is_ready_before_any_worker_and_sigterm_stops_it_cleanly():
    with Daemon(env={"EVICTD_MEMORY_TARGET": "1MiB"}) as daemon:
        assert (daemon.get("/healthz"), daemon.get("/readyz")) == ("OK\n", "OK\n")
        with pytest.raises(urllib.error.HTTPError, match="404"):
            daemon.get("/other")
        with Agent([], daemon.address) as agent:
            daemon.process.send_signal(signal.SIGTERM)
            assert daemon.process.wait(30) == 0
            wait_until(lambda: not agent.connected, "the agent to notice")
    assert daemon.events("stopping")
    assert not daemon.events("worker_silent")


@pytest.mark.parametrize("what", ["port", "socket", "metrics"])
def test_a_second_daemon_on_the_same_address_fails(what, tmp_path):
    listen = f"unix:{tmp_path}/s" if what == "socket" else "127.0.0.1:0"
    with Daemon("--memory-target", "1MiB", listen=listen, env={"XDG_STATE_HOME": str(tmp_path)}) as first:
        taken = first.metrics_address if what == "metrics" else first.address
        addresses = ("127.0.0.1:0", taken) if what == "metrics" else (taken, "127.0.0.1:0")
        second = evictd(
            "serve", "--memory-target", "1MiB", "--listen", addresses[0], "--metrics-listen", addresses[1]
        )
        assert f"{taken} is in use" in one_line(second)
        with Agent([], first.address) as agent:
            assert agent.connected


def test_it_needs_a_target():
    assert "give --memory-target" in one_line(evictd("serve"))


def test_an_unreachable_daemon_is_one_line_with_the_address():
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        for end, cause in ((closed, "nothing listens there"), (mute, "it does not answer")):
            address = f"127.0.0.1:{end.getsockname()[1]}"
            assert f"cannot reach evictd at {address}: {cause}" in one_line(
                evictd("status", "--address", address)
            )


def test_a_proxy_in_the_environment_is_not_used():
    with socket.socket() as closed, Daemon("--memory-target", "1MiB") as daemon:
        closed.bind(("127.0.0.1", 0))
        proxy = {"http_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": ""}
        assert evictd("status", "--address", daemon.address, env=proxy).returncode == 0


def test_grpcurl_can_list_check_health_and_be_a_worker():
    grpcurl = program("grpcurl")
    with Daemon("--memory-target", "1MiB") as daemon:

        def call(method, *requests):
            data = ["-d", "".join(map(json.dumps, requests))] if requests else []
            command = [grpcurl, "-plaintext", *data, daemon.address, method]
            return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout

        assert {"evictd_proto.v1.CoordinatorService", "evictd_proto.v1.OperatorService"} < set(
            call("list").split()
        )
        assert "SERVING" in call("grpc.health.v1.Health/Check")
        tbes = [{"name": "tbe", "tables": [{"name": "t", "row_bytes": 8}]}]
        hello = {"protocol": 1, "world_size": 1, "incarnation": "x", "tbes": tbes, "report": {"ids": [5]}}
        assert '"pace"' in call("evictd_proto.v1.CoordinatorService/Attach", {"hello": hello})
        assert json.loads(call("evictd_proto.v1.OperatorService/GetStatus"))["tables"]["t"]["ids"] == "5"


def test_names_stay_text_in_metrics_logs_and_the_terminal():
    name = 'a"b\\c\n\u202e[red]é'
    store = CountingStore(name, [spec(name, 10)], {name: 20})
    with (
        Daemon("--memory-target", "1MiB") as daemon,
        Agent([store], daemon.address, host=name, job=name) as agent,
    ):
        step_until(agent, lambda: daemon.events("outcome"), "an eviction")
        assert daemon.metric("evictd_table_ids", tbe=name, table=name) == 9
        assert daemon.events("decision")[0]["keep"] == {name: 9}
        for command in ("status", "history"):
            shown = daemon.run(command).stdout
            assert "[red]é" in shown
            assert "\u202e" not in shown
