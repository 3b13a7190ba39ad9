"""The demo's child processes."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from evictd.trials.demo.lifeline import GRACE_SECONDS

_START_SECONDS = 60


class DemoError(Exception):
    """A part of the demo failed. The message says which, and how."""


class Child:
    """A Python module in a process of its own, with its errors in a file."""

    def __init__(
        self, name: str, arguments: Sequence[str], scratch: Path, environment: Mapping[str, str]
    ) -> None:
        self.name, self._log = name, scratch / f"{name}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "evictd.trials.demo.lifeline", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches the demo alone, which stops its children in order
            )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._lifeline, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._unread = b""

    def messages(self) -> list[Any]:
        """The JSON lines that it has printed since the last call."""
        *lines, self._unread = (self._unread + (self._output.read() or b"")).split(b"\n")
        return [json.loads(line) for line in lines if line.startswith(b"{")]

    def log_lines(self) -> list[str]:
        return self._log.read_text(errors="replace").split("\n")[:-1]

    def last_words(self) -> str:
        """The end of its log, to follow a message."""
        return "".join(f": {line}" for line in self.log_lines()[-1:])

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            raise DemoError(f"{self.name} stopped with status {status}{self.last_words()}")

    def ask_to_stop(self) -> None:
        self._lifeline.close()

    def wait(self) -> None:
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS + 1)
        finally:
            self._process.kill()
            self._process.wait()
            self._output.close()


@contextmanager
def children(
    commands: Mapping[str, Sequence[str]], scratch: Path, environment: Mapping[str, str]
) -> Iterator[list[Child]]:
    """Start processes that stop together, however the block ends."""
    started: list[Child] = []
    with ExitStack() as stack:
        try:
            for name, arguments in commands.items():
                started.append(Child(name, arguments, scratch, environment))
                stack.callback(started[-1].wait)
            yield started
        finally:
            for child in started:
                child.ask_to_stop()


def wait_for_addresses(daemon: Child) -> tuple[str, str]:
    """The daemon's gRPC and metrics addresses, from its log."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        daemon.check()
        for line in daemon.log_lines():
            if line.startswith("{") and (entry := json.loads(line))["event"] == "listening":
                return entry["address"], entry["metrics"]
        time.sleep(0.02)
    raise DemoError(f"the daemon did not start within {_START_SECONDS} s")
