"""A history that outlasts the daemon, a quieter log, and slips that get a clear answer."""

import json
import signal
from dataclasses import replace

import pytest
from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.config import load_config
from evictd.daemon.state_file import read_mark, read_overrides
from evictd.job.checks import check_hello
from evictd.job.refusals import Refusal
from evictd_core.errors import InputError
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import Agent
from tests.end_to_end.test_controls import stepping, tables
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon, evictd
from tests.support.released import released_environment
from tests.support.rig import Rig
from tests.support.waiting import step_until, wait_until


def run(daemon, *arguments):
    """In this process, which is quicker."""
    return CliRunner().invoke(cli, [*arguments, "--address", daemon.address], catch_exceptions=False)


def test_the_history_outlasts_a_stop_and_a_crash_and_released_clients_read_it(tmp_path):
    store, file = tables(), tmp_path / "state.history"
    file.write_text("junk")

    def rejoin():
        agent = Agent([tables()], daemon.address, start_timeout=0)
        wait_until(lambda: daemon.status().workers, "the worker")
        return agent

    def released(*arguments):
        return evictd(*arguments, "--address", daemon.address, env=released_environment())

    with Daemon("--memory-target", "1MiB", "--state-file", tmp_path / "state") as daemon:
        assert daemon.events("history_not_restored")[0]["kept_as"] == f"{file}.damaged"
        with Agent([store], daemon.address) as agent:
            with stepping(agent):
                assert released("evict", "item", "--keep", "7", "--wait").returncode == 0
            run(daemon, "set-target", "2MiB")
            for _ in range(5):
                store.ids["user"] = 2000
                step_until(agent, lambda: store.ids["user"] == 900, "an eviction")
        before = run(daemon, "history").stdout
        assert "item: 50 IDs, keep 7" in before
        assert "overridden  memory_target 2.0 MiB, paused false" in before
        assert before.count("id_count") <= 2, "one fold, or two if an hour has just begun"
        assert run(daemon, "history", "--unfolded").stdout.count("id_count") == 5
        assert len(json.loads(run(daemon, "history", "--json", "-n", "0").stdout)["decisions"]) == 6

        daemon.process.terminate()
        assert daemon.process.wait(30) == 0
        stopped = file.read_bytes()
        daemon.start()
        assert run(daemon, "history").stdout.startswith(before)
        assert "item: 50 IDs, keep 7" in released("history").stdout

        wait_until(lambda: file.read_bytes() != stopped, "the new daemon's first write")
        assert not daemon.events("restarted_after_a_crash")
        with rejoin():
            assert run(daemon, "evict", "item", "--keep", "1").stdout.startswith("#7 ")
            daemon.kill()
        daemon.start()
        with rejoin():
            (decision,) = json.loads(run(daemon, "evict", "item", "--keep", "1", "--json").stdout)[
                "decisions"
            ]
        assert (daemon.history()[0].victims["item"].freed, decision["id"] > 7) == (43, True)
        assert "restarted after a crash" in run(daemon, "history").stdout


def test_a_new_target_says_that_it_lifts_an_operators_ceiling(tmp_path):
    with Daemon("--memory-target", "1MiB", "--state-file", tmp_path / "state") as daemon:
        assert not run(daemon, "set-target", "--ceiling", "3MiB").stderr
        assert (
            "ceiling of 3.0 MiB that an operator had set is lifted"
            in run(daemon, "set-target", "2MiB").stderr
        )
        assert not run(daemon, "set-target", "1MiB").stderr


def test_the_log_level_holds_from_the_start_and_follows_a_reload(tmp_path):
    (config := tmp_path / "evictd.toml").write_text('memory_target = "1MiB"\nlog_level = "WARNING"')
    with Daemon("--config", config) as daemon:
        run(daemon, "pause")
        with Agent([tables()], daemon.address):
            Agent([], daemon.address, job="another").close()
        assert "overridden" in run(daemon, "history").stdout
        config.write_text('memory_target = "1MiB"\nlog_level = "debug"')
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: daemon.events("config_reloaded"), "the reload")
        assert [json.loads(line)["event"] for line in daemon.lines[:3]] == [
            "listening",
            "refused",
            "config_reloaded",
        ]
        daemon.status()
        assert wait_until(lambda: daemon.events("call"), "the call")[0]["method"] == "GetStatus"
    variable = {"EVICTD_LOG_LEVEL": "error"}
    assert load_config(config, {}, variable).log_level == "error"
    assert load_config(config, {"log_level": "info"}, variable).log_level == "info"
    assert (
        "--log-level: 'loud' is not allowed"
        in CliRunner().invoke(cli, ["serve", "--log-level", "loud"]).stderr
    )


