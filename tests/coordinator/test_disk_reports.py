"""What workers say of their disks, and what people are shown of it."""

import io
import json

import pytest
from rich.console import Console

from evictd.cli.history import describe, describe_period
from evictd.cli.status import fit, render
from evictd.client import as_document
from evictd.config import Config, TableConfig
from evictd.daemon.answers import history
from evictd.daemon.metrics import Reading, families
from evictd.job import manual
from evictd.job.machine import CoordinatorMachine
from evictd.job.status import snapshot
from evictd_core.spill import FIXED_BYTES, spilled_name
from evictd_core.tables import Placement
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1 import operator_pb2 as operator
from tests.support.counting import spec
from tests.support.rig import Rig
from tests.support.spilling import with_stand_ins

TABLES = [spec("user", 1000), spec("item", 1000)]
USER = {"name": "user", "row_bytes": 100}
STAND_IN = {"name": "s", "row_bytes": 4, "not_evictable": True, "spill_of": "user", "disk_row_bytes": 100}


def text_of(*parts):
    screen = Console(file=io.StringIO(), width=80)
    screen.print(*parts, sep="\n")
    return screen.file.getvalue()


def lines_of(*parts):
    return [" ".join(line.split()) for line in text_of(*parts).splitlines()]


def series(rig):
    found = families(Reading.of(rig.coordinator, rig.now))
    return {(s.name.removeprefix("evictd_"), *s.labels.values()): s.value for f in found for s in f.samples}


def report_all(rig, trainer):
    for _ in range(3):
        rig.wait(1)
        trainer.step()


@pytest.fixture(scope="module")
def eventful():
    """Rows of `user` have met every fate, and `item` does not spill."""
    rig = Rig(disk_target=40_000, tables={spilled_name("user"): TableConfig(trigger_count=5)})
    trainer = rig.join(0, {"tbe": with_stand_ins(TABLES, "user")}, {"user": 1500, "item": 1000})
    (store,) = trainer.tables
    report_all(rig, trainer)
    store.add({"user": 50}, restored={"user": 30})
    store.disk.damage("user", 2)
    store.disk.trouble, store.disk.wait_seconds = "No space left\x1b[2J", 1.5
    report_all(rig, trainer)
    for request in ({"table": "user", "keep": 943}, {"spilled_table": "user", "keep": 320}):
        manual.evict(rig.coordinator.job, operator.EvictRequest(**request), rig.now)
        report_all(rig, trainer)
    return rig


def test_status_tells_every_fate_apart(eventful):
    status = eventful.status()
    user, item = status.tables["user"], status.tables["item"]
    assert (user.ids, user.spill.ids, user.spill.spilled, user.spill.restored) == (943, 320, 600, 30)
    assert user.dropped_by == {"eviction": 0, "disk_target": 240, "manual": 8, "disk_fault": 7, "damage": 2}
    assert (user.evicted, user.dropped, user.misses) == (607, 257, 20)
    assert (item.HasField("spill"), item.dropped, item.dropped_by) == (False, 100, {"eviction": 100})
    assert status.bytes == status.workers[0].bytes == user.bytes + item.bytes + FIXED_BYTES + 4 * 320
    assert (status.workers[0].ids, status.workers[0].disk.ids) == (943 + 900, 320)

    lines = lines_of(render(status, None))
    assert lines[2] == "████████░░ 80% 31.2 KiB of 39.1 KiB on disk; index 3.2 KiB in memory"
    assert {"user 320 80% 600 30 248 7 2", "item - - - - 100 0 0", "0 failing 320 46.9 KiB 1.5 s 0%"} <= set(
        lines
    )
    assert r"Rank 0 cannot spill, and drops the rows that it evicts: No space left\x1b[2J." in lines


def test_it_still_fits_a_small_terminal(eventful):
    screen = Console(width=80, height=24)
    assert len(text_of(fit(eventful.status(), screen)).splitlines()) <= 24


def test_history_says_where_the_rows_went(eventful):
    assert [(*d.reasons, *lines_of(*describe(d))[-len(d.victims) :]) for d in eventful.decisions] == [
        (
            "id_count",
            "user: 1,500 IDs, keep 900, asked 600, freed 600, spilled 600",
            "item: 1,000 IDs, keep 900, asked 100, freed 100",
        ),
        ("disk", "user: 600 IDs on disk, keep 360, asked 240, dropped 240"),
        ("damage", "user: dropped 2"),
        ("manual", "user: 950 IDs, keep 943, asked 7, freed 7, spilled 0"),
        ("disk_fault", "user: dropped 7"),
        ("manual", "user: 328 IDs on disk, keep 320, asked 8, dropped 8"),
    ]


