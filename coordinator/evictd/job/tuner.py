"""Learning from the tables' miss curves where a byte saves most misses or loss, and moving shares there."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from evictd.config import Config, TableConfig
from evictd.job.catalog import Catalog, JobTable
from evictd.job.evidence import Evidence, Rounds
from evictd.job.journal import Journal
from evictd.job.splitting import Doubt, Floats, SampledCurves, fit
from evictd_core.division import Counts
from evictd_core.rule import Rule, TableRule, kept_percent
from evictd_core.summaries import MAX_BANDS
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator

LONGEST_MEMORY, SHORTEST_MEMORY = 8.0, 0.3
"""Recent evidence loses half its weight each time that missed rows add up to so many targets: the first for small
tables, whose samples are small, and down to the second for large ones. Counting in misses, not seconds, suits
any speed of training, and forgets fastest when the split has become wrong."""
SMALL_TABLE = 1024
"""The rows at which the memory is half of the longest."""
LASTING_MEMORY, LASTING_ROUNDS = 4.0, 10
"""The least memory of lasting evidence, in targets and in rounds."""
LARGEST_MOVE = 0.1
"""The fraction of the target that may change hands in a round."""
ROUND_TURNOVER = 0.25
"""A round ends early once missed rows add up to this part of the target. One that took longer may move more."""
_FEWEST_STEPS, _MOST_STEPS = 4, 2**20
LEAST_SAVING = 0.01
"""The fraction of misses that the best split must promise to save. Less is noise, and moving has its own cost."""
LEAST_SURE_SAVING = 0.002
"""What must be left of that when all doubts are taken off."""
TO_START = Doubt(deviations=2.0, of_hits=0.05, toll=0.02)
"""Rounds are many, so noise must very rarely pass for a gain. The fraction stands for the error in a curve's rows,
which lasts for so long that no variance shows it."""
TO_GO_ON = Doubt(deviations=0.0, of_hits=0.0, toll=0.02)
"""Once a change is proven, shares follow it for as long as each round bears it out."""
PATIENCE = 3
"""For so many intervals between stats, a round waits for a table."""
DEFAULT_FLOOR = 0.02
"""The fraction of an even share that a table keeps, on top of its fixed bytes."""
_MOST_STRETCH = 1.5
"""The error in a curve's rows. Beyond it, the rows that the sample lacks are ones that nobody looks up."""
_FULL = 0.8
"""A table that holds this part of its share has use for more."""
_NO_SETTINGS = TableConfig()


class SplitInputs(NamedTuple):
    config: Config
    catalog: Catalog
    rule: Rule
    ids: Mapping[str, int]
    shards_present: Counts
    stats_interval: float
    """Seconds between two of a worker's reports of its curves, at most."""
    gap: float
    """Seconds between two passes of the tuner."""


