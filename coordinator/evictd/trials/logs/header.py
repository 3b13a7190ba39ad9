"""How a text log is laid out: its separator, the names of its columns, and where its rows begin."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from evictd.trials.logs.cells import fold, locate
from evictd_core.errors import InputError

DOUBLE_COLON = "::"
_SEPARATORS = (",", "\t", ";", "|", DOUBLE_COLON)
_PADDED_TITLE = re.compile(r"|sep=|[^\W\d].* .*")


@dataclass(frozen=True, kw_only=True)
class Header:
    lines_above_rows: int
    separator: str
    names: list[str]
    positions: dict[str, int]
    is_in_file: bool = True

    @property
    def origin(self) -> str:
        return f"the header in row {self.lines_above_rows}" if self.is_in_file else "--columns"


def find_header(lines: Sequence[str], wanted: Sequence[str]) -> Header:
    """The line and separator that give most of the wanted names, and then most columns."""
    folded = {fold(name) for name in wanted}
    candidates = [
        (number, separator, _cells(line, separator))
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
    ]
    line, separator, names = max(candidates, key=lambda c: (len(folded & set(map(fold, c[2]))), len(c[2])))
    try:
        positions = locate(wanted, names)
    except InputError as error:
        if folded.isdisjoint(map(fold, names)):
            raise InputError(f"{error}. If the file has no header, name its columns with --columns") from None
        raise
    return Header(lines_above_rows=line, separator=separator, names=names, positions=positions)


def given_header(
    lines: Sequence[str], wanted: Sequence[str], names: Sequence[str], notes: list[str]
) -> Header:
    """For a file whose columns the user has named. Titles above its rows, or a header after all, are passed over."""
    separator = _separator_for(len(names), lines)
    rows = [_cells(line, separator) for line in lines]
    folded = list(map(fold, names))
    header = next((n for n, row in enumerate(rows, start=1) if list(map(fold, row)) == folded), 0)
    above = header or next((n for n, row in enumerate(rows) if not _is_title(row, len(names))), 0)
    if not header and any(line.strip() for line in lines[:above]):
        notes.append(f"what stands above row {above + 1} is taken for a title, and left out")
    return Header(
        lines_above_rows=above,
        separator=separator,
        names=rows[header - 1] if header else list(names),
        positions=locate(wanted, names, "--columns"),
        is_in_file=bool(header),
    )


def _is_title(row: Sequence[str], width: int) -> bool:
    """A spreadsheet pads a title to the width of the rows, so there it takes words to tell it from a sparse row."""
    if any(cell.strip() for cell in row[1:]):
        return False
    return len(row) < min(2, width) or (width > 1 and bool(_PADDED_TITLE.fullmatch(row[0].strip())))


def _separator_for(width: int, lines: Sequence[str]) -> str:
    """Of those that cut most lines at all, the one that gives `width` cells, or else the most cells."""

    def fit(separator: str) -> tuple[bool, int]:
        ((usual, _),) = Counter(len(_cells(line, separator)) for line in filled).most_common(1)
        return 1 < usual == width, usual

    filled = [
        line for line in reversed(lines) if line.strip()
    ]  # in a tie, rows win over the titles above them
    return max(_SEPARATORS, key=fit)


def _cells(line: str, separator: str) -> list[str]:
    if separator == DOUBLE_COLON:
        return line.rstrip("\n").split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
