"""The rule: given the tables, a memory target and ID counts, what must shrink and how far.

1. Shares. The target is split over all tables in proportion to their trigger counts.
2. Triggers are per TBE. A TBE fires when its IDs or its bytes sum to more than its tables' limits do.
3. Victims are per table. Only tables at or over their own limit are evicted.
4. How far. A victim keeps its keep count, or what fits in the same fraction of its share if that is less.

Two floors keep bytes that cannot be evicted from emptying the tables; see `Floor`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from evictd_core.division import apportion
from evictd_core.errors import InputError
from evictd_core.units import format_size

Victims = Literal["over_trigger", "over_keep"]
Ids = Mapping[str, int]


class Reason(StrEnum):
    ID_COUNT = "id_count"
    MEMORY = "memory"
    STEPS = "steps"
    HOST_PRESSURE = "host_pressure"
    MANUAL = "manual"
    LOCAL = "local"
    DISK = "disk"


FLOOR_DIVISOR = 10


class Floor(StrEnum):
    """Why a table is judged by more than its share."""

    UNEVICTABLE_TABLES = "unevictable_tables"
    """They leave under a tenth of the target, and the other tables are judged as if they had that tenth."""
    FIXED_BYTES = "fixed_bytes"
    """They leave under a tenth of its share, or not one row. Its bytes then neither fire nor make it a victim."""


@dataclass(frozen=True, kw_only=True)
class TableRule:
    """A table as the rule sees it. With `row_bytes` 0, its size is unknown and only its IDs are judged."""

    name: str
    tbe: str
    trigger_count: int | None = None
    keep_count: int | None = None
    row_bytes: int = 0
    fixed_bytes: int = 0
    evictable: bool = True

    def bytes(self, ids: int) -> int:
        return self.fixed_bytes + ids * self.row_bytes

    def is_cramped(self, share: int) -> bool:
        return self.row_bytes > 0 and share - self.fixed_bytes < max(share // FLOOR_DIVISOR, self.row_bytes)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A TBE that fired, and the IDs that each victim keeps."""

    tbe: str
    reasons: tuple[Reason, ...]
    cause: str
    keep: dict[str, int]


def kept_percent(*, tight: bool) -> int:
    """What an eviction leaves of a trigger count or a share, unless a table has a keep count."""
    return 97 if tight else 90


def default_keep_count(trigger_count: int, *, tight: bool = False) -> int:
    return trigger_count * kept_percent(tight=tight) // 100


def check_trigger_counts(tables: Iterable[TableRule]) -> None:
    """Either every evictable table has a trigger count or none has; a mix cannot be split."""
    evictable = [table for table in tables if table.evictable]
    without = sorted(table.name for table in evictable if table.trigger_count is None)
    if 0 < len(without) < len(evictable):
        more = f" and {len(without) - 20} more" if len(without) > 20 else ""
        raise InputError(
            f"some tables have a trigger_count, but not {', '.join(map(repr, without[:20]))}{more}; "
            "give one to every table, or to none for equal shares"
        )


