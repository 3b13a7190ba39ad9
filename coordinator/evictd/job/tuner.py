"""Learning from the tables' miss curves where a byte saves most misses, and moving shares there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evictd.config import Config, TableConfig
from evictd.job.catalog import Catalog, Table
from evictd.job.journal import Journal
from evictd.job.splitting import Curves, Floats, fit
from evictd_core.division import Counts
from evictd_core.rule import Rule, TableRule
from evictd_core.summaries import MAX_BANDS
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

LONGEST_MEMORY, SHORTEST_MEMORY = 8.0, 0.1
"""Evidence loses half its weight each time that missed rows add up to so many targets: the first for small
tables, whose samples are small, and down to the second for large ones. Counting in misses, not seconds, suits
any speed of training, and forgets fastest when the split has become wrong."""
SMALL_TABLE = 1024
"""The rows at which the memory is half of the longest."""
LARGEST_MOVE = 0.1
"""The fraction of the target that may change hands at once."""
LEAST_SAVING = 0.01
"""The fraction of misses that the best split must promise to save. Less is noise, and moving has its own cost."""
DEFAULT_FLOOR = 0.02
"""The fraction of an even share that a table keeps, on top of its fixed bytes."""
_KEPT = 0.9
"""The part of its share that a table can count on."""


class SplitInputs(NamedTuple):
    config: Config
    catalog: Catalog
    rule: Rule
    ids: Mapping[str, int]
    shards_present: Counts


@dataclass
class _Evidence:
    """A table's curves, summed over its shards and over time."""

    rows: Floats = field(default_factory=lambda: np.zeros(MAX_BANDS))
    hits: Floats = field(default_factory=lambda: np.zeros(MAX_BANDS))
    steps: float = 0.0
    misses: float = 0.0


