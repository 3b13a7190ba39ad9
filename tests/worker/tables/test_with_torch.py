"""A TBE inside the training loops that people really write."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.worker.tables.driving import ids, live, look, one_table, train, weights


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tbe, self.head = one_table(optimizer="sgd"), nn.Linear(4, 1)

    def forward(self, values):
        return (self.head(self.tbe({"t": values})["t"]).float() - 1).square().mean()


def trained(step):
    model = Model()
    for values in (ids(1, 2, 2), ids(2, 3), ids(1, 3, 4, 4)):
        step(model, values)
    return model.tbe.read("t")["weights"]


def plain(model, values):
    model(values).backward()


def test_a_compiled_model_trains_alike():
    def compiled(model, values):
        torch.compile(model, backend="aot_eager")(values).backward()

    assert_close(trained(compiled), trained(plain))


def test_autocast_trains_alike():
    def cast(model, values):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(values)
        loss.backward()

    assert_close(trained(cast), trained(plain), atol=2e-3, rtol=0)


def test_activation_checkpointing_trains_alike():
    def recomputed(model, values):
        checkpoint(model, values, use_reentrant=False).backward()

    assert_close(trained(recomputed), trained(plain))


def test_a_scaled_loss_trains_alike():
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def scaled(model, values):
        model.tbe.grad_scaler = scaler
        scaler.scale(model(values)).backward()
        scaler.step(model.tbe.optimizer)
        scaler.update()

    assert_close(trained(scaled), trained(plain))
    assert scaler.get_scale() == 2**19


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_skips_the_update_and_lowers_the_scale(poison):
    tbe = one_table()
    scaler = tbe.grad_scaler = torch.amp.GradScaler("cpu", init_scale=8)
    rows = look(tbe, 1, 2)
    scaler.scale((rows * torch.tensor([[1], [poison]])).sum()).backward()
    scaler.step(tbe.optimizer)
    scaler.update()
    assert torch.equal(weights(tbe, 1, 2), rows)
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_mode_admits_without_autograd(mode):
    tbe = one_table()
    with mode():
        assert not look(tbe, 1).requires_grad
    train(tbe, 1, 2)
    assert live(tbe) == [1, 2]


def test_a_tbe_has_nothing_for_a_dense_optimizer_or_a_cast_to_take():
    tbe = one_table().to(torch.float16)
    assert [*tbe.parameters(), *tbe.buffers()] == []
    assert look(tbe, 1).dtype == torch.float32


def test_torch_defaults_do_not_reach_the_rows():
    values, expected = ids(1), look(one_table(), 1).detach()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            tbe = one_table()
            tbe.load_state_dict(tbe.state_dict())
            tbe({"t": values})["t"].sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(weights(tbe, 1), expected - 0.1)
