"""The dashboards as documents. test_monitoring.py and test_panel_figures.py run their queries."""

import json
import re
import subprocess
import sys
import warnings
from copy import deepcopy
from itertools import combinations
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.deploy.local import DEPLOY

with warnings.catch_warnings():
    # The SDK prefers a newer format, but the classic one is what every Grafana imports and provisions.
    warnings.filterwarnings("ignore", "Prefer using dashboardv2")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models import units
    from grafana_foundation_sdk.models.dashboard import Dashboard

DASHBOARD, FLEET = (json.loads((DEPLOY / f"grafana/{name}.json").read_text()) for name in ("evictd", "fleet"))
both = pytest.mark.parametrize("board", [DASHBOARD, FLEET], ids=["job", "fleet"])


def panels_of(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


PANELS = panels_of(DASHBOARD)


def filled_in(expr, variables):
    """As Grafana would. An unknown variable is an error."""
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], expr)


def through_the_schema(document):
    """Grafana's models keep only the fields that its schema has, and fill in those that it requires."""
    register_default_plugins()
    return json.loads(JSONEncoder().encode(Dashboard.from_json(document)))


@both
def test_the_file_is_what_the_code_makes(board):
    code = DEPLOY / "grafana" / ("fleet.py" if board is FLEET else "dashboard.py")
    assert json.loads(subprocess.check_output([sys.executable, code])) == board, "run `make manifests`"


@both
def test_it_fits_grafanas_schema(board):
    assert through_the_schema(board) == board


def test_the_schema_check_sees_a_wrong_key_at_any_depth():
    for kind in {panel["type"] for panel in PANELS}:
        for part in (lambda p: p, lambda p: p["options"], lambda p: p["targets"][0]):
            document = deepcopy(DASHBOARD)
            part(next(panel for panel in document["panels"] if panel["type"] == kind))["colour"] = "red"
            assert through_the_schema(document) != document


@both
def test_every_panel_has_a_description_a_unit_and_the_chosen_data_source(board):
    known = {value for name, value in vars(units).items() if name[0].isupper()}
    jobs = 'job=~"$job"' if board is FLEET else 'job="$job"'
    for panel in panels_of(board):
        unit = panel["fieldConfig"]["defaults"]["unit"]
        assert unit in known or unit.startswith("suffix:")
        assert panel["description"].endswith(".")
        assert {part["datasource"]["uid"] for part in (panel, *panel["targets"])} == {"${datasource}"}
        assert all(jobs in target["expr"] for target in panel["targets"])


def test_every_panel_of_the_fleet_leads_to_the_clicked_jobs_dashboard_and_that_leads_back():
    assert "job" in [variable["name"] for variable in DASHBOARD["templating"]["list"]]
    for panel in panels_of(FLEET):
        fields, clicked = panel["fieldConfig"], "__field.labels.job"
        if panel["type"] == "table":
            (column,) = (
                one["properties"] for one in fields["overrides"] if one["matcher"]["options"] == "job"
            )
            (link,), clicked = (
                next(one["value"] for one in column if one["id"] == "links"),
                "__data.fields.job",
            )
        else:
            (link,) = fields["defaults"]["links"]
        url = urlsplit(link["url"])
        assert url.path == f"/d/{DASHBOARD['uid']}"
        assert parse_qs(url.query)["var-job"] == [f"${{{clicked}:percentencode}}"]
    assert [urlsplit(link["url"]).path for link in DASHBOARD["links"]] == [f"/d/{FLEET['uid']}"]


@both
def test_panels_fill_the_grid_without_overlap(board):
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        {(x, y) for x in range(b["x"], b["x"] + b["w"]) for y in range(b["y"], b["y"] + b["h"])}
        for b in boxes
    ]
    assert all(one.isdisjoint(other) for one, other in combinations(cells, 2))
    height = max(box["y"] + box["h"] for box in boxes)
    assert set().union(*cells) == {(x, y) for x in range(24) for y in range(height)}
    assert len({panel["id"] for panel in board["panels"]}) == len(boxes)
