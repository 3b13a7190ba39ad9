"""Sizes, counts and durations, as people write and read them."""

import re
from collections.abc import Mapping
from decimal import Decimal

from evictd_core.errors import InputError

LARGEST = 2**53
"""No size or count may pass this, so all of them are exact as floats, in JSON and in Prometheus."""

_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*([a-z]*)", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS: dict[str, int | Decimal] = {"ms": Decimal("0.001"), "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def _quantity(value: object, units: Mapping[str, int | Decimal]) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    # Joining on plain spaces also disposes of the no-break spaces that pasted text brings.
    match = _QUANTITY.fullmatch(" ".join(str(value).lower().split()))
    if match is None or match[2] not in units:
        return None
    return Decimal(match[1]) * units[match[2]]


def parse_size(value: object, *, minimum: int = 1) -> int:
    """Read bytes. GiB, Gi and G are 2^30, GB is 10^9, and a bare number is bytes."""
    size = _quantity(value, _BYTES)
    if size is None:
        raise InputError(f'{value!r} is not a size; write bytes, or a number and a unit such as "10GiB"')
    if not minimum <= size <= LARGEST:
        raise InputError(f"{value!r} is out of range; a size is from {minimum} B to {format_size(LARGEST)}")
    return int(size)


def parse_count(value: object, *, minimum: int = 1) -> int:
    """Read a whole number, which may be written 200000, "200_000" or 2e5."""
    count = _quantity(value, {"": 1})
    if count is None or count != count.to_integral_value() or not minimum <= count <= LARGEST:
        raise InputError(
            f"{value!r} is not allowed; write a whole number from {minimum} to 2^53, such as 200_000"
        )
    return int(count)


def parse_duration(value: object) -> float:
    """Read seconds. The units are ms, s, m and h, and a bare number is seconds."""
    seconds = _quantity(value, _SECONDS)
    if seconds is None or not 0 <= seconds <= LARGEST:
        raise InputError(f'{value!r} is not a duration; write 0 or more seconds, such as 30, "500ms" or "2m"')
    return float(seconds)


def format_size(size: float) -> str:
    """Write bytes in the largest binary unit that keeps the number at 1 or more."""
    for power, unit in ((5, "PiB"), (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"
