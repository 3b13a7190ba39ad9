"""How a row's use is noted, and what it is worth under its table's policy.

A row's worth depends only on its own record and the step, so it can be compared between shards.
"""

from collections.abc import Sequence

import numpy as np

from evictd_core.summaries import SCORE_EDGES
from evictd_worker.tables.config import Table
from evictd_worker.tables.native import threads
from evictd_worker.tables.native.jit import Array, Flags, Floats, Ints, Scalar, inline, kernel
from evictd_worker.tables.native.parts import Parts, parts_of
from evictd_worker.tables.native.primitives import address, elements, pointer
from evictd_worker.tables.storage import (
    ABSENT,
    Handles,
    RowStore,
    Selection,
    age_of,
    records_of,
    row_count,
    score_of,
    set_score,
    set_seen,
)

# "blend" is sqrt(1 + lookups) / age. The cap lets a former favourite outlive a one-off only fourfold.
# For the loss it is lookups^0.75 / age, with a higher cap: a row that was trained more often is worth more when it is
# hit. With a power of 1, former favourites crowd out IDs that come in cycles.
MOST_LOOKUPS, _MOST_LOOKUPS_FOR_LOSS = np.float32(32), np.float32(128)
GRACE_STEPS = np.float32(8)

BLEND, BLEND_FOR_LOSS, BY_AGE, BY_LOOKUPS, BY_SCORE, BY_NORM = range(6)
_FORMULAS = {
    "blend": BLEND,
    "lru": BY_AGE,
    "ttl": BY_AGE,
    "lfu": BY_LOOKUPS,
    "score": BY_SCORE,
    "l2": BY_NORM,
}

_BLOCK = 1024
_SAMPLED_ROWS = 1024
_LARGEST = np.finfo(np.float32).max


