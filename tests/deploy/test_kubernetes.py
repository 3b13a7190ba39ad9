import json
import re
import shutil
import sys
from importlib.metadata import version

import pytest
import yaml

from evictd.config import load_config
from evictd_core.spill import MOST_DISK_USE
from evictd_core.units import parse_size
from tests.deploy.cluster import LocalPod, containers, selects
from tests.deploy.local import DEPLOY, get
from tests.deploy.prometheus import Prometheus

pytestmark = pytest.mark.xdist_group("kubernetes")

SCRAPE_CONFIG = DEPLOY / "prometheus/kubernetes.yml"


@pytest.fixture(scope="module")
def deployed(cluster):
    """The objects of both examples, as a real control plane stores them."""
    copy = cluster.site.folder / "kubernetes"
    shutil.copytree(DEPLOY / "kubernetes", copy, ignore=shutil.ignore_patterns("credentials"))
    cluster.site.run([DEPLOY / "make-credentials.sh", copy / "multi-node/credentials", "evictd"])
    return {
        "sidecar": cluster.deploy("sidecar", copy / "sidecar", pods=1),
        "multi-node": cluster.deploy("multi-node", copy / "multi-node", pods=3),
    }


def status(container):
    return json.loads(container.run("evictd", "status", "--json"))


def exported(pod, sample):
    return re.search(f"^{sample}$", get(f"http://{pod.address('evictd', 'evictd-metrics')}/metrics"), re.M)


def has_evicted(pod):
    return exported(pod, r"evictd_evicted_bytes_total\S+ [1-9]\S*")


def test_every_container_is_bounded_read_only_and_of_this_version(deployed):
    found = [spec for space in deployed.values() for pod in space.all("Pod") for spec in containers(pod)]
    assert len(found) == 5
    for spec in found:
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        assert spec["resources"]["requests"].keys() - {"ephemeral-storage"} == {"cpu", "memory"}
        assert spec["resources"]["limits"]["memory"]
        assert spec["image"].endswith(f":{version('evictd')}")
        for mount in spec["volumeMounts"]:
            assert mount.get("readOnly", False) == (
                mount["mountPath"] not in ("/tmp", "/var/lib/evictd", "/var/spill")
            )
            assert "subPath" not in mount


def test_the_spill_volume_holds_the_files_of_the_whole_disk_target(deployed):
    for example, space in deployed.items():
        target = load_config(DEPLOY / "kubernetes" / example / "evictd.toml").disk_target
        volumes = [v for pod in space.all("Pod") for v in pod["spec"]["volumes"] if v["name"] == "spill"]
        assert min(parse_size(v["emptyDir"]["sizeLimit"]) for v in volumes) > MOST_DISK_USE * target


def test_a_changed_config_keeps_its_name_and_so_reaches_the_running_pod(deployed):
    names = [item["metadata"]["name"] for space in deployed.values() for item in space.all("ConfigMap")]
    assert names == ["train-evictd", "evictd"]


def test_the_coordinators_selector_is_the_released_one_since_it_cannot_be_changed(cluster, deployed):
    applied = json.loads(cluster.kubectl("get", "statefulset/evictd", "--namespace=multi-node", "-o", "json"))
    assert applied["spec"]["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": "evictd",
        "app.kubernetes.io/instance": "multi-node-example",
        "app.kubernetes.io/part-of": "evictd",
    }


def test_the_sidecar_serves_its_trainers_and_outlives_a_restart(deployed, site):
    (spec,) = deployed["sidecar"].all("Pod")
    assert [(c["name"], c["restartPolicy"]) for c in spec["spec"]["initContainers"]] == [("evictd", "Always")]
    pod = LocalPod(site, deployed["sidecar"], spec)
    daemon = pod.start("evictd")
    trainer = pod.start("trainer")
    trainer.wait_for(lambda: exported(pod, r"evictd_disk_file_bytes [1-9]\S*"), "rows on disk")
    assert any(pod.container("trainer").path("/var/spill").glob("evictd-spill-*"))

    pod.container("evictd").run("evictd", "set-target", "6MiB")
    daemon.kill()
    daemon = pod.start("evictd")
    trainer.wait_for(lambda: exported(pod, r'evictd_workers\{state="live"\} 2.0'), "both ranks to return")
    assert status(pod.container("trainer"))["memory_target"] == 6 * 2**20

    trainer.terminate()
    daemon.wait_for(lambda: exported(pod, r'evictd_workers\{state="left"\} 2.0'), "both goodbyes")
    assert daemon.terminate() == 0


def test_all_nodes_reach_one_coordinator_over_tls(deployed, site):
    space = deployed["multi-node"]
    site.names = space.dns()
    coordinator = LocalPod(site, space, space.get("Pod", "evictd-0"))
    daemon = coordinator.start("evictd")
    nodes = [LocalPod(site, space, pod) for pod in space.pods("trainers")]
    trainers = [node.start("trainer") for node in nodes]
    trainers[0].wait_for(lambda: has_evicted(coordinator), "an eviction")

    shell = coordinator.container("evictd")
    assert [(w["rank"], w["state"]) for w in status(shell)["workers"]] == [(0, "live"), (1, "live")]
    assert "Paused" in shell.run("evictd", "pause")
    refused = nodes[0].container("trainer").start(["evictd", "resume"])
    assert refused.finish() != 0
    assert "operator's token" in refused.output

    shell.path("/etc/evictd/evictd.toml").write_text('memory_target = "16MiB"\n')
    daemon.wait_for(lambda: "config_reloaded" in daemon.output, "the new config")
    assert status(shell)["memory_target"] == 16 * 2**20


