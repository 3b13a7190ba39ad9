"""Tables of which every data-parallel rank holds a full copy.

Each replica looks up the batches of all of them, and pools only its own. In the backward pass each is given the
gradients of all. So they admit, score and update the same rows.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from evictd_core.errors import InputError
from evictd_core.tables import TableSpec
from evictd_worker.distributed import sameness
from evictd_worker.distributed.calls import Calls, Heard, calls_among
from evictd_worker.distributed.copies import CopiedTBE
from evictd_worker.distributed.ddp import watch_for_wrappers
from evictd_worker.distributed.joint_requests import JointRequest, gather, join, no_request
from evictd_worker.tables import Table
from evictd_worker.tables.gradients.backward import Arrival, Lookup
from evictd_worker.tables.gradients.sums import BagGradients
from evictd_worker.tables.inputs import Request
from evictd_worker.tables.inputs.devices import Fetch
from evictd_worker.tables.lookup.bags import Bags
from evictd_worker.tables.lookup.distinct import Batch
from evictd_worker.tables.native.jit import Floats, Ints
from evictd_worker.tables.saving.pieces import Contents
from evictd_worker.tables.training import Terms
from evictd_worker.topology import Topology

_PROBE_EVERY = 64
"""Lookups."""
_MOST_OPEN = 64


@dataclass
class _Held:
    """A lookup under `no_sync` and its gradients, which the other replicas have yet to hear of."""

    request: Request
    gradients: list[Tensor]
    arrived: list[bool]
    factor: float


class ReplicatedTBE(CopiedTBE):
    """A `DynamicTBE` for a model under `DistributedDataParallel` or FSDP. It takes the same arguments.

    Gradients are averaged over the replicas, as DDP's are. In training, all replicas must call it together, and
    then call `backward()` together, unless DDP's own options say otherwise; their batches may differ in size, or be
    empty. The same goes for `set_scores` and `add_scores`. Give all of them the same arguments for `evict`, `insert`
    and `restore`. In `eval()` each replica is on its own.

    Without a `topology`, every rank of the job is a replica. With one, the ranks along `dp` and `cp` are, and
    the caller sends each row shard its own IDs. It may be made before the process group.

    A call may name each feature once. Under `no_sync()` with `update="step"` nothing is exchanged: a new ID reads the
    weights that it will start with, and is admitted at the next exchange.
    """

    _is_placed = True

    def __init__(
        self, name: str, tables: Iterable[Table], *, topology: Topology | None = None, **options: Any
    ) -> None:
        super().__init__(name, tables, **options)
        self._topology, self._is_placed = topology, False
        self._place()

    def _start_empty(self) -> None:
        super()._start_empty()
        self._wrapper: Callable[[], DistributedDataParallel | None] = vars(self).get("_wrapper", lambda: None)
        self._lookups, self._probe = 0, 0.0
        self._held: list[_Held] = []
        self._open: dict[int, Lookup] = {}
        """Lookups whose gradients may come from other replicas alone."""
        self._has_had_gradients = False
        watch_for_wrappers()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in super().__getstate__().items()
            if key not in ("_wrapper", "_held", "_open")
        }

    # Its place in the job.

    @property
    def _tables(self) -> dict[str, Table]:
        self._place()
        return vars(self)["_tables"]  # type: ignore[no-any-return]

    @_tables.setter
    def _tables(self, tables: dict[str, Table]) -> None:
        vars(self)["_tables"] = tables

    def table_specs(self) -> list[TableSpec]:
        self._place()
        return super().table_specs()

    def _contents(self) -> Contents:
        self._place()
        return super()._contents()

    def _place(self) -> None:
        if self._is_placed or not dist.is_initialized():
            return
        topology = self._topology or Topology(dist.get_world_size())
        if topology.world_size != dist.get_world_size():
            raise InputError(f"TBE {self.name!r}: {topology} does not fit a world of {dist.get_world_size()}")
        self._is_placed, placement = True, topology.placement(dist.get_rank())
        self._tables = {
            name: replace(table, placement=table.placement or placement)
            for name, table in self._tables.items()
        }
        if "_store" in vars(self):
            self._store.tables = list(self._tables.values())
        self._find_copies()

    def _is_alone(self) -> bool:
        self._place()
        if not self._is_placed and (self._topology or os.environ.get("WORLD_SIZE", "1") != "1"):
            raise InputError(
                f"TBE {self.name!r} is replicated over torch.distributed; call init_process_group first"
            )
        return len(self._copy_ranks) < 2

    def _is_same_on_all_ranks(self) -> bool:
        return True

    def _name_of(self, call: str) -> str:
        """TorchRec's TBEs share their collection's name, so the first table's tells them apart."""
        return f"{call} of TBE {self.name} ({next(iter(self._tables), '')}, ...)"

    def _calls(self, call: str) -> Calls:
        calls = calls_among(self._copy_ranks, self._name_of(call))
        if ddp := self._wrapper():
            calls.may_differ = ddp.find_unused_parameters
        return calls

    def _make(self, call: str, *values: float) -> Heard:
        return self._calls(call).make(self._name_of(call), *values)

    # Under DDP.

    def _meet_wrapper(self, ddp: DistributedDataParallel, ranks: list[int]) -> None:
        if self._is_alone() or not set(self._copy_ranks) <= set(ranks):
            return
        self._wrapper = weakref.ref(ddp)
        calls = calls_among(self._copy_ranks, name := self._name_of("the wrapping"))
        calls.stand_in_for(self._name_of("a training lookup"), self._stand_in_for_a_lookup)
        calls.stand_in_for(self._name_of("the backward pass"), self._stand_in_for_a_backward_pass)
        calls.stand_in_for(self._name_of("the end of no_sync"), self._share_held)
        calls.stand_in_for(self._name_of("the step"), self._step_together)
        calls.stand_in_for(self._name_of("scoring"), self._share_scores)
        with self._access():
            checksum = sameness.checksum(self._life, self._seed)
        if len(set(calls.make(name, checksum).values[:, 0])) > 1:
            sameness.copy_from_the_first(self, calls.group)

    def _calls_to_expect(self) -> Calls | None:
        return self._calls("a training lookup") if self._wrapper() and not self._is_holding_back() else None

    def _is_holding_back(self) -> bool:
        ddp = self._wrapper()
        return self._update_at == "step" and ddp is not None and not ddp.require_backward_grad_sync

    # The forward.

    def _with_all_copies(self, request: Request) -> Request:
        if self._is_alone():
            return request
        if self._is_holding_back():
            arrays = {name: getattr(request, name).copy() for name in ("ids", "offsets", "weights")}
            return replace(request, is_early=True, **arrays)
        kept = self._terms().kept if self._held else 1.0
        outline = sameness.outline(self._life, self._seed)
        self._catch_up(self._make("a training lookup", len(self._held), kept, outline, self._probe))
        return self._join(request)

    def _stand_in_for_a_lookup(self, heard: Heard) -> None:
        self._catch_up(heard)
        lookup = self._look_up_for_others(no_request())
        self._keep_open(lookup)

    def _catch_up(self, heard: Heard) -> None:
        held, kept, outlines, probes, _ = heard.values.T
        if sameness.have_drifted(outlines, probes):
            if self._lookups:
                raise InputError(
                    f"the replicas of TBE {self.name!r} differ; what changes rows by hand, such as a load, "
                    "insert or evict, must be done alike on all of them"
                )
            sameness.copy_from_the_first(self, self._copies)
        if held.any():
            self._share_what_was_held(int(held.max()), kept[0])

    def _join(self, request: Request) -> JointRequest:
        self._lookups += 1
        return join(self, self._copies, request, self._lookups)

    def _look_up_for_others(self, request: Request) -> Lookup:
        joint = self._join(request)
        with self._access():
            bags = self._bags(joint)
            batch = self._find_to_train(joint, bags)
            self._store.fill(bags.tables["table"])  # They are updated, though nothing pools them here.
            self._life.repay(self.sum_over_blocks, batch)
            return Lookup(joint, bags, batch, None)

    def _find_to_train(self, request: Request, bags: Bags) -> Batch:
        batch = super()._find_to_train(request, bags)
        if isinstance(request, JointRequest):
            if request.number % _PROBE_EVERY == 1:
                self._probe = sameness.probe(self._life, bags.tables, batch.rows_of_lookups())
            if (ddp := self._wrapper()) and ddp.find_unused_parameters:
                self._keep_open(Lookup(request, bags, batch, None))
        return batch

    def _keep_open(self, lookup: Lookup) -> None:
        assert isinstance(lookup.request, JointRequest)
        if self._has_had_gradients:
            self._open, self._has_had_gradients = {}, False
        self._open[lookup.request.number] = lookup
        if len(self._open) > _MOST_OPEN:
            del self._open[min(self._open)]

    # The backward.

    def _limit(self, terms: Terms) -> float | None:
        limit = super()._limit(terms)
        return limit and limit * max(1, len(self._copy_ranks))  # They are yet to be averaged.

    def _ranks_averaged(self) -> int:
        return max(1, len(self._copy_ranks))

    def _update(self, arrivals: Sequence[Arrival]) -> None:
        if len(self._copy_ranks) < 2:
            super()._update(arrivals)
            return
        if own := self._hold_or_number(arrivals):
            self._share_gradients(self._make("the backward pass", *self._terms(), len(own), sum(own)), own)

    def _stand_in_for_a_backward_pass(self, heard: Heard) -> None:
        """This rank may have gradients too, and only have come to its TBEs in another order."""
        self._share_gradients(heard, self._hold_or_number(self._inbox.take()))

    def _hold_or_number(self, arrivals: Sequence[Arrival]) -> dict[int, Arrival]:
        if early := [arrival for arrival in arrivals if arrival.lookup.request.is_early]:
            self._hold(early)
        requests = ((arrival.lookup.request, arrival) for arrival in arrivals)
        return {request.number: arrival for request, arrival in requests if isinstance(request, JointRequest)}

    def _share_gradients(self, heard: Heard, own: Mapping[int, Arrival]) -> None:
        group, terms, numbers = self._copies, Terms(*heard.values[0, :3].tolist()), set(own)
        differ = bool((heard.values[:, 3:] != heard.values[0, 3:]).any())
        if differ and not self._calls("the backward pass").may_differ:
            raise InputError(
                f"the backward pass reached other lookups of TBE {self.name!r} on each replica; "
                "for branches that differ use DDP's find_unused_parameters=True"
            )
        if differ or len(heard.values) < len(group.ranks):
            lengths = np.concatenate(gather(group, np.array([len(own)])))
            numbers.update(np.concatenate(gather(group, np.array(list(own), np.int64), lengths)).tolist())
        arrivals = [
            own.get(number) or self._without_gradients(number) for number in sorted(numbers, reverse=True)
        ]
        for arrival in arrivals:
            self._set_divisor(arrival.lookup.request, heard.out_of_inputs)
        self._has_had_gradients = True
        self._learn([arrival.bag_gradients(self._limit(terms)) for arrival in arrivals], terms)

    def _without_gradients(self, number: int) -> Arrival:
        if number not in self._open:
            raise InputError(
                f"another replica has gradients for an old lookup of TBE {self.name!r} that this one did not use; "
                f"follow each forward with its backward pass, within {_MOST_OPEN} lookups"
            )
        lookup = self._open[number]
        return Arrival(lookup, Fetch([]), [False] * len(lookup.request.shapes))

    def _set_divisor(self, request: Request, out_of_inputs: int = 0) -> None:
        assert isinstance(request, JointRequest)
        counts_all = getattr(self._wrapper(), "_divide_by_initial_world_size", True)
        request.divisor = len(self._copy_ranks) - (0 if counts_all else out_of_inputs)

    # Gradients that wait.

    def _has_waiting(self) -> bool:
        return bool(self._held) or super()._has_waiting()

    def _hold(self, arrivals: Sequence[Arrival]) -> None:
        terms = self._terms()
        self._rescale(terms.kept, terms.kept)
        for arrival in arrivals:
            request = replace(arrival.lookup.request, is_early=False, learned=[], learned_starts=[])
            gradients = list(map(Tensor.clone, map(Tensor.detach, arrival.on_host(self._limit(terms)))))
            self._held.append(_Held(request, gradients, arrival.arrived, self._unscaling_now(terms)))
        self._show_gradient(1.0)  # Their norm is not known before the exchange.

    def _rescale(self, held_by: float, waiting_by: float) -> None:
        self._held = [replace(each, factor=each.factor * held_by) for each in self._held if held_by]
        with self._access():
            self._life.rescale_waiting(waiting_by)

    def _end_no_sync(self) -> None:
        """In a pass that DDP exchanges, also if it has no lookup."""
        if self._held and not self._is_holding_back():
            self._share_held(self._make("the end of no_sync", len(self._held), self._terms().kept))

    def _share_held(self, heard: Heard) -> None:
        self._share_what_was_held(int(heard.values[:, 0].max()), heard.values[0, 1])

    def _share_what_was_held(self, count: int, kept: float) -> None:
        self._rescale(self._terms().kept, kept)
        held, self._held, forwards = self._held, [], []
        for each in held + [_Held(no_request(), [], [], 1.0)] * (count - len(held)):
            lookup = self._look_up_for_others(each.request)
            assert lookup.batch is not None
            self._set_divisor(lookup.request)
            if each.gradients and each.factor != 1:
                torch._foreach_mul_(each.gradients, each.factor)
            places = lookup.request.all_gradients(each.gradients, each.arrived)
            forwards.append(BagGradients(lookup.bags, lookup.batch, places))
        self._keep_waiting(forwards, Terms(lr=0.0, loss_scale=1.0, kept=1.0), are_as_they_came=False)

    def _step(self, factor: float) -> None:
        if len(self._copy_ranks) < 2:
            super()._step(factor)
        elif self._life.waiting.step_is_open or self._has_waiting():
            self._step_together(self._make("the step", *self._terms(), factor, len(self._held)))

    def _step_together(self, heard: Heard) -> None:
        lr, loss_scale, kept, factor, _ = heard.values[0].tolist()
        if count := int(heard.values[:, 4].max()):
            self._share_what_was_held(count, kept)
            kept = 1.0
        self._take_step(Terms(lr, loss_scale, kept * factor))

    # Scores.

    def _give_scores(self, tables: Ints, ids: Ints, scores: Floats, *, add: bool) -> None:
        if self._is_alone():
            super()._give_scores(tables, ids, scores, add=add)
        else:
            self._share_scores(self._make("scoring", add), (np.stack([tables, ids], axis=1), scores))

    def _share_scores(self, heard: Heard, own: tuple[Ints, Floats] | None = None) -> None:
        group, (pairs, scores) = self._copies, own or (np.empty((0, 2), np.int64), np.empty(0, np.float32))
        lengths = np.concatenate(gather(group, np.array([len(scores)])))
        tables, ids = np.concatenate(gather(group, pairs, lengths)).T
        super()._give_scores(
            tables, ids, np.concatenate(gather(group, scores, lengths)), add=bool(heard.values[0, 0])
        )
