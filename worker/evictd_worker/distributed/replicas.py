"""Tables of which every data-parallel rank holds a full copy.

Each replica looks up the batches of all of them, and pools only its own. In the backward pass each is given the
gradients of all. So they admit, score and update the same rows, and need never be compared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.distributed.copies import CopiedTBE
from evictd_worker.distributed.groups import HostGroup
from evictd_worker.tables import Table
from evictd_worker.tables.inputs import Request
from evictd_worker.tables.inputs.request import FEATURE, NONE, Places
from evictd_worker.tables.native.jit import Array, Floats, Ints, record
from evictd_worker.topology import Topology

_ENTRY = record(feature=FEATURE, given=int, gradient_start=int, gradient_stride=int)
"""What a replica tells the others of one slot. The last two are bytes within its message of gradients."""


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

    def _with_all_copies(self, request: Request) -> Request:
        if len(self._copy_ranks) < 2:
            return request
        group, slots, own = self._copies, len(self._router.outputs), request.features
        if len(np.unique(own["slot"])) < len(own):
            raise InputError(f"TBE {self.name!r} is replicated: name each feature once")

        # A message of gradients has a flag for each slot, and then each output in turn.
        starts = slots + np.cumsum([0, *map(prod, request.shapes)])
        widths = np.array([shape[-1] for shape in request.shapes], np.int64)
        entries, places = np.zeros(slots, _ENTRY), request.places(4 * starts[:-1], 4 * widths, None)
        entries["feature"][own["slot"]], entries["given"][own["slot"]] = own, 1
        entries["gradient_start"][own["slot"]], entries["gradient_stride"][own["slot"]] = places[:2]
        sizes = [len(request.ids), len(request.offsets), len(request.weights), starts[-1]]
        headers = np.stack(_gather(group, np.concatenate([sizes, entries.view(np.int64)])))
        id_counts, offset_counts, weight_counts, message_sizes = headers[:, : len(sizes)].T
        numbers = _gather(group, np.concatenate([request.ids, request.offsets]), id_counts + offset_counts)
        weights = _gather(group, request.weights, weight_counts)

        # Within a table, features come slot by slot and then replica by replica, the same on every rank.
        everyones = headers[:, len(sizes) :].copy().view(_ENTRY).T
        slot_of, senders = np.nonzero(everyones["given"])
        entries = everyones[slot_of, senders]
        features = entries["feature"].copy()
        bare = features["first_offset"] == NONE
        if len(mixed := slot_of[1:][(slot_of[1:] == slot_of[:-1]) & (bare[1:] != bare[:-1])]):
            key = [f"{feature}@{name}" for name, table in self.tables.items() for feature in table.features][
                mixed[0]
            ]
            raise InputError(f"TBE {self.name!r}: some replicas gave bags for {key!r}, and others bare IDs")
        first_numbers = np.cumsum([0, *(id_counts + offset_counts)])[senders]
        first_weights = np.cumsum([0, *weight_counts])
        features["first_id"] += first_numbers
        features["first_offset"] += (first_numbers + id_counts[senders]) * ~bare
        features["first_weight"] += first_weights[senders] * (features["first_weight"] != NONE)
        features["output"][senders != group.position], features["learned"][senders != group.position] = (
            NONE,
            0,
        )
        joined = np.concatenate(numbers)
        return _JointRequest(
            features,
            ids=joined,
            offsets=joined,
            weights=np.concatenate(weights),
            shapes=request.shapes,
            devices=request.devices,
            learned=request.learned,
            learned_starts=(
                first_weights[group.position] + np.array(request.learned_starts, np.int64)
            ).tolist(),
            group=group,
            entries=entries,
            senders=senders,
            starts=starts,
            message_sizes=message_sizes,
        )

    def _give_scores(self, tables: Ints, ids: Ints, scores: Floats, *, add: bool) -> None:
        group = self._copies
        lengths = np.concatenate(_gather(group, np.array([len(ids)])))
        tables, ids = np.concatenate(_gather(group, np.stack([tables, ids], axis=1), lengths)).T
        super()._give_scores(tables, ids, np.concatenate(_gather(group, scores, lengths)), add=add)


@dataclass(kw_only=True)
class _JointRequest(Request):
    """The features of all replicas, and the outputs of this one."""

    group: HostGroup
    entries: Array
    senders: Ints
    """These two are for each feature."""
    starts: Ints
    """Where each output begins in this replica's message of gradients, and the last ends."""
    message_sizes: Ints

    def all_gradients(self, gradients: Sequence[Tensor], arrived: Sequence[bool]) -> Places:
        # To Adam, no gradient is not the same as a zero one. A slot has one if it has on any replica.
        message, slots = (
            torch.zeros(int(self.starts[-1]), dtype=torch.float32, device="cpu"),
            int(self.starts[0]),
        )
        own = self.features[self.senders == self.group.position]
        message.numpy()[own["slot"]] = np.array(arrived)[own["output"]]
        if gradients:
            flats = compress(message[slots:].split_with_sizes(np.diff(self.starts).tolist()), arrived)
            with torch.no_grad():
                torch._foreach_copy_(list(map(Tensor.view_as, flats, gradients)), list(gradients))
            message[slots:] /= len(self.group.ranks)

        messages = self.group.all_gather(message, self.message_sizes.tolist())
        used = np.any([each[:slots].numpy() for each in messages], axis=0)[self.features["slot"]]
        addresses = (
            np.array([each.data_ptr() for each in messages])[self.senders] + self.entries["gradient_start"]
        )
        return Places(addresses * used, self.entries["gradient_stride"].copy(), messages)


def _gather(group: HostGroup, own: Array, lengths: Ints | None = None) -> list[Array]:
    gathered = group.all_gather(torch.from_numpy(own), None if lengths is None else lengths.tolist())
    return [each.numpy() for each in gathered]
