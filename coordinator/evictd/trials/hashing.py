"""64-bit hashes of IDs and text, the same in every run and on every machine."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def mix(values: Ids) -> Ids:
    """Scatter 64-bit values, one to one (the SplitMix64 step)."""
    bits: NDArray[np.uint64] = values.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits.view(np.int64)


def cross(left: Ids, right: Ids) -> Ids:
    """An ID for each ordered pair."""
    return mix(mix(left) ^ right)


def hash_strings(data: NDArray[np.uint8], offsets: Ids) -> Ids:
    """Hash each `data[offsets[i]:offsets[i + 1]]`, as a sum over its bytes and their positions."""
    positions = np.arange(offsets[0], offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    terms = mix(positions << 8 | data[offsets[0] : offsets[-1]])
    running = np.concatenate([np.zeros(1, np.int64), np.cumsum(terms)])
    return mix(np.diff(running[offsets - offsets[0]]))