def periods_of(rig, **request):
    job = rig.coordinator.job
    answer = history(job.journal, operator.GetHistoryRequest(**request), job.disk_periods.so_far(rig.now))
    return operator.GetHistoryResponse.FromString(answer).disk_periods


def test_history_says_what_came_back_and_how_long_steps_waited(eventful):
    (period,) = periods_of(eventful)
    assert lines_of(*describe_period(period))[1:] == [
        "steps waited 1.50 s for it, summed over ranks",
        "user: spilled 600, restored 30, dropped 257; 943 in memory, 320 on disk",
    ]
    assert [
        len(periods_of(eventful, **asked)) for asked in ({"table": "user"}, {"table": "item"}, {"id": 1})
    ] == [1, 0, 0]


def test_each_busy_minute_has_its_own_figures_also_when_another_job_takes_over():
    rig = Rig()
    for job, restores in (("first", (30, 0, 20)), ("second", (7,))):
        trainer = rig.join(0, {"tbe": with_stand_ins(TABLES, "user")}, {spilled_name("user"): 100}, job=job)
        for count in restores:
            rig.wait(50 if job == "first" else 0)
            trainer.tables[0].add({"user": count}, restored={"user": count})
            report_all(rig, trainer)
        trainer.leave()
    assert [period.tables["user"].restored for period in periods_of(rig)] == [30, 20, 7]


def test_the_metrics_have_the_same_figures(eventful):
    assert {
        ("disk_target_bytes",): 40_000,
        ("disk_used_bytes",): 32_000,
        ("disk_index_bytes",): FIXED_BYTES + 4 * 320,
        ("disk_file_bytes",): 48_000,
        ("disk_written_bytes_total",): 60_000,
        ("disk_wait_seconds_total",): 1.5,
        ("disks_in_trouble",): 1,
        ("table_ids", "tbe", "user"): 943,
        ("table_disk_ids", "tbe", "user"): 320,
        ("table_disk_share_bytes", "tbe", "user"): 40_000,
        ("spilled_ids_total", "tbe", "user"): 600,
        ("restored_ids_total", "tbe", "user"): 30,
        ("dropped_ids_total", "tbe", "user", "disk_target"): 240,
        ("dropped_ids_total", "tbe", "item", "eviction"): 100,
        ("evicted_ids_total", "tbe", "user", "manual"): 7,
        ("triggers_total", "tbe", "disk"): 1,
        ("worker_disk_trouble", "0"): 1,
        ("worker_disk_wait_seconds_total", "0"): 1.5,
    }.items() <= series(eventful).items()


def test_a_stand_in_is_never_shown_and_no_config_reaches_it(eventful):
    status = eventful.status()
    assert status.warnings.pop(0) == "No worker has these tables of the config: user (spilled)."
    shown = [
        as_document(status),
        list(map(as_document, eventful.decisions)),
        list(series(eventful)),
        eventful.log,
    ]
    assert "(spilled)" not in json.dumps(shown)


def test_a_drop_that_fails_is_told_under_its_table():
    rig = Rig(disk_target=10_000)
    trainer = rig.join(0, {"tbe": with_stand_ins(TABLES, "user")}, {spilled_name("user"): 500})
    trainer.tables[0].disk.evict = lambda keep: None
    report_all(rig, trainer)
    assert list(rig.status().warnings) == ["Eviction falls short in these tables: user."]
    assert series(rig)["short_evictions_total", "tbe", "user"] >= 1


def test_a_job_without_spill_shows_nothing_of_disks():
    rig = Rig()
    report_all(rig, rig.join(0, {"tbe": TABLES}, {"user": 3000}))
    shown = text_of(render(rig.status(), None), *describe(rig.decisions[0])) + str(list(series(rig)))
    assert [word for word in ("disk", "spill", "dropped_ids", "restored") if word in shown] == []
    assert rig.status().tables["user"].dropped == 2100


def test_a_disk_target_that_nothing_uses_is_warned_of():
    rig = Rig(disk_target=10_000)
    rig.join(0, {"tbe": TABLES})
    assert "no table spills" in rig.status().warnings[0]


