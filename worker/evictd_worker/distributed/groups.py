"""Collectives over host memory, among the ranks that hold the same IDs."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from evictd_core.errors import InputError

_made: Counter[tuple[int, ...]] = Counter()


class HostGroup:
    """A gloo group, whatever the job's own backend, since tables live in host memory.

    Only its members take part in making it. `dist.new_group` cannot do that: it needs either every rank of
    the job, or members that have all made the same number of groups before.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.position = ranks.index(dist.get_rank())
        # A job that restarts, or starts a new default group, meets the same store with old addresses in it.
        _made[ranks] += 1
        name = f"evictd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_made[ranks]}/{ranks}"
        store = PrefixStore(name, dist.distributed_c10d._get_default_store())
        self._gloo: Any = dist.ProcessGroupGloo(store, self.position, len(ranks), dist.default_pg_timeout)

    def all_reduce(self, tensor: torch.Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        """Combine a tensor in place."""
        self._gloo.allreduce(tensor, op).wait()

    def all_gather(self, tensor: torch.Tensor, lengths: list[int] | None = None) -> list[torch.Tensor]:
        """Every member's tensor, by rank. If they differ in their first dimension, give all the `lengths`."""
        lengths = lengths or [len(tensor)] * len(self.ranks)
        gathered = tensor.new_empty((len(lengths), max(lengths), *tensor.shape[1:]))
        if gathered.numel():
            own = gathered[self.position]
            own[: len(tensor)] = tensor
            self._gloo.allgather([list(gathered)], [own]).wait()
        return [part[:length] for part, length in zip(gathered, lengths, strict=True)]


_groups: WeakKeyDictionary[object, dict[tuple[int, ...], HostGroup]] = WeakKeyDictionary()


def host_group(ranks: Iterable[int]) -> HostGroup:
    """The group of these ranks. The first call waits for all of them, so make groups in sorted order."""
    members = tuple(sorted(ranks))
    if not dist.is_initialized():
        raise InputError(
            f"ranks {list(members)} hold copies of a table and must agree over torch.distributed; "
            "call init_process_group first"
        )
    groups = _groups.setdefault(dist.group.WORLD, {})
    if members not in groups:
        groups[members] = HostGroup(members)
    return groups[members]
