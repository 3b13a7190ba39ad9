"""What a worker says about a table: what it is, which part is here, and how it fares."""

import re
from dataclasses import dataclass

from evictd_core.division import Counts
from evictd_core.errors import InputError

MAX_NAME_LENGTH = 256
LONGEST_ERROR = 500
"""The characters that are kept of what a worker says went wrong."""

AGE_BOUNDS = (1, 4, 16, 64, 256, 1024, 4096, 16384, 65536, 262144)
"""Inclusive upper bounds, in steps, of the buckets for age at eviction. A last bucket takes the rest."""

_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
"""Control characters other than tabs and line ends, and what UTF-8 cannot hold."""


def most_given_up(ids: Counts) -> Counts:
    """The rows that a table gives up for one step's new IDs: a third of them."""
    return ids // 3 + 1


def check_name(kind: str, name: object) -> None:
    """Refuse a name that could not serve as a metric label."""
    if not isinstance(name, str) or not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise InputError(f"a {kind} name is text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}")
    if found := _NOT_TEXT.search(name):
        what = (
            "a control character"
            if found[0] < "\xa0"
            else "a lone surrogate, as from bytes that are not UTF-8"
        )
        raise InputError(f"the {kind} name {name!r:.60} has {found[0]!r}, which is {what}")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The part of a table that one rank holds.

    Row shards hold different IDs. Column blocks hold different columns of the same IDs; a rank with
    several column shards declares them as one block. Replicas hold the same columns of the same IDs.
    The ranks that hold the same IDs are the shard's *copies*, and `copy_ranks` lists them, this one included.
    """

    shard: int = 0
    shards: int = 1
    block: int = 0
    blocks: int = 1
    replica: int = 0
    replicas: int = 1
    copy_ranks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for axis in ("shard", "block", "replica"):
            index, size = getattr(self, axis), getattr(self, f"{axis}s")
            if not 0 <= index < size:
                raise InputError(f"{axis} {index} of {size} does not exist; {axis}s count from 0")

    @property
    def copies(self) -> int:
        return self.blocks * self.replicas


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A table as one rank declares it. Its bytes there are `fixed_bytes` + IDs × `row_bytes`."""

    name: str
    row_bytes: int
    fixed_bytes: int = 0
    trigger_count: int | None = None
    keep_count: int | None = None
    counts_per_rank: bool = False
    """Whether the two counts are for one row shard, as FBGEMM's and TorchRec's are."""
    evictable: bool = True
    placement: Placement | None = None
    """None leaves it to the agent: its topology decides, or else each rank holds its own row shard."""
    spill_of: str | None = None
    """Set if this stands for the rows that the named table has on disk. The bytes above are their cost in memory."""
    disk_row_bytes: int = 0

    def __post_init__(self) -> None:
        check_name("table", self.name)
        for key, least in (("row_bytes", 1), ("fixed_bytes", 0), ("trigger_count", 1), ("keep_count", 1)):
            value = getattr(self, key)
            if value is None and key.endswith("_count"):
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise InputError(
                    f"table {self.name!r}: {key} is {value!r}; use an integer of {least} or more"
                )
        if self.keep_count is not None and self.keep_count > (self.trigger_count or 0):
            raise InputError(
                f"table {self.name!r}: keep_count {self.keep_count} needs a trigger_count "
                f"at least as large, and that is {self.trigger_count}"
            )


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """Running totals of one rank's training lookups in a table. They never fall."""

    lookups: int = 0
    misses: int = 0
    """Lookups of an ID that had no row when its batch began, in memory or on disk."""
    turned_away: int = 0
    """New IDs that got no row because the allowance was full, counted once a batch."""
    returns: int = 0
    """IDs that were given a row again after an eviction, as far as the table remembers."""
    age_buckets: tuple[int, ...] = (0,) * (len(AGE_BOUNDS) + 1)
    """Evicted rows by steps since their last lookup: a count for each of `AGE_BOUNDS`, and one for the rest."""
    age_sum: int = 0
    non_finite: int = 0
    """Gradients of rows that were dropped because they were NaN or infinite."""
