"""How kernels are compiled, and the few primitives that they share.

Kernels allocate nothing, hold no lock and check no bounds: their callers validate. Each is compiled once,
for one set of argument types, so dtype, policy and optimizer are run-time arguments.
"""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = Any
"""A machine number or pointer inside a kernel."""

AHEAD = 32
"""How many items ahead a loop asks for memory that it will need."""
ROWS_AHEAD = 8
"""The same for whole rows, each of which is several cache lines."""
CACHE_LINE = 64

_P = ParamSpec("_P")
_R = TypeVar("_R")

# numba checks a cached kernel against its own file only, though it holds code and constants from others.
# So a checksum of the package goes into each cache name.
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_compile = partial(numba.njit, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}, _nrt=False)


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk where possible."""
    function.__qualname__ += f"_{_VERSION:08x}"
    try:
        return cast(Callable[_P, _R], _compile(function, nogil=True, cache=True, no_cfunc_wrapper=True))
    except RuntimeError:  # Neither the install nor any cache folder is writable.
        return cast(Callable[_P, _R], _compile(function, nogil=True, no_cfunc_wrapper=True))


def inline(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function that only kernels call."""
    compiled = _compile(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return cast(Callable[_P, _R], compiled)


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
    target = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(target))

    return target(types.int64, dtype), emit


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


@_primitive
def match_bytes(_: Any, location: Any, value: Any) -> Any:
    """A bit for each of the 16 bytes at an address, set where the byte equals `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 16)
        loaded = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        first = builder.insert_element(vector(None), arguments[1], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 16)(None))
        bits = builder.bitcast(builder.icmp_unsigned("==", loaded, wanted), ir.IntType(16))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(types.int64, types.uint8), emit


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

    return types.CPointer(array.dtype)(array), emit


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
def later(array: Array, index: Scalar, distance: Scalar) -> Scalar:
    """The item that a loop will reach in `distance` turns, or else the last."""
    return elements(array)[min(index + distance, len(array) - 1)]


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


FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""How a row's weights are stored. Arithmetic is always in float32."""

NEAREST = 0
"""For `encode`: round to the nearest value. Any other seed rounds stochastically."""


@inline
def decode(location: Scalar, dtype: int, dim: int, scratch: Scalar) -> Scalar:
    """The weights at an address as float32: in place if they are stored so, or else copied into `scratch`."""
    if dtype == FLOAT32:
        return pointer(location, np.float32)
    halves = pointer(location, np.uint16)
    if dtype == BFLOAT16:
        for j in range(dim):
            scratch[j] = bits_float(halves[j] << 16)
        return scratch
    for j in range(dim):
        # Integer steps, since LLVM's own conversion needs a library call on a CPU without F16C.
        rest = np.uint32((halves[j] & 0x7FFF) << 13)
        size = bits_float(rest + (224 << 23 if rest >= 31 << 23 else 112 << 23))
        size = np.float32(np.int32(rest)) * np.float32(2.0**-37) if rest < 1 << 23 else size
        scratch[j] = bits_float(float_bits(size) | (halves[j] & 0x8000) << 16)
    return scratch


@inline
def encode(values: Scalar, dtype: int, dim: int, seed: Scalar, location: Scalar) -> None:
    """Store float32 values as 16-bit weights at an address."""
    halves = pointer(location, np.uint16)
    for j in range(dim):
        bits = float_bits(values[j])
        sign, rest = np.uint32(bits >> 16 & 0x8000), np.uint32(bits & 0x7FFFFFFF)
        noise = np.uint32(0x8000 if seed == NEAREST else mix32(seed + j) >> 16)
        if dtype == BFLOAT16:
            half = np.uint32(np.uint32(rest + noise) >> 16)
        elif rest < 113 << 23:
            half = np.uint32(np.uint32(np.int32(bits_float(rest) * np.float32(2.0**40)) + noise) >> 16)
        else:
            half = min(np.uint32(np.uint32(rest - (112 << 23) + (noise >> 3)) >> 13), np.uint32(0x7C00))
        halves[j] = 0x7FFF if rest > 0x7F800000 else sign | half


def hashed(ids: Array) -> Array:
    """The hash of each ID. A loop of its own vectorises, and lets other loops look ahead for nothing."""
    hashes = np.empty(len(ids), np.int64)
    _hash(ids, hashes)
    return hashes


@kernel
def _hash(ids: Array, hashes: Array) -> None:
    for i in range(len(ids)):
        hashes[i] = mix64(ids[i])
