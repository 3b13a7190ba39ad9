"""The trainer's end. Ranks say what they hold, each writes its own files, and rank 0 then publishes them all."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.distributed import files, replica_sizes
from evictd_worker.distributed.copies import settle_spilled_rows
from evictd_worker.distributed.exports import contents, listing, planning
from evictd_worker.distributed.exports.contents import Index
from evictd_worker.distributed.exports.listing import Entry, ExportReport
from evictd_worker.distributed.exports.planning import Part
from evictd_worker.distributed.exports.shares import Output, Share, Suspects, Written
from evictd_worker.distributed.same_step import at_the_same_step
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables import DynamicTBE
from evictd_worker.topology import Topology


def save_export(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    topology: Topology | None = None,
    full: bool = False,
) -> ExportReport:
    """Publish the model's dynamic rows for `load_export`: all at first, and then what changed.

    All ranks call this together, between steps, with one folder that they all see. If it fails, it raises on all,
    and the next export makes up for it. A `topology` places plain `DynamicTBE`s, as the agent's does. With `full`,
    every reader takes a full copy.

    After 128 deltas, or once they outweigh it, a new full copy replaces the old. Only evictd's own subfolders are ever
    deleted, and none that a reader is on. Of two jobs that save to one folder at once, one raises an `OSError`. Plain
    `DynamicTBE`s may split IDs in any way, but an ID in two shards is refused.
    """
    what = f"export to {folder}"
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    tbes = [module for module in modules if isinstance(module, DynamicTBE)]
    with at_the_same_step(what, tbes) as ranks, ExitStack() as cleanup:
        settle_spilled_rows(tbes)
        save = _Save(Path(folder), cleanup)
        entries = ranks.decide(what, lambda: save.describe(model, topology, full=full), save.plan)
        suspects = ranks.decide(what, lambda: save.write(entries), save.collect)
        report = ranks.decide(what, lambda: save.check_suspects(entries[-1], suspects), save.publish)
        save.confirm(entries[0].id)
    return report


class _Description(NamedTuple):
    parts: list[Part]
    replicas: replica_sizes.Sizes
    wants_full: bool


class _Save:
    """The steps of one save on one rank, in order. `plan`, `collect` and `publish` are rank 0's alone."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._rank, self._world = rank_and_world()
        self._shares: list[Share] = []

    def describe(self, model: torch.nn.Module, topology: Topology | None, *, full: bool) -> _Description:
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}")
        default = (
            topology.placement(self._rank) if topology else Placement(shard=self._rank, shards=self._world)
        )
        for tbe in model.modules():
            if isinstance(tbe, DynamicTBE):
                placed = enumerate(table.placement or default for table in tbe.tables.values())
                if own := {number: placement for number, placement in placed if placement.replica == 0}:
                    self._shares.append(Share(tbe, own, os.path.realpath(self._folder)))
        parts = [part for share in self._shares for part in share.describe(declared=topology is not None)]
        return _Description(parts, replica_sizes.sizes_in(model.modules(), default), full)

    def plan(self, by_rank: list[_Description]) -> list[list[Entry]]:
        parts, sizes, full = zip(*by_rank, strict=True)
        if problem := replica_sizes.disagreement(sizes):
            raise InputError(problem)
        if not self._folder.is_dir():
            self._folder.mkdir(parents=True, exist_ok=True)
            files.sync(self._folder.parent)
        if not self._cleanup.enter_context(files.locked(self._folder, wait=False)):
            raise OSError(errno.EBUSY, "another job is writing to this folder")
        listing.tidy(self._folder)
        self._cleanup.callback(listing.tidy, self._folder)
        self._plan = planning.plan(self._folder, parts, full=any(full))
        for entry in self._plan.entries:
            (self._folder / entry.name).mkdir()
        return [self._plan.entries] * self._world

    def write(self, entries: Sequence[Entry]) -> list[Written]:
        if not (self._folder / entries[0].name).is_dir():
            raise InputError(
                f"rank {self._rank} does not see what rank 0 writes there; all ranks need one folder"
            )
        if not self._shares:
            return [Written() for _ in entries]
        with ExitStack() as opened:
            outputs = [Output(self._folder, entry, self._rank, opened) for entry in entries]
            for share in self._shares:
                share.write(outputs)
            return [output.finish() for output in outputs]

    def collect(self, by_rank: list[list[Written]]) -> list[list[Suspects]]:
        self._written = list(zip(*by_rank, strict=True))
        return [[suspects for written in self._written[-1] for suspects in written.suspects]] * self._world

    def check_suspects(self, entry: Entry, suspects: Sequence[Suspects]) -> None:
        for share in self._shares:
            share.check_suspects(self._folder / entry.name, suspects)

    def publish(self, _: object) -> list[ExportReport]:
        entries = []
        for entry, by_rank in zip(self._plan.entries, self._written, strict=True):
            export = self._folder / entry.name
            for path in export.glob("*.suspects"):
                path.unlink()
            sizes = {name: size for written in by_rank for name, size in written.sizes.items()}
            contents.write_index(
                export, Index(sizes, [section for written in by_rank for section in written.sections])
            )
            files.sync(export)
            routed = entry.routed and not any(written.suspects for written in by_rank)
            entries.append(replace(entry, routed=routed, nbytes=contents.size_of(export)))
        listing.publish(self._folder, self._plan.earlier.extended(entries, self._plan.full_cost))
        report = ExportReport(
            entries[0].number,
            full=entries[-1].full,
            deltas=sum(not entry.full for entry in entries),
            rows=sum(written.rows for by_rank in self._written for written in by_rank),
            evicted=sum(written.evicted for by_rank in self._written for written in by_rank),
        )
        return [report] * self._world

    def confirm(self, position: str) -> None:
        for share in self._shares:
            share.confirm(position)
