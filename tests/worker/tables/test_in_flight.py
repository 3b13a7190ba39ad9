"""A gradient reaches the ID that produced it, or nothing."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.worker.tables.driving import ids, live, look, one_table, weights


def test_new_ids_get_none_of_the_gradient_of_evicted_ones():
    tbe = one_table()
    first = look(tbe, 1, 2)
    tbe.evict({"t": 0})
    fresh = look(tbe, 3, 4, 1).detach()
    first.sum().backward()
    assert torch.equal(weights(tbe, 3, 4, 1), fresh)


def test_a_gradient_follows_a_row_that_moved():
    tbe = one_table(policy="lru")
    look(tbe, *range(100))
    output = look(tbe, 98, 99)
    tbe.evict({"t": 2})
    output.sum().backward()
    assert_close(weights(tbe, 98, 99), output.detach() - 0.1)


def test_loading_a_checkpoint_drops_gradients_in_flight():
    tbe = one_table()
    output = look(tbe, 1)
    tbe.load_state_dict(tbe.state_dict())
    output.sum().backward()
    assert torch.equal(weights(tbe, 1), output)


def test_reusing_the_input_tensors_does_not_redirect_a_gradient():
    tbe, values, offsets = one_table(1, lr=1, init_range=(0, 0)), ids(1, 2), ids(0, 1)
    scales = torch.ones(2)
    output = tbe({"t": (values, offsets, scales)})["t"]
    for tensor in (values, offsets, scales):
        tensor.fill_(10**6)
    output.backward(torch.tensor([[1.0], [2.0]]))
    assert weights(tbe, 1, 2).tolist() == [[-1], [-2]]


def test_a_forward_without_a_backward_leaves_nothing_behind():
    tbe = one_table()
    gc.disable()
    try:
        output = look(tbe, 1)
        batch = weakref.ref(output.grad_fn.lookup.batch)
        del output
        assert batch() is None
    finally:
        gc.enable()


def test_a_backward_that_fails_updates_nothing_then_or_later():
    tbe = one_table()
    failing = torch.ones((), requires_grad=True) * 2
    failing.register_hook(lambda _: 1 / 0)
    output = look(tbe, 1)
    with pytest.raises(ZeroDivisionError):
        (output.sum() + failing).backward()
    look(tbe, 2).sum().backward()
    assert torch.equal(weights(tbe, 1), output)


ACTIONS = st.one_of(
    st.tuples(st.just("forward"), st.lists(st.integers(-8, 8), max_size=12)),
    st.tuples(st.just("backward"), st.integers(1, 3)),
    st.tuples(st.just("evict"), st.integers(0, 10)),
)


@settings(max_examples=150)
@given(st.lists(ACTIONS, max_size=25))
def test_any_order_of_forwards_evictions_and_backwards_matches_a_dict(actions):
    tbe = one_table(1, lr=1, init_range=(0, 0))
    model, pending = {}, []
    for action, argument in actions:
        if action == "forward":
            cells = [model.setdefault(value, [0]) for value in argument]
            pending.append((look(tbe, *argument), cells))
            assert pending[-1][0].flatten().tolist() == [cell[0] for cell in cells]
        elif action == "evict":
            tbe.evict({"t": argument})
            assert len(live(tbe)) == min(argument, len(model))
            model = {value: model[value] for value in live(tbe)}
        elif pending:
            due, pending = pending[:argument], pending[argument:]
            sum(output.sum() for output, _ in due).backward()
            for cell in (cell for _, cells in due for cell in cells):
                cell[0] -= 1
        assert tbe.read("t")["weights"].tolist() == [model[value] for value in sorted(model)]
