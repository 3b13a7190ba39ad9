"""What lookups owe to their rows, against the same sums from autograd."""

import pytest
import torch

from evictd_core.tables import Placement
from evictd_worker import DynamicTBE, Table
from evictd_worker.stores import Steering
from evictd_worker.tables.gradients import miss_costs

pytestmark = pytest.mark.filterwarnings("ignore:evictd")


@pytest.fixture
def every_pass(monkeypatch):
    monkeypatch.setattr(miss_costs, "_PASSES_TAKEN", 1)


def loss_of(rows):
    return (rows - torch.linspace(-1, 1, rows.shape[1])).sin().sum()


def with_rows(count=20, *, table=None, **options):
    tbe = DynamicTBE("tbe", [Table("t", 6, init_range=(-1, 1), **table or {})], **options)
    tbe.observe({"t": torch.arange(count)})
    tbe.optimizer.step()
    return tbe


def cost_of(tbe):
    return tbe.miss_curves()["t"].cost


@pytest.mark.usefixtures("every_pass")
@pytest.mark.parametrize("update", ["backward", "step"])
@pytest.mark.parametrize(
    ("table", "weighted"), [({}, True), ({"pooling": "mean"}, False), ({"dtype": torch.int8}, False)]
)
def test_the_sums_are_autograds_over_the_lookups_that_had_a_row(table, weighted, update):
    tbe, ids, offsets = (
        with_rows(table=table, update=update),
        torch.tensor([3, 99, 3, 7, 98, 5, 99]),
        [0, 3, 3, 4],
    )
    scales = torch.rand(len(ids)) if weighted else None
    pooled = tbe({"t": (ids, torch.tensor(offsets), scales)})["t"]
    rows = tbe.eval()({"t": ids})["t"].requires_grad_()
    loss_of(pooled).backward()
    tbe.optimizer.step()

    mode = table.get("pooling", "sum")
    bags = torch.nn.functional.embedding_bag
    loss_of(
        bags(torch.arange(len(ids)), rows, torch.tensor(offsets), mode=mode, per_sample_weights=scales)
    ).backward()
    products = (rows.grad * rows.detach()).sum(1)[ids < 20]
    assert cost_of(tbe) == pytest.approx(
        (4, -products.sum().item(), products.square().sum().item()), rel=1e-4
    )


@pytest.mark.usefixtures("every_pass")
@pytest.mark.parametrize("in_common", [0.0, 0.3])
def test_a_block_of_columns_stands_for_whole_rows(in_common):
    ids, random = torch.arange(500), torch.Generator().manual_seed(0)
    weights, gradient = torch.randn(2, 500, 32, generator=random) + in_common
    costs = []
    for blocks in (1, 4):
        place = Placement(blocks=blocks, copy_ranks=tuple(range(blocks)))
        tbe = DynamicTBE("tbe", [Table("t", dim := 32 // blocks, placement=place)], lr=0.0)
        for own in torch.arange(32).split(dim):
            tbe.insert("t", ids, weights[:, own])
            tbe({"t": ids})["t"].backward(gradient[:, own])
        costs.append([total / (500 * blocks) for total in cost_of(tbe)])
    assert costs[1] == pytest.approx(costs[0], rel=0.2)


def cost_under(scale, *, given, **options):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=1000, enabled=scale != 1)
    tbe = DynamicTBE("tbe", [Table("t", 6)], lr=0.0, grad_scaler=scaler if given else None, **options)
    tbe.observe({"t": torch.arange(20)})
    for step in range(3):
        scaler.scale(loss_of(tbe({"t": torch.arange(20)})["t"])).backward()
        if step == 2:
            scaler.unscale_(tbe.optimizer)
            torch.nn.utils.clip_grad_norm_([*tbe.parameters(), torch.zeros(1)], 0.01)
        scaler.step(tbe.optimizer)
        scaler.update()
        tbe.optimizer.zero_grad()
    samples, *sums = cost_of(tbe)
    return [each / samples for each in sums]


@pytest.mark.usefixtures("every_pass")
@pytest.mark.parametrize(("update", "given"), [("backward", True), ("step", True), ("step", False)])
def test_neither_a_scaler_nor_clipping_changes_them(update, given):
    assert cost_under(4096, given=given, update=update) == pytest.approx(cost_under(1, given=False), rel=1e-4)


@pytest.mark.usefixtures("every_pass")
def test_lookups_without_a_row_or_a_finite_gradient_are_left_out():
    tbe = with_rows()
    rows = tbe({"t": torch.arange(20)})["t"]
    tbe.evict({"t": 15})
    gradient = torch.ones_like(rows)
    gradient[-2:, 0] = torch.tensor([torch.nan, torch.inf])
    rows.backward(gradient)
    assert cost_of(tbe).samples == 13

    tbe.observe({"t": torch.arange(20)})
    assert cost_of(tbe) is None


@pytest.mark.usefixtures("every_pass")
def test_gradients_that_the_loop_drops_do_not_count():
    tbe = with_rows(update="step")
    for finish in (tbe.optimizer.zero_grad, tbe.optimizer.step):
        loss_of(tbe({"t": torch.arange(20)})["t"]).backward()
        finish()
    assert cost_of(tbe).samples == 20


@pytest.mark.usefixtures("every_pass")
def test_one_wild_batch_has_a_bounded_say_and_a_lasting_change_gets_through():
    tbe = with_rows(lr=0.0)

    def second_order(factor):
        (factor * loss_of(tbe({"t": torch.arange(20)})["t"])).backward()
        return cost_of(tbe).second_order

    usual = second_order(1)
    wild = [second_order(1000) / usual for _ in range(20)]
    assert (wild[0], wild[-1]) == pytest.approx((16, 1000**2), rel=1e-3)


def test_a_sample_of_one_lookup_in_sixty_four_is_true_to_all_and_changes_no_row():
    tracked, untracked, ids = with_rows(20_000, lr=0.0), with_rows(20_000), torch.arange(20_000)
    rows = tracked.read("t")["weights"].requires_grad_()
    loss_of(rows).backward()
    products = (rows.grad * rows.detach()).sum(1)
    for _ in range(100):
        loss_of(tracked({"t": ids})["t"]).backward()
    samples, first_order, second_order = cost_of(tracked)
    assert samples == pytest.approx(100 * len(ids) / 64, rel=0.4)
    assert first_order / samples == pytest.approx(-products.mean().item(), abs=0.03)
    assert second_order / samples == pytest.approx(products.square().mean().item(), rel=0.03)

    tracked = with_rows(20_000)
    untracked.stop_tracking()
    for tbe in (tracked, untracked) * 8:
        loss_of(tbe({"t": ids})["t"]).backward()
    assert torch.equal(tracked.read("t")["weights"], untracked.read("t")["weights"])


@pytest.mark.parametrize(("for_loss", "kept"), [((), 2), (("t",), 1)])
def test_for_the_loss_a_well_trained_row_outlives_a_fresh_one(for_loss, kept):
    tbe = DynamicTBE("tbe", [Table("t", 4)])
    tbe.steer(Steering(for_loss=frozenset(for_loss)))
    tbe.observe({"t": torch.tensor([1] * 16)})
    for _ in range(24):
        tbe.observe({"t": torch.tensor([], dtype=torch.int64)})
    tbe.observe({"t": torch.tensor([2])})
    tbe.evict({"t": 1})
    assert tbe.ids("t").tolist() == [kept]
