"""The grouped product on a CPU: a thread gathers rows of one group, and hands them to BLAS."""

from typing import NamedTuple

import numpy as np

from isolayer.kernels.machinery.blas import for_products
from isolayer.kernels.machinery.groups.cpu import grouped
from isolayer.kernels.machinery.threads import Threads, available_threads
from isolayer.spec.ir.values import Array

# A group of more rows than a piece is split, so that it cannot keep the other threads waiting.
_PIECES_PER_THREAD, _SHORTEST, _LONGEST = 2, 128, 4096


class _Piece(NamedTuple):
    group: int
    turn: int  # among its group's pieces
    rows: Array


def _pieces(starts: Array, order: Array, threads: Threads) -> list[_Piece]:
    """The longest come first, so that the threads end together."""
    share = len(order) // (_PIECES_PER_THREAD * (threads.most or available_threads()))
    longest, bounds, pieces = min(max(share, _SHORTEST), _LONGEST), starts.tolist(), []
    for group in np.flatnonzero(starts[1:] > starts[:-1]).tolist():
        first, end = bounds[group], bounds[group + 1]
        turns = -(-(end - first) // longest)
        step = -(-(end - first) // turns)
        for turn, start in enumerate(range(first, end, step)):
            pieces.append(_Piece(group, turn, order[start : min(start + step, end)]))
    return sorted(pieces, key=lambda piece: -len(piece.rows))


def _as_rows(ids: Array, *arrays: Array) -> list[Array]:
    return [each.reshape(ids.size, each.shape[-1]) for each in arrays]


def run(x: Array, weights: Array, ids: Array, y: Array, *, threads: Threads) -> None:
    x, y = _as_rows(ids, x, y)
    starts, order = grouped(ids.reshape(-1), len(weights))

    def multiply(piece: _Piece) -> None:
        y[piece.rows] = x.take(piece.rows, 0) @ weights[piece.group]

    for_products(multiply, _pieces(starts, order, threads), x.size * y.shape[1], threads)
    y[order[starts[-1] :]] = np.nan


def run_backward(x: Array, weights: Array, ids: Array, *others: Array, threads: Threads) -> None:
    upstream, of_x, of_weights = others
    x, upstream, of_x = _as_rows(ids, x, upstream, of_x)
    starts, order = grouped(ids.reshape(-1), len(weights))
    later_terms: dict[tuple[int, int], Array] = {}

    def multiply(piece: _Piece) -> None:
        group, turn, rows = piece
        inputs, slopes = x.take(rows, 0), upstream.take(rows, 0)
        of_x[rows] = slopes @ weights[group].T
        if turn:
            later_terms[group, turn] = inputs.T @ slopes
        else:
            np.matmul(inputs.T, slopes, out=of_weights[group])

    products = 2 * x.size * upstream.shape[1]
    for_products(multiply, _pieces(starts, order, threads), products, threads)
    for group, turn in sorted(later_terms):
        of_weights[group] += later_terms[group, turn]
    of_weights[starts[1:] == starts[:-1]] = 0
    of_x[order[starts[-1] :]] = 0