class Tuner:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._evidence = Evidence()
        self._rounds = Rounds()
        self.note_cost = self._rounds.note_cost
        self._brought: Counts = np.zeros(0, np.int64)
        self._learned: dict[str, float] = {}
        """Fractions of the target. Empty until shares have first moved."""
        self._last_advised: Floats = np.zeros(0)
        self._following = False
        """Whether shares moved in the last round, after a change in the recent curves."""
        self._turnover = 0.0
        """The missed rows of the last round, in targets."""
        self.round_steps = _FEWEST_STEPS
        """About the steps in which they add up to `ROUND_TURNOVER`."""
        self.has_news = False
        self.advice: dict[str, operator.Advice] = {}
        self.saving_from_more_memory: float | None = None
        self.saving_from_advice: float | None = None

    def note_brought(self, ids: Counts) -> None:
        """The IDs in each table when a rank is first seen."""
        self._brought = ids

    def note(self, table: JobTable, stats: pb.TableStats, shard: int) -> None:
        """`shard` is the number of the row shard that reports. A curve of no steps says that it had no lookups."""
        if stats.HasField("miss_curve"):
            self._rounds.note(table.name, shard, stats)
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
        all_shares = inputs.rule.shares(inputs.ids)
        if not (tables := self._end_round(inputs, all_shares, now)):
            return False
        split = _Split(tables, self._evidence, all_shares, inputs)
        best = split.curves.best_split(split.total, split.floors, split.caps)
        saving = self._advise(split, best)
        if not may_move:
            is_new = (
                len(self._last_advised) != len(best) or _distance(best, self._last_advised) > LARGEST_MOVE
            )
            if saving >= LEAST_SAVING and is_new:
                self._last_advised = best
                self._record(split, best, _saves_more(split, best, saving), now, applied=False)
            return False

        following, self._following = self._following, False
        if saving >= LEAST_SAVING and (goal := self._goal(split, following=following)) is not None:
            cause = _saves_more(split, goal, saving)
        elif (goal := split.without_unused_room(best)) is not None:
            cause = "{} is full, and {} has room to spare".format(*split.ends(goal))
        else:
            return False
        most = LARGEST_MOVE * min(max(1, self._turnover / ROUND_TURNOVER), 4)
        after = split.shares + (goal - split.shares) * min(1, most / _distance(goal, split.shares))
        evictable = {name: float(all_shares[name]) for name in inputs.rule.weights}
        evictable.update(zip(split.names, after.tolist(), strict=True))
        whole = sum(evictable.values())
        self._learned = {name: share / whole for name, share in evictable.items()}
        self._record(split, after, cause, now, applied=True)
        return True

    def _goal(self, split: "_Split", *, following: bool) -> Floats | None:
        """The split to move towards, if the saving is more than noise."""
        proven = following or split.better(TO_START) is not None
        if proven and (goal := split.better(TO_GO_ON)) is not None:
            self._following = True
            self._evidence.forget_the_past()  # it would only pull the shares back
            return goal
        return split.better(TO_START, lasting=True)

    def _end_round(self, inputs: SplitInputs, shares: Mapping[str, int], now: float) -> list[TableRule]:
        """Take in a round if it is over. Returns the tables that can be compared on it."""
        tables = [table for table in inputs.rule.tables.values() if table.evictable]
        # Advice costs no row, so there any shard may speak for its table.
        adaptive = inputs.config.split == "adaptive"
        shards = {table.name: _shards(table, inputs) if adaptive else 1 for table in tables}
        stretches = self._rounds.end(shards, now, PATIENCE * inputs.stats_interval, inputs.gap)
        self.has_news = self._rounds.is_open
        tables = [table for table in tables if table.name in stretches]
        total = sum(shares[table.name] for table in tables)
        if total <= 0 or not any(stretch.steps for stretch in stretches.values()):
            return []
        rows_each = total / sum(table.row_bytes for table in tables)
        memory = max(LONGEST_MEMORY / (1 + rows_each / SMALL_TABLE), SHORTEST_MEMORY)
        missed = sum(stretches[table.name].misses * table.row_bytes for table in tables) / total
        self._note_turnover(missed, max(stretches[t.name].steps / max(shards[t.name], 1) for t in tables))
        recent_kept = 0.5 ** min(missed / memory, 1)
        lasting_kept = 0.5 ** min(missed / max(memory, LASTING_MEMORY), 1 / LASTING_ROUNDS)
        stretches = {table.name: stretches[table.name] for table in tables}
        self._evidence.add(stretches, recent_kept, lasting_kept)
        self._evidence.add_costs(stretches, missed)
        return tables

    def _note_turnover(self, turnover: float, steps: float) -> None:
        """A change of `round_steps` costs a message to every worker, so it waits until that is far off."""
        self._turnover = turnover
        wanted = min(max(steps * ROUND_TURNOVER / max(turnover, 1e-9), _FEWEST_STEPS), _MOST_STEPS)
        if not 0.5 < wanted / self.round_steps < 2:
            self.round_steps = round(wanted)

    def _advise(self, split: "_Split", best: Floats) -> float:
        """Returns the fraction of misses that the best split would save."""
        hits = split.curves.at(split.shares)
        # A tenth is a narrow window on a sampled curve, so take the slope over three.
        more = np.minimum((split.curves.at(1.3 * split.shares) - hits) / 3, 1)
        saving = min(max(float((split.curves.at(best) - hits).sum()), 0), 1)
        values = more / np.maximum(split.shares, 1) * split.total / max(more.sum(), 1e-9)
        self.saving_from_more_memory, self.saving_from_advice = min(float(more.sum()), 1), saving
        self.advice = {
            name: operator.Advice(share=round(share), saving_from_more_memory=gain, byte_value=value)
            for name, share, gain, value in zip(
                split.names, best.tolist(), more.tolist(), values.tolist(), strict=True
            )
        }
        if split.miss_costs is not None:
            for_loss = best if split.objective == "loss" else split.best_for_loss()
            figures = zip(self.advice.values(), split.miss_costs.tolist(), for_loss.tolist(), strict=True)
            for advice, cost, share in figures:
                advice.miss_cost, advice.share_for_loss = cost, round(share)
        return saving

    def _record(self, split: "_Split", after: Floats, cause: str, now: float, *, applied: bool) -> None:
        change = operator.ShareChange(time=self._journal.epoch + now, applied=applied, cause=cause)
        change.saving_from_more_memory = self.saving_from_more_memory or 0
        for name, old, new in zip(split.names, split.shares.tolist(), after.tolist(), strict=True):
            if round(new) != old:
                change.moves[name].before, change.moves[name].after = round(old), round(new)
        self._journal.shares_changed(change)


