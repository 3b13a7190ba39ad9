import copy

import pytest
import torch

from evictd_core.errors import InputError
from evictd_core.tables import Placement
from evictd_worker.tables import ServingTBE, Table
from tests.worker.tables.driving import ids, live, look, one_table, train, weights
from tests.worker.tables.test_checkpoints import through_a_file


def reader(dim=4, name="tbe", **options):
    return ServingTBE(name, [Table("t", dim, **options)])


def contents(export):
    return sorted(export["tables.t.ids"].tolist()), export["tables.t.evicted"].tolist()


def test_a_reader_follows_training_eviction_and_expiry():
    tbe, serving, everything = one_table(ttl_steps=5), reader(), {"t": torch.arange(600)}
    for step, batch in enumerate(torch.randint(600, (40, 100))):
        output = look(tbe.train(), *batch)
        if step % 3 == 0:
            tbe.evict({"t": 250})
        if step % 2 == 0:
            serving.apply_export(through_a_file(tbe.export()))
            assert live(serving) == live(tbe)
            assert torch.equal(serving(everything)["t"], tbe.eval()(everything)["t"])
        output.sum().backward()
    assert torch.equal(copy.deepcopy(serving)(everything)["t"], serving(everything)["t"])


def test_an_export_holds_only_what_changed():
    tbe = one_table()
    train(tbe, 1, 2, 3)
    assert contents(tbe.export()) == ([1, 2, 3], [])
    assert contents(tbe.export()) == ([], [])
    look(tbe, 1, 4)
    train(tbe, 2)
    tbe.insert("t", ids(3), torch.ones(1, 4))
    assert contents(tbe.export()) == ([2, 3, 4], [])


@pytest.mark.parametrize(("after", "expected"), [((), ([], [7])), ((7,), ([7], []))])
def test_an_evicted_id_has_a_tombstone_unless_it_came_back(after, expected):
    tbe = one_table()
    train(tbe, 7)
    tbe.export()
    train(tbe, 8)
    tbe.evict({"t": 0})
    look(tbe, *after)
    assert contents(tbe.export()) == expected


@pytest.mark.parametrize(
    ("accepted", "refused", "message"),
    [
        ([0, 1], 3, "export 2 is missing"),
        ([0, 1], 1, "repeat"),
        ([0, 1], 0, "repeat or came late"),
        ([0], 2, "export 1 is missing"),
        ([], 1, "full export that this copy does not hold"),
    ],
)
def test_a_dropped_repeated_or_swapped_export_is_refused(accepted, refused, message):
    tbe, serving, exports = one_table(), reader(), []
    for value in range(4):
        train(tbe, value)
        exports.append(tbe.export())
    for number in accepted:
        serving.apply_export(exports[number])
    with pytest.raises(InputError, match=message):
        serving.apply_export(exports[refused])
    assert live(serving) == accepted
    serving.apply_export(tbe.export(full=True))
    assert live(serving) == [0, 1, 2, 3]


def test_going_back_to_a_checkpoint_starts_a_new_series():
    tbe, serving = one_table(), reader()
    train(tbe, 1)
    checkpoint = tbe.state_dict()
    train(tbe, 2)
    serving.apply_export(tbe.export())
    stale = tbe.export()
    tbe.load_state_dict(checkpoint)
    serving.apply_export(tbe.export())
    assert live(serving) == [1]
    with pytest.raises(InputError, match="does not hold"):
        serving.apply_export(stale)


def test_a_damaged_or_foreign_export_is_refused():
    tbe = one_table()
    train(tbe, 1)
    export = tbe.export()
    with pytest.raises(InputError, match="checksum of weights"):
        reader().apply_export(export | {"tables.t.weights": torch.zeros(1, 4)})
    with pytest.raises(InputError, match="the TBE is 'tbe' there and 'other' here"):
        reader(name="other").apply_export(export)
    with pytest.raises(InputError, match=r"shape \[1, 8\]"):
        reader(8).apply_export(export)


def test_a_reader_may_hold_16_bit_rows_and_lookups_never_change_it():
    tbe, serving = one_table(), reader(dtype=torch.float16)
    train(tbe, 1)
    serving.apply_export(tbe.export())
    rows = look(serving.train(), 1, 2)
    assert torch.equal(rows, torch.cat([weights(tbe, 1).half().float(), torch.zeros(1, 4)]))
    assert not rows.requires_grad
    assert live(serving) == [1]


def trained_part(**options):
    tbe = one_table(**options)
    train(tbe, 1)
    return tbe


def test_a_second_row_shard_is_refused_rather_than_erasing_the_first():
    first, second = (trained_part(placement=Placement(shard=shard, shards=2)) for shard in range(2))
    train(second, 2)
    serving = reader()
    serving.apply_export(first.export())
    with pytest.raises(InputError, match=r"would erase shard 0 of 2.*save_export"):
        serving.apply_export(second.export())
    with pytest.raises(InputError, match="would erase shard 0 of 2"):
        reader(placement=Placement(shards=2)).apply_export(second.export(full=True))
    assert live(serving) == [1]
    serving.apply_export(first.export())
    serving.apply_export(trained_part(placement=Placement(shards=3)).export())  # The job has restarted.


@pytest.mark.parametrize("columns", [None, range(4)])
def test_other_columns_are_refused(columns):
    export = trained_part(columns=range(4, 8)).export()
    with pytest.raises(
        InputError, match=r"columns \[4, 5, 6, 7\] of table 't', and this copy has \[0, 1, 2, 3\]"
    ):
        reader(columns=columns).apply_export(export)
    reader(columns=range(4, 8)).apply_export(export)
