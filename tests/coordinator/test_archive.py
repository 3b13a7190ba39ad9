"""What the history keeps for months, in memory and in its file."""

import asyncio
import json
import logging
import random

import pytest

from evictd.cli.history import describe
from evictd.daemon import history_file
from evictd.daemon.history_file import MOST_BYTES, RESERVED_IDS, HistoryFile
from evictd.job import archive as limits
from evictd.job.journal import HISTORY_LENGTH
from evictd_proto.v1 import operator_pb2 as operator
from tests.coordinator.test_journal import asked, new_journal
from tests.support.counting import spec
from tests.support.rig import Rig


def decide(journal, reason="memory", *, time=0, state="done", tables=("t",), **others):
    victims = {name: operator.Victim(keep=90, asked=10, freed=10) for name in tables}
    counts = dict.fromkeys(tables, 100)
    decision = operator.Decision(
        time=time, reasons=[reason], state=state, counts=counts, victims=victims, **{"tbe": "tbe"} | others
    )
    journal.decided(decision)
    return decision


def store(journal, state):
    """As a daemon does when it stops."""
    (stopped := asyncio.Event()).set()
    asyncio.run(HistoryFile(state, journal).keep_up(stopped))


def restored(state):
    journal, events = new_journal()
    HistoryFile(state, journal).restore()
    return journal, events


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def test_a_busy_jobs_evictions_fold_into_one_entry_that_loses_no_row():
    rig = Rig()
    trainer = rig.join(0, {"tbe": [spec("t", 100)]})
    for _ in range(50):
        trainer.step(t=20)
    (folded,) = asked(rig.coordinator.journal, folded=True, table="t").decisions[:1]
    done = [decision for decision in rig.decisions if decision.state == "done"]
    assert (folded.id, folded.victims) == (done[-1].id, done[-1].victims)
    assert (folded.fold.decisions, folded.fold.since) == (len(done), done[0].time)
    assert folded.fold.freed == {"t": 1000 - trainer.ids["t"]}
    last_line = list(describe(folded))[-1].plain
    assert f"the last of {len(done)} since" in last_line
    assert last_line.endswith(f"which freed {1000 - trainer.ids['t']} of t")


def test_only_what_is_alike_and_in_one_hour_is_folded():
    journal, _ = new_journal()
    for name in "tu":
        for unlike in ({}, {"reason": "local"}, {"tbe": "other"}, {"state": "observed"}, {"time": 3600}):
            decide(journal, tables=[name], **unlike)
    folds = asked(journal, folded=True, table="t").decisions
    assert [(each.id, each.fold.freed) for each in folds] == [
        (id_, {"t": 10, "u": 10}) for id_ in range(6, 11)
    ]


def test_no_flood_buries_a_rare_decision_or_event_also_through_a_restart(state):
    journal, _ = new_journal()
    rare = [
        decide(journal, "manual"),
        decide(journal, "host_pressure"),
        decide(journal, "damage"),
        decide(journal, state="failed", error="boom"),
    ]
    journal.archive.note_logged(1, logging.INFO, "overridden", {"paused": True, "memory_target": None})
    journal.archive.note_logged(2, logging.INFO, "worker_joined", {})
    journal.shares_changed(operator.ShareChange(cause="why"))
    journal.disk_period_ended(operator.DiskPeriod(seconds=60))
    for number in range(2 * HISTORY_LENGTH):
        decide(journal, "disk_fault")
        decide(journal)
        journal.archive.note_logged(3 + number, logging.WARNING, "worker_silent", {"file": "\udcff"})
    store(journal, state)
    after, _ = restored(state)

    assert asked(after, folded=True) == asked(journal, folded=True)
    for answer in (asked(journal), asked(after)):
        assert answer.decisions[:4] == rare
        assert (answer.share_changes[0].cause, answer.disk_periods[0].seconds) == ("why", 60)
        assert (answer.events[0].details, answer.events[0].warning) == ({"paused": "true"}, False)
        assert [event.name for event in answer.events[1:]] == ["worker_silent"] * limits.EVENTS_LENGTH
    assert decide(after).id == journal.last_id + 1
    assert asked(after, folded=True).decisions[-1].fold.decisions == 2 * HISTORY_LENGTH + 1


