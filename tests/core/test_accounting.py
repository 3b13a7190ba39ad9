"""The expected bytes are what TorchRec 1.8's planner computes for the same tables."""

import pytest

from evictd_core.accounting import (
    KERNELS,
    SHARDING_TYPES,
    Feature,
    StaticTable,
    column_blocks,
    cut_into_shards,
    dense_bytes,
    kjt_bytes,
    rank_footprints,
)
from evictd_core.footprint import usable

GiB = 2**30


def table(sharding, rows, dim, blocks, features, **options):
    shards = cut_into_shards(sharding, rows, dim, blocks)
    return StaticTable(dim=dim, sharding=sharding, shards=shards, features=features, **options)


def footprints(tables, world_size, dense, hbm_total=0):
    kjt = kjt_bytes(feature for table in tables for feature in table.features)
    return rank_footprints(tables, world_size=world_size, dense=dense, kjt=kjt, hbm_total=hbm_total)


def test_two_gpus_with_the_defaults():
    features = [Feature(batch_size=512)]
    tables = [
        table("table_wise", 10_000_000, 128, [[0]], features),
        table("table_wise", 5_000_000, 64, [[1]], features),
    ]
    first, second = footprints(tables, 2, dense_bytes(268435456), 32 * GiB)

    assert (first.hbm.static, first.hbm.dense, first.hbm.kjt) == (5120532480, 1610612736, 163840)
    assert (first.hbm.total, second.hbm.total, first.ddr.total) == (6731309056, 2891046912, 0)
    assert first.hbm.total / usable(32 * GiB) == pytest.approx(0.2304786794)


def test_four_gpus_with_uvm_buffers_and_batch_sizes_by_feature():
    cached = [Feature(batch_size=4096, pooling_factor=20), Feature(batch_size=4096, pooling_factor=3.5)]
    short, long = Feature(batch_size=4096, pooling_factor=1.3), Feature(batch_size=1024, pooling_factor=50)
    tables = [
        table("row_wise", 200_000_001, 128, [range(4)], cached, kernel="fused_uvm_caching"),
        table("table_wise", 100_000_000, 64, [[2]], [long], kernel="fused_uvm"),
        table("column_wise", 20_000_000, 256, [[0], [1]], [short]),
    ]
    ranks = footprints(tables, 4, dense_bytes(1_000_000_000, 4_000_000), 80 * GiB)

    assert [rank.hbm.total for rank in ranks] == [21774551317, 21774551317, 11528679291, 11525991986]
    assert [rank.ddr.total for rank in ranks] == [25600000512, 25600000512, 51200000512, 25599998976]
    assert ranks[2].ddr.total / usable(256 * GiB, 0.25) == pytest.approx(0.2483526890)


def test_cpu_ranks_hold_everything_in_ddr():
    tables = [
        table("table_wise", 50_000_000, 128, [[0]], [Feature(batch_size=2048, pooling_factor=10)]),
        table("table_wise", 30_000_000, 64, [[1]], [Feature(batch_size=2048, pooling_factor=2.5)]),
    ]
    first, second = footprints(tables, 2, dense_bytes(536870912, 4096))

    assert (first.ddr.static, first.ddr.dense, first.ddr.kjt) == (25602424832, 3221229568, 4096000)
    assert (first.ddr.total, second.ddr.total, first.hbm.total) == (28827750400, 10906456064, 0)
    assert first.ddr.total / usable(64 * GiB) == pytest.approx(0.4935282118)


def test_a_replicated_table_serves_only_its_own_batch():
    tables = [table("data_parallel", 100_000, 32, [range(4)], [Feature(batch_size=1024)])]
    assert [rank.hbm.static for rank in footprints(tables, 4, 0, 40 * GiB)] == [12939264] * 4


@pytest.mark.parametrize(
    ("kernel", "optimizer", "hbm", "ddr"),
    [
        ("fused", "sgd", 256528384, 0),
        ("fused", "rowwise_adagrad", 258528384, 0),
        ("fused", "adam", 768528384, 0),
        ("fused_uvm", "sgd", 528384, 256000000),
        ("fused_uvm", "rowwise_adagrad", 528384, 258000000),
        ("fused_uvm", "adam", 528384, 768000000),
        ("fused_uvm_caching", "sgd", 55328384, 256000000),
        ("fused_uvm_caching", "rowwise_adagrad", 55728384, 258000000),
        ("fused_uvm_caching", "adam", 157728384, 768000000),
    ],
)
def test_kernels_and_optimizers(kernel, optimizer, hbm, ddr):
    features = [Feature(batch_size=512)]
    tables = [table("row_wise", 1_000_000, 128, [[0, 1]], features, kernel=kernel, optimizer=optimizer)]
    first = footprints(tables, 2, 0, 80 * GiB)[0]
    assert (first.hbm.static, first.ddr.static) == (hbm, ddr)


BLOCKS = {
    "table_wise": [[3]],
    "row_wise": [[0, 1, 2, 3]],
    "table_row_wise": [[2, 3]],
    "column_wise": [[3], [1], [1], [0]],
    "table_column_wise": [[0], [1]],
    "grid_shard": [[2, 3], [0, 1]],
    "data_parallel": [[0, 1, 2, 3]],
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("sharding", SHARDING_TYPES)
def test_every_weight_is_charged_once_for_each_replica_in_the_kernels_tier(sharding, kernel):
    tables = [table(sharding, 1000, 64, BLOCKS[sharding], [], kernel=kernel, optimizer="adam")]
    ranks = footprints(tables, 4, 0, GiB)

    replicas = 4 if sharding == "data_parallel" else 1
    stored = 3 * 1000 * 64 * 4 * replicas
    indexed_rows = 1000 * replicas * len(BLOCKS[sharding])
    hbm, ddr = {
        "fused": (stored, 0),
        "fused_uvm": (0, stored),
        "fused_uvm_caching": (0.2 * stored + indexed_rows * (4 + 16 * 0.2), stored),
    }[kernel]
    assert sum(rank.hbm.static for rank in ranks) == pytest.approx(hbm, abs=4)
    assert sum(rank.ddr.static for rank in ranks) == ddr
    holders = {rank for block in BLOCKS[sharding] for rank in block}
    assert {rank for rank in range(4) if ranks[rank].hbm.static + ranks[rank].ddr.static} == holders


@pytest.mark.parametrize(
    ("rows", "parts", "held"),
    [
        (10, 4, [3, 3, 3, 1]),
        (9, 4, [3, 3, 3, 0]),
        (5, 4, [2, 2, 1, 0]),
        (3, 8, [1, 1, 1, 0, 0, 0, 0, 0]),
        (1000003, 4, [250001, 250001, 250001, 250000]),
        (2**40 + 1, 7, [157073089683] * 6 + [157073089679]),
    ],
)
def test_rows_are_cut_as_torchrec_cuts_them(rows, parts, held):
    assert [shard.rows for shard in cut_into_shards("row_wise", rows, 16, [range(parts)])] == held


@pytest.mark.parametrize(
    ("dim", "narrowest", "blocks"),
    [
        *[(dim, 128, blocks) for dim, blocks in {64: 1, 128: 1, 256: 2, 300: 1, 320: 2, 384: 3}.items()],
        *[(64, 16, 4), (100, 8, 5), (96, 20, 4), (30, 4, 1), (24, 6, 3)],
    ],
)
def test_columns_are_cut_as_torchrec_cuts_them(dim, narrowest, blocks):
    assert column_blocks(dim, narrowest) == blocks
