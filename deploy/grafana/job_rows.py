"""The rows about the job as a whole, its hosts and its workers."""

import health
from grafana_foundation_sdk.models import units
from panels import Panel, Query, bars, figure, graph, state
from queries import (
    ACROSS_EVICTIONS,
    HOST_USABLE,
    HOST_USAGE,
    HOST_USED,
    JOB,
    TIER,
    TOP,
    gauge,
    quantiles,
    ranking,
    rate,
    ratio,
    top,
)

NOT_PAUSE = f'{JOB}, setting!="paused"'
REFUSALS = rate("refused_streams_total", JOB)


def _figure(sign: health.Sign) -> Panel:
    return figure(sign.title, sign.description, sign.unit, sign.expr, sign.colors)


def memory() -> list[Panel]:
    used, target = gauge("used_bytes", JOB), gauge("memory_target_bytes", JOB)
    coordinator = health.coordinator(JOB)
    return [
        state(coordinator.title, coordinator.description, coordinator.expr, health.STATES),
        _figure(health.fill(JOB)),
        figure(
            "Fullest host",
            "What the ranks account for, over the usable memory, on the host and tier where that is highest.",
            units.PercentUnit,
            f"max({HOST_USAGE})",
            {0.85: "orange", 0.95: "red"},
        ),
        _figure(health.unheard_ranks(JOB)),
        _figure(health.miss_rate(JOB)),
        _figure(health.turned_away(JOB)),
        figure(
            "Refused",
            "Workers' streams that were refused, and TLS connections that brought no call. `evictd status` says why.",
            units.CountsPerMinute,
            f"60 * {REFUSALS} or 0 * {gauge('reached', JOB)}",
            {0.001: "red"},
        ).span(6),
        figure(
            "Tables at their floor",
            "Tables that are left only their floor, by tables that are not evictable, the index of spilled rows "
            "or their own fixed bytes.",
            units.Short,
            f"sum({gauge('table_at_floor', JOB, 'table')})",
            {1: "orange"},
        ).span(6),
        figure(
            "Hosts short of memory",
            "Their tables do not grow. The row Hosts shows which they are, and whether a cut can cure them.",
            units.Short,
            f"sum({gauge('hosts_under_pressure', JOB, 'state')})",
            {1: "red"},
        ).span(6),
        state(
            "Overrides",
            "What an operator has set with `evictd set-target`. It outranks the config until it is cleared.",
            f"sum({gauge('override_active', NOT_PAUSE, 'setting')})",
            {0: ("None", "green"), 1: ("Target", "orange"), 2: ("Target and ceiling", "orange")},
        ).span(6),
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
        graph(
            "Hosts under pressure",
            "A short host waits out the grace period, and is then cut if that can cure it. Growth stops meanwhile.",
            units.Short,
            Query(gauge("hosts_under_pressure", JOB, "state"), "{{state}}"),
            span=12,
            stacked=True,
        ).decimals(0),
        graph(
            "Shortfall by host",
            "The memory that a host lacks.",
            units.BytesIEC,
            Query(top(gauge("host_shortfall_bytes", JOB, "host")), "{{host}}"),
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
            "A rank at 100% asks for more, and makes room by itself if there is none.",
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
            f"From the deciding report to a shard's acknowledgement, over {ACROSS_EVICTIONS}. "
            "It includes the wait for the step to end.",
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
        graph(
            "Refusals by status",
            "A refused worker calls every second. UNAVAILABLE is a TLS connection that brought no call.",
            units.CountsPerSecond,
            Query(rate("refused_streams_total", JOB, "code"), "{{code}}"),
            stacked=True,
        ).no_value("Nobody was refused"),
        graph(
            "Dropped statistics",
            "Left out because they made no sense. The budget holds, but advice and adaptive shares see less.",
            units.CountsPerMinute,
            Query(f"60 * {rate('dropped_statistics_total', JOB)}", "dropped"),
        ),
        graph(
            "Coordinator memory",
            "Its resident memory, which grows with the workers and the tables.",
            units.BytesIEC,
            Query(f"max(process_resident_memory_bytes{{{JOB}}})", "resident"),
        ),
        graph(
            "Time until the certificate expires",
            "Of those that the coordinator uses now. It takes up new ones without a restart.",
            units.Seconds,
            Query(f"{gauge('certificate_expiry_timestamp_seconds', JOB)} - time()", "left"),
            span=24,
        ).no_value("TLS is off"),
    ]
