"""Spilled rows in `check`, `explain` and `plan`."""

import json

import pytest
from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.config import load_config
from evictd.planning import make_plan
from evictd_core.spill import FIXED_BYTES, INDEX_ROW_BYTES

CONFIG = """\
version = 3
memory_target = "1GB"
disk_target = "10GB"

[hosts]
count = 2
ranks_each = 2
ddr = "8GiB"

[tables.user]
tbe = "sparse"
trigger_count = 30_000_000
row_bytes = 200
spill = true
sharding = "row_wise"

[tables.item]
tbe = "sparse"
trigger_count = 10_000_000
row_bytes = 200
disk_row_bytes = 250
spill = true
ranks = 0

[tables.shop]
trigger_count = 10_000_000
row_bytes = 100
"""
INDEX = INDEX_ROW_BYTES * (37_500_000 + 10_000_000) + 5 * FIXED_BYTES
ITEM_ROWS = (10**9 - INDEX) // 5 // 200


@pytest.fixture
def run(tmp_path):
    def run(command, *options, change=("", "")):
        (tmp_path / "evictd.toml").write_text(CONFIG.replace(*change))
        result = CliRunner().invoke(
            cli, [command, str(tmp_path / "evictd.toml"), *options], catch_exceptions=False
        )
        assert "(spilled)" not in result.output
        return json.loads(result.output) if "--json" in options else " ".join(result.output.split())

    return run


def test_the_flag_overrides_the_variable():
    environment = {"EVICTD_MEMORY_TARGET": "1GiB", "EVICTD_DISK_TARGET": "2 GiB"}
    assert load_config(None, {}, environment).disk_target == 2 * 2**30
    assert load_config(None, {"disk_target": "3GB"}, environment).disk_target == 3 * 10**9


def test_check_splits_the_disk_target_over_the_tables_that_spill(run):
    assert run("check", "--json")["disk"] == {
        "target": 10**10,
        "shares": {"user": 7_500_000_000, "item": 2_500_000_000},
        "keep_limits": {"user": 33_750_000, "item": 9_000_000},
    }
    assert "Disk target 9.3 GiB." in run("check")
    assert "Warning" not in run("check")
    assert "disk_target has no unit" in run("check", change=('"10GB"', "500"))
    assert "less than one row" in run("check", change=('"10GB"', '"500B"'))


def test_explain_takes_the_index_off_memory_and_judges_the_disk(run):
    spilled = ("--spilled", "user=30000000", "--spilled", "item=20000000")
    made = run("explain", *spilled, "--json")
    assert sum(made["shares"].values()) == 10**9 - INDEX_ROW_BYTES * 50_000_000 - 2 * FIXED_BYTES
    assert (made["evict"], made["disk"]["drop"]) == ({}, {"item": 9_000_000})
    assert "sparse fires (disk)" in run("explain", *spilled)
    assert "The index of spilled rows and any" in run("explain", "--spilled", "user=250000000")


def test_plan_shows_the_rows_in_both_tiers_and_the_disk_that_each_needs(run):
    made = run("plan", "--json")
    assert made["disk"]["tables"]["item"] == {
        "rows_in_memory": ITEM_ROWS,
        "rows_on_disk": 10_000_000,
        "rows_dropped": None,
        "restored_each_step": 1895,  # of 4 × 512 lookups, as 10 M of 10.8 M rows are on disk
        "disk_share": 2_500_000_000,
        "index_bytes": INDEX_ROW_BYTES * 10_000_000 + FIXED_BYTES,
    }
    assert sum(table["share"] for table in made["tables"].values()) == 10**9 - INDEX
    assert sum(rank["ddr"]["dynamic"] for rank in made["ranks"]) == 10**9
    assert made["disk"]["rank_bytes"] == [8_750_000_000, *[3_750_000_000] * 3]
    assert made["disk"]["host_bytes"] == [12_500_000_000, 7_500_000_000]
    text = run("plan")
    assert "3 3.5 GiB" in text
    assert made["disk_bound"]["ranks"][0] > 2 * 10**10 > made["disk_bound"]["ranks"][3]
    assert f"item {ITEM_ROWS:,} 10,000,000 – 1,895 2.3 GiB" in text
    assert "A step waits up to 28.6 ms for the disk, at 100,000 reads a second" in text


