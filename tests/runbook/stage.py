"""Plays cures against incidents, and keeps the metrics from before and after for the real alert rules to judge."""

import asyncio
import re
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from click.testing import CliRunner

from evictd.cli.main import cli
from evictd.client import Client
from evictd.config import TableConfig
from evictd.daemon.metrics import Reading, families
from evictd.daemon.operators import Operators
from tests.deploy.test_alerts import RULES


class Recording(NamedTuple):
    """Scrapes, each as its time and its values by name and labels."""

    alert: str
    cure: str
    cured: bool
    scrapes: list


class Stage(ExitStack):
    """A job. `work` lets it go on for a moment."""

    scrapes, settling = 4, 2
    """How many make a recording, and how many moments a cure gets."""

    def record(self, alert, cure, *, cured):
        names, scrapes = set(re.findall(r"\w+", RULES[alert]["expr"])), []
        for number in range(self.scrapes):
            if number:
                self.work()
            values = {(s.name, *s.labels.items()): s.value for s in self.samples() if s.name in names}
            scrapes.append((self.now, values))
        return Recording(alert, cure, cured, scrapes)


class InMemory(Stage):
    """`step` is one step of training, and `steps` of them come between two scrapes."""

    def __init__(self, job, step=lambda: None, steps=10):
        super().__init__()
        self.job, self.step, self.steps = job, step, steps

    @property
    def now(self):
        return self.job.now

    def work(self):
        for _ in range(self.steps):
            began = self.now
            self.step()
            if self.now == began:
                self.job.exchange(0.1)

    def samples(self):
        return [s for family in families(Reading.of(self.job.coordinator, self.now)) for s in family.samples]

    def configure(self, **settings):
        self.job.coordinator.reconfigure(replace(self.job.coordinator.config, **settings))

    def configure_table(self, name, **counts):
        self.configure(tables={name: TableConfig(**counts)})

    def run(self, command):
        """The real command line and the daemon's own answers, with no network between them."""

        async def make():
            return Operators(self.job.coordinator, None, None, None)

        operators = asyncio.run(make())
        operators._now = lambda: self.now

        def call(_, request):
            return getattr(operators, request.DESCRIPTOR.name.removesuffix("Request"))(request)

        with mock.patch.object(Client, "call", call):
            result = CliRunner().invoke(cli, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output


INCIDENTS = []
"""Each is an alert, a cure in the runbook's words, what makes the incident, and what carries out the cure."""


def incident(alerts, cures):
    """Marks a function that returns a stage in trouble. Each cure gets a fresh one."""

    def register(make):
        INCIDENTS.extend((alert, cure, make, act) for alert in alerts.split() for cure, act in cures.items())
        return make

    return register


def play(alert, cure, make, act):
    with make() as stage:
        stage.work()
        before = stage.record(alert, cure, cured=False)
        act(stage)
        for _ in range(stage.settling):
            stage.work()
        return [before, stage.record(alert, cure, cured=True)]


def command(line):
    return lambda stage: stage.run(line)


def setting(**settings):
    return lambda stage: stage.configure(**settings)


def counts(table, **figures):
    return lambda stage: stage.configure_table(table, **figures)
