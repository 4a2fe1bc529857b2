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


@compiled
def _clear_dropped(values: Array, flags: Array) -> None:
    bits = values.view(np.int32)
    for at in range(len(bits)):
        bits[at] &= -np.int32(flags[at])  # a choice would become a slow masked store


def _panel(weight: Array, mask: Array, columns: slice = slice(0, None)) -> Array:
    panel = np.empty(weight[:, columns].shape, f32)
    _copy_kept(weight, mask, columns.start, panel)
    return panel


def _panels(width: int, rows: int, threads: Threads) -> list[slice]:
    widest = min(max(4 * rows, 2 * _NARROWEST), _WIDEST)
    count = threads.usable * -(-width // (threads.usable * widest))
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

    for_products(work, _panels(y.shape[1], len(x), threads), len(x) * weight.size, threads)


def correlate(left: Array, right: Array, mask: Array, out: Array, threads: Threads) -> None:
    """`where(mask, left.T @ right, 0)`."""

    def work(rows: slice) -> None:
        _clear_dropped(np.matmul(left[:, rows].T, right, out=out[rows]).ravel(), mask[rows].ravel())

    for_products(work, _panels(len(mask), len(left), threads), len(left) * mask.size, threads)
