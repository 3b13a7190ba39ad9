"""Estimating a table's miss curve at every size, from a small sample of its lookups.

A sampled lookup starts a *watch* on its ID, which ends at that ID's next lookup. Meanwhile the ID sinks through
bands of worth, as its row would. Counting the watches in each band estimates the rows there, and the band
in which a watch ends is the one that a table must reach to serve that lookup.

So that IDs which never return do not fill the sample, a watch lives to an age of n steps with probability
1 / n, and counts n-fold when it does. Every scale of age then gets the same attention, with nothing to tune.
Sampling lookups, not IDs, lets the error shrink with time even when the sample is tiny.
"""

import numpy as np

from evictd_core.summaries import MAX_BANDS, SCORE_EDGES, MissCurve
from evictd_worker.tables import policies
from evictd_worker.tables.config import Policy
from evictd_worker.tables.index import ABSENT
from evictd_worker.tables.jit import Array, Scalar, inline, kernel, mix32, spread

_WATCH = np.dtype([("tag", np.uint32), ("born", np.uint32), ("weight", np.float32), ("merit", np.float32)])
"""`tag` is the top of the ID's hash. `weight` is the lookups that it stood for at birth, and 0 in a free slot."""
_FEWEST_WATCHES, _MOST_WATCHES = 128, 2048
_SCORED_ROWS = 1024
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Tracker:
    FIXED_BYTES = _FEWEST_WATCHES * _WATCH.itemsize + 2 * MAX_BANDS * 4
    ROW_BYTES = 1

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._watches = np.zeros(_FEWEST_WATCHES, _WATCH)
        self._bands = np.zeros((2, MAX_BANDS), np.float32)
        self._step = self._taken_at = 0

    def note(self, ids: Array, counts: Array, rows: Array, records: Array) -> None:
        """One step's distinct IDs, after admission. Policies other than "blend" are estimated as LRU."""
        if len(records) < (len(self._watches) - _FEWEST_WATCHES) * _WATCH.itemsize:
            self._fit(len(records))
        self._step += 1
        _note(self._watches, self._bands, ids, counts, rows, records, self._step, self._policy == "blend")

    def take_curve(self, rows: int) -> MissCurve | None:
        """The stretch since the last call, if it had any steps."""
        steps, self._taken_at = self._step - self._taken_at, self._step
        if not steps:
            return None
        curve = MissCurve(steps=steps, rows=self._bands[0].tolist(), hits=self._bands[1].tolist())
        self._bands[:] = 0
        self._fit(rows)
        return curve

    def scores(self, records: Array, step: int) -> list[float] | None:
        """The worth of the row in the middle of each slice of `SCORE_EDGES`. L2 norms are too dear to read."""
        if self._policy == "l2" or not len(records):
            return None
        sample = records[:: -(-len(records) // _SCORED_ROWS)].copy()
        worth = np.sort(policies.worth(self._policy, sample, step))
        middles = (SCORE_EDGES[:-1] + SCORE_EDGES[1:]) / 2
        return worth[(middles * len(worth)).astype(np.intp)].tolist()  # type: ignore[no-any-return]

    def _fit(self, rows: int) -> None:
        """Have as many watches as the rows pay for. A slot is the top of a tag, so slots split and merge in pairs."""
        paid_for = _FEWEST_WATCHES + rows // _WATCH.itemsize
        while len(self._watches) > paid_for:
            pairs, self._watches = self._watches, np.zeros(len(self._watches) // 2, _WATCH)
            _merge_pairs(pairs, self._watches, self._step)
        # Merging loses detail, so leave room for an ordinary eviction.
        while 2 * len(self._watches) <= min(paid_for * 0.75, _MOST_WATCHES):
            kept = self._watches[self._watches["weight"] > 0]
            self._watches = np.zeros(2 * len(self._watches), _WATCH)
            self._watches[kept["tag"].astype(np.int64) * len(self._watches) >> 32] = kept


@inline
def _stands_for(watch: Scalar, step: int) -> Scalar:
    """The lookups that a watch stands for at the end of a step, or 0 if it has not lived that long."""
    age = np.float32((step - watch["born"]) & 0xFFFFFFFF) + np.float32(1)
    luck = np.float32(mix32(np.uint32(watch["tag"] + watch["born"] * 0x9E3779B9)))
    return watch["weight"] * age if luck * age < np.float32(2**32) else np.float32(0)


@inline
def _band(watch: Scalar, step: int, blend: bool) -> Scalar:
    """Eight bands to an octave of worth at the top, where short cycles make cliffs, and two at 2^-16."""
    age = np.float32((step - watch["born"]) & 0xFFFFFFFF)
    staleness = (
        (age + policies.GRACE_STEPS) / watch["merit"] * np.float32(0.72) if blend else age + np.float32(1)
    )
    return min(max(np.int64(MAX_BANDS * (1 - 1 / np.sqrt(np.sqrt(np.sqrt(staleness))))), 0), MAX_BANDS - 1)


@kernel
def _merge_pairs(watches: Array, merged: Array, step: int) -> None:
    """Of two watches, one is drawn by what it stands for, and then stands for both.

    The sum is thus kept exactly, so no series of merges can inflate it. The draw is new at each step.
    """
    for slot in range(len(merged)):
        left, right = _stands_for(watches[2 * slot], step), _stands_for(watches[2 * slot + 1], step)
        draw = mix32(np.uint32(mix32(np.uint32(step)) + len(merged) + slot)) / 2**32
        merged[slot] = watches[2 * slot + (draw * (left + right) >= left)]
        if left > 0 and right > 0:
            merged[slot]["weight"] *= (left + right) / _stands_for(merged[slot], step)


@kernel
def _note(
    watches: Array,
    bands: Array,
    ids: Array,
    counts: Array,
    rows: Array,
    records: Array,
    step: int,
    blend: bool,
) -> None:
    slots = len(watches)
    for i in range(len(ids)):
        hashed = np.uint64(ids[i]) * _GOLDEN
        watch = watches[spread(hashed, slots)]
        if watch["tag"] == np.uint32(hashed >> np.uint64(32)) and watch["weight"] > 0:
            bands[1, _band(watch, step - 1, blend)] += _stands_for(watch, step - 1) * counts[i]
            watch["weight"] = 0

    # Offer evenly spaced IDs a slot. Those that find theirs free then share the weight of the whole batch.
    stride = max(1, len(ids) // min(slots // 4, max(_FEWEST_WATCHES // 4, len(ids) // 12)))
    first, births = np.int64(mix32(np.uint32(step))) % stride, 0
    for i in range(first, len(ids), stride):
        hashed = np.uint64(ids[i]) * _GOLDEN
        watch = watches[spread(hashed, slots)]
        if watch["weight"] >= 0 and _stands_for(watch, step) == 0:
            lookups = np.float32(counts[i]) if rows[i] == ABSENT else records[rows[i]]["score"]
            watch["merit"] = np.sqrt(np.float32(1) + min(lookups, policies.MOST_LOOKUPS))
            watch["tag"], watch["born"], watch["weight"] = hashed >> np.uint64(32), step, -1
            births += 1
    for i in range(first, len(ids), stride):
        watch = watches[spread(np.uint64(ids[i]) * _GOLDEN, slots)]
        if watch["weight"] < 0:
            watch["weight"] = len(ids) / births

    # A large sample is counted a part at a time.
    parts = slots // _FEWEST_WATCHES
    for slot in range(step % parts, slots, parts):
        bands[0, _band(watches[slot], step, blend)] += _stands_for(watches[slot], step) * parts
