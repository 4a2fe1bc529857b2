"""Shares whole matrix products among a framework's threads.

OpenBLAS's own threads would fight the framework's for the cores, since both spin after their work.
"""

import ctypes
import importlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from isolayer.kernels.machinery.threads import Threads

_Task = TypeVar("_Task")
_OWN_THREADS = 1  # from `openblas_get_parallel`, where 2 is OpenMP's
# BLAS makes this many multiplications in the time of one of `for_rows`'s simple steps.
_PRODUCTS_PER_STEP = 32
_FEWEST_IN_A_TASK = 2**18  # with fewer, threads would mostly wait for the GIL


class _OneThread:
    """A context in which OpenBLAS stays on the calling thread.

    The setting is the whole process's, so the last caller to leave puts it back. threadpoolctl lets
    only one thread change it, and JAX and TensorFlow call from several.
    """

    def __init__(self, get: Callable[[], int], set: Callable[[int], object]) -> None:
        self.count, self._set = get, set
        self._lock, self._callers, self._before = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._before = self.count()
                self._set(1)
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._set(self._before)


def _find_openblas() -> _OneThread | None:
    """Among the libraries that NumPy's own module links to. Its wheels rename the functions."""
    try:
        numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, OSError):
        return None
    for prefix, suffix in itertools.product(("scipy_", ""), ("64_", "")):
        names = "get_parallel", "get_num_threads", "set_num_threads"
        found: Any = [getattr(numpy, f"{prefix}openblas_{x}{suffix}", None) for x in names]
        if all(found) and found[0]() == _OWN_THREADS:
            return _OneThread(*found[1:])
    return None


_ONE_THREAD = _find_openblas()


def for_products(
    work: Callable[[_Task], None], tasks: Sequence[_Task], products: int, threads: Threads
) -> None:
    """Calls `work` on each task, from the first on. `products` counts all multiplications.

    With another BLAS the tasks take turns, and each has that library's threads.
    """
    pending = iter(tasks)

    def drain(_: object = None) -> None:
        with np.errstate(all="ignore"):  # which each thread has for itself
            for task in pending:
                work(task)

    each = products // max(len(tasks), 1)
    if _ONE_THREAD is None or each < _FEWEST_IN_A_TASK:
        drain()
        return
    with _ONE_THREAD:
        threads.for_rows(drain, len(tasks), each // _PRODUCTS_PER_STEP)
