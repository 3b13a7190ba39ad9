"""The bytes that a table's rows pay for two estimates: its ghosts, and the sample behind its miss curve.

A sample needs some size to be of any use, and gains little from more. So it comes first in a small table.
"""

from evictd_worker.tables.native.jit import Scalar, inline

ROW_BYTES = 5
GHOST_FIXED_BYTES, SAMPLE_FIXED_BYTES = 16, 352
FIXED_BYTES = GHOST_FIXED_BYTES + SAMPLE_FIXED_BYTES + 48
"""The last part is for the sample's clocks, and the sums behind the cost of a miss."""
_USEFUL_SAMPLE_BYTES = 2464


@inline
def sample_bytes(rows: Scalar) -> Scalar:
    return min(3 * rows, _USEFUL_SAMPLE_BYTES + rows)


@inline
def ghost_bytes(rows: Scalar) -> Scalar:
    return ROW_BYTES * rows - sample_bytes(rows)
