"""How rows are stored. The rest of evictd knows only the names below.

`RowStore` is the interface. Kernels that rank or score rows are given `store.handles`, and reach a row's record through
the functions listed here.
"""

from evictd_worker.tables.storage.encoding import as_stored, as_values, stored_width
from evictd_worker.tables.storage.layout import (
    ABSENT,
    CURSORS,
    Handles,
    age_of,
    prefetch_record,
    records_of,
    row_count,
    score_of,
    set_score,
    set_seen,
)
from evictd_worker.tables.storage.store import CHUNK_BYTES, Chunk, Newcomers, RowStore, Selection
from evictd_worker.tables.storage.weights import prefetch_weights, weights_of

__all__ = [
    "ABSENT",
    "CHUNK_BYTES",
    "CURSORS",
    "Chunk",
    "Handles",
    "Newcomers",
    "RowStore",
    "Selection",
    "age_of",
    "as_stored",
    "as_values",
    "prefetch_record",
    "prefetch_weights",
    "records_of",
    "row_count",
    "score_of",
    "set_score",
    "set_seen",
    "stored_width",
    "weights_of",
]
