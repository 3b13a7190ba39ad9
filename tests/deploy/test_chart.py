"""What the chart renders. test_releases.py installs it."""

import json
import shutil
import tomllib
from importlib.metadata import version

import pytest
import yaml

from evictd.config import KEYS, TABLE_KEYS, load_config
from tests.deploy.cluster import LocalPod
from tests.deploy.helm import CHART, EXAMPLES, Helm
from tests.deploy.local import DEPLOY
from tests.deploy.prometheus import promtool
from tests.support.programs import program

TARGET = "--set=config.memory_target=1GiB"
RUNBOOK = "https://wiki.example/evictd/runbook"


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)


def test_the_kustomize_examples_are_what_the_chart_makes(helm, site):
    made = site.folder / "made"
    site.run([DEPLOY / "helm/write-kustomize.sh", made], helm.environment | {"HELM": program("helm")})
    files = {file.relative_to(made): file.read_text() for file in made.glob("*/*")}
    kept = (file for file in DEPLOY.glob("kubernetes/*/*.yaml") if file.name != "kustomization.yaml")
    assert files == {file.relative_to(DEPLOY / "kubernetes"): file.read_text() for file in kept}, (
        "run `make manifests`"
    )
    for example in made.iterdir():
        config = tomllib.loads((DEPLOY / "kubernetes" / example.name / "evictd.toml").read_text())
        assert (
            yaml.safe_load((EXAMPLES / f"{example.name}.yaml").read_text())["config"].items()
            <= config.items()
        )


def test_the_chart_passes_lint_and_has_this_version(helm):
    helm.run("lint", "--strict", CHART, "--values", EXAMPLES / "sidecar.yaml")
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("evictd")


@pytest.mark.parametrize(
    ("release", "setting", "complaint"),
    [
        ("ads", "config.memory_target=null", "config.memory_target is required"),
        ("ads", "config.memory_target=plenty", "memory_target"),
        ("ads", "config.memoryTarget=1GiB", "memoryTarget"),
        ("ads", "config.memory_targt=1GiB", "memory_targt"),
        ("ads", "config.tables.user.triger_count=5", "triger_count"),
        ("ads", "config.split=adaptiv", "/config/split"),
        ("ads", "config.job=2024", "/config/job"),
        ("ads", "trainers.spill.size=1Gi,config.disk_target=600MiB", "over twice a node's part"),
        ("ads", "trainers.env[0].name=EVICTD_START_TIMEOUT", "use trainers.startTimeout"),
        ("ads", "trainers.volumes[0].name=scratch", "cannot use the name scratch"),
        ("ads", r"daemon.podLabels.app\.kubernetes\.io/name=x", "podLabels cannot set"),
        ("ads", "credentials.clientSecret=one,credentials.serverSecret=one", "must differ"),
        ("ads", "config.listen=0.0.0.0:1", "config.listen cannot be set"),
        ("ads", "trainers.gpu=8", "'gpu' not allowed"),
        ("ads", "trainers.nodes=0", "/trainers/nodes"),
        ("ads", "mode=daemon", "'coordinator', 'sidecar', 'none'"),
        ("ads", "mode=sidecar,trainers.nodes=2", "a sidecar serves one pod"),
        ("ads", "mode=none,monitoring.alerts.enabled=true", "no job to watch"),
        ("ads", "trainers.spill.size=10GiB", "/trainers/spill/size"),
        ("ads", "trainers.spill.size=10Gi", "set config.disk_target"),
        ("ads", "trainers.spill.storageClass=ssd", "needs trainers.spill.size"),
        ("ads", "daemon.image.repository=team/evictd:1", "/daemon/image/repository"),
        ("ads", "monitoring.alerts.runbookUrl=runbook.md", "runbookUrl"),
        ("ads", "fullnameOverride=ads", "must differ from the release's name"),
        ("ads.v2", "mode=coordinator", "cannot name a Service"),
        ("a" * 46, "mode=coordinator", "shorten the release's name"),
    ],
)
def test_a_wrong_value_is_refused_by_name(helm, release, setting, complaint):
    result = helm.attempt("template", release, CHART, TARGET, f"--set=credentials.create=false,{setting}")
    assert result.returncode == 1
    assert complaint in result.stderr


def test_the_schema_knows_the_keys_that_the_daemon_does():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["config"]
    assert set(schema["propertyNames"]["enum"]) == {*KEYS, "version", "tables", "hosts", "model"}
    assert set(schema["properties"]["tables"]["additionalProperties"]["propertyNames"]["enum"]) == set(
        TABLE_KEYS
    )


@pytest.mark.parametrize(
    ("target", "warns"), [("3.5GiB", False), ("auto", False), ("4g", True), (2**33, True)]
)
def test_a_target_beyond_the_trainers_limits_is_warned_of(helm, target, warns):
    values = {"config": {"memory_target": target}, "trainers": {"nodes": 2}, "credentials": {"create": False}}
    assert ("WARNING" in helm.run("install", "ads", CHART, "--dry-run=client", values=values)) == warns


