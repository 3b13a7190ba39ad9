"""evictd as it ships: a trainer with an agent, and a daemon that is told the budget and nothing about the tables."""

import tempfile
from dataclasses import dataclass

import torch

from benchmarks.quality.model import make_tbe, train
from evictd_worker import Agent
from tests.support.daemon import Daemon


@dataclass(frozen=True, kw_only=True)
class Setup:
    objective: str = "loss"
    tight: bool = True
    dtype: torch.dtype = torch.float32
    spills: bool = False

    def train(self, log, budget, seeds):
        """The AUC for each seed. The budget is the ceiling."""
        target = budget * 100 // (101 if self.tight else 110)
        flags = "--split", "adaptive", "--objective", self.objective, *["--tight"] * self.tight
        with Daemon("--memory-target", target, *flags) as daemon:
            return [self._train_once(log, budget, seed, daemon.address) for seed in seeds]

    def _train_once(self, log, budget, seed, address):
        with tempfile.TemporaryDirectory() as folder:
            tbe = make_tbe(log, seed, self.dtype, spill=folder if self.spills else None)
            with Agent([tbe], address, required=True) as agent:

                def step():
                    assert tbe.nbytes <= budget
                    agent.step()

                return train(log, tbe, after_step=step)
