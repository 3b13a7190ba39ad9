"""The machine operations and small functions that kernels share."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from evictd_worker.tables.native.jit import Scalar, inline

AHEAD = 32
"""How many items ahead a loop asks for memory that it will need."""
ROWS_AHEAD = 8
"""The same for whole rows, each of which is several cache lines."""
CACHE_LINE = 64
TAGS_AT_ONCE = 32


def _primitive(typer: Callable[..., Any]) -> Callable[..., Scalar]:
    return cast(Callable[..., Scalar], intrinsic(typer))


@_primitive
def address(_: Any, array: Any, index: Any) -> Any:
    """The address of `array[index]`, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        known = array.ndim == 1 and array.layout == "C"
        size = context.get_constant(types.int64, context.get_abi_sizeof(context.get_data_type(array.dtype)))
        offset = builder.mul(arguments[1], size if known else builder.extract_value(view.strides, 0))
        return builder.add(builder.ptrtoint(view.data, offset.type), offset)

    return types.int64(array, types.int64), emit


@_primitive
def pointer(_: Any, location: Any, dtype: Any) -> Any:
    """An address as a pointer to `dtype`. Loops over pointers vectorise where loops over arrays do not."""
    target = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(target))

    return target(types.int64, dtype), emit


@_primitive
def record_at(_: Any, location: Any, index: Any, dtype: Any) -> Any:
    """One of the records that begin at an address. Its fields are read and written in place."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[0], context.get_value_type(dtype.dtype))
        return builder.gep(first, [arguments[1]], inbounds=True)

    return dtype.dtype(types.int64, types.int64, dtype), emit


@_primitive
def prefetch(_: Any, location: Any) -> Any:
    """Start loading the cache line at an address. An unmapped address is harmless, but slow."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


def _repeat(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), count)(None))


def _load_and_repeat(builder: Any, location: Any, value: Any, count: int) -> tuple[Any, Any]:
    """Two vectors of `count` items: those at an address, and `value` again and again."""
    repeated = _repeat(builder, value, count)
    return builder.load(builder.inttoptr(location, repeated.type.as_pointer()), align=1), repeated


@_primitive
def match_words(_: Any, location: Any, mask: Any, value: Any) -> Any:
    """A bit for each of the 16 uint32 words at an address, set where the word's bits under `mask` equal `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded, masks = _load_and_repeat(builder, arguments[0], arguments[1], 16)
        equal = builder.icmp_unsigned("==", builder.and_(loaded, masks), _repeat(builder, arguments[2], 16))
        return builder.zext(builder.bitcast(equal, ir.IntType(16)), ir.IntType(64))

    return types.int64(types.int64, types.uint32, types.uint32), emit


@_primitive
def match_tags(_: Any, location: Any, value: Any) -> Any:
    """A bit for each of `TAGS_AT_ONCE` uint16 values at an address, set where it equals `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded, wanted = _load_and_repeat(builder, arguments[0], arguments[1], TAGS_AT_ONCE)
        bits = builder.bitcast(builder.icmp_unsigned("==", loaded, wanted), ir.IntType(TAGS_AT_ONCE))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(types.int64, types.uint16), emit


@_primitive
def match_at_most(_: Any, location: Any, limit: Any) -> Any:
    """A bit for each of the 64 float32 values at an address, set where the value is at most `limit`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded, limits = _load_and_repeat(builder, arguments[0], arguments[1], 64)
        return builder.bitcast(builder.fcmp_ordered("<=", loaded, limits), ir.IntType(64))

    return types.int64(types.int64, types.float32), emit


@_primitive
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), emit


@_primitive
def choose(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two integers, without the branch that LLVM would make of a condition that is in fact random."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit


@_primitive
def elements(_: Any, array: Any) -> Any:
    """A contiguous array as a pointer, which spares each access the test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(types.uint8 if array.dtype == types.boolean else array.dtype)(array), emit


@_primitive
def zero_bytes(_: Any, location: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@_primitive
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy between two addresses whose bytes do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


def _bitcast(source: Any, target: Any) -> Callable[..., Scalar]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return _primitive(lambda _, value: (target(source), emit))


float_bits = _bitcast(types.float32, types.uint32)
bits_float = _bitcast(types.uint32, types.float32)


@_primitive
def mix32(_: Any, value: Any) -> Any:
    """MurmurHash3's 32-bit finaliser. numba would widen it to 64 bits, which halves the vector width."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = arguments[0]
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, bits.type(shift))), bits.type(factor))
        return bits

    return types.uint32(types.uint32), emit


@_primitive
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with one rounding, so that every CPU gets the same bits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), emit


@inline
def mix64(value: Scalar) -> Scalar:
    """MurmurHash3's 64-bit finaliser: a bijection in which every bit depends on every other."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.int64(bits ^ (bits >> np.uint64(33)))


@inline
def spread(hashed: Scalar, count: Scalar) -> Scalar:
    """Map the top half of a hash evenly onto 0 to `count` − 1, keeping its order."""
    return np.int64((np.uint64(hashed) >> np.uint64(32)) * np.uint64(count) >> np.uint64(32))


@inline
def bit_length(value: Scalar) -> Scalar:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@inline
def later(values: Scalar, index: Scalar, stop: Scalar) -> Scalar:
    """The item at an index that a loop has yet to reach, or else the loop's last."""
    return values[choose(index < stop, index, stop - 1)]


@inline
def prefetch_span(location: Scalar, size: Scalar) -> None:
    for line in range(location & -CACHE_LINE, location + size, CACHE_LINE):
        prefetch(line)


@inline
def sum_of_squares(values: Scalar, count: int) -> Scalar:
    total = np.float32(0)
    for j in range(count):
        total += values[j] * values[j]
    return total
