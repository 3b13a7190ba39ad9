"""The pieces of PromQL that panels are made of.

They aggregate `instance` away, so that a coordinator that moves to another host continues the same lines.
"""

from panels import Query

JOB = 'job="$job"'
TBE = f'{JOB}, tbe=~"$tbe"'
TABLE = f'{TBE}, table=~"$table"'
TIER = f'{JOB}, tier=~"$tier"'
TOP = 15
"""A job may have thousands of tables, so a panel draws only those with the highest values."""

# Grafana's own rate interval can be under a minute. It suits a count, but a ratio or a quantile needs its events
# in every window. These are also the alerts' windows, so that a panel shows the figure that an alert gives.
STEADY = "5m"
"""For what workers report all the time, which in a large job is every minute or two."""
ACROSS_EVICTIONS = "15m"
"""For what happens only at an eviction."""


def gauge(metric: str, labels: str, by: str = "") -> str:
    return f"max by ({by}) (evictd_{metric}{{{labels}}})"


def rate(metric: str, labels: str, by: str = "", window: str = "$__rate_interval") -> str:
    return f"sum by ({by}) (rate(evictd_{metric}{{{labels}}}[{window}]))"


def ratio(part: str, whole: str) -> str:
    return f"{part} / ({whole} > 0)"


def top(expr: str) -> str:
    return f"topk({TOP}, {expr})"


def ranking(expr: str) -> str:
    return f"sort_desc({top(expr)})"


def quantiles(histogram: str, labels: str, *percents: int) -> list[Query]:
    buckets = rate(f"{histogram}_bucket", labels, "le", ACROSS_EVICTIONS)
    return [Query(f"histogram_quantile({percent / 100}, {buckets})", f"p{percent}") for percent in percents]


HOST_USED = gauge("host_memory_bytes", JOB, "host, tier, use")
HOST_USABLE = gauge("host_usable_bytes", JOB, "host, tier")
HOST_USAGE = ratio(f"sum by (host, tier) ({HOST_USED})", HOST_USABLE)