@pytest.mark.parametrize(
    ("distinct_ids", "fates"),
    [
        (500_000, (500_000, 0, 0, 0)),
        (2 * ITEM_ROWS, (ITEM_ROWS, ITEM_ROWS, 0, 1024)),
        (20_000_000, (ITEM_ROWS, 10_000_000, 10_000_000 - ITEM_ROWS, 1024)),
    ],
)
def test_plan_tells_what_becomes_of_the_ids_that_a_table_will_see(run, distinct_ids, fates):
    item = run("plan", "--json", change=("ranks = 0", f"distinct_ids = {distinct_ids}"))["disk"]["tables"][
        "item"
    ]
    assert (
        item["rows_in_memory"],
        item["rows_on_disk"],
        item["rows_dropped"],
        item["restored_each_step"],
    ) == fates


def test_without_a_disk_target_plan_keeps_every_id(tmp_path):
    (tmp_path / "evictd.toml").write_text(
        'memory_target = "1MB"\nhosts = {ddr = "1GiB", disk_reads = 1000}\n'
        "tables.t = {row_bytes = 100, spill = true, distinct_ids = 100_000}"
    )
    disk, in_memory = (
        make_plan(tmp_path / "evictd.toml").disk,
        (10**6 - INDEX_ROW_BYTES * 100_000 - FIXED_BYTES) // 100,
    )
    assert (disk.tables["t"].rows_on_disk, disk.tables["t"].rows_dropped) == (100_000 - in_memory, 0)
    assert (disk.host_bytes, disk.warnings) == ([2 * 100 * 100_000], [])
    assert disk.wait_seconds_each_step == pytest.approx(512 * (1 - in_memory / 100_000) / 1000, rel=0.01)


def test_plan_refuses_disks_that_are_too_small(run):
    text = run("plan", change=('ddr = "8GiB"', 'ddr = "8GiB"\ndisk = "10GB"'))
    assert text.endswith("It does not fit: host 0 needs 11.6 GiB of disk, and has 9.3 GiB")


def test_every_replica_needs_the_whole_of_a_table_on_its_disk(run):
    made = run("plan", "--json", change=('"row_wise"', '"data_parallel"'))
    assert made["disk"]["rank_bytes"][1:] == [15_000_000_000] * 3
    user, item = (table["restored_each_step"] for table in made["disk"]["tables"].values())
    assert made["disk"]["wait_seconds_each_step"] == (2 * user + item) / 100_000


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (('"10GB"', '"20GB"'), "38% of memory_target. Lower disk_target"),
        (('"10GB"', '"60GB"'), "nothing is left for the dynamic table 'user'"),
        (('disk_target = "10GB"', ""), "Warning: without a disk_target"),
        (("spill = true", "spill = false"), "no table has spill = true"),
    ],
)
def test_plan_warns(run, change, words):
    assert words in run("plan", change=change)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (('"10GB"', "0"), "disk_target: "),
        (("row_bytes = 200\nspill", "spill"), "tables.user: spills, so the size of a row must be given"),
        (("250\nspill = true", "250"), "add spill = true"),
        (("row_bytes = 100", "distinct_ids = 5"), "distinct_ids: is for a table that spills"),
        (("ranks = 0", "evictable = false"), "nothing to spill"),
        (("trigger_count = 30_000_000", "rows = 5\ndim = 4"), "spill: is for dynamic tables"),
    ],
)
def test_a_bad_config_names_its_key(run, change, complaint):
    assert complaint in run("check", change=change)
