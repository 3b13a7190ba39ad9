"""The examples, as their docstrings say to run them."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.daemon import Daemon
from tests.support.programs import ROOT


def target_of(path):
    return re.search(r"--memory-target (\w+)", path.read_text())[1]


def torchrun(daemon, ranks, *command, cwd=None):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return subprocess.run(
        [sys.executable, *launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *command],
        env=os.environ | {"EVICTD_ADDRESS": daemon.address, "GLOO_SOCKET_IFNAME": "lo"},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize("example", ["torchrec_dlrm.py", "ddp.py"])
def test_it_learns_under_torchrun_within_the_budget(example):
    path = ROOT / "examples" / example
    with Daemon("--memory-target", target_of(path)) as daemon:
        run = torchrun(daemon, 2, path)
        assert run.returncode == 0, run.stderr
        status = daemon.status()

    assert float(re.search(r"step 200: loss ([\d.]+)", run.stdout)[1]) < 0.6, "a coin toss scores 0.69"
    assert set(status.tables) == {"user", "item"}
    assert all(table.evicted > 0 for table in status.tables.values())
    assert 0 < status.peak_bytes <= status.ceiling


def test_two_towers_outlive_a_kill_in_a_save_and_a_server_scores_as_they_do(tmp_path):
    train, serve = (ROOT / "examples/two_towers" / name for name in ("train.py", "serve.py"))
    checkpoint = tmp_path / "run/checkpoint"
    server = subprocess.Popen([sys.executable, serve, "run"], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    try:
        with Daemon("--memory-target", target_of(train)) as daemon:
            killed = torchrun(daemon, 2, train, "run", "--crash-at=80", cwd=tmp_path)
            assert "SIGKILL" in killed.stderr, killed.stderr
            with_debris = len(list(checkpoint.iterdir()))
            resumed = torchrun(daemon, 3, train, "run", cwd=tmp_path)
            assert resumed.returncode == 0, resumed.stderr
            status = daemon.status()
    finally:
        server.kill()
        loads = server.communicate()[0].splitlines()

    exports = re.findall(r"step (\d+): export (\d+); .* differ by (\S+)", killed.stdout + resumed.stdout)
    steps, numbers, gaps = (list(map(float, column)) for column in zip(*exports, strict=True))
    assert steps == [*range(5, 81, 5), *range(45, 101, 5)]
    assert numbers == list(range(len(loads)))
    assert set(gaps) == {0}
    assert [number for number, line in enumerate(loads) if "full=True" in line] == [0, 16]
    assert any("evicted=0" not in line for line in loads)
    assert len(list(checkpoint.iterdir())) < with_debris
    assert float(re.search(r"a loss of ([\d.]+)", resumed.stdout)[1]) < 0.6, "a coin toss scores 0.69"
    assert 0 < status.peak_bytes <= status.ceiling
