"""The fused optimizers. A row's gradients are summed over the whole backward pass, then applied once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from evictd_core.errors import InputError
from evictd_worker.tables.config import check_choice, check_number
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.inputs import Feature
from evictd_worker.tables.jit import (
    FLOAT32,
    ROWS_AHEAD,
    Array,
    Scalar,
    address,
    decode,
    encode,
    inline,
    kernel,
    later,
    mix64,
    pointer,
    prefetch_span,
    sum_of_squares,
)
from evictd_worker.tables.rows import Rows
from evictd_worker.tables.threads import Task, spans

Method = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
METHODS: tuple[Method, ...] = get_args(Method)
_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = range(4)

_TERM = np.dtype([("gradient", np.int64), ("scale", np.float32)], align=True)
"""One lookup's part in a row's gradient: the address of its bag's gradient, and the factor for it."""


def state_width(method: Method, dim: int) -> int:
    """The floats of optimizer state in a row. Adam has both moments, then the row's own count of updates."""
    return {"sgd": 0, "adagrad": dim, "rowwise_adagrad": 1, "adam": 2 * dim + 1}[method]


class FusedOptimizer(torch.optim.Optimizer):
    """The handle that schedulers and `GradScaler` expect. The updates happen in `backward()`."""

    def __init__(self, owner: str, method: Method, lr: float, eps: float, betas: tuple[float, float]) -> None:
        check_choice(owner, "optimizer", method, METHODS)
        check_number(owner, "lr", lr, zero=True)
        check_number(owner, "eps", eps, zero=False)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"{owner}: betas is {betas!r}; use two numbers from 0 up to, but not, 1")
        anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        super().__init__([anchor], {"lr": lr, "eps": eps, "betas": tuple(betas)})

    @property
    def anchor(self) -> torch.Tensor:
        """Stands for the rows in the autograd graph."""
        anchor: torch.Tensor = self.param_groups[0]["params"][0]
        return anchor

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Does nothing to the rows, so a training loop may call it or not."""
        return None if closure is None else closure()

    def note_update(self, *, overflowed: bool) -> None:
        """Tell schedulers that a step was taken, and `GradScaler` whether its scale was too large."""
        self._opt_called = True
        self.anchor.grad = torch.full_like(self.anchor, torch.inf if overflowed else 0.0)

    def settings(self) -> tuple[float, float, float, float]:
        group: dict[str, Any] = self.param_groups[0]
        return float(group["lr"]), float(group["eps"]), float(group["betas"][0]), float(group["betas"][1])


class Gradient(NamedTuple):
    """The gradient of one feature's output."""

    feature: Feature
    positions: Array
    """For each of the feature's IDs, its place in the rows to update."""
    output: torch.Tensor
    """The gradient of the whole output: float32, two dimensions, adjacent columns."""


class Rule(NamedTuple):
    method: Method
    lr: float
    eps: float
    beta1: float
    beta2: float
    factor: float
    """What every gradient is multiplied by."""


class Update:
    """One backward pass's change to some distinct rows of a table. `salt` seeds the rounding to 16 bits."""

    def __init__(
        self, table: Rows, rows: Array, gradients: Sequence[Gradient], rule: Rule, salt: int
    ) -> None:
        self._table, self._rows, self._rule, self._salt = table, rows, rule, salt
        self.work = len(rows) * table.weights.dim
        self.mean_squares = np.empty(0, np.float32)
        """For row-wise Adagrad, if the rows here are not whole: each row's mean over all its columns."""

        # A counting sort of the lookups by row: row i gets the terms from bounds[i] to bounds[i + 1].
        self._bounds = np.zeros(len(rows) + 2, np.int32)
        for gradient in gradients:
            _count(gradient.positions, self._bounds)
        self._terms = np.empty(self._bounds.cumsum(out=self._bounds)[-1], _TERM)
        scaling = table.table.pooling == "mean", rule.factor
        for feature, positions, output in gradients:
            stride = 4 * output.stride(0)
            first = output.data_ptr() + feature.first_row * stride + 4 * feature.first_column
            _place(
                positions,
                feature.offsets,
                feature.weights,
                *scaling,
                first,
                stride,
                self._bounds,
                self._terms,
            )

    def squares(self) -> Array:
        """The sum of the squares of each row's gradient, and then the number of columns summed over."""
        weights = self._table.weights
        squares = np.full(len(self._rows) + 1, weights.dim, np.float32)
        _squares(self._bounds, self._terms, weights.dim, squares[:-1], weights.scratch())
        return squares

    def tasks(self) -> list[Task]:
        weights, rule = self._table.weights, self._rule
        table = partial(
            _update, weights.words, self._table.records, weights.dtype_code, weights.dim, weights.state_start
        )
        gradients = partial(table, self._rows, self._bounds, self._terms, self.mean_squares)
        update = partial(
            gradients, METHODS.index(rule.method), rule.lr, rule.eps, rule.beta1, rule.beta2, self._salt
        )
        return [
            partial(update, start, stop, weights.scratch())
            for start, stop in spans(len(self._rows), self.work)
        ]

    def note_changes(self) -> None:
        if self._table.changes:
            self._table.changes.note_written(self._rows[np.diff(self._bounds[:-1]) > 0])


