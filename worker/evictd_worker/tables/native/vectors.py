"""Arithmetic on one row of float32 values, eight at a time.

A row is short. The loop that LLVM makes of plain code first checks whether its pointers overlap and which of three
widths to use, and for a row that takes as long as the work.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from evictd_worker.tables.native.jit import Scalar

_WIDTH = 8
_ROW = types.CPointer(types.float32)


def _row_operation(*, adds: bool) -> Callable[..., Scalar]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, factor, source, count = arguments

        def loop(start: Any, stop: Any, width: int) -> None:
            vector = ir.VectorType(factor.type, width)
            first = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
            factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))
            with cgutils.for_range_slice(builder, start, stop, count.type(width)) as (j, _):
                own, other = (
                    builder.bitcast(builder.gep(row, [j]), vector.as_pointer()) for row in (target, source)
                )
                result = builder.fmul(factors, builder.load(other, align=4), flags=("contract",))
                if adds:
                    result = builder.fadd(builder.load(own, align=4), result, flags=("contract",))
                builder.store(result, own, align=4)

        whole = builder.and_(count, count.type(-_WIDTH))
        loop(count.type(0), whole, _WIDTH)
        loop(whole, count, 1)
        return context.get_dummy_value()

    signature = types.void(_ROW, types.float32, _ROW, types.int64)
    return cast(Callable[..., Scalar], intrinsic(lambda _, target, factor, source, count: (signature, emit)))


set_scaled = _row_operation(adds=False)
"""`target[:count] = factor * source[:count]`, with the arguments in that order."""
add_scaled = _row_operation(adds=True)
"""The same with `+=`."""
