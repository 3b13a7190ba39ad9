"""What has become of the rows that tables with a disk have evicted."""

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:  # the demo's own process reads these figures, and does without torch
    from evictd_worker import DynamicTBE


class DiskFigures(TypedDict):
    """Rows of one table."""

    ids: int
    """On disk now."""
    spilled: int
    restored: int
    dropped: int
    """Evicted for good, whether they never reached the disk or were dropped from it."""


def disk_figures(tbe: "DynamicTBE") -> dict[str, DiskFigures]:
    """For each table that spills."""
    on_disk, stats = tbe.spilled_counts(), tbe.stats()
    return {
        name: DiskFigures(
            ids=on_disk[name],
            spilled=own.spilled,
            restored=own.restored,
            dropped=sum(stats[name].age_buckets) - own.restored - on_disk[name],
        )
        for name, own in tbe.disk_stats().tables.items()
    }
