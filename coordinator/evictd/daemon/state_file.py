"""The one thing that the daemon stores: an operator's overrides."""

import json
import os
import re
from pathlib import Path

from evictd.config import Config
from evictd_core.errors import InputError
from evictd_core.units import LARGEST
from evictd_proto.v1 import operator_pb2 as operator

FORMAT_VERSION = 1


def state_path(config: Config) -> Path | None:
    """The configured file, or one for this job and address. A daemon on a random port has no default."""
    if config.state_file:
        return Path(config.state_file)
    if config.listen.endswith(":0"):
        return None
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111
    name = re.sub(r"[^\w.]+", "-", f"{config.job or ''} {config.listen}", flags=re.ASCII).strip("-")
    return folder / "evictd" / f"{name[-200:]}.json"


def read_overrides(path: Path | None) -> operator.Overrides:
    if path is None or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a closed folder)
        return operator.Overrides()
    advice = "remove it to start without overrides"
    try:
        state = json.loads(path.read_bytes())
        version, target, paused = state["version"], state.get("memory_target"), state.get("paused", False)
    except OSError as error:
        raise InputError(f"cannot read the state file {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"the state file {path} is damaged; {advice}") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"the state file {path} has version {version!r}, and this evictd reads {FORMAT_VERSION}"
        )
    if not isinstance(paused, bool) or not (
        target is None or (type(target) is int and 0 < target <= LARGEST)
    ):
        raise InputError(f"the state file {path} holds impossible values; {advice}")
    return operator.Overrides(memory_target=target, paused=paused)


def write_overrides(path: Path, overrides: operator.Overrides) -> None:
    """A crash at any point leaves either the old file or the new one."""
    state = {
        "version": FORMAT_VERSION,
        "memory_target": overrides.memory_target or None,
        "paused": overrides.paused,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    with draft.open("w") as file:
        file.write(json.dumps(state) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
