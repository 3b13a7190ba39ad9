"""The way of a gradient from autograd to the rows that produced it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from evictd_worker.tables import threads
from evictd_worker.tables.distinct import distinct
from evictd_worker.tables.inputs import Call, Feature
from evictd_worker.tables.jit import Array
from evictd_worker.tables.ledger import Batch, Ledger, SumOverBlocks
from evictd_worker.tables.optimizers import Gradient, Rule, Update


@dataclass
class Lookup:
    """What one forward leaves for its backward. It is freed with the autograd graph."""

    call: Call
    batches: Mapping[str, Batch]
    """By table. Empty in evaluation."""
    positions: Sequence[Array]
    """For each feature, where its IDs stand in its table's batch."""
    sensitivities: list[tuple[Feature, Tensor]] = field(default_factory=list)
    """For each feature with learned weights, what each ID adds to its bag at a weight of 1."""

    @classmethod
    def of(cls, call: Call, batches: Mapping[str, Batch]) -> "Lookup":
        """Each batch is made of its table's features, in the order of the call."""
        taken = dict.fromkeys(batches, 0)
        positions = []
        for feature in call.features:
            start = taken[feature.table]
            taken[feature.table] += len(feature.ids)
            positions.append(batches[feature.table].positions[start : taken[feature.table]])
        return cls(call, batches, positions)

    def rows(self) -> list[Array]:
        """For each feature, the row of each of its IDs."""
        pairs = zip(self.call.features, self.positions, strict=True)
        return [self.batches[feature.table].rows.take(positions) for feature, positions in pairs]


Arrival = tuple[Lookup, Sequence[Tensor | None]]


class _Pass(list[Arrival]):
    """The gradients that one backward pass has brought so far."""


class Inbox:
    """Holds gradients until their backward pass ends, so that each row is updated once with their sum."""

    def __init__(self) -> None:
        # Only the engine's callback keeps a pass alive, so a pass that fails leaves nothing behind.
        self._passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()

    def put(self, arrival: Arrival, apply: Callable[[Sequence[Arrival]], None]) -> None:
        fresh = _Pass()
        arrivals = self._passes.setdefault(torch._C._current_graph_task_id(), fresh)
        arrivals.append(arrival)
        if arrivals is fresh:
            torch.autograd.Variable._execution_engine.queue_callback(partial(apply, arrivals))


class LookUp(torch.autograd.Function):
    """Joins outputs to the graph. Its tensor inputs are the optimizer's anchor and the learned weights."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        pool: Callable[[], tuple[Tensor, ...]],
        deliver: Callable[[Arrival], None],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.deliver = lookup, deliver
        ctx.set_materialize_grads(False)
        return pool()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        matrices = [None if gradient is None else _as_matrix(gradient) for gradient in gradients]
        if ctx.lookup.batches:
            ctx.deliver((ctx.lookup, matrices))
        return None, None, None, None, *_weight_gradients(ctx.lookup, matrices)


def _as_matrix(gradient: Tensor) -> Tensor:
    matrix = gradient if gradient.dim() == 2 else gradient.reshape(-1, gradient.shape[-1])
    return (matrix if matrix.stride(1) == 1 else matrix.contiguous()).resolve_neg()


def _weight_gradients(lookup: Lookup, matrices: Sequence[Tensor | None]) -> list[Tensor]:
    totals = [torch.zeros(len(given), dtype=torch.float32, device="cpu") for given in lookup.call.learned]
    for feature, sensitivity in lookup.sensitivities:
        matrix = matrices[feature.output]
        if matrix is not None and feature.learned is not None:
            which, start = feature.learned
            own = matrix.narrow(0, feature.first_row, feature.bags)
            own = own.narrow(1, feature.first_column, sensitivity.shape[1])
            if len(feature.offsets):
                own = own.repeat_interleave(torch.from_numpy(np.diff(feature.offsets)), dim=0)
            totals[which][start : start + len(own)] += (own * sensitivity).sum(1)
    return [total.to(given) for total, given in zip(totals, lookup.call.learned, strict=True)]


def any_overflow(
    ledgers: Mapping[str, Ledger], arrivals: Sequence[Arrival], sum_over_blocks: SumOverBlocks | None
) -> bool:
    matrices = [each for _, own in arrivals for each in own if each is not None and each.numel()]
    overflowed = not all(bound.isfinite() for matrix in matrices for bound in matrix.aminmax())
    votes = {name: np.array([overflowed], np.float32) for name in ledgers if ledgers[name].table.columns}
    if sum_over_blocks and votes:
        sum_over_blocks(votes)
    return overflowed or any(vote[0] for vote in votes.values())


def update_rows(
    ledgers: Mapping[str, Ledger],
    arrivals: Sequence[Arrival],
    rule: Rule,
    sum_over_blocks: SumOverBlocks | None,
) -> None:
    """Apply the gradients of one backward pass."""
    by_table: dict[str, dict[Batch, list[Gradient]]] = {}
    for lookup, matrices in arrivals:
        for feature, positions in zip(lookup.call.features, lookup.positions, strict=True):
            own = by_table.setdefault(feature.table, {}).setdefault(lookup.batches[feature.table], [])
            if (matrix := matrices[feature.output]) is not None:
                own.append(Gradient(feature, positions, matrix))

    updates = {}
    for name, ledger in ledgers.items():
        if name in by_table:
            updates[name] = Update(
                ledger.rows, *_merge(by_table[name]), rule, ledger.rounding_salt ^ ledger.step
            )
    if sum_over_blocks and rule.method == "rowwise_adagrad":
        _share_squares(
            {name: updates[name] for name in updates if ledgers[name].table.columns}, sum_over_blocks
        )
    threads.run(
        [task for update in updates.values() for task in update.tasks()],
        sum(update.work for update in updates.values()),
    )
    for update in updates.values():
        update.note_changes()


def _share_squares(updates: Mapping[str, Update], sum_over_blocks: SumOverBlocks) -> None:
    if updates:
        squares = {name: update.squares() for name, update in updates.items()}
        sum_over_blocks(squares)
        for name, update in updates.items():
            update.mean_squares = squares[name][:-1] / squares[name][-1]


def _merge(by_batch: Mapping[Batch, list[Gradient]]) -> tuple[Array, list[Gradient]]:
    """The distinct rows of several forwards in one table, and their gradients pointed at those."""
    if len(by_batch) == 1:
        ((batch, gradients),) = by_batch.items()
        return batch.rows, gradients
    merged = distinct(np.concatenate([batch.rows for batch in by_batch], dtype=np.int64))
    gradients, start = [], 0
    for batch, own in by_batch.items():
        gradients += [each._replace(positions=merged.positions[start + each.positions]) for each in own]
        start += len(batch.rows)
    return merged.ids.astype(np.int32), gradients
