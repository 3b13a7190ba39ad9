"""`evictd demo` as a user runs it: a real daemon, two real trainers, real gRPC."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.cli.serve import serve
from evictd.config import load_config
from evictd.trials.demo.model import BATCH_SIZE, make_tbe
from evictd.trials.synthetic import drifting_events
from evictd_core import spill
from tests.support.daemon import EVICTD, Daemon, evictd
from tests.support.waiting import wait_until

EVENTS = 14_001  # the last batch has an odd size
(SPEC,) = make_tbe(["any"], 0).table_specs()
TARGET = 900 * SPEC.row_bytes + 4 * SPEC.fixed_bytes


@pytest.fixture
def ratings(tmp_path):
    """A Parquet log out of time order, whose items are bags of none, one or two strings; and its bags in time order."""
    (events,) = drifting_events(tmp_path, events=EVENTS).batches(EVENTS)
    users, items = (events.ids[name].tolist() for name in ("user", "item"))
    bags = [[f"sku-{item:x}", f"shop-{item % 9}"][: min(item % 50, 1 + item % 2)] for item in items]
    ids = {"user": [[user] for user in users], "item": bags}
    table = pa.table({"user": users, "item": bags, "stars": events.labels * 20, "time": np.arange(EVENTS)})
    pq.write_table(table.take(np.random.default_rng(0).permutation(EVENTS)), tmp_path / "ratings.parquet")
    columns = ["--id-columns", "user,item", "--label-column", "stars", "--time-column", "time"]
    return ["--data", tmp_path / "ratings.parquet", *columns], ids


@contextmanager
def running_demo(tmp_path, *arguments):
    """The demo in a process group of its own, as a shell starts it, with its output in a file."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with (tmp_path / "output").open("w") as output:
        demo = subprocess.Popen(
            [*EVICTD, "demo", *map(str, arguments)],
            stdout=output,
            stderr=output,
            env=os.environ | {"TMPDIR": str(scratch)},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    demo.output, demo.scratch = (tmp_path / "output").read_text, scratch
    try:
        yield demo
    finally:
        demo.kill()
        demo.wait()


def children_once(demo, text):
    wait_until(lambda: text in demo.output() or demo.poll() is not None, repr(text), 200)
    assert demo.poll() is None, demo.output()
    return psutil.Process(demo.pid).children(recursive=True)


def all_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_a_model_learns_while_its_tables_are_held_to_the_budget(ratings):
    arguments, ids = ratings
    result = evictd("demo", *arguments, "--memory-target", TARGET, "--json", env={"EVICTD_OBSERVE": "true"})
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert (found["events"], found["memory_target"], found["synthetic"]) == (EVENTS, TARGET, False)
    assert TARGET < found["peak_bytes"] <= found["ceiling"] == TARGET * 11 // 10
    assert found["without_eviction"]["loss"] < found["loss"] < 0.9 * found["baseline_loss"]
    assert (
        found["evictions"]
        == len(re.findall(r"^eviction \d+: .* (?:memory|local): ", result.stderr, re.MULTILINE))
        > 0
    )

    # Without eviction, each distinct ID has exactly one row in the whole job, and misses in its first batch alone.
    rows = misses = 0
    for name, column in ids.items():
        first_batch = {}
        looked_up = [(id_, event // BATCH_SIZE) for event, bag in enumerate(column) for id_ in bag]
        misses += sum(first_batch.setdefault(id_, batch) == batch for id_, batch in looked_up)
        rows += len(first_batch)
        table = found["tables"][name]
        assert table["lookups"] == len(looked_up)
        assert found["metrics"][name] == {key: table[key] for key in ("ids", "bytes", "evicted")}
        assert table["ids"] < len(first_batch) <= table["ids"] + table["evicted"] + table["turned_away"]
    lookups = sum(table["lookups"] for table in found["tables"].values())
    assert found["without_eviction"]["peak_bytes"] == rows * SPEC.row_bytes + 4 * SPEC.fixed_bytes
    assert found["without_eviction"]["miss_rate"] == misses / lookups < found["miss_rate"]


def test_with_a_disk_a_budget_costs_the_model_nothing(ratings, tmp_path):
    result = evictd(
        "demo",
        *ratings[0],
        "--memory-target",
        TARGET + 4 * spill.FIXED_BYTES,
        "--json",
        "--spill",
        tmp_path / "disk",
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    whole = found["without_eviction"]
    assert (found["loss"], found["miss_rate"]) == (whole["loss"], whole["miss_rate"])
    assert found["memory_target"] < found["peak_bytes"] <= found["ceiling"] < whole["peak_bytes"] / 2
    assert [(own["restored"] > 0, own["dropped"]) for own in found["disk"]["tables"].values()] == [
        (True, 0)
    ] * 2
    assert found["disk"]["wait_seconds"] > 0
    assert not any((tmp_path / "disk").iterdir())


def test_a_timed_run_against_a_daemon_shows_in_its_metrics(tmp_path):
    with (
        Daemon("--memory-target", "64KiB") as daemon,
        running_demo(tmp_path, "--address", daemon.address, "--duration", "2s") as demo,
    ):
        trainers = children_once(demo, "eviction 1:")
        assert len(trainers) == daemon.metric("evictd_workers", state="live") == 2
        assert 0 < daemon.metric("evictd_used_bytes") <= daemon.metric("evictd_ceiling_bytes")
        refused = CliRunner().invoke(cli, ["demo", "--address", daemon.address])
        assert "already serves a job" in refused.stderr

        assert demo.wait(100) == 0, demo.output()
        shown = demo.output()
        events, freed = (
            int(re.search(pattern, shown)[1].replace(",", ""))
            for pattern in (r"Trained on ([\d,]+) synthetic events", r"They freed ([\d,]+) IDs")
        )
        assert events < 200_000
        assert daemon.metric("evictd_lookups_total") == 2 * events
        assert daemon.metric("evictd_evicted_ids_total") == freed
        assert daemon.metric("evictd_workers", state="left") == 2
        assert re.search(r"peak memory +\d.* KiB +\d.* KiB", shown)
        assert all_gone(trainers)
        assert not list(demo.scratch.glob("evictd-*"))


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    with running_demo(tmp_path, "--duration", "4m", "--memory-target", "32KiB") as demo:
        children = children_once(demo, "eviction 1:")
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) != 0
        assert len(children) == 3
        assert all_gone(children)
        assert not list(demo.scratch.glob("evictd-*"))
        assert "Traceback" not in demo.output()


def starting_children(demo):
    children_once(demo, "Starting the trainers")
    return wait_until(
        lambda: len(found := psutil.Process(demo.pid).children()) == 3 and found, "the trainers"
    )


def test_the_daemon_gets_its_settings_and_all_stop_even_if_the_demo_is_killed(tmp_path):
    (log := tmp_path / "ratings.dat").write_text("1::20::5\n2::20::3\n")
    data = [
        "--data",
        log,
        "--columns",
        "user,item,stars",
        "--id-columns",
        "user,item",
        "--label-column",
        "stars",
    ]
    with running_demo(tmp_path, *data, "--duration", "4m", "--tight", "--objective", "loss") as demo:
        children = starting_children(demo)
        (command,) = (child.cmdline() for child in children if "serve" in child.cmdline())
        flags = serve.make_context("serve", command[command.index("serve") + 1 :]).params
        config = load_config(None, flags)
        assert (config.tight, config.split, config.objective) == (True, "adaptive", "loss")
        assert "2 events from ratings.dat" in demo.output()
        demo.kill()
        wait_until(lambda: all_gone(children), "the children to stop")


def test_a_trainer_that_dies_ends_the_demo_with_one_line(tmp_path):
    with running_demo(tmp_path, "--duration", "4m") as demo:
        children = starting_children(demo)
        wait_until(lambda: [child for child in children if '"rank": 1' in child.cmdline()[-1]], "rank 1")[
            0
        ].kill()
        assert demo.wait(60) == 1
        assert demo.output().splitlines()[-1] == "evictd: trainer 1 stopped with status -9"
        assert all_gone(children)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "x.csv", "--id-columns", "a"], "--data needs --id-columns and --label-column"),
        (["--id-columns", "a"], "name columns of --data"),
        (["--memory-target", "0"], "--memory-target: '0' is out of range"),
        (["--duration", "soon"], "--duration: 'soon' is not a duration"),
        (["--address", "unix:absent.sock", "--memory-target", "1MiB"], "has a budget of its own"),
        (["--address", "unix:absent.sock", "--tight"], "has settings of its own"),
        (["--objective", "auc"], "--objective: 'auc' is not allowed"),
        (["--address", "unix:absent.sock"], "cannot reach evictd at unix:absent.sock"),
        (["--data", "absent.csv", "--id-columns", "a", "--label-column", "b"], "absent.csv: "),
    ],
)
def test_a_bad_option_is_refused_in_one_line(arguments, message):
    result = CliRunner().invoke(cli, ["demo", *arguments], catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.stderr.splitlines()[-1]