class Rule:
    """The rule for one set of tables and one target.

    `weights` replace the trigger counts in the split, and leave memory as the only trigger.
    Without a target, ID counts are the only trigger.
    """

    def __init__(
        self,
        tables: Iterable[TableRule],
        memory_target: int | None,
        *,
        victims: Victims = "over_trigger",
        weights: Mapping[str, int] | None = None,
        tight: bool = False,
    ) -> None:
        self.tables = {table.name: table for table in tables}
        check_trigger_counts(self.tables.values())
        self.memory_target = memory_target
        self.victims, self.tight = victims, tight
        evictable = [table for table in self.tables.values() if table.evictable]
        self.weights = {t.name: weights[t.name] if weights else t.trigger_count or 1 for t in evictable}
        self.trigger_counts = {t.name: t.trigger_count for t in evictable if t.trigger_count and not weights}
        self._least_shares = apportion((memory_target or 0) // FLOOR_DIVISOR, self.weights)
        self.tbes: dict[str, list[TableRule]] = {}
        for table in evictable:
            self.tbes.setdefault(table.tbe, []).append(table)

    def exhausted(self, ids: Ids) -> bool:
        """Whether tables that are not evictable leave nothing of the target."""
        reserved = sum(self._reserved(ids).values())
        return self.memory_target is not None and reserved >= self.memory_target

    def shares(self, ids: Ids) -> dict[str, int]:
        """Rule 1. A table that is not evictable takes its bytes first."""
        reserved = self._reserved(ids)
        left = max(0, (self.memory_target or 0) - sum(reserved.values()))
        shares = reserved | apportion(left, self.weights)
        return {name: shares[name] for name in self.tables}

    def at_floor(self, ids: Ids) -> dict[str, Floor]:
        """The tables that a floor protects."""
        if not self.memory_target:
            return {}
        left, floors = self.memory_target - sum(self._reserved(ids).values()), {}
        for name, share in self._judged(self.shares(ids)).items():
            if self.tables[name].is_cramped(share):
                floors[name] = Floor.FIXED_BYTES
            elif left < self.memory_target // FLOOR_DIVISOR:
                floors[name] = Floor.UNEVICTABLE_TABLES
        return floors

    def rows_in_shares(self, ids: Ids) -> dict[str, int]:
        """The IDs that fill each table's share, or its floor. One that is not evictable has what it holds."""
        rows = {name: ids[name] for name in self.tables}
        for name, share in self._judged(self.shares(ids)).items():
            rows[name] = _rows_in(share, self.tables[name])
        return rows

    def decide(self, ids: Ids) -> list[Verdict]:
        """A verdict for each TBE that fires."""
        if self.exhausted(ids):
            return []  # every share is 0, and emptying the other tables would not bring the job under
        shares = self._judged(self.shares(ids))
        verdicts = (self._judge(tbe, tables, ids, shares) for tbe, tables in self.tbes.items())
        return [verdict for verdict in verdicts if verdict]

    def keep_limit(self, table: TableRule, share: int) -> int | None:
        """Rule 4. None if the table has no trigger count, and its size is unknown or it is cramped."""
        limits, share = [], max(share, self._least_shares[table.name])
        kept, whole = kept_percent(tight=self.tight), 100
        if trigger := self.trigger_counts.get(table.name):
            kept, whole = table.keep_count or default_keep_count(trigger, tight=self.tight), trigger
            limits.append(kept)
        if table.row_bytes and self.memory_target is not None and not table.is_cramped(share):
            limits.append(_rows_in(share * kept // whole, table))
        return min(limits, default=None)

    def trim(self, tables: Iterable[TableRule], ids: Ids, shares: Mapping[str, int]) -> dict[str, int]:
        """The keep limits of those of `tables` that are over them."""
        limits = {table.name: self.keep_limit(table, shares[table.name]) for table in tables}
        return {name: limit for name, limit in limits.items() if limit is not None and ids[name] > limit}

    def on_disk(self, row_bytes: Mapping[str, int], disk_target: int | None) -> "Rule":
        """The rule for the rows that these tables have spilled: the same weights, and bytes as the only trigger."""
        tables = (
            TableRule(name=name, tbe=table.tbe, row_bytes=row_bytes[name], evictable=table.evictable)
            for name, table in self.tables.items()
            if name in row_bytes
        )
        return Rule(tables, disk_target, victims=self.victims, weights=self.weights)

    def _judged(self, shares: Mapping[str, int]) -> dict[str, int]:
        """The shares of the evictable tables, raised to their floors."""
        return {name: max(shares[name], least) for name, least in self._least_shares.items()}

    def _reserved(self, ids: Ids) -> dict[str, int]:
        return {name: table.bytes(ids[name]) for name, table in self.tables.items() if not table.evictable}

    def _judge(
        self, tbe: str, tables: list[TableRule], ids: Ids, shares: Mapping[str, int]
    ) -> Verdict | None:
        """Rules 2 and 3."""
        causes: dict[Reason, str] = {}
        over: set[str] = set()
        if self.trigger_counts:
            held = sum(ids[table.name] for table in tables)
            limit = sum(self.trigger_counts[table.name] for table in tables)
            if held > limit:
                causes[Reason.ID_COUNT] = f"{held:,} IDs > trigger {limit:,}"
                over |= {table.name for table in tables if ids[table.name] >= self.trigger_counts[table.name]}
        if self.memory_target is not None and all(table.row_bytes for table in tables):
            sizes = {t.name: t.bytes(ids[t.name]) for t in tables if not t.is_cramped(shares[t.name])}
            held, limit = sum(sizes.values()), sum(shares[name] for name in sizes)
            if held > limit:
                causes[Reason.MEMORY] = f"{format_size(held - limit)} over share {format_size(limit)}"
                over |= {name for name, size in sizes.items() if size >= shares[name]}
        if not causes:
            return None
        victims = [table for table in tables if self.victims == "over_keep" or table.name in over]
        keep = self.trim(victims, ids, shares)
        return Verdict(tbe=tbe, reasons=tuple(causes), cause="; ".join(causes.values()), keep=keep)


def _rows_in(size: int, table: TableRule) -> int:
    """The rows that fit after the fixed bytes, which are taken for nine tenths of `size` at most."""
    return max(1, max(size - table.fixed_bytes, size // FLOOR_DIVISOR) // max(1, table.row_bytes))
