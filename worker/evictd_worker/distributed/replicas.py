"""Tables of which every data-parallel rank holds a full copy.

Each replica looks up the batches of all of them, and keeps its own part of the result. In the backward pass
each is given the gradients of all. So they admit, score and update the same rows, and need never be compared.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.distributed.copies import CopiedTBE
from evictd_worker.distributed.groups import HostGroup
from evictd_worker.tables import Table
from evictd_worker.tables.inputs import Input, integers
from evictd_worker.topology import Topology

_ABSENT, _BARE, _BAGS, _WEIGHTED_BAGS = range(4)


@dataclass
class _Part:
    """One replica's input for one output."""

    form: int
    ids: Tensor
    starts: Tensor
    """Where each bag begins."""
    weights: Tensor
    """Empty unless the bags are weighted."""

    @property
    def rows(self) -> int:
        return len(self.ids) if self.form == _BARE else len(self.starts)


class ReplicatedTBE(CopiedTBE):
    """A `DynamicTBE` for a model under `DistributedDataParallel`. It takes the same arguments.

    Gradients are averaged over the replicas, as DDP's are. In training, all replicas must call it together, and
    then call `backward()` together; their batches may differ in size, or be empty. The same goes for
    `set_scores` and `add_scores`. Give all of them the same arguments for `evict`, `insert` and `restore`. In
    `eval()` each replica is on its own.

    Without a `topology`, every rank of the job is a replica. With one, the ranks along `dp` and `cp` are, and
    the caller sends each row shard its own IDs.
    """

    def __init__(
        self, name: str, tables: Iterable[Table], *, topology: Topology | None = None, **options: Any
    ) -> None:
        if not dist.is_initialized():
            raise InputError(
                f"TBE {name!r} is replicated over torch.distributed; call init_process_group first"
            )
        topology = topology or Topology(dist.get_world_size())
        if topology.world_size != dist.get_world_size():
            raise InputError(f"TBE {name!r}: {topology} does not fit a world of {dist.get_world_size()}")
        placement = topology.placement(dist.get_rank())
        placed = [
            replace(table, placement=placement) if isinstance(table, Table) and not table.placement else table
            for table in tables
        ]
        super().__init__(name, placed, **options)
        self._qualified = [
            f"{feature}@{name}" for name, table in self.tables.items() for feature in table.features
        ]
        self._slots = {
            key: slot for keys in (self.features, self._qualified) for slot, key in enumerate(keys)
        }

    @property
    def _alone(self) -> bool:
        return not self.training or len(self._copy_ranks) < 2

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Mapping[str, Input]) -> dict[str, Tensor]:
        if self._alone:
            return super().forward(inputs)  # type: ignore[no-any-return]
        keys, call = self._router.by_name(inputs)
        parts = self._gather(inputs)
        rows = [[part.rows for part in by_replica] for by_replica in parts.values()]
        everyones = super().forward({key: _join(by_replica) for key, by_replica in parts.items()})
        picked = _OwnRows.apply(self._copies, rows, *everyones.values())  # type: ignore[no-untyped-call]
        own = dict(zip(parts, picked, strict=True))
        return {
            key: own[self._qualified[self._slots[key]]].view(shape).to(device)
            for key, shape, device in zip(keys, call.shapes, call.devices, strict=True)
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def jagged(
        self,
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        *,
        features: Sequence[str] | None = None,
        pooled: bool = True,
    ) -> Tensor:
        if self._alone:
            return super().jagged(values, offsets, weights, features=features, pooled=pooled)  # type: ignore[no-any-return]
        call = self._router.jagged(values, offsets, weights, features, pooled)
        keys = list(features or self.features)
        if len({self._slots[key] for key in keys}) < len(keys) or (weights is not None and not pooled):
            raise InputError(
                f"TBE {self.name!r} is replicated: name each feature once, and weight only pooled ones"
            )
        lengths = [len(feature.ids) for feature in call.features]
        scales = [None] * len(keys) if weights is None else weights.split(lengths)
        inputs: dict[str, Input] = {}
        for key, feature, scale in zip(keys, call.features, scales, strict=True):
            ids = torch.from_numpy(feature.ids)
            inputs[key] = (ids, torch.from_numpy(feature.offsets[:-1]), scale) if pooled else ids
        return torch.cat(list(self.forward(inputs).values()), dim=1 if pooled else 0).to(values.device)

    def observe(self, inputs: Mapping[str, Input]) -> None:
        super().observe({key: _join(by_replica) for key, by_replica in self._gather(inputs).items()})

    def set_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        super().set_scores(table, *self._gather_scores(ids, scores))

    def add_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        super().add_scores(table, *self._gather_scores(ids, scores))

    def _gather_scores(self, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        ids = torch.from_numpy(integers("ids", ids))
        if scores.shape != ids.shape:
            raise InputError(
                f"scores must have one entry for each of the {len(ids)} IDs, not {list(scores.shape)}"
            )
        group = self._copies
        lengths = [int(length) for length in group.all_gather(ids.new_tensor([len(ids)]))]
        scores = scores.detach().to("cpu", torch.float32)
        return torch.cat(group.all_gather(ids, lengths)), torch.cat(group.all_gather(scores, lengths))

    def _own_parts(self, inputs: Mapping[str, Input]) -> list[_Part]:
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        no_weights = nothing.float()
        parts = [_Part(_ABSENT, nothing, nothing, no_weights)] * len(self._qualified)
        for name, given in inputs.items():
            keys, call = self._router.by_name({name: given})
            checked = call.features[0]
            ids, starts = torch.from_numpy(checked.ids), torch.from_numpy(checked.offsets[:-1])
            if isinstance(given, Tensor):
                part = _Part(_BARE, ids, starts, no_weights)
            elif (weights := given[2] if len(given) == 3 else None) is None:
                part = _Part(_BAGS, ids, starts, no_weights)
            else:
                part = _Part(_WEIGHTED_BAGS, ids, starts, weights.to("cpu", torch.float32))
            for key in keys:
                parts[self._slots[key]] = part
        return parts

    def _gather(self, inputs: Mapping[str, Input]) -> dict[str, list[_Part]]:
        """For each output that any replica asks for, the inputs of all of them."""
        group, own = self._copies, self._own_parts(inputs)
        header = torch.tensor([(part.form, len(part.ids), len(part.starts)) for part in own], device="cpu")
        headers = [other.tolist() for other in group.all_gather(header)]

        def exchange(tensors: list[Tensor], lengths: list[list[int]]) -> list[list[Tensor]]:
            gathered = group.all_gather(torch.cat(tensors), [sum(each) for each in lengths])
            return [list(flat.split(each)) for flat, each in zip(gathered, lengths, strict=True)]

        numbers = exchange(
            [tensor for part in own for tensor in (part.ids, part.starts)],
            [[length for _, *lengths in other for length in lengths] for other in headers],
        )
        weights = exchange(
            [part.weights.detach() for part in own],
            [[ids if form == _WEIGHTED_BAGS else 0 for form, ids, _ in other] for other in headers],
        )

        parts = {}
        for slot, key in enumerate(self._qualified):
            forms = [other[slot][0] for other in headers]
            if _BARE in forms and max(forms) > _BARE:
                raise InputError(
                    f"TBE {self.name!r}: some replicas gave bags for {key!r}, and others bare IDs"
                )
            if any(forms):
                parts[key] = [
                    _Part(form, flat[2 * slot], flat[2 * slot + 1], scales[slot])
                    for form, flat, scales in zip(forms, numbers, weights, strict=True)
                ]
                if own[slot].weights.requires_grad:
                    # DDP averages this gradient itself, so the averaging in `_OwnRows` is undone.
                    scaled = parts[key][group.position].weights = own[slot].weights.clone()
                    scaled.register_hook(lambda gradient: gradient * len(headers))
        return parts


def _join(parts: Sequence[_Part]) -> Input:
    ids = torch.cat([part.ids for part in parts])
    form = max(part.form for part in parts)
    if form == _BARE:
        return ids
    starts, before = [], 0
    for part in parts:
        starts.append(part.starts + before)
        before += len(part.ids)
    if form == _BAGS:
        return ids, torch.cat(starts)
    weights = [part.weights if part.form == form else part.weights.new_ones(len(part.ids)) for part in parts]
    return ids, torch.cat(starts), torch.cat(weights)


class _OwnRows(torch.autograd.Function):
    """Picks this replica's rows out of everyone's, and on the way back fills in everyone's gradients."""

    @staticmethod
    def forward(ctx: Any, group: HostGroup, rows: list[list[int]], *everyones: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.rows, ctx.dims = group, rows, [output.shape[1] for output in everyones]
        return tuple(
            output.split(counts)[group.position].clone()
            for output, counts in zip(everyones, rows, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Each message opens with a flag for each output: to Adam, no gradient is not the same as a zero one.
        sizes = [
            [len(gradients), *(count * dim for count, dim in zip(counts, ctx.dims, strict=True))]
            for counts in zip(*ctx.rows, strict=True)
        ]
        message = torch.zeros(sum(sizes[ctx.group.position]), dtype=torch.float32, device="cpu")
        flags, *places = message.split(sizes[ctx.group.position])
        for slot, (gradient, place) in enumerate(zip(gradients, places, strict=True)):
            if gradient is not None:
                flags[slot] = 1
                torch.div(gradient, len(sizes), out=place.view(gradient.shape))

        messages = ctx.group.all_gather(message, [sum(each) for each in sizes])
        all_flags, *by_output = zip(*map(torch.split, messages, sizes), strict=True)
        used = torch.stack(all_flags).any(dim=0).tolist()
        return (
            None,
            None,
            *(
                torch.cat(pieces).view(-1, dim) if is_used else None
                for pieces, dim, is_used in zip(by_output, ctx.dims, used, strict=True)
            ),
        )
