"""What the agent needs from whatever holds a TBE's rows.

`Store` is all that is required. Each further protocol is optional and buys one thing. Except to count copies, the agent
calls a store only from its constructor, `step()` and `close()`, on the caller's thread, so a store needs no locks.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from evictd_core.spill import DiskStats
from evictd_core.summaries import MissCurve
from evictd_core.tables import TableSpec, TableStats


@runtime_checkable
class Store(Protocol):
    """One TBE. With no more than this, its tables are reported and count as not evictable."""

    @property
    def name(self) -> str:
        """The name of the TBE, the same on every rank."""

    def table_specs(self) -> Sequence[TableSpec]:
        """The tables that this rank holds. Asked once."""

    def counts(self) -> Mapping[str, int]:
        """The IDs that each table holds now. Asked at every step, so keep it cheap."""


@runtime_checkable
class EvictingStore(Protocol):
    """A store that can carry out commands."""

    def evict(self, keep: Mapping[str, int]) -> object:
        """Trim each named table to that many rows. A table that has no more is left alone."""


class Gate(Protocol):
    """The door to a worker's allowance."""

    def admit(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """Given the distinct new IDs of each table, say how many may have a row. Never blocks.

        The answer is spent at once: ask exactly once for a batch, and only for rows that will be made.
        """


@runtime_checkable
class GatedStore(Protocol):
    """A store that asks before it grows. The ceiling is promised for these alone."""

    def set_gate(self, gate: Gate | None) -> None:
        """Ask `gate` before adding rows from now on. None lifts the limit."""


@runtime_checkable
class MeasuredStore(Protocol):
    """A store that can say what eviction costs it."""

    def stats(self) -> Mapping[str, TableStats]:
        """Running totals for each table. Asked about once a second."""


@runtime_checkable
class TrackingStore(Protocol):
    """A store that can say where memory would help. Without this, its tables keep their starting shares."""

    def miss_curves(self) -> Mapping[str, MissCurve]:
        """The stretch of training since the last call, for each table that had one. Asked with `stats`."""

    def score_quantiles(self) -> Mapping[str, Sequence[float]]:
        """For each slice of `SCORE_EDGES`, the score of its middle row. Scores must compare across shards."""


class Steering(NamedTuple):
    """Names of tables, of any of the worker's stores."""

    swapping: frozenset[str] = frozenset()
    """Each may admit an ID that the gate refused, if it first evicts one of its own rows: up to a third of them."""
    for_loss: frozenset[str] = frozenset()
    """Each should keep the rows that save most loss, and not just most misses."""


@runtime_checkable
class SteerableStore(Protocol):
    """A store that makes the most of the settings `tight` and `objective`."""

    def steer(self, steering: Steering) -> None:
        """It holds until the next call."""

    def take_swapped(self) -> Mapping[str, int]:
        """The rows that tables have evicted by swapping since the last call."""


@runtime_checkable
class CopyingStore(Protocol):
    """A store that hands out copies of its rows. Host pressure then cuts no row for the memory that they take."""

    def copy_bytes(self) -> int:
        """Bytes of copies of this store's rows that are alive now, such as state dicts.

        Called from any thread, about once a second. It must not wait for a lookup or for a copy that is being made.
        """


@runtime_checkable
class CopyTallyingStore(CopyingStore, Protocol):
    """One whose copies are noticed however briefly they live, as when a saver stages a state dict and drops it."""

    def copied_bytes(self) -> int:
        """The running total of all copies, alive or not. Add each before it is filled. Called as `copy_bytes` is."""


class DiskTier(Store, EvictingStore, Protocol):
    """A store's spilled rows. Its tables are made by `evictd_core.spill.spilled_spec`, and `evict` drops rows."""

    def disk_stats(self) -> DiskStats:
        """By the names of the tables that spill. Asked about once a second."""

    def take_room_made(self) -> Mapping[str, int]:
        """The rows that tables have spilled since the last call, to admit more than the gate allowed."""


@runtime_checkable
class SpillingStore(Protocol):
    """A store whose evicted rows go to disk. The coordinator then budgets that too."""

    def disk_tiers(self) -> Sequence[DiskTier]:
        """Each has this store's name. Asked once."""
