from collections import Counter

import pytest

from evictd.job import allowances, commands, shards
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker.agent import allowance, evictions, machine
from tests.simulation.faults import FAULTS, simulate


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_the_promises_hold_through_every_fault(first):
    seen = sum(map(simulate, range(first, first + 100)), Counter())
    assert all(seen[fault.__name__] for fault in FAULTS)
    assert seen["commands carried out"] > 1000
    assert seen["moves of adaptive shares"] > 50
    assert seen["local evictions"] > 50
    assert seen["checks at the ceiling itself"] > 0.75 * seen["checks"]


def test_a_seed_replays_exactly():
    first, second = [], []
    simulate(5, first.append)
    simulate(5, second.append)
    assert first == second
    assert len(first) > 50


def grant_before_the_giver_confirms(patch):
    grant = allowances.Allowances._grant

    def hasty(self, worker, allowance, now, **options):
        grant(self, worker, allowance, now, **options)
        worker.booked = max(allowance, worker.held)

    patch.setattr(allowances.Allowances, "_grant", hasty)


def forget_what_an_earlier_daemon_granted(patch):
    patch.setattr(allowances.Allowances, "_pool", lambda self, ceiling, now: ceiling)


def admit_everything(patch):
    patch.setattr(
        allowance, "_ration", lambda wanted, costs, asked, room: {name: wanted[name] for name in costs}
    )


def forget_which_commands_were_applied(patch):
    patch.setattr(evictions.Evictions, "forget_stream", evictions.Evictions.__init__)


def trim_one_row_too_many(patch):
    keeps = evictions.Evictions.keeps
    patch.setattr(
        evictions.Evictions, "keeps", lambda *args: {t: max(0, k - 1) for t, k in keeps(*args).items()}
    )


def command_again_before_the_answer(patch):
    def order(self, table, keep, held, limits, now):
        return commands.Order(table, keep, held, limits)

    patch.setattr(commands.Commands, "order", order)


def evict_locally_without_asking(patch):
    patch.setattr(machine, "silence", lambda heartbeat: -1)


def let_each_copy_use_its_own_room(patch):
    agree = allowance.Allowance.agree
    patch.setattr(
        allowance.Allowance, "agree", lambda self, pool, room: agree(self, pool, max(room, pool.room))
    )


def never_send_a_command_again(patch):
    patch.setattr(commands.Commands, "next_for", _only_once(commands.Commands.next_for))


def _only_once(next_for):
    sent = set()

    def once(self, stream, worker):
        message = next_for(self, stream, worker)
        key = (self, worker.rank, message and message.command.id)
        repeated = key in sent
        sent.add(key)
        return pb.AttachResponse() if message and repeated else message

    return once


def count_every_copy(patch):
    record = shards.Shards.record
    patch.setattr(
        shards.Shards,
        "record",
        lambda self, holding, ids, step: record(self, holding, ids * holding.replicas, step),
    )


@pytest.mark.parametrize(
    ("break_the_logic", "complaint"),
    [
        (grant_before_the_giver_confirms, "allowances sum to"),
        (forget_what_an_earlier_daemon_granted, "allowances sum to"),
        (admit_everything, "grew past its allowance"),
        (forget_which_commands_were_applied, "applied twice"),
        (trim_one_row_too_many, "below what was asked"),
        (command_again_before_the_answer, "second command"),
        (evict_locally_without_asking, "neither refused nor cut off"),
        (let_each_copy_use_its_own_room, "copies disagree"),
        (never_send_a_command_again, "no convergence: a command is out"),
        (count_every_copy, "no convergence: the coordinator counts"),
    ],
)
def test_the_checks_catch_broken_logic(monkeypatch, break_the_logic, complaint):
    break_the_logic(monkeypatch)
    for seed in range(300):
        try:
            simulate(seed)
        except AssertionError as failure:
            if complaint in str(failure):
                return
    pytest.fail(f"no seed complained of {complaint!r}")
