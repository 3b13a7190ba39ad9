"""Promise 8 (c) under the kernel's own limits: real cgroups, real neighbours and a real daemon."""

from contextlib import ExitStack, contextmanager

import pytest

from evictd_worker.host_memory import read_host_memory
from tests.support.cgroups import container
from tests.support.daemon import Daemon
from tests.support.puppet import Puppet
from tests.support.waiting import wait_until

MIB = 2**20
LIMIT = 400 * MIB
ROWS = 100_000


@contextmanager
def pod(*flags, row_bytes, **options):
    """A trainer with 100,000 rows, and a neighbour under the same limit."""
    with (
        Daemon("--memory-target", "1GiB", *flags) as daemon,
        container(LIMIT) as cgroup,
        Puppet(cgroup) as trainer,
        Puppet(cgroup) as neighbour,
    ):
        trainer.start(daemon.address, {"t": ROWS}, row_bytes=row_bytes, **options)
        yield daemon, trainer, neighbour


def await_pressure(daemon, state, each_time=lambda: None):
    wait_until(lambda: [each_time(), daemon.status().hosts[0].pressure][1] == state, f"the state {state!r}")


def train_for_reports(daemon, trainer, count):
    last = daemon.metric("evictd_reports_total") + count
    wait_until(lambda: trainer.step() and daemon.metric("evictd_reports_total") >= last, f"{count} reports")


@pytest.mark.parametrize("cause", ["footprint", "neighbour"])
def test_no_cut_is_made_that_cannot_cure(cause):
    footprint = int(0.86 * LIMIT) * (cause == "footprint")
    with pod("--pressure-grace", "1s", row_bytes=20, footprint=footprint) as (daemon, trainer, neighbour):
        if cause == "neighbour":
            neighbour.leave_free(LIMIT * 4 // 100)
        await_pressure(daemon, "incurable", trainer.step)
        wait_until(lambda: trainer.allowance() == 20 * ROWS, "growth to stop")
        assert [trainer.step(t=100) for _ in range(100)][-1] == {"t": ROWS}
        assert daemon.history() == []
        assert daemon.metric("evictd_hosts_under_pressure", state="incurable") == 1
        assert "no cut can cure that" in daemon.status().warnings[0]
        if cause == "neighbour":
            neighbour.leave_free(None)
            wait_until(lambda: trainer.step(t=1)["t"] > ROWS, "growth to go on")


def test_a_dip_within_the_grace_period_costs_no_row():
    with pod("--pressure-grace", "1m", row_bytes=1000) as (daemon, trainer, neighbour):
        neighbour.leave_free(8 * MIB)
        await_pressure(daemon, "waiting", trainer.step)
        neighbour.leave_free(None)
        await_pressure(daemon, "", trainer.step)
        assert (trainer.step(), daemon.history()) == ({"t": ROWS}, [])


@pytest.mark.parametrize("noticed", [True, False], ids=["withdrawn", "declined"])
def test_a_long_dip_between_two_steps_costs_no_row(noticed):
    with pod("--pressure-grace", "1s", row_bytes=1000) as (daemon, trainer, _):
        trainer.leave_free(8 * MIB)  # as a checkpoint might
        await_pressure(daemon, "cutting")
        wait_until(lambda: daemon.metric("evictd_commands_total"), "the command")
        trainer.leave_free(None)
        if noticed:
            await_pressure(daemon, "")
        wait_until(lambda: trainer.step() and daemon.events("outcome"), "the answer")
        assert trainer.step() == {"t": ROWS}
        assert [(d.reasons, d.state) for d in daemon.history()] == [(["host_pressure"], "withdrawn")]
        assert not daemon.events("eviction_fell_short")


def test_a_copy_that_outlasts_the_grace_period_while_training_goes_on_costs_no_row():
    with pod("--pressure-grace", "200ms", row_bytes=1000) as (daemon, trainer, neighbour):
        neighbour.leave_free(1000 * ROWS + 10 * MIB)
        train_for_reports(daemon, trainer, 2)
        for staged in (False, True):
            trainer.begin_saving(staged)
            await_pressure(daemon, "waiting", trainer.step)
            train_for_reports(daemon, trainer, 3)
            assert "a checkpoint holds a copy" in daemon.status().warnings[0]
            trainer.end_saving()
            await_pressure(daemon, "", trainer.step)
        assert (trainer.step(), daemon.history()) == ({"t": ROWS}, [])
        neighbour.leave_free(10 * MIB)  # the same shortfall, with no copy to explain it
        wait_until(lambda: trainer.step()["t"] < ROWS, "a cut")


def test_a_neighbour_that_takes_whatever_is_freed_gets_half_at_most():
    with pod("--pressure-grace", "200ms", row_bytes=1000) as (daemon, trainer, neighbour):
        rows = [0]

        def leak():
            if (held := trainer.step()["t"]) != rows[-1]:
                rows.append(held)
                neighbour.leave_free(10 * MIB)

        await_pressure(daemon, "incurable", leak)
        assert len(rows) > 3
        assert ROWS // 2 <= rows[-1] < 0.7 * ROWS


def test_pods_with_the_name_of_their_node_are_hosts_of_their_own():
    with Daemon("--memory-target", "1GiB") as daemon, ExitStack() as stack:
        pods = [stack.enter_context(Puppet(stack.enter_context(container(100 * MIB)))) for _ in range(4)]
        for rank, one in enumerate(pods):
            one.start(
                daemon.address, {"t": 28 * 1024}, row_bytes=1024, rank=rank, world_size=4, start_timeout=0
            )
        wait_until(lambda: all(one.step() and one.allowance() for one in pods), "all allowances")
        hosts = daemon.status().hosts
        assert [(host.ranks, host.pressure) for host in hosts] == [(1, "")] * 4
        assert len({sample.labels["host"] for sample in daemon.samples() if "host" in sample.labels}) == 4
        assert [one.step() for one in pods] == [{"t": 28 * 1024}] * 4
        assert daemon.history() == []


def test_pods_without_limits_on_one_node_count_it_once():
    with Daemon("--memory-target", "auto") as daemon, ExitStack() as stack:
        for rank in range(4):
            options = {"rank": rank, "world_size": 4, "host": f"pod{rank}", "start_timeout": 0}
            stack.enter_context(Puppet()).start(daemon.address, {"t": 0}, **options)
        wait_until(lambda: daemon.status().ranks["live"] == 4, "all ranks")
        status = daemon.status()
        assert status.memory_target == int(0.85 * read_host_memory().total)
        assert ([host.ranks for host in status.hosts], status.workers[3].host) == ([4], "pod3")
