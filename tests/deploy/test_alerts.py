import re
import subprocess

import yaml

from tests.deploy.local import DEPLOY
from tests.deploy.prometheus import promtool
from tests.support.programs import ROOT

FOLDER = DEPLOY / "prometheus"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}


def test_the_unit_tests_pass_and_the_config_is_valid():
    for arguments in (["test", "rules", "alerts_test.yml"], ["check", "config", "prometheus.yml"]):
        result = subprocess.run([promtool(), *arguments], cwd=FOLDER, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_is_tested_both_firing_and_quiet():
    tests = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    cases = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test["alert_rule_test"]}
    assert cases == {(name, fires) for name in RULES for fires in (True, False)}


def test_each_alert_links_to_its_entry_in_the_runbook():
    assert re.findall(r"^## (Evictd\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
