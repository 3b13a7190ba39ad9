"""Installed as a user would, in a new environment outside the checkout. pip fetches the dependencies."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from evictd_core import installing
from evictd_core.errors import InputError
from evictd_worker.tables.native.cache import VERSION
from tests.support.daemon import Daemon
from tests.support.programs import ROOT, missing

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA = PROJECT["optional-dependencies"]["worker"]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env")
        self.evictd = [folder / "env/bin/evictd"]

    def run(self, *command, check=True):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            command, cwd=self.folder, env=clean, capture_output=True, text=True, timeout=280
        )
        assert not (check and result.returncode), result.stderr
        return result

    def pip(self, *arguments):
        return self.run(sys.executable, "-m", "pip", "--python", self.folder / "env/bin/python", *arguments)


def git(*arguments):
    if not (ROOT / ".git").exists():
        missing("the git repository", "run the tests in a clone")
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.splitlines()


def check_that_it_serves_bare(user):
    explained = user.run(
        *user.evictd, "explain", ROOT / "examples/evictd.toml", "--count", "table1=501", "--json"
    )
    assert json.loads(explained.stdout)["evict"] == {"table1": 270}
    with Daemon("--memory-target", "1MiB", command=user.evictd) as daemon:
        assert "1.0 MiB" in user.run(*user.evictd, "status", "--address", daemon.address).stdout


def advice_for(user, *command):
    (line,) = user.run(*user.evictd, *command, check=False).stderr.splitlines()
    return line.removeprefix(f"evictd: {command[0]} needs packages of the worker extra; run: ")


def lend_packages(site, *, but):
    """This environment's, so that torch need not be downloaded."""
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in package.name for name in ("evictd", but)) and not (site / package.name).exists():
            (site / package.name).symlink_to(package)


def lend_the_compiled_kernels(site):
    """They take half a minute to make."""
    for cached in (ROOT / "worker").rglob(f"*_{VERSION:08x}*.nb[ic]"):
        (target := site / cached.relative_to(ROOT / "worker")).parent.mkdir(exist_ok=True)
        shutil.copy(cached, target)


def test_a_wheel_from_git_has_every_committed_file_of_the_packages(tmp_path):
    committed = git(
        "ls-tree", "-r", "--name-only", "HEAD", "proto/evictd_proto", "core", "coordinator", "worker"
    )
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips want a host
    Environment(tmp_path).run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"evictd @ {url}")
    names = zipfile.ZipFile(next(tmp_path.glob("evictd-*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == {p.partition("/")[2] for p in committed}


def test_from_a_wheel_it_serves_bare_and_after_its_own_advice_it_trains(tmp_path):
    user = Environment(tmp_path)
    user.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
    user.pip("install", "--no-compile", next(tmp_path.glob("evictd-*.whl")))
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not (site / "torch").exists()
    check_that_it_serves_bare(user)
    assert "replay" in user.run(*user.evictd, "--help").stdout
    assert advice_for(user, "replay", "log.csv", "--id-columns", "a").endswith(shlex.join(EXTRA))
    imported = user.run(tmp_path / "env/bin/python", "-c", "from evictd_worker import Table", check=False)
    assert f"pip install {shlex.quote(EXTRA[0])}" in imported.stderr.splitlines()[-1]

    lend_packages(site, but="xxhash")
    user.run("sh", "-c", advice_for(user, "demo"))
    lend_the_compiled_kernels(site)
    ratings = "".join(f"{n % 50},{n * 7919 % 3000},{n % 5}\n" for n in range(2000))
    (tmp_path / "log.csv").write_text("user,item,rating\n" + ratings)
    flags = "--data log.csv --id-columns user,item --label-column rating --memory-target 64KiB --json"
    result = json.loads(user.run(*user.evictd, "demo", *shlex.split(flags)).stdout)
    assert (result["events"], result["evicted_ids"] > 0) == (2000, True)
    where = "import evictd_worker; print(evictd_worker.__file__)"
    assert user.run(tmp_path / "env/bin/python", "-c", where).stdout.startswith(str(site))


@pytest.mark.parametrize(
    ("uv", "installer"),
    [(True, "uv pip install --python {0}"), (False, "{0} -m ensurepip && {0} -m pip install")],
)
def test_without_pip_the_advice_names_another_way(tmp_path, monkeypatch, uv, installer):
    (tmp_path / "uv").touch(0o755 if uv else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    for absent in ("pip", "xxhash"):
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(InputError, match=re.escape(f"run: {installer.format(shlex.quote(sys.executable))} ")):
        installing.require_worker_extra("demo")


def test_no_text_sends_pip_to_an_index_for_evictd():
    assert (
        git("grep", "-nE", r"(pipx?|uv) (install|add) +(-[-a-zA-Z]+ +)*['\"]?evictd[^ ]*( [^@]|$)", ":!tests")
        == []
    )


def test_the_advice_for_another_torchrec_admits_the_tested_releases():
    upstream = pytest.importorskip("evictd_worker.torchrec.upstream")
    *command, wanted = shlex.split(re.search("`(.*)`", str(upstream._unsupported("is older")))[1])
    assert command == ["pip", "install", "--no-deps"]
    releases = ["1.6.0", "1.7.0", metadata.version("torchrec"), "1.9.2", "1.10.0"]
    assert list(Requirement(wanted).specifier.filter(releases)) == releases[1:-1]
