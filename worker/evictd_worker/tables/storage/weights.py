"""The kernels that make, pool, update and measure the weights of rows."""

import numpy as np

from evictd_worker.tables.initializers import STEP_BITS
from evictd_worker.tables.native.jit import Flags, Floats, Ints, Scalar, inline, kernel
from evictd_worker.tables.native.memory import populate
from evictd_worker.tables.native.parts import Parts
from evictd_worker.tables.native.primitives import (
    ROWS_AHEAD,
    address,
    choose,
    elements,
    later,
    mix32,
    mix64,
    multiply_add,
    pointer,
    prefetch_span,
    sum_of_squares,
)
from evictd_worker.tables.native.vectors import add_scaled, set_scaled
from evictd_worker.tables.optimizers import apply_gradient, sum_terms
from evictd_worker.tables.storage.encoding import FLOAT32, NEAREST, decode, encode
from evictd_worker.tables.storage.layout import ABSENT, EXPORTED, Handles, record_of, records_of

_FINE_BITS = 32 - STEP_BITS


@inline
def weights_of(handle: Scalar, row: Scalar, scratch: Scalar) -> Scalar:
    """Of a row that is not blank, as float32."""
    return decode(handle.blocks.address + handle.block_bytes * row, handle.dtype, handle.dim, scratch)


@inline
def prefetch_weights(handle: Scalar, row: Scalar) -> None:
    prefetch_span(handle.blocks.address + handle.block_bytes * max(row, 0), handle.state_offset)


@inline
def _draw(handle: Scalar, wanted: Scalar, values: Scalar) -> None:
    """The first weights of an ID."""
    salts, hashed = pointer(handle.column_salts, np.uint32), mix64(wanted ^ handle.init_salt)
    low, high, middle, unit = np.uint32(hashed), np.uint32(hashed >> 32), handle.init_middle, handle.init_unit
    if not handle.init_edges:
        for j in range(handle.dim):
            values[j] = multiply_add(np.float32(np.int32(mix32((low + salts[j]) ^ high))), unit, middle)
        return
    edges = pointer(handle.init_edges, np.float32)
    for j in range(handle.dim):
        bits = mix32((low + salts[j]) ^ high)
        step, within = (
            bits >> _FINE_BITS,
            np.float32(bits & (1 << _FINE_BITS) - 1) * np.float32(2.0**-_FINE_BITS),
        )
        values[j] = multiply_add(within, edges[step + 1] - edges[step], edges[step])


