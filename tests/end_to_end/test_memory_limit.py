"""Under the kernel's own memory limit, the run that dies without evictd finishes with it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.programs import missing

ROOM = 200 * 2**20
TRAINER = """
import contextlib, os, pathlib, sys, torch
from evictd_worker import Agent, DynamicTBE, Table

torch.set_num_threads(1)
tbe = DynamicTBE("tbe", [Table("t", dim=256)])

def train(step):
    tbe({"t": torch.arange(step * 1000, (step + 1) * 1000)})["t"].sum().backward()

train(0)
pathlib.Path(sys.argv[1], "cgroup.procs").write_text(str(os.getpid()))  # only what it takes from here on counts
with Agent([tbe], sys.argv[2]) if sys.argv[2:] else contextlib.nullcontext() as agent:
    for step in range(1, 600):
        train(step)
        if agent:
            agent.step()
print(tbe.nbytes)
"""


@pytest.fixture
def container():
    """A cgroup of this test's own, below the one that the test runs in."""
    own = (
        dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        if sys.platform == "linux"
        else {}
    )
    if "memory" in own:
        parent, limits = (
            f"/sys/fs/cgroup/memory{own['memory']}",
            {"memory.limit_in_bytes": ROOM, "memory.swappiness": 0},
        )
    else:
        parent, limits = f"/sys/fs/cgroup{own.get('', '')}", {"memory.max": ROOM, "memory.swap.max": 0}
    group = Path(parent, f"evictd-test-{os.getpid()}")
    try:
        try:
            group.mkdir()
            for name, value in limits.items():
                (group / name).write_text(str(value))
        except OSError as error:
            missing(
                f"a cgroup with a memory limit ({error})",
                "run as root on Linux, or delegate the memory controller",
            )
        yield group
    finally:
        if group.exists():
            group.rmdir()


def test_host_pressure_saves_a_run_that_is_far_under_its_target(container):
    def train(*address):
        return subprocess.run(
            [sys.executable, "-c", TRAINER, container, *address], capture_output=True, text=True, timeout=240
        )

    assert train().returncode == -signal.SIGKILL
    # The default 5% of so small a limit is less than a few steps' own tensors.
    with Daemon("--memory-target", "100GiB", "--min-free", "15%") as daemon:
        finished = train(daemon.address)
        assert (finished.returncode, finished.stderr) == (0, "")
        assert ROOM / 4 < int(finished.stdout) < ROOM
        assert daemon.metric("evictd_triggers_total", reason="host_pressure") > 0
        assert daemon.metric("evictd_triggers_total", reason="memory") == 0
