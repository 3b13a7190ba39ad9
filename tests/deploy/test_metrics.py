"""/metrics against docs/metrics.md, with real agents on a real daemon."""

import os
import re
import subprocess
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from evictd.daemon.metrics import MOST_RANKS_AND_HOSTS, Reading, families
from evictd_core.summaries import MissCost, MissCurve
from evictd_worker import Agent, Footprint, TierUse
from tests.deploy.prometheus import promtool
from tests.support.counting import CountingStore, spec
from tests.support.credentials import make_files
from tests.support.daemon import Daemon
from tests.support.programs import ROOT
from tests.support.rig import Rig
from tests.support.spilling import SpillingStore, with_stand_ins
from tests.support.waiting import step_until, wait_until

pytestmark = pytest.mark.xdist_group("metrics")

PAGE = (ROOT / "docs/metrics.md").read_text()
ODD_NAME = 'clé "a"\\b\n{c}'
RANKS = MOST_RANKS_AND_HOSTS + 6
ON_A_GPU = Footprint(hbm=TierUse(dense=2**20), hbm_total=2**30)


@contextmanager
def job(daemon, ranks, tables=("user", ODD_NAME)):
    """Agents on a host each, with everything that earns a series."""

    def join(rank):
        curves = dict.fromkeys(tables, MissCurve(steps=1, rows=[10], hits=[10], cost=MissCost(10, 0.0, 1.0)))
        store = SpillingStore(
            "sparse", with_stand_ins([spec(name, trigger_count=1000) for name in tables], *tables), curves
        )
        return Agent(
            [store], daemon.address, rank=rank, world_size=ranks, host=f"h{rank}", footprint=ON_A_GPU
        )

    own_limits = mock.patch("evictd_worker.agent.agent.memory_limit_id", side_effect=lambda: uuid.uuid4().hex)
    with own_limits, ExitStack() as stack, ThreadPoolExecutor(ranks) as pool:
        agents = [stack.enter_context(agent) for agent in pool.map(join, range(ranks))]
        wait_until(lambda: daemon.metric("evictd_workers", state="live") == ranks, "all ranks")
        yield agents


@pytest.fixture(scope="module")
def scrape(tmp_path_factory):
    """Of a job with more ranks and hosts than get series, to which one stream was refused."""
    files = make_files(tmp_path_factory.mktemp("tls"))
    with (
        mock.patch.dict(os.environ, EVICTD_TLS_CA=str(files.ca)),
        Daemon("--memory-target", "1GiB", *files.tls) as daemon,
        job(daemon, RANKS) as agents,
    ):
        step_until(agents[0], lambda: daemon.metric("evictd_advice_saving_ratio") is not None, "advice")
        Agent([CountingStore("sparse", [spec("user")])], daemon.address, job="another").close()
        return daemon.get("/metrics")


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def label_values(samples, label):
    return {sample.labels[label] for sample in samples if label in sample.labels}


def test_promtool_accepts_it_and_odd_names_stay_text(scrape):
    result = subprocess.run([promtool(), "check", "metrics"], input=scrape, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert label_values(samples_in(scrape), "table") == {"user", ODD_NAME}


def test_the_documented_metrics_are_the_exported_ones(scrape):
    rows = re.findall(r"^\| `(\w+)(.*?)` \| (Histogram)?", PAGE, re.M)
    documented = [
        (
            name,
            mark.lower() or ("counter" if name.endswith("_total") else "gauge"),
            sorted(re.findall(r"\w+", labels)),
        )
        for name, labels, mark in rows
    ]
    exported = [
        (f.name + "_total" * (f.type == "counter"), f.type, sorted(f.samples[0].labels.keys() - {"le"}))
        for f in text_string_to_metric_families(scrape)
    ]
    assert sorted(documented) == sorted(exported)


def test_the_number_of_series_is_the_documented_one(scrape):
    samples = samples_in(scrape)
    owners = ("table", "tbe", "rank", "host", "code")
    counted = Counter(next((label for label in owners if label in s.labels), "daemon") for s in samples)
    sizes = {owner: len(label_values(samples, owner)) for owner in owners} | {"daemon": 1}
    rows = re.findall(r"^\| (?:each `(\w+)`|the daemon) \| (\d+) \| ([\d,]+)", PAGE, re.M)
    assert counted == {owner or "daemon": int(each) * sizes[owner or "daemon"] for owner, each, _ in rows}
    limits = {owner: most for owner, _, most in rows}
    assert sizes["rank"] == sizes["host"] == int(limits["rank"]) == int(limits["host"]) < RANKS


def test_trouble_in_the_status_reaches_its_series():
    rig = Rig(2**20)
    rig.join(0, {"sparse": [spec("user"), spec("item")]})
    reading = Reading.of(rig.coordinator, 0)
    status = reading.status
    status.held_back, status.dropped_statistics, status.overrides.ceiling = "a typo", 3, 2**21
    status.tables["user"].at_floor = "fixed_bytes"
    status.hosts[0].name, status.hosts[0].pressure, status.hosts[0].shortfall_bytes = "h", "incurable", 9
    status.hosts_under_pressure["incurable"] = 70
    raised = {(s.name, *s.labels.values()): s.value for f in families(reading) for s in f.samples if s.value}
    assert {
        ("evictd_reached",): 1,
        ("evictd_held_back",): 1,
        ("evictd_dropped_statistics_total",): 3,
        ("evictd_override_active", "ceiling"): 1,
        ("evictd_table_at_floor", "sparse", "user", "fixed_bytes"): 1,
        ("evictd_host_pressure", "h", "incurable"): 1,
        ("evictd_host_shortfall_bytes", "h"): 9,
        ("evictd_hosts_under_pressure", "incurable"): 70,
    }.items() <= raised.items()
    assert sum(name in ("evictd_table_at_floor", "evictd_host_pressure") for name, *_ in raised) == 2


def test_what_has_left_the_job_has_no_series():
    with Daemon("--memory-target", "1GiB") as daemon:
        with job(daemon, 3) as agents:
            assert label_values(daemon.samples(), "rank") == {"0", "1", "2"}
            agents[1].close()
            wait_until(lambda: daemon.metric("evictd_workers", state="left") == 1, "the goodbye")
            assert label_values(daemon.samples(), "rank") == {"0", "2"}
            assert label_values(daemon.samples(), "host") == {"h0", "h2"}
        wait_until(lambda: daemon.metric("evictd_workers", state="left") == 3, "all goodbyes")
        assert label_values(daemon.samples(), "rank") == label_values(daemon.samples(), "host") == set()
        with job(daemon, 1, tables=["item"]):
            assert label_values(daemon.samples(), "table") == {"item"}
