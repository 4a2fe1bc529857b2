"""The masked product by BLAS, a panel of the matrix at a time, for a mask that keeps much."""

from collections.abc import Callable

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


def multiply(
    x: Array,
    weight: Array,
    mask: Array,
    y: Array,
    transposed: bool,
    finish: Callable[[slice], None],
    threads: Threads,
) -> None:
    def work(own: slice) -> None:
        panel = _panel(weight[own], mask[own]).T if transposed else _panel(weight, mask, own)
        np.matmul(x, panel, out=y[:, own])
        finish(own)

    for_products(work, _panels(y.shape[1], threads), len(x) * weight.size, threads)


def correlate(left: Array, right: Array, mask: Array, out: Array, threads: Threads) -> None:
    """`where(mask, left.T @ right, 0)`."""

    def work(rows: slice) -> None:
        _copy_kept(left[:, rows].T @ right, mask[rows], 0, out[rows])

    for_products(work, _panels(len(mask), threads), len(left) * mask.size, threads)
