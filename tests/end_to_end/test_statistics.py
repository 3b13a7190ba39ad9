"""Miss curves, clocks and adaptive shares, with a real daemon, a real agent and real tables."""

import itertools
import time

import numpy as np
import pytest
import torch

from evictd_worker import Agent, DynamicTBE, Table
from tests.support.daemon import Daemon
from tests.support.waiting import step_until


class RecordedTBE(DynamicTBE):
    """Keeps the curves that the agent takes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.curves = []

    def miss_curves(self):
        curves = super().miss_curves()
        self.curves += curves.values()
        return curves


def test_the_miss_curve_stays_true_through_evictions_at_32768_rows():
    tbe, steps = RecordedTBE("tbe", [Table("t", 1, trigger_count=32_768)]), itertools.count()

    def train():
        tbe.observe({"t": torch.arange(512) + 512 * next(steps)})
        return len(tbe.curves) >= 8

    with Daemon("--memory-target", "1GiB") as daemon, Agent([tbe], daemon.address) as agent:
        step_until(agent, train, "eight curves", 60)
        assert agent.connected
        assert len(daemon.events("decision")) >= 8
    # Every ID is new, so the bands hold all that were ever seen, and none is hit.
    ends = np.cumsum([curve.steps for curve in tbe.curves])
    for curve, end in zip(tbe.curves, ends, strict=True):
        assert 0.3 < sum(curve.rows) / curve.steps / (512 * (end - curve.steps / 2)) < 3
        assert sum(curve.hits) == 0


@pytest.mark.parametrize("off", [86_400, -86_400])
def test_one_bad_clock_reading_costs_no_row_and_expiry_goes_on(off, caplog):
    skews = iter([0, 0, off])
    tbe = DynamicTBE("tbe", [Table("t", 1, ttl_seconds=60)], clock=lambda: time.time() + next(skews, 0))
    with Daemon("--memory-target", "1MiB") as daemon, Agent([tbe], daemon.address) as agent:

        def daemon_counts(rows):
            step_until(agent, lambda: daemon.metric("evictd_table_ids") == rows, f"{rows} rows")

        for step in range(5):
            tbe.observe({"t": torch.arange(100) + 100 * step})
        daemon_counts(500)
        assert "the clock for ttl_seconds of table 't' jumped" in caplog.text

        tbe.clock = lambda: time.time() + 70
        tbe.observe({"t": torch.tensor([-1])})
        daemon_counts(1)
