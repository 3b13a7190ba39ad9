"""The dashboard of all jobs. After a change, run `make manifests`."""

import health
from board import FLEET_UID, JOB_UID, add_rows, as_json, choice, new_board
from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import units
from panels import Panel, Query, graph
from queries import TOP, top
from table_panel import listing

JOBS = 'app="evictd", job=~"$job"'
GRAPHED = [sign(JOBS) for sign in (health.fill, health.miss_rate, health.turned_away, health.unheard_ranks)]


def link_to_job(field: str) -> dashboard.DashboardLink:
    """`field` is Grafana's name for where the job's name is, in what was clicked."""
    same_view = "${datasource:queryparam}&${__url_time_range}"
    url = f"/d/{JOB_UID}?var-job=${{{field}:percentencode}}&{same_view}"
    return dashboard.DashboardLink("The job's dashboard").url(url)


def now() -> list[Panel]:
    firing = f'count by (job) (ALERTS{{{JOBS}, alertstate="firing"}}) or 0 * max by (job) (up{{{JOBS}}})'
    alerts = health.Sign("Alerts", "Those that are firing.", units.Short, firing, {1: "red"})
    return [
        listing(
            "Jobs",
            "Every job that Prometheus scrapes, those with the most alerts first. A name leads to its dashboard.",
            link_to_job("__data.fields.job"),
            health.coordinator(JOBS),
            alerts,
            *GRAPHED,
        )
    ]


def over_time() -> list[Panel]:
    return [
        graph(
            f"{sign.title} by job",
            f"{sign.description} The {TOP} highest jobs are drawn.",
            sign.unit,
            Query(top(sign.expr), "{{job}}"),
            span=12,
        ).data_links([link_to_job("__field.labels.job")])
        for sign in GRAPHED
    ]


def build() -> dashboard.Dashboard:
    board = (
        new_board("evictd fleet", FLEET_UID, "Which training jobs need a look.")
        .refresh("30s")
        .with_variable(choice("job", "Job", 'up{app="evictd"}').all_value(".*"))
    )
    add_rows(board, {"Now": now, "Over time": over_time})
    return board


if __name__ == "__main__":
    print(as_json(build()))
