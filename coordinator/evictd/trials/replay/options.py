"""The values of `evictd replay`'s options, checked before the log is read."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeVar

from evictd.config_file import Parser, one_of
from evictd_core.accounting import OPTIMIZERS
from evictd_core.errors import InputError
from evictd_core.units import parse_size

T = TypeVar("T")

DEFAULT_BUDGETS = "5%,10%,25%,50%"
DEFAULT_DIM = 64
DEFAULT_DTYPE = "float32"
DEFAULT_OPTIMIZER: Final = "rowwise_adagrad"
_DTYPES = ("float32", "float16", "bfloat16", "int8")
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
"""As the config writes them."""
parse_optimizer: Parser[Any] = one_of(*OPTIMIZERS)
parse_policy: Parser[Any] = one_of("blend", "lru", "lfu")
"""IDs alone decide these. The other policies need weights, scores or a clock."""


@dataclass(frozen=True)
class Budget:
    """Bytes, or a fraction of what the log needs with nothing evicted."""

    amount: float
    is_fraction: bool = False

    def bytes(self, full_memory: int) -> int:
        return math.ceil(self.amount * full_memory if self.is_fraction else self.amount)


def parse_budget(text: str) -> Budget:
    if not text.endswith("%"):
        return Budget(parse_size(text))
    if not 0 < (fraction := _fraction(text)) <= 10:
        raise InputError(f"{text!r} is not a percentage above 0 and up to 1000%")
    return Budget(fraction, is_fraction=True)


def parse_dtype(text: str) -> str:
    dtype: str = one_of(*_DTYPES)(_SHORT_DTYPES.get(text, text))
    return dtype


def for_a_table(parse: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
    """A parser of TABLE=VALUE. No name stands for all tables that are not named."""

    def parse_both(text: str) -> tuple[str, T]:
        table, _, value = text.rpartition("=")
        return table.strip(), parse(value.strip())

    return parse_both


def by_table(flag: str, given: Iterable[tuple[str, T]], tables: Sequence[str], default: T) -> dict[str, T]:
    values = dict(given)
    others = values.pop("", default)
    if unknown := sorted(values.keys() - set(tables)):
        raise InputError(f"{flag}: there is no table {unknown[0]!r}; the tables are {', '.join(tables)}")
    return {table: values.get(table, others) for table in tables}


def parse_miss_rate(text: str) -> float:
    if not 0 <= (rate := _fraction(text)) <= 1:
        raise InputError(f"--max-miss-rate: {text!r} is not a rate from 0 to 1; write 0.2 or 20%")
    return rate


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse now a file that could not be written after a long run, or that would replace another."""
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path}: this command already reads or writes that file; choose another name")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{path}: cannot be written; name a file in a folder that exists")
        taken.append(path.resolve())


def _fraction(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        return math.nan
