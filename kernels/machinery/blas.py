"""Shares whole matrix products among a framework's threads.

BLAS's own threads would fight the framework's for the cores, since both spin after their work.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from isolayer.kernels.machinery.threads import Threads

_Task = TypeVar("_Task")
# BLAS makes this many products of two numbers in the time of one of `for_rows`'s simple steps.
_PRODUCTS_PER_STEP = 32


@functools.cache
def _libraries() -> list[Any]:
    """Each BLAS whose threads can be set."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        return []
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _SerialBlas:
    """The setting is the whole process's, so the last of several callers puts it back."""

    def __init__(self) -> None:
        self._lock, self._callers = threading.Lock(), 0
        self._before: list[int] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._before = [library.get_num_threads() for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    for library, count in zip(_libraries(), self._before, strict=True):
                        library.set_num_threads(count)


_SERIAL_BLAS = _SerialBlas()


def for_products(
    work: Callable[[_Task], None], tasks: Sequence[_Task], products: int, threads: Threads
) -> None:
    """Calls `work` on each task, from the first on. `products` counts the multiplications of all."""
    pending = iter(tasks)

    def drain(_: object = None) -> None:
        with np.errstate(all="ignore"):  # which each thread has for itself
            for task in pending:
                work(task)

    if not (tasks and _libraries()):
        drain()
        return
    with _SERIAL_BLAS.held():
        threads.for_rows(drain, len(tasks), products // (len(tasks) * _PRODUCTS_PER_STEP))
