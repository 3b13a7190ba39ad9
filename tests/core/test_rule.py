import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evictd.job.pace import Margin
from evictd_core.division import apportion, divide_keep
from evictd_core.errors import InputError
from evictd_core.rule import Rule, TableRule

GIB = 2**30


def example(row_bytes=512, **options):
    layout = [("table0", "tbe1", 200), ("table1", "tbe1", 300), ("table2", "tbe2", 500)]
    tables = [
        TableRule(name=name, tbe=tbe, trigger_count=count, row_bytes=row_bytes) for name, tbe, count in layout
    ]
    return Rule(tables, 10 * GIB, **options)


def evictions(rule, ids):
    return {name: keep for verdict in rule.decide(ids) for name, keep in verdict.keep.items()}


def counts(first, second, third=0):
    return {"table0": first, "table1": second, "table2": third}


def test_shares_follow_trigger_counts_across_tbes():
    assert example().shares(counts(0, 0)) == {"table0": 2 * GIB, "table1": 3 * GIB, "table2": 5 * GIB}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (100, 350, {}),
        (100, 400, {}),
        (100, 450, {"table1": 270}),
        (190, 450, {"table1": 270}),
        (200, 301, {"table0": 180, "table1": 270}),
    ],
)
def test_the_worked_example(first, second, expected):
    assert evictions(example(), counts(first, second)) == expected


def test_over_keep_takes_every_table_over_its_limit():
    assert evictions(example(victims="over_keep"), counts(190, 450, 499)) == {"table0": 180, "table1": 270}


