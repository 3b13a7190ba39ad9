"""Promise 8 (b): whose rows a full worker takes, and whose new IDs get the room.

Rows come first from tables that are over their parts, and no further than to those. The rest comes from the
tables that asked in this very step, and each gives no more than it has asked for since it last did. A table
gets back the room that it made before any other gets more. So no table shrinks for another's growth, unless it
was over its part.
"""

from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evictd_core.division import Counts
from evictd_core.tables import most_given_up

_DEEPEST = 3
"""A table gives up at most a third of its rows, and what is over its part, for one step's new IDs."""
MARGIN, TIGHT_MARGIN = 16, 40
"""An eviction reads every row, so it makes room for up to one in so many, even if one step needs less."""


class Tables(NamedTuple):
    """A worker's tables, by number. Sizes are in charged bytes, and all else is in rows."""

    ids: Counts
    parts: Counts
    evictable: NDArray[np.bool_]
    row_size: NDArray[np.float64]
    new_row_size: NDArray[np.float64]
    """The room that a new row takes, which may be more for a column block, since its copies count alike."""
    expected: Counts
    asking: NDArray[np.bool_]
    unpaid: Counts
    credit: Counts


def affordable(ids: Counts, expected: Counts) -> Counts:
    """The new IDs of a step that a table can make room for out of its own rows."""
    return np.minimum(expected, most_given_up(ids))


def repayable(ids: Counts, expected: Counts) -> Counts:
    """The rows that a table can give up at the end of a step beyond those that make room for its next."""
    spare: Counts = np.maximum(0, most_given_up(ids) - expected)
    return spare


def rows_to_drop(tables: Tables, room: float, margin: int) -> Counts:
    """The rows that each table gives up, so that the next step's new IDs find room."""
    if room >= tables.new_row_size @ tables.expected:
        return np.zeros(len(tables.ids), np.int64)
    ids, parts, expected, asking = tables.ids, tables.parts, tables.expected, tables.asking & tables.evictable
    own = np.maximum(tables.credit, affordable(ids, expected) * tables.evictable)
    over = np.maximum(0, ids - parts) * tables.evictable
    deepest = np.minimum(np.maximum(expected, ids // margin), -((over - ids) // _DEEPEST))
    payable = np.minimum(tables.unpaid, over + deepest) * asking
    comfortable = min(tables.row_size @ ids / margin, tables.new_row_size @ (tables.unpaid * tables.asking))
    dropped = np.zeros_like(ids)
    for wanted, most in (
        (np.minimum(expected, np.maximum(most_given_up(ids), parts - ids)), over),
        # Tables that their new IDs would take over their parts.
        (own, np.minimum(payable, ids + own - parts)),
        # Any that ask. The credit of an idle table is no room for them.
        (np.maximum(tables.credit, own * asking), payable),
    ):
        needed, spare = tables.new_row_size @ wanted, np.maximum(0, most - dropped)
        if room < needed and (available := tables.row_size @ spare):
            taken = np.ceil(spare * min(1, (max(needed, comfortable) - room) / available)).astype(np.int64)
            dropped += taken
            room += tables.row_size @ taken
    return dropped


def ration(room: int, costs: Counts, tiers: Iterable[Counts]) -> Counts:
    """Raise each table's new rows to one tier after another, and share what is left of the room within the last."""
    given = np.zeros_like(costs)
    for tier in tiers:
        more = np.maximum(0, tier - given)
        if (asked := int(more @ costs)) > room:
            return given + _prorate(more.tolist(), costs.tolist(), asked, room)
        given += more
        room -= asked
    return given


def _prorate(wanted: list[int], costs: list[int], asked: int, room: int) -> Counts:
    """The same fraction of each, and then single rows for as long as they fit. Exact, so that copies agree."""
    given = [count * room // asked for count in wanted]
    room -= sum(map(mul, given, costs))
    for table, cost in enumerate(costs):
        lacking = wanted[table] - given[table]
        more = lacking if lacking * cost <= room else room // cost
        given[table] += more
        room -= more * cost
    return np.array(given, np.int64)
