"""Every cure in the runbook ends the alert that it is for, going by promtool and the real rules."""

import json
import re
import subprocess
from itertools import accumulate, cycle, islice, pairwise

import pytest

from tests.deploy.prometheus import promtool
from tests.deploy.test_alerts import RULES
from tests.runbook import counted, real_daemons, real_tables  # noqa: F401 (they list their incidents)
from tests.runbook.stage import INCIDENTS, play
from tests.support.programs import ROOT

pytestmark = pytest.mark.xdist_group("runbook")

RUNBOOK = (ROOT / "docs/runbook.md").read_text()
ENTRIES = dict(re.findall(r"^## (\w+)\n\n(.*?)(?=^## |\Z)", RUNBOOK, re.M | re.S))
MINUTES = 20


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    found = [recording for incident in INCIDENTS for recording in play(*incident)]
    for story in (real_daemons.without_tls, real_daemons.with_tls):
        found += story(tmp_path_factory.mktemp(story.__name__))
    return found


def cures_in(entry):
    bold = (re.sub(r"\[(.*?)\]\(.*?\)", r"\1", words) for words in re.findall(r"\*\*(.+?)\*\*", entry))
    return {words[0].lower() + words[1:] for words in bold}


def input_series(recording, job):
    """The scrapes over and over, a minute apart. Counters go on rising at the rates that they had."""
    for key in {key for _, values in recording.scrapes for key in values}:
        name, *labels = key
        values = [values.get(key, 0) for _, values in recording.scrapes]
        if name.endswith("_total"):
            steps = pairwise(zip((time for time, _ in recording.scrapes), values, strict=True))
            values = accumulate(cycle([60 * (b - a) / (end - start) for (start, a), (end, b) in steps]))
        labels = ", ".join(f"{label}={json.dumps(value)}" for label, value in [*labels, ("job", job)])
        yield {
            "series": f"{name}{{{labels}}}",
            "values": " ".join(map(str, islice(cycle(values), MINUTES + 1))),
        }


def test_each_alert_fires_in_its_incidents_and_each_cure_ends_it(recordings, tmp_path):
    # Four minutes take in every scrape. How long each alert really waits is tested in alerts_test.yml.
    rules = [{"alert": name, "expr": rule["expr"], "for": "4m"} for name, rule in RULES.items()]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "evictd", "rules": rules}]}))
    series, checks = [], []
    for number, recording in enumerate(recordings):
        job = f"{number} {'after' if recording.cured else 'before'}: {recording.cure}"
        series += input_series(recording, job)
        firing = f'ALERTS{{alertstate="firing", alertname="{recording.alert}", job={json.dumps(job)}}}'
        expected = [] if recording.cured else [{"labels": "{}", "value": 1}]
        checks.append({"expr": f"max({firing})", "eval_time": f"{MINUTES}m", "exp_samples": expected})
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    result = subprocess.run(
        [promtool(), "test", "rules", "tests.yml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_cures_that_are_played_are_those_of_the_runbook(recordings):
    written = {(alert, cure) for alert, entry in ENTRIES.items() for cure in cures_in(entry)}
    assert {(recording.alert, recording.cure) for recording in recordings} == written


def test_each_entry_is_a_description_and_then_cures_in_bold_or_links_to_other_entries():
    assert list(ENTRIES) == list(RULES)
    for alert, entry in ENTRIES.items():
        _description, advice = entry.strip().split("\n\n")
        assert cures_in(advice), alert
        for line in advice.replace("\n  ", " ").splitlines():
            assert line.startswith("- "), line
            assert cures_in(line) or re.search(r"see .*\(#evictd\w+\)", line), line
    assert len(RUNBOOK.split()) <= 1500