@kernel
def _count(positions: Array, bounds: Array) -> None:
    for position in positions:
        bounds[position + 2] += 1


@kernel
def _place(
    positions: Array,
    offsets: Array,
    scales: Array,
    mean: bool,
    factor: float,
    first: int,
    stride: int,
    bounds: Array,
    terms: Array,
) -> None:
    for bag in range(len(offsets) - 1 if len(offsets) else len(positions)):
        begin, end = (offsets[bag], offsets[bag + 1]) if len(offsets) else (bag, bag + 1)
        share = factor / (end - begin) if mean else factor
        for i in range(begin, end):
            term = terms[bounds[positions[i] + 1]]
            bounds[positions[i] + 1] += 1
            term["gradient"] = first + bag * stride
            term["scale"] = share * scales[i] if len(scales) else share


@inline
def _sum_terms(terms: Array, begin: Scalar, end: Scalar, dim: int, total: Scalar) -> None:
    for k in range(begin, end):
        prefetch_span(terms[min(k + ROWS_AHEAD, len(terms) - 1)]["gradient"], 4 * dim)
        gradient, scale = pointer(terms[k]["gradient"], np.float32), terms[k]["scale"]
        if k == begin:
            for j in range(dim):
                total[j] = scale * gradient[j]
        else:
            for j in range(dim):
                total[j] += scale * gradient[j]


@kernel
def _squares(bounds: Array, terms: Array, dim: int, squares: Array, scratch: Array) -> None:
    total = pointer(address(scratch, 0), np.float32)
    for i in range(len(squares)):
        _sum_terms(terms, bounds[i], bounds[i + 1], dim, total)
        squares[i] = sum_of_squares(total, dim) if bounds[i] < bounds[i + 1] else 0


@inline
def _adam(values: Scalar, state: Scalar, total: Scalar, dim: int, settings: tuple[float, ...]) -> None:
    lr, eps, beta1, beta2 = settings
    state[2 * dim] += 1
    rate = np.float32(lr / (1 - beta1 ** np.int64(state[2 * dim])))
    correction = np.float32(1 / np.sqrt(1 - beta2 ** np.int64(state[2 * dim])))
    for j in range(dim):
        state[j] += np.float32(1 - beta1) * (total[j] - state[j])
    for j in range(dim):
        state[dim + j] += np.float32(1 - beta2) * (total[j] * total[j] - state[dim + j])
    for j in range(dim):
        values[j] -= rate * state[j] / (np.sqrt(state[dim + j]) * correction + np.float32(eps))


@kernel
def _update(
    words: Array,
    records: Array,
    dtype: int,
    dim: int,
    state_start: int,
    rows: Array,
    bounds: Array,
    terms: Array,
    mean_squares: Array,
    method: int,
    lr: float,
    eps: float,
    beta1: float,
    beta2: float,
    salt: int,
    start: int,
    stop: int,
    scratch: Array,
) -> None:
    total, decoded = pointer(address(scratch, 0), np.float32), pointer(address(scratch, dim), np.float32)
    for i in range(start, stop):
        prefetch_span(address(words, max(later(rows, i, ROWS_AHEAD), 0)), words.strides[0])
        if rows[i] == ABSENT or bounds[i] == bounds[i + 1]:
            continue
        _sum_terms(terms, bounds[i], bounds[i + 1], dim, total)
        location = address(words, rows[i])
        values, state = decode(location, dtype, dim, decoded), pointer(location + 4 * state_start, np.float32)
        rate = np.float32(lr)
        if method == _ADAM:
            _adam(values, state, total, dim, (lr, eps, beta1, beta2))
        elif method == _ADAGRAD:
            for j in range(dim):
                state[j] += total[j] * total[j]
                values[j] -= rate * total[j] / (np.sqrt(state[j]) + np.float32(eps))
        else:
            if method == _ROWWISE_ADAGRAD:
                state[0] += (
                    mean_squares[i] if len(mean_squares) else sum_of_squares(total, dim) / np.float32(dim)
                )
                rate /= np.sqrt(state[0]) + np.float32(eps)
            for j in range(dim):
                values[j] -= rate * total[j]
        if dtype != FLOAT32:
            encode(values, dtype, dim, mix64(records[rows[i]]["id"] ^ mix64(salt)) | 1, location)
