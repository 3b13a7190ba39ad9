"""A real daemon in its own process."""

import json
import os
import subprocess
import sys
import threading
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from evictd.client import Client
from tests.support.waiting import wait_until

EVICTD = [sys.executable, "-m", "evictd"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def evictd(*arguments, env=None, **options):
    """Run a command to its end."""
    command = [*EVICTD, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | (env or {}), **options
    )


class Daemon:
    """Use it as `with Daemon("--memory-target", "1MiB") as daemon`. Noise or an error in its log fails the test."""

    def __init__(self, *arguments, listen="127.0.0.1:0", env=None, credentials=None, command=EVICTD):
        self._arguments, self._env, self._credentials = list(map(str, arguments)), env or {}, credentials
        self._command, self.address = command, listen
        self.lines = []
        self.start()

    def start(self):
        """Also restarts it, at the same address."""
        ports = ["--listen", self.address, "--metrics-listen", "127.0.0.1:0"]
        command = [*self._command, "serve", *ports, *self._arguments]
        starts = len(self.events("listening"))
        self.process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | self._env
        )
        self._reader = threading.Thread(target=self._read, args=(self.process.stderr,), daemon=True)
        self._reader.start()
        wait_until(
            lambda: len(self.events("listening")) > starts or not self._reader.is_alive(), "the daemon", 60
        )
        assert len(self.events("listening")) > starts, "".join(self.lines)
        listening = self.events("listening")[-1]
        self.address, self.metrics_address = listening["address"], listening["metrics"]

    def _read(self, log):
        with log:
            for line in log:
                self.lines.append(line)

    def events(self, name):
        """The log's events of one kind."""
        entries = (json.loads(line) for line in list(self.lines) if line.startswith("{"))
        return [entry for entry in entries if entry["event"] == name]

    def client(self):
        return Client(self.address, self._credentials)

    def status(self):
        with self.client() as client:
            return client.status()

    def history(self):
        with self.client() as client:
            return client.history()

    def run(self, *arguments):
        """An operator's command against this daemon."""
        return evictd(*arguments, "--address", self.address)

    def get(self, path):
        with _DIRECT.open(f"http://{self.metrics_address}{path}", timeout=30) as response:
            return response.read().decode()

    def samples(self):
        return [
            sample
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
        ]

    def metric(self, name, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        self.kill()
        if kind is None:
            noise = [line for line in self.lines if not line.startswith("{") or '"level": "error"' in line]
            assert not noise, "".join(noise)
