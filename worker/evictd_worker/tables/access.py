"""Keeping other threads, signal handlers and forked children out of a change that is half made."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


class Access:
    """A re-entrant lock on one TBE's rows. While it is held, Ctrl-C and SIGTERM handlers wait.

    Trainers save a checkpoint on those signals, and Python would run the handler between any two lines.
    """

    def __init__(self, tbe: str) -> None:
        self._tbe = tbe
        self.lock, self._process = threading.RLock(), os.getpid()

    @contextmanager
    def __call__(self, has_rows: Callable[[], bool]) -> Iterator[None]:
        if self._process != os.getpid():
            if has_rows():
                raise RuntimeError(
                    f"TBE {self._tbe!r} got its rows in another process, and a fork does not inherit them; "
                    f"load a state_dict into a new TBE here"
                )
            self.lock, self._process = threading.RLock(), os.getpid()
        with _signals_deferred(), self.lock:
            yield


@contextmanager
def _signals_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(number: int, frame: FrameType | None) -> None:
        late.callback(handlers[number], number, frame)

    numbers = signal.SIGINT, signal.SIGTERM
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    with ExitStack() as late:
        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
