"""A job that has not started, as the config describes it to `evictd plan`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evictd.config import table_sections
from evictd.config_file import Parser, Section, Value, one_of, parse_fraction, read_toml
from evictd_core import accounting
from evictd_core.accounting import COLUMN_SPLITS, Feature
from evictd_core.errors import InputError
from evictd_core.units import parse_count, parse_size

MAX_RANKS = 16_384
MAX_DIM = 65_536
DEFAULT_BATCH_SIZE = 512
DEFAULT_DISK_READS = 100_000
DEFAULT_ROW_SKEW = 1.1
"""For hashed IDs it is five standard deviations, once a shard has 2,500 rows."""

_ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
_STATIC_ONLY_KEYS = ("kernel", "optimizer", "dtype", "cache_load_factor")

Blocks = list[list[int]]
"""The ranks of each column block of a table."""


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """Identical hosts, with consecutive ranks on each."""

    count: int
    ranks_each: int
    ddr: int
    """The memory of one host."""
    hbm: int
    """The memory of one rank's GPU; 0 on CPU hosts."""
    disk: int | None
    """The room for one host's spilled rows, if known."""
    disk_reads: int
    """The random reads that its disk makes in a second."""

    @property
    def world_size(self) -> int:
        return self.count * self.ranks_each

    def ranks_of(self, host: int) -> list[int]:
        return list(range(host * self.ranks_each, (host + 1) * self.ranks_each))


@dataclass(frozen=True, kw_only=True)
class PlannedTable:
    name: str
    sharding: str
    blocks: Blocks | None
    """None where the plan is to choose."""
    block_count: int
    features: list[Feature]
    distinct_ids: int | None
    """The IDs that a table that spills will see, if known."""
    rows: int | None
    """None for a dynamic table, to which the fields below do not apply."""
    dim: int
    kernel: str
    optimizer: str
    element_bytes: int
    cache_load_factor: float


@dataclass(frozen=True, kw_only=True)
class PlannedJob:
    hosts: Hosts
    dense_bytes: int
    row_skew: float
    """The most rows that a row shard holds, as a multiple of an even part."""
    tables: list[PlannedTable]


def read_planned_job(path: str | Path) -> PlannedJob:
    """Read and check [hosts], [model] and the keys of each table that say how it is sharded."""
    root = read_toml(path)
    hosts = _read_hosts(root)
    model = root.section("model")
    model.allow_only(("batch_size", "dense_parameters", "dense_buffers", "row_skew"))
    size = partial(parse_size, minimum=0)
    dense = accounting.dense_bytes(
        model.get("dense_parameters", size) or 0, model.get("dense_buffers", size) or 0
    )
    batch_size = model.get("batch_size", parse_count) or DEFAULT_BATCH_SIZE
    tables = [_read_table(name, table, hosts, batch_size) for name, table in table_sections(root).items()]
    if not tables:
        raise root.error("tables", "is missing; add a [tables.NAME] section for each table")
    row_skew = model.get("row_skew", _parse_skew) or DEFAULT_ROW_SKEW
    return PlannedJob(hosts=hosts, dense_bytes=dense, row_skew=row_skew, tables=tables)


def _required(section: Section, key: str, parse: Parser[Value], hint: str) -> Value:
    if (value := section.get(key, parse)) is None:
        raise section.error(key, f"is missing; {hint}")
    return value


def _read_hosts(root: Section) -> Hosts:
    section = root.section("hosts")
    section.allow_only(("count", "ranks_each", "ddr", "hbm", "disk", "disk_reads"))
    hosts = Hosts(
        count=section.get("count", parse_count) or 1,
        ranks_each=section.get("ranks_each", parse_count) or 1,
        ddr=_required(
            section, "ddr", parse_size, 'give the memory of a host under [hosts], as in ddr = "256GiB"'
        ),
        hbm=section.get("hbm", partial(parse_size, minimum=0)) or 0,
        disk=section.get("disk", parse_size),
        disk_reads=section.get("disk_reads", parse_count) or DEFAULT_DISK_READS,
    )
    if hosts.world_size > MAX_RANKS:
        raise section.error("count", f"makes {hosts.world_size:,} ranks; a plan has at most {MAX_RANKS:,}")
    return hosts


