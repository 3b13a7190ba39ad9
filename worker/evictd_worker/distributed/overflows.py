"""Under loss scaling, one verdict for all shards on whether a backward pass overflowed."""

from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.distributed.groups import host_group
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables.gradients.backward import after_backward, current_pass
from evictd_worker.tables.optimizers import lower_the_scale
from evictd_worker.tables.tbe import DynamicTBE


class Ballot:
    """Every rank opens it in the same passes, also one that holds no shard. It is counted as the pass ends."""

    def __init__(self, ranks: tuple[int, ...], scaler: torch.amp.GradScaler) -> None:
        self._ranks, self._scaler = ranks, scaler
        self._pass: int | None = None
        self._votes: list[tuple[bool, Callable[[bool], None]]] = []

    def expect(self, output: Tensor) -> None:
        """Open it in the pass that reaches this output."""
        if output.requires_grad and self._scaler.is_enabled():
            output.register_hook(lambda _: self.open())

    @property
    def is_open(self) -> bool:
        return self._pass == current_pass()

    def cast(self, overflowed: bool, then: Callable[[bool], None]) -> None:
        self._votes.append((overflowed, then))

    def open(self) -> None:
        if not self.is_open:
            self._pass, self._votes = current_pass(), []
            after_backward(self._count, turns=2)  # Behind every TBE's.

    def _count(self) -> None:
        votes, self._votes = self._votes, []
        anyone = torch.tensor([any(overflowed for overflowed, _ in votes)], dtype=torch.uint8, device="cpu")
        host_group(self._ranks, "the backward pass of a scaled loss").all_reduce(anyone, dist.ReduceOp.MAX)
        if anyone:
            lower_the_scale(self._scaler)
        for _, then in votes:
            then(bool(anyone))


_ballots: WeakValueDictionary[tuple[tuple[int, ...], int], Ballot] = WeakValueDictionary()


def ballot_among(ranks: tuple[int, ...], scaler: torch.amp.GradScaler) -> Ballot:
    """All of a model's collections share one."""
    return _ballots.setdefault((ranks, id(scaler)), Ballot(ranks, scaler))


def skip_overflows_together(tbe: DynamicTBE, ranks: Iterable[int] | None = None) -> None:
    """Make an overflow in one row shard skip the update of all, and lower every rank's loss scale.

    Each backward pass through the TBE becomes a collective among `ranks`, which by default are all. Without it, a
    shard that overflows alone raises. A rank that trains a model of its own passes just itself.
    """
    if tbe.grad_scaler is None:
        raise InputError(f"TBE {tbe.name!r} sees no overflows; pass it grad_scaler=scaler")
    members = tuple(sorted(range(rank_and_world()[1]) if ranks is None else ranks))
    tbe._vote_in_every_pass(ballot_among(members, tbe.grad_scaler) if len(members) > 1 else None)
