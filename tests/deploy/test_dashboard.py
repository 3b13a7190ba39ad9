"""The dashboard as a document. test_monitoring.py runs its queries."""

import json
import subprocess
import sys
import warnings
from itertools import combinations

from tests.deploy.local import DEPLOY

with warnings.catch_warnings():
    # The SDK prefers a newer format, but the classic one is what every Grafana imports and provisions.
    warnings.filterwarnings("ignore", "Prefer using dashboardv2")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models import units
    from grafana_foundation_sdk.models.dashboard import Dashboard

FILE = DEPLOY / "grafana/evictd.json"
DASHBOARD = json.loads(FILE.read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]


def through_the_schema(document):
    """Grafana's models keep only the fields that its schema has, and fill in those that it requires."""
    register_default_plugins()
    return json.loads(JSONEncoder().encode(Dashboard.from_json(document)))


def test_the_file_is_what_the_code_makes():
    made = subprocess.check_output([sys.executable, DEPLOY / "grafana/dashboard.py"], text=True)
    assert json.loads(made) == DASHBOARD, (
        "run: python deploy/grafana/dashboard.py > deploy/grafana/evictd.json"
    )


def test_it_fits_grafanas_schema():
    assert through_the_schema(DASHBOARD) == DASHBOARD


def test_the_schema_check_sees_a_wrong_key_at_any_depth():
    for kind in {panel["type"] for panel in PANELS}:
        for part in (lambda p: p, lambda p: p["options"], lambda p: p["targets"][0]):
            document = json.loads(FILE.read_text())
            part(next(panel for panel in document["panels"] if panel["type"] == kind))["colour"] = "red"
            assert through_the_schema(document) != document


def test_every_panel_has_a_description_a_unit_and_the_chosen_data_source():
    known = {value for name, value in vars(units).items() if name[0].isupper()}
    for panel in PANELS:
        unit = panel["fieldConfig"]["defaults"]["unit"]
        assert unit in known or unit.startswith("suffix:")
        assert panel["description"].endswith(".")
        assert {part["datasource"]["uid"] for part in (panel, *panel["targets"])} == {"${datasource}"}
        assert all('job="$job"' in target["expr"] for target in panel["targets"])


def test_panels_fill_the_grid_without_overlap():
    boxes = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [
        {(x, y) for x in range(b["x"], b["x"] + b["w"]) for y in range(b["y"], b["y"] + b["h"])}
        for b in boxes
    ]
    assert all(one.isdisjoint(other) for one, other in combinations(cells, 2))
    height = max(box["y"] + box["h"] for box in boxes)
    assert set().union(*cells) == {(x, y) for x in range(24) for y in range(height)}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(boxes)
