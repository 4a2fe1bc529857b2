"""Products with a list of connections, for many rows. The masked product uses them too.

A tile holds 32 rows of the batch, transposed. So a connection costs one multiply-add of vectors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isolayer.kernels.machinery import lanes
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.lanes import LANES
from isolayer.kernels.machinery.memory import aligned_empty
from isolayer.kernels.machinery.numba_tools import compiled, inlined, transpose
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_BLOCK = 64  # features that are transposed together
_PIECES_PER_THREAD = 2  # each reads every tile anew


class Connections(NamedTuple):
    """Those of the features from `first` on. One feature's lie between two of the `starts`."""

    first: int
    starts: Array
    others: Array  # the feature at the other end
    values: Array


@inlined
def _transposed(source: Array, target: Array, rows: int, columns: int) -> None:
    if source.itemsize == 4:
        transpose(source, target, rows, columns)
    else:
        for row in range(rows):
            for column in range(columns):
                target[column, row] = source[row, column]


@inlined
def _to_tile(x: Array, tile: int, first: int, block: Array) -> None:
    rows = min(LANES, len(x) - tile * LANES)
    if rows < LANES:
        block[:] = 0
    _transposed(x[tile * LANES :, first:], block, rows, len(block))


@inlined
def _from_tile(block: Array, tile: int, first: int, y: Array) -> None:
    _transposed(block, y[tile * LANES :, first:], len(block), min(LANES, len(y) - tile * LANES))


@compiled
def _fill_tiles(x: Array, tiles: Array, start: int, stop: int) -> None:
    width = x.shape[1]
    blocks = -(-width // _BLOCK)
    for at in range(start, min(stop, blocks * len(tiles))):
        tile, first = at // blocks, at % blocks * _BLOCK
        _to_tile(x, tile, first, tiles[tile, first : min(first + _BLOCK, width)])


def tiled(x: Array, threads: Threads) -> Array:
    """With one more feature, which is 0, for connections that are out of range."""
    count, width = -(-len(x) // LANES), x.shape[1]
    tiles = aligned_empty(Layout((count, width + 1, LANES), x.dtype.str))
    tiles[:, -1] = 0
    blocks = count * -(-width // _BLOCK)
    threads.for_rows(lambda at: _fill_tiles(x, tiles, at.start, at.stop), blocks, _BLOCK * LANES)
    return tiles


def in_pieces(work: Callable[[int, int], None], ends: Array, steps: int, threads: Threads) -> None:
    """Calls `work(first, stop)` on runs of equal cost. `ends` is the running sum of the costs."""
    count = threads.usable * _PIECES_PER_THREAD
    borders = [0, *np.searchsorted(ends, ends[-1] * np.arange(1, count) // count), len(ends)]

    def pieces(at: slice) -> None:
        if (first := borders[at.start]) < (stop := borders[min(at.stop, count)]):
            work(int(first), int(stop))

    threads.for_rows(pieces, count, int(ends[-1]) * steps // count)


@compiled
def _multiply(
    tiles: Array, first: int, starts: Array, others: Array, values: Array, y: Array
) -> None:
    count, sums = len(starts) - 1, np.empty((_BLOCK, LANES), y.dtype)
    for tile in range(len(tiles)):
        x = tiles[tile]
        for start in range(0, count, _BLOCK):
            block = min(_BLOCK, count - start)
            for own in range(block):
                total = lanes.zeros(y)
                for at in range(np.uint64(starts[start + own]), np.uint64(starts[start + own + 1])):
                    total = lanes.added(total, values[at], lanes.load(x, others[at]))
                lanes.store(sums, own, total)
            _from_tile(sums[:block], tile, first + start, y)


def multiply(tiles: Array, connections: Connections, y: Array) -> None:
    """Fills their own features' columns of `y`, from the tiles of the other ends."""
    _multiply(tiles, *connections, y)


@compiled
def _correlate(
    tiles: Array, first: int, starts: Array, others: Array, x: Array, sums: Array
) -> None:
    count, inputs = len(starts) - 1, np.empty((_BLOCK, LANES), x.dtype)
    for tile in range(len(tiles)):
        upstream = tiles[tile]
        for start in range(0, count, _BLOCK):
            block = min(_BLOCK, count - start)
            _to_tile(x, tile, first + start, inputs[:block])
            for own in range(block):
                given = lanes.load(inputs, own)
                for at in range(np.uint64(starts[start + own]), np.uint64(starts[start + own + 1])):
                    sums[at] += lanes.dot(given, lanes.load(upstream, others[at]))


def gradient_of_values(upstream: Array, by_input: Connections, x: Array) -> Array:
    """From the upstream gradient's tiles."""
    sums = np.zeros_like(by_input.values)
    _correlate(upstream, by_input.first, by_input.starts, by_input.others, x, sums)
    return sums
