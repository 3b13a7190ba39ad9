"""How much memory this process may use, and how much of that is free.

The answer is the tightest of the machine's memory and the limits of the process's cgroup and its ancestors,
under cgroup v1 or v2. File cache counts as free, because the kernel drops it before it kills anything.
"""

import os
import re
import weakref
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from evictd_core.footprint import HostMemory


@dataclass(frozen=True)
class _Version:
    """What one version of cgroups calls things."""

    limits: tuple[str, ...]
    usage: str
    cache_keys: tuple[bytes, ...]


_V1 = _Version(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", (b"total_inactive_file", b"total_active_file")
)
_V2 = _Version(("memory.max", "memory.high"), "memory.current", (b"inactive_file", b"active_file"))


class _KernelFile:
    """A file that is kept open, because finding it costs more than reading it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # a thread may still be reading

    def read(self) -> bytes:
        return os.pread(self._descriptor, 16384, 0)


class _Cgroup:
    """One level of the hierarchy. Its limit is read anew each time, since a running pod can be resized."""

    def __init__(self, folder: Path, version: _Version, *, top: bool) -> None:
        self._limits = [_KernelFile(folder / name) for name in version.limits if (folder / name).exists()]
        self._usage = _KernelFile(folder / version.usage)
        self._stat = _KernelFile(folder / "memory.stat")
        self._cache_keys, self._inode = version.cache_keys, folder.stat().st_ino
        # A v1 container cannot see the cgroups above its own, but it is told their smallest limit.
        self._inherited: list[int] = []
        if top and (inherited := _field(self._stat.read(), b"hierarchical_memory_limit")):
            self._inherited = [inherited] if inherited < min(self._own_limits(), default=0) else []

    def _own_limits(self) -> list[int]:
        return [int(text) for file in self._limits if (text := file.read().strip()) != b"max"]

    def identity(self) -> str:
        """No two cgroups of a machine have one inode. Those above a container are known only by their limit."""
        return f"above:{self._inherited[0]}" if self._inherited else f"cgroup:{self._inode}"

    def read(self, machine_total: int) -> HostMemory | None:
        """None if this level sets no limit that could bind."""
        limit = min(self._own_limits() + self._inherited, default=machine_total)
        if limit >= machine_total:
            return None
        stat = self._stat.read()
        file_cache = sum(_field(stat, key) or 0 for key in self._cache_keys)
        used = max(0, int(self._usage.read()) - file_cache)
        return HostMemory(total=limit, free=max(0, limit - used))


class HostMemoryReader:
    """Finds the files once, under `root`, and reads them on each call."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._meminfo = _KernelFile(root / "proc/meminfo")
        self._cgroups = _find_cgroups(root)
        self._boot_id = root / "proc/sys/kernel/random/boot_id"

    def limit_id(self) -> str:
        """Every container on a machine reads the same boot ID. The cgroup with the tightest limit is added to it."""
        machine, total = (
            self._boot_id.read_text().strip(),
            (_field(self._meminfo.read(), b"MemTotal:") or 0) * 1024,
        )
        # Of equal limits the outermost binds first, and may be shared.
        limits = [
            (level.total, cgroup) for cgroup in reversed(self._cgroups) if (level := cgroup.read(total))
        ]
        return f"{machine}/{min(limits, key=lambda limit: limit[0])[1].identity()}" if limits else machine

    def read(self) -> HostMemory | None:
        meminfo = self._meminfo.read()
        total_kib, free_kib = _field(meminfo, b"MemTotal:"), _field(meminfo, b"MemAvailable:")
        if total_kib is None or free_kib is None:
            return None
        levels = [HostMemory(total=total_kib * 1024, free=free_kib * 1024)]
        levels += [level for cgroup in self._cgroups if (level := cgroup.read(total_kib * 1024))]
        return HostMemory(
            total=min(level.total for level in levels), free=min(level.free for level in levels)
        )


def read_host_memory() -> HostMemory | None:
    """The memory of this process's container or machine, or None where Linux's files are not to be had."""
    try:
        return _own_reader().read()
    except (OSError, ValueError):
        _own_reader.cache_clear()  # the process may have been moved, and its old cgroup removed
        return None


def memory_limit_id() -> str:
    """The same text for all processes that share this one's limit, whatever their host names; empty if unknown."""
    try:
        return _own_reader().limit_id()
    except (OSError, ValueError):
        return ""


@cache
def _own_reader() -> HostMemoryReader:
    return HostMemoryReader()


def _field(text: bytes, key: bytes) -> int | None:
    """The number on the line that starts with `key`."""
    _, found, rest = (b"\n" + text).partition(b"\n" + key + b" ")
    return int(rest.split(None, 1)[0]) if found else None


def _find_cgroups(root: Path) -> list[_Cgroup]:
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines()
    except OSError:
        return []
    paths = {
        name: path for _, names, path in (m.split(":", 2) for m in memberships) for name in names.split(",")
    }
    # A machine may mount both versions. The memory controller is then in v1, if v1 lists it.
    version, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get("", "/"))

    for mount in mounts:
        place, _, kind = mount.partition(" - ")
        filesystem, *_, options = kind.split()
        if filesystem != ("cgroup" if version is _V1 else "cgroup2"):
            continue
        if version is _V1 and "memory" not in options.split(","):
            continue
        mounted, mount_point = map(_unescape, place.split()[3:5])
        own = PurePosixPath(path)
        below = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
        top = root / mount_point.lstrip("/")
        folders = [top / level for level in (below, *below.parents)]
        return [
            _Cgroup(folder, version, top=folder == top)
            for folder in folders
            if all(os.access(folder / name, os.R_OK) for name in (version.usage, "memory.stat"))
        ]
    return []


def _unescape(text: str) -> str:
    """Undo the octal escapes with which mountinfo writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), text)
