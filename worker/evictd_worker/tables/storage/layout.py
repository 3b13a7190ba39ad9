"""Where each byte of a row is. Nothing else knows.

A table's rows fill the positions from 0 up, so what is evicted frees whole pages. A row has an entry in four regions:

    records   its ID, the step of its last lookup, and its score
    blocks    its weights as `encoding` has them, padded to 32 bits, and then its optimizer state
    index     a slot in the hash table from ID to row
    marks     a byte that says whether it was exported, and has changed since; from the first export on
"""

from typing import Annotated, TypeAlias

import numpy as np

from evictd_worker.tables.native.jit import Array, Scalar, inline, record
from evictd_worker.tables.native.memory import REGION
from evictd_worker.tables.native.primitives import CACHE_LINE, choose, prefetch, record_at

ABSENT = -1
"""The row of an ID that has none."""
MAX_ROWS = 2**31 - 1

RECORD = record(id=np.int64, seen=np.uint32, score=np.float32)
"""`seen` is a step modulo 2^32. `score` counts lookups, unless the trainer sets it."""
RECORD_BYTES = RECORD.itemsize

CURSORS = range(4)
"""A mark has two bits for each of these exports: the lower says that it had the row, the upper that it is unchanged."""
EXPORTED = 0b01010101
"""The bits that outlast a change to the row."""
Marks: TypeAlias = Annotated[Array, np.dtype(np.uint8)]

INDEX_ROW_BYTES, INDEX_FIXED_BYTES = 8, CACHE_LINE
"""The most that the index takes."""
BOOKKEEPING_BYTES = RECORD_BYTES + INDEX_ROW_BYTES + 1
"""What a row takes besides its block."""

HANDLE = record(
    count=int,
    indexed=int,  # Rows from here on wait to be entered in the index.
    row_bits=int,  # How many bits of a slot in the index are its row.
    filled=int,  # Blocks from here on are blank, so bookkeeping alone touches none of their pages.
    marked=np.bool_,
    mean=np.bool_,
    dtype=int,
    dim=int,
    state_offset=int,
    block_bytes=int,
    records=REGION,
    blocks=REGION,
    index=REGION,
    marks=REGION,
    init_salt=int,
    column_salts=int,  # The address of a uint32 for each column.
    init_middle=np.float32,
    init_unit=np.float32,
    init_edges=int,  # The address of a `Distribution`'s float32 edges, or 0 for a uniform range.
    rounding_salt=int,
)
"""All that a kernel needs to know of one table."""
Handles: TypeAlias = Annotated[Array, HANDLE]
REGIONS = ("records", "blocks", "index", "marks")


def state_offset(weight_bytes: int) -> int:
    return weight_bytes + -weight_bytes % 4


@inline
def row_count(handle: Scalar) -> Scalar:
    return handle.count


@inline
def records_of(handle: Scalar) -> Scalar:
    """What the functions below take as `records`. It holds until rows are added or removed."""
    return handle.records.address


@inline
def record_of(records: Scalar, row: Scalar) -> Scalar:
    return record_at(records, row, RECORD)


@inline
def prefetch_record(handle: Scalar, row: Scalar) -> None:
    prefetch(handle.records.address + RECORD_BYTES * choose(row == ABSENT, 0, row))


@inline
def age_of(records: Scalar, row: Scalar, step: Scalar) -> Scalar:
    """The steps since a row's last lookup."""
    return np.uint32(step - record_of(records, row).seen)


@inline
def score_of(records: Scalar, row: Scalar) -> Scalar:
    return record_of(records, row).score


@inline
def set_seen(records: Scalar, row: Scalar, step: Scalar) -> None:
    record_of(records, row).seen = step


@inline
def set_score(records: Scalar, row: Scalar, score: Scalar) -> None:
    record_of(records, row).score = score
