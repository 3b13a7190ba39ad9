import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evictd_core.errors import InputError
from evictd_worker.tables import DynamicTBE, Table
from evictd_worker.tables.eviction import selection
from evictd_worker.tables.native.parts import one_part, where
from evictd_worker.tables.native.primitives import mix64
from tests.worker.tables.driving import ids, live, look, one_table


def test_one_tbe_mixes_policies():
    names = ("lru", "lfu", "blend")
    tbe = DynamicTBE("tbe", [Table(name, 2, policy=name, features=["f"]) for name in names])
    for batch in ([1] * 12, *[[]] * 30, [2] * 9, [3]):
        tbe({"f": ids(*batch)})
    assert tbe.evict(dict.fromkeys(names, 1)) == dict.fromkeys(names, 2)
    assert [live(tbe, name) for name in names] == [[3], [1], [2]]


def test_the_default_policy_remembers_how_popular_an_evicted_id_was():
    tbe = one_table()
    look(tbe, *[1] * 16)
    tbe.evict({"t": 0})
    look(tbe, 1, 2, 2)
    tbe.evict({"t": 1})
    assert live(tbe) == [1]


def test_l2_drops_diverged_rows_and_then_the_smallest():
    tbe = one_table(2, policy="l2")
    tbe.insert("t", ids(1, 2, 3, 4), torch.tensor([[3, -4], [0.1, 0], [torch.nan, 9], [-1, 1]]))
    tbe.evict({"t": 2})
    assert live(tbe) == [1, 4]


def test_the_trainer_can_supply_scores():
    tbe = one_table(policy="score")
    look(tbe, 1, 2, 3, 4)
    tbe.set_scores("t", ids(1, 2, 2, 3, 99), torch.tensor([-5.0, 7, -9, -1, 100]))
    look(tbe, *[1] * 20)
    tbe.evict({"t": 2})
    assert live(tbe) == [2, 4]
    tbe.add_scores("t", ids(4, 4, 99), torch.tensor([3.0, 5, 1]))
    assert tbe.read("t")["scores"].tolist() == [7, 8]
    with pytest.raises(InputError, match="finite"):
        tbe.set_scores("t", ids(2), torch.tensor([torch.nan]))
    with pytest.raises(InputError, match="needs 'score'"):
        one_table().set_scores("t", ids(2), torch.ones(1))


@pytest.mark.parametrize("policy", ["blend", "lru", "lfu", "l2", "score"])
@pytest.mark.parametrize("keep", [0, 1, 4091, 9999])
def test_exactly_the_number_asked_is_kept_and_ties_go_by_id(policy, keep):
    tbe = one_table(policy=policy, init_range=(1, 1))
    tbe({"t": torch.randperm(10_000)})
    assert tbe.evict({"t": keep}) == {"t": 10_000 - keep}
    assert live(tbe) == list(range(10_000 - keep, 10_000))


@given(st.integers(1, 30_000), st.floats(0, 1), st.sampled_from([2, 7, 10**6]), st.booleans())
def test_selection_equals_a_full_sort(size, part, levels, periodic):
    rng, count = np.random.default_rng(size), max(1, int(size * part))
    values = np.arange(size) % levels if periodic else rng.integers(levels, size=size)
    names = rng.permutation(size)
    counts = np.array([count])
    parts, listed, kept = selection.shortlist(one_part(0, size), values.astype(np.float32), counts)
    chosen = listed[where(parts, selection.lowest(parts, kept, names[listed], counts))[1]]
    assert np.array_equal(chosen, np.sort(np.lexsort((names, values))[:count]))


@pytest.mark.parametrize("stride", [1, 4, 2**32, 0x9E3779B9])
def test_every_row_stays_with_its_id_through_growth_and_eviction(stride):
    tbe = one_table(2)
    for keep in [20_000] * 6 + [18_000] * 30 + [300, 17_000]:
        batch = (torch.randint(60_000, (5000,)) - 30_000) * stride
        expected = torch.cat([tbe.ids("t"), batch]).unique()
        tbe({"t": batch})
        assert torch.equal(tbe.ids("t"), expected)
        tbe.evict({"t": keep})
    kept = tbe.ids("t")
    assert torch.equal(tbe.eval()({"t": kept})["t"], one_table(2)({"t": kept})["t"])


def id_with_hash(code):
    """Undoes `mix64`."""
    for factor in (0xC4CEB9FE1A85EC53, 0xFF51AFD7ED558CCD):
        code = (code ^ code >> 33) * pow(factor, -1, 2**64) % 2**64
    return ((code ^ code >> 33) + 2**63) % 2**64 - 2**63


