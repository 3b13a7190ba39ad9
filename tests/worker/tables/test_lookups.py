import pytest
import torch
from torch.testing import assert_close

from evictd_core.errors import InputError
from evictd_worker import stores
from evictd_worker.tables import DynamicTBE, Table
from tests.worker.tables.driving import ids, live, look, one_table, same_tensors, train, weights

AWKWARD = [-(2**63), -3, -2, -1, 0, 2**63 - 1]


def test_no_id_is_reserved():
    tbe, loaded = one_table(), one_table()
    rows = look(tbe, *AWKWARD)
    loaded.load_state_dict(tbe.state_dict())
    assert live(tbe) == live(loaded) == AWKWARD
    assert len(rows.unique(dim=0)) == 6
    assert torch.equal(look(loaded, *AWKWARD), rows)


def test_a_new_row_depends_only_on_seed_table_and_id():
    def row(seed=0, table="t", tbe="tbe", before=()):
        return DynamicTBE(tbe, [Table(table, 8)], seed=seed)({table: ids(*before, 7)})[table][-1]

    assert torch.equal(row(), row(tbe="other", before=range(100, 900)))
    assert not torch.equal(row(), row(seed=1))
    assert not torch.equal(row(), row(table="u"))


def test_new_rows_are_uniform_and_uncorrelated():
    rows = one_table(16, init_range=(1, 3))({"t": torch.arange(20_000)})["t"].detach()
    assert 1 <= rows.min() < rows.max() <= 3
    assert_close(rows.histc(10, 1, 3) / rows.numel(), torch.full((10,), 0.1), atol=0.003, rtol=0)
    assert_close(torch.cat([rows[1:], rows[:-1]], 1).T.corrcoef(), torch.eye(32), atol=0.03, rtol=0)


def test_outputs_have_the_shape_of_the_ids_and_can_be_changed_in_place():
    tbe, grid = one_table(), torch.arange(6, dtype=torch.int32).view(2, 3).T
    output = tbe({"t": grid})["t"]
    before = output.detach().clone()
    assert torch.equal(before, weights(tbe, *range(6))[grid])
    output.mul_(2).sum().backward()
    assert_close(weights(tbe, *range(6))[grid], before - 0.2)


def test_empty_work_gives_zeros():
    tbe = one_table(pooling="mean")
    outputs = [tbe({"t": given})["t"] for given in (ids(), (ids(), ids()), (ids(), ids(0, 0)))]
    outputs += [
        tbe.jagged(ids(), ids(0)),
        tbe.jagged(ids(), ids(0, 0)),
        tbe.jagged(ids(), ids(0), pooled=False),
    ]
    assert [len(output) for output in outputs] == [0, 0, 2, 0, 1, 0]
    for output in outputs:
        assert output.shape[1] == 4
        assert not output.any()
        output.sum().backward()
    assert tbe({}) == {}
    assert tbe.evict({"t": 0}) == {"t": 0}
    assert tbe.counts() == dict.fromkeys(tbe.tables, 0)


def test_evaluation_changes_nothing():
    tbe = one_table(admit_after=2, ttl_steps=1)
    train(tbe, 1, 2, 1, 2)
    before, stats = tbe.state_dict(), tbe.stats()
    for _ in range(3):
        rows = look(tbe.eval(), 3, 4, 1)
    assert not rows[:2].any()
    assert torch.equal(rows[2:], weights(tbe, 1))
    assert not rows.requires_grad
    assert same_tensors(tbe.state_dict(), before)
    assert tbe.stats() == stats


def test_two_tables_on_one_feature_are_independent():
    tbe = DynamicTBE("tbe", [Table("a", 2, features=["f"]), Table("b", 3, features=["f"])])
    assert tuple(tbe({"f": ids(1, 2, 3)})) == tbe.features == ("f@a", "f@b")
    before = tbe.snapshot("b")
    tbe.evict({"a": 1})
    assert same_tensors(tbe.snapshot("b"), before)
    assert list(tbe({"f@a": ids(9)})) == ["f@a"]
    assert live(tbe, "b") == [1, 2, 3]


@pytest.mark.parametrize("pooled", [True, False])
def test_the_jagged_call_equals_the_call_by_name(pooled):
    tables = [Table("a", 3, features=["x", "y"]), Table("b", 5 if pooled else 3, pooling="mean")]
    by_name, jagged = (DynamicTBE("tbe", tables, optimizer="adagrad") for _ in range(2))
    values, offsets = torch.randint(5, (9,)), ids(0, 2, 3, 3, 3, 7, 9)
    ours = torch.rand(9, requires_grad=True)
    theirs = ours.detach().requires_grad_()
    bags = [ids(0, 2), ids(0, 0), ids(0, 4)] if pooled else [ids(0, 1, 2), ids(), torch.arange(6)]
    parts = zip(values.split([3, 0, 6]), bags, theirs.split([3, 0, 6]), strict=True)

    expected = torch.cat(list(by_name(dict(zip("byx", parts, strict=True))).values()), dim=int(pooled))
    actual = jagged.jagged(values, offsets, ours, features=["b", "y", "x"], pooled=pooled)
    gradient = torch.randn_like(expected)
    torch.autograd.backward([actual, expected], [gradient, gradient])
    assert torch.equal(actual, expected)
    assert torch.equal(ours.grad, theirs.grad)
    assert same_tensors(jagged.state_dict(), by_name.state_dict())