def test_memory_fires_below_the_trigger_count_and_keeps_what_fits():
    rule = example(row_bytes=GIB // 10)
    assert evictions(rule, counts(10, 40)) == {}
    (verdict,) = rule.decide(counts(10, 41))
    assert (verdict.reasons, verdict.keep) == (("memory",), {"table1": 27})


def test_fixed_bytes_come_off_the_kept_fraction_of_a_share():
    table = TableRule(name="t", tbe="a", trigger_count=1000, keep_count=500, row_bytes=10, fixed_bytes=1000)
    assert evictions(Rule([table], 5000), {"t": 401}) == {"t": (2500 - 1000) // 10}


def test_without_trigger_counts_shares_are_equal_and_only_memory_fires():
    rule = Rule([TableRule(name=name, tbe="a", row_bytes=10) for name in "xy"], 2000)
    assert rule.shares({"x": 0, "y": 0}) == {"x": 1000, "y": 1000}
    assert evictions(rule, {"x": 150, "y": 50}) == {}
    assert evictions(rule, {"x": 151, "y": 50}) == {"x": 90}


def test_weights_replace_the_trigger_counts():
    rule = example(row_bytes=GIB // 128, weights={"table0": 1, "table1": 8, "table2": 1})
    assert evictions(rule, counts(0, 1152)) == {}
    assert evictions(rule, counts(0, 1153)) == {"table1": 1024 * 9 // 10}


def test_a_mix_of_tables_with_and_without_counts_names_the_latter():
    tables = [
        TableRule(name="x", tbe="a", trigger_count=5),
        TableRule(name="y", tbe="a"),
        TableRule(name="z", tbe="b"),
    ]
    with pytest.raises(InputError, match="but not 'y', 'z'"):
        Rule(tables, 100)


def test_a_table_that_is_not_evictable_comes_off_the_target_and_never_empties_the_others():
    rule = Rule(
        [
            TableRule(name="x", tbe="a", row_bytes=10),
            TableRule(name="n", tbe="a", row_bytes=1, evictable=False),
        ],
        1000,
    )
    assert rule.shares({"x": 0, "n": 400}) == {"x": 600, "n": 400}
    assert evictions(rule, {"x": 61, "n": 400}) == {"x": 54}
    assert rule.exhausted({"x": 61, "n": 1000})
    assert evictions(rule, {"x": 61, "n": 1000}) == {}


def test_tables_that_are_not_evictable_leave_the_others_a_tenth_of_the_target():
    tables = [
        TableRule(name="x", tbe="a", row_bytes=10),
        TableRule(name="n", tbe="a", row_bytes=1, evictable=False),
    ]
    rule = Rule(tables, 10_000)
    assert (rule.at_floor({"x": 0, "n": 9000}), rule.at_floor({"x": 0, "n": 9001})) == (
        {},
        {"x": "unevictable_tables"},
    )
    assert evictions(rule, {"x": 100, "n": 9990}) == {}
    assert evictions(rule, {"x": 101, "n": 9990}) == {"x": 90}


@pytest.mark.parametrize(
    ("fixed_bytes", "kept"), [(4000, 50), (4300, 45), (4500, 45), (4501, None), (9000, None)]
)
def test_fixed_bytes_never_empty_a_table_or_fire_for_its_neighbour(fixed_bytes, kept):
    tables = [
        TableRule(name="x", tbe="a", row_bytes=10, fixed_bytes=fixed_bytes),
        TableRule(name="y", tbe="a", row_bytes=10),
    ]
    rule, ids = Rule(tables, 10_000), {"x": 300, "y": 500}
    assert evictions(rule, ids) == ({"x": kept, "y": 450} if kept else {})
    assert rule.at_floor(ids) == ({} if kept else {"x": "fixed_bytes"})


@st.composite
def jobs(draw):
    has_triggers = draw(st.booleans())
    tables = []
    for number in range(draw(st.integers(1, 6))):
        trigger = draw(st.integers(1, 1000)) if has_triggers else None
        tables.append(
            TableRule(
                name=f"t{number}",
                tbe=draw(st.sampled_from("abc")),
                trigger_count=trigger,
                keep_count=trigger and draw(st.none() | st.integers(1, trigger)),
                row_bytes=draw(st.integers(1, 300)),
                fixed_bytes=draw(st.sampled_from([0, 0, 5])),
                evictable=number == 0 or draw(st.integers(0, 9)) > 0,
            )
        )
    ids = {table.name: draw(st.integers(0, 1500 if table.evictable else 20)) for table in tables}
    victims = draw(st.sampled_from(["over_trigger", "over_keep"]))
    return Rule(tables, draw(st.integers(100_000, 900_000)), victims=victims), ids


@given(jobs())
def test_shares_sum_to_the_target(job):
    rule, ids = job
    assert sum(rule.shares(ids).values()) == rule.memory_target


@given(jobs())
def test_nothing_fires_once_a_decision_is_carried_out(job):
    rule, ids = job
    after = ids | evictions(rule, ids)
    assert rule.decide(after) == []
    unprotected = [table for name, table in rule.tables.items() if name not in rule.at_floor(after)]
    assert sum(table.bytes(after[table.name]) for table in unprotected) <= rule.memory_target


@given(jobs())
def test_a_table_under_its_own_limits_is_never_touched(job):
    rule, ids = job
    shares = rule.shares(ids)
    for name, keep in evictions(rule, ids).items():
        table = rule.tables[name]
        assert table.evictable
        assert keep < ids[name]
        if rule.victims == "over_trigger":
            assert ids[name] >= (table.trigger_count or 2**53) or table.bytes(ids[name]) >= shares[name]


@given(jobs(), st.data())
def test_part_of_the_counts_evicts_nothing_that_the_whole_would_not(job, data):
    rule, ids = job
    whole = evictions(rule, ids)
    for name, keep in evictions(
        rule, {name: data.draw(st.integers(0, count)) for name, count in ids.items()}
    ).items():
        assert keep >= whole[name]


@given(jobs(), st.data())
def test_the_margin_is_never_too_hopeful(job, data):
    rule, ids = job
    margin = Margin(rule, list(ids)).of(np.array(list(ids.values())))
    if margin >= 0:
        grown = data.draw(st.sampled_from([name for name in ids if rule.tables[name].evictable]))
        assert rule.decide(ids | {grown: ids[grown] + int(margin)}) == []


@given(st.integers(0, 2**53), st.dictionaries(st.text(max_size=3), st.integers(1, 2**46), min_size=1))
def test_apportioned_parts_sum_exactly_in_any_order(total, weights):
    parts = apportion(total, weights)
    assert sum(parts.values()) == total
    assert parts == apportion(total, dict(reversed(weights.items())))
    assert all(
        abs(parts[name] * sum(weights.values()) - total * w) < sum(weights.values())
        for name, w in weights.items()
    )


@given(st.integers(0, 10**12), st.lists(st.integers(0, 10**11), min_size=1, max_size=50))
def test_a_keep_limit_is_divided_exactly_and_in_proportion(keep, held):
    limits = divide_keep(keep, np.array(held)).tolist()
    kept = min(keep, sum(held))
    assert sum(limits) == kept
    assert all(0 <= limit <= count for limit, count in zip(limits, held, strict=True))
    assert all(
        abs(limit - kept * count / max(1, sum(held))) <= 1.01
        for limit, count in zip(limits, held, strict=True)
    )
