"""CSV and TSV: find the header, then cut the rest into blocks of whole rows.

Arrow parses a regular block. One that it cannot take goes to Python's slower reader, which knows each
row's line, and so can say what is wrong and where.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evictd.trials.logs.cells import Cells, as_mask, fold, locate
from evictd_core.errors import InputError

BLOCK_SIZE = 1 << 20
MAX_ROW_LENGTH = 128 << 10
MAX_LINES_ABOVE_HEADER = 100

_SEPARATORS = ",\t;|"
_TOTALS = re.compile(r"""["\s]*((grand )?totals?|sum):?["\s]*""", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    positions: dict[str, int]


def read_delimited(text: IO[str], wanted: Sequence[str], notes: list[str]) -> Iterator[dict[str, Cells]]:
    """The wanted columns, a block at a time. `text` ends every line with a line feed alone."""
    head = [text.readline(MAX_ROW_LENGTH) for _ in range(MAX_LINES_ABOVE_HEADER + 1)]
    header = _find_header(head, wanted)
    for first_line, block in _blocks("".join(head[header.line :]), text, header, notes):
        columns = _parse_regular(block, first_line, header) or _parse_irregular(block, first_line, header)
        yield _without_repeated_headers(columns, header)


def _find_header(lines: Sequence[str], wanted: Sequence[str]) -> _Header:
    """The line and separator that give most of the wanted names, and then most columns."""
    if not any(line.strip() for line in lines):
        raise InputError("the file is empty")
    folded = {fold(name) for name in wanted}
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
    ]
    line, separator, names = max(candidates, key=lambda c: (len(folded & set(map(fold, c[2]))), len(c[2])))
    return _Header(line=line, separator=separator, names=names, positions=locate(wanted, names))


def _blocks(start: str, text: IO[str], header: _Header, notes: list[str]) -> Iterator[tuple[int, str]]:
    """Blocks of whole rows, each with the number of its first line."""
    filler = f" \n{header.separator}"
    line, pending = header.line + 1, start
    while True:
        # The last row with anything in it is held back: it may be unfinished, or the file's totals.
        cut = _start_of_row(pending, len(pending.rstrip(filler)), header.separator)
        if cut:
            yield line, pending[:cut]
            line, pending = line + pending.count("\n", 0, cut), pending[cut:]
        if len(pending.rstrip(filler)) > MAX_ROW_LENGTH:
            raise InputError(f"row {line} has a quote that is not closed, or is too long")
        if not (more := text.read(BLOCK_SIZE)):
            break
        pending += more
    if _TOTALS.fullmatch(pending.partition(header.separator)[0]):
        notes.append(f"row {line} holds totals, and is left out")
    else:
        yield line, pending.rstrip("\n") + "\n"


def _start_of_row(text: str, position: int, separator: str) -> int:
    """Where the row begins that a position is in. A line break within quotes does not begin one."""
    start = text.rfind("\n", 0, position) + 1
    if text.count('"', 0, start) % 2:
        quoted_cells = re.finditer(rf'"(?<![^{re.escape(separator)}\n]")[^"]*(?:""[^"]*)*(?:"|\Z)', text)
        for opening, closing in reversed([cell.span() for cell in quoted_cells]):
            if opening < start <= closing:
                start = text.rfind("\n", 0, opening) + 1
    return start


def _parse_regular(block: str, first_line: int, header: _Header) -> dict[str, Cells] | None:
    """Parse a block in which every line is one full row."""
    if f'{header.separator} "' in block:  # Arrow would keep these quotes as part of the value
        return None
    used = {str(position): pa.string() for position in header.positions.values()}
    data = block.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=[str(position) for position in range(len(header.names))],
                use_threads=False,
                block_size=len(data) + 1,
            ),
            pyarrow.csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=used, include_columns=list(used)),
        )
    except pa.ArrowInvalid:
        return None
    last_line = block[block.rfind("\n", 0, -1) + 1 :]
    if table.num_rows != block.count("\n") or last_line.count('"') % 2:  # Arrow closes a last open quote
        return None
    rows = np.arange(first_line, first_line + table.num_rows)
    return {name: Cells(name, table[str(at)].combine_chunks(), rows) for name, at in header.positions.items()}


def _parse_irregular(block: str, first_line: int, header: _Header) -> dict[str, Cells]:
    width = max(position for position, name in enumerate(header.names) if name.strip()) + 1
    reader = csv.reader(io.StringIO(block), delimiter=header.separator, skipinitialspace=True, strict=True)
    records, rows, line = [], [], first_line
    try:
        for record in reader:
            if width <= len(record) <= len(header.names) or (
                len(record) > width and not "".join(record[len(header.names) :]).strip()
            ):
                records.append(record)
                rows.append(line)
            elif "".join(record).strip() and not record[0].startswith(("#", "\x1a")):
                raise InputError(
                    f"row {line} has {len(record)} cells, but the header in row {header.line} has {width}: "
                    f"{header.separator.join(record)!r:.80}"
                )
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"row {line} has a quote that is not closed, or is too long ({error})") from None
    return {
        name: Cells(name, pa.array([record[at] for record in records], pa.string()), np.array(rows, np.int64))
        for name, at in header.positions.items()
    }


def _without_repeated_headers(columns: dict[str, Cells], header: _Header) -> dict[str, Cells]:
    """Exports that were joined end to end have a header at each seam."""
    repeats = np.ones(1, np.bool_)
    for name, cells in columns.items():
        title = header.names[header.positions[name]].strip()
        repeats = repeats & as_mask(pc.equal(cells.text().values, title))
        if not repeats.any():
            return columns
    return {name: cells.where(~repeats) for name, cells in columns.items()}
