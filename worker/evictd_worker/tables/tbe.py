"""The trainable group of dynamic tables."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.summaries import MissCurve
from evictd_core.tables import TableSpec, TableStats
from evictd_worker.stores import Gate
from evictd_worker.tables import snapshots
from evictd_worker.tables.backward import Arrival, Inbox, LookUp, Lookup, any_overflow, update_rows
from evictd_worker.tables.base import TableGroup
from evictd_worker.tables.config import Table, check_integer
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.inputs import Call, Feature, Input, integers
from evictd_worker.tables.jit import Array
from evictd_worker.tables.ledger import Batch, Ledger, SumOverBlocks
from evictd_worker.tables.memory import trim_heap
from evictd_worker.tables.optimizers import FusedOptimizer, Method, Rule, state_width
from evictd_worker.tables.sealing import HEADER, check_same, seal, unseal
from evictd_worker.tables.serving import Exporter
from evictd_worker.tables.snapshots import Tensors

_KIND = "checkpoint"
_LARGE_EVICTION = 1 << 18
"""From this many rows up, an eviction's scratch arrays are too large to leave with the allocator."""


class DynamicTBE(TableGroup):
    """Embedding tables that grow with the IDs they see, and give memory back when they are evicted from.

    In training a forward admits new IDs, and `backward()` updates rows. In `eval()` nothing changes.

    Args:
        name: The same on every rank.
        tables: The tables, whose dims, dtypes and policies may differ.
        optimizer: "sgd", "adagrad", "rowwise_adagrad" or "adam".
        lr: The first learning rate. Give `self.optimizer` to a scheduler to change it.
        eps: Added to the denominator by the adaptive optimizers.
        betas: Adam's decay rates.
        seed: A new row's weights depend only on this, the table's name and the ID.
        grad_scaler: The scaler of the loss, if any. Gradients are unscaled, and dropped if they overflowed.
        clock: The time in seconds, for `ttl_seconds`. Read once for each training forward.
    """

    sum_over_blocks: SumOverBlocks | None = None
    """Set it to make column shards act as one table: in L2 norms, row-wise Adagrad and loss scaling."""

    def __init__(
        self,
        name: str,
        tables: Iterable[Table],
        *,
        optimizer: Method = "rowwise_adagrad",
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        seed: int = 0,
        grad_scaler: torch.amp.GradScaler | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(name, tables)
        check_integer(f"TBE {name!r}", "seed", seed, 0, 2**64 - 1)
        self.optimizer = FusedOptimizer(f"TBE {name!r}", optimizer, lr, eps, betas)
        self.grad_scaler, self.clock = grad_scaler, clock
        self._method, self._seed = optimizer, int(seed)
        self._start_empty()

    def _start_empty(self) -> None:
        self._ledgers = {
            name: Ledger(table, self._seed, state_width(self._method, table.dim))
            for name, table in self._tables.items()
        }
        self._rows = {name: ledger.rows for name, ledger in self._ledgers.items()}
        self._inbox, self._exporter = Inbox(), Exporter()
        self._gate: Gate | None = None

    # What the agent uses.

    @property
    def nbytes(self) -> int:
        """The bytes that count against the budget: weights, optimizer state, scores, index and sketches."""
        counts = self.counts()
        return sum(spec.fixed_bytes + counts[spec.name] * spec.row_bytes for spec in self.table_specs())

    def table_specs(self) -> list[TableSpec]:
        return [ledger.spec for ledger in self._ledgers.values()]

    def stats(self) -> dict[str, TableStats]:
        return {name: ledger.stats() for name, ledger in self._ledgers.items()}

    def miss_curves(self) -> dict[str, MissCurve]:
        with self._access():
            curves = {name: own.tracker.take_curve(len(own.rows)) for name, own in self._ledgers.items()}
        return {name: curve for name, curve in curves.items() if curve}

    def score_quantiles(self) -> dict[str, list[float]]:
        with self._access():
            scores = {
                name: own.tracker.scores(own.rows.records, own.step) for name, own in self._ledgers.items()
            }
        return {name: quantiles for name, quantiles in scores.items() if quantiles}

    def set_gate(self, gate: Gate | None) -> None:
        self._gate = gate

    def evict(self, keep: Mapping[str, int]) -> dict[str, int]:
        """Trim each named table to that many rows, and return how many each lost.

        Pinned IDs, and tables that are not evictable, stay. It is safe between a forward and its backward.
        """
        for name, count in keep.items():
            check_integer(f"table {self._known(name)!r}", "the count to keep", count, 0)
        with self._access():
            named = ((name, ledger) for name, ledger in self._ledgers.items() if name in keep)
            freed = {name: ledger.evict(int(keep[name]), self.sum_over_blocks) for name, ledger in named}
        if any(count >= _LARGE_EVICTION for count in freed.values()):
            trim_heap()
        return freed

    # Lookups.

    def observe(self, inputs: Mapping[str, Input]) -> None:
        """Do a training forward's admission, scoring and counting, and nothing else.

        New rows count in `nbytes`, but their weights take no memory until something reads the table.
        """
        _, call = self._router.by_name(inputs)
        with self._access():
            self._take_step(call)

    def _take_step(self, call: Call) -> dict[str, Batch]:
        now = float(self.clock())
        for ledger in self._ledgers.values():
            ledger.tick(now)
        parts: dict[str, list[Array]] = {}
        for feature in call.features:
            parts.setdefault(feature.table, []).append(feature.ids)

        batches: dict[str, Batch] = {}
        for name, ids in parts.items():
            batches[name] = self._ledgers[name].look_up(ids[0] if len(ids) == 1 else np.concatenate(ids))
        allowed = self._ask_gate({name: len(batch.wanted.ids) for name, batch in batches.items()})
        for name, batch in batches.items():
            ledger = self._ledgers[name]
            ledger.admit(batch, allowed.get(name, 0))
            ledger.tracker.note(batch.ids, batch.counts, batch.rows, ledger.rows.records)
        return batches

    def _ask_gate(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        wanted = {name: wanted[name] for name in self._tables if wanted.get(name)}
        return self._gate.admit(wanted) if self._gate is not None and wanted else wanted

    def _look_up(self, call: Call) -> Sequence[Tensor]:
        if self.training:
            lookup = Lookup.of(call, self._take_step(call))
            found = lookup.rows()
        else:
            lookup, found = Lookup(call, {}, []), self._find(call)
        if not (torch.is_grad_enabled() and call.features and (self.training or call.learned)):
            return self._pool(call, found)
        for feature, rows in zip(call.features, found, strict=True):
            if feature.learned is not None:
                lookup.sensitivities.append((feature, self._sensitivity(feature, rows)))
        deliver = partial(self._inbox.put, apply=self._update)
        pool = partial(self._pool, call, found)
        inputs = self.optimizer.anchor, *call.learned
        outputs: Sequence[Tensor] = LookUp.apply(lookup, pool, deliver, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def _sensitivity(self, feature: Feature, rows: Array) -> Tensor:
        """What each ID adds to its bag at a weight of 1. Kept, since its row may be gone by the backward."""
        table, lengths = self._tables[feature.table], np.diff(feature.offsets)
        shares = 1 / np.repeat(lengths, lengths) if table.pooling == "mean" else np.empty(0)
        alone = Feature(table.name, feature.ids, np.empty(0, np.int64), shares.astype(np.float32), 0)
        return self._pool(Call([alone], [(len(rows), table.dim)], [], []), [rows])[0]

    def _update(self, arrivals: Sequence[Arrival]) -> None:
        scaler = self.grad_scaler if self.grad_scaler and self.grad_scaler.is_enabled() else None
        overflowed = scaler is not None and any_overflow(self._ledgers, arrivals, self.sum_over_blocks)
        self.optimizer.note_update(overflowed=overflowed)
        if not overflowed:
            rule = Rule(self._method, *self.optimizer.settings(), 1 / scaler.get_scale() if scaler else 1.0)
            with self._access():
                update_rows(self._ledgers, arrivals, rule, self.sum_over_blocks)

    # Rows by ID.

    def set_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        """Set what rows are worth under `policy="score"`. An ID given twice takes its highest score.

        IDs without a row are passed over. A new row's score is 0.
        """
        with self._access():
            own, rows, values = self._scored_rows(table, ids, scores)
            own[rows] = values
            np.maximum.at(own, rows, values)

    def add_scores(self, table: str, ids: Tensor, scores: Tensor) -> None:
        """Like `set_scores`, but add to the rows' scores, once for each time that an ID is given."""
        with self._access(), np.errstate(over="ignore"):
            own, rows, values = self._scored_rows(table, ids, scores)
            np.add.at(own, rows, values)
            own[rows] = np.nan_to_num(own[rows])

    def _scored_rows(self, table: str, ids: Tensor, scores: Tensor) -> tuple[Array, Array, Array]:
        """All of a table's scores, the rows of those IDs that have one, and the scores given for them."""
        ledger = self._ledgers[self._known(table)]
        if ledger.table.policy != "score":
            raise InputError(
                f"table {table!r} has policy {ledger.table.policy!r}; giving scores needs 'score'"
            )
        rows = ledger.rows.find(integers("ids", ids))
        values = snapshots.check_scores(ledger, scores, len(rows)).numpy()
        return ledger.rows.records["score"], rows[rows != ABSENT], values[rows != ABSENT]

    def read(self, table: str, ids: Tensor | None = None) -> Tensors:
        """Copies of rows, all by default: "ids", "weights", "optimizer_state", "scores", "last_seen"."""
        ledger = self._ledgers[self._known(table)]
        with self._access():
            if ids is None:
                return snapshots.read_rows(ledger, snapshots.rows_by_id(ledger))
            return snapshots.read_rows(ledger, snapshots.find_all(ledger, integers("ids", ids)))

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
        ledger = self._ledgers[self._known(table)]
        given = dict(zip(snapshots.ROW_KEYS, (ids, weights, optimizer_state, scores, last_seen), strict=True))
        with self._access():
            rows = snapshots.check_rows(ledger, given, ledger.step)
            wanted = rows["ids"].numpy()
            admitted = ledger.rows.find(wanted) != ABSENT
            new = np.flatnonzero(~admitted)
            allowed = self._ask_gate({table: len(new)}).get(table, 0)
            merits = rows["scores"].numpy()[new] if "scores" in rows else np.zeros(len(new))
            admitted[new] = ledger.ration(wanted[new], merits, allowed)
            if not admitted.all():
                rows = {key: value[torch.from_numpy(admitted)] for key, value in rows.items()}
            snapshots.write_rows(ledger, rows)
            return torch.from_numpy(wanted[~admitted])

    # Checkpoints and exports.

    def snapshot(self, table: str) -> Tensors:
        """All that a table holds: what `read` gives, and "step", "clock_marks", "ghosts" and "sketch"."""
        with self._access():
            return snapshots.take(self._ledgers[self._known(table)])

    def restore(self, tables: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Replace the named tables with snapshots: all of them, or none if one is refused.

        Rows may be split or merged between snapshots. "clock_marks", "ghosts" and "sketch" may be left out.
        """
        checked = {name: snapshots.check(self._ledgers[self._known(name)], tables[name]) for name in tables}
        with self._access():
            for name, snapshot in checked.items():
                snapshots.restore(self._ledgers[name], snapshot)

    def export(self, *, full: bool = False) -> Tensors:
        """The rows changed and the IDs evicted since the last export, for `ServingTBE.apply_export`.

        The first export, and the first after a checkpoint was loaded, are full.
        """
        with self._access():
            return self._exporter.export(self.name, self._rows, full=full)

    def _identity(self) -> dict[str, object]:
        """What a checkpoint must agree on, since its numbers would otherwise mean something else."""
        identity: dict[str, object] = {"the optimizer": self._method, "the tables": sorted(self._tables)}
        for name, table in self._tables.items():
            identity[f"the dim of {name!r}"] = table.dim
            identity[f"the dtype of {name!r}"] = str(table.dtype)
            identity[f"the columns of {name!r}"] = None if table.columns is None else list(table.columns)
            identity[f"the source of the scores of {name!r}"] = (
                "the trainer" if table.policy == "score" else "lookups"
            )
        return identity

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        with self._access():
            tables = {name: self.snapshot(name) for name in self._tables}
        sealed = seal(_KIND, {"identity": self._identity(), "seed": self._seed}, tables)
        destination.update({prefix + key: value for key, value in sealed.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *reports: Any,
    ) -> None:
        keys = {key for key in state_dict if key == prefix + HEADER or key.startswith(prefix + "tables.")}
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *reports)
        if keys:
            self._load({key.removeprefix(prefix): state_dict[key] for key in keys})
        else:
            missing_keys.append(prefix + HEADER)

    def _load(self, own: Mapping[str, object]) -> None:
        facts, tables = unseal(_KIND, own)
        for what, value in self._identity().items():
            check_same(_KIND, what, facts["identity"].get(what), value)
        check_same(_KIND, "the seed", facts["seed"], self._seed)
        known = {HEADER, *(f"tables.{name}.{key}" for name in tables for key in tables[name])}
        if unknown := own.keys() - known:
            raise InputError(f"the checkpoint does not match: TBE {self.name!r} has no {min(unknown)!r}")
        self.restore(tables)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the rows, but no agent and no running totals."""
        with self._access():
            state = super().__getstate__() | {
                "_snapshots": {name: self.snapshot(name) for name in self._tables}
            }
        return {key: state[key] for key in state.keys() - {"_ledgers", "_inbox", "_exporter", "_gate"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = state.pop("_snapshots")
        super().__setstate__(state)
        self._start_empty()
        self.restore(tables)
