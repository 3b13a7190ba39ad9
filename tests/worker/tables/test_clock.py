"""`ttl_seconds` under a clock that jumps, breaks or is set back."""

import math

import numpy as np
import pytest

from tests.worker.tables.driving import live, look, one_table, same_tensors

DAY, START = 86_400.0, 1.8e9


class Run:
    """A table that gets one new ID in each step: the number of that step."""

    def __init__(self, ttl=160):
        self.ttl, self.tbe, self.steps = ttl, one_table(ttl_seconds=ttl), 0

    def read(self, *readings):
        for reading in readings:
            self.tbe.clock = lambda reading=reading: reading
            look(self.tbe, self.steps)
            self.steps += 1
        return self

    def tick(self, steps, off=0.0):
        """Ten seconds a step, by a clock that is `off` ahead."""
        return self.read(*(START + off + 10 * step for step in range(self.steps, self.steps + steps)))

    def restart(self):
        state, self.tbe = self.tbe.state_dict(), one_table(ttl_seconds=self.ttl)
        self.tbe.load_state_dict(state)
        return self

    def assert_on_time(self, late=0):
        """No row went early, and none is more than a sweep and `late` steps overdue."""
        due = self.ttl // 10 + 1
        assert live(self.tbe)[-due:] == list(range(self.steps))[-due:]
        assert len(live(self.tbe)) <= due + self.ttl // 160 + late


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("readings", [1, 2])
@pytest.mark.parametrize("off", [DAY, -DAY, 400, 1e300, -1e300, math.nan, math.inf, -math.inf])
def test_bad_readings_cost_no_row_and_expiry_goes_on(off, readings, restart, caplog):
    run = Run().tick(30)
    assert not caplog.records
    run.tick(readings, off).assert_on_time(late=readings)
    assert "the clock for ttl_seconds of table 't'" in caplog.text
    if restart:
        run.restart()
    for _ in range(30):
        run.tick(1).assert_on_time(late=readings)
    run.assert_on_time()


def test_a_bad_reading_costs_no_row_under_a_time_to_live_longer_than_the_jump():
    run = Run(ttl=7 * 86_400).read(*(START + hour * 3600 for hour in range(167)))
    assert len(live(run.read(START + 8 * DAY, START + 167 * 3600).tbe)) == 169


def test_readings_that_disagree_bear_nothing_out():
    run = Run().tick(30)
    for _ in range(5):
        run.tick(2, DAY).tick(1, -DAY)
    run.tick(1).assert_on_time(late=15)


@pytest.mark.parametrize("restart_after", [None, 0, 1, 2])
def test_a_day_of_downtime_expires_rows_at_the_third_step(restart_after):
    run = Run().tick(30)
    for step in range(3):
        assert 29 in live(run.tbe)
        (run.restart() if step == restart_after else run).tick(1, DAY)
    assert live(run.tbe) == [30, 31, 32]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("ttl", [DAY / 2, 2.5 * DAY, 7 * DAY])
@pytest.mark.parametrize("unevenness", [0, 0.15])
def test_event_time_in_big_steps_expires_rows_on_time_without_a_warning(ttl, unevenness, restart, caplog):
    days = DAY * np.random.default_rng(0).uniform(1 - unevenness, 1 + unevenness, 30)
    run, times = Run(ttl), (START + days.cumsum()).tolist()
    for step, now in enumerate(times):
        (run.restart() if restart else run).read(now)
        if step >= 3:
            assert live(run.tbe) == [each for each in range(step + 1) if now - times[each] <= ttl]
    assert not caplog.records


@pytest.mark.parametrize("off", [30 * DAY, -30 * DAY, 1e300])
def test_a_bad_reading_among_big_steps_costs_no_row(off, caplog):
    run = Run(7 * DAY).read(*(START + day * DAY for day in range(20)))
    assert live(run.read(START + 20 * DAY + off, START + 21 * DAY + off).tbe) == list(range(12, 22))
    assert len(caplog.records) == 1
    assert live(run.read(START + 22 * DAY).tbe) == list(range(15, 23))


def test_a_clock_that_has_caught_up_with_the_present_is_doubted_again():
    run = Run().read(*(START - day * DAY for day in range(20, 0, -1)))
    run.tick(30).tick(1, DAY).assert_on_time(late=1)


def test_a_bad_second_reading_costs_no_row_and_is_warned_of(caplog):
    assert live(Run().tick(1).tick(1, DAY).tick(1).tbe) == [0, 1, 2]
    assert "jumped by +86410 s" in caplog.text


def test_a_broken_clock_is_warned_of_rarely(caplog):
    Run().read(*[math.nan] * 200)
    assert 1 <= len(caplog.records) <= 8


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("back", [DAY, START])
def test_a_clock_that_is_set_back_and_later_put_right_ages_no_row(back, restart):
    run = Run().tick(30)
    for off in (-back, 0):
        for _ in range(40):
            run.tick(1, off).assert_on_time(late=3)
        run.assert_on_time()
        if restart:
            run.restart()
    assert len(live(run.tick(3, DAY).tbe)) == 3, "downtime still counts"


@pytest.mark.parametrize("bad", [START + DAY, 1e300])
def test_a_checkpoint_whose_last_mark_is_far_ahead_loses_no_row_and_expires_again(bad):
    run = Run().tick(30)
    snapshot = run.tbe.snapshot("t")
    snapshot["clock_marks"] = snapshot["clock_marks"][:-5]
    snapshot["clock_marks"][-1, 0], snapshot["clock_marks"][-1, 1] = 30, bad
    run.tbe.restore({"t": snapshot})
    for _ in range(30):
        run.tick(1).assert_on_time(late=17)
    run.assert_on_time()


def test_a_first_reading_far_ahead_does_not_stop_expiry():
    Run().tick(1, DAY).tick(40).assert_on_time()


def test_steps_expire_rows_while_the_clock_is_broken():
    tbe = one_table(ttl_steps=2, ttl_seconds=10)
    tbe.clock = lambda: math.nan
    for step in range(9):
        look(tbe, step)
    assert live(tbe) == [6, 7, 8]


@pytest.mark.parametrize("seed", range(5))
def test_a_run_that_restarts_at_every_step_equals_one_that_does_not(seed):
    rng, steady, restarted = np.random.default_rng(seed), Run(), Run()
    for _ in range(40):
        steps, off = rng.integers(1, 6), rng.choice([0, 0, DAY, -DAY, 2 * DAY])
        pace = rng.choice([0, 0, DAY])
        for step in range(steps):
            steady.tick(1, off + step * pace)
            restarted.restart().tick(1, off + step * pace)
        assert same_tensors(steady.tbe.snapshot("t"), restarted.tbe.snapshot("t"))
