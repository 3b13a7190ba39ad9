"""An operator stepping in on a live job."""

import json
import signal
import threading
from contextlib import contextmanager

import pytest
import torch

from evictd_core.summaries import MissCurve
from evictd_worker import Agent
from tests.support.counting import CountingStore, TrackingStore, spec
from tests.support.daemon import Daemon, evictd
from tests.support.disks import spilling
from tests.support.waiting import step_until, wait_until


def tables():
    return CountingStore("tbe", [spec("user", 1000), spec("item", 1000)], {"user": 950, "item": 50})


@contextmanager
def stepping(agent):
    done = threading.Event()

    def train():
        while not done.wait(0.01):
            agent.step()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_evict_and_history():
    store = tables()
    with Daemon("--memory-target", "1MiB") as daemon, Agent([store], daemon.address) as agent:
        assert "user: 950 IDs, keep 900, asked 50" in daemon.run("evict", "user", "--dry-run").stdout
        assert daemon.run("history").stdout.endswith("\nNo decisions yet.\n")

        unanswered = daemon.run("evict", "user", "--wait", "--timeout", "100ms")
        assert (unanswered.returncode, "not every shard has answered" in unanswered.stderr) == (1, True)
        assert "yet to carry out an earlier command" in daemon.run("evict", "user", "--keep", "1").stdout
        with stepping(agent):
            done = daemon.run("evict", "--tbe", "tbe", "--keep", "95", "--wait")
        assert (done.returncode, store.ids) == (0, {"user": 90, "item": 5})
        assert "user: 900 IDs, keep 90, asked 810, freed 810" in done.stdout

        assert "Nothing to evict: it holds 5 IDs, and may keep 900" in daemon.run("evict", "item").stdout
        assert "no table named 'usr'; the job has 'item', 'user'" in daemon.run("evict", "usr").stderr
        (last,) = json.loads(daemon.run("history", "--table", "item", "--json").stdout)["decisions"]
        assert (last["reasons"], last["counts"], last["state"]) == (
            ["manual"],
            {"item": 50, "user": 900},
            "done",
        )
        assert last["victims"]["item"] == {"keep": 5, "asked": 45, "freed": 45, "spilled": None}
        assert last["seconds"] > 0


def test_overrides_take_effect_survive_a_restart_and_can_be_cleared(tmp_path):
    store, state = tables(), tmp_path / "state/overrides.json"
    with (
        Daemon("--memory-target", "1MiB", "--state-file", state) as daemon,
        Agent([store], daemon.address) as agent,
    ):
        assert "if no unit is missing" in daemon.run("set-target", "96").stderr
        daemon.run("pause")
        assert "ceiling 105.6 KiB" in daemon.run("set-target", "96KiB").stdout
        assert json.loads(state.read_text()) == {"version": 1, "memory_target": 96 * 1024, "paused": True}

        daemon.kill()
        daemon.start()
        step_until(agent, lambda: daemon.status().workers, "the worker to return")
        assert "Overrides: target set by an operator, paused" in daemon.run("status").stdout
        assert daemon.events("overrides_restored")
        assert daemon.history() == []

        daemon.run("resume")
        step_until(agent, lambda: store.nbytes <= 96 * 1024, "the eviction that the pause held back")
        daemon.run("clear-overrides")
        daemon.kill()
        daemon.start()
        assert daemon.status().memory_target == 2**20


def test_overrides_are_stored_without_a_flag_and_hold_even_if_they_cannot_be(tmp_path):
    listen = f"unix:{tmp_path}/s"
    (tmp_path / "evictd").touch()
    with Daemon("--memory-target", "1MiB", listen=listen, env={"XDG_STATE_HOME": str(tmp_path)}) as daemon:
        assert "will not survive a restart" in daemon.run("pause").stderr
        assert daemon.status().overrides.paused
        (tmp_path / "evictd").unlink()
        assert daemon.run("set-target", "2MiB").stderr == ""
        daemon.kill()
        daemon.start()
        assert (daemon.status().memory_target, daemon.status().overrides.paused) == (2**21, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "pau', "is damaged"),
        ('{"version": 3}', "has version 3"),
        ('{"version": 1, "memory_target": -1}', "impossible"),
    ],
)
def test_a_bad_state_file_is_named_and_left_alone(tmp_path, content, message):
    state = tmp_path / "state.json"
    state.write_text(content)
    result = evictd("serve", "--memory-target", "1MiB", "--state-file", state, "--listen", "127.0.0.1:0")
    assert (result.returncode, message in result.stderr, str(state) in result.stderr) == (2, True, True)
    assert state.read_text() == content


