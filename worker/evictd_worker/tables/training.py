"""When a TBE's rows change: at the end of a backward pass or at an optimizer's step."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from evictd_core.errors import InputError
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables import callers
from evictd_worker.tables.blocks import SumOverBlocks
from evictd_worker.tables.cautions import warn
from evictd_worker.tables.freezing import Freezable
from evictd_worker.tables.gradients.backward import Arrival, Inbox, is_in_a_backward_pass
from evictd_worker.tables.gradients.stepping import Gauge, follow_optimizers
from evictd_worker.tables.gradients.sums import BagGradients
from evictd_worker.tables.habits import Watch
from evictd_worker.tables.inputs import Request
from evictd_worker.tables.optimizers import FusedOptimizer, Method, lower_the_scale
from evictd_worker.tables.saving.state_dicts import STAND_IN

Update = Literal["backward", "step"]
_VOTE = "call evictd_worker.distributed.skip_overflows_together(tbe) on every rank"


class Terms(NamedTuple):
    """What a backward pass or a step finds besides gradients. Replicas all go by one rank's."""

    lr: float
    loss_scale: float
    kept: float
    """What the waiting gradients have been multiplied by since they were last looked at."""


class Ballot(Protocol):
    """A vote of all shards on whether a backward pass overflowed."""

    @property
    def is_open(self) -> bool: ...

    def open(self) -> None: ...

    def cast(self, overflowed: bool, then: Callable[[bool], None]) -> None: ...


class _LoneOverflow(NamedTuple):
    """One that other ranks could not be told of."""

    scale: float
    until_update: object
    """What the scaler replaces in its `update`."""


