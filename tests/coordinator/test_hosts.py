"""The memory picture by rank, host and tier, and what follows from it."""

import pytest
from rich.console import Console

from evictd.cli.status import render
from evictd_core.errors import InputError
from evictd_core.footprint import Footprint, TierUse
from evictd_core.tables import Placement
from tests.support.counting import spec
from tests.support.rig import Rig

MB = 10**6
TABLES = {"tbe": [spec("wide", row_bytes=3000), spec("narrow", row_bytes=1000)]}


def roomy():
    return 100 * MB, 90 * MB


def test_ranks_on_one_host_share_its_total():
    rig = Rig(world_size=2)
    footprint = Footprint(
        ddr=TierUse(static=5 * MB), hbm=TierUse(static=8 * MB, dense=6 * MB, kjt=3 * MB), hbm_total=40 * MB
    )
    for rank in range(2):
        rig.join(rank, TABLES, {"narrow": 12_000}, host="a", footprint=footprint, host_memory=roomy)
    status = rig.status()
    (host,) = status.hosts
    ddr, hbm = host.memory["ddr"], host.memory["hbm"]
    assert (ddr.dynamic_bytes, ddr.static_bytes, ddr.usable_bytes) == (24 * MB, 10 * MB, 85 * MB)
    assert (hbm.static_bytes, hbm.dense_bytes, hbm.kjt_bytes, hbm.usable_bytes) == (
        16 * MB,
        12 * MB,
        6 * MB,
        68 * MB,
    )
    assert (ddr.usage, hbm.usage) == (34 / 85, 0.5)
    assert {tier: use.usage for tier, use in status.workers[0].memory.items()} == {
        "ddr": 17 / 42.5,
        "hbm": 0.5,
    }


def test_a_host_over_its_usable_memory_is_cut_in_proportion_while_the_job_is_under_target():
    rig = Rig(10**12, world_size=2)
    dense = Footprint(ddr=TierUse(dense=51 * MB))
    held = {"wide": 10_000, "narrow": 10_000}
    pressed = rig.join(0, TABLES, held, host="a", footprint=dense, host_memory=roomy)
    other = rig.join(1, TABLES, held, host="b", host_memory=roomy)
    for _ in range(20):
        pressed.step()
        other.step()
    assert (pressed.ids, other.ids) == ({"wide": 7500, "narrow": 7500}, held)
    (decision,) = rig.decisions
    assert decision.reasons == ["host_pressure"]
    assert decision.cause == "host a uses 86.8 MiB > usable 81.1 MiB"


def test_a_host_short_of_free_memory_never_runs_out():
    rig = Rig(10**12)
    tables = []

    def memory():
        return 100 * MB, 40 * MB - sum(store.nbytes for store in tables)  # other processes hold the rest

    trainer = rig.join(0, TABLES, host="a", host_memory=memory)
    tables += trainer.tables
    for _ in range(300):
        trainer.step(wide=100, narrow=100)
        assert memory()[1] > 2 * MB
    assert trainer.turned_away == 0
    assert {reason for decision in rig.decisions for reason in decision.reasons} == {"host_pressure"}


def test_an_automatic_target_takes_what_the_hosts_have_left():
    rig = Rig("auto", world_size=3)
    dense = Footprint(ddr=TierUse(static=4 * MB, dense=5 * MB, kjt=1 * MB))
    first = rig.join(0, TABLES, {"narrow": 60_000}, host="a", footprint=dense, host_memory=roomy)
    rig.join(1, TABLES, host="a", footprint=dense, host_memory=roomy)
    first.step()
    assert rig.decisions == [], "part of the hosts is too small a target to judge by"
    rig.join(2, TABLES, host="b", footprint=dense, host_memory=roomy)
    assert rig.status().memory_target == (85 - 20 + 85 - 10) * MB


def test_an_automatic_target_is_for_one_replica():
    rig = Rig("auto", world_size=2)
    for rank in range(2):
        part = Placement(replica=rank, replicas=2, copy_ranks=(0, 1))
        rig.join(rank, {"tbe": [spec("t", placement=part)]}, host=f"host{rank}", host_memory=roomy)
    assert rig.status().memory_target == 85 * MB


@pytest.mark.parametrize(
    ("copies", "line"), [(0, "checkpoint_copies = 1 reserves it"), (2, "reserved for 2 checkpoint copies")]
)
def test_an_automatic_target_leaves_room_for_checkpoint_copies_and_status_says_so(copies, line):
    rig = Rig("auto", checkpoint_copies=copies)
    rig.join(0, TABLES, footprint=Footprint(ddr=TierUse(dense=25 * MB)), host_memory=roomy)
    assert rig.status().memory_target == 60 * MB // (1 + copies)
    screen = Console(record=True, width=80)
    screen.print(render(rig.status(), None))
    assert line in screen.export_text()


@pytest.mark.parametrize(("target", "rows"), [("auto", 37_500), (10**9, 50_000)])
def test_only_an_automatic_target_keeps_the_room_for_a_copy_on_each_host(target, rows):
    rig = Rig(target, world_size=2, checkpoint_copies=1)
    tables = {"tbe": [spec("t", row_bytes=1000)]}
    rig.join(1, tables, host="b", host_memory=roomy)
    crowded = rig.join(0, tables, {"t": 50_000}, host="a", host_memory=roomy)
    for _ in range(20):
        crowded.step()
    assert crowded.ids == {"t": rows}


def test_an_automatic_target_needs_the_hosts_memory():
    with pytest.raises(InputError, match="cannot read the memory of its host"):
        Rig("auto").join(0, TABLES)


def test_grants_between_two_cuts_cannot_nibble_a_host_down_to_nothing():
    rig = Rig(10**12)
    tables = []

    def memory():
        return 100 * MB, 40 * MB - sum(store.nbytes for store in tables)

    trainer = rig.join(0, TABLES, host="a", host_memory=memory)
    tables += trainer.tables
    for _ in range(300):  # steps so short that a cut is refilled long before the next may come
        tables[0].add({"wide": 300})
        assert memory()[1] >= 2.5 * MB
        trainer.stores.step(trainer.machine, rig.now)
        rig.exchange(0.002)
