"""Building one rank's part of a table from the parts that other ranks saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.row_shards import row_shard
from evictd_worker.tables import Table

_ROW_KEYS = ("ids", "scores", "last_seen")
_STATES_PER_COLUMN = {"sgd": 0, "rowwise_adagrad": 0, "adagrad": 1, "adam": 2}
"""A row's optimizer state is this many numbers for each column, and then any that are for the whole row."""

Snapshot = dict[str, Tensor]


@dataclass
class Piece:
    """A snapshot of some columns of one row shard, with its rows in order of ID."""

    shard: int
    shards: int
    columns: list[int]
    optimizer: str
    snapshot: Snapshot


def assemble(table: Table, placement: Placement, pieces: Iterable[Piece]) -> Snapshot:
    """The snapshot of `table` at `placement`. `pieces` come row shard by row shard, and are let go one by one."""
    parts = [
        _join_blocks(table, placement, blocks) for _, blocks in groupby(pieces, key=lambda piece: piece.shard)
    ]
    if len(parts) == 1:
        return parts[0]

    # Shards may have counted different numbers of steps. Ages are what matters, so those are kept.
    newest = max(parts, key=lambda part: int(part["step"]))
    merged = {"step": newest["step"], "clock_marks": newest["clock_marks"]}
    for part in parts:
        part["last_seen"] = part["last_seen"] + (newest["step"] - part["step"])
    ids, order = torch.cat([part.pop("ids") for part in parts]).sort()
    if len(repeated := ids[1:][ids[1:] == ids[:-1]]):
        raise InputError(
            f"table {table.name!r} has ID {int(repeated[0])} in two row shards, so it loads only into as many"
        )
    for key in ("scores", "last_seen", "weights", "optimizer_state"):
        merged[key] = torch.cat([part.pop(key) for part in parts])[order]
    return merged | {"ids": ids}


def _join_blocks(table: Table, placement: Placement, blocks: Iterable[Piece]) -> Snapshot:
    """The rows and columns of one saved row shard that belong here."""
    columns = list(table.columns or range(table.dim))
    joined: Snapshot = {}
    saved_columns: set[int] = set()
    for piece in blocks:
        saved = piece.snapshot
        rows: Tensor | slice = slice(None)
        if piece.shards != placement.shards:
            rows = row_shard(saved["ids"], placement.shards) == placement.shard
            # The admission sketch and the memory of evicted IDs cannot be split by ID.
            saved = {key: value for key, value in saved.items() if key not in ("ghosts", "sketch")}
        own = saved | {key: saved[key][rows] for key in (*_ROW_KEYS, "weights", "optimizer_state")}
        saved_columns.update(piece.columns)
        if piece.columns == columns:
            joined = own
            continue
        if joined and not torch.equal(joined["ids"], own["ids"]):
            raise InputError(f"the column blocks of table {table.name!r} hold different IDs")
        joined = _copy_columns(own, piece, joined, columns)

    if not saved_columns >= set(columns) or (placement.blocks == 1 and len(saved_columns) != len(columns)):
        raise InputError(
            f"table {table.name!r} has {len(saved_columns)} columns there, which is not its dim here"
        )
    return joined


def _copy_columns(source: Snapshot, piece: Piece, target: Snapshot, columns: Sequence[int]) -> Snapshot:
    states, count = _STATES_PER_COLUMN[piece.optimizer], len(source["ids"])
    if not target:
        whole_row = source["optimizer_state"][:, states * len(piece.columns) :]
        target = source | {
            "weights": source["weights"].new_zeros(count, len(columns)),
            "optimizer_state": torch.cat(
                [whole_row.new_zeros(count, states * len(columns)), whole_row], dim=1
            ),
        }
    position = {column: place for place, column in enumerate(columns)}
    here = torch.tensor(
        [position[column] for column in piece.columns if column in position], dtype=torch.int64, device="cpu"
    )
    there = torch.tensor(
        [at for at, column in enumerate(piece.columns) if column in position], dtype=torch.int64, device="cpu"
    )
    target["weights"][:, here] = source["weights"][:, there]
    for state in range(states):
        moved = source["optimizer_state"][:, there + state * len(piece.columns)]
        target["optimizer_state"][:, here + state * len(columns)] = moved
    return target
