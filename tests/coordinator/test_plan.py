import json

import pytest
from click.testing import CliRunner

from evictd.cli.plan import plan
from evictd.planning import make_plan
from evictd_core.balance import balance
from evictd_core.errors import InputError
from tests.support.programs import ROOT

GiB = 2**30
TWO_BY_TWO = 'memory_target = "8GiB"\n[hosts]\ncount = 2\nranks_each = 2\nddr = "100GiB"\n'


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "job.toml").write_text(text)
        return tmp_path / "job.toml"

    return write


def run(path, *options):
    result = CliRunner().invoke(plan, [str(path), *options], catch_exceptions=False)
    return result.exit_code, json.loads(result.output) if options else result.output


def dynamic_tables(**trigger_counts):
    return "".join(f"[tables.{name}]\ntrigger_count = {count}\n" for name, count in trigger_counts.items())


def test_the_example_fits_and_shows_every_tier():
    status, text = run(ROOT / "examples/plan.toml")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0
    assert "user dynamic row_wise 0–3 160.0 GiB" in rows
    assert "HBM of each rank: 34.0 GiB usable" in rows
    assert "host 0–1 258.0 GiB 258.0 GiB █████████░ 95% 330.0 GiB" in rows
    assert "0 180.0 GiB – – – 180.0 GiB ███████░░░ 66%" in rows
    assert rows[-1] == "It fits."


def test_table_wise_tables_are_balanced_by_their_shares(config):
    text = 'memory_target = "10GiB"\n[hosts]\nranks_each = 2\nddr = "64GiB"\n'
    _, made = run(config(text + dynamic_tables(a=200, b=300, c=500)), "--json")

    shares = [table["share"] for table in made["tables"].values()]
    assert shares == [2 * GiB, 3 * GiB, 5 * GiB]
    assert [table["ranks"] for table in made["tables"].values()] == [[rank] for _, rank in balance(shares, 2)]
    assert [rank["ddr"]["dynamic"] for rank in made["ranks"]] == [5 * GiB, 5 * GiB]
    assert made["hosts"][0]["ddr"]["used"] == sum(rank["ddr"]["used"] for rank in made["ranks"])


def test_tables_go_to_different_hosts_first_and_avoid_a_pinned_one(config):
    made = make_plan(config(TWO_BY_TWO + dynamic_tables(a=3, b=2)))
    assert [placed.ranks for placed in made.tables] == [[0], [2]]
    made = make_plan(config(TWO_BY_TWO + dynamic_tables(a=3, b=2) + "ranks = 0\n"))
    assert [placed.ranks for placed in made.tables] == [[2], [0]]


def test_cpu_ranks_match_torchrecs_planner(config):
    text = """
        memory_target = 1
        hosts = { count = 2, ddr = "64GiB" }
        model = { batch_size = 2048, dense_parameters = "512MiB", dense_buffers = 4096 }
        tables.a = { rows = 50_000_000, dim = 128, pooling_factor = 10 }
        tables.b = { rows = 30_000_000, dim = 64, pooling_factor = 2.5 }
    """
    _, made = run(config(text), "--json")
    assert [rank["ddr"]["used"] for rank in made["ranks"]] == [28827750400, 10906456064]
    assert [rank["ddr"]["usage"] for rank in made["ranks"]] == pytest.approx([0.4935282118, 0.1867174401])


@pytest.mark.parametrize(
    ("sharding", "quarters"),
    {
        "table_wise": [4, 0, 0, 0],
        "row_wise": [1, 1, 1, 1],
        "table_row_wise": [2, 2, 0, 0],
        "column_wise": [2, 0, 2, 0],
        "table_column_wise": [2, 2, 0, 0],
        "grid_shard": [1, 1, 1, 1],
        "data_parallel": [4, 4, 4, 4],
    }.items(),
)
def test_each_sharding_type_spreads_the_share(config, sharding, quarters):
    made = make_plan(config(f'{TWO_BY_TWO}[tables.a]\ndim = 256\nsharding = "{sharding}"'))
    assert [load.dynamic for load in made.rank_ddr] == [part * 2 * GiB for part in quarters]


def test_it_says_what_does_not_fit_and_by_how_much(config):
    text = """
        memory_target = "12GiB"
        reserved = 0.5
        hosts = { count = 2, ddr = "20GiB", hbm = "10GiB" }
        model = { batch_size = 1, dense_parameters = "1GiB" }
        tables.user = { ranks = 1 }
    """
    status, printed = run(config(text))
    assert status == 1
    assert "host 1 is 2.0 GiB over: it needs 12.0 GiB of DDR, and 10.0 GiB is usable" in printed
    assert "rank 0 is 1.0 GiB over: it needs 6.0 GiB of HBM, and 5.0 GiB is usable" in printed
    assert "host 0 is" not in printed
    status, made = run(config(text), "--json")
    assert (status, made["fits"], made["hosts"][1]["ddr"]["excess"]) == (1, False, 2 * GiB)


def test_a_bound_that_does_not_fit_is_a_warning_and_counts_the_copies(config):
    text = "checkpoint_copies = 1\n" + TWO_BY_TWO.replace("8GiB", "50GiB") + dynamic_tables(a=1, b=1)
    status, printed = run(config(text))
    assert status == 0
    assert "its share, but:\n  host 0 may need 110.0 GiB of DDR, and 85.0 GiB is usable" in printed
    _, made = run(config(text), "--json")
    assert (made["fits"], made["fits_at_bound"], made["ceiling"]) == (True, False, 55 * GiB)
    rank = made["ranks"][0]
    assert [rank[key]["copies"] for key in ("ddr", "ddr_bound", "ddr_hard_bound")] == [
        25 * GiB,
        *[55 * GiB] * 2,
    ]
    assert made["ranks"][1]["ddr_bound"]["dynamic"] == 0