@pytest.mark.parametrize(("example", "least_seconds"), [("sidecar", 60), ("multi-node", 300)])
def test_trainers_require_a_budget_and_wait_long_enough_for_it(deployed, example, least_seconds):
    trainers = [c for pod in deployed[example].all("Pod") for c in containers(pod) if c["name"] == "trainer"]
    assert trainers
    for trainer in trainers:
        variables = {entry["name"]: entry.get("value") for entry in trainer["env"]}
        assert variables["EVICTD_REQUIRED"] == "1"
        assert float(variables["EVICTD_START_TIMEOUT"]) >= least_seconds


def test_a_trainer_with_a_stale_token_fails_with_the_cause(deployed, site):
    space = deployed["multi-node"]
    site.names = space.dns()
    LocalPod(site, space, space.get("Pod", "evictd-0")).start("evictd")
    container = LocalPod(site, space, space.pods("trainers")[0]).container("trainer")
    container.path("/run/evictd/client/token").write_text("stale")
    trainer = container.start([sys.executable, "-c", "import evictd_worker; evictd_worker.Agent([])"])
    assert trainer.finish() == 1
    assert re.search("evictd is required.* the token is wrong", trainer.output)


def test_the_certificate_names_the_service_that_trainers_dial(deployed, site):
    space = deployed["multi-node"]
    spec = space.pods("trainers")[0]
    variables = {entry["name"]: entry.get("value") for entry in containers(spec)[0]["env"]}
    host, port = variables["EVICTD_ADDRESS"].split(":")
    assert [entry["port"] for entry in space.get("Service", host)["spec"]["ports"]] == [int(port)]

    pod = LocalPod(site, space, space.get("Pod", "evictd-0"))
    pod.start("evictd")
    authority = LocalPod(site, space, spec).container("trainer").path(variables["EVICTD_TLS_CA"])
    site.names = space.dns()
    assert host in site.names_in_certificate(host, port, authority)


def test_trainers_get_neither_the_key_nor_the_operators_token(deployed):
    space = deployed["multi-node"]
    volumes = space.pods("trainers")[0]["spec"]["volumes"]
    secrets = [
        space.get("Secret", volume["secret"]["secretName"]) for volume in volumes if "secret" in volume
    ]
    assert {name for secret in secrets for name in secret["data"]} == {"ca.crt", "token"}


def test_network_policies_let_in_only_trainers_and_scrapes(deployed):
    space = deployed["multi-node"]
    coordinator, (first, second) = space.get("Pod", "evictd-0"), space.pods("trainers")
    stranger = {"metadata": {"labels": {"app.kubernetes.io/name": "trainers"}}}
    sources = {"trainer": second, "stranger": stranger, "monitoring": "monitoring", "elsewhere": "elsewhere"}

    def let_in(space, pod, port):
        return [name for name, source in sources.items() if space.allows(source, pod, port)]

    assert let_in(space, coordinator, 7451) == ["trainer"]
    assert let_in(space, coordinator, 9451) == ["monitoring"]
    assert let_in(space, first, 29500) == ["trainer"]
    (pod,) = deployed["sidecar"].all("Pod")
    assert let_in(deployed["sidecar"], pod, 9451) == ["monitoring"]
    assert let_in(deployed["sidecar"], pod, 7451) == let_in(deployed["sidecar"], pod, 29500) == []


def discovered(pod, spec, port, address, phase):
    """A target as Prometheus's pod discovery gives it. Debian's build has no discovery of its own."""
    meta = {
        f"pod_label_{re.sub(r'[^a-z]', '_', key)}": text for key, text in pod["metadata"]["labels"].items()
    }
    meta |= {"namespace": pod["metadata"]["namespace"], "pod_name": pod["metadata"]["name"]}
    meta |= {"pod_phase": phase, "pod_container_name": spec["name"], "pod_container_port_name": port["name"]}
    return {"targets": [address], "labels": {f"__meta_kubernetes_{key}": text for key, text in meta.items()}}


def test_the_scrape_config_finds_each_running_coordinator(deployed, site):
    config = yaml.safe_load(SCRAPE_CONFIG.read_text())
    (job,) = config["scrape_configs"]
    assert job.pop("kubernetes_sd_configs") == [{"role": "pod"}]
    job["static_configs"] = []
    for space in deployed.values():
        for pod in space.all("Pod"):
            for spec in (spec for spec in containers(pod) if "ports" in spec):
                LocalPod(site, space, pod).start(spec["name"])
                for port in spec["ports"]:
                    address = f"127.0.0.1:{site.port(pod['metadata']['name'], port['containerPort'])}"
                    ended = pod | {"metadata": pod["metadata"] | {"name": "ended"}}
                    job["static_configs"].append(discovered(pod, spec, port, address, "Running"))
                    job["static_configs"].append(discovered(ended, spec, port, address, "Succeeded"))

    prometheus = Prometheus.start(site, config)
    prometheus.wait_for('count(evictd_build_info{app="evictd"}) == 2')
    jobs = sorted(target["labels"]["job"] for target in prometheus.api("targets")["activeTargets"])
    assert jobs == ["multi-node/multi-node-example", "sidecar/sidecar-example"]


def test_the_pod_monitor_says_the_same_as_the_scrape_config(deployed):
    monitor = yaml.safe_load((DEPLOY / "prometheus/pod-monitor.yaml").read_text())["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    keep, _drop, *relabelings = yaml.safe_load(SCRAPE_CONFIG.read_text())["scrape_configs"][0][
        "relabel_configs"
    ]
    assert endpoint["port"] == keep["regex"]
    assert relabelings == [
        {key.replace("Label", "_label"): value for key, value in rule.items()}
        for rule in endpoint["relabelings"]
    ]
    pods = [pod for space in deployed.values() for pod in space.all("Pod")]
    assert all(selects(monitor["selector"]["matchLabels"], pod) for pod in pods)
