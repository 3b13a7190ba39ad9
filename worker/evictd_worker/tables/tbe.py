"""The trainable group of dynamic tables."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables.budgeted import Budgeted
from evictd_worker.tables.callers import is_called_from
from evictd_worker.tables.cautions import warn
from evictd_worker.tables.config import Table, check_choice, check_integer, check_number
from evictd_worker.tables.gradients.backward import LookUp, Lookup, is_in_a_backward_pass
from evictd_worker.tables.gradients.sample_weights import Sensitivities
from evictd_worker.tables.gradients.stepping import Gauge
from evictd_worker.tables.inputs import Input, Request, forms, integers
from evictd_worker.tables.lifecycle import Lifecycle
from evictd_worker.tables.lookup.bags import Bags
from evictd_worker.tables.lookup.distinct import Batch
from evictd_worker.tables.lookup.outputs import make_outputs
from evictd_worker.tables.native.jit import Floats, Ints
from evictd_worker.tables.native.parts import by_table, one_part
from evictd_worker.tables.optimizers import DecayMode, FusedOptimizer, Method
from evictd_worker.tables.saving import snapshots
from evictd_worker.tables.saving.exports import Exporter
from evictd_worker.tables.saving.frames import Tensors
from evictd_worker.tables.saving.pieces import Contents
from evictd_worker.tables.saving.state_dicts import STAND_IN
from evictd_worker.tables.spill.settings import Spill, SpillTo, as_settings
from evictd_worker.tables.storage import ABSENT
from evictd_worker.tables.tracing import untraced
from evictd_worker.tables.training import Update


class DynamicTBE(Budgeted):
    """Embedding tables that grow with the IDs they see, and give memory back when they are evicted from.

    In training a forward admits new IDs, and `backward()` updates rows. In `eval()` nothing changes.

    Args:
        name: The same on every rank.
        tables: The tables, whose dims, dtypes and policies may differ.
        optimizer: "sgd", "adagrad", "rowwise_adagrad" or "adam". They equal torch's for each row, which steps only
            when it has a gradient. The row-wise one is FBGEMM's, on the mean square of the row's gradient.
        lr: The first learning rate. Give `self.optimizer` to a scheduler to change it.
        eps: Added to the denominator by the adaptive optimizers.
        betas: Adam's decay rates.
        weight_decay: Applied to a row when it is updated.
        weight_decay_mode: "decoupled" shrinks the row by `lr` × that; "l2" adds that much of it to its gradient.
        max_gradient: Each element of the outputs' gradients is clipped to within this of 0.
        update: With "step", gradients wait and add up until `self.optimizer` steps, or one that has `parameters()`.
            They follow their IDs through eviction, and are not in checkpoints. If any is not finite, all are dropped.
        seed: A new row's weights depend only on this, the table's name and the ID.
        grad_scaler: The scaler of the loss, if any. Gradients are unscaled, and dropped if they overflowed.
            Under the default `update`, dense weights still take that step if their own gradients are finite.
        clock: The time in seconds, for `ttl_seconds`. Read once for each training forward.
        spill: A folder on a local disk, or a `Spill`. Evicted rows go there, and come back when they are looked up.
    """

    _spill: Spill | None = None

    def __init__(
        self,
        name: str,
        tables: Iterable[Table],
        *,
        optimizer: Method = "rowwise_adagrad",
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        weight_decay_mode: DecayMode = "decoupled",
        max_gradient: float | None = None,
        update: Update = "backward",
        seed: int = 0,
        grad_scaler: torch.amp.GradScaler | None = None,
        clock: Callable[[], float] = time.time,
        spill: SpillTo = None,
    ) -> None:
        super().__init__(name, tables)
        check_integer(owner := f"TBE {name!r}", "seed", seed, 0, 2**64 - 1)
        check_choice(owner, "update", update, get_args(Update))
        if max_gradient is not None:
            check_number(owner, "max_gradient", max_gradient, zero=False)
        self.optimizer = FusedOptimizer(owner, optimizer, lr, eps, betas, weight_decay, weight_decay_mode)
        self._update_at, self._max_gradient = update, max_gradient and float(max_gradient)
        if update == "step":
            self.register_parameter(
                STAND_IN, torch.nn.Parameter(torch.zeros(Gauge.SIZE, dtype=torch.float32))
            )
        self.grad_scaler, self.clock = grad_scaler, clock
        self._method, self._seed, self._spill = optimizer, int(seed), as_settings(spill)
        self._start_empty()

    def _start_empty(self) -> None:
        self._life = Lifecycle(list(self._tables.values()), self._seed, self._method, self._spill)
        self._store = self._life.store
        self._exporter = Exporter(self._life.spill)
        self._store.on_leave.append(self._exporter.note_leaving)
        self._gate = None
        self._start_training()

    def _reseed(self, seed: int) -> None:
        """Another seed empties the tables."""
        if seed != self._seed:
            gate, before, self._seed = self._gate, self._life, seed
            self._start_empty()
            self._gate, self._life.swaps = gate, before.swaps
            self._life.policies.formulas[:] = before.policies.formulas

    def _access(self) -> AbstractContextManager[object]:
        return self._guard.hold(self._life.has_rows)

    # Lookups.

    def observe(self, inputs: Mapping[str, Input]) -> None:
        """Do a training forward's admission, scoring and counting, and nothing else.

        New rows count in `nbytes`, but their weights take no memory until something reads the table.
        """
        request = self._with_all_copies(forms.by_name(self._router, inputs)[1])
        with self._access():
            self._life.repay(self.sum_over_blocks, self._count_as_use(self._bags(request)))

    @untraced
    def prefetch(
        self,
        inputs: Mapping[str, Input] | Tensor,
        offsets: Tensor | None = None,
        *,
        features: Sequence[str] | None = None,
    ) -> None:
        """Start reading the spilled rows of a batch that is to come, given as to `forward` or to `jagged`.

        It returns at once, and changes no result.
        """
        if isinstance(inputs, Tensor) != (offsets is not None):
            raise InputError(
                f"TBE {self.name!r}: prefetch takes a dict of features, or values and their offsets"
            )
        if not isinstance(inputs, Tensor):
            self._prefetch(lambda: forms.by_name(self._router, inputs)[1])
        elif offsets is not None:
            self._prefetch(lambda: forms.jagged(self._router, inputs, offsets, None, features, pooled=True))

    def _prefetch(self, make_request: Callable[[], Request]) -> None:
        if (tier := self._life.spill) and not self._guard.is_inherited:
            bags = self._bags(make_request())
            tier.prefetch(bags.tables, bags.ids)

    def _answer(self, request: Request) -> Sequence[Tensor]:
        self._note_lookup(request, learns=(learns := self._learns))
        if learns:
            # A lookup in a backward pass is one that activation checkpointing repeats.
            request.touch = request.touch and not is_in_a_backward_pass()
            request = self._with_all_copies(request)
        with self._access():
            bags = self._bags(request)
            batch = self._find_to_train(request, bags) if learns else None
            if batch and not request.is_early:
                outputs = self._pool(request, bags, batch, batch.rows_of_lookups())
                self._life.repay(self.sum_over_blocks, batch)
                return outputs
            with self._life.find(bags.tables, bags.ids) as rows:
                return self._pool(request, bags, batch, rows)

    def _pool(self, request: Request, bags: Bags, batch: Batch | None, rows: Ints) -> Sequence[Tensor]:
        life, store = self._life, self._store
        newcomers = life.newcomers(bags.ids) if request.is_early else None
        pool = partial(make_outputs, store, request, bags, rows, newcomers)
        if not (torch.is_grad_enabled() and request.shapes and (batch or request.learned)):
            return pool()
        learning = None
        if request.learned:
            learning = Sensitivities(store, request, bags, rows, life.dims, life.means, newcomers)
        deliver = partial(self._inbox.put, apply=self._update)
        inputs = self._stand_in if batch else self._anchor, *request.learned
        outputs: Sequence[Tensor] = LookUp.apply(
            Lookup(request, bags, batch, learning), pool, deliver, *inputs
        )  # type: ignore[no-untyped-call]
        return outputs

    def _find_to_train(self, request: Request, bags: Bags) -> Batch:
        if request.touch and not request.is_early:
            return self._count_as_use(bags)
        return self._life.peek(bags.tables, bags.ids, restoring=not request.is_early)

    def _count_as_use(self, bags: Bags) -> Batch:
        now, begins = float(self.clock()), self._begins_a_step()
        return self._life.step(bags.tables, bags.ids, now, self._ask_gate, begins=begins)

    def _with_all_copies(self, request: Request) -> Request:
        """What this rank must look up in a training step, given its own request."""
        return request

    # Rows by ID.

    def set_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        """Set what rows are worth under `policy="score"`. An ID given twice takes its highest score.

        IDs without a row are passed over. A new row's score is 0.
        """
        self._give_scores(*self._checked_scores(table, ids, scores), add=False)

    def add_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        """Like `set_scores`, but add to the rows' scores, once for each time that an ID is given."""
        self._give_scores(*self._checked_scores(table, ids, scores), add=True)

    def _checked_scores(self, table: str, ids: Tensor, scores: Tensor) -> tuple[Ints, Ints, Floats]:
        number, definition = self._number(table), self._tables[table]
        if definition.policy != "score":
            raise InputError(f"table {table!r} has policy {definition.policy!r}; giving scores needs 'score'")
        flat = integers("ids", ids)
        values = snapshots.check_tensor(table, "scores", scores, snapshots.FLOATS, (len(flat),))
        return np.full(len(flat), number), flat, values.float().numpy()

    def _give_scores(self, tables: Ints, ids: Ints, scores: Floats, *, add: bool) -> None:
        """Each ID comes with the number of its table."""
        if len(wrong := tables[~np.isfinite(scores)]):
            raise InputError(f"table {self._life.names[wrong[0]]!r}: scores must be finite")
        parts, order = by_table(tables)
        with self._access():
            rows = self._life.peek(parts, ids[order]).rows_of_lookups()
            self._life.policies.give_scores(parts, rows, scores[order], add=add)
            self._life.repay(self.sum_over_blocks)

    def read(self, table: str, ids: Tensor | None = None) -> Tensors:
        """Copies of rows, spilled too, all by default: "ids", "weights", "optimizer_state", "scores", "last_seen"."""
        number, wanted = self._number(table), None if ids is None else integers("ids", ids)
        with self._access():
            if wanted is not None:
                return snapshots.read_some(self._life, number, wanted)
            rows = snapshots.read_all(self._life, number)
        return {key: rows[key] for key in snapshots.ROW_KEYS}

    def insert(
        self,
        table: str,
        ids: Tensor,
        weights: Tensor,
        optimizer_state: Tensor | None = None,
        scores: Tensor | None = None,
        last_seen: Tensor | None = None,
    ) -> Tensor:
        """Add or replace rows, such as those from `read`. Returns the IDs that an agent had no room for.

        What is left out is as in a new row that was looked up once, just now.
        """
        life, number = self._life, self._number(table)
        given = dict(zip(snapshots.ROW_KEYS, (ids, weights, optimizer_state, scores, last_seen), strict=True))
        with self._access():
            rows = snapshots.check_rows(self._store, number, given, int(life.steps[number]))
            wanted = rows["ids"].numpy()
            new = np.flatnonzero(self._store.find(one_part(number, len(wanted)), wanted) == ABSENT)
            admitted, parts = np.ones(len(wanted), np.bool_), one_part(number, len(new))
            if (allowed := life.find_room(parts, self._ask_gate)) is not None:
                merits = rows["scores"].numpy()[new] if "scores" in rows else np.zeros(len(new))
                admitted[new] = life.ration(parts, wanted[new], merits, allowed)
                rows = {key: value[torch.from_numpy(admitted)] for key, value in rows.items()}
            snapshots.write_rows(life, number, rows)
            self._rows_loaded(None)
            life.repay(self.sum_over_blocks)
            return torch.from_numpy(wanted[~admitted])

    # Checkpoints and exports.

    def snapshot(self, table: str) -> Tensors:
        """All that a table holds: what `read` gives, and "step", "clock_marks", "ghosts" and "sketch".

        If some of its rows are on the disk, "spilled" has a flag for each row.
        """
        with self._access():
            return snapshots.take(self._life, self._number(table))

    def restore(self, tables: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Replace the named tables with snapshots: all of them, or none if one is refused.

        Rows may be split or merged between snapshots. "clock_marks", "ghosts", "sketch" and "spilled" may be left out.
        """
        checked = {name: snapshots.check(self._store, self._number(name), tables[name]) for name in tables}
        with self._access():
            for name, snapshot in checked.items():
                snapshots.restore(self._life, self._numbers[name], snapshot)
            self._rows_loaded(None)

    def export(self, *, full: bool = False) -> Tensors:
        """The rows changed and the IDs evicted since the last export, for `ServingTBE.apply_export`.

        The first export, and the first after a checkpoint was loaded, are full. It is a copy in memory. Changes are
        tracked for three followers, which are this method and the folders of `save_export`; more get full copies.
        """
        with self._access():
            return self._exporter.export(self.name, self._store, full=full)

    def _rows_loaded(self, facts: Mapping[str, Any] | None) -> None:
        if padding := self._padding:  # A static table has a row for it.
            self._life.drop(np.flatnonzero(padding.applies), padding.ids[padding.applies])

    def _contents(self) -> Contents:
        return Contents(self._store, self._life, self._method, self._seed)

    def _default_placement(self) -> Placement:
        rank, world = rank_and_world()
        return Placement(shard=rank, shards=world)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the rows, but no agent and no running totals."""
        if is_called_from("AveragedModel.__init__"):
            warn(
                f"an AveragedModel's copy of TBE {self.name!r} follows no rows; "
                "load the TBE's state_dict() into it before you use it"
            )
        with self._access():
            state = super().__getstate__() | {
                "_snapshots": {name: self.snapshot(name) for name in self._tables}
            }
        return {
            key: state[key]
            for key in state.keys() - {"_life", "_inbox", "_gauge", "_anchor", "_watch", "_exporter", "_gate"}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = state.pop("_snapshots")
        super().__setstate__(state)
        self._start_empty()
        self.restore(tables)
