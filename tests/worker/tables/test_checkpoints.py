import copy
import io
import pickle

import pytest
import torch
from torch import nn

from evictd_core.errors import InputError
from evictd_worker.stores import CopyTallyingStore
from evictd_worker.tables import DynamicTBE, Table
from evictd_worker.tables.inputs import Router
from evictd_worker.tables.saving import frames, pieces
from tests.worker.tables.driving import ids, live, look, one_table, same_tensors, train, weights


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def every_feature(optimizer):
    tables = [
        Table("a", 4, features=["f"], admit_after=2, sketch_bytes=8192),
        Table("b.c", 3, features=["f"], dtype=torch.bfloat16, policy="l2", admit_probability=0.5),
        Table("d", 5, features=["f"], dtype=torch.float16, ttl_seconds=4, pinned=[0]),
    ]
    return nn.ModuleDict({"sparse": DynamicTBE("tbe", tables, optimizer=optimizer, lr=0.1)})


def run(model, steps):
    tbe = model["sparse"]
    for step in steps:
        tbe.clock = lambda step=step: step * 0.7
        batch = (torch.rand(900, generator=torch.Generator().manual_seed(step)) ** 2 * 4000).long()
        sum(output.sin().sum() for output in tbe({"f": batch}).values()).backward()
        if step % 3 == 0:
            tbe.evict(dict.fromkeys(tbe.tables, 1000))
    return model.state_dict()


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(optimizer):
    resumed = every_feature(optimizer)
    run(resumed, range(100, 102))
    resumed.load_state_dict(through_a_file(run(every_feature(optimizer), range(11))))
    assert same_tensors(run(resumed, range(11, 24)), run(every_feature(optimizer), range(24)))


def test_a_checkpoint_is_a_copy():
    tbe = one_table(admit_after=2)
    train(tbe, 1, 1)
    saved = tbe.state_dict()
    frozen = copy.deepcopy(saved)
    train(tbe, 1, 2)
    tbe.evict({"t": 0})
    assert same_tensors(saved, frozen)


@pytest.mark.parametrize(("limit", "kept"), [(101, range(100)), (50, range(50))])
def test_resuming_under_another_limit_keeps_all_rows_or_the_best(limit, kept):
    saved, resumed = one_table(trigger_count=100), one_table(trigger_count=limit)
    for value in reversed(range(100)):
        look(saved, value)
    resumed.load_state_dict(saved.state_dict())
    assert resumed.counts() == {"t": 100}
    resumed.evict({"t": limit})
    assert live(resumed) == list(kept)


def damaged(state):
    ((key, value),) = state.items()
    yield from ({key: other} for other in (value.half(), value[:-1], value[:9], value[None], value.repeat(2)))
    for place in [*range(40), *range(40, len(value), 997), len(value) - 1]:
        flipped = value.clone()
        flipped[place] ^= 1 << place % 8
        yield {key: flipped}


@pytest.mark.parametrize("steps", [0, 2])
def test_any_damage_is_refused_and_leaves_the_tables_as_they_were(steps):
    model = every_feature("adam")
    before = run(model, range(steps))
    for state in damaged(run(every_feature("adam"), range(5, 9))):
        with pytest.raises(InputError, match="damaged"):
            model.load_state_dict(state)
    assert same_tensors(model.state_dict(), before)


def test_a_newer_format_and_an_export_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frames, "VERSION", 3)
        newer = one_table().state_dict()
    with pytest.raises(InputError, match=r"has format 3.* reads up to 2"):
        one_table().load_state_dict(newer)
    with pytest.raises((InputError, RuntimeError), match=r"export|Missing key"):
        one_table().load_state_dict(one_table().export())


def test_a_checkpoint_without_the_tables_loads_only_if_not_strict():
    tbe = one_table()
    train(tbe, 1)
    with pytest.raises(RuntimeError, match="Missing key"):
        tbe.load_state_dict({})
    assert tbe.load_state_dict({}, strict=False).missing_keys == list(tbe.state_dict())
    assert live(tbe) == [1]