def test_observing_keeps_the_same_books_as_a_forward():
    observed, looked = one_table(admit_after=2), one_table(admit_after=2)
    for step, batch in enumerate(torch.randint(300, (12, 100))):
        observed.observe({"t": batch})
        looked({"t": batch})
        for tbe in (observed, looked):
            tbe.evict({"t": 50})
        if step == 6:
            observed.read("t")
    assert observed.stats() == looked.stats()
    assert same_tensors(observed.state_dict(), looked.state_dict())


def test_it_is_a_store_whose_bytes_are_as_declared():
    tables = [
        Table("a", 16, trigger_count=100, keep_count=50, counts_per_rank=True),
        Table("b", 3, dtype=torch.float16, admit_after=2, sketch_bytes=640, pinned=[1], evictable=False),
    ]
    tbe = DynamicTBE("tbe", tables, optimizer="adam")
    tbe({"a": ids(1, 2, 3), "b": ids(1)})
    a, b = tbe.table_specs()
    for protocol in (
        stores.Store,
        stores.EvictingStore,
        stores.GatedStore,
        stores.MeasuredStore,
        stores.TrackingStore,
        stores.SteerableStore,
    ):
        assert isinstance(tbe, protocol)
    assert (a.row_bytes, a.fixed_bytes, a.keep_count, a.counts_per_rank) == (64 + 132 + 30, 480, 50, True)
    assert (b.row_bytes, b.fixed_bytes, b.evictable) == (8 + 28 + 30, 480 + 648, False)
    assert tbe.counts() == {"a": 3, "b": 1}
    assert tbe.nbytes == 3 * a.row_bytes + b.row_bytes + a.fixed_bytes + b.fixed_bytes


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"typo": ids(1)}, "no feature 'typo'; it has 'a', 'b'"),
        ({"b": torch.tensor([1.0])}, "int64 or int32 tensor, not a torch.float32"),
        ({"b": [1, 2]}, "not an object of type int"),
        ({"b": (ids(1, 2), torch.tensor([0.0]))}, "offsets of 'b' must be an int64"),
        ({"b": (ids(1, 2), ids(1))}, "start at 0"),
        ({"b": (ids(1, 2), ids(0, 3))}, "cover exactly the 2 IDs"),
        ({"b": (ids(1, 2), ids(0, 2, 1))}, "never fall"),
        ({"b": (ids(1, 2), ids())}, "start at 0"),
        ({"b": (ids(1, 2)[None], ids(0))}, "one dimension"),
        ({"b": (ids(1, 2), ids(0), torch.ones(3))}, r"weights of 'b' must be .* shape \[2\]"),
        ({"b": (ids(1, 2), ids(0), ids(1, 1))}, "floating-point"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(bad, message):
    tbe = DynamicTBE("tbe", [Table("a", 2), Table("b", 2)])
    before = tbe.state_dict()
    with pytest.raises(InputError, match=message):
        tbe({"a": ids(1), **bad})
    assert same_tensors(tbe.state_dict(), before)


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        (ids(0, 2), {}, "it has 2, for 2 features"),
        (ids(), {}, "it has 0"),
        (ids(0, 1, 1), {}, "cover exactly"),
        (ids(0, 1, 2), {"pooled": False}, "one dim"),
        (ids(0, 2), {"features": ["f"]}, "name one of 'f@a', 'f@b'"),
    ],
)
def test_bad_jagged_input_is_refused(offsets, options, message):
    tbe = DynamicTBE("tbe", [Table("a", 2, features=["f"]), Table("b", 3, features=["f"])])
    with pytest.raises(InputError, match=message):
        tbe.jagged(ids(1, 2), offsets, **options)
    assert tbe.counts() == dict.fromkeys(tbe.tables, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim is 0; use an integer from 1 to"),
        ({"policy": "fifo"}, "policy is 'fifo'; use one of 'blend'"),
        ({"policy": "ttl"}, "needs ttl_steps or ttl_seconds"),
        ({"ttl_steps": 5, "evictable": False}, "not evictable"),
        ({"ttl_seconds": float("nan")}, "above 0"),
        ({"trigger_count": 5, "keep_count": 6}, "keep_count 6"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"admit_probability": 0}, "above 0, up to 1"),
        ({"admit_after": 256}, "from 1 to 255"),
        ({"sketch_bytes": 1024}, "no use"),
        ({"features": "user"}, "a list of names"),
        ({"features": ["a", "a"]}, "twice"),
        ({"pinned": [2**63]}, "an entry of pinned"),
        ({"pinned": 3}, "list of integers"),
        ({"columns": [0, 0, 1, 2]}, "4 different columns"),
        ({"init_range": (1, 0)}, "low and high"),
        ({"optimizer": "adamw"}, "optimizer is 'adamw'"),
        ({"lr": -1}, "lr is -1"),
    ],
)
def test_bad_definitions_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        one_table(**options)


def test_two_tables_cannot_share_a_name():
    with pytest.raises(InputError, match="two tables called 't'"):
        DynamicTBE("tbe", [Table("t", 1), Table("t", 2)])
