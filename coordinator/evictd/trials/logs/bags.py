"""The IDs of a column, event by event, and crosses of them."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from evictd.trials.events import Lengths
from evictd.trials.hashing import Ids, cross


class Bags(NamedTuple):
    ids: Ids
    lengths: Lengths


def crossed(columns: Sequence[Bags]) -> Bags:
    """Each ID of an event's bag with its one ID in each other column. At most one column may hold lists."""
    if len(columns) == 1:
        return columns[0]
    lengths = np.prod([column.lengths for column in columns], axis=0, dtype=np.int32)

    def aligned(column: Bags) -> Ids:
        return np.repeat(column.ids, np.repeat(lengths // np.maximum(column.lengths, 1), column.lengths))

    return Bags(reduce(cross, map(aligned, columns)), lengths)
