"""What the dashboards have in common. Each row is a function that lists its panels, which fill lines of 24 columns."""

from collections.abc import Callable, Mapping

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from panels import SOURCE, Panel

JOB_UID, FLEET_UID = "evictd", "evictd-fleet"


def new_board(title: str, uid: str, description: str) -> dashboard.Dashboard:
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["evictd"])
        .time("now-30m", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def variable(name: str, label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )


def choice(name: str, label: str, series: str) -> dashboard.QueryVariable:
    """A variable of several values, which starts with all of them."""
    everything = VariableOption(text="All", value="$__all")
    return variable(name, label, series).multi(True).include_all(True).current(everything)


def add_rows(
    board: dashboard.Dashboard, rows: Mapping[str, Callable[[], list[Panel]]]
) -> dict[str | None, int]:
    """Returns each panel's ID, by its title."""
    ids = {}
    for number, (title, panels) in enumerate(rows.items(), start=1):
        board.with_row(dashboard.Row(title).id(100 * number))
        for panel_id, panel in enumerate(panels(), start=100 * number + 1):
            board.with_panel(panel.id(panel_id))
            ids[panel.build().title] = panel_id
    return ids


def as_json(board: dashboard.Dashboard) -> str:
    return JSONEncoder(indent=2, sort_keys=True).encode(board.build())