def test_the_daemon_reads_the_config_as_it_was_written(helm, tmp_path):
    name = 'user.id "é"'
    config = {"version": 4, "memory_target": 10 * 2**30 + 1, "tight": True, "reserved": 0.2, "every_steps": 0}
    config |= {"job": "{{ no }}", "tables": {name: {"trigger_count": 20_000_001}}}
    rendered = helm.render("no", values={"mode": "sidecar", "config": config})
    (tmp_path / "evictd.toml").write_text(rendered.get("ConfigMap", "no-evictd")["data"]["evictd.toml"])
    read = load_config(tmp_path / "evictd.toml")
    assert (read.memory_target, read.tight, read.reserved, read.job) == (
        10 * 2**30 + 1,
        True,
        0.2,
        "{{ no }}",
    )
    assert read.table(name).trigger_count == 20_000_001
    assert rendered.get("Job", "no")["metadata"]["labels"]["app.kubernetes.io/instance"] == "no"


def test_the_coordinator_is_replaced_only_for_a_setting_that_it_reads_at_its_start(helm):
    def pod_template(setting):
        rendered = helm.render("ads", TARGET, f"--set=credentials.create=false,config.{setting}")
        return rendered.get("StatefulSet", "ads-evictd")["spec"]["template"]

    assert pod_template("cooldown=1s") == pod_template("cooldown=2s") != pod_template("observe=true")


def test_each_releases_alerts_fire_for_its_own_job_alone(helm, site):
    """The alerts' own tests, under two releases: `ads` fires as it did, once, and jobs without a release never."""
    alerts = {"enabled": True, "runbookUrl": RUNBOOK, "labels": {"team": "ranking"}}
    for release in ("ads", "ads-2"):
        values = {"mode": "sidecar", "monitoring": {"alerts": alerts}}
        (rules,) = helm.render(release, "--namespace=team", TARGET, values=values).all("PrometheusRule")
        (site.folder / f"{release}.yml").write_text(yaml.safe_dump(rules["spec"]))

    text = (DEPLOY / "prometheus/alerts_test.yml").read_text()
    text = text.replace('job="ads"', 'job="team/ads"').replace("docs/runbook.md", RUNBOOK)
    tests = yaml.load(text, yaml.BaseLoader)  # 0x15 is a series, and no number
    expected = []
    for case in (case for test in tests["tests"] for case in test["alert_rule_test"]):
        case["exp_alerts"] = [one for one in case.get("exp_alerts", []) if one["exp_labels"]["job"] == "ads"]
        expected += case["exp_alerts"]
    assert len(expected) > 15
    for alert in expected:
        alert["exp_labels"] |= {"job": "team/ads", "team": "ranking"}
        notes = alert["exp_annotations"]
        notes |= {
            "summary": notes["summary"].replace(" of ads", " of team/ads"),
            "runbook_url": notes["runbook"],
        }
    (site.folder / "tests.yml").write_text(yaml.safe_dump(tests | {"rule_files": ["ads.yml", "ads-2.yml"]}))
    site.run([promtool(), "test", "rules", "tests.yml"])


def test_a_packaged_chart_holds_the_dashboards_and_a_copy_without_links_says_so(helm, tmp_path):
    values = {"mode": "none", "monitoring": {"dashboards": {"enabled": True}}}
    helm.run("package", CHART, "--destination", tmp_path)
    (package,) = tmp_path.glob("*.tgz")
    (held,) = helm.render("grafana", chart=package, values=values).items
    assert held["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert [json.loads(text) for text in held["data"].values()] == [
        json.loads((DEPLOY / "grafana" / name).read_text()) for name in ("evictd.json", "fleet.json")
    ]

    copy = shutil.copytree(CHART, tmp_path / "copy")
    (copy / "files/fleet.json").write_text(str((CHART / "files/fleet.json").readlink()))
    assert "must be a symbolic link" in helm.attempt("template", "grafana", copy, values=values).stderr


def test_another_chart_can_put_the_sidecar_in_its_own_pod(helm, site):
    own = shutil.copytree(EXAMPLES / "own-chart", site.folder / "examples/own-chart")
    (site.folder / "evictd").symlink_to(CHART)
    helm.run("dependency", "update", "--skip-refresh", own)
    rendered = helm.render("ads", chart=own)
    assert sorted(item["kind"] for item in rendered.items) == ["ConfigMap", "Job"]

    template = rendered.get("Job", "ads")["spec"]["template"]
    assert template["spec"]["initContainers"][0]["restartPolicy"] == "Always"
    pod = LocalPod(site, rendered, template | {"metadata": {"name": "ads"}})
    pod.start("evictd")
    assert (
        json.loads(pod.container("trainer").run("evictd", "status", "--json"))["memory_target"] == 4 * 2**20
    )
