"""Reading a checkpoint."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.storage import StorageReader

from evictd_core.errors import InputError
from evictd_worker.distributed.checkpoint import folder, models, rank_extras
from evictd_worker.distributed.checkpoint.dense import ModelLoad, StateLoad
from evictd_worker.distributed.checkpoint.extras import ExtraLoad, MisfitError
from evictd_worker.distributed.checkpoint.stored import Stored, reading
from evictd_worker.distributed.together import Ranks
from evictd_worker.ranks import rank_and_world
from evictd_worker.tables.cautions import warn
from evictd_worker.tables.saving import matching, version1
from evictd_worker.tables.saving.loading import Load
from evictd_worker.tables.saving.matching import Matching, Mismatches
from evictd_worker.tables.saving.pieces import Piece
from evictd_worker.tables.saving.state_dicts import STAND_IN, holding
from evictd_worker.topology import Topology


def load_checkpoint(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | StorageReader,
    extra: dict[str, Any] | None = None,
    strict: bool | None = None,
    *,
    topology: Topology | None = None,
) -> Mismatches:
    """Load a checkpoint under any world size and sharding. All ranks call this together, before their agents start.

    It opens what `save_checkpoint` or `torch.distributed.checkpoint.save` wrote. `extra` is loaded in place. If
    anything is damaged, missing or left over, all ranks raise an `InputError`, and nothing is changed.

    Only a whole extra that is not named in `extra` is by default a warning. `strict=True` refuses that too.

    With `strict=False`, what matches is loaded and the rest is returned. A table then also takes the weights of one
    with another optimizer, or of a static one. A static table that was sharded must have been saved by `dcp.save`.

    Only if the storage fails after all was checked, or an extra's own `load_state_dict` raises, is the model left
    partly loaded, and the error says so. A TBE that spills loads spilled rows straight to its disk, and is left empty
    if they do not fit. Another TBE loads them into memory.
    """
    reader = path if isinstance(path, StorageReader) else FileSystemReader(folder.local_path(path))
    what = f"cannot load checkpoint {getattr(reader, 'checkpoint_id', path)}"
    ranks = Ranks()
    with holding(models.tbes_of(model)), ExitStack() as held:
        load = _Load(model, {} if extra is None else extra, topology, strict=strict)
        metadata = _open(what, reader, held)
        mismatches, cautions = ranks.decide(
            what, reading()(lambda: load.match(reader, metadata, held)), load.compare
        )
        warn(*cautions)
        try:
            ranks.together(what, reading()(load.prepare))
        except BaseException:
            load.undo()
            raise
        ranks.together(f"{what}, and the model is now partly loaded", load.commit)
    return mismatches


def _open(what: str, reader: StorageReader, held: ExitStack) -> Metadata:
    """The index. For a folder, rank 0 reads it for all, since another job may replace it at any time."""
    (rank, world), index = rank_and_world(), list[Any]([None])
    is_folder = type(reader) is FileSystemReader

    @reading()
    def read() -> None:
        if not is_folder:
            reader.reset()
            index[0] = reader.read_metadata()
        elif rank == 0:
            if not folder.has_checkpoint(path := Path(reader.checkpoint_id)):  # type: ignore[attr-defined]
                raise InputError(
                    "it cannot be read: it is no folder with a .metadata, so no save was finished there"
                )
            index[0] = held.enter_context(folder.loading(path))

    Ranks().together(what, read)
    if is_folder and world > 1:
        dist.broadcast_object_list(index)
    metadata: Metadata = index[0]
    return metadata


@dataclass
class _Findings:
    """One rank's. What it has no home for may have one on another."""

    missing: list[str] = field(default_factory=list)
    homeless: set[str] = field(default_factory=set)
    """As a user knows them: dynamic tables, the model's keys, and keys within extras."""
    not_asked_for: set[str] = field(default_factory=set)
    cautions: list[str] = field(default_factory=list)


