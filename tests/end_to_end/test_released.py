"""Released workers and daemons work with new ones, and what they stored still opens."""

import pytest

from tests.support.daemon import Daemon
from tests.support.puppet import Puppet
from tests.support.released import released_environment
from tests.support.waiting import wait_until


@pytest.mark.parametrize("daemon_is", ["released", "new"])
def test_old_and_new_workers_share_a_job_under_either_daemon(daemon_is):
    old = released_environment()
    with (
        Daemon("--memory-target", "1000000", env=old if daemon_is == "released" else None) as daemon,
        Puppet(env=old) as released,
        Puppet() as new,
    ):
        released.start(daemon.address, {"t": 0}, rank=0, world_size=2, start_timeout=0)
        new.start(daemon.address, {"t": 0}, rank=1, world_size=2)
        wait_until(released.allowance, "the first allowance")
        assert daemon.status().reached == (daemon_is == "new"), "only the new daemon has this field"

        def trained_until(reason, rank=""):
            assert sum(trainer.step(t=100)["t"] for trainer in (released, new)) <= 11_000 + 100
            return any(
                d.reasons == [reason] and d.state == "done" and rank in d.cause for d in daemon.history()
            )

        wait_until(lambda: trained_until("memory"), "a round")
        daemon.run("pause")
        for rank in ("rank 0", "rank 1"):
            wait_until(lambda rank=rank: trained_until("local", rank), f"{rank} to make room")
        assert not daemon.events("refused")


def test_a_released_worker_lets_a_withdrawn_command_go():
    with Daemon("--memory-target", "1000000") as daemon, Puppet(env=released_environment()) as trainer:
        trainer.start(daemon.address, {"t": 9000})
        daemon.run("set-target", "100000")
        wait_until(lambda: daemon.metric("evictd_commands_total") == 1, "the command")
        daemon.run("set-target", "2000000")
        wait_until(lambda: trainer.allowance() == 2_200_000, "the grant that follows the withdrawal")
        wait_until(lambda: trainer.step() and daemon.events("outcome"), "the answer")
        assert (trainer.step(), daemon.history()[0].state) == ({"t": 9000}, "withdrawn")


def test_a_released_state_file_and_config_open(tmp_path):
    (config := tmp_path / "evictd.toml").write_text(
        'version = 1\nmemory_target = "1MiB"\nstate_file = "state"'
    )
    with Daemon("--config", config, env=released_environment()) as daemon:
        daemon.run("set-target", "2MiB")
        daemon.run("pause")
        assert "too old for --ceiling" in daemon.run("set-target", "3MiB", "--ceiling", "4MiB").stderr
    with Daemon("--config", config) as daemon:
        assert (daemon.status().memory_target, daemon.status().overrides.paused) == (2**21, True)
