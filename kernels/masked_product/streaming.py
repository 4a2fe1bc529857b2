"""The masked product for a few rows: one pass over the matrix, at the speed of memory."""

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


def multiply(x: Array, weight: Array, mask: Array, y: Array, threads: Threads) -> None:
    sums, n_in = np.zeros((_BANDS, *y.shape), f32), len(weight)

    def work(at: slice) -> None:
        for band in range(_BANDS)[at]:
            first, stop = (n_in * each // _BANDS for each in (band, band + 1))
            _multiply(x, weight, mask, first, stop, sums[band])

    threads.for_rows(work, _BANDS, weight.size // (4 * _BANDS))
    sums.sum(0, out=y)


@numba.njit(fastmath={"reassoc", "contract"})
def _dot(upstream: Array, weights: Array, flags: Array) -> Any:
    total = f32(0)
    for j in range(len(upstream)):
        weight = weights[j]
        total += upstream[j] * (weight if flags[j] else f32(0))
    return total


@compiled
def _of_x(weight: Array, mask: Array, upstream: Array, first: int, of_x: Array) -> None:
    for i in range(len(weight)):
        for row in range(len(upstream)):
            of_x[row, first + i] = _dot(upstream[row], weight[i], mask[i])


@compiled
def _of_weight(x: Array, mask: Array, upstream: Array, first: int, of_weight: Array) -> None:
    sums = np.empty(mask.shape[1], f32)
    for i in range(len(mask)):
        sums[:] = 0
        for row in range(len(x)):
            factor, terms = x[row, first + i], upstream[row]
            for j in range(len(sums)):
                sums[j] += factor * terms[j]
        flags, gradient = mask[i], of_weight[i]
        for j in range(len(sums)):
            total = sums[j]
            gradient[j] = total if flags[j] else f32(0)


def pull_back(
    x: Array,
    weight: Array,
    mask: Array,
    upstream: Array,
    of_x: Array | None,
    of_weight: Array | None,
    threads: Threads,
) -> None:
    def work(at: slice) -> None:
        if of_x is not None:
            _of_x(weight[at], mask[at], upstream, at.start, of_x)
        if of_weight is not None:
            _of_weight(x, mask[at], upstream, at.start, of_weight[at])

    threads.for_rows(work, len(weight), weight.shape[1] // 2)
