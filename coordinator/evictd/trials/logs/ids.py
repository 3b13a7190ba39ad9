"""Cells as int64 IDs. An integer is its own ID however it was saved; any other text is hashed.

So hexadecimal IDs need no telling from decimal ones: whichever way a cell is read, it stays apart from all others.
"""

from decimal import Decimal
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evictd.trials.hashing import Ids, hash_strings
from evictd.trials.logs.bags import Bags
from evictd.trials.logs.cells import Cells, Mask, as_mask, plain

_EMPTY = r"nan|null|#?n/a|<na>|\\n"
_EMPTY_AMONG_INTEGERS = "na|none"  # among text, these are as likely to be Namibia or a real category
_SPREADSHEET_ERROR = r"#(ref!|value!|div/0!|name\?|num!|null!|#+)"
_INTEGER = r"0|-?[1-9]\d{0,18}"
_HEXADECIMAL = r"(0x)?[\da-f]+"
_GROUPED = r"-?[1-9]\d{0,2}([,\x{a0}\x{202f}]\d{3})+"
_WITH_POINT = r"-?(0|[1-9]\d*)\.0+"
_THOUSANDS = r"-?[1-9]\d{0,2}\.000"  # 1.000 may be one or a thousand; as text it is mistaken for neither
_WITH_EXPONENT = r"-?\d(\.\d{1,30}e[+-]?|e[+-])\d\d?"  # 1e10 stays text: hexadecimal IDs look like that
_SPECIAL = "|".join(
    (_EMPTY, _EMPTY_AMONG_INTEGERS, _SPREADSHEET_ERROR, _GROUPED, _WITH_POINT, _WITH_EXPONENT)
)
_ROUNDED = "was saved as a float and may have lost digits; export the column as integers or text"
_SPREADSHEETS_ROUND_FROM = 10**11
_MOST_CATEGORIES = 1000  # a column with more holds keys, in which aB and Ab differ on purpose


