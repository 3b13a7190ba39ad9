"""The dashboard. After a change, run `python deploy/grafana/dashboard.py > deploy/grafana/evictd.json`.

Each row is a function that lists its panels, which fill lines of 24 columns from the left.
"""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from panels import SOURCE, Panel, Query, bars, figure, graph, state
from queries import JOB, TABLE, TBE, TIER, TOP, gauge, quantiles, ranking, rate, ratio, top

HOST_USED = gauge("host_memory_bytes", JOB, "host, tier, use")
HOST_USABLE = gauge("host_usable_bytes", JOB, "host, tier")
HOST_USAGE = ratio(f"sum by (host, tier) ({HOST_USED})", HOST_USABLE)


def memory() -> list[Panel]:
    used, target = gauge("used_bytes", JOB), gauge("memory_target_bytes", JOB)
    modes = f"{gauge('paused', JOB)} + 2 * {gauge('observing', JOB)}"
    return [
        state(
            "Coordinator",
            "While paused, only the ceiling holds. While observing, nothing is commanded or limited.",
            f"{modes} or max(up{{{JOB}}}) - 1",
            {
                -1: ("Down", "red"),
                0: ("Enforcing", "green"),
                1: ("Paused", "orange"),
                2: ("Observing", "blue"),
                3: ("Observing", "blue"),
            },
        ),
        figure(
            "Memory",
            "The tables' bytes over the target. Moments above 100% are normal; the ceiling is at 110% by default.",
            units.PercentUnit,
            ratio(used, target),
            {1.001: "orange", 1.09: "red"},
        ),
        figure(
            "Fullest host",
            "What the ranks account for, over the usable memory, on the host and tier where that is highest.",
            units.PercentUnit,
            f"max({HOST_USAGE})",
            {0.85: "orange", 0.95: "red"},
        ),
        figure(
            "Ranks not heard",
            "Ranks that are silent, or that never connected.",
            units.Short,
            f'sum(evictd_workers{{{JOB}, state=~"silent|missing"}})',
            {1: "red"},
        ),
        figure(
            "Miss rate",
            "Lookups of an ID that had no row, over all tables. It includes IDs never seen before.",
            units.PercentUnit,
            ratio(rate("misses_total", JOB), rate("lookups_total", JOB)),
        ),
        figure(
            "Turned away",
            "New IDs that got no row because a worker was full, over all misses.",
            units.PercentUnit,
            ratio(rate("turned_away_ids_total", JOB), rate("misses_total", JOB)),
            {0.01: "orange", 0.05: "red"},
        ),
        graph(
            "Memory against target and ceiling",
            "Bytes of all tables, for one replica. Eviction pulls them under the target. No worker grows past "
            "its allowance, and the allowances stay under the ceiling.",
            units.BytesIEC,
            Query(used, "tables", color="blue"),
            Query(gauge("allowance_bytes", JOB), "allowances", color="purple"),
            Query(target, "target", limit=True, color="orange"),
            Query(gauge("ceiling_bytes", JOB), "ceiling", limit=True, color="red"),
            span=24,
        ),
    ]


def tbes() -> list[Panel]:
    return [
        graph(
            "TBE bytes against share",
            "A TBE fires, with the reason memory, when this passes 100%.",
            units.PercentUnit,
            Query(
                top(ratio(gauge("tbe_bytes", TBE, "tbe"), gauge("tbe_share_bytes", TBE, "tbe"))), "{{tbe}}"
            ),
            span=12,
            line_at=1,
        ),
        graph(
            "TBE IDs against trigger count",
            "A TBE fires, with the reason id_count, when this passes 100%.",
            units.PercentUnit,
            Query(top(ratio(gauge("tbe_ids", TBE, "tbe"), gauge("tbe_trigger_ids", TBE, "tbe"))), "{{tbe}}"),
            span=12,
            line_at=1,
        ).no_value("No table has a trigger count"),
    ]


def tables() -> list[Panel]:
    size, share = gauge("table_bytes", TABLE, "table"), gauge("table_share_bytes", TABLE, "table")
    ids, trigger = gauge("table_ids", TABLE, "table"), gauge("table_trigger_ids", TABLE, "table")
    return [
        bars(
            "Table bytes against share",
            "A table may run over its share while its TBE has room. When the TBE fires, those over are evicted.",
            Query(ranking(ratio(size, share)), "{{table}}"),
            {1: "orange"},
        ),
        graph(
            "Table bytes",
            f"The {TOP} largest tables, with their shares dashed.",
            units.BytesIEC,
            Query(top(size), "{{table}}"),
            Query(f"{share} and {top(size)}", "{{table}} share", limit=True),
        ),
        graph(
            "Table IDs",
            f"The {TOP} tables with the most IDs, with their trigger counts dashed.",
            units.Short,
            Query(top(ids), "{{table}}"),
            Query(f"{trigger} and {top(ids)}", "{{table}} trigger", limit=True),
        ),
    ]


