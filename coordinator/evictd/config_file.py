"""Reading TOML as people save it, with errors that give the file, the key and what is allowed."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from evictd_core.errors import InputError

MAX_FILE_BYTES = 4 * 2**20

Value = TypeVar("Value")
Parser = Callable[[Any], Value]


@dataclass(frozen=True)
class Section:
    """One TOML table, and where it came from."""

    file: str
    path: str
    values: Mapping[str, Any]

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.file}: {self._full(key)}: {problem}")

    def get(self, key: str, parse: Parser[Value]) -> Value | None:
        if key not in self.values:
            return None
        try:
            return parse(self.values[key])
        except InputError as error:
            raise self.error(key, str(error)) from None

    def section(self, key: str) -> "Section":
        """The table under `key`; an empty one if there is none."""
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.error(key, f"must be a section, such as [{self._full(key)}.NAME]")
        return Section(self.file, self._full(key), values)

    def named_sections(self) -> dict[str, "Section"]:
        """The tables under this one. [a.b] and ["a.b"] both give the name a.b."""
        found: dict[str, Section] = {}
        for name in self.values:
            child = self.section(name)
            nested = {key: value for key, value in child.values.items() if isinstance(value, dict)}
            own = {key: value for key, value in child.values.items() if key not in nested}
            named = {name: Section(self.file, child.path, own)} if own or not nested else {}
            for rest, section in Section(self.file, child.path, nested).named_sections().items():
                named[f"{name}.{rest}"] = section
            if repeated := named.keys() & found.keys():
                raise self.error(min(repeated), "is given twice")
            found |= named
        return found

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                guesses = difflib.get_close_matches(key.lower(), keys, n=1)
                guess = f" (did you mean {guesses[0]}?)" if guesses else ""
                raise self.error(key, f"unknown key{guess}; allowed here: {', '.join(keys)}")

    def _full(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


def read_toml(path: str | Path) -> Section:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path}: is larger than 4 MiB, the limit for a config")
    text = _decode(raw, path)
    try:
        return Section(str(path), "", tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}{_show_line(text, str(error))}") from None


def _decode(raw: bytes, path: str | Path) -> str:
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _show_line(text: str, message: str) -> str:
    number = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(number[1]) - 1 if number else -1].strip()
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = "; use straight quotes"
    elif "\N{NO-BREAK SPACE}" in line:
        hint = "; it has a no-break space"
    elif line.startswith("[") and '"' not in line and re.search(r"[^\w.\[\]-]", line, re.ASCII):
        hint = '; quote names with accents or spaces, as in [tables."my table"]'
    elif re.fullmatch(r"[\w-]+\s*=\s*[^\"'\[{]*[A-Za-z][^\"']*", line):
        hint = '; put text and sizes in quotes, as in "10GiB", and write true and false in lower case'
    else:
        hint = ""
    return f": {line[:120]}{hint}" if line else ""


def parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{value!r} is not allowed; write some text, in quotes")
    return value.strip()


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError(f"{value!r} is not allowed; write true or false")
    return word in ("true", "yes", "on", "1")


def parse_fraction(value: object) -> float:
    """A number from 0 up to 1, which may be written "15%"."""
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = -1
    if not 0 <= fraction < 1:
        raise InputError(f'{value!r} is not allowed; write a fraction from 0 up to 1, such as 0.15 or "15%"')
    return fraction


def one_of(*choices: str) -> Parser[str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise InputError(f"{value!r} is not allowed; write one of {', '.join(map(repr, choices))}")
        return word

    return parse
