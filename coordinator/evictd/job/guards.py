"""Telling a slip in the settings from a wish to shrink.

Eviction cannot be undone, and a setting that would leave under 1% of what is held is most likely a slip.
"""

from collections.abc import Iterable, Mapping

from evictd.config import Config
from evictd.job.catalog import JobTable
from evictd_core.units import format_size

_WIPE = 100


def target_slip(target: int, held: int) -> str:
    """What is wrong with a target for tables that hold so many bytes, or an empty text."""
    if target * _WIPE >= held:
        return ""
    problem = f"a target of {format_size(target)} is under 1% of the {format_size(held)} that the tables hold"
    return f"{problem}; if no unit is missing, use set-target --force"


def count_slip(tables: Iterable[JobTable], ids: Mapping[str, int], config: Config) -> str:
    """The same for the config's counts. One that is near what the trainers declare is no slip."""
    if not config.tables or config.split == "adaptive":  # there, counts are only weights
        return ""
    for table in tables:
        configured, declared = config.table(table.name), table.definition
        count = configured and (configured.keep_count or configured.trigger_count)
        if not (configured and count and declared.evictable):
            continue
        count *= declared.shards if configured.counts_per_rank or config.scope == "rank" else 1
        expected = declared.keep_count or declared.trigger_count or ids[table.name]
        expected *= declared.shards if declared.counts_per_rank or config.scope == "rank" else 1
        if count * _WIPE < min(expected, ids[table.name]):
            problem = (
                f"a count of {count:,} is under 1% of the {ids[table.name]:,} IDs of table {table.name!r}"
            )
            return f"{problem}; if no digits are missing, trim it with `evictd evict --keep` first"
    return ""