def test_a_missing_rank_can_be_removed():
    with (
        Daemon("--memory-target", "1000000") as daemon,
        Agent([tables()], daemon.address, rank=0, world_size=2) as agent,
    ):
        assert agent.allowance == 550_000
        assert "rank 0 is live" in daemon.run("remove-rank", "0").stderr
        assert daemon.run("remove-rank", "1").returncode == 0
        wait_until(lambda: agent.allowance == 1_100_000, "the reserved part")


def test_the_config_reloads_as_a_configmap_changes_and_a_bad_one_is_refused(tmp_path):
    versions = iter(range(100))

    def publish(text):
        folder = tmp_path / f"version{next(versions)}"
        folder.mkdir()
        (folder / "evictd.toml").write_text(text)
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(tmp_path / "data")

    publish('memory_target = "1MiB"')
    (config := tmp_path / "evictd.toml").symlink_to(tmp_path / "data/evictd.toml")
    store = tables()
    with Daemon("--config", config) as daemon, Agent([store], daemon.address) as agent:
        for refused, (text, cause) in enumerate(
            [
                ('memory_target = "lots"', "is not a size"),
                ("memory_target = 5\n[tables.user]\nkeep_count = 2000", "above the workers'"),
                ("memory_target = 2", "if no unit is missing"),
            ]
        ):
            publish(text)
            wait_until(lambda refused=refused: len(daemon.events("config_refused")) > refused, "the refusal")
            assert cause in daemon.events("config_refused")[-1]["cause"]
            assert cause in daemon.status().warnings[0]
            assert (daemon.status().memory_target, daemon.metric("evictd_config_reload_successful")) == (
                2**20,
                0,
            )

        counts = "[tables.user]\ntrigger_count = 10\n[tables.item]\ntrigger_count = 100"
        publish(f'memory_target = "2MiB"\nobserve = true\n{counts}')
        step_until(agent, lambda: store.ids["user"] == 9, "the new trigger count")
        assert (daemon.status().memory_target, daemon.metric("evictd_config_reload_successful")) == (2**21, 1)
        assert daemon.events("restart_needed")[0]["keys"] == ["observe"]

        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(daemon.events("config_reloaded")) == 2, "the reload on SIGHUP")


def test_observing_logs_and_exports_but_leaves_the_job_alone():
    store = tables()
    with Daemon("--memory-target", "10KiB", "--observe") as daemon, Agent([store], daemon.address) as agent:
        store.add({"user": 5000})
        step_until(agent, lambda: daemon.metric("evictd_table_ids", table="user") == 5950, "the report")
        assert daemon.events("decision")[0]["state"] == "observed"
        assert daemon.metric("evictd_triggers_total", reason="memory") >= 1
        assert (agent.allowance, daemon.metric("evictd_commands_total"), store.evictions) == (None, 0, [])


@pytest.mark.parametrize(("split", "verb"), [("adaptive", "moved"), ("thresholds", "advised")])
def test_status_history_and_metrics_say_where_memory_helps(split, verb):
    curves = {
        name: MissCurve(steps=1, rows=[10**5], hits=[hits]) for name, hits in (("user", 9000), ("item", 1000))
    }
    store = TrackingStore("tbe", [spec("user"), spec("item")], curves)
    with (
        Daemon("--memory-target", "1MiB", "--split", split) as daemon,
        Agent([store], daemon.address) as agent,
    ):
        step_until(agent, lambda: store.add({"user": 5}) or daemon.events(f"shares_{verb}"), "a change")
        history, status = daemon.run("history").stdout, daemon.run("status").stdout
        assert f"shares {verb}" in history
        assert "because: bytes save more in user than in item" in history
        assert "user: 512.0 KiB to " in history
        assert "10% more memory would save" in history
        assert all(part in status for part in ("10% more memory would save", "best share", "× average"))
        assert daemon.metric("evictd_table_advised_share_bytes", table="user") > 0.95 * 2**20
        assert bool(daemon.metric("evictd_share_moves_total")) == (split == "adaptive")


def test_history_tells_of_rows_that_really_went_to_disk_and_came_back(tmp_path):
    tbe = spilling(tmp_path, 8)
    with Daemon("--memory-target", "1MiB") as daemon, Agent([tbe], daemon.address) as agent:
        tbe({"t": torch.arange(1000)})
        tbe.evict({"t": 0})
        tbe({"t": torch.arange(300)})
        told = "t: spilled 1,000, restored 300, dropped 0; 300 in memory, 700 on disk"
        step_until(agent, lambda: daemon.status().tables["t"].spill.restored, "statistics")
        assert told in daemon.run("history").stdout
        (period,) = json.loads(daemon.run("history", "--json").stdout)["disk_periods"]
        assert period["wait_seconds"] == daemon.status().disk.wait_seconds > 0