def test_each_slip_is_told_what_is_wrong():
    with Daemon("--memory-target", "1MiB") as daemon:
        assert "of the daemon's host" in run(daemon, "set-target", "500TiB").stderr
        with Agent([tables()], daemon.address):
            for arguments, answer in {
                "history --table usr": "no table named 'usr'; the job has 'item', 'user' (did you mean 'user'?)",
                "history --table tbe": "'tbe' is a TBE, not a table; name one of its tables: 'item', 'user'",
                "evict tbe": "'tbe' is a TBE, not a table; give it with --tbe",
                "evict tbe --keep 1 --dry-run": "give it with --tbe",
                "evict --tbe user": "'user' is a table of the TBE 'tbe'; leave out --tbe",
                "evict --tbe tbee": "(did you mean 'tbe'?)",
                "evict us\udcffr": "a lone surrogate",
                "history --table \x1b[2J": "a control character",
            }.items():
                result = run(daemon, *arguments.split())
                assert (result.exit_code, answer in result.stderr) == (2, True), result.stderr
            assert run(daemon, "history", "--table", "user").stdout == "No decisions on 'user' yet.\n"

            assert "the target, 500.0 TiB, is more than" in run(daemon, "set-target", "500TiB").stderr
            assert "that the job's hosts have for tables" in daemon.status().warnings[0]
            assert "the ceiling, 500.0 TiB" in run(daemon, "set-target", "1MiB", "--ceiling", "500TiB").stderr
            assert "is more than" not in run(daemon, "set-target", "2MiB").stderr
            assert daemon.status().warnings == []


def test_a_configured_target_is_compared_with_the_hosts_once_all_are_known():
    rig = Rig(160 * 10**6, world_size=2)
    for rank in range(2):
        rig.join(rank, {"tbe": [spec("t")]}, host=f"h{rank}", host_memory=lambda: (10**8, 10**8))
    assert not rig.logged("target_beyond_hosts")
    rig.coordinator.reconfigure(replace(rig.coordinator.config, memory_target=180 * 10**6))
    assert "is more than the 162.1 MiB" in rig.logged("target_beyond_hosts")[0]["cause"]
    rig.coordinator.override(operator.Overrides(memory_target=10**8))
    assert rig.status().warnings == []


@pytest.mark.parametrize(
    "content", ["[" * 60_000, '{"a":' * 10_000, '{"version":' + "[" * 900 + "]" * 900 + "}"], ids=len
)
def test_deeply_nested_state_is_refused(tmp_path, content):
    for name, read in (("state", read_overrides), ("state.running", read_mark)):
        (tmp_path / name).write_text(content)
        with pytest.raises(InputError, match=f"{name} is damaged; remove it"):
            read(tmp_path / "state")


@pytest.mark.parametrize("name", ["a\x1b[2J", "a\0b", "a\x9b", "a\udcff"], ids=ascii)
def test_a_name_that_is_no_text_is_refused_wherever_it_is_given(tmp_path, name):
    nowhere = f"unix:{tmp_path}/socket"
    for give in (
        lambda: spec(name),
        lambda: Agent([CountingStore(name, [spec("t")])], nowhere),
        lambda: Agent([], nowhere, job=name),
        lambda: Agent([], nowhere, host=name),
        lambda: load_config(None, {"memory_target": "1MiB", "job": name}),
    ):
        with pytest.raises(InputError, match=r"a control character|a lone surrogate") as refusal:
            give()
        assert str(refusal.value).isprintable()
    with pytest.raises(InputError, match="is not an address"):
        load_config(None, {"memory_target": "1MiB", "listen": name})
    assert "is not an address" in CliRunner().invoke(cli, ["status", "--address", f"{nowhere}{name}"]).stderr


def test_the_daemon_refuses_such_names_from_any_worker():
    table = {"name": "\0", "row_bytes": 1}
    for bad in (
        {"job": "\x1b"},
        {"host": "\x1b"},
        {"tbes": [{"name": "\0"}]},
        {"tbes": [{"name": "a", "tables": [table]}]},
    ):
        with pytest.raises(Refusal, match="a control character"):
            check_hello(pb.Hello(protocol=1, world_size=1, incarnation="i", **bad))
    with pytest.raises(InputError, match="a NUL character"):
        load_config(None, {"memory_target": "1MiB", "state_file": "a\0"})