class _Load:
    def __init__(
        self, model: torch.nn.Module, extra: dict[str, Any], topology: Topology | None, *, strict: bool | None
    ) -> None:
        self._model, self._extra, self._topology = model, extra, topology
        # Programs for 0.1.0 may name only some extras, and cannot have passed `strict`.
        self._strict, self._needs_all_extras = strict is None or strict, bool(strict)
        self._tbes = models.tbes_of(model)
        self._tables = Load([])

    def match(self, reader: StorageReader, metadata: Metadata, held: ExitStack) -> _Findings:
        models.check(self._model, self._extra)
        stored = self._stored = Stored(reader, metadata, is_first_rank=rank_and_world()[0] == 0)
        held.callback(stored.close)
        dense, found = ModelLoad(stored, self._model), _Findings()
        self._states: list[StateLoad] = [dense]
        asked_for = set(dense.claimed)
        for name in self._extra:
            try:
                self._states.append(one := ExtraLoad(stored, self._extra, name, beside=dense.root[:-1]))
            except MisfitError as error:
                if self._strict:
                    raise InputError(f"{error}; pass strict=False to leave {name!r} as it is") from None
                found.missing.append(name)
            else:
                found.homeless |= one.keys.keys() - one.claimed
                found.cautions += one.cautions
                asked_for |= one.keys.keys() | one.of_other_ranks

        taken = dense.claimed if dense.root else asked_for  # An extra may be what the model is in.
        rest = {own: key for own, key in dense.keys.items() if key not in taken}
        rest |= {key: key for key in stored.paths if version1.is_from_save_checkpoint(key)}
        used = self._match_tables(rest, found)
        depth = len(dense.root)
        # Beside a model at the top, whatever is nested is an extra.
        of_model = {own for own, key in rest.items() if depth or len(stored.paths[key]) == 1}
        found.homeless |= {own for own in of_model - used if not own.endswith(STAND_IN)}
        others = stored.paths.keys() - asked_for - {rest[own] for own in of_model}
        found.not_asked_for = {
            rank_extras.plain_name(_extra_name(stored.paths[key], dense.root)) for key in others
        }
        found.missing += [
            name for each in self._states for name in each.missing if not name.endswith(STAND_IN)
        ]
        return found

    def _match_tables(self, rest: dict[str, str], found: _Findings) -> set[str]:
        """Given the keys of the model that have no ordinary home, returns those that dynamic tables explain."""
        tensors = {own: self._stored.tensors[key] for own, key in rest.items() if key in self._stored.tensors}
        pieces, used, _ = matching.pieces_among(tensors)
        stored = matching.by_table([*self._stored.pieces(), *pieces])
        plan = Matching(
            {own: tensors[own] for own in tensors.keys() - used}, list(stored), strict=self._strict
        )
        rank, world = rank_and_world()
        given = self._topology.placement(rank) if self._topology else None
        for tbe in self._tbes:
            for number, table in enumerate(tbe._tables.values()):
                own, place = stored.pop(table.name, []), table.placement or given or tbe._default_placement()
                if given and not table.placement and (saved_here := _saved_by(own, rank, world)):
                    own = matching.as_own(saved_here, place)
                plan.add(tbe._contents(), number, place, own)
        self._tables, self._static = Load(plan.loads), [tensors[own] for own in sorted(plan.static_keys)]
        self._loaded = [tbe for tbe in self._tbes if not set(plan.missing) >= tbe._tables.keys()]
        found.missing += plan.missing
        found.homeless |= stored.keys()
        found.cautions += [caution for table in plan.loads for caution in table.cautions]
        return used | plan.static_keys

    def compare(self, everyones: list[_Findings]) -> list[tuple[Mismatches, list[str]]]:
        missing = list(dict.fromkeys(name for each in everyones for name in each.missing))
        unclaimed = set.intersection(*(each.homeless | each.not_asked_for for each in everyones))
        homeless = sorted(set().union(*(each.homeless for each in everyones)) & unclaimed)
        not_asked_for = sorted(set.intersection(*(each.not_asked_for for each in everyones)))
        cautions = [caution for each in everyones for caution in each.cautions]
        if self._strict and (missing or homeless):
            problem = (
                f"it has no {_some(missing)}"
                if missing
                else f"there is no home here for its {_some(homeless)}"
            )
            raise InputError(f"{problem}; pass strict=False to load what matches")
        if self._strict and not_asked_for:
            problem = (
                f"the checkpoint also has {_some(not_asked_for)}; name it in extra, or pass strict=False"
            )
            if self._needs_all_extras:
                raise InputError(problem)
            cautions.append(problem)
        return [(Mismatches(missing, homeless + not_asked_for), list(dict.fromkeys(cautions)))] * len(
            everyones
        )

    def prepare(self) -> None:
        for state in self._states:
            state.verify()
        for index in (index for tensor in self._static for index in tensor.parts):
            self._stored.verify_part(index)
        self._tables.prepare()

    def undo(self) -> None:
        self._tables.undo()

    def commit(self) -> None:
        try:
            self._tables.commit()
        finally:
            for tbe in self._loaded:
                tbe._rows_loaded(None)
        for state in self._states:
            state.commit()


def _saved_by(pieces: list[Piece], rank: int, world: int) -> list[Piece]:
    """A state dict knows of no topology, and numbers shards by rank."""
    return [
        each
        for each in pieces
        if (each.label.placed, each.label.shard, each.label.shards) == (False, rank, world)
    ]


def _extra_name(path: tuple[Any, ...], model: tuple[Any, ...]) -> str:
    return str(path[len(model) - 1 if model and path[: len(model) - 1] == model[:-1] else 0])


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
