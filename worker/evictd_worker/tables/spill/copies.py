"""Copies of a table each have their own disk, and any of those may fail. So they vote, and a row that one lacks goes.

A vote is part of each spill and each restore, which keeps the rows in memory equal at every step. Rows that a disk
loses in between are taken from the others by `reconcile`.

`state_dict()` and evaluation are no collectives. So the first raises for a column block that has lately lost rows, and
in the second a row that one copy has just lost reads as zeros there, and whole in the others.
"""

from typing import Protocol

import numpy as np

from evictd_worker.tables.native.jit import Array, Flags, Ints
from evictd_worker.tables.spill.disk import Disk, Listing, windows

_IDS_AT_ONCE = 1 << 16


class Copies(Protocol):
    """Collectives among the ranks that hold the same IDs."""

    def smallest(self, values: Array) -> None:
        """In place."""

    def gather(self, values: Ints) -> list[Ints]: ...


def all_have(copies: Copies, flags: Flags) -> Flags:
    copies.smallest(votes := flags.astype(np.uint8))
    return votes.view(np.bool_)


def reconcile(disk: Disk, copies: Copies, doubted: Flags) -> tuple[Ints, bool]:
    """Remove what another copy lacks, in the tables that any doubts.

    Returns the rows that each table lost, and whether it got to the end, which a failing disk prevents.
    """
    lost = np.zeros_like(disk.counts)
    copies.smallest(negated := -np.stack([doubted, disk.counts]))
    counts = negated[0] * negated[1]
    for spans in (own[k : k + 1] for own in windows(counts, _IDS_AT_ONCE) for k in range(len(own))):
        with disk.lock:
            listing: Listing | None
            try:
                listing = disk.listing(spans)
            except OSError:
                listing = None
            if not (all_have(copies, np.array([listing is not None]))[0] and listing):
                return lost, False
            disk.remove_damaged(listing.damaged)
            ids = listing.heads["id"].copy()
            shared = np.all([np.isin(ids, theirs) for theirs in copies.gather(ids)], axis=0)
            lost += disk.remove(listing.places[~shared])
    return lost, True
