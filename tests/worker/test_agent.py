"""The agent in a trainer's process."""

import logging
import socket
import subprocess
import sys
import textwrap

import pytest

from evictd_core.errors import InputError
from evictd_worker import Agent, Topology
from tests.support.counting import CountingStore, spec
from tests.support.daemon import Daemon
from tests.support.programs import ROOT
from tests.support.waiting import step_until, wait_until


@pytest.fixture
def daemon():
    with Daemon("--memory-target", "1MiB") as daemon:
        yield daemon


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def test_without_a_coordinator_it_warns_once_trains_and_connects_later(tmp_path, caplog):
    address, store = f"unix:{tmp_path}/s", CountingStore("tbe", [spec("t", 100)])
    with Agent([store], address, start_timeout=0.3, offline_limit="20KB") as agent:
        store.add({"t": 500})
        assert store.ids == {"t": 200}
        agent.step()
        assert store.ids == {"t": 90}
        with Daemon("--memory-target", "1000000", "--state-file", tmp_path / "state", listen=address):
            wait_until(lambda: agent.allowance == 1_100_000, "the first allowance")
            (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert f"no allowance from {address}" in warning.getMessage()
    assert store.gate is None


def test_a_refusal_is_logged_with_its_reason_and_training_goes_on(daemon, caplog):
    with (
        Agent([], daemon.address, job="ads"),
        Agent([], daemon.address, job="feed", start_timeout=200) as refused,
    ):
        refused.step()
        assert not refused.connected
    assert "this daemon serves job 'ads'" in caplog.text


def test_an_eviction_that_raises_is_reported_and_tried_again(daemon, caplog):
    class Flaky(CountingStore):
        failures = 2

        def evict(self, keep):
            if self.failures:
                self.failures -= 1
                raise OSError("disk on fire")
            super().evict(keep)

    store = Flaky("tbe", [spec("t", 100)], {"t": 150})
    with Agent([store], daemon.address) as agent:
        step_until(agent, lambda: len(daemon.events("outcome")) == 3, "the third try")
    assert store.ids == {"t": 90}
    assert [(d.state, d.error) for d in daemon.history()] == [
        *[("failed", "OSError('disk on fire')")] * 2,
        ("done", ""),
    ]
    assert caplog.text.count("failed to evict") == len(daemon.events("eviction_fell_short")) == 1


def test_rank_and_address_come_from_the_environment(daemon, monkeypatch):
    for name, value in {
        "RANK": "3",
        "WORLD_SIZE": "4",
        "EVICTD_ADDRESS": daemon.address,
        "EVICTD_JOB": "ads",
    }.items():
        monkeypatch.setenv(name, value)
    with Agent([], start_timeout=0):
        status = wait_until(lambda: (status := daemon.status()).workers and status, "the hello")
    assert (status.job, status.world_size, status.workers[0].rank, status.workers[0].host) == (
        "ads",
        4,
        3,
        socket.gethostname(),
    )


@pytest.mark.parametrize(
    ("stores", "options", "message"),
    [
        (CountingStore("a", []), {}, "a list of stores"),
        ([object()], {}, "is no store"),
        ([CountingStore("a", [spec("t")]), CountingStore("b", [spec("t")])], {}, "two tables are named 't'"),
        ([CountingStore("a", [spec("t")], {"t": 1.5})], {}, "in integers"),
        ([], {"rank": 2, "world_size": 2}, "rank 2 does not exist"),
        ([], {"world_size": 2, "topology": Topology(4)}, "does not fit a world of 2"),
        (
            [CountingStore("a", [spec("t")])],
            {"topology": Topology(2), "start_timeout": 0},
            "init_process_group",
        ),
    ],
)
def test_a_trainers_own_mistakes_raise_at_once(stores, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Agent(stores, f"unix:{tmp_path}/nobody", **options)


@pytest.mark.parametrize("ending", ["pass", "raise KeyError", "os.kill(int(sys.argv[2]), signal.SIGSTOP)"])
def test_a_trainer_that_ends_without_closing_never_hangs(daemon, ending):
    code = f"""
        import os, signal, sys
        from evictd_worker import Agent
        agent = Agent([], sys.argv[1])
        assert agent.connected and "torch" not in sys.modules
        {ending}
    """
    result = python(code, daemon.address, str(daemon.process.pid))
    assert result.stderr.splitlines()[-1:] == (["KeyError"] if "raise" in ending else [])
    if "SIGSTOP" not in ending:
        wait_until(lambda: daemon.events("worker_left"), "the goodbye")


def test_a_forking_dataloader_runs_40_epochs_beside_a_live_agent(daemon):
    code = """
        import sys, torch
        from evictd_worker import Agent, DynamicTBE, Table
        tbe = DynamicTBE("tbe", [Table("t", dim=4, trigger_count=500)])
        loader = torch.utils.data.DataLoader(range(256), batch_size=64, num_workers=2, multiprocessing_context="fork")
        with Agent([tbe], sys.argv[1]) as agent:
            for epoch in range(40):
                for ids in loader:
                    tbe({"t": ids + 256 * epoch})["t"].sum().backward()
                    agent.step()
            assert agent.connected
    """
    result = python(code, daemon.address)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert len(daemon.events("outcome")) > 3
    assert not daemon.events("worker_returned")


def test_the_example_of_a_users_own_stores(daemon):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/own_store.py", daemon.address],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    tables = daemon.status().tables
    assert tables["query"].evicted > 0
    assert not tables["country"].evictable
    assert f"{tables['query'].evicted:,} evicted" in result.stdout
