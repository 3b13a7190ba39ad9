"""Loading into a model that is not the one that was saved. Every loader follows one rule."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from evictd_core.errors import InputError
from evictd_worker import DynamicTBE, ServingTBE, Table
from evictd_worker.distributed import load_checkpoint, save_checkpoint
from evictd_worker.torchrec import KeyedTBE, dynamic_stores
from tests.distributed import models
from tests.distributed.small import Small, contents, trained

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


@pytest.fixture(params=["state dict", "save_checkpoint", "dcp.save"])
def carry(request, tmp_path):
    def carry(source, target, *, strict=True):
        if request.param == "state dict":
            found = target.load_state_dict(source.state_dict(), strict=strict)
            return tuple([key.removeprefix("tbe.") for key in keys] for keys in found)
        if request.param == "dcp.save":
            dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        else:
            save_checkpoint(source, tmp_path)
        return load_checkpoint(target, tmp_path, strict=strict)

    return carry


def rows(model, table="user"):
    return {key: value.tolist() for key, value in model.tbe.read(table).items()}


@pytest.mark.parametrize(
    ("there", "message"),
    [
        ({"tables": ["user", "item"]}, r"'item'.*strict=False"),
        ({"tables": ["item"]}, r"no dynamic table 'user', but \['item'\]"),
        ({"optimizer": "adam"}, "was trained with adam, not rowwise_adagrad; pass strict=False"),
    ],
)
def test_other_tables_or_another_optimizer_are_refused_and_change_no_row(carry, there, message):
    model = trained(Small(), [9])
    before = rows(model)
    with pytest.raises(InputError, match=message):
        carry(trained(Small(**there)), model)
    assert rows(model) == before


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("table", [Table("user", 8), Table("user", 2), Table("user", 4, columns=range(4, 8))])
def test_other_columns_are_always_refused(carry, table, strict):
    with pytest.raises(InputError, match=r"has \d columns there, from \d to \d, and 4 here, from 0 to 3"):
        carry(Small(tables=[table]), Small(), strict=strict)


def test_tables_are_added_and_removed_when_asked(carry):
    saved, model = trained(Small(tables=["old", "user"])), trained(Small(tables=["user", "new"]), [9])
    new_rows = rows(model, "new")
    assert carry(saved, model, strict=False) == (["new"], ["old"])
    assert (rows(model), rows(model, "new")) == (rows(saved), new_rows)


@pytest.mark.parametrize(("there", "here"), [("adam", "adagrad"), ("adagrad", "sgd"), ("sgd", "adam")])
def test_another_optimizer_gets_the_weights_and_starts_afresh_when_asked(carry, there, here):
    saved, model = trained(Small(optimizer=there)), trained(Small(optimizer=here), [0])
    assert carry(saved, model, strict=False) == (["user.optimizer_state"], [])
    assert not model.tbe.read("user")["optimizer_state"].any()
    assert rows(model) | {"optimizer_state": None} == rows(saved) | {"optimizer_state": None}


@pytest.mark.parametrize(
    ("here", "message"),
    [
        ({"seed": 1}, "the seed was 0 and is 1"),
        (
            {"tables": [Table("user", 4, dtype=torch.bfloat16)]},
            "converted from torch.float32 to torch.bfloat16",
        ),
        ({"tables": [Table("user", 4, policy="score")]}, "scores of table 'user' counted lookups"),
    ],
)
def test_another_seed_dtype_or_source_of_scores_loads_with_a_warning(carry, here, message):
    saved, model = trained(Small()), Small(**here)
    with pytest.warns(UserWarning, match=message):
        carry(saved, model)
    rounded = saved.tbe.read("user")["weights"].to(model.tbe.tables["user"].dtype)
    assert rows(model) == rows(saved) | {"weights": rounded.tolist()}


def test_negative_scores_count_as_no_lookups(carry):
    saved, model = trained(Small(tables=[Table("user", 4, policy="score")])), Small()
    saved.tbe.set_scores("user", saved.tbe.ids("user")[:2], torch.tensor([-3.0, 2.0]))
    carry(saved, model, strict=False)
    assert rows(model)["scores"][:2] == [0, 2]


def test_a_serving_copy_takes_a_trainers_rows_and_gives_them_back(carry):
    saved, serving, again, model = trained(Small()), Small(ServingTBE), Small(ServingTBE), Small()
    assert carry(saved, serving) == carry(serving, again) == ([], [])
    ids = torch.arange(1000)
    assert torch.equal(again(ids), saved.eval()(ids))
    with pytest.raises(InputError, match="has only weights"):
        carry(again, model)
    carry(again, model, strict=False)
    assert rows(model)["weights"] == rows(saved)["weights"]


def bags_of_one(ids):
    return KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids))


def static_collection():
    config = EmbeddingBagConfig(name="user", embedding_dim=4, num_embeddings=50, feature_names=["user"])
    return EmbeddingBagCollection([config])


def in_its_place():
    return torch.nn.ModuleDict({"sparse": KeyedTBE(DynamicTBE("tbe", [Table("user", 4)]))})


def test_a_static_table_becomes_a_dynamic_one_when_asked(carry):
    static, model = torch.nn.ModuleDict({"sparse": static_collection()}), in_its_place()
    with pytest.raises((InputError, RuntimeError), match=r"is static there; pass strict=False|Missing key"):
        carry(static, model)
    missing, unexpected = carry(static, model, strict=False)
    assert ([key.removeprefix("sparse.tbe.") for key in missing], unexpected) == (
        ["user.optimizer_state"],
        [],
    )
    batch = bags_of_one(torch.arange(50))
    assert torch.equal(model["sparse"](batch).values(), static["sparse"](batch).values())


def test_an_mch_table_brings_its_raw_ids_and_counts(carry):
    collection = static_collection()
    mch = MCHManagedCollisionModule(50, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=1)
    managed = ManagedCollisionCollection({"user": mch}, collection.embedding_bag_configs())
    static = torch.nn.ModuleDict({"sparse": ManagedCollisionEmbeddingBagCollection(collection, managed)})
    ids = torch.arange(30) * 10**12 + 7
    for some in (ids[10:], ids, ids[:5]):
        static["sparse"](bags_of_one(some))
    model = in_its_place()
    assert carry(static, model, strict=False)[1] == []
    found = model["sparse"].tbe.read("user")
    assert torch.equal(found["ids"], ids)
    assert torch.equal(found["weights"], static.eval()["sparse"](bags_of_one(ids))[0].values())
    assert found["scores"].tolist() == mch._mch_counts[:30].tolist() != [1] * 30


def all_tags(model):
    return model.eval()(models.jagged({"tag": [[tag] for tag in range(models.TAGS)]}))["tag"].tolist()


def save_static(kind, path):
    model = models.sharded(kind, tables=["user"], static=["tag"])
    models.loss_of(model(models.jagged(models.random_bags(0, dist.get_rank())))).backward()
    dcp.save(model.state_dict(), checkpoint_id=path)
    return all_tags(model)


def start_from_static(kind, path):
    model = models.sharded(kind, tables=["user", "tag", "item"])
    mismatches = load_checkpoint(model, path, strict=False)
    return all_tags(model), sorted(mismatches.missing_keys), dynamic_stores(model)[0].counts().get("tag", 0)


@pytest.mark.parametrize(("saved_as", "loaded_as"), [("row_wise", "table_wise"), ("column_wise", "row_wise")])
def test_a_sharded_static_table_becomes_dynamic_under_another_sharding(jobs, tmp_path, saved_as, loaded_as):
    saved = jobs[2].run(save_static, saved_as, tmp_path)[0]
    outputs, missing, counts = zip(*jobs[3].run(start_from_static, loaded_as, tmp_path), strict=True)
    assert outputs == (saved,) * 3
    assert missing == (["item", "tag.optimizer_state"],) * 3
    assert sum(counts) == models.TAGS


def test_an_ordinary_layer_with_a_tables_name_is_not_taken_for_one(carry):
    saved, model = torch.nn.ModuleDict({"user": torch.nn.Linear(4, 9)}), Small()
    before = contents(model)
    carry(saved, model, strict=False)
    assert contents(model) == before
