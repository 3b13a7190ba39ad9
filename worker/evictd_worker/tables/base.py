"""What training and serving share: the two forms of a call, and reading rows into outputs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from math import prod
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evictd_core.errors import InputError
from evictd_core.tables import check_name
from evictd_worker.tables import threads
from evictd_worker.tables.config import Table
from evictd_worker.tables.guard import Guard
from evictd_worker.tables.inputs import Call, Input, Router, describe
from evictd_worker.tables.jit import CACHE_LINE, Array
from evictd_worker.tables.rows import Rows


def _new_output(shape: tuple[int, ...]) -> Array:
    """An array that starts on a cache line. torch's aligned allocations would fragment glibc's heap."""
    spare = np.empty(4 * prod(shape) + CACHE_LINE, np.uint8)
    start = -spare.ctypes.data % CACHE_LINE
    return np.ndarray(shape, np.float32, spare, start)


class TableGroup(nn.Module):
    """Tables in host memory, behind one operator. One thread at a time is let in."""

    _rows: dict[str, Rows]

    def __init__(self, name: str, tables: Iterable[Table]) -> None:
        super().__init__()
        check_name("TBE", name)
        self.name = name
        self._tables: dict[str, Table] = {}
        for table in tables:
            if not isinstance(table, Table):
                raise InputError(f"TBE {name!r}: each table must be a Table, not {describe(table)}")
            if table.name in self._tables:
                raise InputError(f"TBE {name!r} has two tables called {table.name!r}")
            self._tables[table.name] = table
        self._router = Router(name, self._tables.values())
        self._guard = Guard(self.name)

    @property
    def tables(self) -> Mapping[str, Table]:
        return MappingProxyType(self._tables)

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the outputs, table by table. This is the default order of `jagged`."""
        return tuple(self._router.outputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Mapping[str, Input]) -> dict[str, Tensor]:
        """Look up each feature: `ids` for a row each, or `(ids, offsets[, weights])` for a row each bag.

        Outputs are float32, on the device of the IDs. An ID without a row reads as zeros.
        """
        keys, call = self._router.by_name(inputs)
        return dict(zip(keys, self._answer(call), strict=True))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def jagged(
        self,
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        *,
        features: Sequence[str] | None = None,
        pooled: bool = True,
    ) -> Tensor:
        """Look up all features at once, laid out as for FBGEMM or in a `KeyedJaggedTensor`.

        `values` holds the first feature's bags, then the second's, and so on; `offsets` has features × batch
        size + 1 entries. The result is [batch size, sum of dims], or [len(values), dim] if not `pooled`.
        """
        return self._answer(self._router.jagged(values, offsets, weights, features, pooled))[0]

    def ids(self, table: str) -> Tensor:
        """The IDs that have rows, in rising order."""
        with self._access():
            return torch.from_numpy(np.sort(self._rows[self._known(table)].records["id"]))

    def counts(self) -> dict[str, int]:
        """The rows in each table."""
        with self._guard.lock:
            return {name: len(rows) for name, rows in self._rows.items()}

    def extra_repr(self) -> str:
        tables = (f"{name!r}: {rows} × {self._tables[name].dim}" for name, rows in self.counts().items())
        return f"{self.name!r}, {{{', '.join(tables)}}}"

    def _look_up(self, call: Call) -> Sequence[Tensor]:
        """The call's outputs, in host memory."""
        raise NotImplementedError

    def _answer(self, call: Call) -> list[Tensor]:
        with self._access():
            outputs = self._look_up(call)
        return [output.to(device) for output, device in zip(outputs, call.devices, strict=True)]

    def _find(self, call: Call) -> list[Array]:
        return [self._rows[feature.table].find(feature.ids) for feature in call.features]

    def _pool(self, call: Call, found: Sequence[Array]) -> tuple[Tensor, ...]:
        """Make the outputs, given the rows of each feature's IDs."""
        outputs = [_new_output(shape) for shape in call.shapes]
        matrices = [output.reshape(-1, output.shape[-1]) for output in outputs]
        fills, pools, work = [], [], 0
        for feature, rows in zip(call.features, found, strict=True):
            own = self._rows[feature.table]
            fills += own.weights.fill_tasks(own.records)
            pools += own.weights.pool_tasks(feature, rows, matrices[feature.output])
            work += len(rows) * own.table.dim
        threads.run(fills, work)
        threads.run(pools, work)
        return tuple(map(torch.from_numpy, outputs))

    def _known(self, table: str) -> str:
        if table not in self._tables:
            known = ", ".join(map(repr, self._tables))
            raise InputError(f"TBE {self.name!r} has no table {table!r}; it has {known}")
        return table

    def _access(self) -> AbstractContextManager[object]:
        return self._guard.hold(self._rows.values())

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key not in ("_guard", "_rows")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._guard = Guard(self.name)
