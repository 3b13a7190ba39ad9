"""How one flat array holds the items of many tables, so that a kernel call serves them all.

A *part* is one table's stretch of the array. Parts never overlap, and there may be unused items between them.
Threads get *pieces* of parts, which look the same, so a kernel does not know whether it shares its work.
"""

from typing import Annotated, TypeAlias

import numpy as np

from evictd_worker.tables.native.jit import Array, Flags, Ints, Scalar, inline, kernel, record
from evictd_worker.tables.native.primitives import elements

PART = record(table=int, start=int, stop=int, number=int, first=int)
"""`number` is the part's index in arrays that say more about it. `first` is where the whole part starts."""
Parts: TypeAlias = Annotated[Array, PART]


def parts_of(tables: Ints, sizes: Ints) -> tuple[Parts, int]:
    """Parts of these sizes, one after another, and the sum of the sizes."""
    parts = np.empty(len(tables), PART)
    return parts, _lay_out(parts, np.ascontiguousarray(tables), np.ascontiguousarray(sizes))


def one_part(table: int, size: int) -> Parts:
    return np.array([(table, 0, size, 0, 0)], PART)


def sizes_of(parts: Parts) -> Ints:
    return np.subtract(parts["stop"], parts["start"])  # type: ignore[no-any-return]


def by_table(tables: Ints) -> tuple[Parts, Ints]:
    """Given the table of each item: parts, and the order that puts the items into them. It is stable."""
    sizes = np.bincount(tables)
    present = np.flatnonzero(sizes)
    return parts_of(present, sizes[present])[0], np.argsort(tables, kind="stable")


def indices_of(parts: Parts) -> Ints:
    """Those of every item, part after part."""
    sizes = sizes_of(parts)
    indices: Ints = np.arange(sizes.sum()) + np.repeat(parts["stop"] - sizes.cumsum(), sizes)
    return indices


def where(parts: Parts, flags: Flags) -> tuple[Parts, Ints]:
    """The indices of the flagged items, and the same parts as they lie in those."""
    chosen, indices = np.empty(len(parts), PART), np.empty(np.count_nonzero(flags) + 1, np.int64)
    return chosen, indices[: _where(parts, flags, chosen, indices)]


@inline
def set_part(part: Scalar, table: Scalar, start: Scalar, stop: Scalar, number: Scalar) -> None:
    part.table, part.start, part.stop, part.number, part.first = table, start, stop, number, start


@kernel
def _lay_out(parts: Parts, tables: Ints, sizes: Ints) -> int:
    total = 0
    for number in range(len(parts)):
        set_part(parts[number], tables[number], total, total + sizes[number], number)
        total += sizes[number]
    return total


@kernel
def _where(parts: Parts, flags: Flags, chosen: Parts, indices: Ints) -> int:
    count = 0
    for k in range(len(parts)):
        part, first = parts[k], count
        for i in range(part.start, part.stop):
            elements(indices)[count] = i
            count += elements(flags)[i]
        set_part(chosen[k], part.table, first, count, part.number)
    return count
