"""Lists of columns as runs, since a slice is stored and copied far more cheaply than a list."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from evictd_worker.tables import Table


def columns_of(table: Table) -> Sequence[int]:
    return table.columns or range(table.dim)


def runs_of(columns: Sequence[int]) -> list[tuple[int, int]]:
    """The start and stop of each run."""
    if isinstance(columns, range):
        return [(columns.start, columns.stop)]
    return [(there.start, there.stop) for _, there in _slices(enumerate(columns))]


def shared_columns(here: Sequence[int], there: Sequence[int]) -> list[tuple[slice, slice]]:
    """Where the columns that both have are, in one and in the other."""
    places = {column: place for place, column in enumerate(there)}
    return _slices((place, places[column]) for place, column in enumerate(here) if column in places)


def _slices(pairs: Iterable[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Join the pairs in which both numbers count up by one."""
    slices = []
    for _, run in groupby(enumerate(pairs), key=lambda each: (each[1][0] - each[0], each[1][1] - each[0])):
        (_, (first, second)), *rest = run
        slices.append((slice(first, first + len(rest) + 1), slice(second, second + len(rest) + 1)))
    return slices
