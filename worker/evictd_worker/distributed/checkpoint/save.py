"""Writing a checkpoint."""

import copy
import inspect
import io
import os
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from evictd_core.errors import InputError
from evictd_worker.distributed import replica_sizes
from evictd_worker.distributed.checkpoint import folder, models, nesting, rank_extras, schedules
from evictd_worker.distributed.checkpoint.manifest import Manifest, checksum, item_key
from evictd_worker.distributed.checkpoint.rows import PieceWriter
from evictd_worker.distributed.copies import settle_spilled_rows
from evictd_worker.distributed.files import EagerFile
from evictd_worker.distributed.same_step import at_the_same_step
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables.cautions import warn
from evictd_worker.tables.saving.state_dicts import holding
from evictd_worker.topology import Topology

_Summary = tuple[dict[str, rank_extras.Digest], replica_sizes.Sizes]


def save_checkpoint(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | StorageWriter,
    extra: Mapping[str, Any] | None = None,
    *,
    topology: Topology | None = None,
) -> None:
    """Save a model with its dynamic tables' rows, optimizer state and scores. All ranks call this together.

    `extra` is saved beside it: optimizers, schedulers, counters. A `topology` places plain `DynamicTBE`s, as the
    agent's does. If it fails, every rank raises, and the checkpoint that was at `path` is still whole.

    On several ranks it is refused in a signal's handler, and on another thread unless training waits for it.
    Then all ranks must call from such a thread, within 20 seconds. To write in the background, use `dcp.async_save`.

    With a storage writer other than `FileSystemWriter`, only the storage can make a save atomic, so save to a new place
    each time. Sparse tensors are refused, and so is a `ZeroRedundancyOptimizer`, whose state is on one rank only.
    """
    writer = path if isinstance(path, StorageWriter) else FileSystemWriter(folder.local_path(path))
    what = f"cannot save checkpoint {getattr(writer, 'checkpoint_id', path)}"
    tbes = models.tbes_of(model)
    with at_the_same_step(what, tbes) as ranks, holding(tbes), ExitStack() as held:
        settle_spilled_rows(tbes)
        save = _Save(writer, held)
        manifest = ranks.decide(
            what, lambda: save.collect(model, {} if extra is None else extra, topology), save.begin
        )
        plan = ranks.decide(what, lambda: save.plan(manifest), save.divide)
        warn(*ranks.decide(what, lambda: save.write(plan), save.finish))


