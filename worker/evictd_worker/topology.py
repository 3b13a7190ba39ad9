"""Where each rank stands in a job that is parallel along several axes."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Self

from evictd_core.errors import InputError
from evictd_core.tables import Placement

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AXES = ("tp", "cp", "ep", "dp", "pp")

_ROW_AXES = ("tp", "ep")
_REPLICA_AXES = ("cp", "dp")
_MESH_NAMES = {axis: axis for axis in AXES} | {"replicate": "dp", "dp_replicate": "dp", "shard": "tp"}


class Topology:
    """The ranks of a job, laid out along the tensor, context, expert, data and pipeline axes.

    The first axis of `order` varies fastest, as in Megatron, and one of size 1 may be left out. `dp` defaults
    to what the other axes leave of the world.

    Ranks along `tp` and `ep` hold different rows of a table, ranks along `dp` and `cp` hold replicas, and
    stages along `pp` hold different tables.

    >>> Topology(8, order="tp-pp-dp", tp=2, pp=2).groups("dp")
    [[0, 4], [1, 5], [2, 6], [3, 7]]
    """

    def __init__(
        self,
        world_size: int,
        order: str = "tp-cp-ep-dp-pp",
        *,
        tp: int = 1,
        cp: int = 1,
        ep: int = 1,
        dp: int | None = None,
        pp: int = 1,
    ) -> None:
        given = {"tp": tp, "cp": cp, "ep": ep, "pp": pp} | ({} if dp is None else {"dp": dp})
        self.sizes = _fit_sizes(world_size, given)
        self.world_size = world_size
        named = _parse_axes(order)
        self.order = "-".join(named)
        for axis, size in self.sizes.items():
            if size > 1 and axis not in named:
                raise InputError(f"order {order!r} leaves out {axis}, whose size is {size}")

        self._strides = dict.fromkeys(AXES, 1)
        stride = 1
        for axis in named:
            self._strides[axis] = stride
            stride *= self.sizes[axis]

    @classmethod
    def from_device_mesh(cls, mesh: "DeviceMesh", axes: Mapping[str, str] | None = None) -> Self:
        """The layout of a mesh that covers the whole job.

        A dimension named after an axis stands for it; so do `replicate` and `dp_replicate` for `dp`, and
        TorchRec's `shard` for `tp`. `axes` gives the axis of any other, as in `{"dp_shard": "dp"}`.
        """
        known = _MESH_NAMES | dict(axes or {})
        if not mesh.mesh_dim_names:
            raise InputError("the DeviceMesh has no mesh_dim_names, so its axes cannot be told apart")
        for name in mesh.mesh_dim_names:
            if known.get(name) not in AXES:
                raise InputError(
                    f"mesh dimension {name!r} is none of {', '.join(AXES)}; "
                    f"say which it is, as in axes={{{name!r}: 'dp'}}"
                )

        ranks = mesh.mesh
        # The ranks in line with the first show how far apart neighbours are along each dimension.
        lines = [ranks.movedim(dim, -1).flatten()[:size] for dim, size in enumerate(ranks.shape)]
        slowest_first = sorted(range(ranks.ndim), key=lambda dim: -int(lines[dim][-1]))
        if ranks.permute(slowest_first).flatten().tolist() != list(range(ranks.numel())):
            raise InputError(f"mesh {ranks.tolist()!r:.200} is not ranks 0 to N − 1 in any order of its axes")

        dims = [(known[mesh.mesh_dim_names[dim]], ranks.shape[dim]) for dim in reversed(slowest_first)]
        sizes = dict.fromkeys(AXES, 1)
        for axis, size in dims:
            sizes[axis] *= size
        order = "-".join(axis for axis, _ in groupby(axis for axis, size in dims if size > 1))
        return cls(ranks.numel(), order or "dp", **sizes)

    @classmethod
    def from_torchrec_2d(
        cls, world_size: int, sharding_group_size: int, *, use_inter_host_allreduce: bool = False
    ) -> Self:
        """The layout of a `DMPCollection` with these arguments. Its sharding groups lie along `tp`."""
        return cls(world_size, "tp-dp" if use_inter_host_allreduce else "dp-tp", tp=sharding_group_size)

    def coordinates(self, rank: int) -> dict[str, int]:
        """The position of a rank along each of the five axes."""
        if not 0 <= rank < self.world_size:
            raise InputError(f"rank {rank} is not in a world of {self.world_size}")
        return {axis: rank // self._strides[axis] % self.sizes[axis] for axis in AXES}

    def group(self, axes: str, rank: int) -> list[int]:
        """The ranks that differ from `rank` only along `axes`, such as "dp" or "dp-cp", itself included."""
        position = self.coordinates(rank)
        ranks = [rank]
        for axis in _parse_axes(axes):
            steps = range(-position[axis], self.sizes[axis] - position[axis])
            ranks = [other + step * self._strides[axis] for other in ranks for step in steps]
        return sorted(ranks)

    def groups(self, axes: str) -> list[list[int]]:
        """Every group along `axes`, by its lowest rank."""
        named = _parse_axes(axes)
        firsts = (rank for rank in range(self.world_size) if self._index(named, rank)[0] == 0)
        return [self.group(axes, rank) for rank in firsts]

    def placement(self, rank: int) -> Placement:
        """The part of its stage's tables that a rank holds. The numbering is the same under every order."""
        shard, shards = self._index(_ROW_AXES, rank)
        replica, replicas = self._index(_REPLICA_AXES, rank)
        copy_ranks = tuple(self.group("-".join(_REPLICA_AXES), rank))
        return Placement(
            shard=shard, shards=shards, replica=replica, replicas=replicas, copy_ranks=copy_ranks
        )

    def _index(self, axes: Sequence[str], rank: int) -> tuple[int, int]:
        """A rank's position along several axes taken as one, and their joint size."""
        position = self.coordinates(rank)
        index, size = 0, 1
        for axis in axes:
            index += position[axis] * size
            size *= self.sizes[axis]
        return index, size

    def __repr__(self) -> str:
        sizes = "".join(f", {axis}={size}" for axis, size in self.sizes.items() if size > 1)
        return f"Topology({self.world_size}, order={self.order!r}{sizes})"


def _parse_axes(text: str) -> list[str]:
    named = [axis.strip() for axis in str(text).lower().split("-")]
    for axis in named:
        if axis not in AXES:
            raise InputError(f"{text!r} names the axis {axis!r}; join some of {', '.join(AXES)} with '-'")
        if named.count(axis) > 1:
            raise InputError(f"{text!r} names {axis} twice")
    return named


def _fit_sizes(world_size: int, given: Mapping[str, int]) -> dict[str, int]:
    product = 1
    for name, size in {"world_size": world_size, **given}.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise InputError(f"{name} is {size!r}; use an integer of 1 or more")
        product *= size if name in AXES else 1
    if world_size % product or ("dp" in given and product != world_size):
        factors = " × ".join(f"{axis}={size}" for axis, size in given.items() if size > 1 or axis == "dp")
        raise InputError(f"{factors} makes {product} ranks, which does not fit a world of {world_size}")
    return {axis: given.get(axis, world_size // product) for axis in AXES}
