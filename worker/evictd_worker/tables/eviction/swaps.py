"""Under a tight budget no room is kept for a step's new IDs: a table gives its own rows for them as they come."""

import numpy as np

from evictd_core.tables import most_given_up
from evictd_worker.tables.native.jit import Ints


class Swaps:
    def __init__(self, tables: int) -> None:
        self.tables = np.zeros(tables, np.bool_)
        """Those that may swap now."""
        self.freed = np.zeros(tables, np.int64)
        """The rows that each has given up since the agent last asked."""

    def wanted(self, tables: Ints, refused: Ints, counts: Ints, spare: Ints) -> Ints:
        """`spare` counts the rows that are neither pinned nor in the batch."""
        rows: Ints = (
            np.minimum(refused, np.minimum(most_given_up(counts), spare)).clip(0) * self.tables[tables]
        )
        return rows