def test_tables_of_many_chunks_come_back_whole(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_CHUNK_BYTES", 1000)
    saved, loaded = every_feature("adam"), every_feature("adam")
    loaded.load_state_dict(run(saved, range(7)))
    assert saved["sparse"]._live_piece(0).label.chunks > 10
    for table in saved["sparse"].tables:
        assert same_tensors(loaded["sparse"].snapshot(table), saved["sparse"].snapshot(table))


def test_state_dicts_are_counted_while_they_live():
    tbe = one_table(64)
    train(tbe, *range(10_000))
    state = tbe.state_dict()
    (size,) = (each.nbytes for each in state.values())
    assert size <= tbe.copy_bytes() == tbe.copied_bytes() < 1.1 * size
    assert isinstance(tbe, CopyTallyingStore)
    del state
    assert (tbe.copy_bytes(), tbe.copied_bytes() >= size) == (0, True)


def test_a_subclass_keeps_its_own_state_and_a_tbe_stays_a_leaf():
    class Gated(DynamicTBE):
        def __init__(self, note):
            super().__init__("tbe", [Table("t", 4)])
            self.gate, self.inner, self.note = nn.Linear(4, 1), DynamicTBE("inner", [Table("u", 2)]), note

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    saved, loaded = Gated("saved"), Gated("new")
    train(saved, 1, 2)
    saved.inner({"u": ids(3)})
    loaded.load_state_dict(saved.state_dict())
    assert (live(loaded), live(loaded.inner, "u"), loaded.note) == ([1, 2], [3], "saved")
    assert torch.equal(loaded.gate.weight, saved.gate.weight)
    assert (list(loaded.inner.children()), list(loaded.inner.modules())) == ([], [loaded.inner])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tbe: pickle.loads(pickle.dumps(tbe))])
def test_a_duplicate_trains_alike_and_apart(duplicate):
    tbe = one_table(optimizer="adam")
    train(tbe, 1, 2)
    twin = duplicate(tbe)
    train(twin, 2, 3)
    assert live(tbe) == [1, 2]
    train(tbe, 2, 3)
    assert same_tensors(twin.state_dict(), tbe.state_dict())


def test_rows_split_over_shards_and_merged_again_lose_nothing():
    whole, merged, *shards = (one_table(optimizer="adam") for _ in range(4))
    for batch in torch.randint(-50, 50, (5, 30)):
        train(whole, *batch)
    rows, step = whole.read("t"), {"step": whole.snapshot("t")["step"]}
    for rank, shard in enumerate(shards):
        shard.restore({"t": {key: value[rows["ids"] % 2 == rank] for key, value in rows.items()} | step})
    merged.restore({"t": {key: torch.cat([shard.read("t")[key] for shard in shards]) for key in rows} | step})
    assert same_tensors(merged.read("t"), rows)


def test_rows_trained_elsewhere_can_be_inserted():
    tbe, trained = one_table(optimizer="adagrad"), nn.Embedding(2, 4, dtype=torch.float64).weight
    train(tbe, 1, 5)
    assert tbe.insert("t", ids(1, 2), trained).tolist() == []
    assert torch.equal(weights(tbe, 1, 2), trained.float())
    assert tbe.read("t")["optimizer_state"].any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((ids(1, 1), torch.ones(2, 4)), "ID 1 is given twice"),
        ((ids(1, 2), torch.ones(2, 5)), r"weights must be .* shape \[2, 4\]"),
        ((ids(1), torch.ones(1, 4), torch.ones(1, 4)), r"optimizer_state must be .* \[1, 0\]"),
        ((ids(1), torch.ones(1, 4), None, -torch.ones(1)), "none can be negative"),
    ],
)
def test_bad_rows_are_not_inserted(rows, message):
    tbe = one_table()
    with pytest.raises(InputError, match=message):
        tbe.insert("t", *rows)
    assert live(tbe) == []


def test_reading_an_id_without_a_row_is_refused():
    with pytest.raises(InputError, match="no row for ID 7"):
        one_table().read("t", ids(7))


def test_a_pickle_opens_with_the_classes_that_version_0_1_0_put_into_it():
    for path in (
        "tbe.DynamicTBE",
        "serving.ServingTBE",
        "config.Table",
        "inputs.Router",
        "optimizers.FusedOptimizer",
    ):
        module, name = f"evictd_worker.tables.{path}".rsplit(".", 1)
        assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
    tbe, opened = one_table(), DynamicTBE.__new__(DynamicTBE)
    train(tbe, 1, 2)
    opened.__setstate__(tbe.__getstate__() | {"_router": Router.__new__(Router)})
    assert torch.equal(look(opened, 1, 2, 3), look(tbe, 1, 2, 3))
