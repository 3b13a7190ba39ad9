"""The examples, as their docstrings say to run them."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.daemon import Daemon
from tests.support.programs import ROOT


@pytest.mark.parametrize("example", ["torchrec_dlrm.py", "ddp.py"])
def test_it_learns_under_torchrun_within_the_budget(example):
    path = ROOT / "examples" / example
    target = re.search(r"--memory-target (\w+)", path.read_text())[1]
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with Daemon("--memory-target", target) as daemon:
        run = subprocess.run(
            [sys.executable, *launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", path],
            env=os.environ | {"EVICTD_ADDRESS": daemon.address, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert run.returncode == 0, run.stderr
        status = daemon.status()

    assert float(re.search(r"step 200: loss ([\d.]+)", run.stdout)[1]) < 0.6, "a coin toss scores 0.69"
    assert set(status.tables) == {"user", "item"}
    assert all(table.evicted > 0 for table in status.tables.values())
    assert 0 < status.peak_bytes <= status.ceiling
