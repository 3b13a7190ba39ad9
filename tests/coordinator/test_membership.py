"""Who is let into the job."""

import pytest

from evictd.config import TableConfig
from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_proto.v1 import coordinator_pb2 as pb
from tests.support.counting import spec
from tests.support.rig import Rig

TABLES = {"tbe": [spec("t", 500)]}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"tbe": [spec("t", 300)]}, "trigger_count is 300 on rank 1 but 500 on earlier ranks"),
        ({"tbe": [spec("t", 500, 64)]}, "row_bytes is 64 on rank 1 but 100 on earlier ranks"),
        ({"other": [spec("t", 500)]}, "tbe is 'other' on rank 1 but 'tbe' on earlier ranks"),
        (
            {"tbe": [spec("t", 500, placement=Placement(shard=0, shards=2))]},
            "ranks 1 and 0 both hold shard 0",
        ),
        ({"tbe": [spec("t", 500), spec("u")]}, "trigger_count, but not 'u'"),
    ],
)
def test_ranks_that_disagree_are_refused_and_change_nothing(other, message):
    rig = Rig(world_size=2)
    rig.join(0, TABLES, {"t": 7})
    before = rig.status().tables
    with pytest.raises(InputError, match=message):
        rig.join(1, other)
    assert rig.status().tables == before
    rig.join(1, TABLES)
    assert rig.status().ranks["live"] == 2


def test_the_config_supplies_and_overrides_counts_whichever_way_an_accent_is_stored():
    rig = Rig(
        tables={
            "caf\u00e9": TableConfig(trigger_count=100),
            "t": TableConfig(keep_count=10),
            "typo": TableConfig(),
        }
    )
    rig.join(0, {"tbe": [spec("cafe\u0301"), spec("t", 500)]})
    status = rig.status()
    assert {(t.trigger_count, t.keep_limit) for t in status.tables.values()} == {(100, 90), (500, 10)}
    assert status.warnings == ["No worker has these tables of the config: typo."]


def test_a_worker_from_another_job_is_refused_until_the_first_has_ended():
    rig = Rig()
    first = rig.join(0, TABLES, job="ads")
    first.disconnect()
    with pytest.raises(InputError, match="serves job 'ads', and the worker is from job 'feed'"):
        rig.join(0, TABLES, job="feed")
    first.connect()
    first.leave()
    rig.join(0, TABLES, job="feed")
    assert rig.status().job == "feed"


@pytest.mark.parametrize("how", ["killed", "hung"])
def test_a_dead_job_gives_way_to_the_next(how):
    rig = Rig()
    first = rig.join(0, TABLES, job="run-1")
    first.peer.frozen = True
    if how == "killed":
        first.disconnect()
    rig.wait(8)
    assert rig.join(0, TABLES, job="run-2").machine.has_grant


def test_a_daemon_that_is_given_a_job_name_refuses_others_from_the_start():
    with pytest.raises(InputError, match="serves job 'ads'"):
        Rig(job="ads").join(0, TABLES, job="feed")


def test_a_restart_at_another_world_size_replaces_the_old_ranks():
    rig = Rig(1_000_000, world_size=3)
    old = rig.join_all(TABLES)
    old[2].step(t=600)
    with pytest.raises(InputError, match="world size: 4 on rank 3, but 3"):
        rig.join(3, TABLES, world_size=4)
    for trainer in old:
        trainer.disconnect()

    new = [rig.join(rank, TABLES, {"t": 10}, world_size=2) for rank in range(2)]
    status = rig.status()
    assert ([worker.rank for worker in status.workers], status.tables["t"].ids) == ([0, 1], 20)
    assert sum(trainer.allowance for trainer in new) == pytest.approx(1_100_000, abs=2)
    assert [decision.state for decision in rig.decisions] == ["abandoned"]


def test_a_restart_with_other_tables_is_not_refused_on_behalf_of_dead_ranks():
    rig = Rig(world_size=2)
    for trainer in rig.join_all(TABLES):
        trainer.disconnect()
    rig.join_all({"tbe": [spec("t", 500, 200)]})
    assert rig.status().tables["t"].row_bytes == 200


def test_a_rank_that_leaves_stops_counting_and_one_that_reconnects_counts_once():
    rig = Rig(world_size=2)
    first, second = (rig.join(rank, TABLES, {"t": 100}) for rank in range(2))
    first.disconnect()
    first.connect()
    assert rig.status().tables["t"].ids == 200
    second.leave()
    status = rig.status()
    assert (status.tables["t"].ids, dict(status.ranks)) == (
        100,
        {"live": 1, "silent": 0, "missing": 0, "left": 1},
    )


def test_a_worker_is_silent_after_five_seconds_without_a_word():
    rig = Rig()
    (trainer,) = rig.join_all(TABLES)
    trainer.peer.frozen = True
    rig.wait(4.5)
    assert rig.status().workers[0].state == "live"
    rig.wait(1)
    assert rig.status().workers[0].state == "silent"


def test_a_flood_of_reports_ends_the_stream():
    rig = Rig()
    (trainer,) = rig.join_all(TABLES)
    heartbeat = pb.AttachRequest(report=pb.Report())
    for tick in range(20_000):
        rig.coordinator.receive(trainer.stream, heartbeat, rig.now + tick / 1900)
    assert not trainer.stream.ended
    for _ in range(10_001):
        rig.coordinator.receive(trainer.stream, heartbeat, rig.now + 11)
    assert "more than 2,000 reports a second" in str(trainer.stream.ended)
