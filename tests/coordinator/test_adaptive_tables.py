"""Adaptive shares over real tables that are idle, or alike."""

import numpy as np
import pytest
import torch

from evictd.config import Config
from evictd.trials.replay.local_job import LocalJob
from evictd_worker import DynamicTBE, Table


class Pair:
    """Two tables in TBEs of their own, with room for `rows` between them."""

    def __init__(self, rows, seed=0):
        self.tbes = {name: DynamicTBE(name, [Table(name, 1)]) for name in "ab"}
        self.target = rows * self.tbes["a"].table_specs()[0].row_bytes
        self.job = LocalJob(list(self.tbes.values()), Config(memory_target=self.target, split="adaptive"))
        self.rng = np.random.default_rng(seed)

    def run(self, steps, batch=1024, **universes):
        """Look up the named tables, each evenly over so many IDs. Returns the last part of the target that a has."""
        for _ in range(steps):
            for name, universe in universes.items():
                self.tbes[name].observe({name: torch.from_numpy(self.rng.integers(universe, size=batch))})
            self.job.step()
        return self.job.status().tables["a"].share / self.target

    def rows(self, name):
        return self.tbes[name].counts()[name]


@pytest.mark.parametrize("universe", [30_000, 2**60])
def test_a_busy_table_gets_the_share_of_one_that_is_never_looked_up(universe):
    pair = Pair(20_000)
    assert pair.run(200, a=universe) > 0.95
    assert pair.rows("a") > 16_000


def test_a_table_that_goes_idle_loses_its_share_and_wins_it_back():
    pair = Pair(20_000)
    assert pair.run(100, a=30_000, b=30_000) == 0.5
    assert pair.run(300, a=30_000) > 0.9
    assert pair.run(300, b=30_000) < 0.1
    assert pair.rows("b") > 15_000


@pytest.mark.parametrize("universe", [5000, 2**60])
def test_an_idle_table_keeps_its_rows_while_the_busy_one_has_no_use_for_the_bytes(universe):
    pair = Pair(20_000)
    pair.run(60, a=universe, b=8000)
    trained = pair.rows("b")
    pair.run(400, a=universe)
    assert pair.rows("b") == trained > 7900


def test_an_idle_table_gives_up_little_more_than_the_busy_one_can_use():
    pair = Pair(20_000)
    pair.run(60, a=100, b=8000)
    pair.run(400, a=12_000)
    assert pair.rows("a") == 12_000
    assert pair.rows("b") > 3000


def test_two_identical_tables_of_400_000_rows_stay_near_even():
    pair = Pair(800_000)
    shares = [pair.run(10, 16_384, a=1_500_000, b=1_500_000) for _ in range(20)]
    assert min(map(pair.rows, "ab")) > 300_000
    assert shares == pytest.approx([0.5] * 20, abs=0.05)
