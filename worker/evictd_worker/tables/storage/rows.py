"""The kernels that add and remove rows, and keep a table's regions in step."""

import numpy as np

from evictd_worker.tables.native.jit import Floats, Ints, Scalar, inline, kernel
from evictd_worker.tables.native.memory import populate, reserve, resize
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    AHEAD,
    ROWS_AHEAD,
    copy_bytes,
    elements,
    later,
    pointer,
    prefetch_span,
    zero_bytes,
)
from evictd_worker.tables.storage import index
from evictd_worker.tables.storage.layout import (
    ABSENT,
    EXPORTED,
    MAX_ROWS,
    RECORD_BYTES,
    Handles,
    Marks,
    prefetch_record,
    record_of,
    records_of,
)

ALL_ADDED = -1


@inline
def _set_count(handle: Scalar, count: Scalar) -> None:
    handle.count = count
    resize(handle.records, count * RECORD_BYTES)
    resize(handle.blocks, count * handle.block_bytes)
    resize(handle.marks, count * handle.marked)


@kernel
def add(parts: Parts, handles: Handles, ids: Ints, rows: Ints) -> int:
    """Returns `ALL_ADDED`, or else the index of a part that has no room, and then adds none."""
    for k in range(len(parts)):
        handle = handles[parts[k].table]
        count = handle.count + parts[k].stop - parts[k].start
        if not (
            count <= MAX_ROWS
            and reserve(handle.records, count * RECORD_BYTES)
            and reserve(handle.blocks, count * handle.block_bytes)
            and reserve(handle.marks, count * handle.marked)
            and reserve(handle.index, index.index_bytes(count))
        ):
            return k
    for part in parts:
        handle, start, added = handles[part.table], part.start, part.stop - part.start
        first = handle.count
        _set_count(handle, first + added)
        populate(handle.records, first * RECORD_BYTES, handle.records.size)
        records = records_of(handle)
        for i in range(added):
            record_of(records, first + i).id = elements(ids)[start + i]
            elements(rows)[start + i] = first + i
        if handle.marked:
            zero_bytes(handle.marks.address + first, added)
    return ALL_ADDED


@kernel
def overwrite(
    handles: Handles,
    table: int,
    rows: Ints,
    weights: int,
    states: int,
    weight_bytes: int,
    scores: Floats,
    seen: Ints,
) -> None:
    """`weights` and `states` are the addresses of dense matrices. Without `states`, each row's is zeros."""
    handle = handles[table]
    records, size, offset = records_of(handle), handle.block_bytes, handle.state_offset
    for i in range(len(rows)):
        block, own = handle.blocks.address + size * rows[i], record_of(records, rows[i])
        copy_bytes(block, weights + weight_bytes * i, weight_bytes)
        if states:
            copy_bytes(block + offset, states + (size - offset) * i, size - offset)
        else:
            zero_bytes(block + offset, size - offset)
        own.score, own.seen = scores[i], seen[i]
        if handle.marked:
            pointer(handle.marks.address, np.uint8)[rows[i]] &= EXPORTED


@kernel
def locate(parts: Parts, handles: Handles, rows: Ints, blocks: Ints) -> None:
    for part in parts:
        first, size = handles[part.table].blocks.address, handles[part.table].block_bytes
        for i in range(part.start, part.stop):
            elements(blocks)[i] = first + size * elements(rows)[i]


@kernel
def put_back(parts: Parts, handles: Handles, blocks: Ints, scores: Floats, seen: Ints, marks: Marks) -> None:
    """Fill the rows that were just added for these parts, whose blocks are at those addresses."""
    for part in parts:
        handle, shift = handles[part.table], handles[part.table].count - part.stop
        records, size = records_of(handle), handle.block_bytes
        populate(handle.blocks, size * (part.start + shift), handle.blocks.size)
        for i in range(part.start, part.stop):
            copy_bytes(handle.blocks.address + size * (i + shift), blocks[i], size)
            own = record_of(records, i + shift)
            own.score, own.seen = scores[i], seen[i]
            if handle.marked:
                pointer(handle.marks.address, np.uint8)[i + shift] = marks[i]
        handle.filled = handle.count


@kernel
def take_away(parts: Parts, handles: Handles) -> None:
    """Undo `add` and `put_back`."""
    for part in parts:
        handle = handles[part.table]
        _set_count(handle, handle.count - (part.stop - part.start))
        handle.filled = handle.count
        if handle.indexed > handle.count:
            index.reset(handle)


@kernel
def describe(
    parts: Parts, handles: Handles, rows: Ints, ids: Ints, scores: Floats, seen: Ints, out: Marks
) -> None:
    for part in parts:
        handle, stop = handles[part.table], part.stop
        records, marks, marked = records_of(handle), pointer(handle.marks.address, np.uint8), handle.marked
        for i in range(part.start, stop):
            prefetch_record(handle, later(elements(rows), i + AHEAD, stop))
            row = elements(rows)[i]
            own = record_of(records, row)
            elements(ids)[i], elements(scores)[i], elements(seen)[i] = own.id, own.score, own.seen
            elements(out)[i] = marks[row] if marked else 0


@kernel
def remove(parts: Parts, handles: Handles, rows: Ints, ids: Ints, scratch: Ints) -> None:
    """Drop rows, which rise within each part, and move each table's last rows into the gaps."""
    gaps, gone, movers = elements(rows), elements(ids), elements(scratch)
    for part in parts:
        handle, start, stop = handles[part.table], part.start, part.stop
        if start == stop:
            continue
        count = handle.count - (stop - start)
        end = stop  # Of the gaps, which are the rows below the new count.
        while end > start and gaps[end - 1] >= count:
            end -= 1
        moves, next_gone, row = start, end, count
        while moves < end:
            is_gone = later(gaps, next_gone, stop) == row
            movers[moves] = row
            moves += not is_gone
            next_gone += is_gone
            row += 1

        records, shape = records_of(handle), index.shape_of(handle)
        edit_index = index.suits(handle.index.size, count)  # If not, rebuilding beats editing.
        if edit_index:
            for i in range(start - AHEAD, stop):
                index.prefetch_slot(shape, later(gone, i + AHEAD, stop))
                if i >= start:
                    index.redirect(shape, gone[i], gaps[i], ABSENT)
        for i in range(start, end):
            prefetch_record(handle, later(gaps, i + AHEAD, end))
            if edit_index:
                index.prefetch_slot(shape, record_of(records, later(movers, i + AHEAD, end)).id)
                index.redirect(shape, record_of(records, movers[i]).id, movers[i], gaps[i])
            copy_bytes(records + RECORD_BYTES * gaps[i], records + RECORD_BYTES * movers[i], RECORD_BYTES)
        if handle.filled:
            blocks, size = handle.blocks.address, handle.block_bytes
            for i in range(start, end):
                prefetch_span(blocks + size * later(movers, i + ROWS_AHEAD, end), size)
                prefetch_span(blocks + size * later(gaps, i + ROWS_AHEAD, end), size)
                copy_bytes(blocks + size * gaps[i], blocks + size * movers[i], size)
            handle.filled = count
        if handle.marked:
            marks = pointer(handle.marks.address, np.uint8)
            for i in range(start, end):
                marks[gaps[i]] = marks[movers[i]]

        _set_count(handle, count)
        handle.indexed = count
        if not edit_index:
            index.reset(handle)
