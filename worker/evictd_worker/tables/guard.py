"""Keeping other threads, signal handlers and forked children out of a change that is half made."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost.
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Guard:
    """A re-entrant lock on one TBE's rows. While it is held, the handlers of Ctrl-C and SIGTERM wait.

    Trainers save a checkpoint on those signals, and Python would run a handler between any two lines.
    """

    def __init__(self, tbe: str) -> None:
        self._tbe = tbe
        self.lock, self._process = threading.RLock(), os.getpid()

    @contextmanager
    def hold(self, has_rows: Callable[[], object]) -> Iterator[None]:
        if self._process != os.getpid():
            self._arrive_in_child(has_rows)
        handlers, caught = {}, []
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (_signal.SIGINT, _signal.SIGTERM):
                    if callable(handler := _signal.getsignal(number)):
                        handlers[number] = handler
                        _signal.signal(number, lambda *arguments: caught.append(arguments))
            with self.lock:
                yield
        finally:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
            for number, frame in caught:
                handlers[number](number, frame)

    def _arrive_in_child(self, has_rows: Callable[[], object]) -> None:
        if has_rows():
            raise RuntimeError(
                f"TBE {self._tbe!r} got its rows in another process, and a fork does not inherit them; "
                f"load a state_dict into a new TBE here"
            )
        self.lock, self._process = threading.RLock(), os.getpid()
