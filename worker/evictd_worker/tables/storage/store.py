"""The one owner of a TBE's rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evictd_worker.tables.config import DTYPES, Table
from evictd_worker.tables.initializers import Distribution
from evictd_worker.tables.native import memory, threads
from evictd_worker.tables.native.jit import Array, Flags, Floats, Ints, compile_kernels
from evictd_worker.tables.native.parts import Parts, one_part, parts_of, sizes_of
from evictd_worker.tables.native.threads import ID_WORK
from evictd_worker.tables.optimizers import METHODS, Hyperparameters, RowGradients
from evictd_worker.tables.storage import index, layout, weights
from evictd_worker.tables.storage import rows as row_kernels
from evictd_worker.tables.storage.encoding import as_stored, stored_width
from evictd_worker.tables.storage.layout import ABSENT, CURSORS, HANDLE, MAX_ROWS, RECORD, Marks
from evictd_worker.tables.tensor_bytes import Bytes, bytes_of

CHUNK_BYTES = 4 << 20


class Selection(NamedTuple):
    """Some rows of some tables, and what their records say."""

    parts: Parts
    rows: Ints
    ids: Ints
    scores: Floats
    seen: Ints
    """The step of each row's last lookup, modulo 2^32."""
    marks: Marks

    def exported(self, cursor: int) -> Flags:
        """Which of the rows were there at the `mark_exported` for this one of `CURSORS`."""
        return (self.marks & (0b01 << 2 * cursor)).astype(np.bool_)

    def changed(self, cursor: int) -> Flags:
        """Which were added or written since."""
        changed: Flags = self.marks & (0b10 << 2 * cursor) == 0
        return changed


class Newcomers(NamedTuple):
    """Lookups that have no row yet, and are to read the weights that their rows will start with."""

    ids: Ints
    """Those of all the lookups."""
    tables: Flags


class Chunk(NamedTuple):
    """Whole rows of one table, outside the store. A field that is None is written as zeros."""

    ids: Ints
    weights: Tensor
    """As they are stored, when they are read. `as_values` makes floats of any."""
    state: Tensor | None = None
    scores: Floats | None = None
    seen: Ints | None = None


