"""A whole log, checked from end to end and put in time order before anything runs on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evictd.trials.events import EventFile, Events
from evictd.trials.hashing import cross
from evictd.trials.logs.cells import Cells, as_mask
from evictd.trials.logs.files import read_file
from evictd.trials.logs.ids import IdColumn
from evictd.trials.logs.numbers import read_labels
from evictd.trials.logs.times import DaysComeFirstError, TimeColumn
from evictd_core.errors import InputError
from evictd_core.tables import check_name


@dataclass(frozen=True)
class Log:
    events: EventFile
    notes: tuple[str, ...]
    """What the reader did or saw that the user may not expect."""


def read_log(
    path: Path,
    scratch: Path,
    *,
    id_columns: Sequence[str],
    label_column: str | None = None,
    time_column: str | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Log:
    """Read a file, or a folder of parts, into a scratch folder.

    Each of `id_columns` becomes a table, and `a+b` is a cross. Without a time column the file's order
    stands. Memory is bounded, unless the events have to be sorted.
    """
    tables = _tables(id_columns)
    try:
        try:
            return _Reading(tables, label_column, time_column, day_first=False).run(path, scratch, progress)
        except DaysComeFirstError:
            return _Reading(tables, label_column, time_column, day_first=True).run(path, scratch, progress)
    except OSError as error:
        raise InputError(f"{error.filename or scratch}: {error.strerror}") from None


def _tables(id_columns: Sequence[str]) -> dict[str, list[str]]:
    """Each table's name, and the columns that it is made of."""
    tables: dict[str, list[str]] = {}
    for written in id_columns:
        columns = [column.strip() for column in written.split("+")]
        name = "+".join(columns)
        if not all(columns):
            raise InputError(f"{written!r} lacks a column's name; write ID columns as user,item,user+item")
        if name in tables:
            raise InputError(f"the ID column {name!r} is given twice")
        check_name("table", name)
        tables[name] = columns
    return tables


def _parts(path: Path) -> list[Path]:
    if path.is_dir():
        parts = sorted(part for part in path.iterdir() if not part.name.startswith(("_", ".")))
        if not parts:
            raise InputError(f"{path}: the folder is empty")
        return parts
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: a pipe or a device cannot be read twice; save the log to a file")
    return [path]


class _Reading:
    """One pass over a log."""

    def __init__(
        self, tables: dict[str, list[str]], label: str | None, time: str | None, *, day_first: bool
    ) -> None:
        self._tables, self._label, self._time = tables, label, time
        self._ids = {column: IdColumn(column) for columns in tables.values() for column in columns}
        self._times = TimeColumn(day_first=day_first)
        self._latest, self._in_order = -np.inf, True
        self._notes: list[str] = []

    def run(self, path: Path, scratch: Path, progress: Callable[[float], None]) -> Log:
        times_path = scratch / "times"
        with times_path.open("wb") as times:
            chunks = self._chunks(_parts(path), times, progress)
            events = EventFile.write(scratch / "events", list(self._tables), chunks)
        try:
            self._check_whole(events)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if not self._in_order:
            events.reorder(np.argsort(np.fromfile(times_path), kind="stable"))
            self._notes.append(f"the rows were not in order of {self._time!r}, and have been sorted")
        times_path.unlink()
        return Log(events, (*self._notes, *(note for ids in self._ids.values() for note in ids.notes())))

    def _check_whole(self, events: EventFile) -> None:
        if not events.events:
            raise InputError("there are no rows below the header")
        for name, column in self._ids.items():
            if column.is_empty:
                raise InputError(f"column {name!r} is empty in every row")
        self._times.finish()

    def _chunks(
        self, parts: list[Path], times: IO[bytes], progress: Callable[[float], None]
    ) -> Iterator[Events]:
        wanted = [*self._ids, *filter(None, (self._label, self._time))]
        for number, part in enumerate(parts):
            try:
                for columns, fraction in read_file(part, wanted, self._notes):
                    columns = _without_blank_rows(columns)
                    if len(columns[wanted[0]].rows):
                        if self._time:
                            self._keep_times(columns[self._time], times)
                        yield self._events(columns)
                    progress((number + fraction) / len(parts))
            except InputError as error:
                raise InputError(f"{part}: {error}") from None

    def _keep_times(self, cells: Cells, file: IO[bytes]) -> None:
        times = self._times.read(cells)
        self._in_order &= bool((np.diff(times, prepend=self._latest) >= 0).all())
        self._latest = times[-1]
        file.write(times.tobytes())

    def _events(self, columns: dict[str, Cells]) -> Events:
        ids, present = {}, {}
        for name, column in self._ids.items():
            ids[name], present[name] = column.read(columns[name])
        count = len(next(iter(ids.values())))
        return Events(
            ids={table: reduce(cross, (ids[c] for c in parts)) for table, parts in self._tables.items()},
            present={
                table: np.logical_and.reduce([present[c] for c in parts])
                for table, parts in self._tables.items()
            },
            labels=read_labels(columns[self._label]) if self._label else np.zeros(count),
        )


def _without_blank_rows(columns: dict[str, Cells]) -> dict[str, Cells]:
    blank = np.ones(1, np.bool_)
    for cells in columns.values():
        is_text = pa.types.is_string(cells.values.type)
        blank = blank & as_mask(
            pc.equal(cells.text().values, "") if is_text else cells.values.is_null(nan_is_null=True)
        )
        if not blank.any():
            return columns
    return {name: cells.where(~blank) for name, cells in columns.items()}
