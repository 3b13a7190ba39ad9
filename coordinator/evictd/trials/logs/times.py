"""Cells as times. Times only put events in order, so their unit does not matter."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evictd.trials.logs.cells import Cells, as_mask
from evictd.trials.logs.numbers import NUMBER, is_numeric, read_numbers
from evictd_core.errors import InputError

_MOMENT = re.compile(
    r"""(?P<date>.{6,30}?)
    (?:,?[\sT]+ (?P<hour>[01]?\d|2[0-3]) : (?P<minute>[0-5]\d) (?: : (?P<second>[0-6]\d(?:[.,]\d+)?) )?
       \s* (?P<half>[ap]m)? \s* (?:Z|UTC|GMT)? (?: (?P<sign>[+-]) (?P<hours>\d\d) :? (?P<minutes>\d\d)? )?
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
_EITHER_WAY = re.compile(r"(\d\d?)[/-](\d\d?)[/-](\d\d|\d{4})")
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y"),
)
_EPOCH = datetime(1970, 1, 1)
_ADVICE = "write dates as 2024-01-31 or 2024-01-31 18:30:00"


class DaysComeFirstError(Exception):
    """A date such as 31/01/2024 shows that those before it were read the wrong way round."""


class TimeColumn:
    """Reads one column, a stretch at a time. It holds numbers throughout, or dates throughout."""

    def __init__(self, *, day_first: bool) -> None:
        self._day_first = day_first
        self._order_is_known = day_first
        self._holds_numbers: bool | None = None
        self._unsure_dates: dict[tuple[int, int, int], str] = {}

    def read(self, cells: Cells) -> NDArray[np.float64]:
        kind = cells.values.type
        if pa.types.is_timestamp(kind):
            cells.refuse(as_mask(cells.values.is_null()), "has no time; fill it in, or remove the row")
            return _seconds(cells.values)
        if self._holds_numbers is None:
            first = Cells(cells.column, cells.values[:1], cells.rows[:1])
            self._holds_numbers = is_numeric(kind) or bool(first.text().matching(NUMBER)[0])
        return read_numbers(cells) if self._holds_numbers else self._read_dates(cells.text())

    def finish(self) -> None:
        """Refuse dates that could be day first or month first, if the order of events depends on which."""
        month_first = sorted(self._unsure_dates)
        day_first = sorted(month_first, key=lambda date: (date[0], date[2], date[1]))
        for one, other in zip(month_first, day_first, strict=True):
            if one != other and not self._order_is_known:
                raise InputError(f"{self._unsure_dates[one]} may have the day or the month first; {_ADVICE}")

    def _read_dates(self, cells: Cells) -> NDArray[np.float64]:
        for iso in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                return _seconds(cells.values.cast(iso))
        distinct, places = cells.distinct()
        texts = distinct.values.to_pylist()
        seconds = np.array([self._read_moment(text, distinct, at) for at, text in enumerate(texts)])
        distinct.refuse(np.isnan(seconds), f"is not a date; {_ADVICE}, or use numbers in every row")
        return seconds[places]

    def _read_moment(self, text: str, cells: Cells, position: int) -> float:
        parts = _MOMENT.fullmatch(text)
        if parts is None:
            return np.nan
        date = parts["date"]
        if either_way := _EITHER_WAY.fullmatch(date):
            first, second, year = map(int, either_way.groups())
            if not self._order_is_known:
                if first > 12:
                    raise DaysComeFirstError
                self._order_is_known = second > 12
                if (year, first, second) not in self._unsure_dates:
                    self._unsure_dates[year, first, second] = cells.describe(position)
            day, month = (first, second) if self._day_first else (second, first)
            date = f"{day}.{month}.{either_way[3]}"
        hour = int(parts["hour"] or 0)
        if parts["half"]:
            hour = hour % 12 + (12 if parts["half"].lower() == "pm" else 0)
        offset = int(parts["hours"] or 0) * 60 + int(parts["minutes"] or 0)
        minutes = hour * 60 + int(parts["minute"] or 0) + (offset if parts["sign"] == "-" else -offset)
        return _midnight(date) + minutes * 60 + float((parts["second"] or "0").replace(",", "."))


@lru_cache(maxsize=16384)
def _midnight(date: str) -> float:
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            return (datetime.strptime(date, form) - _EPOCH).total_seconds()
    return np.nan


def _seconds(timestamps: pa.Array) -> NDArray[np.float64]:
    ticks: NDArray[np.int64] = timestamps.cast(pa.int64()).to_numpy()
    return ticks / {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[timestamps.type.unit]
