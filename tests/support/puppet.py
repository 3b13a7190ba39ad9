"""A trainer in its own process that does what it is told, a line at a time. It starts quickly, without torch."""

import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

from evictd_core.footprint import Footprint, TierUse
from evictd_worker import Agent
from evictd_worker.host_memory import read_host_memory
from tests.support.counting import CopyingStore, spec
from tests.support.programs import ROOT

_PAGE = mmap.PAGESIZE


class Puppet:
    """`puppet.step(t=5)` calls the method of that name of a `Trainer` in the other process."""

    def __init__(self, cgroup=None, env=None):
        command = [sys.executable, "-m", __name__, *([str(cgroup)] if cgroup else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes)

    def __getattr__(self, method):
        def call(*arguments, **options):
            print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return call

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()


class _Memory:
    """Pages that the kernel really charges."""

    def __init__(self):
        self._pages, self.size = mmap.mmap(-1, 2**30, flags=mmap.MAP_PRIVATE), 0

    def resize(self, size):
        size = size // _PAGE * _PAGE
        if size < self.size:
            self._pages.madvise(mmap.MADV_DONTNEED, size, self.size - size)
        for page in range(self.size, size, _PAGE):
            self._pages[page] = 1
        self.size = size


class Trainer:
    def __init__(self):
        self._rows, self._ballast, self._copy = _Memory(), _Memory(), _Memory()

    def start(self, address, ids, *, row_bytes=100, footprint=0, **options):
        self._store = CopyingStore("tbe", [spec(name, row_bytes=row_bytes) for name in ids], ids=ids)
        self._rows.resize(self._store.nbytes)
        self._agent = Agent(
            [self._store], address, footprint=Footprint(ddr=TierUse(dense=footprint)), **options
        )

    def step(self, **new_ids):
        self._store.add(new_ids)
        self._agent.step()
        self._rows.resize(self._store.nbytes)
        return self._store.ids

    def allowance(self):
        return self._agent.allowance

    def connected(self):
        return self._agent.connected

    def close(self):
        self._agent.close()

    def begin_saving(self, staged):
        """A saver that stages keeps memory of its own, and drops the state dict at once."""
        self._copy.resize(self._store.copy())
        if staged:
            self._store.alive = 0

    def end_saving(self):
        self._copy.resize(0)
        self._store.alive = 0

    def leave_free(self, size):
        """Take all of the host's memory but so much. With None, give it all back."""
        self._ballast.resize(0 if size is None else self._ballast.size + read_host_memory().free - size)


if __name__ == "__main__":
    for cgroup in sys.argv[1:]:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    trainer = Trainer()
    for method, arguments, options in map(json.loads, sys.stdin):
        print(json.dumps(getattr(trainer, method)(*arguments, **options)), flush=True)
