"""Running kernels on as many threads as torch uses."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

Task = Callable[[], object]
_A = TypeVar("_A")
_B = TypeVar("_B")

ID_WORK = 16
"""Finding an ID takes about as long as touching this many weights."""

_LEAST_WORK = 1 << 17
"""Below this many weights, waking a thread costs more than it saves."""

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# torch's OpenMP threads spin between operators, so a second pool would fight them for the cores.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def spans(count: int, work: int) -> list[tuple[int, int]]:
    """Cut `count` items, which touch `work` weights in all, into ranges that threads can share."""
    threads = torch.get_num_threads()
    if threads == 1 or work < 2 * _LEAST_WORK:
        return [(0, count)]
    parts = min(2 * threads, work // _LEAST_WORK)
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def split(task: Callable[[slice], object], count: int, work_each: int) -> None:
    """Do a task on `count` items, in slices if that pays."""
    work = count * work_each
    if work < _LEAST_WORK:
        task(slice(None))
    else:
        run([partial(task, slice(*span)) for span in spans(count, work)], work)


def both(first: Callable[[], _A], second: Callable[[], _B], work: int) -> tuple[_A, _B]:
    """The results of two tasks, done side by side if that pays."""
    if work < _LEAST_WORK:
        return first(), second()
    firsts: list[_A] = []
    seconds: list[_B] = []
    run([lambda: firsts.append(first()), lambda: seconds.append(second())], work)
    return firsts[0], seconds[0]


def run(tasks: Sequence[Task], work: int) -> None:
    """Do tasks that write to separate memory, in any order. They touch about `work` weights in all."""
    threads = torch.get_num_threads()
    if min(threads, len(tasks)) <= 1 or work < _LEAST_WORK:
        for task in tasks:
            task()
        return

    queue, errors = iter(tasks), []

    def drain(_: object) -> None:
        try:
            for task in queue:
                task()
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)

    if _openmp_parallel is not None:
        _openmp_parallel(_Body(drain), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(drain, range(threads))
    if errors:
        raise errors[0]
    for task in queue:  # Left over only if a signal struck the callback before its first line.
        task()
