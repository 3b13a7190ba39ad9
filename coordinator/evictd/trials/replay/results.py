"""What a replay found."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import starmap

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
    dtype: str
    row_bytes: int
    fixed_bytes: int

    @property
    def miss_rate(self) -> float:
        return self.misses / max(1, self.lookups)


@dataclass(frozen=True, kw_only=True)
class SpillResult:
    ids: int
    """On disk at the end."""
    spilled: int
    restored: int
    dropped: int
    row_bytes: int


@dataclass(frozen=True, kw_only=True)
class DiskResult:
    tables: Mapping[str, SpillResult]
    """Those that spill."""
    wait_seconds: float
    """On this machine's disk, without prefetching."""
    written_bytes: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """One pass over the log, under one budget, split and policy."""

    config: Config
    memory_target: int
    policy: str
    optimizer: str
    peak_bytes: int
    tables: Mapping[str, TableResult]
    timeline: list[Sample]
    warnings: tuple[str, ...]
    """What `evictd status` would have warned of at the end."""
    disk: DiskResult | None = None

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
            "optimizer": self.optimizer,
            "miss_rate": self.miss_rate,
            "peak_bytes": self.peak_bytes,
            **{key: self.total(key) for key in ("lookups", "misses", *_COUNTS)},
            "tables": {name: {"miss_rate": t.miss_rate, **asdict(t)} for name, t in self.tables.items()},
            "disk": self.disk and asdict(self.disk),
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


DISK_HEADERS = ("in memory", "on disk", "spilled", "restored", "dropped", "disk bytes", "waited")


def disk_rows(run: Run) -> list[list[str]]:
    """The same for `DISK_HEADERS`, of a run that spilled. A table that does not spill drops what it evicts."""
    assert run.disk is not None
    figures = {}
    for name, table in run.tables.items():
        own = run.disk.tables.get(name) or SpillResult(
            ids=0, spilled=0, restored=0, dropped=table.evicted_ids, row_bytes=0
        )
        figures[name] = [table.ids, own.ids, own.spilled, own.restored, own.dropped, own.ids * own.row_bytes]

    def row(name: str, counts: Sequence[int], waited: str = "") -> list[str]:
        return [name, *(f"{count:,}" for count in counts[:-1]), format_size(counts[-1]), waited]

    whole = row(
        "(all)", list(map(sum, zip(*figures.values(), strict=True))), f"{run.disk.wait_seconds:,.2f} s"
    )
    return [whole, *starmap(row, figures.items())]
