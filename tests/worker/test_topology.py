import subprocess
import sys
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from evictd_worker import Topology
from evictd_worker.topology import AXES

# World, order, sizes, axes, and the groups that Megatron-core's RankGenerator gives, in hexadecimal digits.
MEGATRON = [
    (8, "tp-dp-pp", {"tp": 2, "pp": 2}, "dp", "02 13 46 57"),
    (8, "tp-dp-pp", {"tp": 2, "pp": 2}, "pp", "04 15 26 37"),
    (8, "tp-dp-pp", {"tp": 2, "pp": 2}, "tp-dp", "0123 4567"),
    (8, "tp-pp-dp", {"pp": 4}, "dp", "04 15 26 37"),
    (8, "tp-pp-dp", {"pp": 4}, "pp", "0123 4567"),
    (8, "tp-pp-dp", {"pp": 4}, "tp-dp", "04 15 26 37"),
    (8, "tp-dp-pp", {"tp": 4}, "dp", "04 15 26 37"),
    (8, "tp-dp-pp", {"tp": 4}, "pp", "0 1 2 3 4 5 6 7"),
    (8, "tp-dp-pp", {"tp": 4}, "tp-dp", "01234567"),
    (8, "tp-pp-dp", {"tp": 4}, "dp", "04 15 26 37"),
    (8, "tp-pp-dp", {"tp": 4}, "pp", "0 1 2 3 4 5 6 7"),
    (8, "tp-pp-dp", {"tp": 4}, "tp-dp", "01234567"),
    (12, "tp-dp-pp", {"tp": 2, "pp": 3}, "dp", "02 13 46 57 8a 9b"),
    (12, "tp-dp-pp", {"tp": 2, "pp": 3}, "pp", "048 159 26a 37b"),
    (12, "tp-dp-pp", {"tp": 2, "pp": 3}, "tp-dp", "0123 4567 89ab"),
    (16, "tp-pp-dp", {"tp": 2, "pp": 4}, "dp", "08 19 2a 3b 4c 5d 6e 7f"),
    (16, "tp-pp-dp", {"tp": 2, "pp": 4}, "pp", "0246 1357 8ace 9bdf"),
    (16, "tp-pp-dp", {"tp": 2, "pp": 4}, "tp-dp", "0189 23ab 45cd 67ef"),
    (16, "tp-cp-ep-dp-pp", {"tp": 2, "cp": 2, "pp": 2}, "cp", "02 13 46 57 8a 9b ce df"),
    (16, "tp-cp-ep-dp-pp", {"tp": 2, "cp": 2, "pp": 2}, "dp-cp", "0246 1357 8ace 9bdf"),
    (16, "tp-cp-ep-dp-pp", {"tp": 2, "cp": 2, "pp": 2}, "tp-pp", "0189 23ab 45cd 67ef"),
    (16, "tp-cp-ep-pp-dp", {"tp": 2, "cp": 2, "pp": 2}, "cp", "02 13 46 57 8a 9b ce df"),
    (16, "tp-cp-ep-pp-dp", {"tp": 2, "cp": 2, "pp": 2}, "dp-cp", "028a 139b 46ce 57df"),
    (16, "tp-cp-ep-pp-dp", {"tp": 2, "cp": 2, "pp": 2}, "tp-pp", "0145 2367 89cd abef"),
]

# World, sharding group size, inter-host all-reduce, and DMPCollection's sharding and replica groups.
TORCHREC_2D = [
    (8, 4, False, "0246 1357", "01 23 45 67"),
    (8, 4, True, "0123 4567", "04 15 26 37"),
    (8, 2, False, "04 15 26 37", "0123 4567"),
    (8, 2, True, "01 23 45 67", "0246 1357"),
    (12, 4, False, "0369 147a 258b", "012 345 678 9ab"),
    (12, 4, True, "0123 4567 89ab", "048 159 26a 37b"),
    (4, 4, False, "0123", "0 1 2 3"),
    (4, 4, True, "0123", "0 1 2 3"),
]


def spelled(groups):
    return " ".join("".join(f"{rank:x}" for rank in group) for group in groups)