class _Save:
    """The steps of `torch.distributed.checkpoint.save`, with rows, checksums and a commit added.

    They come in pairs: every rank takes the first, and rank 0 takes the second with what all of them returned.
    """

    def __init__(self, writer: StorageWriter, held: ExitStack) -> None:
        self._writer, self._held, self._planner = writer, held, _Planner()
        self._rank = rank_and_world()[0]
        self._folder = Path(writer.path) if type(writer) is FileSystemWriter else None
        self._cautions: list[str] = []

    def collect(
        self, model: torch.nn.Module, extra: Mapping[str, Any], topology: Topology | None
    ) -> _Summary:
        models.check(model, extra)
        self._model_state = models.ordinary_state(model)
        self._extras = {name: nesting.state_of_extra(name, value) for name, value in extra.items()}
        self._schedules = {}
        for path, owner in nesting.statefuls(extra):
            schedules.take_out(owner, nesting.get(self._extras, path))
            if schedule := schedules.schedule_of(owner):
                self._schedules[nesting.key_of(path)] = schedule
        for path, value in nesting.leaves({models.MODEL: self._model_state, **self._extras}):
            if type(value) is Tensor and value.layout != torch.strided:
                raise InputError(
                    f"{nesting.key_of(path)!r} is sparse, which torch.distributed.checkpoint cannot store"
                )
        given = topology.placement(self._rank) if topology else None
        for tbe in models.tbes_of(model):
            for number, table in enumerate(tbe._tables.values()):
                if not ((placement := table.placement or given) and placement.replica):
                    name = f"evictd/{self._rank}/{len(self._planner.pieces)}"
                    self._planner.pieces[name] = PieceWriter(tbe._live_piece(number, given))
        compared = extra.items() if rank_and_world()[1] > 1 else ()
        digests = {str(name): rank_extras.digest(name, value, self._extras[name]) for name, value in compared}
        return digests, replica_sizes.sizes_in(models.tbes_of(model), given)

    def begin(self, summaries: list[_Summary]) -> list[Manifest]:
        digests, sizes = zip(*summaries, strict=True)
        separate, self._cautions = rank_extras.compare(digests)
        self._cautions += filter(None, [replica_sizes.disagreement(sizes)])
        if self._folder:
            self._commit = self._held.enter_context(folder.saving(self._folder))
            if folder.has_checkpoint(self._folder) and not getattr(self._writer, "overwrite", True):
                raise InputError("there is one already, and the writer has overwrite=False")
        return [
            Manifest(uuid.uuid4().hex, minor_version=1, ranks=len(digests), separate_extras=separate)
        ] * len(digests)

    def plan(self, manifest: Manifest) -> SavePlan:
        extras = {
            rank_extras.own_name(name, self._rank * (str(name) in manifest.separate_extras)): state
            for name, state in self._extras.items()
        }
        state = {models.MODEL: self._model_state, **extras}
        manifest.number_keys, manifest.schedules = list(nesting.number_keys(state)), self._schedules
        self._planner.manifest = manifest
        if self._folder:
            self._writer = copy.copy(self._writer)
            self._writer.fs = _EagerFileSystem()  # type: ignore[attr-defined]
        self._writer.reset(self._folder and self._folder / folder.subfolder(manifest.save))
        self._planner.set_up_planner(state, self._writer.storage_meta(), self._rank == 0)
        takes_rank = "kwargs" in inspect.signature(self._writer.set_up_storage_writer).parameters
        self._writer.set_up_storage_writer(self._rank == 0, **({"rank": self._rank} if takes_rank else {}))
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def write(self, plan: SavePlan) -> tuple[list[WriteResult], Manifest]:
        results = self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()
        self._planner.check_unchanged()
        return results, self._planner.manifest

    def finish(self, written: list[tuple[list[WriteResult], Manifest]]) -> list[list[str]]:
        manifest, results = written[0][1], [each for each, _ in written]
        for _, own in written[1:]:
            manifest.merge(own)
        manifest.add_to(self._metadata)
        if self._folder:
            places = [result.storage_data for own in results for result in own]
            for place in places:
                place.relative_path = f"{folder.subfolder(manifest.save)}/{place.relative_path}"
            if not all((self._folder / name).exists() for name in {place.relative_path for place in places}):
                if folder.has_checkpoint(self._folder):
                    raise InputError(
                        "the ranks do not all see this folder, so its checkpoint was left as it is"
                    )
                self._cautions.append(
                    f"ranks do not share {self._folder}; it loads only once all their files are in it"
                )
        self._writer.finish(self._metadata, results)
        if self._folder:
            self._commit(manifest.save)
        return [self._cautions] * len(written)


class _EagerFileSystem(FileSystem):
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        return EagerFile(Path(path))  # A writer only writes, and all its files are new.


class _Planner(DefaultSavePlanner):
    """Copies rows only when the writer asks for them, and notes the checksum of every item."""

    manifest: Manifest

    def __init__(self) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)  # As under DDP, rank 0's buffers are the model's.
        self.pieces: dict[str, PieceWriter] = {}
        self._rows: dict[str, Callable[[], io.BytesIO]] = {}
        self._tensors: dict[str, Tensor] = {}
        # A trainer that hands saving to a thread goes on until its next lookup, and may take a dense step first.
        self._copies_tensors = threading.current_thread() is not threading.main_thread()

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        """Rows join only now, so the library's own tools do not take them for pickles."""
        for name, piece in self.pieces.items():
            self.manifest.labels[name] = vars(piece.label)
            self.manifest.minor_version = max(self.manifest.minor_version, piece.minor_version)
            self._rows.update(piece.items(self.manifest.save, name))
        added = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self._rows]
        return super().finish_plan(replace(new_plan, items=[*new_plan.items, *added]))

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        make, key = self._rows.get(write_item.index.fqn), item_key(write_item.index)
        data = make() if make else super().resolve_data(write_item)
        if isinstance(data, Tensor):
            data = self._tensors[key] = data.detach().to("cpu", copy=self._copies_tensors)
        self.manifest.checksums[key] = checksum(data if isinstance(data, Tensor) else data.getbuffer())
        return data

    def check_unchanged(self) -> None:
        for key, tensor in self._tensors.items():
            if checksum(tensor) != self.manifest.checksums[key]:
                raise InputError(f"another thread changed {key.rpartition('@')[0]!r} while it was written")
