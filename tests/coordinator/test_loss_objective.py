"""Shares that follow the loss."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from evictd.cli.status import render
from evictd.config import Config
from evictd.job.miss_costs import LEAST_COST, relative_costs
from evictd.trials.replay import local_job
from evictd_core.summaries import MissCost
from evictd_worker import DynamicTBE, Table
from tests.coordinator.test_adaptive import TABLES, TARGET, curve, shares
from tests.coordinator.test_disk_reports import lines_of, series
from tests.support.rig import Rig


def costs(*tables, scale=1.0):
    """Of tables with these means of −g·w and of (g·w)², and as many samples and misses each."""
    first, second = 10_000 * np.array(tables).T
    return relative_costs(
        np.full(len(tables), 10_000.0), scale * first, scale**2 * second, np.ones(len(tables))
    )


@pytest.mark.parametrize("scale", [1e-6, 1 / 512, 65_536])
def test_no_scale_of_the_loss_changes_the_costs(scale):
    tables = (0.01, 0.09), (-0.002, 0.02), (0.0, 0.001)
    assert costs(*tables, scale=scale) == pytest.approx(costs(*tables))


def test_rows_that_only_add_noise_cost_little_however_large_they_are():
    useful, noisy, faint = costs((0.0, 0.16), (-0.16, 0.16), (0.0, 1e-6))
    assert (useful / noisy, faint) == (pytest.approx(10, rel=0.05), LEAST_COST)


def test_a_table_without_samples_counts_as_average():
    samples = np.array([1e4, 1e4, 0])
    assert relative_costs(samples, 0 * samples, samples * [0.3, 0.1, 0], np.ones(3)) == pytest.approx(
        [1.5, 0.5, 1], rel=0.01
    )
    assert relative_costs(*np.zeros((4, 3))) is None


def run(hot_cost=MissCost(100, 0.0, 0.1), cold_cost=MissCost(100, 0.0, 10.0), **settings):  # noqa: B008
    """A byte saves four times the misses in `hot`, where a miss costs a hundredth."""
    rig = Rig(TARGET, **settings)
    (trainer,) = rig.join_all(
        {tbe: [replace(table, trigger_count=10**6)] for tbe, (table,) in TABLES.items()}
    )
    trainer.tables[0].curves = {"hot": replace(curve(0.8), cost=hot_cost)}
    trainer.tables[1].curves = {"cold": replace(curve(0.2), cost=cold_cost)}
    for _ in range(200):
        trainer.step(hot=100, cold=100)
    return rig


@pytest.mark.parametrize(
    ("settings", "cold_share", "lead"),
    [
        ({"split": "adaptive", "objective": "loss"}, 0.99, "Shares follow the loss"),
        ({"split": "adaptive"}, 0.01, "Shares adapt"),
        ({"objective": "loss"}, 0.5, "Advice"),
        ({}, 0.5, "Advice"),
    ],
)
def test_under_other_settings_it_is_advice(settings, cold_share, lead):
    rig = run(**settings)
    assert shares(rig)["cold"] / TARGET == pytest.approx(cold_share, abs=0.01)
    lines, metrics = lines_of(render(rig.status(), None)), series(rig)
    assert any(line.startswith(f"{lead}: 10% more memory") for line in lines)
    listed = lines[lines.index("table a miss costs share best for the loss") + 2 :][:2]
    assert [(line.split()[0], *line.split()[-2:]) for line in listed] == [
        ("hot", "9.9", "KiB"),
        ("cold", "966.7", "KiB"),
    ]
    assert metrics["table_miss_cost_ratio", "second", "cold"] == pytest.approx(2, rel=0.05)
    assert metrics["table_share_for_loss_bytes", "second", "cold"] > 0.98 * TARGET


def test_status_says_when_workers_send_no_costs():
    lines = lines_of(render(run(None, None, split="adaptive", objective="loss").status(), None))
    assert "No worker has said what a miss costs, so all misses count alike." in lines
    assert any(line.startswith("Shares adapt") for line in lines)


def test_a_cost_that_makes_no_sense_is_dropped():
    assert run(MissCost(1, float("nan"), 1.0), split="adaptive", objective="loss").status().dropped_statistics


class Model:
    """Two tables in TBEs of their own that miss alike, with room for a third of their IDs. One predicts the label."""

    UNIVERSE, BATCH = 12_000, 512

    def __init__(self, objective="loss", loss_scale=1.0):
        self.tbes = {name: DynamicTBE(name, [Table(name, 4)], lr=0.3) for name in "ab"}
        self.rows, self.loss_scale = 2 * self.UNIVERSE // 3, loss_scale
        self.target = self.rows * self.tbes["a"].table_specs()[0].row_bytes
        config = Config(memory_target=self.target, split="adaptive", objective=objective)
        self.job, self.random = (
            local_job.LocalJob(list(self.tbes.values()), config),
            torch.Generator().manual_seed(0),
        )

    def train(self, turnovers, telling):
        """Until the tables have missed so many times their rows. Returns the part of the target that a has."""
        until = self.misses() + turnovers * self.rows
        while self.misses() < until:
            ids = {name: torch.randint(self.UNIVERSE, (self.BATCH,), generator=self.random) for name in "ab"}
            labels = (torch.rand(self.BATCH, generator=self.random) < 0.1 + 0.8 * (ids[telling] % 2)).float()
            logits = sum(self.tbes[name]({name: ids[name]})[name].sum(1) for name in "ab")
            (
                self.loss_scale * torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
            ).backward()
            self.job.step()
        return self.job.status().tables["a"].share / self.target

    def misses(self):
        return sum(tbe.stats()[name].misses for name, tbe in self.tbes.items())


@pytest.mark.parametrize(("step_seconds", "loss_scale"), [(0.002, 1.0), (0.1, 1000.0), (2.0, 0.001)])
def test_shares_settle_within_a_few_turnovers_however_fast_the_steps_are(
    step_seconds, loss_scale, monkeypatch
):
    monkeypatch.setattr(local_job, "STEP_SECONDS", step_seconds)
    model = Model(loss_scale=loss_scale)
    assert model.train(6, "a") > 0.9
    assert model.train(6, "a") > 0.97, "the other is starved"
    assert model.train(8, "b") < 0.2, "and wins its share back"


def test_counting_misses_cannot_tell_them_apart():
    assert Model("misses").train(6, "a") == pytest.approx(0.5, abs=0.1)


def test_a_table_that_just_fits_keeps_its_rows_and_shares_come_to_rest(monkeypatch):
    monkeypatch.setattr(local_job, "STEP_SECONDS", 0.002)
    tbe, universe = DynamicTBE("tbe", [Table("telling", 8), Table("noise", 8)], lr=0.2), 20_000
    job = local_job.LocalJob([tbe], Config(memory_target=1400 * 1024, split="adaptive", objective="loss"))
    random, held = np.random.default_rng(0), []
    labels = torch.randn(universe, generator=torch.Generator().manual_seed(0))
    for _ in range(2000):
        telling, noise = torch.from_numpy(random.integers(universe, size=(2, 512)))
        rows = tbe({"telling": telling, "noise": noise})
        errors = (rows["telling"] + rows["noise"]).sum(1) / 3 - labels[telling]
        (errors + torch.from_numpy(random.normal(0, 0.3, 512))).square().mean().backward()
        job.step()
        held.append(tbe.counts()["telling"])
    assert min(held[1000:]) > 0.99 * universe
