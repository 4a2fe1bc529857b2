"""Runs a CPU kernel's rows on several threads.

Numba's own thread pools are either unsafe to enter from two threads or unsafe after a fork, so
kernels release the GIL and plain threads share the rows.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

# Waking a thread costs about as much as ranking this many entries.
_ENTRIES_PER_THREAD = 100_000
# More pieces than threads, so that a thread that starts late takes fewer of them.
_PIECES_PER_THREAD = 8
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_FIRST_PROCESS = os.getpid()


class Threads(NamedTuple):
    """What a CPU part gets, if it has a keyword `threads`: those that the framework may use."""

    most: int = 0  # 0 means every core
    # After a framework's op, its OpenMP threads spin, and would take the cores from any others.
    in_openmp: bool = False

    @property
    def usable(self) -> int:
        return self.most or available_threads()

    def for_rows(self, work: Callable[[slice], None], rows: int, width: int) -> None:
        """Calls `work` on slices that cover the rows. A row costs about `width` simple steps."""
        _for_rows(work, rows, width, self)


def available_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(available_threads(), thread_name_prefix="isolayer")


@functools.cache
def _openmp_parallel() -> Any:
    """The entry that compilers emit for `omp parallel`, if the process has loaded it."""
    types = _Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    try:
        return ctypes.CFUNCTYPE(None, *types)(("GOMP_parallel", ctypes.CDLL(None)))
    except (AttributeError, OSError, TypeError):
        return None


def _for_rows(work: Callable[[slice], None], rows: int, width: int, threads: Threads) -> None:
    useful = min(rows, rows * width // _ENTRIES_PER_THREAD)
    count = min(threads.usable, useful) if useful > 1 else 1
    if count <= 1:
        work(slice(0, rows))
        return
    step = -(-rows // (count * _PIECES_PER_THREAD))
    starts = iter(range(0, rows, step))
    errors: list[BaseException] = []

    def drain(_: Any = None) -> None:
        try:
            for start in starts:
                work(slice(start, start + step))
        except BaseException as error:  # it could not pass through OpenMP
            errors.append(error)

    # After a fork, OpenMP would wait for threads that are gone.
    if threads.in_openmp and os.getpid() == _FIRST_PROCESS and _openmp_parallel():
        _openmp_parallel()(_Task(drain), None, count, 0)
    else:
        helpers = []
        # Once the main thread has ended, a pool refuses work, though other threads may go on.
        with contextlib.suppress(RuntimeError):
            for _ in range(count - 1):
                helpers.append(_pool(os.getpid()).submit(drain))
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if errors:
        raise errors[0]