class Policies:
    def __init__(self, tables: Sequence[Table], store: RowStore, steps: Ints) -> None:
        self.formulas = np.array([_FORMULAS[table.policy] for table in tables], np.int64)
        self._store, self._tables = store, (store.handles, self.formulas, steps)

    def blend_for_loss(self, tables: Flags) -> None:
        """In these tables, and from now on in no others."""
        blends = self.formulas <= BLEND_FOR_LOSS
        self.formulas[blends] = np.where(tables, BLEND_FOR_LOSS, BLEND)[blends]

    def note_lookups(self, parts: Parts, rows: Ints, counts: Ints) -> None:
        threads.share(_touch, parts, *self._tables, rows, counts, work=len(rows) * 2, scratch=2 * _BLOCK)

    def note_new(self, parts: Parts, rows: Ints, counts: Ints, remembered: Floats) -> None:
        """Only "blend" lets an ID that returns carry on from its old score."""
        _start(parts, *self._tables, rows, counts, remembered)

    def give_scores(self, parts: Parts, rows: Ints, scores: Floats, *, add: bool) -> None:
        """A row that is named twice gets the sum of its scores, or else the highest."""
        _give_scores(parts, self._store.handles, rows, scores, add)

    def worth(self, parts: Parts, count: int) -> Floats:
        """For parts from `all_rows`. The lowest go first. A squared norm may not be finite."""
        values = np.empty(count, np.float32)
        threads.share(_worth, parts, *self._tables, values, work=count)
        if len(by_norm := parts[self.formulas[parts["table"]] == BY_NORM]):
            self._store.norms(by_norm, values)
        return values

    def worth_elsewhere(self, absent: Selection) -> Floats:
        """Of rows whose weights are not at hand. So "l2" ranks them as "blend" does."""
        values = np.empty(len(absent.ids), np.float32)
        _worth_elsewhere(absent.parts, *self._tables[1:], absent.scores, absent.seen, values)
        return values

    def older_than(self, parts: Parts, count: int, limits: Ints) -> Flags:
        """For parts from `all_rows`, the rows whose ages are above their part's limit."""
        flags = np.empty(count, np.bool_)
        threads.share(_older_than, parts, self._store.handles, self._tables[2], limits, flags, work=count)
        return flags

    def quantiles(self) -> tuple[Ints, Array]:
        """Tables, and the worth of the middle row of each slice of `SCORE_EDGES`. Norms are too dear to read."""
        tables = np.flatnonzero((self.formulas != BY_NORM) & (self._store.counts > 0))
        counts = self._store.counts[tables]
        sizes = -(-counts // -(-counts // _SAMPLED_ROWS))
        samples = np.full((len(tables), sizes.max(initial=0)), np.inf, np.float32)
        _sample_worth(parts_of(tables, sizes)[0], *self._tables, samples.reshape(-1))
        samples.sort(axis=1)
        ranks = np.outer(sizes, (SCORE_EDGES[:-1] + SCORE_EDGES[1:]) / 2).astype(np.intp)
        return tables, np.take_along_axis(samples, ranks, axis=1)


@inline
def is_blend(formula: Scalar) -> Scalar:
    return formula <= BLEND_FOR_LOSS


@inline
def merit(formula: Scalar, lookups: Scalar) -> Scalar:
    """What a blend divides by a row's age."""
    if formula == BLEND_FOR_LOSS:
        counted = max(np.float32(1), min(lookups, _MOST_LOOKUPS_FOR_LOSS))
        return np.sqrt(counted * np.sqrt(counted))
    return np.sqrt(np.float32(1) + min(lookups, MOST_LOOKUPS))


@inline
def _worth_of(records: Scalar, row: Scalar, formula: Scalar, step: Scalar) -> Scalar:
    return _by_formula(formula, age_of(records, row, step), score_of(records, row))


@inline
def _by_formula(formula: Scalar, steps: Scalar, score: Scalar) -> Scalar:
    age = np.float32(np.int32(steps & 0x7FFFFFFF))
    if is_blend(formula):
        return merit(formula, score) / (age + GRACE_STEPS)
    return -age if formula == BY_AGE else score


@kernel
def _worth_elsewhere(
    parts: Parts, formulas: Ints, steps: Ints, scores: Floats, seen: Ints, values: Floats
) -> None:
    for part in parts:
        formula = BLEND if formulas[part.table] == BY_NORM else formulas[part.table]
        for i in range(part.start, part.stop):
            values[i] = _by_formula(formula, np.uint32(steps[part.table] - seen[i]), scores[i])


@kernel
def _touch(
    parts: Parts, handles: Handles, formulas: Ints, steps: Ints, rows: Ints, counts: Ints, scratch: Floats
) -> None:
    for part in parts:
        records, step = records_of(handles[part.table]), steps[part.table]
        counted, hits = formulas[part.table] != BY_SCORE, pointer(address(scratch, 0), np.int64)
        for first in range(
            part.start, part.stop, _BLOCK
        ):  # Listing the hits first spares a branch that is random.
            count = 0
            for i in range(first, min(first + _BLOCK, part.stop)):
                hits[count] = i
                count += elements(rows)[i] != ABSENT
            for k in range(count):
                i = hits[k]
                row = elements(rows)[i]
                set_seen(records, row, step)
                set_score(records, row, score_of(records, row) + np.float32(counted * elements(counts)[i]))


@kernel
def _start(
    parts: Parts, handles: Handles, formulas: Ints, steps: Ints, rows: Ints, counts: Ints, remembered: Floats
) -> None:
    for part in parts:
        records, formula, step = records_of(handles[part.table]), formulas[part.table], steps[part.table]
        for i in range(part.start, part.stop):
            before = elements(remembered)[i] if is_blend(formula) else np.float32(0)
            set_seen(records, elements(rows)[i], step)
            set_score(
                records, elements(rows)[i], np.float32((formula != BY_SCORE) * elements(counts)[i]) + before
            )


@kernel
def _give_scores(parts: Parts, handles: Handles, rows: Ints, scores: Floats, add: bool) -> None:
    for part in parts:
        records = records_of(handles[part.table])
        for i in range(part.start, part.stop):
            if rows[i] != ABSENT:
                set_score(records, rows[i], score_of(records, rows[i]) + scores[i] if add else scores[i])
        for i in range(part.start, part.stop):
            if rows[i] != ABSENT:
                least = -_LARGEST if add else scores[i]
                set_score(records, rows[i], min(max(score_of(records, rows[i]), least), _LARGEST))


@kernel
def _worth(parts: Parts, handles: Handles, formulas: Ints, steps: Ints, values: Floats) -> None:
    for part in parts:
        records, formula, step = records_of(handles[part.table]), formulas[part.table], steps[part.table]
        own = pointer(address(values, part.first), np.float32)
        if formula != BY_NORM:
            for row in range(part.start - part.first, part.stop - part.first):
                own[row] = _worth_of(records, row, formula, step)


@kernel
def _older_than(parts: Parts, handles: Handles, steps: Ints, limits: Ints, flags: Flags) -> None:
    for part in parts:
        records, step, limit = records_of(handles[part.table]), steps[part.table], limits[part.number]
        for i in range(part.start, part.stop):
            flags[i] = age_of(records, i - part.first, step) > limit


@kernel
def _sample_worth(parts: Parts, handles: Handles, formulas: Ints, steps: Ints, samples: Floats) -> None:
    for part in parts:
        handle, first = handles[part.table], part.number * (len(samples) // len(parts))
        stride = (row_count(handle) + _SAMPLED_ROWS - 1) // _SAMPLED_ROWS
        for i in range(part.stop - part.start):
            samples[first + i] = _worth_of(
                records_of(handle), i * stride, formulas[part.table], steps[part.table]
            )
