"""Outputs and updates against nn.EmbeddingBag and torch's own optimizers."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from evictd_worker.tables import DynamicTBE, Table
from tests.worker.tables.driving import ids, look, one_table, same_tensors, train, weights

METHODS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
LR, EPS, UNIVERSE = 0.05, 1e-8, 12


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, rows, lr, eps):
        super().__init__(rows, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for row in group["params"]:
            if row.grad is not None:
                total = self.state[row]["sum"] = self.state[row].get("sum", 0) + row.grad.square().mean()
                row -= group["lr"] * row.grad / (total.sqrt() + group["eps"])


class Reference:
    """A table of IDs from 0 up, with a parameter for each row, so that unused rows take no step."""

    def __init__(self, table, method):
        fresh = DynamicTBE("fresh", [table])
        fresh.observe({table.features[0]: torch.arange(UNIVERSE)})
        self.rows = [row.float().requires_grad_() for row in fresh.read(table.name)["weights"].clone()]
        self.pooling = table.pooling
        kinds = {"adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowwiseAdagrad, "adam": torch.optim.Adam}
        self.optimizer = (
            torch.optim.SGD(self.rows, LR) if method == "sgd" else kinds[method](self.rows, LR, eps=EPS)
        )

    def __call__(self, values, offsets=None, scales=None):
        rows = torch.stack([self.rows[value] for value in values])
        if offsets is None:
            return rows
        return F.embedding_bag(
            torch.arange(len(rows)), rows, offsets, mode=self.pooling, per_sample_weights=scales
        )

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, tbe, table, **tolerance):
        rows = tbe.read(table)
        assert_close(rows["weights"].float(), torch.stack(self.rows).detach()[rows["ids"]], **tolerance)


def draw(count=20):
    return torch.randint(UNIVERSE, (count,))


@pytest.mark.parametrize("method", METHODS)
def test_mixed_widths_and_duplicate_ids_match_the_reference(method):
    tables = [Table("a", 4), Table("b", 16, pooling="mean"), Table("c", 67, features=["c1", "c2"])]
    tbe = DynamicTBE("tbe", tables, optimizer=method, lr=LR)
    a, b, c = references = [Reference(table, method) for table in tables]
    offsets = ids(0, 0, 3, 4, 4, 11)
    for _ in range(3):
        inputs = {"a": draw(), "b": (draw(), offsets), "c1": (draw(), offsets, torch.rand(20)), "c2": draw(5)}
        expected = {"a": a(inputs["a"]), "b": b(*inputs["b"]), "c1": c(*inputs["c1"]), "c2": c(inputs["c2"])}
        actual = tbe(inputs)
        assert_close(actual, expected)
        gradients = [torch.randn_like(output) for output in expected.values()]
        for outputs in (actual, expected):
            torch.autograd.backward(list(outputs.values()), gradients)
        for table, reference in zip(tables, references, strict=True):
            reference.step()
            reference.check(tbe, table.name)


@pytest.mark.parametrize("method", METHODS)
def test_several_forwards_before_one_backward_make_one_update(method):
    tbe, reference = one_table(optimizer=method, lr=LR), Reference(Table("t", 4), method)
    batches = [draw(8) for _ in range(3)]
    sum(look(tbe, *batch).sin().sum() for batch in batches).backward()
    sum(reference(batch).sin().sum() for batch in batches).backward()
    reference.step()
    reference.check(tbe, "t")


def test_a_feature_left_out_of_the_loss_takes_no_step():
    tbe = one_table(optimizer="adam", features=["t", "unused"])
    train(tbe, 1, 2)
    before = tbe.read("t", ids(2))
    tbe({"t": ids(1), "unused": ids(2)})["t"].sum().backward()
    after = tbe.read("t", ids(2))
    assert torch.equal(after["weights"], before["weights"])
    assert torch.equal(after["optimizer_state"], before["optimizer_state"])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 5e-4), (torch.bfloat16, 4e-3)])
def test_16_bit_rows_follow_the_reference(method, dtype, error):
    tbe, reference = (
        one_table(5, optimizer=method, lr=LR, dtype=dtype),
        Reference(Table("t", 5, dtype=dtype), method),
    )
    for _ in range(3):
        batch, gradient = draw(), torch.randn(20, 5) / 4
        look(tbe, *batch).backward(gradient)
        reference(batch).backward(gradient)
        reference.step()
    assert tbe.read("t")["weights"].dtype == dtype
    reference.check(tbe, "t", atol=error, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rewritten_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    tbe, every = one_table(64, dtype=dtype), torch.arange(len(values))
    tbe.insert("t", every, values)
    output = tbe({"t": every})["t"]
    output.backward(torch.zeros_like(output))
    for result in (output, tbe.read("t")["weights"].float()):
        assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_updates_too_small_for_16_bits_still_add_up(dtype):
    tbe = one_table(512, lr=1e-4, dtype=dtype, init_range=(1, 1))
    for _ in range(200):
        train(tbe, 1)
    assert weights(tbe, 1).float().mean().item() == pytest.approx(0.98, abs=0.002)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_drives_the_learning_rate():
    tbe = one_table(1, lr=1.0, init_range=(0, 0))
    scheduler = torch.optim.lr_scheduler.StepLR(tbe.optimizer, step_size=1, gamma=0.5)
    for _ in range(3):
        train(tbe, 1)
        scheduler.step()
    assert weights(tbe, 1).item() == -1.75


def test_an_id_after_an_eviction_trains_as_in_a_new_table():
    used, new = one_table(optimizer="adam"), one_table(optimizer="adam")
    for _ in range(3):
        train(used, 1)
    used.evict({"t": 0})
    for tbe in (used, new):
        train(tbe, 2, 1)
        train(tbe, 2)
    for key in ("weights", "optimizer_state"):
        assert torch.equal(used.read("t")[key], new.read("t")[key])


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_per_sample_weights_get_their_gradient_even_if_the_rows_are_gone(pooling):
    tbe, batch, offsets = one_table(pooling=pooling), draw(6), ids(0, 2, 2)
    ours = torch.rand(6, requires_grad=True)
    theirs = ours.detach().requires_grad_()
    output = tbe({"t": (batch, offsets, ours)})["t"]
    expected = Reference(Table("t", 4), "sgd")(batch, offsets, theirs)
    expected = expected / torch.tensor([[2], [1], [4]]) if pooling == "mean" else expected
    tbe.evict({"t": 0})
    gradient = torch.randn(3, 4)
    torch.autograd.backward([output, expected], [gradient, gradient])
    assert_close(output, expected)
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_number_of_threads(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr("evictd_worker.tables.native.threads._openmp_parallel", None)
    batches, gradient = torch.randint(200_000, (3, 60_000)), torch.randn(60_000, 16)
    states = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        tbe = one_table(16, optimizer="rowwise_adagrad", dtype=torch.bfloat16)
        for batch in batches:
            tbe({"t": batch})["t"].backward(gradient)
            tbe.observe({"t": -batch})
            tbe.evict({"t": 90_000})
        states.append(tbe.state_dict())
    assert same_tensors(*states)
