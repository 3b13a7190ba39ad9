"""From TorchRec's `ParameterSharding` to the part of a table that a rank holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evictd_core.accounting import COLUMN_SPLITS
from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.tables import Table


def local_table(table: Table, sharding: Any, rank: int, job_ranks: Sequence[int]) -> Table:
    """`rank`'s part of a table. It and the plan count within a process group, whose ranks are `job_ranks`."""
    if sharding.sharding_type == "data_parallel":
        placement = Placement(replica=rank, replicas=len(job_ranks), copy_ranks=tuple(sorted(job_ranks)))
        return replace(table, placement=placement)

    ranks_by_columns: dict[range, list[int]] = {}
    for holder, shard in zip(sharding.ranks, sharding.sharding_spec.shards, strict=True):
        start = shard.shard_offsets[1]
        ranks_by_columns.setdefault(range(start, start + shard.shard_sizes[1]), []).append(holder)

    # TorchRec sends row shard i to the i-th rank of the group or host, whatever order the plan lists them in.
    shards = len(next(iter(ranks_by_columns.values())))
    shard = rank % shards
    copies = sorted({job_ranks[holder] for holder in sharding.ranks if holder % shards == shard})
    placement = Placement(
        shard=shard,
        shards=shards,
        block=copies.index(job_ranks[rank]),
        blocks=len(copies),
        copy_ranks=tuple(copies),
    )
    columns = [column for span, holders in ranks_by_columns.items() if rank in holders for column in span]
    return replace(
        table,
        dim=len(columns),
        columns=None if columns == list(range(table.dim)) else tuple(columns),
        # A row shard sees only part of each bag. The collection divides once the parts are summed.
        pooling="sum" if shards > 1 else table.pooling,
        placement=placement,
    )


def check_equal_widths(plan: Mapping[str, Any]) -> None:
    """TorchRec sends all the unpooled rows of one sharding type as one matrix."""
    widths: dict[str, set[int]] = {}
    for name, sharding in plan.items():
        if sharding.sharding_type in COLUMN_SPLITS:
            seen = widths.setdefault(sharding.sharding_type, set())
            seen.update(shard.shard_sizes[1] for shard in sharding.sharding_spec.shards)
            if len(seen) > 1:
                raise InputError(
                    f"table {name!r}: the column shards of an EmbeddingCollection must all have one width,"
                    f" not {sorted(seen)}; choose a min_partition that divides the dim"
                )
