"""Cells as int64 IDs. An integer is its own ID however it was saved; any other text is hashed."""

from decimal import Decimal
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evictd.trials.hashing import Ids, hash_strings
from evictd.trials.logs.cells import Cells, Mask, as_mask

_EMPTY = r"|nan|null|#?n/a|<na>|\\n"
_EMPTY_AMONG_INTEGERS = "na|none"  # among text, these are as likely to be Namibia or a real category
_SPREADSHEET_ERROR = r"#(ref!|value!|div/0!|name\?|num!|null!|#+)"
_INTEGER = r"0|-?[1-9]\d{0,18}"
_WITH_POINT = r"-?(0|[1-9]\d*)\.0+"
_THOUSANDS = r"-?[1-9]\d{0,2}\.000"  # 1.000 may be one or a thousand; as text it is mistaken for neither
_WITH_EXPONENT = r"-?\d(\.\d{1,30}e[+-]?|e[+-])\d\d?"  # 1e10 stays text: hexadecimal IDs look like that
_ROUNDED = "was saved as a float and may have lost digits; export the column as integers or text"
_SPREADSHEETS_ROUND_FROM = 10**11
_MOST_CATEGORIES = 1000  # a column with more holds keys, in which aB and Ab differ on purpose


class IdColumn:
    """Reads one column, a stretch at a time, and keeps count of what a user should hear about."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._all_integers: bool | None = None
        self._cells = self._empty = self._text = 0
        self._first_text = ""
        self._categories: dict[str, str] = {}
        self._look_alikes = ""

    def read(self, cells: Cells) -> tuple[Ids, Mask]:
        """The IDs, and which cells have one."""
        kind = cells.values.type
        if pa.types.is_integer(kind) and kind != pa.uint64():
            ids = cells.values.cast(pa.int64()).fill_null(0).to_numpy()
            present = as_mask(cells.values.is_valid())
        else:
            distinct, places = cells.distinct()
            distinct = _as_text(distinct)
            ids, present, is_text = self._read_text(distinct)
            if is_text.any():
                self._first_text = self._first_text or distinct.describe(int(is_text.argmax()))
                self._text += int(is_text[places].sum())
                self._watch_for_look_alikes(distinct.where(is_text))
            ids, present = ids[places], present[places]
        self._cells += len(ids)
        self._empty += int((~present).sum())
        return ids, present

    @property
    def is_empty(self) -> bool:
        return self._empty == self._cells

    def notes(self) -> list[str]:
        notes = []
        if self._empty:
            notes.append(
                f"column {self._name!r} is empty in {self._empty:,} of {self._cells:,} rows, "
                "which look nothing up in it"
            )
        if 0 < self._text < (self._cells - self._empty) / 2:
            notes.append(
                f"{self._first_text} is text among integers, and is an ID of its own ({self._text:,} in all)"
            )
        if self._look_alikes and len(self._categories) <= _MOST_CATEGORIES:
            notes.append(self._look_alikes)
        return notes

    def _watch_for_look_alikes(self, cells: Cells) -> None:
        """IDs are never merged on a guess, but Paris beside PARIS is worth a word."""
        if len(self._categories) > _MOST_CATEGORIES:
            return
        for position, text in enumerate(cells.values[: 2 * _MOST_CATEGORIES].to_pylist()):
            first = self._categories.setdefault(normalize("NFKC", text).casefold().rstrip("."), text)
            if not self._look_alikes and normalize("NFD", first) != normalize("NFD", text):
                self._look_alikes = f"{cells.describe(position)} and {first!r:.60} count as different IDs"

    def _read_text(self, cells: Cells) -> tuple[Ids, Mask, Mask]:
        """The IDs, which cells have one, and which of those are not digits."""
        digits = integer = cells.matching(_INTEGER)
        empty = unsure = np.zeros_like(integer)
        if not integer.all():
            cells.refuse(cells.matching(_SPREADSHEET_ERROR), "is a spreadsheet's error, not an ID")
            cells = _floats_as_integers(cells)
            digits, integer = cells.matching(r"-?\d+"), cells.matching(_INTEGER)
            empty, unsure = cells.matching(_EMPTY), cells.matching(_EMPTY_AMONG_INTEGERS)
        if self._all_integers is None:
            self._all_integers = bool(digits.any() and (digits | empty | unsure).all())
        present = ~(empty | unsure & self._all_integers)

        ids = np.zeros(len(integer), np.int64)
        exact = integer.copy()
        exact[integer] = _fits_int64(cells.values.filter(integer))
        ids[exact] = cells.values.filter(exact).cast(pa.int64()).to_numpy()
        if (hashed := present & ~exact).any():
            ids[hashed] = _hash(cells.values.filter(hashed))
        return ids, present, present & ~digits


def _as_text(cells: Cells) -> Cells:
    """Parquet's types, written as a clean CSV file would have them."""
    kind = cells.values.type
    if pa.types.is_floating(kind):
        numbers = cells.values.to_numpy(zero_copy_only=False)
        cells.refuse(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1), _ROUNDED)
        whole = numbers == np.floor(numbers)
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        return Cells(cells.column, pc.if_else(whole, integers, cells.text().values), cells.rows)
    try:
        return cells.text()
    except pa.ArrowInvalid:  # raw bytes, such as UUIDs
        spelled = [(value or b"").decode(errors="backslashreplace") for value in cells.values.to_pylist()]
        return Cells(cells.column, pa.array(spelled), cells.rows).text()


def _floats_as_integers(cells: Cells) -> Cells:
    """Rewrite 12.0 and 1.2E+01 as 12, and refuse those that a float or a spreadsheet has rounded."""
    values = cells.values
    pointed = cells.matching(_WITH_POINT)
    if pointed.any():
        pointed &= ~cells.matching(_THOUSANDS)
        floats = cells.where(pointed)
        floats.refuse(np.abs(floats.values.cast(pa.float64()).to_numpy()) >= 2.0**53, _ROUNDED)
        values = pc.if_else(pointed, pc.replace_substring_regex(values, r"\.0+$", ""), values)
    scientific = cells.matching(_WITH_EXPONENT)
    if scientific.any():
        floats = cells.where(scientific)
        numbers = [Decimal(text) for text in floats.values.to_pylist()]
        floats.refuse(np.array([_is_rounded(number) for number in numbers]), _ROUNDED)
        plain = [f"{number.normalize():f}" for number in numbers]
        values = pc.replace_with_mask(values, pa.array(scientific), pa.array(plain))
    return Cells(cells.column, values, cells.rows)


def _is_rounded(number: Decimal) -> bool:
    spells_every_digit = int(number.as_tuple().exponent) <= 0
    return abs(number) >= (2**53 if spells_every_digit else _SPREADSHEETS_ROUND_FROM)


def _fits_int64(integers: pa.Array) -> Mask:
    digits = pc.ascii_lpad(pc.ascii_ltrim(integers, "-"), 19, "0")
    return as_mask(pc.or_(pc.less(digits, str(2**63)), pc.equal(integers, str(-(2**63)))))


def _hash(text: pa.Array) -> Ids:
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFD")  # é is one ID, whether it was saved as one character or two
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, text.offset * 4)
    return hash_strings(np.frombuffer(data, np.uint8), bounds.astype(np.int64))