def evictions() -> list[Panel]:
    return [
        graph(
            "Decisions by reason",
            "id_count, memory and steps are routine. host_pressure is a host that ran short, local a worker "
            "that evicted by itself, and manual an operator. `evictd history` explains each.",
            units.CountsPerMinute,
            Query(f"60 * {rate('triggers_total', TBE, 'reason')}", "{{reason}}"),
            stacked=True,
        ),
        graph(
            "Evicted IDs by reason",
            "Rows freed, under the first reason of their decision.",
            units.CountsPerSecond,
            Query(rate("evicted_ids_total", TABLE, "reason"), "{{reason}}"),
            stacked=True,
        ),
        graph(
            "Evicted bytes by table",
            "Memory given back.",
            units.BytesPerSecondIEC,
            Query(top(rate("evicted_bytes_total", TABLE, "table")), "{{table}}"),
            stacked=True,
        ),
    ]


def costs() -> list[Panel]:
    misses, lookups = rate("misses_total", TABLE, "table"), rate("lookups_total", TABLE, "table")
    returns, evicted = rate("returned_ids_total", TABLE, "table"), rate("evicted_ids_total", TABLE, "table")
    return [
        graph(
            "Miss rate by table",
            "Lookups of an ID that had no row. Part of it is new IDs, which no budget would have held.",
            units.PercentUnit,
            Query(top(ratio(misses, lookups)), "{{table}}"),
            span=6,
        ),
        graph(
            "Returns of evicted IDs",
            "IDs that came back and started afresh, over the IDs evicted. Above the line, a table thrashes.",
            units.PercentUnit,
            Query(top(ratio(returns, evicted)), "{{table}}"),
            span=6,
            line_at=0.5,
        ),
        graph(
            "Age at eviction",
            "Steps since an evicted row's last lookup. If it falls, rows that are still in use are going.",
            "suffix: steps",
            *quantiles("eviction_age_steps", TABLE, 10, 50, 90),
            span=6,
        ),
        graph(
            "IDs turned away",
            "New IDs that got a zero row and no update, because their worker was at its allowance.",
            units.CountsPerSecond,
            Query(top(rate("turned_away_ids_total", TABLE, "table")), "{{table}}"),
            span=6,
        ),
    ]


def advice() -> list[Panel]:
    share, best = (
        gauge("table_share_bytes", TABLE, "table"),
        gauge("table_advised_share_bytes", TABLE, "table"),
    )
    return [
        graph(
            "Shares and best shares",
            "The best split by the tables' miss curves is dashed. Adaptive shares move towards it; under the split "
            "thresholds it is advice. `evictd history` gives the reason for each move.",
            units.BytesIEC,
            Query(top(share), "{{table}}"),
            Query(f"{best} and {top(share)}", "{{table}} best", limit=True),
            span=6,
        ),
        graph(
            "What a byte is worth",
            "The misses that one more byte saves in a table, over the job's average. "
            "Bytes move from below the line to above it.",
            units.Short,
            Query(top(gauge("table_byte_value_ratio", TABLE, "table")), "{{table}}"),
            span=6,
            line_at=1,
        ),
        graph(
            "Misses that 10% more would save",
            "Of all the job's misses, if one table's share grew by a tenth.",
            units.PercentUnit,
            Query(top(gauge("table_more_memory_saving_ratio", TABLE, "table")), "{{table}}"),
            span=6,
            stacked=True,
        ),
        graph(
            "More memory against a better split",
            "The job's misses that 10% more memory would save, and those that the best split would save for nothing.",
            units.PercentUnit,
            Query(gauge("more_memory_saving_ratio", JOB), "10% more memory"),
            Query(gauge("advice_saving_ratio", JOB), "the best split"),
            span=6,
        ),
    ]


