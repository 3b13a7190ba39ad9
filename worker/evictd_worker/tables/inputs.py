"""Checking a call's tensors, and laying out its outputs. Nothing here changes a table."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables.config import Table
from evictd_worker.tables.jit import Array

Input: TypeAlias = Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor | None]
"""IDs alone, or with the offsets at which their bags begin, and perhaps a weight for each."""

_NO_OFFSETS = np.empty(0, np.int64)
_NO_WEIGHTS = np.empty(0, np.float32)


@dataclass(slots=True)
class Feature:
    """The IDs of one feature for one table, and where in the outputs their rows go."""

    table: str
    ids: Array
    offsets: Array
    """Where each bag begins, and the last ends. Empty if each ID is a bag of its own."""
    weights: Array
    """Empty if there are none."""
    output: int
    first_row: int = 0
    first_column: int = 0
    learned: tuple[int, int] | None = None
    """If the weights need a gradient: which of the call's `learned` tensors holds them, and from where."""

    @property
    def bags(self) -> int:
        return len(self.offsets) - 1 if len(self.offsets) else len(self.ids)


@dataclass(slots=True)
class Call:
    features: list[Feature]
    shapes: list[tuple[int, ...]]
    devices: list[torch.device]
    learned: list[Tensor]
    """Per-sample weights that need a gradient."""

    def learn(self, weights: Tensor | None) -> int | None:
        if weights is None or not weights.requires_grad:
            return None
        self.learned.append(weights)
        return len(self.learned) - 1


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"an object of type {type(value).__name__}"


def integers(what: str, value: object) -> Array:
    """A flat int64 array of a tensor's values. It may share the tensor's memory."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.int64, torch.int32):
        raise InputError(f"{what} must be an int64 or int32 tensor, not {describe(value)}")
    return np.ascontiguousarray((value if value.is_cpu else value.cpu()).numpy(), np.int64).reshape(-1)


def _flat_integers(what: str, value: object) -> Array:
    if isinstance(value, Tensor) and value.dim() != 1:
        raise InputError(f"{what} must have one dimension, not be {describe(value)}")
    return integers(what, value)


def _check_offsets(what: str, offsets: Array, count: int) -> None:
    if offsets[0] != 0 or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise InputError(f"{what} must start at 0, never fall, and cover exactly the {count} IDs")


def _sample_weights(what: str, value: object, count: int) -> Array:
    if value is None:
        return _NO_WEIGHTS
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape != (count,):
        raise InputError(f"{what} must be a floating-point tensor of shape [{count}], not {describe(value)}")
    return value.detach().float().numpy(force=True).copy()


class Router:
    """Knows which tables each feature reads.

    An output has its feature's name, or is called "feature@table" if several tables read that feature.
    """

    def __init__(self, tbe: str, tables: Iterable[Table]) -> None:
        self._tbe = tbe
        pairs = [(feature, table) for table in tables for feature in table.features]
        readers = Counter(feature for feature, _ in pairs)
        self.outputs: dict[str, Table] = {}
        self._routes: dict[str, dict[str, Table]] = {}
        for feature, table in pairs:
            qualified = f"{feature}@{table.name}"
            if qualified in readers or qualified in self._routes:
                raise InputError(f"TBE {tbe!r}: {qualified!r} could mean two things; rename a feature")
            key = feature if readers[feature] == 1 else qualified
            self.outputs[key] = table
            self._routes[qualified] = {qualified: table}
            self._routes.setdefault(feature, {})[key] = table

    def by_name(self, inputs: Mapping[str, Input]) -> tuple[list[str], Call]:
        """One output for each feature and table, and their names."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"TBE {self._tbe!r} takes a dict from feature to IDs, not {describe(inputs)}")
        keys: list[str] = []
        call = Call([], [], [], [])
        for name, given in inputs.items():
            route = self._route(name)
            if isinstance(given, tuple | list) and len(given) in (2, 3):
                source, weights = given[0], given[2] if len(given) == 3 else None
                ids = _flat_integers(f"the IDs of {name!r}", source)
                offsets = np.append(_flat_integers(f"the offsets of {name!r}", given[1]), len(ids))
                _check_offsets(f"the offsets of {name!r}", offsets, len(ids))
                shape: tuple[int, ...] = (len(offsets) - 1,)
            else:
                ids = integers(f"the IDs of {name!r}", given)
                assert isinstance(given, Tensor)
                source, weights, offsets, shape = given, None, _NO_OFFSETS, tuple(given.shape)
            scales = _sample_weights(f"the weights of {name!r}", weights, len(ids))
            which = call.learn(weights)
            for key, table in route.items():
                learned = None if which is None else (which, 0)
                call.features.append(Feature(table.name, ids, offsets, scales, len(keys), learned=learned))
                call.shapes.append((*shape, table.dim))
                call.devices.append(source.device)
                keys.append(key)
        if len(set(keys)) < len(keys):
            raise InputError(f"TBE {self._tbe!r}: the call names a feature and table twice")
        return keys, call

    def jagged(
        self,
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        keys: Sequence[str] | None,
        pooled: bool,
    ) -> Call:
        """One output for all features."""
        tables = list(self.outputs.values()) if keys is None else [self._one_table(key) for key in keys]
        ids, bounds = _flat_integers("values", values), _flat_integers("offsets", offsets)
        if not tables or not len(bounds) or (len(bounds) - 1) % len(tables):
            raise InputError(
                f"offsets must have features × batch size + 1 entries; "
                f"it has {len(bounds)}, for {len(tables)} features"
            )
        _check_offsets("offsets", bounds, len(ids))
        if not pooled and len({table.dim for table in tables}) > 1:
            raise InputError("pooled=False needs features of one dim; make a call for each dim")
        scales = _sample_weights("weights", weights, len(ids))
        bags = (len(bounds) - 1) // len(tables)
        shape = (bags, sum(table.dim for table in tables)) if pooled else (len(ids), tables[0].dim)
        call = Call([], [shape], [values.device], [])
        which, column = call.learn(weights), 0
        for number, table in enumerate(tables):
            own = bounds[number * bags : (number + 1) * bags + 1]
            start, stop = int(own[0]), int(own[-1])
            feature = Feature(table.name, ids[start:stop], _NO_OFFSETS, scales[start:stop], 0)
            feature.learned = None if which is None else (which, start)
            if pooled:
                feature.offsets, feature.first_column = own - start, column
                column += table.dim
            else:
                feature.first_row = start
            call.features.append(feature)
        return call

    def _route(self, name: str) -> dict[str, Table]:
        if name not in self._routes:
            known = ", ".join(map(repr, self.outputs))
            raise InputError(f"TBE {self._tbe!r} has no feature {name!r}; it has {known}")
        return self._routes[name]

    def _one_table(self, key: str) -> Table:
        route = self._route(key)
        if len(route) > 1:
            raise InputError(f"several tables read {key!r}; name one of {', '.join(map(repr, route))}")
        return next(iter(route.values()))
