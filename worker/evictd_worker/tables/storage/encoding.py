"""How a row's weights are stored. Arithmetic is always in float32."""

import numpy as np

from evictd_worker.tables.native.jit import Scalar, inline
from evictd_worker.tables.native.primitives import bits_float, float_bits, mix32, pointer

FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""In the order of `config.DTYPES`."""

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
