"""The figures that say how a job is doing, defined once for its own dashboard and for the fleet's."""

from dataclasses import dataclass, field

from grafana_foundation_sdk.models import units
from panels import Colors, Words
from queries import STEADY, gauge, rate, ratio


@dataclass(frozen=True)
class Sign:
    title: str
    description: str
    unit: str
    expr: str
    """It gives one series for each job."""
    colors: Colors = field(default_factory=dict)


STATES: Words = {
    -1: ("Down", "red"),
    0: ("Enforcing", "green"),
    1: ("Paused", "orange"),
    2: ("Observing", "blue"),
    3: ("Observing", "blue"),
    4: ("Held back", "red"),
    5: ("Never reached", "red"),
    6: ("Refusing workers", "red"),
}


def coordinator(jobs: str) -> Sign:
    """A key of STATES: the first of these conditions that gives a number."""
    live = gauge("workers", f'{jobs}, state="live"', "job")
    observing = gauge("observing", jobs, "job")
    conditions = (
        f"6 * ({live} == bool 0) > 0 and {rate('refused_streams_total', jobs, 'job')} > 0",
        f"5 * (1 - {gauge('reached', jobs, 'job')}) > 0",
        f"4 * {gauge('held_back', jobs, 'job')} > 0 and {observing} == 0",
        f"{gauge('paused', jobs, 'job')} + 2 * {observing}",
        f"max by (job) (up{{{jobs}}}) - 1",
    )
    return Sign(
        "Coordinator",
        "Until a worker is let in, the job has no budget. Settings that would wipe the tables are held back. "
        "While paused, only the ceiling holds. While observing, nothing is commanded or limited.",
        units.NoUnit,
        " or ".join(f"({condition})" for condition in conditions),
    )


def fill(jobs: str) -> Sign:
    return Sign(
        "Memory",
        "The tables' bytes over the target. Moments above 100% are normal; the ceiling is at 110% by default.",
        units.PercentUnit,
        ratio(gauge("used_bytes", jobs, "job"), gauge("memory_target_bytes", jobs, "job")),
        {1.001: "orange", 1.09: "red"},
    )


def unheard_ranks(jobs: str) -> Sign:
    by_state = gauge("workers", f'{jobs}, state=~"silent|missing"', "job, state")
    return Sign(
        "Ranks not heard",
        "Ranks that are silent, or that never connected.",
        units.Short,
        f"sum by (job) ({by_state})",
        {1: "red"},
    )


def miss_rate(jobs: str) -> Sign:
    return Sign(
        "Miss rate",
        f"Lookups of an ID that had no row, over all tables and {STEADY}. It includes IDs never seen before.",
        units.PercentUnit,
        ratio(rate("misses_total", jobs, "job", STEADY), rate("lookups_total", jobs, "job", STEADY)),
    )


def turned_away(jobs: str) -> Sign:
    """By table, as the alert is: a busy table's misses would hide a small one that gets no rows."""
    refused, misses = (
        rate(f"{name}_total", jobs, "job, table", STEADY) for name in ("turned_away_ids", "misses")
    )
    return Sign(
        "Turned away",
        f"Misses that got no row because a worker was full, over {STEADY}, in the table where that part is highest.",
        units.PercentUnit,
        f"max by (job) ({ratio(refused, misses)})",
        {0.01: "orange", 0.05: "red"},
    )