@kernel
def fill(parts: Parts, handles: Handles, scratch: Floats) -> None:
    """Give blank rows their first weights. A part has an item for each blank row of its table."""
    for part in parts:
        handle = handles[part.table]
        dim, dtype, size = handle.dim, handle.dtype, handle.block_bytes
        records, blocks, shift = records_of(handle), handle.blocks.address, handle.filled - part.first
        populate(handle.blocks, size * (part.start + shift), size * (part.stop + shift))
        for row in range(part.start + shift, part.stop + shift):
            own = pointer(blocks + size * row, np.float32)
            for j in range(dim if dtype == FLOAT32 else dim // 4, size // 4):
                own[j] = 0
            values = own if dtype == FLOAT32 else elements(scratch)
            _draw(handle, record_of(records, row).id, values)
            if dtype != FLOAT32:
                encode(values, dtype, dim, np.int64(NEAREST), blocks + size * row)


@kernel
def pool_newcomers(
    bags: Parts,
    handles: Handles,
    bounds: Ints,
    rows: Ints,
    scales: Floats,
    targets: Ints,
    strides: Ints,
    ids: Ints,
    tables: Flags,
    scratch: Floats,
) -> None:
    """Add to what `pool` wrote the first weights of the IDs that have no row, in the flagged tables."""
    for part in bags:
        handle, values = handles[part.table], elements(scratch)
        if not (targets[part.number] and tables[part.table]):
            continue
        for bag in range(part.start, part.stop):
            total = pointer(targets[part.number] + strides[part.number] * (bag - part.first), np.float32)
            share = (
                np.float32(1) / np.float32(bounds[bag + 1] - bounds[bag]) if handle.mean else np.float32(1)
            )
            for i in range(bounds[bag], bounds[bag + 1]):
                if rows[i] == ABSENT:
                    _draw(handle, ids[i], values)
                    if handle.dtype != FLOAT32:
                        encode(
                            values, handle.dtype, handle.dim, np.int64(NEAREST), address(scratch, handle.dim)
                        )
                        decode(address(scratch, handle.dim), handle.dtype, handle.dim, values)
                    add_scaled(total, share * scales[i] if len(scales) else share, values, handle.dim)


@kernel
def pool(
    bags: Parts,
    handles: Handles,
    bounds: Ints,
    rows: Ints,
    scales: Floats,
    targets: Ints,
    strides: Ints,
    scratch: Floats,
) -> None:
    found, edges = elements(rows), elements(bounds)
    for part in bags:
        handle, stride, last = handles[part.table], strides[part.number], edges[part.stop]
        if not targets[part.number]:
            continue
        dim, dtype, mean, blocks, size = (
            handle.dim,
            handle.dtype,
            handle.mean,
            handle.blocks.address,
            handle.block_bytes,
        )
        target, weight_bytes = targets[part.number] - stride * part.first, handle.state_offset
        for i in range(edges[part.start], min(edges[part.start] + 2 * ROWS_AHEAD, last)):
            prefetch_span(blocks + size * choose(found[i] == ABSENT, 0, found[i]), weight_bytes)
        for bag in range(part.start, part.stop):
            begin, end, total = edges[bag], edges[bag + 1], pointer(target + stride * bag, np.float32)
            share = np.float32(1) / np.float32(end - begin) if mean else np.float32(1)
            blank = True
            prefetch_span(target + stride * min(bag + ROWS_AHEAD, part.stop - 1), 4 * dim)
            for i in range(begin, end):
                coming = later(found, i + 2 * ROWS_AHEAD, last)
                prefetch_span(blocks + size * choose(coming == ABSENT, 0, coming), weight_bytes)
                if found[i] == ABSENT:
                    continue
                values = decode(blocks + size * found[i], dtype, dim, elements(scratch))
                scale = share * elements(scales)[i] if len(scales) else share
                if blank:
                    set_scaled(total, scale, values, dim)
                else:
                    add_scaled(total, scale, values, dim)
                blank = False
            if blank:
                for j in range(dim):
                    total[j] = 0


@kernel
def update(
    parts: Parts,
    handles: Handles,
    steps: Ints,
    rows: Ints,
    ends: Ints,
    sources: Ints,
    factors: Floats,
    mean_squares: Floats,
    method: int,
    lr: float,
    eps: float,
    beta1: float,
    beta2: float,
    l2_decay: float,
    decoupled_decay: float,
    non_finite: Flags,
    scratch: Floats,
) -> None:
    found, total = elements(rows), elements(scratch)
    for part in parts:
        handle, stop = handles[part.table], part.stop
        dim, dtype, blocks, size = handle.dim, handle.dtype, handle.blocks.address, handle.block_bytes
        decoded, salt = (
            pointer(address(scratch, dim), np.float32),
            mix64(handle.rounding_salt ^ steps[part.table]),
        )
        end = part.first if part.start == part.first else ends[part.start - 1]
        for i in range(part.start, min(part.start + ROWS_AHEAD, stop)):
            prefetch_span(blocks + size * choose(found[i] == ABSENT, 0, found[i]), size)
        for i in range(part.start, stop):
            coming = later(found, i + ROWS_AHEAD, stop)
            prefetch_span(blocks + size * choose(coming == ABSENT, 0, coming), size)
            row, begin, end = found[i], end, elements(ends)[i]
            if row == ABSENT or begin == end:
                continue
            sum_terms(sources, factors, begin, end, dim, total)
            block = blocks + size * row
            values, state = (
                decode(block, dtype, dim, decoded),
                pointer(block + handle.state_offset, np.float32),
            )
            if l2_decay:
                add_scaled(total, np.float32(l2_decay), values, dim)
            mean_square = (
                mean_squares[i] if len(mean_squares) else sum_of_squares(total, dim) / np.float32(dim)
            )
            if not mean_square < np.inf:
                non_finite[i] = True
                continue
            if decoupled_decay:
                set_scaled(values, np.float32(1 - lr * decoupled_decay), values, dim)
            apply_gradient(values, state, total, dim, mean_square, method, lr, eps, beta1, beta2)
            if dtype != FLOAT32:
                encode(values, dtype, dim, mix64(record_of(records_of(handle), row).id ^ salt) | 1, block)
            if handle.marked:
                pointer(handle.marks.address, np.uint8)[row] &= EXPORTED


@kernel
def gradient_squares(
    parts: Parts,
    handles: Handles,
    rows: Ints,
    ends: Ints,
    sources: Ints,
    factors: Floats,
    l2_decay: float,
    totals: Floats,
    scratch: Floats,
) -> None:
    for part in parts:
        handle, total = handles[part.table], elements(scratch)
        for i in range(part.start, part.stop):
            begin = part.first if i == part.first else ends[i - 1]
            if begin < ends[i] and rows[i] != ABSENT:
                sum_terms(sources, factors, begin, ends[i], handle.dim, total)
                if l2_decay:
                    values = weights_of(handle, rows[i], pointer(address(scratch, handle.dim), np.float32))
                    add_scaled(total, np.float32(l2_decay), values, handle.dim)
                totals[i] = sum_of_squares(total, handle.dim)


@kernel
def norms(parts: Parts, handles: Handles, squares: Floats, scratch: Floats) -> None:
    for part in parts:
        handle = handles[part.table]
        for i in range(part.start, part.stop):
            squares[i] = sum_of_squares(weights_of(handle, i - part.first, elements(scratch)), handle.dim)
