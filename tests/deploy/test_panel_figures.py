"""What panels show for made-up series, by promtool."""

import json

import yaml

from tests.deploy.prometheus import promtool
from tests.deploy.test_alerts import RULES
from tests.deploy.test_dashboard import FLEET, PANELS, filled_in, panels_of

SHORT = {"__rate_interval": "20s", "job": "ads", "tbe": ".*", "table": ".*"}
"""Grafana's interval is four scrapes."""
MOMENTS = [f"{seconds}s" for seconds in range(1800, 1920, 15)]
USER = 'job="ads", tbe="sparse", table="user"'


def query(title, number=0):
    (panel,) = (panel for panel in PANELS if panel["title"] == title)
    return filled_in(panel["targets"][number]["expr"], SHORT)


def bursts(size, every=60):
    """A counter that is scraped every 5 s, and jumps every so many seconds."""
    return " ".join(str(size * (second // every)) for second in range(0, 2000, 5))


def check(site, series, expectations, moments=MOMENTS):
    """Each expression must give these values, by their labels, at each moment."""
    cases = [
        {
            "expr": expr,
            "eval_time": moment,
            "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
        }
        for expr, samples in expectations.items()
        for moment in moments
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "5s", "input_series": inputs, "promql_expr_test": cases}
    (site.folder / "tests.yml").write_text(yaml.safe_dump({"evaluation_interval": "15s", "tests": [test]}))
    site.run([promtool(), "test", "rules", "tests.yml"])


def agrees(title, alert):
    """An expression that is 1 while the alert's condition holds, and the panel shows the alert's figure."""
    return f"abs(max({query(title)}) - max({RULES[alert]['expr']})) < bool 1e-9"


def test_with_one_eviction_a_minute_the_panels_have_no_gaps_and_agree_with_the_alert(site):
    series = {
        f'evictd_evicted_ids_total{{{USER}, reason="memory"}}': bursts(1200),
        f"evictd_returned_ids_total{{{USER}}}": "0+44x400",
        f"evictd_lookups_total{{{USER}}}": "0+220x400",
    }
    for bound in ("1", "+Inf"):
        series[f'evictd_eviction_age_steps_bucket{{{USER}, le="{bound}"}}'] = bursts(1200)
        series[f'evictd_acknowledgement_seconds_bucket{{job="ads", le="{bound}"}}'] = bursts(1)
    expectations = {
        agrees("Returns of evicted IDs", "EvictdThrashing"): {"{}": 1},
        f"round(100 * {query('Returns of evicted IDs')})": {'{table="user"}': 44},
        f"round(100 * {query('Returns among lookups')})": {'{table="user"}': 20},
        query("Age at eviction", 1): {"{}": 0.5},
        query("Control latency"): {"{}": 0.5},
    }
    check(site, series, expectations)


def test_with_rare_statistics_the_panels_agree_with_the_alerts_and_a_busy_table_hides_nothing(site):
    busy = 'job="ads", tbe="crosses", table="pair"'
    totals = {
        f"evictd_turned_away_ids_total{{{USER}}}": 400,
        f"evictd_misses_total{{{USER}}}": 1000,
        f"evictd_lookups_total{{{USER}}}": 4000,
        f"evictd_turned_away_ids_total{{{busy}}}": 0,
        f"evictd_misses_total{{{busy}}}": 100_000,
        f"evictd_lookups_total{{{busy}}}": 400_000,
        'evictd_worker_disk_wait_seconds_total{job="ads", rank="0"}': 64,
    }
    expectations = {
        agrees("Turned away", "EvictdIdsTurnedAway"): {"{}": 1},
        agrees("Time waiting for the disk", "EvictdStepsWaitForDisk"): {"{}": 1},
        f"round(100 * {query('Miss rate')})": {'{job="ads"}': 25},
        f"round(100 * {query('Miss rate by table')})": {'{table="user"}': 25, '{table="pair"}': 25},
    }
    check(site, {name: bursts(size, every=80) for name, size in totals.items()}, expectations)


def test_the_fleets_table_keeps_jobs_apart_and_lists_one_that_is_down(site):
    steady = {
        "up": (1, 1),
        "evictd_reached": (1, 1),
        "evictd_observing": (0, 0),
        "evictd_paused": (0, 1),
        "evictd_used_bytes": (50, 300),
        "evictd_memory_target_bytes": (100, 200),
        'evictd_workers state="silent"': (0, 2),
        'evictd_workers state="missing"': (0, 1),
    }
    growing = {
        'evictd_lookups_total table="user"': (64, 64),
        'evictd_misses_total table="user"': (8, 32),
        'evictd_turned_away_ids_total table="user"': (0, 8),
    }
    series = {
        'up{app="evictd", job="gone"}': "0x20",
        'up{job="not evictd"}': "0x20",
        'ALERTS{app="evictd", job="gone", alertstate="firing"}': "1x20",
        'ALERTS{app="evictd", job="feed", alertstate="pending"}': "1x20",
    }
    for figures, pattern in ((steady, "{}x20"), (growing, "0+{}x20")):
        for name, values in figures.items():
            metric, _, labels = name.partition(" ")
            for job, value in zip(("ads", "feed"), values, strict=True):
                series[f'{metric}{{app="evictd", job="{job}", {labels}}}'] = pattern.format(value)
    columns = {
        "Coordinator": {"ads": 0, "feed": 1, "gone": -1},
        "Alerts": {"ads": 0, "feed": 0, "gone": 1},
        "Memory": {"ads": 0.5, "feed": 1.5},
        "Miss rate": {"ads": 0.125, "feed": 0.5},
        "Turned away": {"ads": 0, "feed": 0.25},
        "Ranks not heard": {"ads": 0, "feed": 3},
    }

    (table,) = (panel for panel in panels_of(FLEET) if panel["type"] == "table")
    titles = {
        override["matcher"]["options"]: override["properties"][0]["value"]
        for override in table["fieldConfig"]["overrides"]
    }
    expectations = {}
    for target in table["targets"]:
        column = columns.pop(titles[f"Value #{target['refId']}"])
        samples = {f"{{job={json.dumps(job)}}}": value for job, value in column.items()}
        expectations[filled_in(target["expr"], SHORT | {"job": ".*"})] = samples
    assert not columns
    check(site, series, expectations, ["1m"])
