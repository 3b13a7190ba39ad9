"""Real processes, killed and stopped in mid-training."""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.daemon import Daemon
from tests.support.relay import Relay
from tests.support.trainer import Trainer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("faults")
TARGET, CEILING = 500_000, 550_000
ONE_STEP = 50 * 100
CONTROL_IS_BACK = 5


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as stack:
        state = tmp_path_factory.mktemp("faults") / "state.json"
        daemon = stack.enter_context(Daemon("--memory-target", TARGET, "--state-file", state))
        relay = stack.enter_context(Relay(daemon.address))
        trainers = [
            stack.enter_context(Trainer(address, rank, 2))
            for rank, address in enumerate((daemon.address, relay.address))
        ]
        yield SimpleNamespace(daemon=daemon, relay=relay, trainers=trainers, stack=stack)


@pytest.fixture
def job(running):
    """A job under control before the test, and never over its ceiling by the end of it."""
    for trainer in running.trainers:
        trainer.wait_for_evictions(1)
    wait_until(lambda: running.daemon.status().ranks["live"] == 2, "both ranks")
    yield running
    # At one rank's peak, the other held at least what its next line shows, less one step's new rows.
    first, second = ([*trainer.steps] for trainer in running.trainers)
    held, worst = [None, None], 0
    for _, rank, step in sorted(
        ((s["time"], r, s) for r, steps in enumerate((first, second)) for s in steps), key=lambda e: -e[0]
    ):
        worst = max(worst, step["peak"] + (held[1 - rank] or 0) - ONE_STEP)
        held[rank] = step["bytes"]
    assert TARGET * 0.9 < worst <= CEILING


def control_returns(job):
    began = time.monotonic()
    wait_until(lambda: job.daemon.status().ranks["live"] == 2, "both ranks")
    assert time.monotonic() - began < CONTROL_IS_BACK
    known = {decision.id for decision in job.daemon.history()}
    wait_until(
        lambda: any(
            d.id not in known and d.reasons == ["memory"] and d.state == "done" for d in job.daemon.history()
        ),
        "a commanded eviction",
    )


def learns_alone(trainer):
    trainer.wait_for(lambda step: not step["connected"], "the worker to notice")
    trainer.wait_for_evictions(3)


def test_the_daemon_is_killed(job):
    job.daemon.kill()
    for trainer in job.trainers:
        learns_alone(trainer)
    job.daemon.start()
    control_returns(job)


def test_the_daemon_is_stopped(job):
    job.daemon.process.send_signal(signal.SIGSTOP)
    for trainer in job.trainers:
        learns_alone(trainer)
    job.daemon.process.send_signal(signal.SIGCONT)
    control_returns(job)


def test_a_connection_goes_silent(job):
    job.relay.hold()
    learns_alone(job.trainers[1])
    wait_until(lambda: job.daemon.status().workers[1].state == "silent", "the daemon to notice")
    job.trainers[0].wait_for_evictions(2)
    job.relay.resume()
    control_returns(job)


def test_a_worker_is_stopped(job):
    job.trainers[0].process.send_signal(signal.SIGSTOP)
    wait_until(lambda: job.daemon.status().workers[0].state == "silent", "the daemon to notice")
    job.trainers[1].wait_for_evictions(2)
    job.trainers[0].process.send_signal(signal.SIGCONT)
    control_returns(job)


def test_a_worker_is_killed_and_replaced(job):
    job.trainers[0].process.kill()
    wait_until(lambda: job.daemon.status().workers[0].state == "silent", "the daemon to notice")
    allowance = job.daemon.status().workers[0].allowance_bytes
    job.trainers[1].wait_for_evictions(2)
    assert job.daemon.status().workers[0].allowance_bytes == allowance

    dead, job.trainers[0] = job.trainers[0], job.stack.enter_context(Trainer(job.daemon.address, 0, 2))
    job.trainers[0].wait_for(lambda step: step["connected"], "the replacement")
    job.trainers[0].steps[:0] = dead.steps
    control_returns(job)
    assert job.daemon.events("worker_replaced")
