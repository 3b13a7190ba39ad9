"""The launch script, with the real torchrun and a stand-in for srun."""

import json
import re
import socket
import subprocess
import sys

import pytest

from tests.deploy.local import DEPLOY, get
from tests.deploy.prometheus import promtool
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

    submit.folder, submit.targets = submitted / "evictd-7", submitted / "evictd-targets"
    return submit


def test_two_jobs_that_start_together_share_a_node_and_each_daemon_ends_with_its_job(site, sbatch):
    trainer = site.folder / "trainer.py"
    trainer.write_text(TRAINER)
    nodes, jobs = {"7": 2, "8": 1}, {}
    for job_id, count in nodes.items():
        slurm = {"SLURM_JOB_ID": job_id, "SLURM_JOB_NUM_NODES": str(count), "EVICTD_MEMORY_TARGET": "1MB"}
        jobs[job_id] = sbatch("--no-python", sys.executable, trainer, site.folder / f"end {job_id}", **slurm)
    for job_id, job in jobs.items():
        job.wait_for(lambda job=job, count=nodes[job_id]: job.output.count("evicted") == count, "evictions")

    scraping = {"job_name": "slurm", "file_sd_configs": [{"files": [f"{sbatch.targets}/*.json"]}]}
    (site.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scraping]}))
    site.run([promtool(), "check", "config", "prometheus.yml"])  # which reads the targets' files too
    for job_id, job in jobs.items():
        folder, target_file = sbatch.folder.with_name(f"evictd-{job_id}"), sbatch.targets / f"{job_id}.json"
        commands = 'source "$0" && evictd pause >/dev/null && evictd status --json'
        status = json.loads(site.run(["bash", "-c", commands, folder / "operator.env"]))
        assert (status["job"], status["overrides"]["paused"]) == (f"slurm-{job_id}", True)
        assert [worker["rank"] for worker in status["workers"]] == list(range(nodes[job_id]))
        assert job.listening() == {"127.0.0.1"}
        (target,) = json.loads(target_file.read_text())
        assert target["labels"] == {"app": "evictd", "job": f"slurm-{job_id}"}
        assert f'evictd_workers{{state="live"}} {nodes[job_id]}.0' in get(
            f"http://{target['targets'][0]}/metrics"
        )

        (site.folder / f"end {job_id}").touch()
        assert job.finish() == 0, job.output
        assert not job.family()
        assert '"stopping"' in (folder / "evictd.log").read_text()
        assert not (folder / "credentials").exists()
        assert not target_file.exists()


@pytest.mark.parametrize(("taken", "slot"), [(None, 0), (29500, 1)])
def test_a_job_has_the_usual_ports_unless_one_of_them_is_taken(site, sbatch, taken, slot):
    site.install("torchrun", "bash", "-c", 'echo "$EVICTD_ADDRESS $*"', "torchrun")
    with socket.create_server(("127.0.0.1", site.port("head", taken) if taken else 0)):
        job = sbatch("trainer.py", EVICTD_MEMORY_TARGET="1MB")
        assert job.finish() == 0, job.output
    grpc, master = (site.port("head", port) + slot for port in (7451, 29500))
    assert re.search(f"127.0.0.1:{grpc} .*--master-port={master} ", job.output)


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
    scripts = [
        DEPLOY / "make-credentials.sh",
        DEPLOY / "slurm/train.sbatch",
        DEPLOY / "helm/write-kustomize.sh",
    ]
    checked = subprocess.run([program("shellcheck"), *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
