import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.images import command_of, container_of
from tests.deploy.local import DEPLOY, Container
from tests.deploy.prometheus import INSTALL, Prometheus, hurried
from tests.support.programs import ROOT, program


@pytest.fixture
def services(site):
    """As Compose itself reads them. It needs no engine for that, and is pointed at none."""
    command = [
        program("docker-compose"),
        "--file",
        DEPLOY / "compose/compose.yaml",
        "config",
        "--format=json",
    ]
    found = json.loads(site.run(command, {"DOCKER_HOST": f"unix://{site.folder}/absent.sock"}))["services"]
    site.names = {name: name for name in found}
    return found


def mounts(site, service):
    """Copies of what a service mounts, and empty folders for its volumes."""
    folders = {}
    for volume in service.get("volumes", []):
        source, local = Path(volume["source"]), site.folder / "mounts" / volume["target"].lstrip("/")
        local.parent.mkdir(parents=True, exist_ok=True)
        if volume["type"] == "volume":
            local.mkdir()
        else:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, local)
        folders[volume["target"]] = local
    return folders


def start_built(site, name, service):
    build = service["build"]
    assert Path(build["context"]) == ROOT
    assert (ROOT / build["dockerfile"]) == DEPLOY / "Dockerfile"
    container = container_of(build["target"], site, name, mounts(site, service), service.get("environment"))
    return container, container.start(command_of(build["target"], service["command"]))


def test_prometheus_sees_the_demo_evict_and_grafana_is_pointed_at_it(site, services):
    site.install("prometheus", program("prometheus", INSTALL))
    container, daemon = start_built(site, "evictd", services["evictd"])
    check = services["evictd"]["healthcheck"]["test"][1:]
    daemon.wait_for(lambda: container.start(check).finish() == 0, "the health check")
    _, trainers = start_built(site, "trainers", services["trainers"])

    container = Container(site, "prometheus", mounts(site, services["prometheus"]))
    file = container.path("/etc/prometheus/prometheus.yml")
    file.write_text(yaml.safe_dump(hurried(yaml.safe_load(site.addresses("prometheus", file.read_text())))))
    process = container.start(["prometheus", *services["prometheus"]["command"]])

    grafana = Container(site, "grafana", mounts(site, services["grafana"]))
    (sources,) = grafana.path("/etc/grafana/provisioning/datasources").iterdir()
    (source,) = yaml.safe_load(sources.read_text())["datasources"]
    prometheus = Prometheus(process, site.addresses("grafana", source["url"]).removeprefix("http://"))
    trainers.wait_for(lambda: prometheus.query("sum(evictd_spilled_ids_total) > 0"), "rows on disk")
    assert prometheus.query('evictd_workers{state="live", job="demo", app="evictd"} == 2')
    assert [group["name"] for group in prometheus.api("rules")["groups"]] == ["evictd"]

    (providers,) = grafana.path("/etc/grafana/provisioning/dashboards").iterdir()
    (provider,) = yaml.safe_load(providers.read_text())["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == provider["options"]["path"]
    assert json.loads(grafana.path(home).read_text())["uid"] == "evictd"
    assert (
        json.loads(grafana.path(str(Path(home).with_name("fleet.json"))).read_text())["uid"] == "evictd-fleet"
    )


def test_the_trainers_require_a_budget(services):
    assert services["trainers"]["environment"] == {"EVICTD_REQUIRED": "1", "EVICTD_START_TIMEOUT": "60"}


def test_only_the_web_pages_are_published_and_only_on_loopback(services):
    ports = [(name, port) for name, service in services.items() for port in service.get("ports", [])]
    assert {(name, port["host_ip"], port["target"]) for name, port in ports} == {
        ("grafana", "127.0.0.1", 3000),
        ("prometheus", "127.0.0.1", 9090),
    }