def test_an_observer_has_no_bound(config):
    _, made = run(config("observe = true\n" + TWO_BY_TWO + dynamic_tables(a=1)), "--json")
    assert (made["fits_at_bound"], made["hosts"][0]["ddr_bound"]) == (False, None)
    assert made["risks"] == ["observe = true limits nothing, so the tables have no bound"]


def test_auto_takes_what_the_hosts_have_left(config):
    text = TWO_BY_TWO.replace('"8GiB"', '"auto"') + '[model]\ndense_parameters = "2.5GiB"\n'
    made = make_plan(config(text + dynamic_tables(a=3, b=1)))
    left = (85 - 2 * 6 * 2.5) * GiB
    assert made.memory_target == pytest.approx(2 * left, rel=1e-4)
    assert [host.dynamic for host in made.host_ddr] == pytest.approx([left, left / 2], rel=1e-4)
    assert made.problems() == []

    full = make_plan(config(text.replace("2.5GiB", "10GiB") + dynamic_tables(a=1)))
    assert "nothing is left for the dynamic table 'a'" in full.problems()


def test_checkpoint_copies_count_against_the_hosts(config):
    text = 'memory_target = "50GiB"\nhosts.ddr = "100GiB"\n[tables.a]'
    status, printed = run(config(text))
    assert (status, printed.count("checkpoint_copies = 1 reserves it")) == (0, 1)
    status, printed = run(config(f"checkpoint_copies = 1\n{text}"))
    assert (status, printed.count("reserved for 1 checkpoint copy")) == (1, 1)
    assert "0 50.0 GiB 50.0 GiB – –" in " ".join(printed.split())
    assert "host 0 is 15.0 GiB over" in printed


def test_auto_leaves_room_for_checkpoint_copies_on_each_host(config):
    text = "checkpoint_copies = 1\n" + TWO_BY_TWO.replace('"8GiB"', '"auto"') + dynamic_tables(a=3, b=1)
    status, made = run(config(text), "--json")
    assert (status, made["version"], made["checkpoint_copies"]) == (0, 1, 1)
    assert made["memory_target"] == pytest.approx(85 * GiB, rel=1e-4)
    fullest = made["hosts"][0]["ddr"]
    assert fullest["dynamic"] == fullest["copies"] == pytest.approx(42.5 * GiB, rel=1e-4)


def test_rank_scope_gives_each_holder_an_even_part(config):
    made = make_plan(config('scope = "rank"\n' + TWO_BY_TWO + dynamic_tables(a=3, b=1)))
    assert [load.dynamic for load in made.rank_ddr] == [2 * GiB, 0, 2 * GiB, 0]


def test_a_table_that_is_not_evictable_takes_its_bytes_first(config):
    made = make_plan(
        config(TWO_BY_TWO + dynamic_tables(a=1, b=2**20) + "evictable = false\nrow_bytes = 1024")
    )
    assert [placed.size for placed in made.tables] == [7 * GiB, GiB]


def test_names_stay_text(config):
    _, printed = run(config(TWO_BY_TWO + '[tables."[red]\\u202e[2J"]'))
    assert "[red]\\u202e[2J" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memory_target = "1GiB"\n[tables.a]', "hosts.ddr: is missing"),
        (TWO_BY_TWO, "tables: is missing"),
        ("checkpoint_copies = 10\n" + TWO_BY_TWO, "checkpoint_copies: 10 is not allowed; write 0, 1"),
        ("checkpoint_copies = true\n" + TWO_BY_TWO, "checkpoint_copies: True is not allowed; write 0, 1"),
        (TWO_BY_TWO + "dram = 1", "hosts.dram: unknown key"),
        (TWO_BY_TWO.replace("count = 2", "count = 1e9"), "at most 16,384"),
        (TWO_BY_TWO + "[model]\nrow_skew = 0.5\n[tables.a]", "model.row_skew: 0.5 is not allowed"),
        (TWO_BY_TWO + "[model]\nbatch_size = 0", "model.batch_size: 0 is not allowed"),
        *[
            (f"{TWO_BY_TWO}[tables.a]\n{keys}", f"tables.a{problem}")
            for keys, problem in {
                'sharding = "rows"': ".sharding: 'rows' is not allowed",
                "ranks = [4]": ".ranks: .* from 0 to 3",
                "ranks = [0, 1]": ".ranks: .* takes one rank",
                'sharding = "table_row_wise"\nranks = [1, 2]': ".ranks: .* all ranks of one host",
                'sharding = "row_wise"\nranks = [1, 2]': ".ranks: .* all ranks",
                'sharding = "column_wise"\ndim = 64\nranks = [0, 1, 2]': ".ranks: 64 columns do not make 3",
                'sharding = "column_wise"': ".dim: is missing",
                "rows = 10": ".dim: is missing",
                "rows = 10\ntrigger_count = 5": ".trigger_count: is for dynamic tables",
                'kernel = "fused"': ".kernel: is for static tables",
                'rows = 10\ndim = 4\nkernel = "fused_uvm"': ".kernel: fused_uvm needs GPUs",
                "pooling_factor = nan": ".pooling_factor: nan is not allowed",
                "evictable = false": ": is not evictable, so its size must be given",
            }.items()
        ],
    ],
)
def test_mistakes_name_the_file_and_the_key(config, text, message):
    with pytest.raises(InputError, match=f"job.toml: .*{message}"):
        make_plan(config(text))
