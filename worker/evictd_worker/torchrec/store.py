"""One collection's dynamic tables, as the agent sees them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import torch

from evictd_core.errors import InputError
from evictd_core.summaries import MissCurve
from evictd_core.tables import TableSpec, TableStats
from evictd_worker.row_shards import row_shard
from evictd_worker.stores import DiskTier, Gate, Steering
from evictd_worker.tables import DynamicTBE
from evictd_worker.tables.saving.columns import columns_of
from evictd_worker.tables.saving.matching import Mismatches
from evictd_worker.tables.saving.state_dicts import LOADED, load_tables


class CollectionStore(torch.nn.Module):
    """The dynamic tables that this rank holds of one collection, which may be none.

    Sharding types and optimizers divide them among several `DynamicTBE`s. To the coordinator they are one
    TBE, so that how a model is sharded has no bearing on when its tables are evicted.
    """

    def __init__(self, name: str, dims: Mapping[str, int], rank: int, tbes: Sequence[DynamicTBE]) -> None:
        """`dims` has the full width of each dynamic table, whether or not `tbes` hold a part of it."""
        super().__init__()
        self.name = name
        self._dims = dims
        self._tbes = sorted(tbes, key=_copy_ranks)
        self._by_table = {table: tbe for tbe in self._tbes for table in tbe.tables}
        # Equal keys on two ranks would tell torch.distributed.checkpoint that it may drop one rank's rows.
        self._child = f"rank{rank}"
        self.add_module(self._child, torch.nn.ModuleList(self._tbes))

    def tbe_of(self, table: str) -> DynamicTBE:
        """What holds this rank's part of a table, for reading rows, setting scores or exporting."""
        table = self._own_name(table)
        if table not in self._by_table:
            raise InputError(
                f"this rank holds no part of {table!r}; of {self.name!r} it has {list(self._by_table)}"
            )
        return self._by_table[table]

    def ids(self, table: str) -> torch.Tensor:
        return self.tbe_of(table).ids(self._own_name(table))

    def insert(self, table: str, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """Add rows that were trained elsewhere. Give every rank the same whole rows, and each keeps its part."""
        table = self._own_name(table)
        if table not in self._dims:
            raise InputError(f"{self.name!r} has no dynamic table {table!r}; it has {list(self._dims)}")
        if weights.shape != (len(ids), self._dims[table]):
            raise InputError(
                f"table {table!r}: weights must have the shape {[len(ids), self._dims[table]]}, "
                f"not {list(weights.shape)}"
            )
        if table in self._by_table:
            part = self._by_table[table].tables[table]
            assert part.placement is not None
            own = row_shard(ids, part.placement.shards) == part.placement.shard
            self._by_table[table].insert(table, ids[own], weights[own][:, columns_of(part)])

    def requires_grad_(self, requires_grad: bool = True, tables: Iterable[str] | None = None) -> Self:
        """As `DynamicTBE`'s. Call it alike on every rank."""
        given = self._dims if tables is None else [tables] if isinstance(tables, str) else tables
        names = set(map(self._own_name, given))
        if unknown := names - self._dims.keys():
            raise InputError(
                f"{self.name!r} has no dynamic table {min(unknown)!r}; it has {list(self._dims)}"
            )
        for tbe in self._tbes:
            tbe.requires_grad_(requires_grad, names & tbe.tables.keys())
        return self

    def _own_name(self, table: str) -> str:
        """A table whose name an earlier collection has taken has this collection's before it."""
        return qualified if (qualified := f"{self.name}.{table}") in self._dims else table

    @property
    def nbytes(self) -> int:
        return sum(tbe.nbytes for tbe in self._tbes)

    def table_specs(self) -> list[TableSpec]:
        return [spec for tbe in self._tbes for spec in tbe.table_specs()]

    def counts(self) -> dict[str, int]:
        return dict(chain.from_iterable(tbe.counts().items() for tbe in self._tbes))

    def stats(self) -> dict[str, TableStats]:
        return {table: stats for tbe in self._tbes for table, stats in tbe.stats().items()}

    def miss_curves(self) -> dict[str, MissCurve]:
        return {table: curve for tbe in self._tbes for table, curve in tbe.miss_curves().items()}

    def score_quantiles(self) -> dict[str, list[float]]:
        return {table: scores for tbe in self._tbes for table, scores in tbe.score_quantiles().items()}

    def copy_bytes(self) -> int:
        return sum(tbe.copy_bytes() for tbe in self._tbes)

    def copied_bytes(self) -> int:
        return sum(tbe.copied_bytes() for tbe in self._tbes)

    def disk_tiers(self) -> list[DiskTier]:
        return [tier for tbe in self._tbes for tier in tbe.disk_tiers()]

    def spilled_counts(self) -> dict[str, int]:
        return dict(chain.from_iterable(tbe.spilled_counts().items() for tbe in self._tbes))

    def set_gate(self, gate: Gate | None) -> None:
        for tbe in self._tbes:
            tbe.set_gate(gate)

    def steer(self, steering: Steering) -> None:
        for tbe in self._tbes:
            tbe.steer(steering)

    def take_swapped(self) -> dict[str, int]:
        return dict(chain.from_iterable(tbe.take_swapped().items() for tbe in self._tbes))

    def evict(self, keep: Mapping[str, int]) -> None:
        for unknown in keep.keys() - self._by_table.keys():
            self.tbe_of(unknown)
        for tbe in self._tbes:
            if named := keep.keys() & tbe.tables.keys():
                tbe.evict({table: keep[table] for table in named})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Tables are found by name, since which TBE holds one depends on the sharding and on the other tables."""
        report = Mismatches(missing_keys, unexpected_keys)
        for key in load_tables(self._tbes, self._dims, state_dict, prefix, strict, report):
            del state_dict[key]
        for number, tbe in enumerate(self._tbes):
            state_dict[f"{prefix}{self._child}.{number}.{tbe._rows_key()}"] = LOADED
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *report, error_msgs)


def _copy_ranks(tbe: DynamicTBE) -> tuple[int, ...]:
    placement = next(iter(tbe.tables.values())).placement
    return placement.copy_ranks if placement else ()
