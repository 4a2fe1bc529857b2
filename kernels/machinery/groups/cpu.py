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


@compiled
def _ascends(ids: Array, count: int) -> bool:
    falls, later = 0, ids[1:]
    for at in range(len(later)):
        falls += later[at] < ids[at]
    return not falls and ids[0] >= 0 and ids[-1] < count


def grouped(ids: Array, count: int) -> tuple[Array, Array]:
    """`starts` and `order`, for a vector of ids."""
    dtype = np.uint32 if len(ids) < 2**32 else np.uint64
    if len(ids) > 16 * count and _ascends(ids, count):  # as the rows of `np.nonzero` do
        return ids.searchsorted(np.arange(count + 1, dtype=ids.dtype)), np.arange(
            len(ids), dtype=dtype
        )
    starts, order = np.zeros(count + 1, np.int64), np.empty(len(ids), dtype)
    _sort(ids, starts, order)
    return starts, order
