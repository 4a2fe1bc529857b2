"""The softmax of segments in Numba. The rows stream past a table with a row for each segment.

The table's spare last row takes the ids that are out of range.
"""

import numpy as np

from isolayer.kernels.machinery.groups.cpu import group_of
from isolayer.kernels.machinery.numba_tools import compiled
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array


@compiled
def _raise_peaks(x: Array, ids: Array, peaks: Array) -> None:
    for row in range(len(x)):
        group = group_of(ids[row], len(peaks) - 1)
        for column in range(x.shape[1]):
            peaks[group, column] = max(peaks[group, column], x[row, column])


@compiled
def _subtract(y: Array, ids: Array, peaks: Array) -> None:
    for row in range(len(y)):
        group = group_of(ids[row], len(peaks) - 1)
        for column in range(y.shape[1]):
            y[row, column] -= peaks[group, column]


@compiled
def _add_up(y: Array, factors: Array | None, ids: Array, totals: Array) -> None:
    for row in range(len(y)):
        group = group_of(ids[row], len(totals) - 1)
        for column in range(y.shape[1]):
            term = y[row, column]
            totals[group, column] += term if factors is None else term * factors[row, column]


@compiled
def _divide(y: Array, ids: Array, totals: Array) -> None:
    for row in range(len(y)):
        group = group_of(ids[row], len(totals) - 1)
        is_kept = group < len(totals) - 1
        for column in range(y.shape[1]):
            y[row, column] = y[row, column] / totals[group, column] if is_kept else 0


@compiled
def _of_x(y: Array, upstream: Array, ids: Array, totals: Array, of_x: Array) -> None:
    for row in range(len(y)):
        group = group_of(ids[row], len(totals) - 1)
        is_kept = group < len(totals) - 1
        for column in range(y.shape[1]):
            slope = y[row, column] * (upstream[row, column] - totals[group, column])
            of_x[row, column] = slope if is_kept else 0


def weighted_totals(y: Array, upstream: Array, ids: Array, count: int) -> Array:
    totals = np.zeros((count + 1, y.shape[1]), y.dtype)
    _add_up(y, upstream, ids, totals)
    return totals


def run(x: Array, ids: Array, y: Array, *, count: int, threads: Threads) -> None:
    """`x` may be `y` itself."""
    table = np.full((count + 1, x.shape[1]), -np.inf, y.dtype)
    _raise_peaks(x, ids, table)

    def exponentiate(at: slice) -> None:
        y[at] = x[at]
        _subtract(y[at], ids[at], table)
        with np.errstate(all="ignore"):  # which each thread has for itself
            np.exp(y[at], out=y[at])

    threads.for_rows(exponentiate, *x.shape)
    table[...] = 0
    _add_up(y, None, ids, table)
    threads.for_rows(lambda at: _divide(y[at], ids[at], table), *x.shape)


def run_backward(
    x: Array, ids: Array, y: Array, upstream: Array, of_x: Array, *, count: int, threads: Threads
) -> None:
    totals = weighted_totals(y, upstream, ids, count)
    threads.for_rows(lambda at: _of_x(y[at], upstream[at], ids[at], totals, of_x[at]), *x.shape)
