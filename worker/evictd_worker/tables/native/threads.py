"""Running kernels on as many threads as torch uses, across tables and within them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from evictd_worker.tables.native.jit import Ints, kernel
from evictd_worker.tables.native.parts import PART, Parts

Task = Callable[[], object]

ID_WORK = 16
"""Work is counted in weights touched. Finding an ID takes about as long as this many."""

_LEAST_WORK = 1 << 17
"""Below this, waking a thread costs more than it saves."""
_TASKS_EACH = 4

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# torch's OpenMP threads spin between operators, so a second pool would fight them for the cores.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class _ThisThread(threading.local):
    in_team = False


_this_thread = _ThisThread()


def share(
    kernel: Callable[..., object],
    parts: Parts,
    *arguments: Any,
    work: int,
    whole: bool = False,
    scratch: int = 0,
) -> None:
    """Call `kernel(parts, *arguments)`, with the parts divided among threads if that pays.

    With `whole`, no part is cut. With `scratch`, the kernel's last argument is that many floats of its own.
    """
    threads = 1 if work < _LEAST_WORK else available()
    if threads == 1 or (whole and len(parts) == 1):
        if scratch:
            kernel(parts, *arguments, np.empty(scratch, np.float32))
        else:
            kernel(parts, *arguments)
        return
    count = min(_TASKS_EACH * threads, 2 * work // _LEAST_WORK)
    pieces, bounds = np.empty(len(parts) + count, PART), np.zeros(count + 2, np.int64)
    count = _cut(parts, count, whole, pieces, bounds)

    def task(start: int, stop: int) -> None:
        kernel(pieces[start:stop], *arguments, *([np.empty(scratch, np.float32)] if scratch else []))

    _run([partial(task, *span) for span in pairwise(bounds[: count + 1].tolist())], threads)


def both(first: Task, second: Task, parts: Parts, *, work: int) -> None:
    """Do two tasks that touch different memory, and whose kernels take these parts whole.

    Several tables keep the threads busy by themselves. For a single one, the tasks run side by side.
    """
    if side_by_side(parts, work):
        _run([first, second], available())
    else:
        first()
        second()


def side_by_side(parts: Parts, work: int) -> bool:
    return work >= _LEAST_WORK and len(parts) == 1 and available() > 1


def available() -> int:
    return 1 if _this_thread.in_team else torch.get_num_threads()


def _run(tasks: Sequence[Task], threads: int) -> None:
    queue, errors = iter(tasks), []

    def drain(_: object) -> None:
        try:
            _this_thread.in_team = True
            for task in queue:
                task()
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)
        finally:
            _this_thread.in_team = False

    if _openmp_parallel is not None:
        _openmp_parallel(_Body(drain), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(drain, range(threads))
    if errors:
        raise errors[0]
    for task in queue:  # Left over only if a signal struck the callback before its first line.
        task()


@kernel
def _cut(parts: Parts, tasks: int, whole: bool, pieces: Parts, bounds: Ints) -> int:
    """Deal parts into about `tasks` runs of pieces with as many items each. Returns the number of runs."""
    total = 0
    for part in parts:
        total += part.stop - part.start
    each = total // tasks + 1
    count, runs, room = 0, 0, each
    for part in parts:
        start = part.start
        while True:
            stop = part.stop if whole else min(part.stop, start + room)
            pieces[count] = part
            pieces[count].start, pieces[count].stop = start, stop
            count += 1
            bounds[runs + 1] = count
            room -= stop - start
            if room <= 0:
                runs, room = runs + 1, each
            start = stop
            if start == part.stop:
                break
    return runs + 1 if bounds[runs] < count else runs
