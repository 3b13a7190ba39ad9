import pytest
import torch

from evictd_worker.tables import DynamicTBE, Table
from tests.worker.tables.driving import Allowance, ids, live, look, one_table, train


def test_an_id_gets_its_row_at_the_nth_sighting():
    tbe = one_table(admit_after=3, pinned=[9])
    train(tbe, 1, 2, 2, 9)
    assert live(tbe) == [9]
    assert look(tbe, 1, 2).any(1).tolist() == [False, True]
    train(tbe, 1)
    assert live(tbe) == [1, 2, 9]
    assert tbe.stats()["t"].turned_away == 0


def test_the_sketch_never_fills_up():
    tbe = one_table(admit_after=2, sketch_bytes=16_384)
    for batch in torch.arange(100_000).view(-1, 500):
        tbe({"t": batch})
    assert tbe.counts()["t"] < 2000


def test_admission_by_probability_gives_each_sighting_its_chance():
    tbe, batch = one_table(admit_probability=0.25), torch.arange(20_000)
    tbe({"t": batch})
    assert tbe.counts()["t"] == pytest.approx(5000, rel=0.04)
    tbe({"t": batch.repeat(2)})
    assert tbe.counts()["t"] == pytest.approx(20_000 * (1 - 0.75**3), rel=0.02)


def test_the_gate_is_asked_once_in_table_order_for_ids_that_passed_admission():
    tbe = DynamicTBE("tbe", [Table("a", 2, features=["x", "y"]), Table("b", 2, admit_after=2), Table("c", 2)])
    tbe.set_gate(gate := Allowance(100))
    for _ in range(2):
        tbe({"b": ids(1, 1, 2, 2), "y": ids(1, 2, 2), "x": ids(2, 3), "c": ids()})
    tbe({"b": ids(5)})
    assert [list(question.items()) for question in gate.questions] == [[("a", 3), ("b", 2)]]


def test_ids_that_are_turned_away_read_as_zeros_and_are_counted():
    tbe = one_table(pinned=[1])
    tbe.set_gate(Allowance(3))
    rows = look(tbe, 1, 2, 2, 3, 4, 5)
    rows.sum().backward()
    assert live(tbe) == [1, 2, 5]
    assert rows.any(1).tolist() == [True, True, True, False, False, True]
    train(tbe, 3, 3)
    assert tbe.stats()["t"].turned_away == 3
    tbe.set_gate(None)
    train(tbe, 3)
    assert live(tbe) == [1, 2, 3, 5]


def test_a_gate_may_evict_to_make_room():
    tbe = one_table(1, lr=1, policy="lru", init_range=(0, 0))
    train(tbe, 1, 2, 3)

    class MakeRoom:
        def admit(self, wanted):
            tbe.evict({"t": 3 - wanted["t"]})
            return wanted

    tbe.set_gate(MakeRoom())
    train(tbe, 3, 4, 5)
    assert live(tbe) == [3, 4, 5]
    assert tbe.read("t")["weights"].tolist() == [[-2], [-1], [-1]]


def test_inserting_asks_the_gate_and_returns_what_did_not_fit():
    tbe = one_table(1)
    train(tbe, 1)
    tbe.set_gate(Allowance(1))
    refused = tbe.insert("t", ids(1, 2, 3), torch.ones(3, 1), scores=torch.tensor([1.0, 9, 5]))
    assert refused.tolist() == [3]
    assert tbe.read("t")["weights"].tolist() == [[1], [1]]
