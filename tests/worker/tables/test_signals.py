"""Snapshots that are taken by a signal's handler or another thread, in the middle of training."""

import faulthandler
import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch

from evictd_worker.tables.storage import rows as row_kernels
from tests.worker.tables.driving import live, look, one_table, same_tensors, train


@contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def evict_half(tbe, monkeypatch, *numbers):
    """With signals that arrive when the victims are chosen and not yet gone."""
    remove = row_kernels.remove

    def interrupted(*arguments):
        for number in numbers:
            signal.raise_signal(number)
        remove(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(row_kernels, "remove", interrupted)
        tbe.evict({"t": 50})


def hundred_rows():
    tbe = one_table()
    train(tbe, *range(100))
    train(tbe, *range(50, 100))
    return tbe


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU", "SIGRTMIN"])
def test_a_handler_sees_the_tables_only_once_an_eviction_is_over(name, monkeypatch):
    tbe, states, number = hundred_rows(), [], getattr(signal, name, signal.SIGWINCH)

    def save(*_):
        states.append(tbe.state_dict())

    with handling(number, save):
        evict_half(tbe, monkeypatch, number)
        assert signal.getsignal(number) is save
    assert live(tbe) == list(range(50, 100))
    assert [same_tensors(state, tbe.state_dict()) for state in states] == [True]


def test_ctrl_c_waits_too_and_costs_no_other_handler_its_turn(monkeypatch):
    tbe, handled = hundred_rows(), []
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGUSR1, lambda number, _: handled.append(number)),
    ):
        with pytest.raises(KeyboardInterrupt):
            evict_half(tbe, monkeypatch, signal.SIGINT, signal.SIGUSR1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert handled == [signal.SIGUSR1]
    assert torch.equal(look(tbe, *range(50, 100)), look(hundred_rows(), *range(50, 100)))


def test_a_native_handler_stays_during_a_call_and_after_it(tmp_path, monkeypatch):
    tbe, handled = hundred_rows(), []
    with handling(signal.SIGTERM, lambda *_: handled.append(True)), (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
        try:
            evict_half(tbe, monkeypatch, signal.SIGTERM)
            look(tbe, 1)
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert (tmp_path / "stacks").read_text().count("most recent call first") == len(handled) == 2


@pytest.mark.parametrize("taker", ["handler", "thread"])
def test_every_snapshot_of_a_busy_table_is_whole(taker):
    """No row is trained, so each has the weights that its ID starts with."""
    tbe, fresh, states, taken = one_table(), one_table(), [], threading.Semaphore(0)

    def save(*_):
        states.append(tbe.state_dict())
        taken.release()

    def ask():
        for _ in range(150):
            save() if taker == "thread" else os.kill(os.getpid(), signal.SIGUSR1)
            assert taken.acquire(timeout=60)

    with handling(signal.SIGUSR1, save):
        (asker := threading.Thread(target=ask)).start()
        while asker.is_alive():
            tbe({"t": torch.randint(10**9, (2000,))})
            tbe.evict({"t": 3000})
    assert len(states) == 150
    for state in states:
        tbe.load_state_dict(state)
        rows = tbe.read("t")
        assert len(rows["ids"].unique()) == len(rows["ids"])
        assert torch.equal(rows["weights"], fresh({"t": rows["ids"]})["t"])