class _Split:
    """The present shares of the tables in one round, and what their evidence says of other splits."""

    def __init__(
        self,
        tables: list[TableRule],
        evidence: Evidence,
        shares: Mapping[str, int],
        inputs: SplitInputs,
    ) -> None:
        self.names = [table.name for table in tables]
        self.shares = np.array([shares[name] for name in self.names], np.float64)
        self.total = float(self.shares.sum())
        self.floors, self.caps = _bounds(tables, self.total, inputs.config)
        self._held = np.array([table.bytes(inputs.ids[table.name]) for table in tables], np.float64)
        self._fixed_bytes = np.array([table.fixed_bytes for table in tables], np.float64)
        self._row_bytes = np.array([_shards(table, inputs) * table.row_bytes for table in tables], np.float64)
        """Curves are summed over the shards' steps, so a row in them stands for one on each shard."""
        self._kept = _kept(inputs.config)
        self._importance = np.array([_settings(name, inputs.config).importance for name in self.names])
        self._evidence, self.miss_costs = evidence, evidence.miss_costs()
        self.objective = inputs.config.objective
        self.curves = self._curves(lasting=False)

    def better(self, doubt: Doubt, *, lasting: bool = False) -> Floats | None:
        """The best split when every doubt counts against moving, if that is still worth a move."""
        curves = (self._curves(lasting=True) if lasting else self.curves).at_worst(self.shares, doubt)
        goal = curves.best_split(self.total, self.floors, self.caps)
        gain = (curves.at(goal) - curves.at(self.shares)).sum()
        return goal if gain > LEAST_SURE_SAVING and _distance(goal, self.shares) > 0 else None

    def best_for_loss(self) -> Floats:
        return self._curves(lasting=False, for_loss=True).best_split(self.total, self.floors, self.caps)

    def without_unused_room(self, best: Floats) -> Floats | None:
        """Give full tables what idle or half-empty ones do not fill. That costs no row, so it needs no proof."""
        idle = self._evidence.idle
        least = np.maximum.reduce([self.floors, self._held / self._kept, best * ~idle])
        spare = np.maximum(self.shares - least, 0) * (idle | (self._held < self.shares / 2))
        wanted = np.maximum(self.caps - self.shares, 0) * (~idle & (self._held >= _FULL * self.shares))
        if (moved := min(spare.sum(), wanted.sum())) < self.total / len(self.names) * DEFAULT_FLOOR:
            return None
        goal: Floats = self.shares + moved * (wanted / wanted.sum() - spare / spare.sum())
        return goal

    def ends(self, goal: Floats) -> tuple[str, str]:
        """The table that gains most by a move, and the one that gives most."""
        return self.names[(goal - self.shares).argmax()], self.names[(goal - self.shares).argmin()]

    def _curves(self, *, lasting: bool, for_loss: bool = False) -> SampledCurves:
        """Hits are weighed by importance and cost, and are fractions of all the tables' misses."""
        sums = self._evidence.sums(lasting=lasting)
        weights = self._importance * self._evidence.per_round(sums)
        if (for_loss or self.objective == "loss") and self.miss_costs is not None:
            weights *= self.miss_costs
        scale = weights[:, None] / max(1e-9, float(weights @ sums["misses"]))
        points = np.zeros((3, len(self.names), MAX_BANDS + 1))
        sizes, hits, variance = points
        sizes[:, 0] = self._fixed_bytes
        sizes[:, 1:] = sums["rows"] * (self._row_bytes / np.maximum(sums["steps"], 1e-9))[:, None]
        # Every row that a table holds is on its curve, so a sample that shows fewer has fallen short.
        shortfall = (self._held - self._fixed_bytes) / np.maximum(sizes[:, 1:].sum(axis=1), 1)
        sizes[:, 1:] *= shortfall.clip(1, _MOST_STRETCH)[:, None]
        sizes /= self._kept
        hits[:, 1:], variance[:, 1:] = sums["hits"] * scale, sums["variance"] * scale**2
        return SampledCurves(*points.cumsum(axis=2, out=points))


def _saves_more(split: _Split, goal: Floats, saving: float) -> str:
    taker, giver = split.ends(goal)
    gain = "less of the loss that misses cause" if split.objective == "loss" else "fewer misses"
    return f"bytes save more in {taker} than in {giver}; the best split has {saving:.1%} {gain}"


def _kept(config: Config) -> float:
    """The part of its share that a table can count on."""
    return kept_percent(tight=config.tight) / 100


def _shards(table: TableRule, inputs: SplitInputs) -> int:
    return int(inputs.shards_present[inputs.catalog.by_name[table.name].column])


def _settings(name: str, config: Config) -> TableConfig:
    return config.table(name) or _NO_SETTINGS


def _bounds(tables: list[TableRule], total: float, config: Config) -> tuple[Floats, Floats]:
    floors, caps = np.zeros((2, len(tables)))
    for number, table in enumerate(tables):
        settings = _settings(table.name, config)
        caps[number] = settings.max_share or total
        floor = settings.min_share or table.bytes(1) / _kept(config) + DEFAULT_FLOOR * total / len(tables)
        floors[number] = min(floor, caps[number])
    return floors, caps


def _distance(split: Floats, other: Floats) -> float:
    """The fraction of the whole that must change hands to turn one into the other."""
    return float(np.abs(split / split.sum() - other / other.sum()).sum() / 2)