def hosts() -> list[Panel]:
    fullest = (
        f"and on (host, tier) topk(1, {HOST_USAGE} and {gauge('host_usable_bytes', TIER, 'host, tier')})"
    )
    by_use = graph(
        "The fullest host's $tier, by use",
        "Dynamic tables, static tables, dense layers and KJT (the sparse inputs), with the usable memory dashed. "
        "Static, dense and KJT are what the trainers declared as their footprints.",
        units.BytesIEC,
        Query(f"sum by (use) ({HOST_USED} {fullest})", "{{use}}"),
        Query(f"sum({HOST_USABLE} {fullest})", "usable", limit=True, color="red"),
        span=24,
        stacked=True,
    )
    return [
        bars(
            "Hosts by tier",
            "Tables, dense layers and KJT, over the tier's memory less the reserve.",
            Query(ranking(HOST_USAGE), "{{host}} {{tier}}"),
            {0.85: "orange", 0.95: "red"},
            span=12,
        ),
        graph(
            "Free DDR",
            "What the tightest hosts could still allocate, after everything else that runs there.",
            units.BytesIEC,
            Query(f"bottomk({TOP}, {gauge('host_free_bytes', JOB, 'host')})", "{{host}}"),
            span=12,
        ),
        by_use.repeat("tier").repeat_direction("h"),  # a CPU job has no panel for HBM
    ]


def workers() -> list[Panel]:
    charged, allowed = (gauge(f"worker_{kind}_bytes", JOB, "rank") for kind in ("charged", "allowance"))
    return [
        graph(
            "Ranks by state",
            "A silent rank stopped reporting, a missing one never connected, and one that left said goodbye.",
            units.Short,
            Query(gauge("workers", JOB, "state"), "{{state}}"),
            stacked=True,
        ).decimals(0),
        bars(
            "Ranks against allowance",
            "A rank at 100% turns new IDs away until it is granted more, or evicts.",
            Query(ranking(ratio(charged, allowed)), "rank {{rank}}"),
            {0.99: "orange"},
        ),
        graph(
            "Time since a rank's last report",
            "A live rank sends at least a heartbeat every second, or every few in a job of thousands.",
            units.Seconds,
            Query(top(gauge("worker_report_age_seconds", JOB, "rank")), "rank {{rank}}"),
        ),
        graph(
            "Control latency",
            "From the deciding report to a shard's acknowledgement. It includes the wait for the step to end.",
            units.Seconds,
            *quantiles("acknowledgement_seconds", JOB, 50, 99),
        ),
        graph(
            "Messages",
            "Reports and heartbeats that came in, and commands that went out.",
            units.CountsPerSecond,
            Query(rate("reports_total", JOB), "reports"),
            Query(rate("commands_total", JOB), "commands"),
        ),
        graph(
            "Coordinator CPU",
            "Of one core, which is all that it can use.",
            units.PercentUnit,
            Query(f"sum(rate(process_cpu_seconds_total{{{JOB}}}[$__rate_interval]))", "CPU"),
        ),
    ]


ROWS = {
    "Memory": memory,
    "TBEs": tbes,
    "Tables": tables,
    "Evictions": evictions,
    "What eviction costs the model": costs,
    "Where memory helps": advice,
    "Hosts": hosts,
    "Workers and control": workers,
}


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
    board = (
        dashboard.Dashboard("evictd")
        .uid("evictd")
        .description("Whether a training job's embedding memory is safe, and what eviction costs its model.")
        .tags(["evictd"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("job", "Job", "evictd_build_info"))
        .with_variable(choice("tbe", "TBE", f"evictd_table_bytes{{{JOB}}}").all_value(".*"))
        .with_variable(choice("table", "Table", f"evictd_table_bytes{{{TBE}}}").all_value(".*"))
        .with_variable(choice("tier", "Tier", f"evictd_host_usable_bytes{{{JOB}}}"))
    )
    ids: dict[str | None, int] = {}
    for number, (title, panels) in enumerate(ROWS.items(), start=1):
        board.with_row(dashboard.Row(title).id(100 * number))
        for panel_id, panel in enumerate(panels(), start=100 * number + 1):
            board.with_panel(panel.id(panel_id))
            ids[panel.build().title] = panel_id

    # Routine evictions can be constant, and would cover every graph.
    on_one_graph = dashboard.AnnotationPanelFilter().ids([ids["Memory against target and ceiling"]])
    board.annotation(annotation("Routine evictions", "id_count|memory|steps", "blue").filter(on_one_graph))
    return board.annotation(annotation("Other evictions", "host_pressure|local|manual", "red"))


if __name__ == "__main__":
    print(JSONEncoder(indent=2, sort_keys=True).encode(build().build()))