def test_copies_count_a_spilled_row_once_and_each_its_own_damage():
    rig = Rig(world_size=2)
    for rank in range(2):
        place = Placement(replica=rank, replicas=2, copy_ranks=(0, 1))
        trainer = rig.join(rank, {"tbe": with_stand_ins([spec("user", placement=place)], "user")})
        trainer.tables[0].disk.take("user", 100)
        trainer.tables[0].disk.damage("user", 1 + rank)
        report_all(rig, trainer)
    status = rig.status()
    assert (status.tables["user"].spill.spilled, status.tables["user"].dropped_by["damage"]) == (100, 3)
    assert status.disk.written_bytes == 2 * 100 * 100


def test_a_rank_whose_disk_is_failing_or_slow_is_listed_before_fuller_ones():
    rig = Rig(world_size=3)
    trainers = [
        rig.join(rank, {"tbe": with_stand_ins(TABLES, "user")}, {"user": 100 - rank}) for rank in range(3)
    ]
    trainers[1].tables[0].disk.trouble, trainers[2].tables[0].disk.wait_seconds = "gone", 2.0
    rig.wait(2)
    for trainer in trainers:
        trainer.step()
    rig.wait(1)
    assert [worker.rank for worker in rig.status(limit=2).workers] == [1, 2]
    trainers[1].leave()
    assert (rig.status().disk.ranks_in_trouble, rig.status().disk.wait_seconds) == (0, 2.0)


def greet(machine, *tbes, rank=0):
    hello = pb.Hello(protocol=1, rank=rank, world_size=2, incarnation="a")
    for number, tables in enumerate(tbes):
        hello.tbes.add(name=f"tbe{number}", tables=tables)
        hello.report.ids.extend([0] * len(tables))
    machine.receive(stream := machine.open(0), pb.AttachRequest(hello=hello), 0)
    return stream


@pytest.mark.parametrize(
    ("tbes", "complaint"),
    [
        ([[STAND_IN, USER]], "after that table"),
        ([[USER], [STAND_IN]], "in its TBE"),
        ([[USER, STAND_IN, STAND_IN | {"name": "t"}]], "declared once"),
        ([[USER, STAND_IN, STAND_IN | {"name": "t", "spill_of": "s"}]], "after that table"),
        ([[USER, STAND_IN | {"spill_of": "x" * 300}]], "the limit is 256"),
        ([[USER, STAND_IN | {"disk_row_bytes": 0}]], "disk_row_bytes 0"),
        ([[USER, STAND_IN | {"disk_row_bytes": 2**60}]], "allowed: 1 to 2^24"),
        ([[USER, STAND_IN | {"not_evictable": False}]], "as not_evictable"),
        ([[USER, STAND_IN | {"placement": {}}]], "the placement of that table"),
        ([[USER | {"disk_row_bytes": 1}]], "no spill_of"),
        ([[USER, STAND_IN | {"disk_row_bytes": 7}]], "table 'user': disk_row_bytes is 7 on rank 1 but 100"),
        ([[USER, STAND_IN | {"name": "t"}]], "the name for the spilled rows of table 'user'"),
    ],
)
def test_a_bad_declaration_is_refused(tbes, complaint):
    machine = CoordinatorMachine(Config(memory_target=10**6), 0)
    assert not greet(machine, [USER, STAND_IN]).ended
    assert complaint in str(greet(machine, *tbes, rank=1).ended)


@pytest.mark.parametrize(
    "report",
    [
        {"disk": {"tables": [{"table": 9, "spilled": 1}]}},
        {"disk": {"tables": [{"table": 1, "spilled": 1}]}},
        {"disk": {"tables": [{"table": 2, "spilled": 1}]}},
        {"disk": {"tables": [{"table": 0, "spilled": 2**63}]}},
        {"disk": {"tables": [{"table": 0}, {"table": 0, "spilled": 1}]}},
        {"disk": {"file_bytes": 2**64 - 1, "trouble": "x" * 10_000}},
        {"stats": [{"table": 2, "lookups": 1}]},
    ],
)
def test_bad_statistics_are_dropped_and_counted(report):
    machine = CoordinatorMachine(Config(memory_target=10**6), 0)
    stream = greet(machine, [USER, USER | {"name": "item"}, STAND_IN])
    machine.receive(stream, pb.AttachRequest(report=report), 1)
    status = snapshot(machine.job, 1)
    assert (stream.ended, status.dropped_statistics) == (None, 1)
    assert status.tables["user"].spill.spilled == status.disk.file_bytes == 0
    assert len(status.workers[0].disk.trouble) <= 500
