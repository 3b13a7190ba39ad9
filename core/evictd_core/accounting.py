"""What static tables, dense layers and sparse inputs cost a rank.

The figures are those of TorchRec's planner, so that a job which it plans shows the same memory here. evictd also
applies the reserve to DDR, and charges dynamic tables to it. Static tables on SSD are not counted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from evictd_core.footprint import Footprint, TierUse

ROW_SPLITS = ("row_wise", "table_row_wise", "grid_shard")
COLUMN_SPLITS = ("column_wise", "table_column_wise", "grid_shard")
SHARDING_TYPES = ("table_wise", "row_wise", "table_row_wise", *COLUMN_SPLITS, "data_parallel")
HOST_KERNELS = ("fused_uvm", "fused_uvm_caching")
"""The kernels that keep a GPU rank's rows in DDR."""
KERNELS = ("fused", *HOST_KERNELS)
OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")

DEFAULT_CACHE_LOAD_FACTOR = 0.2
DENSE_COPIES = 6
"""A dense parameter is held as itself, its gradient, two optimizer moments and two of DDP's buffers."""
BATCHES_IN_FLIGHT = 20
ID_BYTES = 8

PLAN_VERSION = 1
"""The format of what `evictd plan --json` prints and the sharders read."""


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One sparse input of a table: `batch_size` bags a rank, of `pooling_factor` IDs on average."""

    batch_size: int
    pooling_factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The rows and columns of a table that one rank holds. A rank may have several."""

    rank: int
    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class StaticTable:
    """A table with a fixed number of rows, and where its shards are."""

    dim: int
    sharding: str
    shards: Sequence[Shard]
    features: Sequence[Feature]
    kernel: str = "fused"
    optimizer: str = "sgd"
    element_bytes: int = 4
    cache_load_factor: float = DEFAULT_CACHE_LOAD_FACTOR
    pooled: bool = True


def cut_into_shards(sharding: str, rows: int, dim: int, blocks: Sequence[Sequence[int]]) -> list[Shard]:
    """Cut a table into equal column blocks, each on its own list of ranks.

    The ranks of a block share its rows, or under `data_parallel` each hold them all.
    """
    shards = []
    for ranks in blocks:
        most = -(-rows // len(ranks))
        for position, rank in enumerate(ranks):
            held = max(0, min(most, rows - position * most)) if sharding in ROW_SPLITS else rows
            shards.append(Shard(rank=rank, rows=held, columns=dim // len(blocks)))
    return shards


def column_blocks(dim: int, narrowest: int = 128) -> int:
    """How many blocks TorchRec cuts `dim` columns into: the most that are equal and a multiple of 4 wide."""
    return next((dim // width for width in range(narrowest, dim) if dim % width == width % 4 == 0), 1)


def dense_bytes(parameter_bytes: int, buffer_bytes: int = 0) -> int:
    return DENSE_COPIES * parameter_bytes + buffer_bytes


def kjt_bytes(features: Iterable[Feature]) -> int:
    """The batches of sparse inputs (TorchRec's `KeyedJaggedTensor`) that a rank has on their way."""
    return BATCHES_IN_FLIGHT * ceil(ID_BYTES * _ids_in_batch(features))


def stored_bytes(table: StaticTable, shard: Shard) -> int:
    """A shard's weights and optimizer state."""
    return _with_optimizer(table, shard.rows * shard.columns * table.element_bytes)


def rank_footprints(
    tables: Iterable[StaticTable], *, world_size: int, dense: int, kjt: int, hbm_total: int = 0
) -> list[Footprint]:
    """Add up the memory of each rank. With no `hbm_total` they are CPU ranks, and all of it is in DDR."""
    on_device, on_host = [0] * world_size, [0] * world_size
    for table in tables:
        home = on_host if table.kernel in HOST_KERNELS else on_device
        for shard in table.shards:
            home[shard.rank] += stored_bytes(table, shard)
            on_device[shard.rank] += _exchange_bytes(table, shard, world_size)
            if table.kernel == "fused_uvm_caching" and hbm_total:
                on_device[shard.rank] += _cache_bytes(table, shard)

    def footprint(device: int, host: int) -> Footprint:
        if not hbm_total:
            return Footprint(ddr=TierUse(static=device + host, dense=dense, kjt=kjt))
        hbm = TierUse(static=device, dense=dense, kjt=kjt)
        return Footprint(ddr=TierUse(static=host), hbm=hbm, hbm_total=hbm_total)

    return list(map(footprint, on_device, on_host))


def target_from_hosts(hosts: Iterable[tuple[int, Sequence[int]]]) -> int:
    """The "auto" target, from the DDR that each host has left and the replicas that each of its ranks is one of."""
    return int(sum(max(0, left) * fmean(1 / count for count in replicas) for left, replicas in hosts))


def _ids_in_batch(features: Iterable[Feature]) -> float:
    return sum(feature.pooling_factor * feature.batch_size for feature in features)


def _with_optimizer(table: StaticTable, weight_bytes: int) -> int:
    state = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 1 / table.dim, "adam": 2}[table.optimizer]
    return weight_bytes + ceil(weight_bytes * state)


def _cache_bytes(table: StaticTable, shard: Shard) -> int:
    """The cached rows, 4 bytes of index for every row, and 16 of bookkeeping for every cached one."""
    factor = table.cache_load_factor
    cached = ceil(round(shard.rows * shard.columns * table.element_bytes * factor, 3))
    return _with_optimizer(table, cached) + ceil(shard.rows * (4 + 16 * factor))


def _exchange_bytes(table: StaticTable, shard: Shard, world_size: int) -> int:
    """The IDs that reach a shard in a step, and the vectors that it sends back."""
    if not shard.rows:
        return 0
    senders = 1 if table.sharding == "data_parallel" else world_size
    ids = _ids_in_batch(table.features)
    if table.sharding in ROW_SPLITS:
        ids /= len(table.shards) // (table.dim // shard.columns)
    bags = sum(min(1.0, feature.pooling_factor) * feature.batch_size for feature in table.features)
    vectors = bags if table.pooled else ids
    return ceil(ids * senders * ID_BYTES) + ceil(vectors * senders * shard.columns * table.element_bytes)
