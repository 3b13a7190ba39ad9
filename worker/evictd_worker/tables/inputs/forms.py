"""The forms that a call can take, each turned into a `Request`. Nothing here changes a table.

A call may name thousands of features, so they are checked and joined in bulk. Only a call that is wrong is gone
through one feature at a time, to say what is wrong with it.
"""

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables.inputs import devices
from evictd_worker.tables.inputs.checks import INTEGERS, bad_offsets, check_integers, check_weights, describe
from evictd_worker.tables.inputs.request import NONE, Features, Request
from evictd_worker.tables.inputs.router import Route, Router
from evictd_worker.tables.native.jit import Array, Floats, Ints, kernel

Input: TypeAlias = Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor | None]
"""IDs alone, or with the offsets at which their bags begin, and perhaps a weight for each."""


def by_name(router: Router, inputs: Mapping[str, Input]) -> tuple[list[str], Request]:
    """An output for each feature and table, and their names."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"TBE {router.tbe!r} takes a dict from feature to IDs, not {describe(inputs)}")
    route = router.route(inputs)
    given: list[Any] = list(inputs.values())
    bagged = list(map(isinstance, given, repeat((tuple, list))))
    bags = list(compress(given, bagged))
    if not {2, 3}.issuperset(map(len, bags)):
        _explain(inputs)
    ids = [each[0] if in_bags else each for each, in_bags in zip(given, bagged, strict=True)]
    offsets = [each[1] for each in bags]
    scales = [(*each, None)[2] if in_bags else None for each, in_bags in zip(given, bagged, strict=True)]
    weighted = [each is not None for each in scales]
    weights: list[Any] = list(compress(scales, weighted))
    if not (
        all(map(isinstance, ids + offsets + weights, repeat(Tensor)))
        and {each.dtype for each in ids + offsets} <= INTEGERS
        and {each.ndim for each in (*compress(ids, bagged), *offsets)} <= {1}
        and [each.shape for each in weights] == [each.shape for each in compress(ids, weighted)]
        and all(map(Tensor.is_floating_point, weights))
    ):
        _explain(inputs)
    if len(set(route.keys)) < len(route.keys):
        raise InputError(f"TBE {router.tbe!r}: the call names a feature and table twice")

    sources, features = route.sources, route.features.copy()
    counts = np.fromiter(map(Tensor.numel, ids), np.int64, len(ids))
    features["first_id"] = (counts.cumsum() - counts)[sources]
    features["count"] = features["bags"] = counts[sources]
    leading = [each[1].shape if in_bags else each.shape for each, in_bags in zip(given, bagged, strict=True)]
    readers = sources.tolist()
    request = Request(
        features,
        *_to_host(ids, offsets, weights),
        shapes=[(*leading[source], dim) for source, dim in zip(readers, route.dims.tolist(), strict=True)],
        devices=[ids[source].device for source in readers],
    )
    if offsets:
        sizes = counts.copy()
        sizes[bagged] = list(map(Tensor.numel, offsets))
        features["bags"], features["first_offset"] = sizes[sources], _starts(sizes, bagged)[sources]
        if (bad := _first_with_bad_offsets(features, request.offsets)) != NONE:
            raise bad_offsets(f"the offsets of {list(inputs)[sources[bad]]!r}", features["count"][bad])
    if weights:
        starts, learned = (
            _starts(counts, weighted),
            [each is not None and each.requires_grad for each in scales],
        )
        features["first_weight"], features["learned"] = starts[sources], np.array(learned)[sources]
        request.learned = [each for each in weights if each.requires_grad]
        request.learned_starts = starts[learned].tolist()
        if len(request.learned) > 1 and len({each.device for each in weights}) == 1:
            request.learned, request.learned_starts = [torch.cat(weights)], [0]  # Autograd splits it faster.
    return route.keys, request


def jagged(
    router: Router,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    names: Sequence[str] | None,
    *,
    pooled: bool,
) -> Request:
    """One output for all features, which have as many bags each."""
    route = router.route_one_each(names)
    _check_jagged(values, offsets, weights)
    count = len(route.keys)
    if not count or not len(offsets) or (len(offsets) - 1) % count:
        raise InputError(
            f"offsets must have features × batch size + 1 entries; it has {len(offsets)}, for {count} features"
        )
    bags = (len(offsets) - 1) // count
    request = _from_jagged(route, values, offsets, weights, np.arange(count) * bags, bags, pooled=pooled)
    join_outputs(request, route.dims, side_by_side=pooled)
    return request


def keyed(
    router: Router,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    names: Sequence[str] | None,
    first_bags: Ints,
    bags: Ints,
    *,
    pooled: bool,
) -> Request:
    """An output for each feature, whose bags may be anywhere in jagged tensors that hold other features too."""
    route = router.route_one_each(names)
    _check_jagged(values, offsets, weights)
    if (first_bags + bags >= len(offsets)).any():
        raise InputError(
            f"offsets has {len(offsets)} entries, which is too few for the batch's keys and size"
        )
    request = _from_jagged(route, values, offsets, weights, first_bags, bags, pooled=pooled)
    request.shapes = list(zip(request.features["bags"].tolist(), route.dims.tolist(), strict=True))
    request.devices *= len(request.shapes)
    return request


def join_outputs(request: Request, dims: Ints, *, side_by_side: bool) -> None:
    """Give all features one output: as its columns, if they have as many bags each, or else as its rows."""
    features = request.features
    features["output"], bags = 0, features["bags"]
    if side_by_side:
        ends = dims.cumsum()
        features["first_column"], request.shapes = ends - dims, [(int(bags[0]), int(ends[-1]))]
    elif (dims != dims[0]).any():
        raise InputError("pooled=False needs features of one dim; make a call for each dim")
    else:
        ends = bags.cumsum()
        features["first_row"], request.shapes = ends - bags, [(int(ends[-1]), int(dims[0]))]
    del request.devices[1:]


def _check_jagged(values: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
    check_integers("values", values, flat=True)
    check_integers("offsets", offsets, flat=True)
    if weights is not None:
        check_weights("weights", weights, len(values))


def _from_jagged(
    route: Route,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    first_bags: Ints,
    bags: Ints | int,
    *,
    pooled: bool,
) -> Request:
    ids, bounds, scales = _to_host([values], [offsets], [] if weights is None else [weights])
    if bounds[0] != 0 or bounds[-1] != len(ids) or np.count_nonzero(bounds[1:] < bounds[:-1]):
        raise bad_offsets("offsets", len(ids))
    features, starts = route.features.copy(), bounds[first_bags]
    features["first_id"], features["count"] = (
        starts,
        bounds[np.add(first_bags, bags, dtype=np.int64)] - starts,
    )
    features["bags"] = bags if pooled else features["count"]
    if pooled:
        features["first_offset"] = first_bags
    request = Request(features, ids, bounds, scales, shapes=[], devices=[values.device])
    if weights is not None:
        features["first_weight"], features["learned"] = starts, weights.requires_grad
        if weights.requires_grad:
            request.learned, request.learned_starts = [weights], [0]
    return request


def _to_host(ids: list[Tensor], offsets: list[Tensor], weights: list[Tensor]) -> tuple[Ints, Ints, Floats]:
    """Each list as one flat array."""
    joined = iter(devices.fetch_joined([each for each in (ids, offsets, weights) if each]))

    def array(tensors: list[Tensor], dtype: torch.dtype, empty: Array) -> Array:
        return next(joined).to(dtype).contiguous().numpy(force=True) if tensors else empty

    return (
        array(ids, torch.int64, _NO_INTS),
        array(offsets, torch.int64, _NO_INTS),
        array(weights, torch.float32, _NO_FLOATS),
    )


_NO_INTS, _NO_FLOATS = np.empty(0, np.int64), np.empty(0, np.float32)


def _starts(sizes: Ints, present: list[bool]) -> Ints:
    """Where each would begin if those that are present were joined, and NONE for the others."""
    sizes = sizes * present
    return np.where(present, sizes.cumsum() - sizes, NONE)


def _explain(inputs: Mapping[str, Any]) -> None:
    """Raise the error of the first feature that has one."""
    for name, given in inputs.items():
        if isinstance(given, tuple | list) and len(given) in (2, 3):
            ids = check_integers(f"the IDs of {name!r}", given[0], flat=True)
            check_integers(f"the offsets of {name!r}", given[1], flat=True)
            if len(given) == 3 and given[2] is not None:
                check_weights(f"the weights of {name!r}", given[2], len(ids))
        else:
            check_integers(f"the IDs of {name!r}", given, flat=False)


@kernel
def _first_with_bad_offsets(features: Features, offsets: Ints) -> int:
    for k in range(len(features)):
        first, bags, count = features[k].first_offset, features[k].bags, features[k].count
        if first == NONE:
            continue
        wrong = (offsets[first] != 0 or offsets[first + bags - 1] > count) if bags else count != 0
        for i in range(first + 1, first + bags):
            wrong |= offsets[i] < offsets[i - 1]
        if wrong:
            return k
    return NONE
