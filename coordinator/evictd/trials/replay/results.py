"""What a replay found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from evictd.config import Config
from evictd.trials.timeline import Sample
from evictd_core.units import format_size

_COUNTS = ("evictions", "evicted_ids", "returns", "turned_away")


@dataclass(frozen=True, kw_only=True)
class TableResult:
    tbe: str
    lookups: int
    misses: int
    evictions: int
    """How many times the table was trimmed."""
    evicted_ids: int
    returns: int
    turned_away: int
    peak_bytes: int
    ids: int
    """At the end, as is `share`."""
    share: int
    row_bytes: int
    fixed_bytes: int

    @property
    def miss_rate(self) -> float:
        return self.misses / max(1, self.lookups)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One pass over the log, under one budget, split and policy."""

    config: Config
    memory_target: int
    policy: str
    peak_bytes: int
    tables: Mapping[str, TableResult]
    timeline: list[Sample]
    warnings: tuple[str, ...]
    """What `evictd status` would have warned of at the end."""

    @property
    def split(self) -> str:
        return self.config.split

    @property
    def title(self) -> str:
        return f"{format_size(self.memory_target)}, {self.split}, {self.policy}"

    @property
    def ceiling(self) -> int:
        return self.config.ceiling_for(self.memory_target)

    @property
    def miss_rate(self) -> float:
        return self.total("misses") / max(1, self.total("lookups"))

    def total(self, figure: str) -> int:
        """The sum over tables of one of `TableResult`'s counts."""
        return sum(getattr(table, figure) for table in self.tables.values())

    def as_json(self) -> dict[str, object]:
        return {
            "memory_target": self.memory_target,
            "ceiling": self.ceiling,
            "split": self.split,
            "policy": self.policy,
            "miss_rate": self.miss_rate,
            "peak_bytes": self.peak_bytes,
            **{key: self.total(key) for key in ("lookups", "misses", *_COUNTS)},
            "tables": {name: {"miss_rate": t.miss_rate, **asdict(t)} for name, t in self.tables.items()},
        }


@dataclass(frozen=True, kw_only=True)
class Unlimited:
    """The same log with nothing evicted: full memory, and the misses that no budget can avoid."""

    peak_bytes: int
    miss_rate: float


FIGURE_HEADERS = ("miss rate", "evictions", "evicted", "returns", "turned away", "peak")


def figure_rows(run: Run) -> list[list[str]]:
    """For a person: a name and `FIGURE_HEADERS`, for the whole run and then for each table."""

    def row(name: str, miss_rate: float, counts: list[int], peak: int) -> list[str]:
        return [name, f"{miss_rate:.2%}", *(f"{count:,}" for count in counts), format_size(peak)]

    rows = [row("(all)", run.miss_rate, [run.total(count) for count in _COUNTS], run.peak_bytes)]
    for name, table in run.tables.items():
        rows.append(
            row(name, table.miss_rate, [getattr(table, count) for count in _COUNTS], table.peak_bytes)
        )
    return rows
