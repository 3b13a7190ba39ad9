"""The row about spilled rows. A job in which no table spills has none of its series."""

from grafana_foundation_sdk.models import units
from panels import Panel, Query, graph
from queries import JOB, STEADY, TABLE, TOP, gauge, rate, top


def disk() -> list[Panel]:
    on_disk = gauge("table_disk_bytes", TABLE, "table")
    panels = [
        graph(
            "Rows in memory and on disk",
            "Where the chosen tables' rows are now.",
            units.Short,
            Query(f"sum({gauge('table_ids', TABLE, 'table')})", "in memory"),
            Query(f"sum({gauge('table_disk_ids', TABLE, 'table')})", "on disk"),
            stacked=True,
        ),
        graph(
            "Rows spilled and restored",
            "Rows that went to disk, and those that came back as they had left.",
            units.CountsPerSecond,
            Query(rate("spilled_ids_total", TABLE), "spilled"),
            Query(rate("restored_ids_total", TABLE), "restored"),
        ),
        graph(
            "Rows dropped, by cause",
            "Rows that are gone for good. eviction is from a table that does not spill. disk_target and manual were "
            "meant; disk_fault and damage were not.",
            units.CountsPerSecond,
            Query(rate("dropped_ids_total", TABLE, "cause"), "{{cause}}"),
            stacked=True,
        ),
        graph(
            "Disk against its target",
            "The target is for the spilled rows of one replica. Files hold every replica, and up to twice their rows.",
            units.BytesIEC,
            Query(gauge("disk_used_bytes", JOB), "spilled rows"),
            Query(gauge("disk_file_bytes", JOB), "files"),
            Query(f"{gauge('disk_target_bytes', JOB)} > 0", "target", limit=True, color="orange"),
            span=6,
        ),
        graph(
            "Table bytes on disk",
            f"The {TOP} tables with most on disk, with their shares of the disk target dashed.",
            units.BytesIEC,
            Query(top(on_disk), "{{table}}"),
            Query(
                f"{gauge('table_disk_share_bytes', TABLE, 'table')} > 0 and {top(on_disk)}",
                "{{table}} share",
                limit=True,
            ),
            span=6,
        ),
        graph(
            "Memory of the index",
            "What finds spilled rows. It comes off the memory target, and disk_target bounds it.",
            units.BytesIEC,
            Query(gauge("disk_index_bytes", JOB), "index"),
            span=6,
        ),
        graph(
            "Written to disk",
            "By all ranks, with compactions.",
            units.BytesPerSecondIEC,
            Query(rate("disk_written_bytes_total", JOB), "written"),
            span=6,
        ),
        graph(
            "Time waiting for the disk",
            f"The part of each rank's last {STEADY} in which training waited. Above the line, the disk sets the pace.",
            units.PercentUnit,
            Query(top(rate("worker_disk_wait_seconds_total", JOB, "rank", STEADY)), "rank {{rank}}"),
            span=12,
            line_at=0.5,
        ),
        graph(
            "Trouble with the disk",
            "Ranks that cannot spill and so drop what they evict, and 1 while disk_target is held back. "
            "`evictd status` says why.",
            units.Short,
            Query(gauge("disks_in_trouble", JOB), "ranks that cannot spill", color="red"),
            Query(gauge("disk_held_back", JOB), "target held back", color="orange"),
            span=12,
        ).decimals(0),
    ]
    return [panel.no_value("No table spills") for panel in panels]
