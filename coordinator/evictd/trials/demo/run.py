"""One run of the demo: start the processes, follow them, and check the daemon's figures against the tables.

Peak memory is the bytes of both ranks' tables after each step's lookups. The loss is the root mean squared error, with
each batch scored before it is learned from, so after the first pass of a `--duration` it flatters the model.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from evictd.client import Client
from evictd.trials.demo.messages import TRAINERS, Assignment, Progress
from evictd.trials.demo.processes import Child, DemoError, children, wait_for_addresses
from evictd.trials.events import EventFile
from evictd.trials.timeline import Timeline
from evictd_core.errors import InputError
from evictd_proto.channel import Credentials
from evictd_proto.v1 import operator_pb2 as operator

_POLL_SECONDS = 0.1
_SETTLE_SECONDS = 15
_RECENT_DECISIONS = 256


class Watcher(Protocol):
    def advanced(self, progress: Progress, status: operator.GetStatusResponse) -> None: ...

    def evicted(self, decision: operator.Decision) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Daemon:
    address: str
    metrics_address: str | None = None
    """Known only for a daemon that the demo started."""
    credentials: Credentials
    environment: Mapping[str, str]
    """For the trainers, whose agents read their credentials and their job's name from it."""
    process: Child | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    progress: Progress
    status: operator.GetStatusResponse
    timeline: Timeline
    evictions: Counter[str]
    """Decisions, by their first reason."""
    metrics: dict[str, dict[str, int]] | None
    """Each table's "ids", "bytes" and "evicted", as /metrics gave them while the trainers still held their rows."""


@contextmanager
def own_daemon(memory_target: int, scratch: Path, flags: Sequence[str] = ()) -> Iterator[Daemon]:
    """A daemon on free loopback ports, which the user's EVICTD_ settings do not reach. `flags` are `serve`'s."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EVICTD_")}
    command = ["evictd", "serve", "--memory-target", str(memory_target), "--log-format", "json"]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", *flags]
    with children({"the daemon": command}, scratch, environment) as (process,):
        address, metrics_address = wait_for_addresses(process)
        yield Daemon(
            address=address,
            metrics_address=metrics_address,
            credentials=Credentials(),
            environment=environment,
            process=process,
        )


def running_daemon(address: str) -> Daemon:
    credentials = Credentials.from_environment()
    with Client(address, credentials) as client:
        if client.status(1).ranks["live"]:
            raise InputError(f"the daemon at {address} already serves a job; the demo needs one to itself")
    return Daemon(address=address, credentials=credentials, environment=os.environ)


def train(
    daemon: Daemon,
    events: EventFile,
    scratch: Path,
    watcher: Watcher,
    *,
    seed: int = 0,
    duration: float | None = None,
    spill: Path | None = None,
) -> Outcome:
    commands = {}
    for rank in range(TRAINERS):
        assignment = Assignment(
            rank=rank,
            address=daemon.address,
            rendezvous=str(scratch / "rendezvous"),
            events_path=str(events.path),
            events=events.events,
            tables=list(events.tables),
            seed=seed,
            duration=duration,
            spill=str(spill) if spill else None,
        )
        commands[f"trainer {rank}"] = ["evictd.trials.demo.trainer", json.dumps(assignment)]
    with Client(daemon.address, daemon.credentials) as client:
        follower = _Follower(daemon, client, watcher)
        with children(commands, scratch, daemon.environment) as trainers:
            return follower.follow(trainers)


class _Follower:
    def __init__(self, daemon: Daemon, client: Client, watcher: Watcher) -> None:
        self._daemon, self._client, self._watcher = daemon, client, watcher
        self._status = client.status()
        self._shown = {(decision.id, decision.time) for decision in client.history(limit=_RECENT_DECISIONS)}
        self._has_pending = False
        self._evictions: Counter[str] = Counter()
        self._timeline = Timeline()

    def follow(self, trainers: list[Child]) -> Outcome:
        progress = self._poll(trainers)
        if not self._status.ranks["live"]:
            raise DemoError(f"the trainers did not reach the daemon{trainers[0].last_words()}")
        while not progress["finished"]:
            progress = self._poll(trainers)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline:
            address = self._daemon.metrics_address
            metrics = _scrape(address) if address else None
            progress = self._poll(trainers)
            if not self._has_pending and self._agrees(progress, metrics):
                return Outcome(
                    progress=progress,
                    status=self._status,
                    timeline=self._timeline,
                    evictions=self._evictions,
                    metrics=metrics,
                )
        raise DemoError(f"the daemon's figures did not match the tables' within {_SETTLE_SECONDS} s")

    def _poll(self, trainers: list[Child]) -> Progress:
        """Wait for news from the trainers, and then ask the daemon for its own."""
        messages: list[Progress] = []
        while not messages:
            time.sleep(_POLL_SECONDS)
            for process in filter(None, (self._daemon.process, *trainers)):
                process.check()
            messages = trainers[0].messages()
        for message in messages:
            for sizes in message["step_bytes"]:
                self._timeline.add(sizes)
        with suppress(InputError):  # training outlives a restart of the daemon, and so does its demo
            self._status = self._client.status()
            self._show_new(self._client.history(limit=_RECENT_DECISIONS))
        self._watcher.advanced(messages[-1], self._status)
        return messages[-1]

    def _show_new(self, decisions: list[operator.Decision]) -> None:
        ended = {
            (decision.id, decision.time): decision for decision in decisions if decision.state != "pending"
        }
        for key, decision in ended.items():
            if key not in self._shown:
                self._evictions[decision.reasons[0]] += decision.state == "done"
                self._watcher.evicted(decision)
        self._shown, self._has_pending = set(ended), len(ended) < len(decisions)

    def _agrees(self, progress: Progress, metrics: dict[str, dict[str, int]] | None) -> bool:
        for name, real in progress["tables"].items():
            reported = self._status.tables[name]
            if (reported.ids, reported.bytes) != (real["ids"], real["bytes"]):
                return False
            if reported.HasField("spill") and reported.spill.ids != progress["disk"][name]["ids"]:
                return False
            held = {"ids": real["ids"], "bytes": real["bytes"], "evicted": real["evicted"]}
            if metrics is not None and metrics.get(name) != held:
                return False
        return True


def _scrape(address: str) -> dict[str, dict[str, int]]:
    keys = {"evictd_table_ids": "ids", "evictd_table_bytes": "bytes", "evictd_evicted_ids_total": "evicted"}
    try:
        with build_opener(ProxyHandler({})).open(f"http://{address}/metrics", timeout=10) as response:
            text = response.read().decode()
    except OSError as error:
        raise DemoError(f"the daemon's /metrics cannot be read: {error}") from None
    tables: dict[str, dict[str, int]] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if key := keys.get(sample.name):
                figures = tables.setdefault(sample.labels["table"], dict.fromkeys(keys.values(), 0))
                figures[key] += int(sample.value)
    return tables
