"""Several releases of the chart in one namespace of a real API server.

The kustomize examples are written from the same templates, so test_kubernetes.py has the training runs.
"""

import json
from base64 import b64decode
from itertools import product

import pytest
import yaml

from tests.deploy.cluster import LocalPod, containers, selects
from tests.deploy.helm import CHART, EXAMPLES
from tests.deploy.local import DEPLOY

pytestmark = pytest.mark.xdist_group("kubernetes")

NAMESPACE = "shared"
WATCHED = {"labels": {"release": "prometheus"}, "podMonitor": {"enabled": True}, "alerts": {"enabled": True}}
DIGEST = "sha256:" + "0" * 64
MARKED = {
    "podLabels": {"team": "ranking"},
    "podAnnotations": {"owner": "ranking"},
    "image": {"digest": DIGEST, "pullPolicy": "Always"},
}
ON_GPUS = {
    "config": {"memory_target": "8MiB"},
    "credentials": {"create": False, "clientSecret": "own-client", "serverSecret": "own-server"},
    "daemon": {"stateClaim": "overrides", "nodeSelector": {"pool": "small"}, **MARKED},
    "imagePullSecrets": [{"name": "registry"}],
    "trainers": {
        **MARKED,
        "gpus": 4,
        "spill": {"size": "100Gi", "storageClass": "local-ssd"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "clicks"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    },
    "monitoring": WATCHED | {"dashboards": {"enabled": True}},
}
RELEASES = {
    "ads": yaml.safe_load((EXAMPLES / "multi-node.yaml").read_text()) | {"monitoring": WATCHED},
    "evictd": ON_GPUS,
    "feed": yaml.safe_load((EXAMPLES / "sidecar.yaml").read_text()) | {"monitoring": WATCHED},
}
PODS = 6


@pytest.fixture(scope="module")
def space(cluster, cluster_helm, tmp_path_factory):
    cluster.create_namespace(NAMESPACE)
    cluster.define("monitoring.coreos.com", "PodMonitor", "PrometheusRule")
    files = tmp_path_factory.mktemp("credentials")
    cluster.site.run([DEPLOY / "make-credentials.sh", files, "evictd-evictd"])
    for name, keys in {
        "client": ("ca.crt", "token"),
        "server": ("tls.crt", "tls.key", "operator-token"),
    }.items():
        sources = (f"--from-file={files / key}" for key in keys)
        cluster.kubectl("create", "secret", "generic", f"own-{name}", "--namespace", NAMESPACE, *sources)
    for release, values in RELEASES.items():
        cluster_helm.run("install", release, CHART, "--namespace", NAMESPACE, values=values)
    return read(cluster)


def read(cluster):
    return cluster.read(NAMESPACE, PODS, "statefulsets", "podmonitors", "prometheusrules")


def release_of(item):
    return item["metadata"]["labels"]["app.kubernetes.io/instance"]


def trainer_of(space, release):
    return next(pod for pod in space.pods("trainers") if release_of(pod) == release)


def test_no_selector_reaches_another_releases_pods(space):
    selectors = [(item, item["spec"]["selector"]) for item in space.all("Service")]
    for kind, field in (
        ("StatefulSet", "selector"),
        ("PodMonitor", "selector"),
        ("NetworkPolicy", "podSelector"),
    ):
        selectors += [(item, item["spec"][field]["matchLabels"]) for item in space.all(kind)]
    assert len(selectors) == 14
    for item, labels in selectors:
        assert {release_of(pod) for pod in space.all("Pod") if selects(labels, pod)} == {release_of(item)}


def test_only_a_releases_own_trainers_and_scrapes_are_let_in(space):
    for source, pod in product(space.all("Pod"), repeat=2):
        own_trainer = source in space.pods("trainers") and release_of(source) == release_of(pod)
        assert space.allows(source, pod, 7451) == own_trainer
        assert not space.allows("elsewhere", pod, 9451)
        assert space.allows("monitoring", pod, 9451) == (pod not in space.pods("trainers"))


def test_each_trainer_reaches_its_own_coordinator_and_cannot_use_the_other(space, site):
    site.names = space.dns()
    trainers = {}
    for release, target in (("ads", 4 * 2**20), ("evictd", 8 * 2**20)):
        coordinator = LocalPod(site, space, space.get("Pod", f"{release}-evictd-0"))
        coordinator.start("evictd")
        trainers[release] = LocalPod(site, space, trainer_of(space, release)).container("trainer")
        assert json.loads(trainers[release].run("evictd", "status", "--json"))["memory_target"] == target

    stray = trainers["evictd"].start(["evictd", "status", "--address=ads-evictd:7451"])
    assert stray.finish() != 0
    assert "certificate is not trusted" in stray.output

    authority = trainers["ads"].path("/run/evictd/client/ca.crt")
    assert "ads-evictd" in site.names_in_certificate("ads-evictd", 7451, authority)


def test_values_for_gpus_and_spill_reach_the_trainers_pod(space):
    pod = trainer_of(space, "evictd")
    (trainer,) = containers(pod)
    assert trainer["resources"]["limits"] == {"memory": "2Gi", "nvidia.com/gpu": "4"}
    assert {"--nproc-per-node=4", "--master-addr=evictd-0.evictd"} <= set(trainer["command"])
    assert space.dns()["evictd-0.evictd"] == pod["metadata"]["name"]
    assert {"name": "NCCL_DEBUG", "value": "WARN"} in trainer["env"]
    assert ON_GPUS["trainers"]["tolerations"][0] in pod["spec"]["tolerations"]

    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    at = {mount["mountPath"]: volumes[mount["name"]] for mount in trainer["volumeMounts"]}
    claim = at["/var/spill"]["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]) == ("local-ssd", {"storage": "100Gi"})
    assert at["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    assert at["/data"]["persistentVolumeClaim"] == {"claimName": "clicks"}

    coordinator = space.get("Pod", "evictd-evictd-0")["spec"]
    assert (coordinator["nodeSelector"], coordinator["imagePullSecrets"]) == (
        {"pool": "small"},
        [{"name": "registry"}],
    )
    assert {"name": "state", "persistentVolumeClaim": {"claimName": "overrides"}} in coordinator["volumes"]


def test_labels_annotations_and_digests_reach_both_pods(space):
    for pod in (trainer_of(space, "evictd"), space.get("Pod", "evictd-evictd-0")):
        (container,), about = containers(pod), pod["metadata"]
        assert about["labels"]["team"] == about["annotations"]["owner"] == "ranking"
        assert (container["image"].partition("@")[2], container["imagePullPolicy"]) == (DIGEST, "Always")


def test_each_release_is_scraped_and_watched_as_the_whole_cluster_would_be(space):
    whole = yaml.safe_load((DEPLOY / "prometheus/pod-monitor.yaml").read_text())["spec"]
    for release in RELEASES:
        monitor, rules = (space.get(kind, f"{release}-evictd") for kind in ("PodMonitor", "PrometheusRule"))
        assert selects(WATCHED["labels"], monitor)
        assert selects(WATCHED["labels"], rules)
        assert monitor["spec"]["podMetricsEndpoints"] == whole["podMetricsEndpoints"]
        assert "namespaceSelector" not in monitor["spec"]
        for rule in (rule for group in rules["spec"]["groups"] for rule in group["rules"]):
            assert f'job="{NAMESPACE}/{release}"' in rule["expr"]
    assert len(space.get("ConfigMap", "evictd-evictd-dashboards")["data"]) == 2


def test_an_upgrade_changes_the_config_and_keeps_the_credentials(cluster, cluster_helm, space):
    larger = "--set=config.memory_target=6MiB"
    cluster_helm.run("upgrade", "ads", CHART, "--namespace", NAMESPACE, "--reuse-values", larger)
    upgraded = read(cluster)
    assert "6MiB" in upgraded.get("ConfigMap", "ads-evictd")["data"]["evictd.toml"]
    for name in ("ads-evictd-client", "ads-evictd-server"):
        assert upgraded.get("Secret", name)["data"] == space.get("Secret", name)["data"]


def test_a_rotated_token_outlasts_a_rollback_and_the_end_of_credentials_create(cluster, cluster_helm):
    cluster.create_namespace("rotating")
    where, secret = ("--namespace", "rotating"), ("secret", "ads-evictd-client")
    cluster_helm.run(
        "install", "ads", CHART, *where, "--set=config.memory_target=4MiB,trainers.enabled=false"
    )
    cluster.kubectl("patch", *secret, *where, '--patch={"stringData": {"token": "new"}}')
    cluster_helm.run("upgrade", "ads", CHART, *where, "--reuse-values", "--set=credentials.create=false")
    cluster_helm.run("rollback", "ads", "1", *where)
    assert b64decode(cluster.kubectl("get", *secret, *where, "--output=jsonpath={.data.token}")) == b"new"

    cluster.kubectl("delete", "secret", "ads-evictd-server", *where)
    assert (
        "only one of the Secrets"
        in cluster_helm.attempt("upgrade", "ads", CHART, *where, "--reuse-values").stderr
    )
