"""What the file formats hand to the column readers, and how columns are found by name."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evictd_core.errors import InputError

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cells:
    """A stretch of one column, with the row that each cell came from."""

    column: str
    values: pa.Array
    rows: NDArray[np.int64]

    @property
    def are_lists(self) -> bool:
        return is_list(self.values.type)

    def where(self, wanted: Mask) -> "Cells":
        return Cells(self.column, self.values.filter(wanted), self.rows[wanted])

    def text(self) -> "Cells":
        """The cells as trimmed text, empty where they were null."""
        values = self.values.cast(pa.string()).fill_null("")
        return Cells(self.column, pc.utf8_trim(values, " \t\r\n\0\xa0\ufeff"), self.rows)

    def distinct(self) -> tuple["Cells", NDArray[np.int32]]:
        """Each value at its first row, and for every cell its place among those."""
        encoded = pc.dictionary_encode(self.values, null_encoding="encode")
        places = encoded.indices.to_numpy()
        # Values are numbered as they first appear, so the running maximum steps up at each first row.
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
        return Cells(self.column, encoded.dictionary, self.rows[firsts]), places

    def matching(self, pattern: str) -> Mask:
        """Which text cells are `pattern` as a whole, in any letter case."""
        return as_mask(pc.match_substring_regex(self.values, f"^(?:{pattern})$", ignore_case=True))

    def describe(self, position: int) -> str:
        value = self.values[int(position)].as_py()
        shown = "an empty cell" if value in (None, "") else f"{value!r:.60}"
        return f"row {self.rows[position]}, column {self.column!r}: {shown}"

    def refuse(self, bad: Mask, cause: str) -> None:
        """Stop at the first bad cell, if there is one."""
        if bad.any():
            raise InputError(f"{self.describe(int(bad.argmax()))} {cause}")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        kind
    )


def plain(values: pa.Array) -> pa.Array:
    """Without the dictionary or the extension type that they were stored with."""
    if pa.types.is_dictionary(values.type):
        return values.dictionary_decode()
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def as_mask(flags: pa.Array) -> Mask:
    return np.array(flags.to_numpy(zero_copy_only=False), np.bool_)


def fold(name: str) -> str:
    """The form in which `userId`, `USER_ID` and `User id` are one name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def locate(wanted: Sequence[str], header: Sequence[str], origin: str = "the header") -> dict[str, int]:
    """The position of each wanted column. An exact name wins over one that is spelled another way."""
    positions = {}
    for name in wanted:
        found = [i for i, cell in enumerate(header) if cell.strip() == name]
        found = found or [i for i, cell in enumerate(header) if fold(cell) == fold(name)]
        if not found:
            listed = ", ".join(f"{cell.strip()!r:.40}" for cell in header[:40])
            raise InputError(f"there is no column {name!r}; {origin} has {listed}")
        if len(found) > 1:
            raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both {name!r}; rename one")
        positions[name] = found[0]
    return positions
