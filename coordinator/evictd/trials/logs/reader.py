"""A whole log, checked from end to end and put in time order before anything runs on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evictd.trials.events import EventFile, Events
from evictd.trials.logs.bags import crossed
from evictd.trials.logs.cells import Cells, as_mask
from evictd.trials.logs.files import read_file
from evictd.trials.logs.ids import IdColumn
from evictd.trials.logs.names import tables_of
from evictd.trials.logs.numbers import read_labels
from evictd.trials.logs.times import DaysComeFirstError, TimeColumn
from evictd_core.errors import InputError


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
    columns: Sequence[str] | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Log:
    """Read a file, or a folder of parts, into a scratch folder.

    Each of `id_columns` becomes a table, and `a+b` is a cross. Without a time column the file's order
    stands. `columns` names all the columns of a file that has no header.
    Memory is bounded, unless the events have to be sorted.
    """
    reading = partial(_Reading, tables_of(id_columns), label_column, time_column, columns)
    try:
        try:
            return reading(day_first=False).run(path, scratch, progress)
        except DaysComeFirstError:
            return reading(day_first=True).run(path, scratch, progress)
    except OSError as error:
        raise InputError(f"{error.filename or scratch}: {error.strerror}") from None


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
        self,
        tables: dict[str, list[str]],
        label: str | None,
        time: str | None,
        names: Sequence[str] | None,
        *,
        day_first: bool,
    ) -> None:
        self._tables, self._label, self._time, self._names = tables, label, time, names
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
        empty = [note for ids in self._ids.values() if (note := ids.empty_note())]
        if len(empty) > 3:
            empty = [f"{empty[0]}; {len(empty) - 1} more columns have empty cells too"]
        return Log(
            events, (*self._notes, *empty, *(note for ids in self._ids.values() for note in ids.notes()))
        )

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
                for columns, fraction in read_file(part, wanted, self._names, self._notes):
                    self._check_lists(columns)
                    if self._label or self._time:  # or else a row without IDs may well be an event
                        columns = _without_blank_rows(columns)
                    if len(columns[wanted[0]].rows):
                        if self._time:
                            self._keep_times(columns[self._time], times)
                        yield self._events(columns)
                    progress((number + fraction) / len(parts))
            except InputError as error:
                raise InputError(f"{part}: {error}") from None

    def _check_lists(self, columns: dict[str, Cells]) -> None:
        for name in filter(None, (self._label, self._time)):
            if columns[name].are_lists:
                raise InputError(f"column {name!r} holds lists, but an event has one label and one time")
        for table, parts in self._tables.items():
            if sum(columns[name].are_lists for name in parts) > 1:
                raise InputError(f"{table!r} crosses lists with lists; a cross may have one column of them")

    def _keep_times(self, cells: Cells, file: IO[bytes]) -> None:
        times = self._times.read(cells)
        self._in_order &= bool((np.diff(times, prepend=self._latest) >= 0).all())
        self._latest = times[-1]
        file.write(times.tobytes())

    def _events(self, columns: dict[str, Cells]) -> Events:
        bags = {name: column.read(columns[name]) for name, column in self._ids.items()}
        tables = {table: crossed([bags[name] for name in parts]) for table, parts in self._tables.items()}
        count = len(next(iter(bags.values())).lengths)
        return Events(
            ids={table: own.ids for table, own in tables.items()},
            lengths={table: own.lengths for table, own in tables.items()},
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
