"""The product with a list of connections, in Numba. Each call sorts them, so nothing goes stale."""

from collections.abc import Callable, Sequence

import numpy as np

from isolayer.kernels.machinery.groups.cpu import group_of, grouped
from isolayer.kernels.machinery.numba_tools import compiled
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.sparse_matmul import tiles
from isolayer.kernels.sparse_matmul.tiles import Connections
from isolayer.spec.ir.values import Array

_FEW_ROWS = 4  # which take less time one by one than the sort does


@compiled
def _multiply_rows(x: Array, values: Array, sources: Array, targets: Array, y: Array) -> None:
    n_in, n_out = np.uint64(x.shape[1]), np.uint64(y.shape[1])
    y[:] = 0
    for at in range(len(values)):
        source, target = group_of(sources[at], x.shape[1]), group_of(targets[at], y.shape[1])
        if source < n_in and target < n_out:
            for row in range(len(x)):
                y[row, target] += values[at] * x[row, source]


@compiled
def _of_values(x: Array, upstream: Array, rows: Array, columns: Array, of_values: Array) -> None:
    n_in, n_out = np.uint64(x.shape[1]), np.uint64(upstream.shape[1])
    for at in range(len(of_values)):
        source, target = group_of(rows[at], x.shape[1]), group_of(columns[at], upstream.shape[1])
        total = x.dtype.type(0)
        if source < n_in and target < n_out:
            for row in range(len(x)):
                total += x[row, source] * upstream[row, target]
        of_values[at] = total


@compiled
def _gather(order: Array, ids: Array, count: int, values: Array, others: Array, own: Array) -> None:
    for at in range(len(order)):
        others[at] = group_of(ids[order[at]], count)
        own[at] = values[order[at]] if others[at] < count else 0


@compiled
def _scatter(order: Array, others: Array, count: int, gradient: Array, of_values: Array) -> None:
    for at in range(len(order)):
        of_values[order[at]] = gradient[at] if others[at] < count else 0


def _in_groups(
    work: Callable[[Connections, Array], None],
    values: Array,
    own: tuple[Array, int],
    other: tuple[Array, int],
    rows: int,
    threads: Threads,
) -> Array:
    """Each end is its ids and their count. It returns the places whose own id is out of range."""
    starts, order = grouped(*own)

    def piece(first: int, stop: int) -> None:
        places = order[starts[first] : starts[stop]]
        others = np.empty(len(places), np.uint32 if other[1] < 2**32 else np.uint64)
        found = np.empty(len(places), values.dtype)
        _gather(places, *other, values, others, found)
        work(Connections(first, starts[first : stop + 1] - starts[first], others, found), places)

    tiles.in_pieces(piece, starts, 8, rows, threads)
    return order[starts[-1] :]


def run(
    x: Array, values: Array, rows: Array, columns: Array, y: Array, *, threads: Threads
) -> None:
    x, y = (each.reshape(-1, each.shape[-1]) for each in (x, y))
    if len(x) <= _FEW_ROWS:
        _multiply_rows(x, values, rows, columns, y)
        return
    inputs = tiles.tiled(x, threads)

    def work(by_output: Connections, places: Array) -> None:
        tiles.multiply(inputs, by_output, y)

    _in_groups(work, values, (columns, y.shape[1]), (rows, x.shape[1]), len(x), threads)


def run_backward(*arrays: Array, threads: Threads, needed: Sequence[bool]) -> None:
    x, values, rows, columns, upstream, of_x, of_values = arrays
    x, upstream, of_x = (each.reshape(-1, each.shape[-1]) for each in (x, upstream, of_x))
    needs_x, needs_values = needed
    if len(x) <= _FEW_ROWS:
        if needs_x:
            _multiply_rows(upstream, values, columns, rows, of_x)
        if needs_values:
            _of_values(x, upstream, rows, columns, of_values)
        return
    cotangents, n_out = tiles.tiled(upstream, threads), upstream.shape[1]

    def work(by_input: Connections, places: Array) -> None:
        if needs_values:
            gradient = tiles.pull_back(cotangents, by_input, x, of_x if needs_x else of_x[:0])
            _scatter(places, by_input.others, n_out, gradient, of_values)
        else:
            tiles.multiply(cotangents, by_input, of_x)

    dropped = _in_groups(work, values, (rows, x.shape[1]), (columns, n_out), len(x), threads)
    of_values[dropped] = 0
