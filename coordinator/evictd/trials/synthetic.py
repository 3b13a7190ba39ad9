"""A made-up stream of ratings whose users and items come, are active for a while, and fade."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evictd.trials.events import EventFile, Events
from evictd.trials.hashing import Ids, cross, mix

_CHUNK = 8192
# For each table: the events between two new IDs, and the median age, in IDs, of the ID in an event.
_DRIFT = {"user": (25, 150), "item": (10, 300)}


def drifting_events(scratch: Path, *, events: int = 200_000, seed: int = 0) -> EventFile:
    """Write the stream into a scratch folder. One seed always gives the same events."""
    return EventFile.write(scratch / "events", list(_DRIFT), _chunks(events, seed))


def _chunks(events: int, seed: int) -> Iterator[Events]:
    random = np.random.default_rng(seed)
    salts = {table: random.integers(2**62) for table in _DRIFT}
    for start in range(0, events, _CHUNK):
        now = np.arange(start, min(start + _CHUNK, events))
        ids = {}
        for table, (interval, median_age) in _DRIFT.items():
            age = random.lognormal(np.log(median_age), 1.0, len(now)).astype(np.int64)
            ids[table] = cross(np.full_like(now, salts[table]), now // interval - age)
        user, item = ids["user"], ids["item"]
        taste = _trait(mix(user)) * _trait(mix(item))
        noise = random.normal(0, 0.4, len(now))
        stars = 3 + 0.9 * _trait(user) + 0.9 * _trait(item) + 0.6 * taste + noise
        yield Events(
            ids=ids,
            lengths={table: np.ones(len(now), np.int32) for table in ids},
            labels=np.clip(np.round(stars * 2) / 2, 0.5, 5),
        )


def _trait(ids: Ids) -> NDArray[np.float64]:
    """A lasting number from −1 to 1 for each ID, which a model can learn."""
    return mix(ids) / 2.0**63
