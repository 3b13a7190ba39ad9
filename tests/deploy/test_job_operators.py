"""The examples for PyTorchJob and JobSet. The tests play each operator's part, and the rest is real."""

import json
import re
import shlex
from copy import deepcopy

import pytest
import yaml
from torch.distributed.run import config_from_args, parse_args

from tests.deploy.cluster import LocalPod, containers
from tests.deploy.helm import EXAMPLES
from tests.support.programs import ROOT

pytestmark = pytest.mark.xdist_group("kubernetes")

NAMESPACE = "operators"
TEXTS = {name: (EXAMPLES / f"{name}.yaml").read_text() for name in ("pytorchjob", "jobset")}


def made_by_the_training_operator(job):
    """A pod for each replica, which is told of the others in torchrun's PET_ variables."""
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    nodes = [(role, index) for role in ("Master", "Worker") for index in range(roles[role]["replicas"])]
    for rank, (role, index) in enumerate(nodes):
        pod = deepcopy(roles[role]["template"]) | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["name"] = f"{name}-{role.lower()}-{index}"
        pod["spec"]["restartPolicy"] = roles[role]["restartPolicy"]
        told = {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": 23456, "NODE_RANK": rank}
        told |= {"NNODES": len(nodes), "NPROC_PER_NODE": job["spec"]["nprocPerNode"]}
        (container,) = (
            container for container in pod["spec"]["containers"] if container["name"] == "pytorch"
        )
        container["env"] += [{"name": f"PET_{key}", "value": str(value)} for key, value in told.items()]
        yield pod


def made_by_jobset(jobset):
    """A Job whose pods have the JobSet's name as their subdomain."""
    name, (replicated,) = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    job = deepcopy(replicated["template"]) | {"apiVersion": "batch/v1", "kind": "Job"}
    job["spec"]["template"]["spec"]["subdomain"] = name
    yield job | {"metadata": {"name": f"{name}-{replicated['name']}-0"}}


@pytest.fixture(scope="module")
def space(cluster, cluster_helm):
    (install,) = {re.search(r"#   helm (install .*)", text)[1] for text in TEXTS.values()}
    verb, release, chart, *flags = shlex.split(install)
    cluster.create_namespace(NAMESPACE)
    cluster_helm.run(verb, release, ROOT / chart, *flags, "--namespace", NAMESPACE)
    objects = [
        *made_by_the_training_operator(yaml.safe_load(TEXTS["pytorchjob"])),
        *made_by_jobset(yaml.safe_load(TEXTS["jobset"])),
    ]
    cluster.apply(NAMESPACE, yaml.safe_dump_all(objects))
    return cluster.read(NAMESPACE, 5)


def pods_of(space, example):
    return [pod for pod in space.pods("trainers") if ("subdomain" in pod["spec"]) == (example == "jobset")]


def test_the_trainers_of_both_are_let_in_by_the_releases_coordinator(space, site):
    site.names, coordinator = space.dns(), space.get("Pod", "ranker-evictd-0")
    LocalPod(site, space, coordinator).start("evictd")
    assert all(space.allows(pod, coordinator, 7451) for pod in space.pods("trainers"))
    for example in TEXTS:
        pod = pods_of(space, example)[-1]
        (spec,) = containers(pod)
        assert {"name": "EVICTD_REQUIRED", "value": "1"} in spec["env"]
        trainer = LocalPod(site, space, pod).container(spec["name"])
        assert json.loads(trainer.run("evictd", "status", "--json"))["memory_target"] == 4 * 2**20


@pytest.mark.parametrize("example", TEXTS)
def test_torchrun_gives_each_node_a_rank_and_meets_at_the_first(space, site, monkeypatch, example):
    pods, seen = pods_of(space, example), []
    for pod in pods:
        local, (spec,) = LocalPod(site, space, pod), containers(pod)
        for variable, value in local.environment(spec["name"]).items():
            monkeypatch.setenv(variable, value)
        config, _, arguments = config_from_args(parse_args(local.command(spec["name"])[1:]))
        assert local.container(spec["name"]).path(arguments[-1]).is_file()
        seen.append((config.rdzv_configs["rank"], config.max_nodes, config.rdzv_endpoint.partition(":")[0]))

    first = pods[0]["spec"]
    host = f"{first['hostname']}.{first['subdomain']}" if example == "jobset" else pods[0]["metadata"]["name"]
    assert seen == [(0, 2, host), (1, 2, host)]
