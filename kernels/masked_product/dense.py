"""The masked product by BLAS, a panel of the matrix at a time, for a mask that keeps much."""

import numpy as np

from isolayer.kernels.machinery.blas import for_products
from isolayer.kernels.machinery.numba_tools import compiled, f32
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_NARROWEST, _WIDEST = 64, 512  # BLAS packs the other operand again for each panel


@compiled
def _copy_kept(weight: Array, mask: Array, first: int, panel: Array) -> None:
    """From the column `first` on."""
    for i in range(len(panel)):
        weights, flags, kept = weight[i, first:], mask[i, first:], panel[i]
        for j in range(len(kept)):
            value = weights[j]  # read in any case, or LLVM would use slow masked loads
            kept[j] = value if flags[j] else f32(0)


def _panel(weight: Array, mask: Array, columns: slice = slice(0, None)) -> Array:
    panel = np.empty(weight[:, columns].shape, f32)
    _copy_kept(weight, mask, columns.start, panel)
    return panel


def _panels(width: int, threads: Threads) -> list[slice]:
    count = threads.usable * -(-width // (threads.usable * _WIDEST))
    step = _NARROWEST * -(-width // (count * _NARROWEST))
    return [slice(first, first + step) for first in range(0, width, step)]


def multiply(x: Array, weight: Array, mask: Array, y: Array, threads: Threads) -> None:
    def work(columns: slice) -> None:
        np.matmul(x, _panel(weight, mask, columns), out=y[:, columns])

    for_products(work, _panels(weight.shape[1], threads), len(x) * weight.size, threads)


def pull_back(
    x: Array,
    weight: Array,
    mask: Array,
    upstream: Array,
    of_x: Array | None,
    of_weight: Array | None,
    threads: Threads,
) -> None:
    def work(rows: slice) -> None:
        if of_x is not None:
            np.matmul(upstream, _panel(weight[rows], mask[rows]).T, out=of_x[:, rows])
        if of_weight is not None:
            _copy_kept(x[:, rows].T @ upstream, mask[rows], 0, of_weight[rows])

    for_products(work, _panels(len(weight), threads), 2 * len(x) * weight.size, threads)
