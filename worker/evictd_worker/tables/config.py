"""The definition of one table."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Literal, get_args

import torch

from evictd_core.errors import InputError
from evictd_core.tables import Placement, TableSpec, check_name
from evictd_worker.tables.initializers import Distribution, InitFn

Policy = Literal["blend", "lru", "lfu", "ttl", "l2", "score"]
Pooling = Literal["sum", "mean"]
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*FLOAT_DTYPES, torch.int8)

MAX_DIM = 65_536
_INT64 = 2**63


def check_choice(owner: str, key: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{owner}: {key} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_integer(owner: str, key: str, value: object, least: int, most: int = _INT64 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of {least} or more" if most == _INT64 - 1 else f"from {least} to {most}"
        raise InputError(f"{owner}: {key} is {value!r}; use an integer {allowed}")


def check_number(owner: str, key: str, value: object, *, zero: bool, most: float = math.inf) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and 0 <= number <= most) or (number == 0 and not zero):
        allowed = ("of 0 or more" if zero else "above 0") + (f", up to {most}" if most < math.inf else "")
        raise InputError(f"{owner}: {key} is {value!r}; use a number {allowed}")


@dataclass(frozen=True)
class Table:
    """An embedding table that takes any int64 ID and has no fixed capacity.

    Args:
        name: Unique in the job.
        dim: The weights in a row.
        trigger_count: With an agent, the IDs at which the table may be evicted from; it also sets its share.
        keep_count: The IDs that such an eviction leaves. By default 90% of `trigger_count`.
        policy: Which rows go first. "blend" weighs recency and frequency; "lru" and "lfu" take one alone;
            "ttl" is "lru" with a time to live; "l2" drops the smallest norms; "score" follows `set_scores`.
            Among equals, the smaller ID goes. "blend" counts up to 32 lookups, and an ID that soon returns resumes its
            count.
        evictable: False keeps every row.
        spill: False drops this table's evicted rows, although its TBE spills.
        pinned: IDs that skip admission and are never evicted.
        ttl_steps: Drop a row after this many training forwards without a lookup, under any policy. Rows expire
            never early, and up to a sixteenth late. Under `update="step"`, all forwards up to a step count as one.
        ttl_seconds: The same, by the TBE's clock.
        admit_after: Give an ID a row at this sighting. Repeats in a batch count, and a few IDs get in early.
        sketch_bytes: The memory that counts sightings. By default 16 × `trigger_count`, or else 1 MiB.
        admit_probability: The chance that a sighting gives an ID a row.
        features: The inputs that read this table. By default, the one with the table's name.
        pooling: How a bag of rows becomes one.
        dtype: How weights are stored: as floats, or as `torch.int8` with a scale for each row.
            Optimizer state is float32. Each column shard has scales of its own, so a load into others rounds again.
        init_range: A new row is uniform between these two values.
        init_fn: Instead, its weights follow the distribution with which this function fills a matrix in place. It
            is sampled once, into 1,024 steps. One that depends on a weight's place or on the shape is refused.
        padding_id: An ID that reads as zeros, never has a row, and is left out of a mean.
        columns: For a column shard, which columns of the whole table these are.
        counts_per_rank: Whether the two counts are for one row shard, as FBGEMM's and TorchRec's are.
        placement: Which part of the table this rank holds. By default the agent decides.
    """

    name: str
    dim: int
    _: KW_ONLY
    trigger_count: int | None = None
    keep_count: int | None = None
    policy: Policy = "blend"
    evictable: bool = True
    spill: bool = True
    pinned: Collection[int] = field(default=(), repr=False)
    ttl_steps: int | None = None
    ttl_seconds: float | None = None
    admit_after: int = 1
    sketch_bytes: int | None = None
    admit_probability: float = 1.0
    features: Sequence[str] = ()
    pooling: Pooling = "sum"
    dtype: torch.dtype = torch.float32
    init_range: tuple[float, float] = (-0.05, 0.05)
    init_fn: InitFn | None = None
    padding_id: int | None = None
    columns: Sequence[int] | None = None
    counts_per_rank: bool = False
    placement: Placement | None = None

    def __post_init__(self) -> None:
        self.spec(row_bytes=1, fixed_bytes=0)  # Checks the name and the counts.
        owner = f"table {self.name!r}"
        check_integer(owner, "dim", self.dim, 1, MAX_DIM)
        check_choice(owner, "pooling", self.pooling, get_args(Pooling))
        check_choice(owner, "dtype", self.dtype, DTYPES)
        check_integer(owner, "admit_after", self.admit_after, 1, 255)
        check_number(owner, "admit_probability", self.admit_probability, zero=False, most=1)
        if self.sketch_bytes is not None:
            check_integer(owner, "sketch_bytes", self.sketch_bytes, 64, 2**37)
            if self.admit_after == 1:
                raise InputError(f"{owner}: sketch_bytes has no use unless admit_after is 2 or more")
        self._check_eviction(owner)
        self._settle_features(owner)
        self._settle_init_range(owner)
        object.__setattr__(self, "dim", int(self.dim))
        object.__setattr__(self, "pinned", tuple(sorted(set(self._integers(owner, "pinned", -_INT64)))))
        if self.init_fn is not None:
            object.__setattr__(self, "init_fn", Distribution.of(owner, self.init_fn, self.dim))
        if self.padding_id is not None:
            check_integer(owner, "padding_id", self.padding_id, -_INT64)
            object.__setattr__(self, "padding_id", int(self.padding_id))
            if self.padding_id in self.pinned:
                raise InputError(
                    f"{owner}: padding_id {self.padding_id} never has a row, so it cannot be pinned"
                )
        if self.columns is not None:
            object.__setattr__(self, "columns", self._integers(owner, "columns", 0))
            if not len(set(self.columns)) == len(self.columns) == self.dim:
                raise InputError(f"{owner}: columns must list {self.dim} different columns, as dim says")

    def spec(self, *, row_bytes: int, fixed_bytes: int) -> TableSpec:
        return TableSpec(
            name=self.name,
            row_bytes=row_bytes,
            fixed_bytes=fixed_bytes,
            trigger_count=self.trigger_count,
            keep_count=self.keep_count,
            counts_per_rank=self.counts_per_rank,
            evictable=self.evictable,
            placement=self.placement,
        )

    def salt(self, seed: int, purpose: str) -> int:
        """63 bits that depend only on the seed, the table's name and what they are for."""
        text = f"{purpose}:{seed}:{self.name}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1

    def _check_eviction(self, owner: str) -> None:
        check_choice(owner, "policy", self.policy, get_args(Policy))
        check_choice(owner, "evictable", self.evictable, (True, False))
        check_choice(owner, "spill", self.spill, (True, False))
        if self.ttl_steps is not None:
            check_integer(owner, "ttl_steps", self.ttl_steps, 1, 2**30)
        if self.ttl_seconds is not None:
            check_number(owner, "ttl_seconds", self.ttl_seconds, zero=False)
        expires = self.ttl_steps is not None or self.ttl_seconds is not None
        if self.policy == "ttl" and not expires:
            raise InputError(f"{owner}: policy 'ttl' needs ttl_steps or ttl_seconds")
        if expires and not self.evictable:
            raise InputError(f"{owner}: a table that is not evictable cannot have a time to live")

    def _settle_features(self, owner: str) -> None:
        if isinstance(self.features, str):
            raise InputError(f"{owner}: features is a list of names, such as [{self.features!r}]")
        object.__setattr__(self, "features", tuple(self.features) or (self.name,))
        for feature in self.features:
            check_name("feature", feature)
        if len(set(self.features)) < len(self.features):
            raise InputError(f"{owner}: features lists a name twice")

    def _settle_init_range(self, owner: str) -> None:
        given = self.init_range if isinstance(self.init_range, Sequence) else ()
        bounds = tuple(float(bound) if isinstance(bound, Real) else math.nan for bound in given)
        if len(bounds) != 2 or not -math.inf < bounds[0] <= bounds[1] < math.inf:
            raise InputError(f"{owner}: init_range is {self.init_range!r}; use two numbers, low and high")
        object.__setattr__(self, "init_range", bounds)

    def _integers(self, owner: str, key: str, least: int) -> tuple[int, ...]:
        given = getattr(self, key)
        values = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(values, Collection):
            raise InputError(f"{owner}: {key} is {given!r}; use a list of integers")
        for value in values:
            check_integer(owner, f"an entry of {key}", value, least)
        return tuple(map(int, values))
