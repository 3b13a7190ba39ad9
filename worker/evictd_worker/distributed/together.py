"""Steps that all ranks take at once, and that fail on all if they fail on any. None is left waiting in a collective."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from evictd_core.errors import InputError
from evictd_worker.ranks import rank_and_world

_Found = TypeVar("_Found")
_Answer = TypeVar("_Answer")


def together(what: str, work: Callable[[], object]) -> None:
    """Every rank does `work`. An error begins with `what`, and is an `InputError`, `OSError` or `RuntimeError`."""
    decide(what, work, lambda found: [None] * len(found))


def decide(
    what: str, work: Callable[[], _Found], answer: Callable[[list[_Found]], Sequence[_Answer]]
) -> _Answer:
    """Every rank does `work`. Rank 0 then gives `answer` all that they found, and it returns a value for each."""
    rank, world = rank_and_world()
    own_error, found = _attempt(work)
    everyones: list[Any] = [found] * world
    if world > 1:
        with _naming_the_call(what):
            dist.gather_object(found, everyones if rank == 0 else None)
    answers: Any = None
    if rank == 0:
        answers = next((each for each in everyones if isinstance(each, _Failure)), None)
        if answers is None:
            own_error, answers = _attempt(lambda: list(answer(everyones)))
        if isinstance(answers, _Failure):
            answers = [answers] * world
    received: list[Any] = answers if world == 1 else [None]
    if world > 1:
        with _naming_the_call(what):
            dist.scatter_object_list(received, answers)
    if isinstance(received[0], _Failure):
        raise received[0].error(what) from own_error
    result: _Answer = received[0]
    return result


@contextmanager
def _naming_the_call(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"{what}: a rank has died, or did not make this call at the same point ({error})"
        ) from error


@dataclass
class _Failure:
    """An error in a form that any rank can unpickle."""

    text: str
    is_input: bool = False
    errno: int | None = None

    def error(self, what: str) -> Exception:
        text = f"{what}: {self.text}"
        if self.is_input:
            return InputError(text)
        return RuntimeError(text) if self.errno is None else OSError(self.errno, text)


def _attempt(work: Callable[[], object]) -> tuple[Exception | None, Any]:
    try:
        return None, work()
    except InputError as error:
        return error, _Failure(str(error), is_input=True)
    except Exception as error:
        rank, world = rank_and_world()
        where = f" on rank {rank}" if world > 1 else ""
        # torch.save hides a failed write behind an error of its own.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno:
                file = f" ({cause.filename})" if cause.filename else ""
                return error, _Failure(f"{cause.strerror}{file}{where}", errno=cause.errno)
        return error, _Failure(f"{error!r:.300}{where}")
