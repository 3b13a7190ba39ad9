"""The rows about TBEs and tables."""

from grafana_foundation_sdk.models import units
from panels import Panel, Query, bars, graph
from queries import (
    ACROSS_EVICTIONS,
    JOB,
    STEADY,
    TABLE,
    TBE,
    TOP,
    gauge,
    quantiles,
    ranking,
    rate,
    ratio,
    top,
)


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
        graph(
            "Floors",
            "1 while a table is down to its floor, with the cause.",
            units.Short,
            Query(top(f"{gauge('table_at_floor', TABLE, 'table, cause')} > 0"), "{{table}}: {{cause}}"),
            span=24,
            stacked=True,
        )
        .decimals(0)
        .no_value("No table is at its floor"),
    ]


def evictions() -> list[Panel]:
    return [
        graph(
            "Decisions by reason",
            "id_count, memory, steps and disk are routine. host_pressure is a host that ran short, local a worker "
            "that evicted by itself, and manual an operator. `evictd history` explains each.",
            units.CountsPerMinute,
            Query(f"60 * {rate('triggers_total', TBE, 'reason')}", "{{reason}}"),
            span=6,
            stacked=True,
        ),
        graph(
            "Outcomes",
            "How commanded decisions ended. One is abandoned if a rank leaves, and withdrawn if its cause passes.",
            units.CountsPerMinute,
            Query(f"60 * {rate('outcomes_total', JOB, 'state')}", "{{state}}"),
            span=6,
            stacked=True,
        ),
        graph(
            "Evicted IDs by reason",
            "Rows that left memory, to be spilled or dropped, under the first reason of their decision.",
            units.CountsPerSecond,
            Query(rate("evicted_ids_total", TABLE, "reason"), "{{reason}}"),
            span=6,
            stacked=True,
        ),
        graph(
            "Evicted bytes by table",
            "Memory given back.",
            units.BytesPerSecondIEC,
            Query(top(rate("evicted_bytes_total", TABLE, "table")), "{{table}}"),
            span=6,
            stacked=True,
        ),
    ]


def costs() -> list[Panel]:
    def over(window: str, part: str, whole: str) -> Query:
        rates = (rate(f"{name}_total", TABLE, "table", window) for name in (part, whole))
        return Query(top(ratio(*rates)), "{{table}}")

    return [
        graph(
            "Miss rate by table",
            f"Lookups of an ID that had no row, over {STEADY}. Part of it is new IDs, which no budget would have held.",
            units.PercentUnit,
            over(STEADY, "misses", "lookups"),
        ),
        graph(
            "Returns of evicted IDs",
            f"IDs that came back and started afresh, over the IDs evicted in {ACROSS_EVICTIONS}. "
            "Above the line, a table thrashes, unless they are under 1% of its lookups.",
            units.PercentUnit,
            over(ACROSS_EVICTIONS, "returned_ids", "evicted_ids"),
            line_at=0.5,
        ),
        graph(
            "Returns among lookups",
            f"The same IDs, over the lookups in {ACROSS_EVICTIONS}. Above this line a table thrashes too: "
            "one that is far too small forgets most evicted IDs before they return.",
            units.PercentUnit,
            over(ACROSS_EVICTIONS, "returned_ids", "lookups"),
            line_at=0.1,
        ),
        graph(
            "Age at eviction",
            f"Steps since an evicted row's last lookup, over {ACROSS_EVICTIONS}. "
            "If it falls, rows that are still in use are going.",
            "suffix: steps",
            *quantiles("eviction_age_steps", TABLE, 10, 50, 90),
            span=12,
        ),
        graph(
            "IDs turned away",
            "New IDs that got a zero row and no update, because their worker was full and could not make room.",
            units.CountsPerSecond,
            Query(top(rate("turned_away_ids_total", TABLE, "table")), "{{table}}"),
            span=12,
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
        graph(
            "What a miss costs",
            "The loss that a miss adds in a table, over the job's average, going by the gradients. "
            'Under objective = "loss", the misses in the panels above are weighted by it.',
            units.Short,
            Query(top(gauge("table_miss_cost_ratio", TABLE, "table")), "{{table}}"),
            span=12,
            line_at=1,
        ).no_value("No gradients have been seen"),
        graph(
            "Shares and the best shares for the loss",
            'The split with the least loss is dashed. Adaptive shares move towards it under objective = "loss"; '
            "under other settings it is advice.",
            units.BytesIEC,
            Query(top(share), "{{table}}"),
            Query(
                f"{gauge('table_share_for_loss_bytes', TABLE, 'table')} and {top(share)}",
                "{{table}} best",
                limit=True,
            ),
            span=12,
        ),
    ]
