"""Taking up a changed config, on SIGHUP or when the file changes."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evictd.config import RESTART_KEYS, Config
from evictd.config_file import MAX_FILE_BYTES
from evictd.daemon.logs import set_log_level
from evictd.daemon.streams import StreamServer
from evictd.job.machine import CoordinatorMachine
from evictd_core.errors import InputError

POLL_INTERVAL = 0.5


def content_of(path: Path | None) -> bytes | None:
    """A ConfigMap swaps a link on the way to the file, so compare what is read, not names or times."""
    if path is not None:
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    return None


class Reloader:
    def __init__(
        self, load: Callable[[], Config], machine: CoordinatorMachine, streams: StreamServer
    ) -> None:
        self._load, self._machine, self._streams = load, machine, streams

    async def watch(self, path: Path | None, loaded: bytes | None) -> None:
        """`loaded` is what the file held when the daemon read it."""
        previous = loaded
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            content = content_of(path)
            # Half of a file can be a valid config, so wait until it has stopped changing.
            if content != loaded and content == previous:
                loaded = content
                self.reload()
            previous = content

    def reload(self) -> None:
        old, journal = self._machine.config, self._machine.journal
        try:
            new = self._load()
            fixed = {key: getattr(old, key) for key in RESTART_KEYS if getattr(old, key) != getattr(new, key)}
            self._machine.reconfigure(replace(new, **fixed))
        except InputError as error:
            journal.config_problem = str(error)
            journal.warn("config_refused", cause=str(error))
            return
        journal.config_problem = ""
        set_log_level(new.log_level)
        journal.info("config_reloaded", memory_target=new.memory_target, disk_target=new.disk_target)
        if fixed:
            journal.warn("restart_needed", keys=list(fixed))
        self._streams.run()
