"""Cells as numbers: labels, and times that are not dates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evictd.trials.logs.cells import Cells

NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?"
_LARGEST_LABEL = 1e15


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def read_numbers(cells: Cells) -> NDArray[np.float64]:
    """Finite numbers, with a decimal point or a decimal comma."""
    try:
        values = cells.values.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cells = cells.text()
        valid = cells.matching(NUMBER)
        cells.refuse(
            cells.matching(r"[+-]?[1-9]\d{0,2},\d{3}"),
            "has a comma that may mark thousands or decimals; write it with a decimal point alone",
        )
        values = pc.if_else(valid, pc.replace_substring(cells.values, ",", "."), "nan").cast(pa.float64())
    numbers: NDArray[np.float64] = values.to_numpy(zero_copy_only=False)
    cells.refuse(~np.isfinite(numbers), "is not a finite number; correct it, or remove the row")
    return numbers


def read_labels(cells: Cells) -> NDArray[np.float64]:
    """Numbers, where true and yes are 1, and false and no are 0."""
    if is_numeric(cells.values.type):
        labels = read_numbers(cells)
    else:
        distinct, places = cells.distinct()
        text = distinct.text()
        values = pc.if_else(text.matching("true|t|yes|y"), "1", text.values)
        values = pc.if_else(text.matching("false|f|no|n"), "0", values)
        labels = read_numbers(Cells(text.column, values, text.rows))[places]
    cells.refuse(
        np.abs(labels) > _LARGEST_LABEL, f"is too large for a label, which is within ±{_LARGEST_LABEL:g}"
    )
    return labels
