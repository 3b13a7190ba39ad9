"""What the journal keeps, and what it lets go."""

from evictd.daemon.answers import history
from evictd.job import journal as limits
from evictd.job.archive import SHARE_CHANGES_BYTES
from evictd.job.journal import Journal
from evictd_proto.v1 import operator_pb2 as operator


def new_journal():
    events = []
    return Journal(lambda _level, event, _fields: events.append(event), 0, 0), events


def decide(journal, names, state="done"):
    victims = {name: operator.Victim(keep=900, asked=101) for name in names}
    decision = operator.Decision(counts=dict.fromkeys(names, 1001), victims=victims, state=state)
    journal.decided(decision)
    return decision


def asked(journal, **request):
    return operator.GetHistoryResponse.FromString(history(journal, operator.GetHistoryRequest(**request)))


def refusals(journal, now):
    status = operator.GetStatusResponse()
    journal.describe(status, now)
    return [(r.cause, r.attempts, r.seconds_ago) for r in status.refusals]


def test_small_decisions_are_bounded_in_number_and_large_ones_in_bytes():
    journal, _ = new_journal()
    for _ in range(1010):
        decide(journal, ["t"])
    assert [decision.id for decision in journal.decisions] == list(range(11, 1011))
    names = [f"{number}".ljust(256, "é") for number in range(1000)]
    for _ in range(10):
        decide(journal, names)
        journal.shares_changed(operator.ShareChange(moves=dict.fromkeys(names, operator.ShareMove(after=1))))
    answer = asked(journal)
    assert limits.HISTORY_BYTES / 2 < answer.ByteSize() < limits.HISTORY_BYTES + SHARE_CHANGES_BYTES
    assert answer.decisions[-1].id == 1020
    assert answer.share_changes


def test_a_pending_decision_shows_its_progress_and_is_counted_once():
    journal, _ = new_journal()
    decision = decide(journal, ["t"], "pending")
    decide(journal, ["u"])
    decision.victims["t"].freed = 7
    assert asked(journal, id=1).decisions[0].victims["t"].freed == 7
    decision.state = "withdrawn"
    journal.finished(decision)
    assert [entry.state for entry in journal.decisions] == ["withdrawn", "done"]
    assert journal.outcomes == {"withdrawn": 1}
    assert journal.decisions.nbytes == sum(entry.ByteSize() for entry in journal.decisions)


def test_an_open_decision_is_held_without_its_counts_and_read_with_them():
    journal, _ = new_journal()
    decision = operator.Decision(
        counts={"t": 5, "u": 6}, victims={"t": operator.Victim(keep=1)}, state="pending"
    )
    held = journal.opened(decision)
    assert (held.id, held.counts) == (decision.id, {})
    assert list(journal.decisions) == [decision]
    for message in (held, decision):
        message.victims["t"].freed, message.state = 4, "done"
    journal.finished(held)
    assert list(journal.decisions) == [decision]
    assert journal.decisions.nbytes == decision.ByteSize()


def test_a_decision_that_finishes_late_does_not_become_the_latest():
    journal, _ = new_journal()
    first = decide(journal, ["t"], "pending")
    for _ in range(limits.HISTORY_LENGTH):
        decide(journal, ["t"])
    first.state = "done"
    journal.finished(first)
    (folded,) = asked(journal, folded=True).decisions
    assert (folded.id, folded.fold.decisions) == (limits.HISTORY_LENGTH + 1,) * 2
    assert journal.decisions[-1].id == limits.HISTORY_LENGTH + 1


def test_the_limit_counts_what_the_filter_lets_through():
    journal, _ = new_journal()
    for name in "ababab":
        decide(journal, [name])
        journal.shares_changed(operator.ShareChange(moves={name: operator.ShareMove()}))
    answer = asked(journal, table="a", limit=2)
    assert [decision.id for decision in answer.decisions] == [3, 5]
    assert [list(change.moves) for change in answer.share_changes] == [["a"], ["a"]]
    assert not asked(journal, id=2).share_changes


def test_refusals_are_counted_by_cause_and_forgotten_when_long_over():
    journal, events = new_journal()
    for now, cause in enumerate(["token", "job", "token"]):
        journal.refused("CODE", cause, now)
    assert refusals(journal, 10) == [("token", 2, 8), ("job", 1, 9)]
    assert refusals(journal, 4000) == []
    journal.refused("CODE", "token", 4000)
    assert refusals(journal, 4000) == [("token", 1, 0)]
    assert events == ["refused"] * 3


def test_refusals_are_bounded_in_number_and_length():
    journal, _ = new_journal()
    for rank in range(500):
        journal.refused("CODE", f"{rank} " + "x" * 10_000, 0)
    causes = [cause for cause, *_ in refusals(journal, 0)]
    assert (len(causes), causes[0][:4], len(causes[0])) == (limits.REFUSALS_LISTED, "499 ", 1000)
