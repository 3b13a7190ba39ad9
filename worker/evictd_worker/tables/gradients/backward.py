"""Joining lookups to autograd's graph, and holding their gradients until a backward pass ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from evictd_worker.tables.gradients.sample_weights import Sensitivities
from evictd_worker.tables.gradients.sums import BagGradients
from evictd_worker.tables.inputs.devices import Fetch
from evictd_worker.tables.inputs.request import Request
from evictd_worker.tables.lookup.bags import Bags
from evictd_worker.tables.lookup.distinct import Batch


@dataclass
class Lookup:
    """What one forward leaves for its backward. It is freed with the autograd graph."""

    request: Request
    bags: Bags
    batch: Batch | None
    """None in evaluation."""
    sensitivities: Sensitivities | None
    """None unless per-sample weights need a gradient."""


class Arrival(NamedTuple):
    """The gradients of one forward's outputs, which may still be on their way from a device."""

    lookup: Lookup
    gradients: Fetch
    arrived: list[bool]
    """Which outputs have one."""

    def bag_gradients(self) -> BagGradients:
        lookup = self.lookup
        assert lookup.batch is not None
        places = lookup.request.all_gradients(self.gradients.wait(), self.arrived)
        return BagGradients(lookup.bags, lookup.batch, places)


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
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Its check looks at each gradient in turn, and matters only under `create_graph`.
        receive = once_differentiable(_receive) if torch.is_grad_enabled() else _receive
        return receive(ctx, *gradients)


def _receive(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
    lookup: Lookup = ctx.lookup
    arrived = [gradient is not None for gradient in gradients]
    given = list(compress(gradients, arrived))
    if not {gradient.layout for gradient in given} <= {torch.strided}:
        given = list(map(Tensor.to_dense, given))
    arrival = Arrival(lookup, Fetch(given), arrived)
    if lookup.batch is not None:
        ctx.deliver(arrival)
    if lookup.sensitivities is None:
        return None, None, None, None
    places = lookup.request.own_gradients(arrival.gradients.wait(), arrived)
    return None, None, None, None, *lookup.sensitivities.gradients(places)
