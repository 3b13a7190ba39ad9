"""One of the demo's trainer processes.

Each ID has its row on one rank. In a step, each rank looks up the IDs that it owns, the ranks exchange
rows, each scores its own part of the batch, and the gradients go back to the owners. A twin of the model,
which no agent limits, trains alongside to measure what the run needs without eviction.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from evictd.trials.demo.messages import TRAINERS, Assignment, Progress, TableFigures
from evictd.trials.demo.model import BATCH_SIZE, LabelScale, make_tbe, predict
from evictd.trials.events import EventFile, Events
from evictd.trials.fates import DiskFigures, disk_figures
from evictd.trials.hashing import mix
from evictd.trials.spilling import INDEX, index_bytes
from evictd.trials.timeline import table_bytes
from evictd_worker import Agent, DynamicTBE

_STEPS_BETWEEN_MESSAGES = 16
_PACED_STEP_SECONDS = 0.02
"""A timed run is for watching, so it leaves the processor to others and moves slowly enough for a graph."""


def summed(tensor: Tensor) -> Tensor:
    """The sum over all trainers."""
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


class Trainer:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._rank, self._tables = assignment, assignment["rank"], assignment["tables"]
        self.tbe = make_tbe(self._tables, assignment["seed"], assignment["spill"])
        self._twin = make_tbe(self._tables, assignment["seed"])
        self._file = EventFile(
            path=Path(assignment["events_path"]), tables=tuple(self._tables), events=assignment["events"]
        )
        self._labels = LabelScale(float(next(self._file.batches(1)).labels[0]))
        self._events = 0
        self._squared_errors = torch.zeros(3, dtype=torch.float64)  # of the model, its twin and the baseline
        self._step_bytes: list[list[int]] = []

    def run(self, agent: Agent, stop: threading.Event) -> None:
        started, duration = None, self._assignment["duration"]
        for step, batch in enumerate(self._batches(), start=1):
            self._learn(batch)
            self._step_bytes.append([*table_bytes(self.tbe).values(), index_bytes(self.tbe)])
            agent.step()
            started = started or time.monotonic()  # after the first step, which may compile kernels
            elapsed = time.monotonic() - started
            if duration is not None:
                time.sleep(max(0, step * _PACED_STEP_SECONDS - elapsed))
            if step % _STEPS_BETWEEN_MESSAGES == 0:
                fraction = (
                    self._events / self._assignment["events"] if duration is None else elapsed / duration
                )
                fraction, stopping = summed(torch.tensor([fraction, stop.is_set()])).tolist()
                if stopping or fraction >= TRAINERS:
                    break
                self._tell(fraction / TRAINERS, finished=False)
        # Stay in the job, so that the last commands are carried out and the daemon's figures can be checked.
        while not summed(torch.tensor([float(stop.wait(0.02))])):
            agent.step()
            self._tell(1, finished=True)

    def _batches(self) -> Iterator[Events]:
        yield from self._file.batches(BATCH_SIZE)
        while self._assignment["duration"] is not None:
            yield from self._file.batches(BATCH_SIZE)

    def _learn(self, batch: Events) -> None:
        own_rows = torch.stack([self._look_up(tbe, batch) for tbe in (self.tbe, self._twin)])
        rows = summed(own_rows).requires_grad_()
        part = slice(self._rank, None, TRAINERS)
        predictions = torch.stack([predict(model_rows[part]) for model_rows in rows])
        errors = self._labels.errors(predictions, batch.labels[part])
        baseline = self._labels.errors(torch.zeros_like(predictions[:1]), batch.labels[part])
        self._squared_errors += torch.cat([errors, baseline]).square().sum(1)

        self._labels.add(batch.labels)
        (predictions - self._labels.standard(batch.labels[part])).square().sum().backward()
        own_rows.backward(summed(cast(Tensor, rows.grad)))
        self._events += len(batch)

    def _look_up(self, tbe: DynamicTBE, batch: Events) -> Tensor:
        """This rank's part of the mean of each bag's rows, as [events, tables, dim]. An empty bag gives zeros."""
        bags, lengths = {}, np.column_stack([batch.lengths[table] for table in self._tables])
        for table, ids in batch.ids.items():
            owned = np.flatnonzero(mix(ids) % TRAINERS == self._rank)
            offsets = np.searchsorted(owned, batch.lengths[table].cumsum() - batch.lengths[table])
            bags[table] = (torch.from_numpy(ids[owned]), torch.from_numpy(offsets))
        rows = tbe(bags)
        sums = torch.stack([rows[table] for table in self._tables], dim=1)
        return sums / torch.from_numpy(lengths).clamp(min=1).unsqueeze(2)

    def _tell(self, fraction: float, *, finished: bool) -> None:
        """Sum the figures of all ranks, and have the first pass them to the demo."""
        counts, sizes, stats = self.tbe.counts(), table_bytes(self.tbe), self.tbe.stats()
        tables = {}
        for name in self._tables:
            own = [counts[name], sizes[name], sum(stats[name].age_buckets)]
            own += [stats[name].lookups, stats[name].misses, stats[name].turned_away]
            ids, size, evicted, lookups, misses, turned_away = summed(torch.tensor(own)).tolist()
            tables[name] = TableFigures(
                ids=ids, bytes=size, evicted=evicted, lookups=lookups, misses=misses, turned_away=turned_away
            )
        twin = [self._twin.nbytes, sum(table.misses for table in self._twin.stats().values())]
        twin_bytes, twin_misses = summed(torch.tensor(twin)).tolist()
        model, unlimited, baseline = (summed(self._squared_errors) / self._events).sqrt().tolist()
        # The ranks take each step together, so these sums are of bytes that were held at one moment.
        steps = summed(torch.tensor(self._step_bytes)).tolist() if self._step_bytes else []
        self._step_bytes.clear()
        progress = Progress(
            events=self._events,
            fraction=fraction,
            tables=tables,
            disk=self._disk_figures(),
            loss={"model": model, "without_eviction": unlimited, "baseline": baseline},
            bytes_without_eviction=twin_bytes,
            misses_without_eviction=twin_misses,
            step_bytes=[dict(zip([*self._tables, INDEX], step, strict=True)) for step in steps],
            finished=finished,
        )
        if self._rank == 0:
            print(json.dumps(progress), flush=True)

    def _disk_figures(self) -> dict[str, DiskFigures]:
        figures = {}
        for name, own in disk_figures(self.tbe).items():
            ids, spilled, restored, dropped = summed(torch.tensor(list(own.values()))).tolist()
            figures[name] = DiskFigures(ids=ids, spilled=spilled, restored=restored, dropped=dropped)
        return figures


def main() -> None:
    assignment: Assignment = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist.init_process_group(
        "gloo", f"file://{assignment['rendezvous']}", rank=assignment["rank"], world_size=TRAINERS
    )
    trainer = Trainer(assignment)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    with Agent([trainer.tbe], assignment["address"]) as agent:
        trainer.run(agent, stop)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
