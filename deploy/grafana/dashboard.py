"""The dashboard of one job. After a change, run `make manifests`."""

from board import FLEET_UID, JOB_UID, add_rows, as_json, choice, new_board, variable
from disk_row import disk
from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.dashboard import DashboardLinkType
from job_rows import hosts, memory, workers
from panels import SOURCE
from queries import JOB, TBE, rate
from table_rows import advice, costs, evictions, tables, tbes

ROWS = {
    "Memory": memory,
    "TBEs": tbes,
    "Tables": tables,
    "Evictions": evictions,
    "What eviction costs the model": costs,
    "Disk": disk,
    "Where memory helps": advice,
    "Hosts": hosts,
    "Workers and control": workers,
}


def annotation(name: str, reasons: str, color: str) -> dashboard.AnnotationQuery:
    fired = rate("triggers_total", f'{TBE}, reason=~"{reasons}"', "tbe, reason")
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(SOURCE)
        .enable(True)
        .icon_color(color)
        .expr(f"{fired} > 0")
        .step("15s")
        .title_format("Eviction: {{reason}}")
        .text_format("TBE {{tbe}}")
        .tag_keys("tbe,reason")
    )


def build() -> dashboard.Dashboard:
    description = "Whether a training job's embedding memory is safe, and what eviction costs its model."
    fleet = dashboard.DashboardLink("All jobs").type(DashboardLinkType.LINK).icon("dashboard").keep_time(True)
    board = (
        new_board("evictd", JOB_UID, description)
        .refresh("10s")
        .link(fleet.url(f"/d/{FLEET_UID}?${{datasource:queryparam}}"))
        .with_variable(variable("job", "Job", "evictd_build_info"))
        .with_variable(choice("tbe", "TBE", f"evictd_table_bytes{{{JOB}}}").all_value(".*"))
        .with_variable(choice("table", "Table", f"evictd_table_bytes{{{TBE}}}").all_value(".*"))
        .with_variable(choice("tier", "Tier", f"evictd_host_usable_bytes{{{JOB}}}"))
    )
    ids = add_rows(board, ROWS)

    # Routine evictions can be constant, and would cover every graph.
    on_one_graph = dashboard.AnnotationPanelFilter().ids([ids["Memory against target and ceiling"]])
    board.annotation(
        annotation("Routine evictions", "id_count|memory|steps|disk", "blue").filter(on_one_graph)
    )
    return board.annotation(annotation("Other evictions", "host_pressure|local|manual", "red"))


if __name__ == "__main__":
    print(as_json(build()))