def mesh(ranks, *names):
    return SimpleNamespace(mesh=torch.as_tensor(ranks), mesh_dim_names=names)


@pytest.mark.parametrize(("world", "order", "sizes", "axes", "groups"), MEGATRON)
def test_groups_match_megatron(world, order, sizes, axes, groups):
    assert spelled(Topology(world, order=order, **sizes).groups(axes)) == groups


@pytest.mark.parametrize(("world", "size", "inter_host", "sharding", "replicas"), TORCHREC_2D)
def test_groups_match_torchrec_2d(world, size, inter_host, sharding, replicas):
    direct = Topology.from_torchrec_2d(world, size, use_inter_host_allreduce=inter_host)
    ranks = [[int(digit, 16) for digit in group] for group in sharding.split()]
    for topology in (direct, Topology.from_device_mesh(mesh(ranks, "replicate", "shard"))):
        assert (spelled(topology.groups("tp")), spelled(topology.groups("dp"))) == (sharding, replicas)


def test_every_order_gives_the_same_placement_to_the_same_coordinates():
    def placements(order):
        topology = Topology(48, "-".join(order), tp=2, cp=2, ep=2, pp=3)
        found = {}
        for rank in range(48):
            place = topology.placement(rank)
            copies = {tuple(topology.coordinates(copy).values()) for copy in place.copy_ranks}
            found[tuple(topology.coordinates(rank).values())] = (place.shard, place.replica, copies)
        return found

    expected = placements(AXES)
    assert len(expected) == 48
    assert all(placements(order) == expected for order in permutations(AXES))


def test_shards_lie_along_tp_and_ep_and_replicas_along_cp_and_dp():
    place = Topology(32, tp=2, cp=2, ep=2, pp=2).placement(16 + 8 + 4 + 1)
    assert (place.shard, place.shards, place.replica, place.replicas) == (3, 4, 2, 4)
    assert place.copy_ranks == (21, 23, 29, 31)


def test_a_mesh_names_its_slowest_dimension_first():
    topology = Topology.from_device_mesh(mesh(torch.arange(12).view(3, 1, 2, 2), "dp", "cp", "pp", "tp"))
    assert repr(topology) == "Topology(12, order='tp-pp-dp', tp=2, dp=3, pp=2)"


def test_two_mesh_dimensions_may_form_one_axis():
    hybrid = mesh(torch.arange(8).view(2, 2, 2), "dp_replicate", "dp_shard", "tp")
    assert spelled(Topology.from_device_mesh(hybrid, {"dp_shard": "dp"}).groups("dp")) == "0246 1357"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Topology(8, tp=3), "tp=3 makes 3 ranks, which does not fit a world of 8"),
        (lambda: Topology(8, tp=2, dp=2), "tp=2 × dp=2 makes 4 ranks"),
        (lambda: Topology(8, order="tp-dp", pp=2), "'tp-dp' leaves out pp, whose size is 2"),
        (lambda: Topology(8, order="tp-pp", tp=2), "leaves out dp, whose size is 4"),
        (lambda: Topology(8, order="tp-xp-dp"), "names the axis 'xp'"),
        (lambda: Topology(8, order="dp-tp-dp"), "names dp twice"),
        (lambda: Topology(8, pp=0), "pp is 0"),
        (lambda: Topology(0), "world_size is 0"),
        (lambda: Topology(8).groups("rows"), "names the axis 'rows'"),
        (lambda: Topology(8).placement(8), "rank 8 is not in a world of 8"),
        (lambda: Topology.from_device_mesh(mesh([0, 1])), "no mesh_dim_names"),
        (lambda: Topology.from_device_mesh(mesh([0, 1], "model")), "mesh dimension 'model'"),
        (lambda: Topology.from_device_mesh(mesh([[0, 3], [1, 2]], "dp", "tp")), "in any order"),
        (lambda: Topology.from_device_mesh(mesh([2, 3], "dp")), "in any order"),
    ],
)
def test_what_does_not_fit_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_it_needs_no_torch():
    code = "import sys, evictd_worker; evictd_worker.Topology(4).groups('dp'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
