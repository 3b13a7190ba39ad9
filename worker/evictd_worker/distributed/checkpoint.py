"""Checkpoints through `torch.distributed.checkpoint`, which load at another world size or sharding.

That library reshards tensors of a fixed shape, and a dynamic table has none. So each rank stores its part of a
table as a *piece* under keys of its own, and on loading each rank builds its part from the pieces it overlaps.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.distributed.pieces import Piece, assemble
from evictd_worker.tables import DynamicTBE, Table
from evictd_worker.tables.saving.checksums import pack, unpack
from evictd_worker.topology import Topology

_PREFIX = "evictd"
_KIND = "piece of a table"

Path = str | os.PathLike[str]


def save_checkpoint(
    model: torch.nn.Module,
    path: Path | StorageWriter,
    extra: Mapping[str, Any] | None = None,
    *,
    topology: Topology | None = None,
) -> None:
    """Save a model with its dynamic tables' rows, optimizer state and scores. All ranks call this together.

    `extra` is saved beside it, as `torch.distributed.checkpoint.save` would: the optimizer, for one. A
    `topology` places plain `DynamicTBE`s, as the agent's does.
    """
    state = _ordinary_state(model, extra)
    for tbe, table, placement in _tables(model, topology):
        if placement.replica == 0:
            facts = {"optimizer": tbe._method, "columns": _columns(table)}
            packed = pack(_KIND, facts, {"rows": tbe.snapshot(table.name)})
            name = json.dumps([_PREFIX, table.name, placement.shard, placement.shards, placement.block])
            state |= {f"{name}{key}": tensor for key, tensor in packed.items()}
    writer = path if isinstance(path, StorageWriter) else FileSystemWriter(path)
    save(state, storage_writer=writer)


def load_checkpoint(
    model: torch.nn.Module,
    path: Path | StorageReader,
    extra: dict[str, Any] | None = None,
    *,
    topology: Topology | None = None,
) -> None:
    """Load what `save_checkpoint` saved, under any world size and sharding. All ranks call this together.

    `extra` is loaded in place. Load before the agent starts, so that the rows are judged by the rule and not by
    a first allowance. If any rank finds a dynamic table missing or damaged, all raise, and nothing is changed.
    """
    reader = path if isinstance(path, StorageReader) else FileSystemReader(path)
    snapshots: dict[DynamicTBE, dict[str, dict[str, Tensor]]] = {}
    with _failing_together(path):
        stored = _StoredPieces(reader)
        for tbe, table, placement in _tables(model, topology):
            pieces = stored.overlapping(table.name, placement, tbe._method)
            snapshots.setdefault(tbe, {})[table.name] = assemble(table, placement, pieces)

    state = _ordinary_state(model, extra)
    load(state, storage_reader=reader, planner=_PartialLoadPlanner())
    _unwrapped(model).load_state_dict(state.pop("model"), strict=False)
    if extra:
        extra.update(state)
    while snapshots:
        tbe, tables = snapshots.popitem()
        tbe.restore(tables)


def _columns(table: Table) -> list[int]:
    return list(table.columns or range(table.dim))


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """DDP adds a prefix to every key, and a checkpoint should load with or without it."""
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _tbes(model: torch.nn.Module) -> list[DynamicTBE]:
    return [module for module in model.modules() if isinstance(module, DynamicTBE)]


def _tables(
    model: torch.nn.Module, topology: Topology | None
) -> Iterator[tuple[DynamicTBE, Table, Placement]]:
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    default = topology.placement(rank) if topology else Placement(shard=rank, shards=world_size)
    seen = set()
    for tbe in _tbes(model):
        for table in tbe.tables.values():
            if table.name in seen:
                raise InputError(f"the model has two dynamic tables called {table.name!r}")
            seen.add(table.name)
            yield tbe, table, table.placement or default


def _ordinary_state(model: torch.nn.Module, extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """The model's state without its dynamic tables, which would be copied only to be thrown away."""
    if extra and "model" in extra:
        raise InputError('extra has the key "model", which is taken')
    tbes = _tbes(model)
    for tbe in tbes:
        vars(tbe)["_save_to_state_dict"] = lambda *_: None
    try:
        return {"model": _unwrapped(model).state_dict(), **(extra or {})}
    finally:
        for tbe in tbes:
            del vars(tbe)["_save_to_state_dict"]


@contextmanager
def _failing_together(path: object) -> Iterator[None]:
    """Raise on every rank if any fails, so that none is left waiting in a collective."""
    problem = None
    try:
        yield
    except InputError as error:
        problem = str(error)
    except Exception as error:  # storage back ends and the unpickler raise all kinds
        problem = f"cannot be read: {error!r:.300}"
    problems = [problem]
    if dist.is_initialized():
        problems = [None] * dist.get_world_size()
        dist.all_gather_object(problems, problem)
    if first := next(filter(None, problems), None):
        raise InputError(f"checkpoint {path}: {first}")


class _PartialLoadPlanner(DefaultLoadPlanner):
    """The default one takes keys that it was not asked for as a sign of torch 2.3's format, and then fails."""

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        return create_default_local_load_plan(self.state_dict, self.metadata)


class _StoredPieces:
    """The pieces in a checkpoint. Each rank reads them by itself, one at a time."""

    def __init__(self, reader: StorageReader) -> None:
        self._reader = reader
        self._metadata = reader.read_metadata()
        reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        self._keys: dict[str, dict[tuple[int, int, int], dict[str, str]]] = {}
        for key in self._metadata.state_dict_metadata:
            if key.startswith(f'["{_PREFIX}", '):
                (_, table, shard, shards, block), end = json.JSONDecoder().raw_decode(key)
                self._keys.setdefault(table, {}).setdefault((shard, shards, block), {})[key[end:]] = key

    def overlapping(self, table: str, placement: Placement, optimizer: str) -> Iterator[Piece]:
        """The pieces that may hold rows of this part of a table, row shard by row shard."""
        if table not in self._keys:
            raise InputError(f"has no dynamic table {table!r}; it has {sorted(self._keys)}")
        pieces = self._keys[table]
        shards = next(iter(pieces))[1]
        if missing := set(range(shards)) - {shard for shard, _, _ in pieces}:
            raise InputError(f"lacks row shard {min(missing)} of {shards} of table {table!r}")
        for (shard, _, _), keys in sorted(pieces.items()):
            if shards != placement.shards or shard == placement.shard:
                facts, content = unpack(_KIND, self._read(keys))
                if facts["optimizer"] != optimizer:
                    raise InputError(
                        f"table {table!r} was trained with {facts['optimizer']}, not {optimizer}"
                    )
                yield Piece(shard, shards, facts["columns"], optimizer, content["rows"])

    def _read(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        state = {}
        for key in keys.values():
            stored = self._metadata.state_dict_metadata[key]
            assert isinstance(stored, TensorStorageMetadata)
            state[key] = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
        # These are the steps of `load`, less its reading of the whole job's metadata each time.
        planner = _PartialLoadPlanner()
        planner.set_up_planner(state, self._metadata)
        (plan,) = self._reader.prepare_global_plan(
            [self._reader.prepare_local_plan(planner.create_local_plan())]
        )
        self._reader.read_data(planner.finish_plan(plan), planner).wait()
        return {name: state[key] for name, key in keys.items()}
