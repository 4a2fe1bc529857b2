"""The masked product by its kept weights alone. Each thread lists those of its own features."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from isolayer.kernels.machinery.numba_tools import compiled, f32, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.sparse_matmul import tiles
from isolayer.kernels.sparse_matmul.tiles import Connections
from isolayer.spec.ir.values import Array

_WORD = 64


def packed(mask: Array) -> Array:
    """A private copy, so that another thread's write cannot put a count wrong."""
    flags = np.packbits(mask, 1, "little")
    if spare := -flags.shape[1] % 8:
        flags = np.pad(flags, [(0, 0), (0, spare)])
    return flags.view("<u8")


def count(bits: Array) -> int:
    return int(np.bitwise_count(bits).sum())


@compiled
def _list(bits: Array, top: int, left: int, rows: Array, columns: Array) -> None:
    """The place of each bit that is set, row by row."""
    at = np.uint64(0)
    for row in range(len(bits)):
        for word in range(bits.shape[1]):
            flags = bits[row, word]
            while flags:
                rows[at], columns[at] = top + row, left + word * _WORD + trailing_zeros(flags)
                flags &= flags - np.uint64(1)
                at += np.uint64(1)


def _kept(bits: Array, top: int, left: int) -> Array:
    places = np.empty((2, count(bits)), np.uint32)
    _list(np.ascontiguousarray(bits), top, left, *places)
    return places


@compiled
def _by_column(
    weight: Array, rows: Array, columns: Array, first: int, count: int
) -> tuple[int, Array, Array, Array]:
    ends = np.zeros(count + 2, np.uint64)
    for column in columns:
        ends[np.uint64(column - first + 2)] += np.uint64(1)
    ends, others, values = np.cumsum(ends), np.empty_like(rows), np.empty(len(rows), f32)
    for at in range(len(rows)):
        own = np.uint64(columns[at] - first + 1)
        others[ends[own]], values[ends[own]] = rows[at], weight[rows[at], columns[at]]
        ends[own] += np.uint64(1)
    return first, ends[:-1].view(np.int64), others, values


def multiply(x: Array, weight: Array, bits: Array, y: Array, threads: Threads) -> None:
    inputs = tiles.tiled(x, threads)

    def work(first: int, stop: int) -> None:
        left, right = first * _WORD, min(stop * _WORD, weight.shape[1])
        rows, columns = _kept(bits[:, first:stop], 0, left)
        tiles.multiply(
            inputs, Connections(*_by_column(weight, rows, columns, left, right - left)), y
        )

    costs = np.bitwise_count(bits).sum(0, np.int64) + 4 * _WORD
    tiles.in_pieces(work, np.cumsum(costs), 4 + len(x) // 8, threads)


@compiled
def _read(weight: Array, rows: Array, columns: Array, values: Array) -> None:
    for at in range(len(values)):
        values[at] = weight[rows[at], columns[at]]


@compiled
def _spread(first: int, starts: Array, columns: Array, values: Array, matrix: Array) -> None:
    for own in range(len(starts) - 1):
        row = matrix[first + own]
        for j in range(len(row)):
            row[j] = 0
        for at in range(np.uint64(starts[own]), np.uint64(starts[own + 1])):
            row[columns[at]] = values[at]


def pull_back(
    x: Array,
    weight: Array,
    bits: Array,
    upstream: Array,
    of_x: Array | None,
    of_weight: Array | None,
    threads: Threads,
) -> None:
    cotangents = tiles.tiled(upstream, threads)
    starts = np.cumulative_sum(np.bitwise_count(bits).sum(1, np.int64), include_initial=True)

    def work(first: int, stop: int) -> None:
        rows, columns = _kept(bits[first:stop], first, 0)
        own = starts[first : stop + 1] - starts[first]
        by_input = Connections(first, own, columns, np.empty(len(rows), f32))
        if of_x is not None:
            _read(weight, rows, columns, by_input.values)
            tiles.multiply(cotangents, by_input, of_x)
        if of_weight is not None:
            _spread(
                first, own, columns, tiles.gradient_of_values(cotangents, by_input, x), of_weight
            )

    ends = starts[1:] + (4 + bits.shape[1] // 4) * np.arange(len(bits))
    tiles.in_pieces(work, ends, 4 + len(x) // 4, threads)
