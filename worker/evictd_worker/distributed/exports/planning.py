"""Rank 0's decision, from what every rank holds: whether the next export is a delta, a full copy, or both."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from evictd_core.errors import InputError
from evictd_worker.distributed.exports import contents, listing
from evictd_worker.distributed.exports.listing import Entry, Listing

_SECTION_BYTES = 256
"""About what a section takes besides its rows."""


class Part(NamedTuple):
    """What a rank says of its part of a table."""

    table: str
    shard: int
    shards: int
    columns: list[tuple[int, int]]
    declared: bool
    """Whether a placement or a topology says that the other shards exist."""
    row_bytes: int
    rows: int
    position: str | None
    """The export of this folder since which its changes are known."""
    changed: int
    evicted: int


@dataclass
class Plan:
    earlier: Listing
    entries: list[Entry]
    full_cost: int


def plan(folder: Path, by_rank: Sequence[Sequence[Part]], *, full: bool) -> Plan:
    parts = sorted((part for own in by_rank for part in own), key=lambda part: part[:4])
    if not parts:
        raise InputError("the model has no dynamic table")
    for name, own in groupby(parts, key=lambda part: part.table):
        _check_table(name, list(own))
    layout = hashlib.sha256(repr([[part[:6] for part in own] for own in by_rank]).encode()).hexdigest()

    try:
        earlier = listing.read(folder)
        number = earlier.entries[-1].number + 1 if earlier else 0
    except InputError:  # A full copy mends it.
        earlier, number = None, listing.next_number(folder)
    overhead = _SECTION_BYTES * len(parts)
    whole = sum(part.rows * part.row_bytes for part in parts)
    changes = sum(part.changed * part.row_bytes + 8 * part.evicted for part in parts)
    copy = Entry(number, uuid.uuid4().hex, None, whole + overhead)
    if full or not earlier or not _can_follow(folder, earlier, layout, parts):
        return Plan(Listing(layout, []), [copy], copy.cost)

    delta = Entry(number, copy.id, earlier.entries[-1].id, changes + overhead, earlier.entries[-1].routed)
    if earlier.has_room(delta.cost, copy.cost):
        return Plan(earlier, [delta], copy.cost)
    # A delta spares readers that are up to date the full copy, which is worth its bytes only if it is much smaller.
    return Plan(earlier, [delta, copy] if 2 * changes <= whole else [copy], copy.cost)


def _can_follow(folder: Path, earlier: Listing, layout: str, parts: Sequence[Part]) -> bool:
    return (
        earlier.layout == layout
        and {part.position for part in parts} == {earlier.entries[-1].id}
        and all(contents.size_of(folder / entry.name) == entry.nbytes for entry in earlier.entries)
    )


def _check_table(name: str, parts: Sequence[Part]) -> None:
    """That the parts, which are in order of shard, make one table."""
    shards = parts[0].shards
    if any(part.shards != shards for part in parts):
        raise InputError(f"the ranks do not agree on how many row shards table {name!r} has")
    if any(part.declared for part in parts) and (
        missing := set(range(shards)) - {part.shard for part in parts}
    ):
        raise InputError(f"no rank has row shard {min(missing)} of {shards} of table {name!r}")
    widths = set()
    for _, own in groupby(parts, key=lambda part: part.shard):
        blocks = list(own)
        columns = [column for part in blocks for run in part.columns for column in range(*run)]
        if len(set(columns)) < len(columns):
            raise InputError(f"the model has two dynamic tables called {name!r}")
        if len({part.rows for part in blocks}) > 1:
            raise InputError(f"the column blocks of table {name!r} hold different IDs")
        widths.add(frozenset(columns))
    if len(widths) > 1:
        raise InputError(f"the row shards of table {name!r} have different columns")
