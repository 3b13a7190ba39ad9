import json
import unicodedata

import pytest
from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.cli.serve import serve
from evictd.config import KEYS, load_config
from evictd_core.errors import InputError
from tests.support.programs import ROOT

CLEAN = """\
memory_target = "10GiB"

[tables.table0]
tbe = "tbe1"
trigger_count = 200000
keep_count = 180000
row_bytes = 512

[tables."user.café"]
tbe = "tbe1"
trigger_count = 300000
"""
EXAMPLE = str(ROOT / "examples/evictd.toml")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "evictd.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


def run(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("10GiB", "10 GiB"),
        CLEAN.replace("10GiB", "10gi"),
        CLEAN.replace('"10GiB"', str(10 * 2**30)),
        CLEAN.replace("200000", '"200_000"'),
        CLEAN.replace("200000", "2e5"),
        CLEAN.replace('"user.café"', 'user."café"'),
        unicodedata.normalize("NFD", CLEAN),
        "version = 1\n" + CLEAN.rstrip(),
    ],
)
def test_a_config_as_people_save_it_means_the_same(saved, content):
    assert load_config(saved(content)) == load_config(saved(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("memory_target", "memory_taget", ["memory_taget", "did you mean memory_target?", "allowed here"]),
        ("keep_count", "keep_cuont", ["tables.table0.keep_cuont", "did you mean keep_count?"]),
        ("200000", "0", ["tables.table0.trigger_count", "whole number from 1"]),
        ("180000", "-5", ["tables.table0.keep_count", "whole number from 1"]),
        ("180000", "200001", ["tables.table0.keep_count", "allowed: 1 to 200,000"]),
        ("10GiB", "10 gigs", ["memory_target", "'10 gigs' is not a size", "10GiB"]),
        ('"10GiB"', "10GiB", ["line 1", "in quotes"]),
        ('"10GiB"', "\u201c10GiB\u201d", ["line 1", "straight quotes"]),
        ('"user.café"', "café", ["line 9", "quote names with accents"]),
        ('memory_target = "10GiB"', "", ["memory_target", "is missing"]),
        ('"10GiB"', '"10GiB"\nceiling = "9GiB"', ["ceiling", "must be more than memory_target"]),
        ('"10GiB"', '"10GiB"\nscope = "world"', ["scope", "'job', 'rank'"]),
        ('"10GiB"', '"10GiB"\nversion = 5', ["version", "newer evictd"]),
        ("trigger_count = 300000", "", ["trigger_count, but not 'user.café'"]),
        ("keep_count", "training_id_keep_count", ["training_id_keep_count", "cannot be mixed"]),
        ("row_bytes = 512", 'ceiling = "11GiB"', ["tables.table0.ceiling", "unknown key"]),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_the_key_and_what_is_allowed(saved, old, new, parts):
    path = saved(CLEAN.replace(old, new, 1))
    result = run("check", path)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2
    assert all(part in line for part in [path, *parts]), line


def test_files_that_are_no_config_are_refused_by_name(saved, tmp_path):
    assert "line 9 is not UTF-8" in run("check", saved(CLEAN.encode("cp1252"))).stderr
    assert "larger than 4 MiB" in run("check", saved(b"#" * 5 * 2**20)).stderr
    assert "No such file" in run("check", str(tmp_path / "absent.toml")).stderr
    assert "Is a directory" in run("check", str(tmp_path)).stderr


def test_flags_override_the_environment_which_overrides_the_file(saved):
    path = saved('memory_target = 1\ncooldown = 1\nevery_steps = 1\ntoken_file = "token"')
    environment = {
        "EVICTD_COOLDOWN": "2",
        "EVICTD_EVERY_STEPS": "2",
        "EVICTD_PORT": "tcp://set.by.kubernetes",
    }
    config = load_config(path, {"every_steps": "3", "cooldown": None}, environment)
    assert (config.memory_target, config.cooldown, config.every_steps) == (1, 2, 3)
    assert config.token_file == path.replace("evictd.toml", "token")
    with pytest.raises(InputError, match=r"^EVICTD_MEMORY_TARGET: 'lots' is not a size"):
        load_config(path, {}, {"EVICTD_MEMORY_TARGET": "lots"})


def test_every_key_is_a_flag_and_is_documented():
    assert {parameter.name for parameter in serve.params} == {*KEYS, "config"}
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []


def test_explain_gives_the_shares_and_the_decision():
    answer = json.loads(
        run("explain", EXAMPLE, "--count", "table0=200", "--count", "table1=301", "--json").stdout
    )
    assert answer["shares"] == {"table0": 2 * 2**30, "table1": 3 * 2**30, "table2": 5 * 2**30}
    assert answer["evict"] == {"table0": 180, "table1": 270}
    shown = run("explain", EXAMPLE, "--count", "table0=100", "--count", "table1=450").stdout
    assert "tbe1 fires (id_count): 550 IDs > trigger 500" in shown
    assert "keeps 270" in shown
    assert "tbe2 does not fire" in shown


@pytest.mark.parametrize(
    ("count", "message"),
    [("tabel0=1", "no such table"), ("table0", "TABLE=N"), ("table0=-1", "whole number")],
)
def test_explain_refuses_a_bad_count(count, message):
    result = run("explain", EXAMPLE, "--count", count)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_check_prints_the_shares():
    assert "3.0 GiB" in run("check", EXAMPLE).stdout
    assert json.loads(run("check", EXAMPLE, "--json").stdout)["ceiling"] == 11 * 2**30


def test_names_stay_text_on_the_terminal(saved):
    shown = run("check", saved('memory_target = 100\n[tables."[bold]:smile:\\u202e"]')).stdout
    assert "[bold]:smile:\\u202e" in shown
    assert "\u202e" not in shown


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("memory_target = 4", "has no unit, so it is 4 bytes"),
        ('memory_target = "4096"', "has no unit"),
        ('memory_target = "1MiB"\n[tables.t]\nrow_bytes = 8\nfixed_bytes = "2MiB"', "'t' is at its floor"),
        ('memory_target = "256KiB"', None),
        ("memory_target = 10_000_000_000", None),
    ],
)
def test_check_warns_of_likely_slips(saved, text, warning):
    result = run("check", saved(text))
    assert (result.exit_code, "Warning" in result.stdout) == (0, bool(warning))
    assert (warning or "") in result.stdout


def test_version_and_help():
    assert run("--version").stdout.startswith("evictd 0.")
    overview = run("--help").stdout
    for name in cli.list_commands(None):
        assert f"  {name} " in overview
        assert "Options:" in run(name, "--help").stdout
