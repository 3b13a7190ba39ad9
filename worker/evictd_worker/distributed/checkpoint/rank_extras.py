"""Extras that differ between ranks, such as a generator's state. The library would keep one rank's for all."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evictd_worker.distributed.checkpoint import nesting, optimizers
from evictd_worker.distributed.checkpoint.manifest import checksum


class Digest(NamedTuple):
    checksums: dict[str, int]
    is_one_ranks: bool
    """False if the extra has a part that ranks hold together, so that each cannot store it by itself."""


def own_name(name: str, rank: int) -> str:
    return f"{name} of rank {rank}" if rank else name


def plain_name(name: str) -> str:
    return re.sub(r" of rank \d+$", "", name)


def digest(name: str, extra: Any, state: Any) -> Digest:
    leaves = {nesting.key_of(path): value for path, value in nesting.leaves(state, (name,))}
    sums = {
        key: checksum(value if isinstance(value, Tensor) else pickle.dumps(value))
        for key, value in leaves.items()
        if not isinstance(value, Tensor)
        or (type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided)
    }
    by_name = any(optimizers.goes_by_name(owner) for _, owner in nesting.statefuls(extra))
    return Digest(sums, len(sums) == len(leaves) and not by_name)


def compare(everyones: Sequence[Mapping[str, Digest]]) -> tuple[list[str], list[str]]:
    """The extras that each rank stores for itself, and cautions about differences that are lost."""
    separate, cautions = [], []
    for name in dict.fromkeys(name for own in everyones for name in own):
        digests = [own[name] for own in everyones if name in own]
        if all(each.is_one_ranks for each in digests):
            separate += [name] * (digests.count(digests[0]) < len(digests))
        elif key := next(_differing(digests), None):
            cautions.append(f"{key!r} differs between ranks, and only the first rank's is saved")
    return separate, cautions


def _differing(digests: Sequence[Digest]) -> Iterator[str]:
    kept: dict[str, int] = {}
    return (
        key
        for each in digests
        for key, value in each.checksums.items()
        if kept.setdefault(key, value) != value
    )
