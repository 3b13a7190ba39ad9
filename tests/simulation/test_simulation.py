import sys
from collections import Counter
from subprocess import run

import pytest

from evictd.job import accounts, allowances, budget, commands, hosts, pressure, rebalancing, shards
from evictd.job.machine import CoordinatorMachine
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker.agent import allowance, evictions, machine, room
from tests.simulation import faults
from tests.simulation.faults import FAULTS, simulate
from tests.simulation.scenario import TIGHT_SEEDS
from tests.simulation.world import NOTABLE
from tests.support.programs import ROOT
from tests.support.released import released_environment


def test_the_promises_hold_through_every_fault():
    seen = sum(map(simulate, range(80)), Counter())
    assert all(seen[fault.__name__] for fault in FAULTS)
    assert seen["commands carried out"] > 1000
    assert all(seen[event] for event in NOTABLE)
    assert min(seen["local evictions checked"], seen["rounds checked"]) > 500
    assert seen["cuts checked"] > 20
    assert seen["checks at the ceiling itself"] > 0.7 * seen["checks"]  # 0.79 over 10,000 seeds


def test_they_hold_under_a_tight_budget():
    seen = sum(map(simulate, TIGHT_SEEDS[:30]), Counter())
    assert min(seen["rows swapped"], 10 * seen["rounds checked"]) > 1000


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1902, id="old credit outgrows the room of a table that pays at every step"),
        pytest.param(8405, id="an idle table's credit takes all the room"),
        pytest.param(3966, id="old credit outgrows the room of column blocks"),
        pytest.param(4040, id="a reading from before a rank left outlasts the grace period"),
        pytest.param(333, id="a copy that has just trimmed is told to give way"),
        pytest.param(453, id="an eviction from before the first grant is reported after it"),
        pytest.param(745, id="a rank comes empty to a ceiling that fixed bytes have filled"),
        pytest.param(926, id="one copy is told of a larger part and the other is not"),
        pytest.param(2548, id="a worker that may not evict is over its part"),
        pytest.param(7506, id="a failed cut's part is taken for a part of the rank's keep limit"),
        pytest.param(8945, id="a stalled rank's old demand takes the room that another makes"),
        pytest.param(55, id="a curable shortage comes with an incurable one that has yet to last"),
        pytest.param(4787, id="fixed bytes take nearly all of a lowered target"),
        pytest.param(1547, id="a rank that calls late has been taken for a neighbour"),
    ],
)
def test_seeds_with_rare_races(seed):
    assert simulate(seed)["checks"]


def test_the_released_code_breaks_the_floor():
    command = [sys.executable, "-m", "tests.simulation", "--seeds", "100", "--processes", "1"]
    result = run(command, cwd=ROOT, env=released_environment(), capture_output=True, text=True, timeout=280)
    failures = [line for line in result.stdout.splitlines() if line.startswith("seed")]
    assert all("AssertionError" in line for line in failures), result.stdout
    assert len(failures) > 50
    for complaint in (
        "was idle and within its part",
        "had not lasted",
        "could not cure",
        "wipes the tables",
        "starves",
    ):
        assert complaint in result.stdout


def test_a_seed_replays_exactly():
    first, second = [], []
    simulate(5, first.append)
    simulate(5, second.append)
    assert first == second
    assert len(first) > 50


def grant_before_the_giver_confirms(patch):
    grant = accounts.Account.grant

    def hasty(self, allowance, now):
        grant(self, allowance, now)
        self.booked = max(allowance, self.worker.held)

    patch.setattr(accounts.Account, "grant", hasty)


def forget_what_an_earlier_daemon_granted(patch):
    patch.setattr(allowances.Allowances, "_pool", lambda self, now: self._budget.ceiling)


def forget_that_a_job_was_running(patch):
    patch.setattr(CoordinatorMachine, "_note_running", lambda self, running: None)


def admit_everything(patch):
    patch.setattr(allowance, "ration", lambda room, costs, tiers: tiers[-1])


def forget_which_commands_were_applied(patch):
    patch.setattr(evictions.Evictions, "forget_stream", evictions.Evictions.__init__)


def trim_one_row_too_many(patch):
    keeps = evictions.Evictions.keeps
    patch.setattr(
        evictions.Evictions, "keeps", lambda *args: {t: max(0, k - 1) for t, k in keeps(*args).items()}
    )


def command_again_before_the_answer(patch):
    patch.setattr(commands.Commands, "ready", lambda self, at, now: self._command_id[at] >= 0)


def evict_locally_without_asking(patch):
    patch.setattr(machine, "silence", lambda heartbeat: -1)


def let_each_copy_use_its_own_room(patch):
    agree = allowance.Allowance.agree
    patch.setattr(
        allowance.Allowance, "agree", lambda self, pool, room: agree(self, pool, max(room, pool.room))
    )


