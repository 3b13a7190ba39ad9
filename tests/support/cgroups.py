"""Real limits on memory."""

import itertools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import missing

_numbers = itertools.count()


@contextmanager
def container(limit):
    """A cgroup of this test's own, below the one that the test runs in."""
    lines = Path("/proc/self/cgroup").read_text().splitlines() if sys.platform == "linux" else []
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in own:
        parent, limits = (
            f"/sys/fs/cgroup/memory{own['memory']}",
            {"memory.limit_in_bytes": limit, "memory.swappiness": 0},
        )
    else:
        parent, limits = f"/sys/fs/cgroup{own.get('', '')}", {"memory.max": limit, "memory.swap.max": 0}
    group = Path(parent, f"evictd-test-{os.getpid()}-{next(_numbers)}")
    try:
        try:
            group.mkdir()
            for name, value in limits.items():
                (group / name).write_text(str(value))
        except OSError as error:
            missing(
                f"a cgroup with a memory limit ({error})",
                "run as root on Linux, or delegate the memory controller",
            )
        yield group
    finally:
        if group.exists():
            group.rmdir()
