"""The cross entropy on a CPU: NumPy's BLAS makes a tile of logits, and Numba does the rest.

Rows whose label is no class are left out, so padding costs nothing.
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, exp_of_negative, f32, i32, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_ROWS, _CLASSES = 4096, 1024  # of a tile


@inlined
def _ordered(bits: Any) -> Any:
    """Between a float's bits and an int of the same rank, either way."""
    return i32(bits ^ i32(i32(bits >> i32(31)) & i32(0x7FFF_FFFF)))


@inlined
def _largest(row: Array, least: Any) -> Any:
    """LLVM vectorises a maximum of ints, but not of floats. A NaN shows in the sum anyway."""
    best = _ordered(f32(least).view(i32))
    for j in range(len(row)):
        best = max(best, _ordered(f32(row[j]).view(i32)))
    return i32(_ordered(best)).view(f32)


@numba.njit(fastmath={"reassoc"})
def _sum(row: Array) -> Any:
    total = f32(0)
    for j in range(len(row)):
        total += row[j]
    return total


@compiled
def _absorb(logits: Array, labels: Array, largest: Array, totals: Array, picked: Array) -> None:
    """Adds a tile to each row's running softmax. The labels count from the tile's first class."""
    for i in range(len(logits)):
        row = logits[i]
        if 0 <= labels[i] < len(row):
            picked[i] = row[labels[i]]
        top = _largest(row, largest[i])
        shift = f32(0) if top == -np.inf else top
        for j in range(len(row)):
            row[j] = exp_of_negative(row[j] - shift)
        totals[i] = totals[i] * np.exp(np.float64(largest[i]) - shift) + _sum(row)
        largest[i] = top


@compiled
def _to_gradients(logits: Array, labels: Array, normalizers: Array, upstream: Array) -> None:
    for i in range(len(logits)):
        row, top, rest, scale = logits[i], normalizers[i, 0], normalizers[i, 1], upstream[i]
        for j in range(len(row)):
            row[j] = scale * exp_of_negative(row[j] - top - rest)
        if 0 <= labels[i] < len(row):
            row[labels[i]] -= scale


def _row_blocks(labels: Array, classes: int) -> list[Array]:
    kept = np.flatnonzero((labels >= 0) & (labels < classes))
    return np.array_split(kept, -(-len(kept) // _ROWS)) if len(kept) else []


def _tiles(x: Array, weight: Array) -> Iterator[tuple[slice, Array]]:
    """Some classes and their logits, each time in the same memory."""
    memory = np.empty(len(x) * min(_CLASSES, weight.shape[1]), f32)
    for first in range(0, weight.shape[1], _CLASSES):
        part = weight[:, (columns := slice(first, first + _CLASSES))]
        logits = memory[: len(x) * part.shape[1]].reshape(len(x), -1)
        yield columns, np.matmul(x, part, out=logits)


def _by_rows(function: Any, logits: Array, *others: Array, threads: Threads) -> None:
    """OpenMP's threads would spin afterwards, and halve the speed of BLAS's own."""
    pool = threads._replace(in_openmp=False)
    pool.for_rows(lambda at: function(logits[at], *(x[at] for x in others)), *logits.shape)


def run(
    x: Array, weight: Array, labels: Array, losses: Array, normalizers: Array, *, threads: Threads
) -> None:
    x, labels = x.reshape(labels.size, len(weight)), labels.reshape(-1)
    losses, normalizers = losses.reshape(-1), normalizers.reshape(-1, 2)
    losses[...], normalizers[...] = np.nan, 0
    for rows in _row_blocks(labels, weight.shape[1]):
        own, totals = labels[rows].astype(np.int64), np.zeros(len(rows))
        largest, picked = np.full((2, len(rows)), -np.inf, f32)
        for columns, logits in _tiles(x[rows], weight):
            _by_rows(_absorb, logits, own - columns.start, largest, totals, picked, threads=threads)
        rest = np.log(totals)
        losses[rows], normalizers[rows] = rest - (picked - largest), np.stack([largest, rest], 1)


def run_backward(x: Array, weight: Array, labels: Array, *others: Array, threads: Threads) -> None:
    normalizers, upstream, of_x, of_weight = others
    x, of_x = (each.reshape(labels.size, len(weight)) for each in (x, of_x))
    labels, upstream = labels.reshape(-1), upstream.reshape(-1)
    blocks = _row_blocks(labels, weight.shape[1])
    of_x[...] = 0
    if not blocks:
        of_weight[...] = 0
    for rows in blocks:
        inputs, own = x[rows], labels[rows].astype(np.int64)
        given = normalizers.reshape(-1, 2)[rows], upstream[rows]
        total, term = np.zeros_like(inputs), np.empty_like(inputs)
        for columns, tile in _tiles(inputs, weight):
            _by_rows(_to_gradients, tile, own - columns.start, *given, threads=threads)
            total += np.matmul(tile, weight[:, columns].T, out=term)
            if rows is blocks[0]:
                np.matmul(inputs.T, tile, out=of_weight[:, columns])
            else:
                of_weight[:, columns] += inputs.T @ tile
        of_x[rows] = total