def never_send_a_command_again(patch):
    next_message, sent = commands.Commands.next_message, set()

    def once(self, worker):
        message = next_message(self, worker)
        key = (self, worker.rank, message and message.command.id)
        repeated = key in sent
        sent.add(key)
        return pb.AttachResponse() if message and repeated else message

    patch.setattr(commands.Commands, "next_message", once)


def count_every_copy(patch):
    record = shards.Shards.record
    patch.setattr(
        shards.Shards,
        "record",
        lambda self, own, ids, step: record(self, own, ids * own.replicas.astype(int), step),
    )


def take_from_any_table(patch):
    patch.setattr(
        allowance,
        "rows_to_drop",
        lambda tables, *rest: room.rows_to_drop(tables._replace(parts=0 * tables.ids), *rest),
    )


def never_make_room(patch):
    patch.setattr(allowance, "rows_to_drop", lambda tables, *_: 0 * tables.ids)


def take_the_room_that_a_worker_made(patch):
    patch.setattr(rebalancing.Rebalancing, "_kept", lambda *_: 0)


def let_the_others_pay_for_a_shard_that_is_behind(patch):
    def divide(self, table, keep, held, now):
        limits = commands.divide_keep(keep, ids := self._shards.ids[held, table.column])
        asked = self.ready((held, table.column), now) & (limits < ids)
        return commands.Order(table, keep, held[asked], limits[asked])

    patch.setattr(commands.Commands, "divide", divide)


def trust_what_shards_hold_after_an_arrival(patch):
    patch.setattr(commands.Commands, "note_arrival", lambda *_, **__: None)


def apply_any_target(patch):
    patch.setattr(budget, "target_slip", lambda target, held: "")


def cut_without_grace(patch):
    patch.setattr(hosts.Host, "lasting_shortfall", lambda self, since: self.shortfall)


def cut_when_the_cause_has_passed(patch):
    patch.setattr(evictions.Evictions, "_holding", lambda self, free_bytes: self._queued)


def forget_the_floor_of_an_episode(patch):
    next_state = pressure.Pressure._next_state

    def forgetful(self, host, episode, now):
        episode.floors.clear()
        return next_state(self, host, episode, now)

    patch.setattr(pressure.Pressure, "_next_state", forgetful)


NEEDED_FAULTS = {
    forget_that_a_job_was_running: [faults.three_faults],
    cut_when_the_cause_has_passed: [faults.neighbour, faults.long_evaluation],
    forget_the_floor_of_an_episode: [faults.leak],
}
"""These show only under faults that the whole mix brings together once in hundreds of seeds."""

FIRST_SEEDS = {
    take_the_room_that_a_worker_made: 195,
    trust_what_shards_hold_after_an_arrival: 17,
    apply_any_target: 42,
    forget_the_floor_of_an_episode: 21,
}
"""Seeds that show them, to spare the search. If one no longer does, the search goes on from there."""


@pytest.mark.parametrize(
    ("break_the_logic", "complaint"),
    [
        (grant_before_the_giver_confirms, "allowances sum to"),
        (forget_what_an_earlier_daemon_granted, "allowances sum to"),
        (forget_that_a_job_was_running, "allowances sum to"),
        (admit_everything, "grew past its allowance"),
        (forget_which_commands_were_applied, "applied twice"),
        (trim_one_row_too_many, "below what was asked"),
        (command_again_before_the_answer, "second command"),
        (evict_locally_without_asking, "neither allowed nor cut off"),
        (let_each_copy_use_its_own_room, "copies disagree"),
        (never_send_a_command_again, "no convergence: a command is out"),
        (count_every_copy, "no convergence: the coordinator counts"),
        (take_from_any_table, "was idle and within its part"),
        (never_make_room, "starves"),
        (take_the_room_that_a_worker_made, "keeps making room"),
        (let_the_others_pay_for_a_shard_that_is_behind, "under its keep limit"),
        (trust_what_shards_hold_after_an_arrival, "arrived late"),
        (apply_any_target, "wipes the tables"),
        (cut_without_grace, "had not lasted"),
        (cut_when_the_cause_has_passed, "cause had passed"),
        (forget_the_floor_of_an_episode, "under the floor"),
    ],
)
def test_the_checks_catch_broken_logic(monkeypatch, break_the_logic, complaint):
    break_the_logic(monkeypatch)
    first = FIRST_SEEDS.get(break_the_logic, 0)
    for seed in range(first, first + 300):
        try:
            simulate(seed, faults=NEEDED_FAULTS.get(break_the_logic))
        except AssertionError as failure:
            if complaint in str(failure):
                return
    pytest.fail(f"no seed complained of {complaint!r}")