class Tuner:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._evidence: dict[str, _Evidence] = {}
        self._missed_bytes = 0
        self._brought: Counts = np.zeros(0, np.int64)
        self._learned: dict[str, float] = {}
        """Fractions of the target. Empty until shares have first moved."""
        self._last_advised: Floats = np.zeros(0)
        self.has_news = False
        self.advice: dict[str, operator.Advice] = {}
        self.saving_from_more_memory: float | None = None
        self.saving_from_advice: float | None = None

    def note_brought(self, ids: Counts) -> None:
        """The IDs in each table when a rank is first seen."""
        self._brought = ids

    def note(self, table: Table, stats: pb.TableStats) -> None:
        curve = stats.miss_curve
        if curve.steps:
            evidence = self._evidence.get(table.name) or self._evidence.setdefault(table.name, _Evidence())
            evidence.rows[: len(curve.rows)] += curve.rows[:]
            evidence.hits[: len(curve.hits)] += curve.hits[:]
            evidence.steps += curve.steps
            evidence.misses += stats.misses
            self._missed_bytes += stats.misses * table.size.row_bytes
            self.has_news = True

    def weights(self, inputs: SplitInputs) -> dict[str, int]:
        """The adaptive shares, in bytes."""
        tables = [table for table in inputs.rule.tables.values() if table.evictable]
        if not tables:
            return {}
        shares = inputs.rule.shares(inputs.ids)
        total = max(sum(shares[table.name] for table in tables), len(tables))
        start = np.array([table.trigger_count or 1 for table in tables], np.float64)
        start /= start.sum()
        if self._learned:
            wanted = np.array(
                [self._learned.get(table.name, part) for table, part in zip(tables, start, strict=True)]
            )
        else:
            # Rows that workers arrive with stand for what an earlier daemon had learned; do not evict that.
            columns = (inputs.catalog.by_name[table.name].column for table in tables)
            brought = [self._brought[column] if column < len(self._brought) else 0 for column in columns]
            held = np.array(
                [ids * table.row_bytes for ids, table in zip(brought, tables, strict=True)], np.float64
            )
            wanted = held + start * max(0, total - held.sum())
        split = fit(wanted, total, *_bounds(tables, total, inputs.config))
        return {table.name: max(1, round(share)) for table, share in zip(tables, split.tolist(), strict=True)}

    def tune(self, inputs: SplitInputs, now: float, *, may_move: bool) -> bool:
        """Renew the advice, and take a step towards it. Returns whether shares moved."""
        self.has_news = False
        all_shares = inputs.rule.shares(inputs.ids)
        tables = [t for t in inputs.rule.tables.values() if t.evictable and t.name in self._evidence]
        names = [table.name for table in tables]
        shares = np.array([all_shares[name] for name in names], np.float64)
        if (total := float(shares.sum())) <= 0:
            return False
        importance = np.array([_settings(name, inputs.config).importance for name in names])
        misses = max(1e-9, float(importance @ [self._evidence[name].misses for name in names]))
        curves = self._curves(tables, importance, inputs)
        self._forget(total, rows_each=total / sum(table.row_bytes for table in tables))

        best = curves.best_split(total, *_bounds(tables, total, inputs.config))
        hits = curves.at(shares)
        # A tenth is a narrow window on a sampled curve, so take the slope over three.
        more = np.minimum((curves.at(1.3 * shares) - hits) / 3 / misses, 1)
        saving = min(max(float((curves.at(best) - hits).sum()) / misses, 0), 1)
        values = more / np.maximum(shares, 1) * total / max(more.sum(), 1e-9)
        self.saving_from_more_memory, self.saving_from_advice = min(float(more.sum()), 1), saving
        self.advice = {
            name: operator.Advice(share=round(share), saving_from_more_memory=gain, byte_value=value)
            for name, share, gain, value in zip(
                names, best.tolist(), more.tolist(), values.tolist(), strict=True
            )
        }

        distance = _distance(best, shares)
        if saving < LEAST_SAVING or distance == 0:
            return False
        if may_move:
            after = shares + (best - shares) * min(1, LARGEST_MOVE / distance)
            evictable = {name: float(all_shares[name]) for name in inputs.rule.weights}
            evictable.update(zip(names, after.tolist(), strict=True))
            whole = sum(evictable.values())
            self._learned = {name: share / whole for name, share in evictable.items()}
        elif len(self._last_advised) != len(best) or _distance(best, self._last_advised) > LARGEST_MOVE:
            after = self._last_advised = best
        else:
            return False
        taker, giver = names[(best - shares).argmax()], names[(best - shares).argmin()]
        cause = f"bytes save more in {taker} than in {giver}; the best split has {saving:.1%} fewer misses"
        change = operator.ShareChange(time=self._journal.epoch + now, applied=may_move, cause=cause)
        change.saving_from_more_memory = self.saving_from_more_memory
        for name, old, new in zip(names, shares.tolist(), after.tolist(), strict=True):
            if round(new) != old:
                change.moves[name].before, change.moves[name].after = round(old), round(new)
        self._journal.shares_changed(change)
        return may_move

    def _curves(self, tables: list[TableRule], importance: Floats, inputs: SplitInputs) -> Curves:
        shares, hits = np.zeros((2, len(tables), MAX_BANDS + 1))
        for number, table in enumerate(tables):
            evidence = self._evidence[table.name]
            shards = inputs.shards_present[inputs.catalog.by_name[table.name].column]
            shares[number, 1:] = evidence.rows.cumsum() * (
                shards * table.row_bytes / max(evidence.steps, 1e-9)
            )
            shares[number] += table.fixed_bytes
            hits[number, 1:] = evidence.hits.cumsum()
        return Curves(shares / _KEPT, hits * importance[:, None])

    def _forget(self, total: float, rows_each: float) -> None:
        memory = max(LONGEST_MEMORY / (1 + rows_each / SMALL_TABLE), SHORTEST_MEMORY)
        kept, self._missed_bytes = 0.5 ** min(self._missed_bytes / (memory * total), 1), 0
        for evidence in self._evidence.values():
            evidence.rows *= kept
            evidence.hits *= kept
            evidence.steps *= kept
            evidence.misses *= kept


def _settings(name: str, config: Config) -> TableConfig:
    return config.table(name) or TableConfig()


def _bounds(tables: list[TableRule], total: float, config: Config) -> tuple[Floats, Floats]:
    floors, caps = np.zeros((2, len(tables)))
    for number, table in enumerate(tables):
        settings = _settings(table.name, config)
        caps[number] = settings.max_share or total
        floor = settings.min_share or table.bytes(1) / _KEPT + DEFAULT_FLOOR * total / len(tables)
        floors[number] = min(floor, caps[number])
    return floors, caps


def _distance(split: Floats, other: Floats) -> float:
    """The fraction of the whole that must change hands to turn one into the other."""
    return float(np.abs(split / split.sum() - other / other.sum()).sum() / 2)
