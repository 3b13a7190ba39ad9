"""One worker under a coordinator, both in this process.

As in training, a command that answers one step's report is carried out at the end of the next step.
"""

from collections.abc import Sequence

from evictd.config import Config
from evictd.job.in_memory import InMemoryJob
from evictd.job.status import snapshot
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker.agent.binding import Stores
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.machine import WorkerMachine
from evictd_worker.stores import Store

STEP_SECONDS = 0.1
"""How far the clock moves in a step. It matters to settings that are times, such as `cooldown`."""


class LocalJob:
    def __init__(self, tbes: Sequence[Store], config: Config) -> None:
        self.stores = Stores(tbes)
        self.declaration = Declaration(tbes=self.stores.tbes, incarnation="replay", job=config.job or "")
        self._worker = WorkerMachine(self.declaration, self.stores.counts(), steerable=self.stores.steerable)
        self._job = InMemoryJob(config)
        self._worker.take_stats(self.stores.measures(), self._job.now)
        self._job.attach(self._worker)
        self._job.exchange()
        self.stores.set_gate(self._worker)

    def step(self) -> None:
        """What `Agent.step` is to a trainer."""
        self.stores.step(self._worker, self._job.now)
        self._job.exchange(STEP_SECONDS)

    def status(self) -> operator.GetStatusResponse:
        return snapshot(self._job.coordinator.job, self._job.now)
