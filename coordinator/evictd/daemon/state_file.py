"""The state file and its neighbour: an operator's overrides, and a mark while a job runs."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from operator import index
from pathlib import Path
from typing import Any, BinaryIO

from evictd.config import Config
from evictd.job.machine import RunningJob
from evictd_core.errors import InputError
from evictd_core.units import LARGEST
from evictd_proto.v1 import operator_pb2 as operator

FORMAT_VERSION = 2
"""2 has the ceiling. A file without one is still written as 1, which an older daemon reads too."""
MARK_VERSION = 1
_LARGEST_FILE = 2**16


def state_path(config: Config) -> Path | None:
    """The configured file, or one for this job and address. A daemon on a random port has no default."""
    if config.state_file:
        return Path(config.state_file)
    if config.listen.endswith(":0"):
        return None
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111
    name = re.sub(r"[^\w.]+", "-", f"{config.job or ''} {config.listen}", flags=re.ASCII).strip("-")
    return folder / "evictd" / f"{name[-200:]}.json"


def as_fields(overrides: operator.Overrides) -> dict[str, object]:
    fields: dict[str, object] = {"memory_target": overrides.memory_target or None, "paused": overrides.paused}
    return fields | {"ceiling": overrides.ceiling} if overrides.ceiling else fields


def read_overrides(path: Path | None) -> operator.Overrides:
    advice = "remove it to start without overrides"
    if path is None or (state := _read(path, FORMAT_VERSION, advice)) is None:
        return operator.Overrides()
    target, ceiling, paused = state.get("memory_target"), state.get("ceiling"), state.get("paused", False)
    are_sizes = all(size is None or (type(size) is int and 0 < size <= LARGEST) for size in (target, ceiling))
    if not (are_sizes and isinstance(paused, bool) and (ceiling is None or ceiling > (target or LARGEST))):
        raise InputError(f"the state file {path} holds impossible values; {advice}")
    return operator.Overrides(memory_target=target, ceiling=ceiling, paused=paused)


def write_overrides(path: Path, overrides: operator.Overrides) -> None:
    _write(path, {"version": FORMAT_VERSION if overrides.ceiling else 1, **as_fields(overrides)})


def read_mark(state_file: Path | None) -> RunningJob | None:
    """The job that an earlier daemon left running."""
    advice = "remove it if no job is running"
    if state_file is None or (mark := _read(path := _mark_path(state_file), MARK_VERSION, advice)) is None:
        return None
    if not (isinstance(mark.get("job"), str) and type(mark.get("world_size")) is int):
        raise InputError(f"the state file {path} holds impossible values; {advice}")
    return RunningJob(mark["job"], mark["world_size"])


def write_mark(state_file: Path, running: RunningJob | None) -> None:
    if running is None:
        _mark_path(state_file).unlink(missing_ok=True)
    else:
        mark = {"version": MARK_VERSION, "job": running.name, "world_size": running.world_size}
        _write(_mark_path(state_file), mark)


def _mark_path(state_file: Path) -> Path:
    return state_file.with_name(f"{state_file.name}.running")


def _read(path: Path, newest: int, advice: str) -> dict[str, Any] | None:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a closed folder)
        return None
    try:
        with path.open("rb") as file:
            state: dict[str, Any] = json.loads(file.read(_LARGEST_FILE))
        version = index(state["version"])
    except OSError as error:
        raise InputError(f"cannot read the state file {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"the state file {path} is damaged; {advice}") from None
    if version not in range(1, newest + 1):
        raise InputError(
            f"the state file {path} has version {version!s:.40}, and this evictd reads up to {newest}"
        )
    return state


def _write(path: Path, state: dict[str, object]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(state).encode() + b"\n")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A crash at any point leaves either the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        draft.unlink(missing_ok=True)  # on a full disk, it would take the room that an override needs
        raise
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