class IdColumn:
    """Reads one column, a stretch at a time, and keeps count of what a user should hear about."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_words: bool | None = None
        self._rows = self._empty = self._ids = self._text = 0
        self._all_hexadecimal = True
        self._first_text = ""
        self._categories: dict[str, str] = {}
        self._look_alikes = ""

    def read(self, cells: Cells) -> Bags:
        if cells.are_lists:
            sizes = pc.list_value_length(cells.values).fill_null(0).to_numpy()
            events = np.repeat(np.arange(len(sizes)), sizes)
            ids, present = self._read_single(
                Cells(cells.column, plain(cells.values.flatten()), cells.rows[events])
            )
            lengths = np.bincount(events[present], minlength=len(sizes)).astype(np.int32)
        else:
            ids, present = self._read_single(cells)
            lengths = present.astype(np.int32)
        self._rows += len(lengths)
        self._empty += int((lengths == 0).sum())
        self._ids += int(present.sum())
        return Bags(ids[present], lengths)

    def _read_single(self, cells: Cells) -> tuple[Ids, Mask]:
        """The IDs, and which cells have one."""
        if cells.values.null_count == len(cells.rows):
            return np.zeros(len(cells.rows), np.int64), np.zeros(len(cells.rows), np.bool_)
        if (integers := _plain_integers(cells.values)) is not None:
            ids, present = integers.fill_null(0).to_numpy(), as_mask(integers.is_valid())
            self._has_words = bool(self._has_words)
        else:
            distinct, places = cells.distinct()
            distinct = _as_text(distinct)
            ids, present, is_text = self._read_text(distinct)
            if is_text.any():
                self._first_text = self._first_text or distinct.describe(int(is_text.argmax()))
                self._text += int(is_text[places].sum())
                words = distinct.where(is_text)
                self._all_hexadecimal = self._all_hexadecimal and bool(words.matching(_HEXADECIMAL).all())
                self._watch_for_look_alikes(words)
            ids, present = ids[places], present[places]
        return ids, present

    @property
    def is_empty(self) -> bool:
        return self._empty == self._rows

    def empty_note(self) -> str:
        note = f"column {self._name!r} is empty in {self._empty:,} of {self._rows:,} rows, which look nothing up in it"
        return note if self._empty else ""

    def notes(self) -> list[str]:
        notes = []
        is_hexadecimal = self._all_hexadecimal and len(self._categories) > 1
        if self._categories and all(text[0] + text[-1] == "[]" for text in self._categories if text):
            notes.append(f"{self._first_text} is one ID; only a Parquet column of lists is read as bags")
        elif 0 < self._text < self._ids / 2 and not is_hexadecimal:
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
        """The IDs, which cells have one, and which of those are words rather than digits."""
        special = cells.matching(_SPECIAL)
        cells = Cells(cells.column, _replace(cells.values, special, _plain(cells.where(special))), cells.rows)
        empty = as_mask(pc.equal(cells.values, ""))
        unsure = special.copy()
        unsure[special] = cells.where(special).matching(_EMPTY_AMONG_INTEGERS)
        digits = cells.matching(r"-?\d+")
        if self._has_words is None:
            numbers = cells.matching(rf"-?\d+|{_HEXADECIMAL}")
            self._has_words = not (cells.matching(r".*\d.*").any() and (numbers | empty | unsure).all())
        present = ~empty if self._has_words else ~(empty | unsure)

        ids = np.zeros(len(present), np.int64)
        exact = digits.copy()
        exact[digits] = _is_int64(cells.where(digits))
        ids[exact] = cells.values.filter(exact).cast(pa.int64()).to_numpy()
        if (hashed := present & ~exact).any():
            ids[hashed] = _hash(cells.values.filter(hashed))
        return ids, present, present & ~digits


def _plain_integers(values: pa.Array) -> pa.Array | None:
    """The usual case, and the quick one: every cell is an int64, written the one standard way."""
    is_text = pa.types.is_string(values.type)
    if not (is_text or pa.types.is_integer(values.type)):
        return None
    try:
        values[:16].cast(pa.int64())  # a failing cast is slow, so fail on a few cells
        integers = values.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return None if is_text and not integers.cast(pa.string()).equals(values) else integers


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


def _plain(cells: Cells) -> pa.Array:
    """Rewrite NULL as empty, and 1,200, 1200.0 and 1.2E+03 as 1200. Refuse what a float or a sheet has ruined."""
    cells.refuse(cells.matching(_SPREADSHEET_ERROR), "is a spreadsheet's error, not an ID")
    values = pc.if_else(cells.matching(_EMPTY), "", cells.values)

    grouped = cells.matching(_GROUPED)
    values = _replace(
        values, grouped, pc.replace_substring_regex(cells.values.filter(grouped), r"[^-\d]", "")
    )

    pointed = cells.matching(_WITH_POINT) & ~cells.matching(_THOUSANDS)
    floats = cells.where(pointed)
    floats.refuse(np.abs(floats.values.cast(pa.float64()).to_numpy()) >= 2.0**53, _ROUNDED)
    values = _replace(values, pointed, pc.ascii_rtrim(pc.ascii_rtrim(floats.values, "0"), "."))

    scientific = cells.matching(_WITH_EXPONENT)
    floats = cells.where(scientific)
    numbers = [Decimal(text) for text in floats.values.to_pylist()]
    floats.refuse(np.array([_is_rounded(number) for number in numbers]), _ROUNDED)
    return _replace(values, scientific, pa.array([f"{number.normalize():f}" for number in numbers]))


def _replace(values: pa.Array, where: Mask, replacements: pa.Array) -> pa.Array:
    return pc.replace_with_mask(values, pa.array(where), replacements) if where.any() else values


def _is_rounded(number: Decimal) -> bool:
    spells_every_digit = int(number.as_tuple().exponent) <= 0
    return abs(number) >= (2**53 if spells_every_digit else _SPREADSHEETS_ROUND_FROM)


def _is_int64(digits: Cells) -> Mask:
    padded = pc.ascii_lpad(pc.ascii_ltrim(digits.values, "-"), 19, "0")
    in_range = pc.or_(pc.less(padded, str(2**63)), pc.equal(digits.values, str(-(2**63))))
    return digits.matching(_INTEGER) & as_mask(in_range)


def _hash(text: pa.Array) -> Ids:
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFD")  # é is one ID, whether it was saved as one character or two
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, text.offset * 4)
    return hash_strings(np.frombuffer(data, np.uint8), bounds.astype(np.int64))