def _read_table(name: str, section: Section, hosts: Hosts, batch_size: int) -> PlannedTable:
    sharding = section.get("sharding", one_of(*accounting.SHARDING_TYPES)) or "table_wise"
    rows = section.get("rows", parse_count)
    if rows is None:
        for key in section.values.keys() & _STATIC_ONLY_KEYS:
            raise section.error(key, "is for static tables, which have rows; a dynamic table takes its share")
    else:
        for key in section.values:
            if key.endswith("_count") or key in ("spill", "disk_row_bytes", "distinct_ids"):
                raise section.error(key, "is for dynamic tables; a table with rows is static")

    dim = section.get("dim", parse_count) or 1
    if rows is not None or sharding in COLUMN_SPLITS:
        dim = _required(section, "dim", parse_count, "give the number of columns, as in dim = 64")
    if dim > MAX_DIM:
        raise section.error("dim", f"{dim:,} is too wide; allowed: 1 to {MAX_DIM:,}")

    kernel = section.get("kernel", one_of(*accounting.KERNELS)) or "fused"
    if kernel in accounting.HOST_KERNELS and not hosts.hbm:
        raise section.error("kernel", f"{kernel} needs GPUs; give their memory as hbm under [hosts]")
    if kernel in accounting.HOST_KERNELS and sharding == "data_parallel":
        raise section.error("kernel", f"TorchRec has no {kernel} kernel for a data_parallel table")

    blocks = section.get("ranks", partial(_parse_blocks, sharding=sharding, hosts=hosts))
    block_count = len(blocks) if blocks else accounting.column_blocks(dim) if sharding in COLUMN_SPLITS else 1
    if block_count > 1 and dim % (4 * block_count):
        raise section.error(
            "ranks", f"{dim} columns do not make {block_count} equal blocks of a multiple of 4"
        )

    factors = section.get("pooling_factor", _parse_pooling_factors) or [1.0]
    return PlannedTable(
        name=name,
        sharding=sharding,
        blocks=blocks,
        block_count=block_count,
        features=[Feature(batch_size=batch_size, pooling_factor=factor) for factor in factors],
        distinct_ids=section.get("distinct_ids", parse_count),
        rows=rows,
        dim=dim,
        kernel=kernel,
        optimizer=section.get("optimizer", one_of(*accounting.OPTIMIZERS)) or "sgd",
        element_bytes=_ELEMENT_BYTES[section.get("dtype", one_of(*_ELEMENT_BYTES)) or "fp32"],
        cache_load_factor=section.get("cache_load_factor", parse_fraction)
        or accounting.DEFAULT_CACHE_LOAD_FACTOR,
    )


def _parse_skew(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 1:
        raise InputError(f"{value!r:.60} is not allowed; write a number of 1 or more, or inf for any skew")
    return float(min(value, MAX_RANKS))


def _parse_pooling_factors(value: object) -> list[float]:
    factors: list[Any] = value if isinstance(value, list) else [value]
    if not factors or not all(type(factor) in (int, float) and 0 <= factor <= 1e9 for factor in factors):
        raise InputError(
            f"{value!r:.60} is not allowed; write the average number of IDs in a bag, or a list with one "
            "for each feature"
        )
    return [float(factor) for factor in factors]


def _parse_blocks(value: object, sharding: str, hosts: Hosts) -> Blocks:
    ranks = [parse_count(rank, minimum=0) for rank in (value if isinstance(value, list) else [value])]
    if not ranks or max(ranks) >= hosts.world_size:
        raise InputError(f"{value!r:.60} is not allowed; list ranks from 0 to {hosts.world_size - 1}")
    by_host = [ranks[start : start + hosts.ranks_each] for start in range(0, len(ranks), hosts.ranks_each)]
    whole_hosts = all(block == hosts.ranks_of(block[0] // hosts.ranks_each) for block in by_host)
    one_host = len({rank // hosts.ranks_each for rank in ranks}) == 1
    singly = [[rank] for rank in ranks]

    fits, blocks, needs = {
        "table_wise": (len(ranks) == 1, singly, "one rank"),
        "column_wise": (True, singly, "a rank for each column block"),
        "table_column_wise": (one_host, singly, "ranks of one host"),
        "table_row_wise": (whole_hosts and len(by_host) == 1, by_host, "all ranks of one host, in order"),
        "grid_shard": (whole_hosts, by_host, "all ranks of a host, in order, for each column block"),
    }.get(sharding, (ranks == list(range(hosts.world_size)), [ranks], "all ranks; leave ranks out"))
    if not fits:
        raise InputError(f"{value!r:.60} does not suit {sharding}, which takes {needs}")
    return blocks
