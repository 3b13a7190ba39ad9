"""The dashboard's and the alerts' queries, in a real Prometheus that scrapes a real training run."""

import math
import re
import shutil
import sys
import time
from contextlib import suppress

import pytest
import yaml

from evictd_worker import Agent
from tests.deploy.local import DEPLOY
from tests.deploy.prometheus import Prometheus
from tests.deploy.test_alerts import RULES
from tests.deploy.test_dashboard import DASHBOARD, FLEET, PANELS, filled_in, panels_of
from tests.support.counting import spec
from tests.support.credentials import make_files
from tests.support.daemon import Daemon
from tests.support.spilling import SpillingStore, with_stand_ins

ZERO_IN_A_HEALTHY_RUN = {
    *("Coordinator", "Ranks not heard", "Turned away", "IDs turned away", "Tables at their floor", "Floors"),
    *(
        "Hosts short of memory",
        "Hosts under pressure",
        "Shortfall by host",
        "Overrides",
        "Dropped statistics",
    ),
}
(DISK_ROW,) = (panel["id"] for panel in DASHBOARD["panels"] if panel["title"] == "Disk")
DISK_PANELS = {panel["title"] for panel in PANELS if panel["id"] // 100 == DISK_ROW // 100}
NEED_TLS = {"EvictdHandshakesFail", "EvictdCertificateExpiring"}
DISK_ALERTS = {name for name in RULES if "Disk" in name}


def choose_variables(prometheus, board=DASHBOARD):
    """What Grafana would offer for each variable, and what it selects on opening."""
    offered, chosen = {}, {"__rate_interval": "2m"}
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            values = prometheus.api(f"label/{label}/values", **{"match[]": filled_in(series, chosen)})
            everything = variable.get("allValue", "|".join(values))
            offered[label], chosen[label] = values, everything if variable["includeAll"] else values[0]
    return offered, chosen


def without_data(prometheus, variables, *, of_the_disk=False):
    """The panels and annotations of which some query gives no number, or nothing but zeros."""
    queries = [(panel["title"], target["expr"]) for panel in PANELS for target in panel["targets"]]
    queries += [(annotation["name"], annotation["expr"]) for annotation in DASHBOARD["annotations"]["list"]]
    lacking = []
    for title, expr in (query for query in queries if (query[0] in DISK_PANELS) == of_the_disk):
        if "certificate" in title:
            continue  # the test of a trainer that is not let in has TLS
        if title == "Floors":
            expr = expr.replace(" > 0", "")  # it leaves out the tables that are well
        values = [value for _, value in prometheus.query(filled_in(expr, variables))]
        shows_something = any(values) or (values and title in ZERO_IN_A_HEALTHY_RUN)
        if not (shows_something and all(map(math.isfinite, values))):
            lacking.append(f"{title}: {expr} gave {values}")
    return lacking


def panel_query(title, variables):
    (panel,) = (panel for panel in PANELS if panel["title"] == title)
    return filled_in(panel["targets"][0]["expr"], variables)


def watching(site, daemon, rules=DEPLOY / "prometheus/alerts.yml"):
    scraping = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    scraping["rule_files"] = [str(rules)]
    scraping["scrape_configs"][0]["static_configs"][0]["targets"] = [daemon.metrics_address]
    return Prometheus.start(site, scraping)


@pytest.mark.parametrize(
    ("fault", "alert", "in_status", "in_log"),
    [
        ("token", "EvictdWorkersRefused", "the token is wrong", "the token is wrong"),
        ("authority", "EvictdHandshakesFail", "distrust the TLS certificate", "certificate is not trusted"),
    ],
)
def test_an_only_trainer_that_is_not_let_in_is_loud(site, fault, alert, in_status, in_log):
    files = make_files(site.folder)
    trainers_own = {"token": site.folder / "own token", "authority": site.folder / "own authority"}
    good = {"token": files.worker, "authority": files.ca}
    for name, file in (good | {fault: files.wrong if fault == "token" else files.stranger_ca}).items():
        shutil.copy(file, trainers_own[name])
    rules = site.folder / "alerts.yml"
    rules.write_text(re.sub(r"for: \d+m", "for: 1s", (DEPLOY / "prometheus/alerts.yml").read_text()))
    code = "import time, evictd_worker; agent = evictd_worker.Agent([]); time.sleep(200)"
    state = panel_query("Coordinator", {"job": "demo", "__rate_interval": "2m"})

    with Daemon("--memory-target", "1MiB", *files.tls, "--token-file", files.worker) as daemon:
        prometheus = watching(site, daemon, rules)
        prometheus.wait_for(f"({state}) == 5")
        prometheus.wait_for(f"({panel_query('Time until the certificate expires', {'job': 'demo'})}) > 3600")
        environment = {"EVICTD_TOKEN_FILE": trainers_own["token"], "EVICTD_TLS_CA": trainers_own["authority"]}
        trainer = site.start([sys.executable, "-c", code], environment | {"EVICTD_ADDRESS": daemon.address})
        prometheus.wait_for(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')
        firing = prometheus.query('ALERTS{alertstate="firing"}')
        assert {labels["alertname"] for labels, _ in firing} == {alert, "EvictdNeverReached"}
        assert prometheus.query(f"({state}) == 6")
        shown = daemon.run("status", "--tls-ca", files.ca, "--token-file", files.worker).stdout
        assert re.search(f"No worker has connected.*Workers are refused.*{in_status}", shown, re.S)
        assert trainer.output.count(in_log) == 1

        shutil.copy(good[fault], trainers_own[fault])
        prometheus.wait_for(f"({state}) == 0")
        prometheus.wait_for('absent(ALERTS{alertname="EvictdNeverReached"})')


def test_every_panel_has_data_and_the_alerts_see_real_trouble(site):
    config = site.folder / "evictd.toml"
    config.write_text('memory_target = "2MiB"\n')
    with Daemon("--config", config) as daemon:
        environment = {"EVICTD_ADDRESS": daemon.address, "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, DEPLOY / "trainer/train.py"]
        trainers = [site.start(command, environment | {"RANK": str(rank)}) for rank in range(2)]
        prometheus = watching(site, daemon)
        trainers[0].wait_for(lambda: prometheus.query("sum(evictd_returned_ids_total) > 0"), "a return")
        by_hand = ("evict", "item", "--keep", "100", "--json")  # a shard that is busy is left out
        trainers[0].wait_for(lambda: '"manual"' in daemon.run(*by_hand).stdout, "an operator's eviction")
        with Agent([], daemon.address, job="another"):
            prometheus.wait_for("increase(evictd_refused_streams_total[1m]) > 0")

        offered, variables = choose_variables(prometheus)
        assert offered == {
            "job": ["demo"],
            "tbe": ["crosses", "sparse"],
            "table": ["item", "query_item", "user"],
            "tier": ["ddr"],
        }
        with suppress(AssertionError):  # the next line says what is lacking
            trainers[0].wait_for(lambda: not without_data(prometheus, variables), "data", 30)
        assert not without_data(prometheus, variables)

        jobs, all_jobs = choose_variables(prometheus, FLEET)
        assert jobs == {"job": ["demo"]}
        for expr in (target["expr"] for panel in panels_of(FLEET) for target in panel["targets"]):
            ((labels, value),) = prometheus.query(filled_in(expr, all_jobs))
            assert (labels, math.isfinite(value)) == ({"job": "demo"}, True), expr

        def shown(title, label, **chosen):
            rows = prometheus.query(panel_query(title, variables | chosen))
            return {labels[label] for labels, value in rows if value}

        assert shown("Table bytes", "table", tbe="sparse") == {"user", "item"}
        assert shown("Miss rate by table", "table", table="(user|query_item)") == {"user", "query_item"}
        assert shown("The fullest host's $tier, by use", "use") == {"dynamic", "dense", "kjt"}

        # The alerts' own tests make up their series, so check that the names and labels are the real ones.
        for rule in (RULES[name] for name in RULES.keys() - DISK_ALERTS - NEED_TLS):
            for selector in re.findall(r"\b(?:evictd_\w+|up)\b(?:\{[^}]*\})?", rule["expr"]):
                assert prometheus.query(selector), selector
        config.write_text('memory_target = "lots"\n')
        trainers[1].kill()
        prometheus.wait_for('ALERTS{alertname="EvictdConfigReloadFailed"}')
        prometheus.wait_for('ALERTS{alertname="EvictdWorkerSilent"}')
        prometheus.wait_for(f"({panel_query('Ranks not heard', variables)}) == 1")

        # A rank that died keeps its series until an operator removes it.
        assert prometheus.query('{rank="1"}')
        assert daemon.run("remove-rank", "1").returncode == 0
        prometheus.wait_for('absent({rank="1"}) and on () evictd_worker_charged_bytes{rank="0"}')
    prometheus.wait_for('ALERTS{alertname="EvictdCoordinatorDown"}')
    prometheus.wait_for(f"({panel_query('Coordinator', variables)}) == -1")
    (group,) = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_the_disks_panels_have_data_and_its_alerts_fire(site):
    rules = site.folder / "alerts.yml"
    text = re.sub(r"for: \d+m", "for: 1s", (DEPLOY / "prometheus/alerts.yml").read_text())
    rules.write_text(text.replace("[5m]", "[5s]"))
    store = SpillingStore("sparse", with_stand_ins([spec("user")], "user"), ids={"user": 20_000})
    with (
        Daemon("--memory-target", "1MiB", "--disk-target", "500") as daemon,
        Agent([store], daemon.address) as agent,
    ):
        prometheus, began = watching(site, daemon, rules), time.monotonic()
        prometheus.wait_for("evictd_disk_used_bytes")

        def firing():
            store.add({"user": 500}, restored={"user": min(10, *store.disk.ids.values())})
            store.disk.wait_seconds = time.monotonic() - began
            agent.step()
            return {labels["alertname"] for labels, _ in prometheus.query('ALERTS{alertstate="firing"}')}

        before_a_fault = {"EvictdDiskTargetHeldBack", "EvictdStepsWaitForDisk"}
        prometheus.process.wait_for(lambda: firing() & DISK_ALERTS == before_a_fault, "a slow disk")
        store.disk.trouble = "No space left on device"
        prometheus.process.wait_for(lambda: firing() >= DISK_ALERTS, "a full disk")
        assert not without_data(prometheus, choose_variables(prometheus)[1], of_the_disk=True)
        for selector in re.findall(r"evictd_\w+", " ".join(RULES[name]["expr"] for name in DISK_ALERTS)):
            assert prometheus.query(selector), selector