class RowStore:
    """Finds, adds, removes, pools and updates rows in host memory. It has no opinion on which.

    Tables are known by their numbers, and a row by its position, which holds until the next `remove` or `clear`.
    A method that takes `parts` serves all those tables in a fixed number of calls.
    """

    def __init__(self, tables: Sequence[Table], seed: int, state_widths: Sequence[int]) -> None:
        compile_kernels()
        self.tables, self.state_widths = tables, state_widths
        self.on_leave: list[Callable[[Selection], None]] = []
        """Each is told of the rows that `remove` is about to drop, while `read` still gives them."""
        self.handles = np.zeros(len(tables), HANDLE)
        self._column_salts = [
            (np.array(table.columns or range(table.dim), np.uint64) * np.uint64(0x9E3779B9)).astype(np.uint32)
            for table in tables
        ]
        for own, table, width, salts in zip(
            self.handles, tables, state_widths, self._column_salts, strict=True
        ):
            least, most = table.init_range
            own["dim"], own["dtype"], own["mean"] = (
                table.dim,
                DTYPES.index(table.dtype),
                table.pooling == "mean",
            )
            own["state_offset"] = layout.state_offset(
                stored_width(table.dim, table.dtype) * table.dtype.itemsize
            )
            own["block_bytes"] = own["state_offset"] + 4 * width
            own["init_middle"], own["init_unit"] = (least + most) / 2, (most - least) / 2**32
            own["init_salt"], own["rounding_salt"] = table.salt(seed, "weights"), table.salt(seed, "rounding")
            own["column_salts"] = salts.ctypes.data
            if isinstance(table.init_fn, Distribution):
                own["init_edges"] = np.frombuffer(table.init_fn.edges, np.float32).ctypes.data
        for name in layout.REGIONS:
            memory.own_regions(self, self.handles[name], huge_pages_from=12 if name == "blocks" else 2)

        self.counts: Ints = self.handles["count"]
        """The rows in each table, always up to date."""
        self.block_bytes: Ints = self.handles["block_bytes"].copy()
        """Of a row's weights and optimizer state, which others may keep as opaque bytes."""
        self.row_bytes: Ints = self.handles["block_bytes"] + layout.BOOKKEEPING_BYTES
        self.fixed_bytes = layout.INDEX_FIXED_BYTES
        self._filled: Ints = self.handles["filled"]
        self._exports, self._marked_at = 0, [0 for _ in CURSORS]
        dims = [table.dim for table in tables] or [0]
        self._mean_dim, self._scratch = sum(dims) // len(dims), 2 * max(dims) + 16

    def all_rows(self, tables: Ints) -> tuple[Parts, int]:
        """Parts with an item for each row of these tables, in order, and the number of items."""
        return parts_of(tables, self.counts[tables])

    def find(self, parts: Parts, ids: Ints, out: Ints | None = None) -> Ints:
        """The row of each ID, or `ABSENT`."""
        rows = np.empty(len(ids), np.int64) if out is None else out
        self.prepare_to_find(parts, len(ids))
        threads.share(index.find, parts, self.handles, ids, rows, work=len(ids) * ID_WORK)
        return rows

    def prepare_to_find(self, parts: Parts, ids: int) -> None:
        """Do now what `find` would have to do first, so that it can overlap other work."""
        threads.share(index.catch_up, parts, self.handles, work=ids * ID_WORK // 2, whole=True)

    def add(self, parts: Parts, ids: Ints) -> Ints:
        """Give rows to distinct IDs that have none. The caller sets their steps and scores."""
        rows = np.empty(len(ids), np.int64)
        if (failed := row_kernels.add(parts, self.handles, ids, rows)) != row_kernels.ALL_ADDED:
            table = parts["table"][failed]
            name, count = self.tables[table].name, self.counts[table] + sizes_of(parts)[failed]
            if count > MAX_ROWS:
                raise OverflowError(f"table {name!r} is limited to {MAX_ROWS} rows on one rank")
            raise MemoryError(f"the system refused table {name!r} the memory for {count} rows")
        return rows

    def select(self, parts: Parts, rows: Ints) -> Selection:
        count = len(rows)
        fields = [np.empty(count, dtype) for dtype in (np.int64, np.float32, np.int64, np.uint8)]
        threads.share(row_kernels.describe, parts, self.handles, rows, *fields, work=count * 4)
        return Selection(parts, rows, *fields)

    def remove(self, leaving: Selection, *, for_good: bool = True) -> None:
        """Drop rows, which rise within each part, and give their memory back. Other rows may move."""
        parts, rows = leaving.parts, leaving.rows
        if for_good:
            self.tell_of_leaving(leaving)
        tables = parts["table"]
        self.fill(tables[self._filled[tables] > 0])  # A table is moved with all its weights, or with none.
        self.prepare_to_find(parts, len(rows))
        arguments = self.handles, rows, leaving.ids, np.empty(len(rows), np.int64)
        threads.share(row_kernels.remove, parts, *arguments, work=2 * len(rows) * ID_WORK, whole=True)

    def tell_of_leaving(self, leaving: Selection) -> None:
        for hook in self.on_leave:
            hook(leaving)

    def clear(self, table: int, *, room_for: int = 0) -> None:
        """Forget a table's rows, and that it was ever exported. `on_leave` is not told.

        Up to `room_for` rows' memory stays for those about to be added, since new pages cost more than filling them.
        """
        own = self.handles[table : table + 1]
        blocks = own["blocks"]
        if kept := min(room_for, int(self.counts[table])):
            memory.set_sizes(blocks, kept * own["block_bytes"])
            blocks["size"] = 0
        elif self.counts[table]:
            memory.unmap(blocks)
        own["count"] = own["indexed"] = own["filled"] = own["marked"] = 0
        for name in set(layout.REGIONS) - {"blocks"}:
            memory.unmap(own[name])

    def pool(
        self,
        bags: Parts,
        bounds: Ints,
        rows: Ints,
        scales: Floats,
        targets: Ints,
        strides: Ints,
        newcomers: Newcomers | None = None,
    ) -> None:
        """Write each bag's sum or mean, where bag i has the `rows` from `bounds[i]` to `bounds[i + 1]`.

        `scales` has a factor for each row, or is empty. Part k's bags go to the address `targets[k]`, `strides[k]`
        bytes apart, or nowhere if that is 0.
        """
        self.fill(np.bincount(bags["table"]).nonzero()[0])
        arguments = self.handles, bounds, rows, scales, targets, strides
        work = len(rows) * self._mean_dim
        threads.share(weights.pool, bags, *arguments, work=work, scratch=self._scratch)
        if newcomers:
            threads.share(
                weights.pool_newcomers, bags, *arguments, *newcomers, work=work, scratch=self._scratch
            )

    def update(self, gradients: RowGradients, settings: Hyperparameters, steps: Ints) -> Flags:
        """Take an optimizer's step on rows that were pooled. `steps` has each table's, and seeds the rounding.

        Returns the rows that were left alone because their gradients are not finite.
        """
        (method, *numbers), non_finite = settings, np.zeros(len(gradients.rows), np.bool_)
        arguments = self.handles, steps, *gradients[1:], METHODS.index(method), *numbers, non_finite
        work = len(gradients.rows) * self._mean_dim
        threads.share(weights.update, gradients.parts, *arguments, work=work, scratch=self._scratch)
        return non_finite

    def gradient_squares(self, gradients: RowGradients, l2_decay: float = 0.0) -> Floats:
        """The sum of the squares of each row's gradient, with that much of its weights added."""
        totals = np.zeros(len(gradients.rows), np.float32)
        arguments, work = (self.handles, *gradients[1:5], l2_decay, totals), len(totals) * self._mean_dim
        threads.share(weights.gradient_squares, gradients.parts, *arguments, work=work, scratch=self._scratch)
        return totals

    def norms(self, parts: Parts, squares: Floats) -> None:
        """Write each row's squared L2 norm, for parts from `all_rows`."""
        self.fill(parts["table"])
        work = len(squares) * self._mean_dim
        threads.share(weights.norms, parts, self.handles, squares, work=work, scratch=self._scratch)

    # Rows that are kept elsewhere for a time.

    def blocks(self, rows: Selection) -> Ints:
        """The address of each row's block. It holds until rows are added or removed."""
        self.fill(rows.parts["table"])
        row_kernels.locate(rows.parts, self.handles, rows.rows, addresses := np.empty_like(rows.rows))
        return addresses

    def put_back(self, absent: Selection, blocks: Ints) -> Ints:
        """Add rows as they were, with the blocks at these addresses."""
        self.fill(absent.parts["table"])
        rows = self.add(absent.parts, absent.ids)
        row_kernels.put_back(absent.parts, self.handles, blocks, absent.scores, absent.seen, absent.marks)
        return rows

    def take_away(self, parts: Parts) -> None:
        """Undo `put_back`, while no other row has come or gone. It leaves no trace."""
        row_kernels.take_away(parts, self.handles)

    def stamps(self, marks: Marks) -> Array:
        """Marks as uint32 values that stay true through later exports."""
        return marks.astype(np.uint32) | np.uint32(self._exports << 8 & 0xFFFFFFFF)

    def marks(self, stamps: Array) -> Marks:
        marks, since = stamps.astype(np.uint8), (self._exports - (stamps >> 8).astype(np.int64)) & 0xFFFFFF
        for cursor, marked_at in enumerate(self._marked_at):
            if marked_at:
                marks[since > self._exports - marked_at] |= 0b11 << 2 * cursor
        return marks

    def unpacked(self, table: int, blocks: Bytes) -> tuple[Tensor, Tensor]:
        """Views of the weights and optimizer state in a matrix of blocks."""
        definition, state_start = self.tables[table], int(self.handles["state_offset"][table]) // 4
        words = (
            torch.from_numpy(blocks.view(np.float32))
            if len(blocks)
            else torch.empty(0, blocks.shape[1] // 4, dtype=torch.float32, device="cpu")
        )
        width = stored_width(definition.dim, definition.dtype)
        return words.view(definition.dtype)[:, :width], words[:, state_start:]

    # One table at a time.

    def ids(self, table: int, rows: slice = slice(None)) -> Ints:
        """The ID of each row."""
        return self._region(table, "records", RECORD)["id"][rows].copy()

    def read(self, table: int, rows: Ints) -> Iterator[Chunk]:
        """Copies of rows, in chunks of about `CHUNK_BYTES`. The table must not change meanwhile."""
        return (self.view(table, rows[span]) for span in self._spans(table, len(rows)))

    def view(self, table: int, rows: slice | Ints) -> Chunk:
        """Some rows. Those of a slice are not copied, and dangle once the table changes."""
        self._fill_one(table)
        records, blocks = self._region(table, "records", RECORD), self._blocks(table)
        if isinstance(rows, slice):
            records, (values, state) = records[rows], (block[rows] for block in blocks)
        else:
            records, own = records.take(rows), torch.from_numpy(rows)
            values, state = (block.index_select(0, own) for block in blocks)
        return Chunk(records["id"].copy(), values, state, records["score"], records["seen"].astype(np.int64))

    def append_ids(
        self, table: int, ids: Ints, scores: Floats | None = None, seen: Ints | None = None
    ) -> slice:
        """Rows for distinct IDs that have none. They hold anything until they are written through `packed`.

        They enter the index when it is next needed.
        """
        self._fill_one(table)
        rows = slice(int(self.counts[table]), int(self.counts[table]) + len(ids))
        self.add(one_part(table, len(ids)), ids)
        self._filled[table] = self.counts[table]
        records = self._region(table, "records", RECORD)[rows]
        records["score"], records["seen"] = (0 if each is None else each for each in (scores, seen))
        return rows

    def write(self, table: int, chunk: Chunk) -> None:
        """Set the rows of distinct IDs, adding those that have none. A large chunk is taken a bit at a time."""
        self._fill_one(table)
        parts = one_part(table, len(chunk.ids))
        rows = self.find(parts, chunk.ids)
        new = np.flatnonzero(rows == ABSENT)
        rows[new] = self.add(one_part(table, len(new)), chunk.ids[new])
        for span in self._spans(table, len(rows)):
            self._write(table, rows[span], Chunk(*(None if each is None else each[span] for each in chunk)))  # type: ignore[arg-type]
        self._filled[table] = self.counts[table]
        self.prepare_to_find(parts, len(rows))

    def all_weights(self, table: int) -> Tensor:
        """Not a copy, and it dangles once rows are added or removed. What is written to it is not marked as changed."""
        self._fill_one(table)
        return self._blocks(table)[0]

    def packed(self, table: int) -> Bytes:
        """The same as bytes: for each row its weights, padded to 32 bits, and then its optimizer state."""
        self._fill_one(table)
        return self._region(table, "blocks", np.uint8).reshape(-1, self.handles["block_bytes"][table])

    def is_marked(self) -> bool:
        """Whether `mark_exported` was called since any table was last cleared."""
        return bool(self.handles["marked"].all())

    def changed(self, table: int, cursor: int) -> Ints:
        """The rows that were added or written since the `mark_exported` for this one of `CURSORS`."""
        return np.flatnonzero(self._unchanged(table, cursor) == 0)

    def count_changed(self, table: int, cursor: int) -> int:
        return int(self.counts[table] - np.count_nonzero(self._unchanged(table, cursor)))

    def mark_exported(self, cursor: int) -> None:
        for table in range(len(self.tables)):
            own = self.handles[table : table + 1]
            memory.set_sizes(own["marks"], own["count"])
            own["marked"] = True
            self._region(table, "marks", np.uint8)[:] |= 0b11 << 2 * cursor
        self._exports += 1
        self._marked_at[cursor] = self._exports

    def _unchanged(self, table: int, cursor: int) -> Marks:
        return self._region(table, "marks", np.uint8) & (0b10 << 2 * cursor)

    def _fill_one(self, table: int) -> None:
        if self._filled[table] < self.counts[table]:
            self.fill(np.array([table]))

    def fill(self, tables: Ints) -> None:
        """Give the rows that were added their first weights. Whatever reads them does so by itself."""
        if not len(tables):
            return
        counts = self.counts[tables]
        parts, blank = parts_of(tables, counts - self._filled[tables])
        if blank:
            threads.share(
                weights.fill, parts, self.handles, work=blank * self._mean_dim, scratch=self._scratch
            )
            self._filled[tables] = counts

    def _write(self, table: int, rows: Ints, chunk: Chunk) -> None:
        definition, count, width = self.tables[table], len(rows), self.state_widths[table]
        if not count:
            return
        # `expand` raises for a wrong shape, which the kernel would not.
        stored = as_stored(chunk.weights, definition.dim, definition.dtype)
        values, state = bytes_of(stored.expand(count, stored_width(definition.dim, definition.dtype))), None
        if chunk.state is not None and width:
            state = bytes_of(chunk.state.expand(count, width).float())
        scores, seen = np.zeros(count, np.float32), np.zeros(count, np.int64)
        scores[:], seen[:] = (0 if each is None else each for each in (chunk.scores, chunk.seen))
        addresses = values.ctypes.data, 0 if state is None else state.ctypes.data
        row_kernels.overwrite(self.handles, table, rows, *addresses, len(values) // count, scores, seen)

    def _spans(self, table: int, count: int) -> Iterator[slice]:
        each = max(1, CHUNK_BYTES // int(self.row_bytes[table]))
        return (slice(start, start + each) for start in range(0, count, each))

    def _region(self, table: int, name: str, dtype: np.dtype[np.void] | type) -> Array:
        return memory.view(self.handles[name][table], dtype)

    def _blocks(self, table: int) -> tuple[Tensor, Tensor]:
        return self.unpacked(
            table, self._region(table, "blocks", np.uint8).reshape(-1, self.block_bytes[table])
        )
