"""Products with a list of connections, for many rows. The masked product uses them too.

A tile holds 32 rows of the batch, transposed. So a connection costs one multiply-add of vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from isolayer.kernels.machinery import lanes
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.lanes import LANES
from isolayer.kernels.machinery.memory import aligned_empty
from isolayer.kernels.machinery.numba_tools import compiled, inlined, prefetch, transpose, u64
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_AHEAD = 16  # connections, whose features are fetched early
_CACHED = 4096  # features of a tile, up to which that only adds work
_BLOCK = 64  # features that are transposed together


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
    # Eight rows at a time. Rows that lie a power of two apart evict each other from the cache.
    for lane in range(0, min(LANES, len(y) - tile * LANES), 8):
        rows = y[tile * LANES + lane :, first:]
        _transposed(block[:, lane:], rows, len(block), min(8, len(rows)))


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


def in_pieces(
    work: Callable[[int, int], None], starts: Array, fixed: int, rows: int, threads: Threads
) -> None:
    """Calls `work(first, stop)` on just one run of groups a thread: each reads every tile.

    A group costs as much as its own connections and `fixed` more, for each of the `rows`.
    """
    count, costs = threads.usable, starts + fixed * np.arange(len(starts))
    total = int(costs[-1])
    borders = costs.searchsorted([total * at // count for at in range(count + 1)]).tolist()

    def pieces(at: slice) -> None:
        if (first := borders[at.start]) < (stop := borders[min(at.stop, count)]):
            work(first, stop)

    threads.for_rows(pieces, count, total * (4 + rows // 8) // count)


@inlined
def _fetch_early(tile: Array, feature: int) -> None:
    size = LANES * tile.itemsize
    for line in range(0, size, 64):
        prefetch(np.int64(tile.ctypes.data) + np.int64(feature) * size + line)


@compiled
def multiply(tiles: Array, connections: Connections, y: Array) -> None:
    """Fills their own features' columns of `y`, from the tiles of the other ends."""
    first, starts, others, values = connections
    count, sums = len(starts) - 1, np.empty((_BLOCK, LANES), y.dtype)
    for tile in range(len(tiles)):
        x, is_wide = tiles[tile], tiles.shape[1] > _CACHED
        for start in range(0, count, _BLOCK):
            block = min(_BLOCK, count - start)
            for own in range(block):
                total = lanes.zeros(y)
                for at in range(u64(starts[start + own]), u64(starts[start + own + 1])):
                    if is_wide:
                        _fetch_early(x, others[min(at + u64(_AHEAD), u64(len(others) - 1))])
                    total = lanes.added(total, values[at], lanes.load(x, others[at]))
                lanes.store(sums, own, total)
            _from_tile(sums[:block], tile, first + start, y)


@inlined
def _step(upstream: Array, other: int, value: Any, given: Any, total: Any) -> tuple[Any, Any]:
    cotangent = lanes.load(upstream, other)
    return lanes.added(total, value, cotangent), lanes.partial_dot(given, cotangent)


@compiled
def pull_back(tiles: Array, by_input: Connections, x: Array, of_x: Array) -> Array:
    """Fills those inputs' part of `of_x`, unless that is empty, and returns the values' gradient.

    Both come from one reading of the upstream gradient's tiles, which is what takes the time.
    """
    first, starts, others, values = by_input
    count, inputs = len(starts) - 1, np.empty((_BLOCK, LANES), x.dtype)
    sums, of_values = np.empty_like(inputs), np.zeros(len(values), x.dtype)
    for tile in range(len(tiles)):
        upstream, is_wide = tiles[tile], tiles.shape[1] > _CACHED
        for start in range(0, count, _BLOCK):
            block = min(_BLOCK, count - start)
            _to_tile(x, tile, first + start, inputs[:block])
            for own in range(block):
                total, given = lanes.zeros(x), lanes.load(inputs, own)
                at, end = u64(starts[start + own]), u64(starts[start + own + 1])
                while at + u64(4) <= end:
                    if is_wide:
                        ahead = min(at + u64(_AHEAD), u64(len(others) - 4))
                        for each in range(4):
                            _fetch_early(upstream, others[ahead + u64(each)])
                    i, j, k = at + u64(1), at + u64(2), at + u64(3)
                    total, a = _step(upstream, others[at], values[at], given, total)
                    total, b = _step(upstream, others[i], values[i], given, total)
                    total, c = _step(upstream, others[j], values[j], given, total)
                    total, d = _step(upstream, others[k], values[k], given, total)
                    lanes.add_sums(of_values, at, (a, b, c, d))
                    at += u64(4)
                for rest in range(at, end):
                    total, a = _step(upstream, others[rest], values[rest], given, total)
                    lanes.add_sums(of_values, rest, (a,))
                lanes.store(sums, own, total)
            if len(of_x):
                _from_tile(sums[:block], tile, first + start, of_x)
    return of_values
