"""The weights and optimizer state of a table's rows, and the kernels that make, move and pool them."""

from functools import partial

import numpy as np
import torch

from evictd_worker.tables.config import DTYPES, Table
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.inputs import Feature
from evictd_worker.tables.jit import (
    FLOAT32,
    NEAREST,
    ROWS_AHEAD,
    Array,
    address,
    decode,
    encode,
    kernel,
    later,
    mix32,
    mix64,
    multiply_add,
    pointer,
    prefetch_span,
    sum_of_squares,
)
from evictd_worker.tables.memory import Region
from evictd_worker.tables.threads import Task, spans

_HUGE_FROM = 24 << 20


class Weights:
    """One block of 32-bit words for each row: its weights, then its optimizer state.

    Rows are added blank and written when something first needs them, so bookkeeping alone touches no page.
    """

    def __init__(self, table: Table, seed: int, state_width: int) -> None:
        self._table = table
        self.dim, self.dtype_code = table.dim, DTYPES.index(table.dtype)
        self.state_start = -(-table.dim * table.dtype.itemsize // 4)
        self.state_width = state_width
        self.row_bytes = 4 * (self.state_start + state_width)
        self._region = Region(np.float32, (self.state_start + state_width,), huge_from=_HUGE_FROM)
        self._written = 0
        self._salt = table.salt(seed, "weights")
        columns = np.array(table.columns or range(table.dim), np.uint64)
        self._column_salts = (columns * np.uint64(0x9E3779B9)).astype(np.uint32)

    @property
    def words(self) -> Array:
        return self._region.array

    def resize(self, rows: int) -> None:
        self._region.resize(rows)
        self._written = min(self._written, rows)

    def fill_tasks(self, records: Array) -> list[Task]:
        """The work of giving blank rows their first weights. It must be done before rows are read."""
        first, count = self._written, len(records) - self._written
        if not count:
            return []
        self._written = len(records)
        layout = self.dtype_code, self._salt, self._column_salts, *self._table.init_range
        return [
            partial(_fill, self.words, records, first + start, first + stop, *layout, self.scratch())
            for start, stop in spans(count, count * self.dim)
        ]

    def pool_tasks(self, feature: Feature, rows: Array, output: Array) -> list[Task]:
        """The work of writing a feature's part of `output`, given the row of each of its IDs."""
        table = partial(_pool, self.words, self.dtype_code, self.dim, self._table.pooling == "mean")
        pool = partial(
            table, rows, feature.offsets, feature.weights, output, feature.first_row, feature.first_column
        )
        return [
            partial(pool, start, stop, self.scratch())
            for start, stop in spans(feature.bags, len(rows) * self.dim)
        ]

    def move(self, sources: Array, targets: Array) -> None:
        _move(self.words, sources, targets)

    @property
    def all_blank(self) -> bool:
        return not self._written

    def norms(self) -> Array:
        """The squared L2 norm of each row."""
        norms = np.empty(len(self.words), np.float32)
        _norms(self.words, self.dtype_code, self.dim, norms, self.scratch())
        return norms

    def read(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the weights and the optimizer state."""
        weights, state = self._tensors()
        return weights[rows], state[rows]

    def write(self, rows: torch.Tensor, weights: torch.Tensor, state: torch.Tensor | None) -> None:
        """Set rows, among which are all the blank ones."""
        own_weights, own_state = self._tensors()
        own_weights[rows] = weights.to(self._table.dtype)
        own_state[rows] = 0.0 if state is None else state
        self._written = len(self.words)

    def scratch(self) -> Array:
        return np.empty(2 * self.dim + 16, np.float32)

    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        words = (
            torch.from_numpy(self.words)
            if len(self.words)
            else torch.empty(self.words.shape, dtype=torch.float32, device="cpu")
        )
        return words.view(self._table.dtype)[:, : self.dim], words[:, self.state_start :]


@kernel
def _fill(
    words: Array,
    records: Array,
    start: int,
    stop: int,
    dtype: int,
    salt: int,
    column_salts: Array,
    least: float,
    most: float,
    scratch: Array,
) -> None:
    dim, middle, unit = len(column_salts), np.float32((least + most) / 2), np.float32((most - least) / 2**32)
    salts = pointer(address(column_salts, 0), np.uint32)
    for row in range(start, stop):
        own = pointer(address(words, row), np.float32)
        for j in range(dim if dtype == FLOAT32 else dim // 2, words.shape[1]):
            own[j] = 0
        values = own if dtype == FLOAT32 else pointer(address(scratch, 0), np.float32)
        hashed = mix64(records[row]["id"] ^ salt)
        low, high = np.uint32(hashed), np.uint32(hashed >> 32)
        for j in range(dim):
            values[j] = multiply_add(np.float32(np.int32(mix32((low + salts[j]) ^ high))), unit, middle)
        if dtype != FLOAT32:
            encode(values, dtype, dim, np.int64(NEAREST), address(words, row))


@kernel
def _pool(
    words: Array,
    dtype: int,
    dim: int,
    mean: bool,
    rows: Array,
    offsets: Array,
    scales: Array,
    output: Array,
    first_row: int,
    first_column: int,
    start: int,
    stop: int,
    scratch: Array,
) -> None:
    decoded = pointer(address(scratch, 0), np.float32)
    size = dim * (4 if dtype == FLOAT32 else 2)
    for bag in range(start, stop):
        begin, end = (offsets[bag], offsets[bag + 1]) if len(offsets) else (bag, bag + 1)
        total = pointer(address(output, first_row + bag) + 4 * first_column, np.float32)
        share = np.float32(1) / np.float32(end - begin) if mean else np.float32(1)
        blank = True
        for i in range(begin, end):
            prefetch_span(address(words, max(later(rows, i, 2 * ROWS_AHEAD), 0)), size)
            if rows[i] == ABSENT:
                continue
            values = decode(address(words, rows[i]), dtype, dim, decoded)
            scale = share * scales[i] if len(scales) else share
            if blank:
                for j in range(dim):
                    total[j] = scale * values[j]
            else:
                for j in range(dim):
                    total[j] += scale * values[j]
            blank = False
        if blank:
            for j in range(dim):
                total[j] = 0


@kernel
def _move(words: Array, sources: Array, targets: Array) -> None:
    for i in range(len(sources)):
        prefetch_span(address(words, later(sources, i, ROWS_AHEAD)), words.strides[0])
        prefetch_span(address(words, later(targets, i, ROWS_AHEAD)), words.strides[0])
        source = pointer(address(words, sources[i]), np.uint32)
        target = pointer(address(words, targets[i]), np.uint32)
        for j in range(words.shape[1]):
            target[j] = source[j]


@kernel
def _norms(words: Array, dtype: int, dim: int, norms: Array, scratch: Array) -> None:
    for row in range(len(words)):
        values = decode(address(words, row), dtype, dim, pointer(address(scratch, 0), np.float32))
        norms[row] = sum_of_squares(values, dim)
