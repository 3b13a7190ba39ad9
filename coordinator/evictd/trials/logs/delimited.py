"""Text logs: find the header, then cut the rest into blocks of whole rows.

Arrow parses a regular block. One that it cannot take goes to Python's slower reader, which knows each
row's line, and so can say what is wrong and where.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evictd.trials.logs.cells import Cells, as_mask
from evictd.trials.logs.header import DOUBLE_COLON, Header, find_header, given_header
from evictd_core.errors import InputError

BLOCK_SIZE = 1 << 20
MAX_ROW_LENGTH = 128 << 10
MAX_LINES_ABOVE_HEADER = 100

_UNIT_SEPARATOR = "\x1f"
"""Stands in for `::`, as both parsers want one character. That format has no quoting."""
_TOTALS = re.compile(r"""["\s]*((grand )?totals?|sum):?["\s]*""", re.IGNORECASE)


def read_delimited(
    text: IO[str], wanted: Sequence[str], names: Sequence[str] | None, notes: list[str]
) -> Iterator[dict[str, Cells]]:
    """The wanted columns, a block at a time. `text` ends every line with a line feed alone."""
    head = [text.readline(MAX_ROW_LENGTH) for _ in range(MAX_LINES_ABOVE_HEADER + 1)]
    if not any(line.strip() for line in head):
        raise InputError("the file is empty")
    header = given_header(head, wanted, names, notes) if names else find_header(head, wanted)
    for first_line, block in _blocks("".join(head[header.lines_above_rows :]), text, header, notes):
        block = block.replace(header.separator, _delimiter(header))
        columns = _parse_regular(block, first_line, header) or _parse_irregular(block, first_line, header)
        yield _without_repeated_headers(columns, header) if header.is_in_file else columns


def _delimiter(header: Header) -> str:
    return _UNIT_SEPARATOR if header.separator == DOUBLE_COLON else header.separator


def _blocks(start: str, text: IO[str], header: Header, notes: list[str]) -> Iterator[tuple[int, str]]:
    """Blocks of whole rows, each with the number of its first line."""
    filler = f" \n{header.separator}"
    line, pending = header.lines_above_rows + 1, start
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
    if separator != DOUBLE_COLON and text.count('"', 0, start) % 2:
        quoted_cells = re.finditer(rf'"(?<![^{re.escape(separator)}\n]")[^"]*(?:""[^"]*)*(?:"|\Z)', text)
        for opening, closing in reversed([cell.span() for cell in quoted_cells]):
            if opening < start <= closing:
                start = text.rfind("\n", 0, opening) + 1
    return start


def _parse_regular(block: str, first_line: int, header: Header) -> dict[str, Cells] | None:
    """Parse a block in which every line is one full row, or blank."""
    delimiter, has_quoting = _delimiter(header), header.separator != DOUBLE_COLON
    if has_quoting and f'{delimiter} "' in block:  # Arrow would keep these quotes as part of the value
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
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=has_quoting and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=used, include_columns=list(used)),
        )
    except pa.ArrowInvalid:
        return None
    last_line = block[block.rfind("\n", 0, -1) + 1 :]
    ends_in_quotes = has_quoting and last_line.count('"') % 2  # which Arrow would close
    if table.num_rows != block.count("\n") or ends_in_quotes:
        return None
    rows = np.arange(first_line, first_line + table.num_rows)
    if re.search(rf'\n[ "{delimiter}]*\n', f"\n{block}"):
        filled = np.array([bool(line.strip(f' "{delimiter}')) for line in block.split("\n")[:-1]])
        table, rows = table.filter(pa.array(filled)), rows[filled]
    return {name: Cells(name, table[str(at)].combine_chunks(), rows) for name, at in header.positions.items()}


def _parse_irregular(block: str, first_line: int, header: Header) -> dict[str, Cells]:
    width = max(position for position, name in enumerate(header.names) if name.strip()) + 1
    reader = csv.reader(
        io.StringIO(block),
        delimiter=_delimiter(header),
        quoting=csv.QUOTE_NONE if header.separator == DOUBLE_COLON else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    records, rows, line = [], [], first_line
    try:
        for record in reader:
            is_filled = bool("".join(record).strip())
            if is_filled and len(record) >= width and not "".join(record[len(header.names) :]).strip():
                records.append(record)
                rows.append(line)
            elif is_filled and not record[0].startswith(("#", "\x1a")):
                raise InputError(
                    f"row {line} has {len(record)} cells, but {header.origin} has {width}: "
                    f"{header.separator.join(record)!r:.80}"
                )
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"row {line} has a quote that is not closed, or is too long ({error})") from None
    return {
        name: Cells(name, pa.array([record[at] for record in records], pa.string()), np.array(rows, np.int64))
        for name, at in header.positions.items()
    }


def _without_repeated_headers(columns: dict[str, Cells], header: Header) -> dict[str, Cells]:
    """Exports that were joined end to end have a header at each seam."""
    repeats = np.ones(1, np.bool_)
    for name, cells in columns.items():
        title = header.names[header.positions[name]].strip()
        repeats = repeats & as_mask(pc.equal(cells.text().values, title))
        if not repeats.any():
            return columns
    return {name: cells.where(~repeats) for name, cells in columns.items()}
