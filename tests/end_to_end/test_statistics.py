"""Miss curves, clocks and adaptive shares, with a real daemon, a real agent and real tables."""

import itertools
import math
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from evictd_core.summaries import MissCurve
from evictd_core.tables import TableStats
from evictd_worker import Agent, DynamicTBE, Table
from tests.support.counting import TrackingStore, spec
from tests.support.daemon import Daemon
from tests.support.waiting import step_until, wait_until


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


def test_bad_statistics_neither_end_the_stream_nor_raise(caplog):
    store = TrackingStore("tbe", [spec("t", 100)], {"t": MissCurve(steps=1, rows=[math.inf], hits=[-1])})
    sound = store.stats
    with Daemon("--memory-target", "1MiB") as daemon, Agent([store], daemon.address) as agent:
        store.stats = lambda: {"t": TableStats(lookups=math.nan)}
        step_until(agent, lambda: "dropped" in caplog.text, "the warning")
        store.stats = sound
        store.add({"t": 150})
        step_until(agent, lambda: daemon.status().tables["t"].lookups == 150, "sound totals")
        step_until(agent, lambda: store.ids["t"] == 90, "an eviction")
        assert not daemon.events("worker_returned")
    assert len(caplog.records) == 1


@contextmanager
def adaptive_pair(folder, rows):
    """A daemon with room for `rows` in two tables, and a function that looks the named ones up once."""
    tbe, rng = RecordedTBE("tbe", [Table("a", 1), Table("b", 1)]), np.random.default_rng(0)
    config = folder / "evictd.toml"
    config.write_text(f'memory_target = {rows * tbe.table_specs()[0].row_bytes}\nsplit = "adaptive"\n')
    with Daemon("--config", config) as daemon, Agent([tbe], daemon.address) as agent:

        def train(names, universe, batch):
            for _ in range(10):
                tbe.observe({name: torch.from_numpy(rng.integers(universe, size=batch)) for name in names})
                agent.step()
            a, b = (daemon.status().tables[name].share for name in "ab")
            return a / (a + b)

        yield tbe, train


def test_a_busy_table_gets_an_idle_ones_share_and_gives_it_back(tmp_path):
    with adaptive_pair(tmp_path, 20_000) as (_, train):
        wait_until(lambda: train("a", 30_000, 512) > 0.9, "the busy table to grow", 60)
        wait_until(lambda: train("b", 30_000, 512) < 0.7, "the other to win its share back", 60)


def test_two_identical_tables_of_400_000_rows_stay_near_even(tmp_path):
    with adaptive_pair(tmp_path, 800_000) as (tbe, train):
        while len(tbe.curves) < 2 * 12:
            assert train("ab", 1_500_000, 16_384) == pytest.approx(0.5, abs=0.11)
        assert min(tbe.counts().values()) > 250_000
