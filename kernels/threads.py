"""Runs a CPU kernel's rows on several threads.

Numba's own thread pools are either unsafe to enter from two threads or unsafe after a fork, so
kernels release the GIL and plain Python threads share the rows.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Waking a thread costs about as much as ranking this many entries.
_ENTRIES_PER_THREAD = 100_000
# More pieces than threads, so that a thread that starts late takes fewer of them.
_PIECES_PER_THREAD = 8


def available_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(available_threads(), thread_name_prefix="isolayer")


def for_rows(work: Callable[[slice], None], rows: int, width: int, threads: int) -> None:
    """Calls `work` on slices that cover the rows. `threads` is a limit; 0 means every core."""
    threads = min(threads or available_threads(), rows, rows * width // _ENTRIES_PER_THREAD)
    if threads <= 1:
        work(slice(0, rows))
        return
    step = -(-rows // (threads * _PIECES_PER_THREAD))
    pieces = [slice(start, start + step) for start in reversed(range(0, rows, step))]

    def drain() -> None:
        while True:
            try:
                piece = pieces.pop()
            except IndexError:
                return
            work(piece)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
