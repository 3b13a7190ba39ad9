"""What the demo tells a trainer and hears back. Each travels as JSON."""

from typing import TypedDict

from evictd.trials.fates import DiskFigures

TRAINERS = 2


class Assignment(TypedDict):
    rank: int
    address: str
    rendezvous: str
    """A file through which the trainers find each other."""
    events_path: str
    events: int
    tables: list[str]
    seed: int
    duration: float | None
    """Seconds to keep going over the events. None for one pass."""
    spill: str | None


class TableFigures(TypedDict):
    """Read from the tables themselves, and summed over the trainers."""

    ids: int
    bytes: int
    evicted: int
    lookups: int
    misses: int
    turned_away: int


class Losses(TypedDict):
    """Root mean squared errors, with each batch scored before it is learned from."""

    model: float
    without_eviction: float
    baseline: float


class Progress(TypedDict):
    events: int
    fraction: float
    tables: dict[str, TableFigures]
    disk: dict[str, DiskFigures]
    """Empty unless the tables spill."""
    loss: Losses
    bytes_without_eviction: int
    misses_without_eviction: int
    step_bytes: list[dict[str, int]]
    """For each step since the last message, the bytes of each table when they were highest."""
    finished: bool
