"""The launch script, with the real torchrun and a stand-in for srun."""

import json
import re
import subprocess
import sys

import pytest

from tests.deploy.local import DEPLOY
from tests.support.programs import ROOT, program

SRUN = """
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
    SLURM_NODEID=$node "$@" &
    nodes+=($!)
done
for node in "${nodes[@]}"; do wait "$node" || exit; done
"""

TRAINER = """
import os, pathlib, sys
from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.waiting import wait_until

store = CountingStore("tbe", [spec("user")])
assert (os.environ["EVICTD_REQUIRED"], os.environ["EVICTD_START_TIMEOUT"]) == ("1", "120")
with Agent([store]) as agent:
    wait_until(lambda: store.add({"user": 50}) or agent.step() or store.evictions, "an eviction", 120)
    print("evicted", flush=True)
    wait_until(pathlib.Path(sys.argv[1]).exists, "the end", 120)
"""


@pytest.fixture
def sbatch(site):
    program("openssl", "install OpenSSL")
    (site.folder / "srun.sh").write_text(SRUN)
    site.install("srun", "bash", site.folder / "srun.sh")
    script = (DEPLOY / "slurm/train.sbatch").read_text()
    assert "--listen=0.0.0.0:" in script, "the other nodes must reach it"
    script = re.sub(r"\b(7451|9451|29500)\b", lambda port: str(site.port("head", port[0])), script)
    (site.folder / "slurm_script").write_text(script.replace("0.0.0.0", "127.0.0.1"))
    submitted = site.folder / "a shared folder"
    submitted.mkdir()
    (submitted / "deploy").symlink_to(DEPLOY)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "127.0.0.1"}
    slurm |= {"SLURM_SUBMIT_DIR": str(submitted), "PYTHONPATH": str(ROOT)}

    def submit(*arguments, **environment):
        return site.start(["bash", site.folder / "slurm_script", *arguments], slurm | environment)

    submit.folder = submitted / "evictd-7"
    return submit


def test_two_nodes_train_under_one_daemon_which_ends_with_the_job(site, sbatch):
    trainer, end = site.folder / "trainer.py", site.folder / "the end"
    trainer.write_text(TRAINER)
    job = sbatch("--no-python", sys.executable, trainer, end, EVICTD_MEMORY_TARGET="1MB")
    job.wait_for(lambda: job.output.count("evicted") == 2, "an eviction on each node")

    commands = 'source "$0" && evictd pause >/dev/null && evictd status --json'
    status = json.loads(site.run(["bash", "-c", commands, sbatch.folder / "operator.env"]))
    assert (status["job"], status["overrides"]["paused"]) == ("slurm-7", True)
    assert [worker["rank"] for worker in status["workers"]] == [0, 1]
    assert job.listening() == {"127.0.0.1"}

    end.touch()
    assert job.finish() == 0, job.output
    assert not job.family()
    assert '"stopping"' in (sbatch.folder / "evictd.log").read_text()
    assert not (sbatch.folder / "credentials").exists()


def test_a_daemon_that_cannot_start_fails_the_job_with_its_reason(sbatch):
    job = sbatch("trainer.py", EVICTD_MEMORY_TARGET="plenty")
    assert job.finish() == 1
    assert "EVICTD_MEMORY_TARGET" in job.output
    assert not (sbatch.folder / "credentials").exists()


def test_credentials_are_private_and_never_overwritten(site):
    program("openssl", "install OpenSSL")
    command = [DEPLOY / "make-credentials.sh", site.folder / "credentials"]
    assert site.start([*command, "evictd:7451"]).finish() == 2
    site.run([*command, "evictd"])
    files = {file: file.read_bytes() for file in (site.folder / "credentials").iterdir()}
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert site.start([*command, "evictd"]).finish() == 1
    assert files == {file: file.read_bytes() for file in files}


def test_the_scripts_pass_shellcheck():
    scripts = [DEPLOY / "make-credentials.sh", DEPLOY / "slurm/train.sbatch"]
    checked = subprocess.run([program("shellcheck"), *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
