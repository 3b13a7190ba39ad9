"""Telling a user how to get the packages of the worker extra."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

from evictd_core.errors import InputError

FOR_TABLES = ("numba", "torch", "xxhash")
WORKER_EXTRA = tuple(sorted((*FOR_TABLES, "pyarrow")))


def require_worker_extra(
    user: str, packages: Sequence[str] = WORKER_EXTRA, error: type[Exception] = InputError
) -> None:
    """The advice names the packages and not the extra, since evictd is on no index."""
    if missing := [name for name in packages if not find_spec(name)]:
        advice = f"{_installer()} {shlex.join(map(_with_its_bound, missing))}"
        raise error(f"{user} needs packages of the worker extra; run: {advice}")


def _installer() -> str:
    """A command that installs for this Python. The environments of uv and pipx have no pip."""
    python = shlex.quote(sys.executable)
    if find_spec("pip"):
        return f"{python} -m pip install"
    if shutil.which("uv"):
        return f"uv pip install --python {python}"
    return f"{python} -m ensurepip && {python} -m pip install"


def _with_its_bound(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):  # it runs from its sources
        for requirement in metadata.requires("evictd") or ():
            if found := re.match(rf"{package}[<>=][^;]*", requirement):
                return found[0].strip()
    return package
