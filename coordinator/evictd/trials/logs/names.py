"""Lists of columns, as a command line gives them."""

import re
from collections.abc import Sequence

from evictd_core.errors import InputError
from evictd_core.tables import check_name

MAX_RANGE = 10_000
_RANGE = re.compile(r"([^+]*?)(\d{1,18})\.\.\1(\d{1,18})")


def split_names(text: str) -> list[str]:
    """The names between commas, where `C1..C26` stands for all 26."""
    names = []
    for written in text.split(","):
        if not (found := _RANGE.fullmatch(written.strip())):
            names.append(written.strip())
            continue
        stem, first, last = found.groups()
        if not 0 <= int(last) - int(first) < MAX_RANGE:
            raise InputError(f"{written!r} must count upwards, over at most {MAX_RANGE:,} columns")
        names += [stem + str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return names


def tables_of(id_columns: Sequence[str]) -> dict[str, list[str]]:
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