def test_ids_that_share_the_last_bucket_and_a_tag_are_told_apart():
    values = sorted(id_with_hash(0xFFFFFFFF << 32 | number << 2) for number in range(600))
    with np.errstate(over="ignore"):
        assert {mix64.py_func(value % 2**64) >> 32 for value in values} == {-1}
    tbe = one_table(policy="lru")
    fresh = look(tbe, *values)
    for keep in (590, 560, 100):
        tbe.evict({"t": keep})
        rows = look(tbe.eval(), *values)
        assert not rows[:-keep].any()
        assert torch.equal(rows[-keep:], fresh[-keep:])


def test_pinned_ids_stay_so_fewer_rows_may_be_freed():
    tbe = one_table(pinned=[1, 2, 99], policy="lru")
    look(tbe, 1, 2)
    look(tbe, 3, 4)
    assert tbe.evict({"t": 3}) == {"t": 1}
    assert tbe.evict({"t": 0}) == {"t": 1}
    assert tbe.evict({"t": 0}) == {"t": 0}
    assert live(tbe) == [1, 2]


def test_a_table_that_is_not_evictable_frees_nothing():
    tbe = one_table(evictable=False)
    look(tbe, 1, 2)
    assert tbe.evict({"t": 0}) == {"t": 0}
    assert live(tbe) == [1, 2]


@pytest.mark.parametrize("keep", [{"t": 0, "typo": 0}, {"t": -1}, {"t": 0.5}])
def test_a_bad_eviction_changes_nothing(keep):
    tbe = one_table()
    look(tbe, 1, 2)
    with pytest.raises(InputError):
        tbe.evict(keep)
    assert live(tbe) == [1, 2]


@pytest.mark.parametrize(("ttl", "latest"), [(1, 2), (3, 4), (160, 170)])
def test_a_row_expires_after_its_steps_and_at_most_a_sixteenth_late(ttl, latest):
    tbe = one_table(policy="ttl", ttl_steps=ttl, pinned=[3])
    look(tbe, 1, 2, 3)
    idle = 0
    while 1 in live(tbe) and idle < 1000:
        look(tbe, 2)
        idle += 1
    assert ttl < idle <= latest
    assert live(tbe) == [2, 3]
    assert tbe.stats()["t"].misses == 3


def test_a_row_expires_after_its_seconds_and_at_most_a_sixteenth_late():
    tbe, times = one_table(ttl_seconds=160), {}
    for step, gap in enumerate(
        np.random.default_rng(0).choice([0, 1, 3, 200], 600, p=[0.3, 0.4, 0.29, 0.01])
    ):
        now = times[step] = times.get(step - 1, 0) + gap
        tbe.clock = lambda now=now: now
        look(tbe, step)
        alive = set(live(tbe))
        assert {value for value in times if now - times[value] <= 160} <= alive
        assert all(now - times[value] <= 170 for value in alive)


def test_a_row_inserted_after_a_pause_gets_its_full_time():
    tbe = one_table(ttl_seconds=10)
    tbe.clock = iter([0, 1, 100, 111]).__next__
    look(tbe, 1)
    look(tbe)
    tbe.insert("t", ids(2), torch.ones(1, 4))
    look(tbe)
    assert live(tbe) == [2]
    look(tbe)
    assert live(tbe) == []


def test_stats_count_lookups_misses_returns_and_ages():
    tbe = one_table(policy="lru")
    for batch in ([1, 1, 2], [2], [2], [2], [2, 3], [3]):
        look(tbe, *batch)
    tbe.evict({"t": 1})
    look(tbe, 1, 4)
    stats = tbe.stats()["t"]
    assert (stats.lookups, stats.misses, stats.returns, stats.turned_away) == (11, 6, 1, 0)
    assert (stats.age_buckets[:4], stats.age_sum) == ((1, 0, 1, 0), 6)


def test_returns_are_noticed_after_the_table_has_grown():
    tbe = one_table(policy="lru")
    tbe({"t": torch.arange(1000)})
    tbe({"t": torch.arange(1000, 10_000)})
    tbe.evict({"t": 9000})
    tbe({"t": torch.arange(10_000, 50_000)})
    assert tbe.stats()["t"].returns == 0
    tbe({"t": torch.arange(1000)})
    assert tbe.stats()["t"].returns >= 995


def test_recency_survives_the_wrap_of_its_32_bit_clock():
    tbe = one_table(policy="lru")
    tbe.restore({"t": tbe.snapshot("t") | {"step": torch.tensor(2**32 - 2)}})
    for value in (3, 2, 1):
        look(tbe, value)
    assert tbe.read("t")["last_seen"].tolist() == [2**32 + 1, 2**32, 2**32 - 1]
    tbe.evict({"t": 1})
    assert live(tbe) == [1]
