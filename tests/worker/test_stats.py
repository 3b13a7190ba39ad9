"""Statistics that make no sense stay on the worker: dropped, counted, and warned of once."""

import math

import numpy as np
import pytest
import torch

from evictd_core.summaries import SCORE_POINTS, MissCurve
from evictd_core.tables import TableStats
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_worker import DynamicTBE, Table
from evictd_worker.agent import stats as stats_module
from evictd_worker.agent.binding import Stores
from evictd_worker.agent.stats import Stats
from evictd_worker.tables.native import memory
from tests.support.counting import CountingStore, TrackingStore, spec


def curve(steps=1, rows=(1,), hits=(1,)):
    return MissCurve(steps=steps, rows=rows, hits=hits)


NUMBERS = [math.nan, math.inf, -math.inf, 1e39, 10**400, "1", None, 1j]
BAD_ANSWERS = [
    *(("miss_curves", curve(**{key: [x]})) for key in ("rows", "hits") for x in [*NUMBERS, -1, 2**54]),
    *(("miss_curves", curve(steps=x)) for x in [*NUMBERS, -1, 0, 1.5, 2**32]),
    ("miss_curves", curve(rows=[2**53 - 1], hits=[1024])),  # too much only once it is rounded
    ("miss_curves", curve(rows=[1, 2])),
    ("miss_curves", curve(rows=None)),
    ("miss_curves", "a curve"),
    *(("score_quantiles", [x] * SCORE_POINTS) for x in NUMBERS),
    *(("score_quantiles", x) for x in ([1.0] * 31, [1.0] * 33, 7, np.ones((SCORE_POINTS, 2)))),
    *(("stats", TableStats(misses=x)) for x in [*NUMBERS, -1, 1.5, 2**47, 2**64]),
    *(("stats", TableStats(age_buckets=x)) for x in ((1,), None, (-1,) * 11, (2**63,) * 11)),
    ("stats", TableStats(age_sum=math.nan)),
    ("stats", {"lookups": 1}),
]


class Faulty(TrackingStore):
    """Its table "good" always has sound statistics. Those of "bad" are what the test has put in `answers`."""

    def __init__(self):
        super().__init__("tbe", [spec("bad"), spec("good")])
        self.answers, self.lookups = {}, 0

    def _answer(self, question, sound):
        return {"good": sound, "bad": self.answers.get(question, sound)}

    def stats(self):
        self.lookups += 10
        return self._answer("stats", TableStats(lookups=self.lookups))

    def miss_curves(self):
        return self._answer("miss_curves", curve())

    def score_quantiles(self):
        return self._answer("score_quantiles", np.arange(-2, SCORE_POINTS - 2))


def reporter(*stores):
    bound = Stores(stores)
    stats = Stats([spec.name for specs in bound.tbes.values() for spec in specs])
    stats.take(bound.measures(), 0)

    def report():
        stats.take(bound.measures(with_scores=True), 0)
        stats.fill(message := pb.Report())
        return message

    return report


def parts(stats):
    present = {
        "stats": stats.lookups,
        "miss_curves": stats.HasField("miss_curve"),
        "score_quantiles": stats.scores,
    }
    return {question for question, value in present.items() if value}


@pytest.mark.parametrize(("question", "answer"), BAD_ANSWERS, ids=range(len(BAD_ANSWERS)))
def test_a_bad_statistic_is_dropped_alone_and_counted(question, answer, caplog):
    report = reporter(store := Faulty())
    store.answers[question] = answer
    first = report()
    bad, good = first.stats
    assert first.dropped_statistics == 1
    assert len(parts(good)) == 3
    assert parts(bad) == parts(good) - {question}

    report()
    (warning,) = caplog.records
    assert "table 'bad'" in warning.getMessage()
    store.answers.clear()
    report()
    mended = report()
    assert (mended.dropped_statistics, len(parts(mended.stats[0]))) == (0, 3)


@pytest.mark.parametrize("question", ["stats", "miss_curves", "score_quantiles"])
@pytest.mark.parametrize("answer", [lambda: None, lambda: [1, 2], lambda: 1 / 0])
def test_a_store_that_cannot_answer_is_counted_and_not_taken_for_idle(question, answer, caplog):
    report = reporter(store := Faulty())
    setattr(store, question, answer)
    message = report()
    assert message.dropped_statistics == len(caplog.records) == 1
    assert all(len(parts(stats)) == 2 and question not in parts(stats) for stats in message.stats)


def test_lookups_are_counted_once_across_totals_that_were_dropped():
    report = reporter(store := Faulty())
    store.answers["stats"] = TableStats(lookups=math.nan)
    assert report().stats[0].lookups == 0
    store.answers.clear()
    assert report().stats[0].lookups == 20


def test_only_a_tracked_table_without_lookups_is_reported_as_idle():
    tracking = TrackingStore("first", [spec("idle"), spec("busy without a curve")])
    report = reporter(tracking, CountingStore("second", [spec("untracked")]))
    tracking.add({"busy without a curve": 5})
    assert [(stats.table, stats.HasField("miss_curve")) for stats in report().stats] == [
        (0, True),
        (1, False),
    ]


class Wrapped(DynamicTBE):
    """With methods of its own, it is read and checked like any other store."""

    def stats(self):
        return super().stats()

    def miss_curves(self):
        return super().miss_curves()


@pytest.mark.parametrize("bands", [96, 5])
def test_evictds_own_tables_are_reported_as_any_store_with_their_answers(bands, monkeypatch):
    monkeypatch.setattr(stats_module, "MAX_BANDS", bands)
    messages = []
    for kind in (DynamicTBE, Wrapped):
        report = reporter(tbe := kind("tbe", [Table(name, 1) for name in ("a", "idle", "b")]))
        for step in range(20):
            tbe.observe({"a": torch.arange(300) + 7 * step, "b": torch.arange(50) % 9})
            tbe.evict({"a": 200})
        messages.append([report(), report()])
    assert messages[0] == messages[1]
    busy, idle, _ = messages[0][0].stats
    assert min(busy.returns, busy.age_sum, busy.miss_curve.steps) > 0
    assert (len(busy.miss_curve.hits), idle.miss_curve.steps) == (bands, 0)


def test_a_bad_curve_of_evictds_own_tables_is_dropped_too():
    report = reporter(tbe := DynamicTBE("tbe", [Table("bad", 1), Table("good", 1)]))
    tbe.observe(dict.fromkeys(tbe.tables, torch.arange(50)))
    memory.view(tbe._life.tracker._samples[0], np.float32)[-1] = math.nan
    message = report()
    assert message.dropped_statistics == 1
    assert [stats.HasField("miss_curve") for stats in message.stats] == [False, True]
