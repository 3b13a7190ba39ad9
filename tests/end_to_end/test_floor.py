"""Promise 8 with real tables and a real daemon."""

import itertools
import json
from contextlib import ExitStack

import pytest
import torch

from evictd_worker import Agent, DynamicTBE, Table
from tests.support.daemon import Daemon, evictd
from tests.support.puppet import Puppet
from tests.support.relay import Relay
from tests.support.waiting import step_until, wait_until

MIB = 2**20
_starts = itertools.count(step=10**6)


def train(tbe, **new_ids):
    """One forward and backward over IDs that were never seen."""
    rows = tbe({name: torch.arange(count) + next(_starts) for name, count in new_ids.items()})
    sum(own.sum() for own in rows.values()).backward()


def rows_in(size, tbe):
    spec = tbe.table_specs()[0]
    return int((size - spec.fixed_bytes) // spec.row_bytes)


def test_a_forgotten_unit_at_a_restart_stops_growth_and_costs_no_row(tmp_path, caplog):
    (config := tmp_path / "evictd.toml").write_text('memory_target = "4MiB"')
    tbe = DynamicTBE("tbe", [Table("t", dim=8)])
    with Daemon("--config", config) as daemon, Agent([tbe], daemon.address) as agent:
        train(tbe, t=20_000)
        agent.step()
        trained = tbe.ids("t")
        daemon.kill()
        config.write_text("memory_target = 4")
        assert "has no unit" in evictd("check", config).stdout
        daemon.start()
        step_until(agent, lambda: "growth is stopped" in caplog.text, "the trainer's warning")
        for _ in range(100):
            train(tbe, t=100)
            agent.step()
        assert torch.equal(tbe.ids("t"), trained)
        assert daemon.metric("evictd_held_back") == 1
        assert "a target of 4 B is under 1%" in daemon.run("status").stdout
        assert "give --keep" in daemon.run("evict", "t").stderr

        config.write_text('memory_target = "4MiB"')
        step_until(agent, lambda: train(tbe, t=1) or len(tbe.ids("t")) > 20_000, "growth to go on")
        assert (daemon.history(), daemon.status().warnings) == ([], [])


def test_an_idle_table_does_not_pay_for_a_cooldown():
    busy, idle = (DynamicTBE(name, [Table(name, dim=8, trigger_count=10_000)]) for name in ("busy", "idle"))
    target = 2 * (10_000 * busy.table_specs()[0].row_bytes + busy.nbytes)
    with (
        Daemon("--memory-target", target, "--cooldown", "30s") as daemon,
        Agent([busy, idle], daemon.address) as agent,
    ):
        for _ in range(5):
            train(idle, idle=1000)
            agent.step()
        for _ in range(400):
            train(busy, busy=500)
            agent.step()
            assert busy.nbytes + idle.nbytes <= 1.1 * target
        assert idle.counts() == {"idle": 5000}
        assert busy.stats()["busy"].turned_away < 0.01 * 400 * 500
        step_until(agent, lambda: daemon.metric("evictd_triggers_total", reason="local"), "the report")


@pytest.mark.parametrize("lowered", [16 * MIB, 8 * MIB])
def test_a_rank_keeps_its_part_of_a_lowered_target_while_another_is_cut_off(lowered):
    tbes = [DynamicTBE("tbe", [Table("t", dim=64)]) for _ in range(2)]
    with Daemon("--memory-target", "32MiB") as daemon, Relay(daemon.address) as relay, ExitStack() as stack:
        agents = []
        for rank, (tbe, address) in enumerate(zip(tbes, (daemon.address, relay.address), strict=True)):
            train(tbe, t=50_000)
            agents.append(
                stack.enter_context(Agent([tbe], address, rank=rank, world_size=2, start_timeout=0))
            )
        wait_until(lambda: all(agent.allowance for agent in agents), "both allowances")
        relay.cut()
        wait_until(lambda: daemon.status().ranks["silent"], "the silence")
        daemon.run("set-target", lowered)
        step_until(agents[0], lambda: tbes[0].nbytes < lowered / 2, "the eviction")
        fewest = 50_000
        for _ in range(300):
            train(tbes[0], t=300)
            agents[0].step()
            fewest = min(fewest, tbes[0].counts()["t"])
        assert fewest >= rows_in(0.9 * lowered / 2, tbes[0]) - 2
        assert tbes[0].stats()["t"].turned_away < 0.01 * 300 * 300


def test_a_restarted_daemon_does_not_cut_again_the_rank_that_obeyed():
    with Daemon("--memory-target", "200000") as daemon, Puppet() as busy, Puppet() as evaluating:
        for rank, trainer in enumerate((busy, evaluating)):
            trainer.start(daemon.address, {"t": 5000}, rank=rank, world_size=2, start_timeout=0)
        wait_until(lambda: daemon.status().ranks["live"] == 2, "both ranks")
        wait_until(lambda: busy.step()["t"] <= 900, "the first eviction")
        daemon.kill()
        daemon.start()
        wait_until(lambda: busy.step() and daemon.history(), "the new daemon's decision")
        # If it called before the other rank, it gets there in two rounds.
        wait_until(lambda: busy.step() and evaluating.step()["t"] <= 900, "the late eviction")
        assert [busy.step(), evaluating.step()] == [{"t": 900}] * 2


def test_a_table_that_is_not_evictable_leaves_the_other_a_tenth_of_the_target():
    tbe = DynamicTBE("tbe", [Table("t", dim=8), Table("vocabulary", dim=8, evictable=False)])
    with Daemon("--memory-target", "1MiB") as daemon, Agent([tbe], daemon.address) as agent:
        train(tbe, t=5000)
        step_until(
            agent, lambda: train(tbe, vocabulary=50) or daemon.status().exhausted, "the target to fill", 120
        )
        assert rows_in(0.09 * MIB, tbe) <= tbe.counts()["t"] <= rows_in(0.2 * MIB, tbe)
        assert daemon.metric("evictd_table_at_floor", table="t") == 1
        assert len(daemon.events("tables_at_floor")) == 1


def test_fixed_bytes_over_a_share_warn_once_and_empty_nothing():
    sketched = Table("sketched", dim=8, admit_after=2, sketch_bytes=600_000)
    tbe = DynamicTBE("tbe", [sketched, Table("other", dim=8)])
    with Daemon("--memory-target", "1MiB") as daemon, Agent([tbe], daemon.address) as agent:
        for step in range(100):
            tbe({"sketched": (torch.arange(20) + 20 * step).repeat(2)})["sketched"].sum().backward()
            agent.step()
        step_until(agent, lambda: daemon.status().tables["sketched"].ids == 2000, "the report")
        assert daemon.history() == []
        assert [event["tables"] for event in daemon.events("tables_at_floor")] == [["sketched"]]
        assert daemon.metric("evictd_table_at_floor", table="sketched") == 1


@pytest.mark.parametrize("fraction", [7, 4])
def test_two_tbes_turn_away_under_1_percent_of_large_steps(fraction):
    tbes = [DynamicTBE(name, [Table(name, dim=8)]) for name in "ab"]
    new = rows_in(MIB / 2, tbes[0]) // fraction
    with Daemon("--memory-target", "1MiB") as daemon, Agent(tbes, daemon.address) as agent:
        for _ in range(200):
            for tbe in tbes:
                train(tbe, **{tbe.name: new})
            assert sum(tbe.nbytes for tbe in tbes) <= 1.1 * MIB
            agent.step()
    for tbe in tbes:
        assert tbe.stats()[tbe.name].turned_away < 0.01 * 200 * new
        assert tbe.nbytes > 0.38 * MIB


def test_the_next_job_takes_over_from_one_that_was_killed():
    with Daemon("--memory-target", "1000000") as daemon, Puppet() as first, Puppet() as second:
        first.start(daemon.address, {"t": 5000}, job="run-1")
        first.process.kill()
        wait_until(lambda: daemon.status().ranks["silent"], "the silence")
        second.start(daemon.address, {"t": 0}, job="run-2", required=True, start_timeout=30)
        assert (daemon.status().job, second.allowance()) == ("run-2", 1_100_000)


def test_a_restarted_daemon_knows_that_ranks_it_cannot_reach_hold_allowances(tmp_path):
    state = tmp_path / "state.json"
    with (
        Daemon("--memory-target", "1000000", "--state-file", state) as daemon,
        Relay(daemon.address) as relay,
        Puppet() as large,
        Puppet() as small,
        Puppet() as replacement,
    ):
        large.start(relay.address, {"t": 9000}, rank=0, world_size=2, start_timeout=0)
        small.start(daemon.address, {"t": 0}, rank=1, world_size=2)
        wait_until(large.allowance, "the allowance")
        relay.cut()
        small.process.kill()
        daemon.kill()
        daemon.start()
        replacement.start(daemon.address, {"t": 0}, rank=1, world_size=2, required=True, start_timeout=30)
        assert large.allowance() + replacement.allowance() <= 1_100_000

        relay.resume()
        wait_until(replacement.allowance, "room, once every rank has called")
        wait_until(large.connected, "the answer to its hello, before which it says no goodbye")
        for trainer in (large, replacement):
            trainer.close()
        wait_until(lambda: not list(tmp_path.glob("*.running")), "the mark to go with the job")


def test_set_target_takes_a_ceiling_that_outlasts_a_restart(tmp_path):
    state = tmp_path / "state.json"
    with Daemon("--memory-target", "1MiB", "--state-file", state) as daemon, Puppet() as trainer:
        trainer.start(daemon.address, {"t": 0})
        assert "must be more than the target" in daemon.run("set-target", "2MiB", "--ceiling", "2").stderr
        assert "ceiling 3.0 MiB" in daemon.run("set-target", "2MiB", "--ceiling", "3MiB").stdout
        wait_until(lambda: trainer.allowance() == 3 * MIB, "the new allowance")
        daemon.run("set-target", "--ceiling", "4MiB")
        daemon.run("pause")
        assert json.loads(state.read_text()) == {
            "version": 2,
            "memory_target": 2 * MIB,
            "ceiling": 4 * MIB,
            "paused": True,
        }
        daemon.kill()
        daemon.start()
        assert (daemon.status().memory_target, daemon.status().ceiling) == (2 * MIB, 4 * MIB)
        assert "ceiling 2.2 MiB" in daemon.run("set-target", "2MiB").stdout
