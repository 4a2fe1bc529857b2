"""The masked product for a few rows: one pass over the matrix, at the speed of memory."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, f32, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_BANDS = 16  # of the matrix's rows. Each has its own sums, whatever the number of threads.


@inlined
def _add(total: Array, factor: Any, weights: Array, flags: Array) -> None:
    for j in range(len(total)):
        weight = weights[j]  # read in any case, or LLVM would use slow masked loads
        total[j] += factor * (weight if flags[j] else f32(0))


@compiled
def _multiply(x: Array, weight: Array, mask: Array, first: int, stop: int, sums: Array) -> None:
    for i in range(first, stop):
        for row in range(len(x)):
            _add(sums[row], x[row, i], weight[i], mask[i])


def _by_bands(x: Array, weight: Array, mask: Array, y: Array, threads: Threads) -> None:
    sums, n_in = np.zeros((_BANDS, *y.shape), f32), len(weight)

    def work(at: slice) -> None:
        for band in range(_BANDS)[at]:
            first, stop = (n_in * each // _BANDS for each in (band, band + 1))
            _multiply(x, weight, mask, first, stop, sums[band])

    threads.for_rows(work, _BANDS, weight.size // (4 * _BANDS))
    sums.sum(0, out=y)


@numba.njit(fastmath={"reassoc", "contract"})
def _dot(x: Array, weights: Array, flags: Array) -> Any:
    total = f32(0)
    for j in range(len(x)):
        weight = weights[j]
        total += x[j] * (weight if flags[j] else f32(0))
    return total


@compiled
def _multiply_transposed(x: Array, weight: Array, mask: Array, first: int, y: Array) -> None:
    for i in range(len(weight)):
        for row in range(len(x)):
            y[row, first + i] = _dot(x[row], weight[i], mask[i])


def multiply(
    x: Array,
    weight: Array,
    mask: Array,
    y: Array,
    transposed: bool,
    finish: Callable[[slice], None],
    threads: Threads,
) -> None:
    def work(at: slice) -> None:
        _multiply_transposed(x, weight[at], mask[at], at.start, y)

    if transposed:
        threads.for_rows(work, len(weight), weight.shape[1] // 4)
    else:
        _by_bands(x, weight, mask, y, threads)
    finish(slice(0, y.shape[1]))


@compiled
def _correlate(left: Array, right: Array, mask: Array, first: int, out: Array) -> None:
    sums = np.empty(mask.shape[1], f32)
    for i in range(len(mask)):
        sums[:] = 0
        for row in range(len(left)):
            factor, terms = left[row, first + i], right[row]
            for j in range(len(sums)):
                sums[j] += factor * terms[j]
        flags, kept = mask[i], out[i]
        for j in range(len(sums)):
            total = sums[j]
            kept[j] = total if flags[j] else f32(0)


def correlate(left: Array, right: Array, mask: Array, out: Array, threads: Threads) -> None:
    """`where(mask, left.T @ right, 0)`."""
    threads.for_rows(
        lambda at: _correlate(left, right, mask[at], at.start, out[at]),
        len(mask),
        out.shape[1] // 4,
    )
