"""A counting sort in Numba."""

import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, inlined
from isolayer.spec.ir.values import Array


@inlined
def group_of(index: int, count: int) -> np.uint64:
    """From 0 up, and `count` if it is out of range. Numba checks the sign of any signed index."""
    return min(np.uint64(index + count if index < 0 else index), np.uint64(count))


@compiled
def _sort(ids: Array, starts: Array, order: Array) -> None:
    count = len(starts) - 1
    for at in range(len(ids)):
        starts[group_of(ids[at], count)] += 1
    for group in range(count):
        starts[group + 1] += starts[group]
    for at in range(len(ids) - 1, -1, -1):
        group = group_of(ids[at], count)
        starts[group] -= 1
        order[np.uint64(starts[group])] = at


def grouped(ids: Array, count: int) -> tuple[Array, Array]:
    """`starts` and `order`, for a vector of ids."""
    starts = np.zeros(count + 1, np.int64)
    order = np.empty(len(ids), np.uint32 if len(ids) < 2**32 else np.uint64)
    _sort(ids, starts, order)
    return starts, order