class Trainable(Freezable):
    optimizer: FusedOptimizer
    grad_scaler: torch.amp.GradScaler | None
    sum_over_blocks: SumOverBlocks | None = None
    """Set it to make column shards act as one table: in L2 norms, row-wise Adagrad and loss scaling."""
    _method: Method

    # These have defaults here, since what version 0.1.0 pickled lacks them.
    _update_at: Update = "backward"
    _max_gradient: float | None = None
    _follows = _was_unscaled_by_hand = _has_checked = False
    _is_a_shard = _trains_alone = False
    _gradient_divisor = 1
    """What gradients are divided by before they arrive, as TorchRec's are by the number of ranks."""
    _scale_seen: float | None = None
    """The scale at the last step, of a scaler that this TBE was not given."""
    _ballot: Ballot | None = None
    _lone_overflow: _LoneOverflow | None = None

    def _start_training(self) -> None:
        self._inbox, self._gauge = Inbox(last=self._update_at == "step"), Gauge()
        self._anchor = torch.zeros(Gauge.SIZE, dtype=torch.float32, device="cpu", requires_grad=True)
        self._freeze(self._frozen)
        self.optimizer.on_step = weakref.WeakMethod(self._on_own_step)
        self._watch = Watch(self.name, self.optimizer, updates_at_once=self._update_at == "backward")
        self._watch.is_a_shard = self._is_a_shard
        if self._shows_stand_in:
            self.optimizer.hold(self._stand_in)
            follow_optimizers(self)

    @property
    def _shows_stand_in(self) -> bool:
        return self._update_at == "step" and STAND_IN in self._parameters

    @property
    def _stand_in(self) -> Tensor:
        """Stands for the rows in the autograd graph. FSDP keeps replacing it."""
        return self._parameters[STAND_IN] if self._shows_stand_in else self._anchor  # type: ignore[return-value]

    def _dtype_of_outputs(self) -> torch.dtype:
        """FSDP's mixed precision casts parameters, and no modules."""
        return self._stand_in.dtype if self._shows_stand_in else self._output_dtype

    def _act_as_a_static_shard(self, ballot: Ballot | None, gradient_divisor: int) -> None:
        """TorchRec's own tables are out of reach of clipping too. A shard's norm would differ from rank to rank."""
        self._is_a_shard = self._watch.is_a_shard = True
        self._ballot, self._gradient_divisor = ballot, gradient_divisor
        self._parameters.pop(STAND_IN, None)

    def _vote_in_every_pass(self, ballot: Ballot | None) -> None:
        """None says that no other rank trains this model."""
        self._ballot, self._trains_alone = ballot, ballot is None

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not any(
            name in vars(self)[kind] for kind in ("_parameters", "_buffers", "_modules")
        ):
            raise AttributeError(
                "a dynamic table has no weight matrix; use read and insert for rows, Table(init_fn=) for their first "
                "values, and sample for negatives"
            )
        return super().__getattr__(name)

    def _note_lister(self, lister: FrameType | None) -> None:
        if lister and hasattr(self, "_watch") and not self._is_all_frozen():
            self._watch.note_lister(lister)

    @property
    def _learns(self) -> bool:
        return not self._is_all_frozen() and self.training

    # The forward.

    def _note_lookup(self, request: Request, *, learns: bool) -> None:
        if learns and not self._has_checked and request.devices:
            self._check_first_forward(request.devices[0])
        if torch.is_grad_enabled() and (learns or not self._is_all_frozen()):
            self._watch.note_lookup(learns=learns)

    def _check_first_forward(self, device: torch.device) -> None:
        self._has_checked = True
        if self._shows_stand_in and not self._is_same_on_all_ranks():
            if DistributedDataParallel._active_ddp_module or hasattr(self, "_is_fsdp_managed_module"):
                self._has_checked = False
                raise InputError(
                    f"TBE {self.name!r} has other rows on each rank, so clipping would part the ranks' dense weights; "
                    'use ReplicatedTBE, or update="backward"'
                )
        elif self._update_at == "backward" and self.grad_scaler is None:
            kind = device.type
            casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            if (torch.get_autocast_dtype(kind) if casts else self._output_dtype) == torch.float16:
                self._watch.note_float16()
        elif self._scaler() and self._lacks_a_vote():
            warn(f"TBE {self.name!r} will raise if its rows overflow on one rank alone; {_VOTE}")

    def _is_same_on_all_ranks(self) -> bool:
        return self._trains_alone or rank_and_world()[1] == 1

    def _lacks_a_vote(self) -> bool:
        return not (self._ballot or self._is_same_on_all_ranks())

    def _begins_a_step(self) -> bool:
        waiting = self._life.waiting
        begins, waiting.step_is_open = not waiting.step_is_open, self._update_at == "step"
        return begins

    # The backward.

    def _update(self, arrivals: Sequence[Arrival]) -> None:
        terms = self._terms()
        self._learn([arrival.bag_gradients(self._limit(terms)) for arrival in arrivals], terms)

    def _terms(self) -> Terms:
        scaler = self._scaler()
        kept = self._read_gauge() if self._has_waiting() else 1.0
        return Terms(float(self.optimizer.param_groups[0]["lr"]), scaler.get_scale() if scaler else 1.0, kept)

    def _read_gauge(self) -> float:
        if (factor := self._gauge.read(self._stand_in)) is None:
            self._watch.say(
                "has gradients that can be scaled or dropped, and nothing else, so what was done to them has no "
                "effect; to clip by value, give it max_gradient="
            )
        return 1.0 if factor is None else factor

    def _scaler(self) -> torch.amp.GradScaler | None:
        return self.grad_scaler if self.grad_scaler and self.grad_scaler.is_enabled() else None

    def _limit(self, terms: Terms) -> float | None:
        return self._max_gradient and self._max_gradient * terms.loss_scale

    def _has_waiting(self) -> bool:
        return bool(self._life.waiting)

    def _waiting_norm(self) -> float:
        with self._access():
            return self._life.waiting.norm() * abs(self._terms().kept)

    def _learn(self, forwards: Sequence[BagGradients], terms: Terms) -> None:
        # A stand-in's gradient shows an overflow by itself, though not to other ranks.
        checks = self._scaler() is not None and (self._ballot is not None or not self._shows_stand_in)
        overflowed = checks and self._life.overflowed(forwards, self.sum_over_blocks)
        conclude = partial(
            self._keep_waiting if self._update_at == "step" else self._apply_now, forwards, terms
        )
        if self._ballot and checks and not self._is_a_shard:
            self._ballot.open()
        if self._ballot and self._ballot.is_open:
            self._ballot.cast(overflowed, conclude)
        else:
            self._tell_the_scaler(terms.loss_scale, overflowed)
            conclude(overflowed)

    def _tell_the_scaler(self, scale: float, overflowed: bool) -> None:
        """Unless ranks may differ. Then the scale must fall by itself, which shows that they all skipped."""
        if not (scaler := self._scaler()):
            return
        if (last := self._lone_overflow) and last.until_update is not scaler._per_optimizer_states:
            self._lone_overflow = None
            if scale >= last.scale:
                raise InputError(
                    f"TBE {self.name!r} overflowed in this rank's row shard alone, which skipped that update "
                    f"while the loss scale stayed; {_VOTE}"
                )
        if overflowed and self._is_same_on_all_ranks():
            lower_the_scale(scaler)
        elif overflowed:
            self._lone_overflow = _LoneOverflow(scale, scaler._per_optimizer_states)

    def _apply_now(self, forwards: Sequence[BagGradients], terms: Terms, overflowed: bool) -> None:
        # An overflow that only some ranks see must not reach the scaler, or their dense weights would part.
        self.optimizer.note_update(self._scaler(), overflowed=overflowed and self._is_same_on_all_ranks())
        with self._access():
            if overflowed:
                self._life.count_non_finite(forwards)
            else:
                self._life.note_costs(forwards, self._to_own_loss(terms))
                settings = self.optimizer.hyperparameters(self._method, terms.lr)
                self._life.update(forwards, 1 / terms.loss_scale, settings, self.sum_over_blocks)
            self._life.repay(self.sum_over_blocks)
        if overflowed:
            self._watch.note_overflow()
        else:
            self._watch.note_pass(scaled=self.grad_scaler is not None)

    def _keep_waiting(
        self,
        forwards: Sequence[BagGradients],
        terms: Terms,
        overflowed: bool = False,
        *,
        are_as_they_came: bool = True,
    ) -> None:
        if terms.kept == 0 and self._gauge.was_finite:
            self._watch.note_drop()
        with self._access():
            self._life.rescale_waiting(terms.kept)
            self._life.note_costs(forwards, self._to_own_loss(terms) if are_as_they_came else None)
            self._life.keep_waiting(forwards, self._unscaling_now(terms))
            if overflowed:
                self._life.rescale_waiting(torch.nan)
            self._show_gradient(self._life.waiting.norm() if self._shows_stand_in else 1.0)
            self._life.repay(self.sum_over_blocks)
        self._watch.note_pass()

    def _to_own_loss(self, terms: Terms) -> float | None:
        """What turns gradients into those of this rank's unscaled loss, so that all TBEs' compare. None until known."""
        scale = self._scale_seen if self._shows_stand_in and self.grad_scaler is None else terms.loss_scale
        return scale and self._ranks_averaged() / scale

    def _ranks_averaged(self) -> int:
        return self._gradient_divisor

    def _unscaling_now(self, terms: Terms) -> float:
        """A `GradScaler` unscales what it can see, later."""
        return 1.0 if self._shows_stand_in else 1 / terms.loss_scale

    def _show_gradient(self, value: float) -> None:
        self.optimizer.hold(stand_in := self._stand_in)
        self._gauge.set(stand_in, value)

    # The step.

    def _on_own_step(self) -> None:
        """A `GradScaler` leaves `found_inf` on the optimizer, and `grad_scale` unless it has unscaled already."""
        optimizer = self.optimizer
        is_scaled, scale = hasattr(optimizer, "found_inf"), getattr(optimizer, "grad_scale", None)
        if self._update_at == "backward":
            if is_scaled and not self._scaler():
                raise InputError(
                    f"TBE {self.name!r} updates its rows in backward(), and has done so with a scaled loss; "
                    'pass it grad_scaler=scaler, or update="step"'
                )
        elif not self._shows_stand_in:
            self._step(1.0)
        elif not is_scaled:
            if not (self._scaler() and self._has_waiting() and self._terms().kept):
                self._step(1.0)
            elif not self._follows:
                raise InputError(f"TBE {self.name!r} has scaled gradients; call scaler.step(tbe.optimizer)")
        else:
            self._was_unscaled_by_hand = scale is None
            self._check_unscaled_once()
            # If another optimizer has unscaled the gradients, it also steps the rows, or has skipped that.
            is_unscaled = scale is not None and 0 < self._terms().kept * float(scale) <= 1 < float(scale)
            if not (self._follows or is_unscaled):
                self._step(_unscaling(optimizer))

    def _step_with(self, optimizer: Optimizer) -> None:
        if not self._follows:  # Setting a module's attribute is slow.
            self._follows = True
        self._check_unscaled_once()
        if is_in_a_backward_pass():
            raise InputError(
                f"TBE {self.name!r} has its gradients only when backward() ends, and a hook steps it before; "
                'give it update="backward"'
            )
        if not self._watch.has_stepped and self._has_waiting():
            self._watch.note_holder(optimizer, self._stand_in)
        self._step(_unscaling(optimizer))
        if isinstance(optimizer, torch.optim.SparseAdam):  # It refuses a dense gradient.
            self._stand_in.grad = None

    def _check_unscaled_once(self) -> None:
        if self._follows and self._was_unscaled_by_hand:
            self._was_unscaled_by_hand = False
            raise InputError(
                f"the gradients of TBE {self.name!r} were unscaled twice, since another optimizer has its "
                "parameters() too; give the scaler only that one, which also steps the rows"
            )

    def _step(self, factor: float) -> None:
        if self._shows_stand_in and self._lacks_a_vote() and callers.is_stepped_by_a_scaler():
            raise InputError(
                f"TBE {self.name!r} has other rows on each rank, so an overflow in them would part the ranks' dense "
                f"weights; pass it grad_scaler=scaler, and {_VOTE}"
            )
        if self._life.waiting.step_is_open or self._has_waiting():
            terms = self._terms()
            self._take_step(terms._replace(kept=terms.kept * factor))

    def _take_step(self, terms: Terms) -> None:
        self._life.waiting.step_is_open, self.optimizer._opt_called = False, True
        if self._shows_stand_in and self.grad_scaler is None:
            vars(self)["_scale_seen"] = callers.scale_of_the_step()  # Setting a module's attribute is slow.
        is_told = self._follows or self.grad_scaler is not None or hasattr(self.optimizer, "found_inf")
        self._watch.note_step(as_they_were=terms.kept == 1 and not is_told)
        with self._access():
            self._life.rescale_waiting(terms.kept)
            settings = self.optimizer.hyperparameters(self._method, terms.lr)
            self._life.apply_waiting(settings, self.sum_over_blocks)
            self._life.repay(self.sum_over_blocks)
        if (gradient := self._stand_in.grad) is not None:
            gradient.zero_()  # Another optimizer then leaves the stand-in at 0.


def _unscaling(optimizer: Optimizer) -> float:
    """What is left to do for a `GradScaler` that called this optimizer, as a factor. 0 skips the step."""
    scale = getattr(optimizer, "grad_scale", None)
    return 0.0 if getattr(optimizer, "found_inf", False) else 1.0 if scale is None else 1 / float(scale)
