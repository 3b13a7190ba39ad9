"""Hooks and overridden methods of a TBE run under TorchRec's adapters too."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from evictd_worker import DynamicTBE
from tests.distributed import models

pytestmark = pytest.mark.xdist_group("ranks")


def doubled(rows):
    return {key: 2 * each for key, each in rows.items()}


class Doubling(DynamicTBE):
    def forward(self, inputs):
        return doubled(super().forward(inputs))


def double_by_subclass(tbe):
    tbe.__class__ = Doubling


def double_by_hook(tbe):
    tbe.register_forward_hook(lambda _, __, rows: doubled(rows))


def double_by_assignment(tbe):
    tbe.forward = lambda inputs: doubled(DynamicTBE.forward(tbe, inputs))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("double", [double_by_subclass, double_by_hook, double_by_assignment])
def test_a_keyed_tbe_gives_what_the_users_code_makes_of_the_rows(double, pooled):
    ours, plain = (models.unsharded(pooled=pooled, weighted=pooled) for _ in range(2))
    double(ours.sparse.tbe)
    batch = models.jagged(models.random_bags(0, 0), weighted=True)
    found, expected = ours(batch), doubled(plain(batch))
    assert_close(found, expected)
    (models.loss_of(found) + models.loss_of(expected)).backward()
    assert_close(ours.sparse.tbe.read("user"), plain.sparse.tbe.read("user"))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_keyed_tbe_shows_its_inputs_to_a_hook(everywhere):
    model, seen = models.unsharded(tables=["item"]), {}
    tbe = model.sparse.tbe
    register = torch.nn.modules.module.register_module_forward_pre_hook
    with (register if everywhere else tbe.register_forward_pre_hook)(seen.__setitem__):
        model(models.jagged({"item": [[7], [8, 9]]}))
    assert [each.tolist() for each in seen[tbe][0]["item"]] == [[7, 8, 9], [0, 1]]


def watched(kind, pooled, weighted):
    """The methods that ran, in a model that ends up as one that nobody watched."""
    model, plain = (models.sharded(kind, weighted=weighted, pooled=pooled) for _ in range(2))
    calls = set()

    def spy(method, *arguments, **keywords):
        calls.add(method.__name__)
        return method(*arguments, **keywords)

    for tbe in model.module.sparse._tbes:
        for name in ("forward", "jagged"):
            setattr(tbe, name, partial(spy, getattr(tbe, name)))
    batch = models.jagged(models.random_bags(0, torch.distributed.get_rank()), weighted)
    for each in (model, plain):
        models.loss_of(each(batch)).backward()
    for ours, theirs in zip(model.module.sparse._tbes, plain.module.sparse._tbes, strict=True):
        assert_close(*([tbe.read(name) for name in tbe.tables] for tbe in (ours, theirs)))
    return calls


@pytest.mark.parametrize(
    ("kind", "pooled", "weighted", "method"),
    [
        ("row_wise", True, True, "jagged"),
        ("column_wise", True, True, "forward"),
        ("data_parallel", False, False, "jagged"),
    ],
)
def test_a_sharder_calls_methods_that_were_replaced(jobs, kind, pooled, weighted, method):
    assert method in set.union(*jobs[2].run(watched, kind, pooled, weighted))
