import json
import re
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.config import Config, load_config
from evictd.trials.replay.local_job import LocalJob
from evictd.trials.synthetic import drifting_events
from evictd_worker import DynamicTBE, Table
from tests.support.daemon import evictd

pytestmark = pytest.mark.xdist_group("replay")

ODD_NAME = '<img src=x> "é" [red]'


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    (events,) = drifting_events(folder, events=10_000).batches(10_000)
    items = [f"sku-{item:x}" for item in events.ids["item"]]
    rows = np.column_stack([events.ids["user"], items, items, np.arange(10_000)])
    np.savetxt(
        folder / "log.csv",
        rows,
        "%s",
        ",",
        header=f"user,item,{ODD_NAME},time",
        comments="",
        encoding="utf-8",
    )
    return folder / "log.csv"


def replay(log, *arguments, columns="user,item"):
    command = ["replay", log, "--id-columns", columns, "--dim", "8", "--batch-size", "100", *arguments]
    return CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False)


def figures(log, *arguments, **options):
    result = replay(log, *arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_every_combination_is_run(log):
    budgets = ["--memory-target", "64KiB,16KiB", "--memory-target", "16384", "32KiB"]
    found = figures(
        log, *budgets, "--policy", "lru,lfu", "--split", "thresholds,adaptive", "--time-column", "time"
    )
    runs = {(run["split"], run["policy"], run["memory_target"] // 1024): run for run in found["runs"]}
    assert list(runs) == [
        (s, p, m) for s in ("thresholds", "adaptive") for p in ("lru", "lfu") for m in (16, 32, 64)
    ]
    assert runs["thresholds", "lru", 32]["miss_rate"] != runs["thresholds", "lfu", 32]["miss_rate"]
    for run in runs.values():
        assert run["peak_bytes"] <= run["ceiling"]
        assert run["miss_rate"] == sum(table["misses"] for table in run["tables"].values()) / 20_000


def test_a_percentage_is_of_the_memory_that_no_eviction_needs(log):
    found = figures(log, "--memory-target", "50%,100%", "--dim", "item=32", columns="user,item,user+item")
    half, whole = found["runs"]
    assert whole["memory_target"] == whole["peak_bytes"] == found["without_eviction"]["peak_bytes"]
    assert whole["miss_rate"] == found["without_eviction"]["miss_rate"] < half["miss_rate"]
    assert 2 * half["memory_target"] - whole["memory_target"] in (0, 1)
    specs = DynamicTBE("tbe", [Table("item", 32), Table("user+item", 8)]).table_specs()
    assert [whole["tables"][spec.name]["row_bytes"] for spec in specs] == [spec.row_bytes for spec in specs]


@pytest.mark.parametrize(
    ("optimizer", "dtype", "flag"),
    [("adagrad", torch.float32, "fp32"), ("adam", torch.int8, "int8"), ("sgd", torch.bfloat16, "bfloat16")],
)
def test_a_replay_sees_what_a_job_that_trains_sees(tmp_path, optimizer, dtype, flag):
    (events,) = drifting_events(tmp_path, events=6000).batches(6000)
    users, bags = events.ids["user"][::2], events.ids["item"].reshape(-1, 2)
    pq.write_table(pa.table({"user": users, "item": bags.tolist()}), log := tmp_path / "log.parquet")
    found = figures(log, "--memory-target", "40%", "--optimizer", optimizer, "--dtype", f"item={flag}")
    (run,) = found["runs"]

    def make_tbe():
        return DynamicTBE("tbe", [Table("user", 8), Table("item", 8, dtype=dtype)], optimizer=optimizer)

    tbe, unlimited, peak = make_tbe(), make_tbe(), 0
    job = LocalJob([tbe], Config(memory_target=run["memory_target"]))
    for user, item in zip(torch.tensor(users).split(100), torch.tensor(bags).split(100), strict=True):
        inputs = {"user": user, "item": (item.flatten(), torch.arange(0, 200, 2))}
        sum(rows.sum() for rows in tbe(inputs).values()).backward()
        unlimited.observe(inputs)
        peak = max(peak, tbe.nbytes)
        job.step()
    assert {name: own.misses for name, own in tbe.stats().items()} == {
        name: own["misses"] for name, own in run["tables"].items()
    }
    assert (run["peak_bytes"], found["without_eviction"]["peak_bytes"]) == (peak, unlimited.nbytes)
    assert run["miss_rate"] > found["without_eviction"]["miss_rate"]


def test_a_log_without_a_header_replays_as_one_with_it(log, tmp_path):
    (tmp_path / "log.dat").write_bytes(log.read_bytes().partition(b"\n")[2].replace(b",", b"::"))
    bare = figures(tmp_path / "log.dat", "--memory-target", "16KiB", "--columns", "user,item,X1..X2")
    assert bare == figures(log, "--memory-target", "16KiB")


def test_tight_reaches_the_config(log, tmp_path):
    written = ["--max-miss-rate", "1", "--write-config", path := tmp_path / "evictd.toml"]
    (run,) = figures(log, "--memory-target", "64KiB", "--tight", *written)["runs"]
    assert run["peak_bytes"] <= run["ceiling"] == Config(memory_target=1, tight=True).ceiling_for(2**16)
    assert load_config(path).tight


def test_shares_cannot_follow_a_loss_without_a_model(log, tmp_path):
    (config := tmp_path / "evictd.toml").write_text(
        'memory_target = "1MiB"\nsplit = "adaptive"\nobjective = "loss"'
    )
    result = replay(log, "--config", config)
    assert (result.exit_code, '"loss" needs a model' in result.stderr) == (2, True)


def test_the_table_has_a_line_for_each_budget_and_table(log):
    (run,) = figures(log, "--memory-target", "32KiB")["runs"]
    result = replay(log, "--memory-target", "32KiB")
    lines = {line.split()[0]: line.split() for line in result.stdout.splitlines() if line}
    item = run["tables"]["item"]
    counts = [f"{item[key]:,}" for key in ("evictions", "evicted_ids", "returns", "turned_away")]
    assert lines["item"][1:7] == [f"{item['miss_rate']:.2%}", *counts, f"{item['peak_bytes'] / 1024:.1f}"]
    assert lines["32.0"][2] == f"{run['miss_rate']:.2%}"
    assert "Run 1 of 1: 32.0 KiB" in result.stderr


def test_the_config_is_for_the_smallest_budget_that_meets_the_rate(log, tmp_path):
    given, written = tmp_path / "given.toml", tmp_path / "written.toml"
    given.write_text(
        f"""memory_target = "1MiB"
        ceiling = "1.5MiB"
        victims = "over_keep"
        tables.user = {{trigger_count = 10_000, tbe = "people"}}
        tables.'{ODD_NAME}' = {{training_id_eviction_trigger_count = 30_000}}""",
        encoding="utf-8",
    )
    columns = f"user,{ODD_NAME}"
    trial = ["--config", given, "--memory-target", "16KiB,32KiB,64KiB"]
    middle = figures(log, *trial, columns=columns)["runs"][1]
    found = figures(
        log, *trial, "--max-miss-rate", middle["miss_rate"], "--write-config", written, columns=columns
    )

    config = load_config(written)
    assert (found["chosen"], config.memory_target, config.ceiling) == (1, 32 * 1024, 48 * 1024)
    assert (config.victims, config.tables["user"].tbe) == ("over_keep", "people")
    assert figures(log, "--config", written, columns=columns)["runs"] == [middle]
    assert CliRunner().invoke(cli, ["check", str(written)]).exit_code == 0


def test_with_a_disk_only_first_sightings_miss_until_its_target_is_passed(log, tmp_path):
    found = figures(log, "--memory-target", "30%", "--spill")
    ((run,), whole) = found["runs"], found["without_eviction"]
    assert (run["miss_rate"], run["turned_away"]) == (whole["miss_rate"], 0)
    assert run["peak_bytes"] <= run["ceiling"]
    for name, own in run["disk"]["tables"].items():
        assert own["spilled"] == run["tables"][name]["evicted_ids"] == own["ids"] + own["restored"]

    written = ["--max-miss-rate", "1", "--write-config", path := tmp_path / "evictd.toml"]
    (run,) = figures(log, "--memory-target", "30%", "--spill", tmp_path, "--disk-target", "64KiB", *written)[
        "runs"
    ]
    tables = run["disk"]["tables"].values()
    assert run["miss_rate"] > whole["miss_rate"]
    assert sum(own["dropped"] for own in tables) > 0
    assert 0.7 * 2**16 < sum(own["ids"] * own["row_bytes"] for own in tables) < 1.5 * 2**16
    assert (load_config(path).disk_target, load_config(path).tables["user"].spill) == (2**16, True)

    shown = replay(
        log, "--memory-target", "30%", "--spill", "--report", page := tmp_path / "report.html"
    ).stdout
    assert re.search(r"in memory +on disk +spilled +restored +dropped +disk bytes +waited", shown)
    assert "<th>restored</th>" in page.read_text()
    assert "--disk-target needs --spill" in replay(log, "--disk-target", "1MiB").stderr


def test_a_config_that_is_replaced_is_kept(log, tmp_path):
    (path := tmp_path / "evictd.toml").write_text(mine := 'memory_target = "10GiB"')
    for size in ("16KiB", "16KiB", "32KiB"):
        result = replay(log, "--memory-target", size, "--max-miss-rate", "1", "--write-config", path)
    first, second = sorted(tmp_path.glob("evictd.toml.*"))
    assert (first.read_text(), "16KiB" in second.read_text(), "32KiB" in path.read_text()) == (
        mine,
        True,
        True,
    )
    assert second.name in result.stderr


def test_many_alike_columns_are_told_of_once(tmp_path):
    (log := tmp_path / "log.csv").write_text("a,b,c,d,e\n" + "1,,,,\n1,2,3,4,5\n" * 9)
    result = replay(log, "--memory-target", "1MiB", columns="a,b,c,d,e")
    assert "look nothing up in it; 3 more columns have empty cells too" in result.stderr
    assert "66 B in each table" in result.stdout


def test_no_config_is_written_for_a_rate_that_no_budget_meets(log, tmp_path):
    result = replay(
        log, "--memory-target", "16KiB", "--max-miss-rate", "1%", "--write-config", tmp_path / "c.toml"
    )
    assert result.exit_code == 1
    assert "no budget tried misses at most 1.00%; the best was" in result.stderr
    assert not (tmp_path / "c.toml").exists()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, text):
        self.texts.add(text)


def test_the_report_stands_alone_and_keeps_names_as_text(log, tmp_path):
    report = tmp_path / "report.html"
    found = figures(log, "--memory-target", "10%,50%", "--report", report, columns=f"user,{ODD_NAME}")
    page = Page(report.read_text(encoding="utf-8"))
    assert (page.tags.count("svg"), page.tags.count("circle")) == (3, 2)
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert {ODD_NAME, "Miss rate against memory", "Memory over time"} <= page.texts
    assert {f"{run['miss_rate']:.2%}" for run in found["runs"]} <= page.texts


def test_another_process_repeats_a_replay_exactly(log, tmp_path):
    arguments = [
        "--memory-target",
        "8KiB,25%",
        "--split",
        "thresholds,adaptive",
        "--seed",
        "7",
        "--json",
        "--report",
    ]
    here = replay(log, *arguments, tmp_path / "here.html")
    fixed = ["--id-columns", "user,item", "--dim", "8", "--batch-size", "100"]
    there = evictd("replay", log, *fixed, *arguments, tmp_path / "there.html", env={"PYTHONHASHSEED": "1"})
    assert there.stdout == here.stdout
    assert (tmp_path / "there.html").read_bytes() == (tmp_path / "here.html").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory-target", "lots"], "--memory-target: 'lots' is not a size"),
        (["--memory-target", "0%"], "--memory-target: '0%' is not a percentage"),
        (["more.csv"], "'more.csv' is one argument too many"),
        (["--policy", "l2"], "--policy: "),
        (["--split", "even"], "--split: "),
        (["--dim", "0"], "--dim: '0' is not allowed"),
        (["--dim", "usr=4"], "--dim: there is no table 'usr'; the tables are user, item"),
        (["--dtype", "int4"], "--dtype: 'int4' is not allowed; write one of 'float32'"),
        (["--dtype", "usr=int8"], "--dtype: there is no table 'usr'"),
        (["--optimizer", "lamb"], "--optimizer: 'lamb' is not allowed"),
        (["--columns", "C9..C1"], "--columns: 'C9..C1' must count upwards"),
        (["--max-miss-rate", "20"], "write 0.2 or 20%"),
        (["--write-config", "c.toml"], "--write-config needs --max-miss-rate"),
        (["--report", "no/such/folder.html"], "cannot be written"),
        (["--time-column", "day"], "there is no column 'day'"),
    ],
)
def test_a_bad_option_is_refused_before_any_run(log, arguments, message):
    result = replay(log, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Run 1" not in result.stderr


def test_the_log_cannot_be_overwritten(log):
    assert "already reads or writes that file" in replay(log, "--report", log).stderr
