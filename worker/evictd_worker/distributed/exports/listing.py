"""Which exports a folder has. An export exists from the moment that the listing names it.

    exports.evictd      the listing, a frame that is replaced in one step
    full-NUMBER-ID/     every row, as it was at that export
    delta-NUMBER-ID/    what that export changed

A reader holds a shared lock on each of those folders while it needs it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from evictd_core.errors import InputError
from evictd_worker.distributed import files
from evictd_worker.distributed.exports.contents import read_facts, write_facts

NAME = "exports.evictd"
_OURS = re.compile(r"(full|delta)-\d{6,}-[0-9a-f]{32}")

_MOST_DELTAS = 128
"""A reader opens a folder for each."""
_MOST_GROWTH = 2
"""All that is listed may be this many times the size of a full copy."""


@dataclass(frozen=True)
class ExportReport:
    """What `save_export` wrote, or `load_export` applied. It is false if there was nothing new."""

    number: int
    """Of the folder's latest export, which the module now holds. They count from 0, and on through restarts."""
    full: bool = False
    """Whether there was a full copy."""
    deltas: int = 0
    rows: int = 0
    """Rows that were written, once for each copy or delta that has them."""
    evicted: int = 0
    """IDs that deltas removed."""

    def __bool__(self) -> bool:
        return self.full or self.deltas > 0


@dataclass(frozen=True)
class Entry:
    """A full copy or a delta. An export that has both gives them one number and ID."""

    number: int
    id: str
    after: str | None
    """The export that a delta builds on."""
    cost: int
    """Its bytes, as far as they could be told before it was written."""
    routed: bool = True
    """Whether every row of the job is known to be in the shard that `row_shard` gives."""
    nbytes: int = 0

    @property
    def full(self) -> bool:
        return self.after is None

    @property
    def name(self) -> str:
        return f"{'full' if self.full else 'delta'}-{self.number:06}-{self.id}"


@dataclass(frozen=True)
class Listing:
    layout: str
    """A digest of the job's tables, and of which rank holds what."""
    entries: Sequence[Entry]
    """In order, each delta building on the entry before. There is one full copy, which comes after its own delta."""

    def has_room(self, delta_cost: int, full_cost: int) -> bool:
        """Whether another delta may follow, or it is time for a full copy."""
        first = next(place for place, entry in enumerate(self.entries) if entry.full)
        needed = self.entries[first:]
        return _fits(len(needed) + 1, sum(entry.cost for entry in needed) + delta_cost, full_cost)

    def extended(self, new: Sequence[Entry], full_cost: int) -> "Listing":
        """Deltas from before the full copy stay while there is room, so that a reader a little behind can skip it."""
        if new[0].full:
            return Listing(self.layout, new)
        entries = [*(entry for entry in self.entries if not (entry.full and new[-1].full)), *new]
        while (
            not entries[0].full
            and entries[0] is not new[0]
            and not _fits(len(entries), sum(entry.cost for entry in entries), full_cost)
        ):
            del entries[0]
        return Listing(self.layout, entries)


def _fits(entries: int, cost: int, full_cost: int) -> bool:
    return entries <= _MOST_DELTAS + 1 and cost <= _MOST_GROWTH * full_cost


def read(folder: Path) -> Listing | None:
    try:
        facts = read_facts(folder / NAME, "listing")
    except FileNotFoundError:
        return None
    return Listing(facts["layout"], [Entry(**entry) for entry in facts["entries"]])


def publish(folder: Path, listing: Listing) -> None:
    """The exports that it names must be on the disk."""
    draft = folder / listing.entries[-1].name / NAME
    write_facts(draft, "listing", asdict(listing))
    files.publish(draft, folder / NAME)


def next_number(folder: Path) -> int:
    """For a folder whose listing is lost."""
    return max((int(path.name.split("-")[1]) + 1 for path in _ours(folder)), default=0)


def tidy(folder: Path) -> None:
    """Delete the exports that are not listed: old ones, and what a failed save left. Hold the folder's lock."""
    with suppress(OSError, InputError):  # Without the listing, nothing is known to be useless.
        listing = read(folder)
        listed = {entry.name for entry in listing.entries} if listing else set()
        for path in _ours(folder):
            if path.name not in listed:
                files.remove_unless_read(path)


def _ours(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]