def test_a_decision_is_found_however_long_it_waits_and_is_interrupted_by_a_restart(state):
    journal, _ = new_journal()
    waiting = decide(journal, "manual", state="pending")
    for _ in range(HISTORY_LENGTH):
        decide(journal)
    assert asked(journal, id=waiting.id).decisions == [waiting]
    store(journal, state)
    assert asked(restored(state)[0], id=waiting.id).decisions[0].state == "interrupted"


def test_the_file_is_bounded_and_the_largest_kinds_give_way(state):
    journal, noise = new_journal()[0], random.Random(0)
    manual = decide(journal, "manual")
    for hour in range(300):
        for reason in ("memory", "disk_fault"):
            decide(journal, reason, time=3600 * hour, tables=[noise.randbytes(128).hex() for _ in range(10)])
    assert asked(journal, folded=True).ByteSize() < limits.FOLDS_BYTES + limits.RARE_BYTES + 2**12
    store(journal, state)
    assert MOST_BYTES / 2 < state.with_name("state.history").stat().st_size <= MOST_BYTES < 2**20 / 4
    kept = asked(restored(state)[0]).decisions
    assert (kept[0], kept[-1].id, kept[-2].id) == (manual, journal.last_id, journal.last_id - 1)


def test_routine_entries_wait_rare_ones_do_not_and_a_crash_repeats_no_id(state, monkeypatch):
    monkeypatch.setattr(history_file, "_POLL_INTERVAL", 0.001)
    journal, _ = new_journal()

    async def stored(condition):
        async with asyncio.timeout(20):
            while not condition(after := restored(state)[0]):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return after

    async def run():
        task = asyncio.create_task(HistoryFile(state, journal).keep_up(asyncio.Event()))
        await stored(lambda after: after.last_id == RESERVED_IDS)
        decide(journal, "manual", state="pending")
        await stored(lambda after: asked(after).decisions)
        journal.last_id += RESERVED_IDS - 1
        await stored(lambda after: after.last_id == 2 * RESERVED_IDS)
        decide(journal)
        assert len(asked(await stored(bool)).decisions) == 1
        monkeypatch.setattr(history_file, "ROUTINE_DELAY", 0)
        await stored(lambda after: len(asked(after).decisions) == 2)
        task.cancel()

    asyncio.run(run())


def test_no_damage_is_taken_for_history_or_lost(state):
    journal, _ = new_journal()
    decide(journal, "manual")
    store(journal, state)
    file, aside = state.with_name("state.history"), state.with_name("state.history.damaged")
    sound = file.read_bytes()
    entries_begin = sound.index(b"\n") + 11
    flipped = [
        sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(entries_begin, len(sound))
    ]
    for content in (*(sound[:at] for at in range(len(sound))), *flipped, b"[" * 5000, b'{"version": "1"}\n'):
        file.write_bytes(content)
        after, events = restored(state)
        if events:
            assert (events, asked(after).decisions) == (["history_not_restored"], [])
            assert (file.exists(), aside.read_bytes()) == (False, content)
        else:  # some bits of a compressed stream mean nothing
            assert asked(after) == asked(journal)


def test_a_newer_file_is_set_aside_and_its_ids_are_not_used_again(state):
    newer = json.dumps({"version": 2, "last_id": 700}) + "\nwho knows"
    state.with_name("state.history").write_text(newer)
    journal, events = restored(state)
    store(journal, state)
    assert (events, journal.last_id) == (["history_not_restored"], 700)
    assert state.with_name("state.history.newer").read_text() == newer


def test_a_file_that_cannot_be_moved_is_not_overwritten(state):
    (file := state.with_name("state.history")).write_text("junk")
    state.with_name("state.history.damaged").mkdir()
    journal, events = new_journal()
    (stopped := asyncio.Event()).set()
    (keeper := HistoryFile(state, journal)).restore()
    asyncio.run(keeper.keep_up(stopped))
    assert (events, file.read_text()) == (["history_not_restored"], "junk")


def test_a_full_disk_is_told_of_and_leaves_the_last_file_whole(state):
    journal, events = new_journal()
    first = decide(journal, "manual")
    store(journal, state)
    decide(journal, "manual")
    (draft := state.with_name(".state.history.new")).symlink_to("/dev/full")
    store(journal, state)
    assert (events[-1], draft.is_symlink()) == ("history_not_stored", False)
    assert asked(restored(state)[0]).decisions == [first]
