"""Running kernels on as many threads as torch uses."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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


def spans(count: int, work: int) -> Iterator[tuple[int, int]]:
    """Cut `count` items, which touch `work` weights in all, into ranges that threads can share."""
    threads = torch.get_num_threads()
    parts = 1 if threads == 1 else max(1, min(2 * threads, work // _LEAST_WORK))
    return ((count * part // parts, count * (part + 1) // parts) for part in range(parts))


def both(first: Callable[[], _A], second: Callable[[], _B], work: int) -> tuple[_A, _B]:
    """The results of two tasks, done side by side if that pays."""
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
