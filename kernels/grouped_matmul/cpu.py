"""The grouped product on a CPU: a thread gathers rows of one group, and hands them to BLAS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isolayer.kernels.machinery.blas import for_products
from isolayer.kernels.machinery.groups.cpu import grouped
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

# A group of more rows than a piece is split, so that it cannot keep the other threads waiting.
_PIECES_PER_THREAD, _SHORTEST, _LONGEST = 2, 128, 1024


class _Piece(NamedTuple):
    group: int
    turn: int  # among its group's pieces
    rows: Array


def _pieces(starts: Array, order: Array, weights: Array, threads: Threads) -> list[_Piece]:
    """The longest come first, so that the threads end together."""
    share = len(order) // (_PIECES_PER_THREAD * threads.usable)
    # Backward, each piece may hold a matrix, which should take no more memory than its rows do.
    longest = min(max(share, _SHORTEST), max(_LONGEST, min(weights.shape[1:])))
    bounds, pieces = starts.tolist(), []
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

    for_products(multiply, _pieces(starts, order, weights, threads), x.size * y.shape[1], threads)
    y[order[starts[-1] :]] = np.nan


def run_backward(*arrays: Array, threads: Threads, needed: Sequence[bool]) -> None:
    x, weights, ids, upstream, of_x, of_weights = arrays
    x, upstream, of_x = _as_rows(ids, x, upstream, of_x)
    starts, order = grouped(ids.reshape(-1), len(weights))
    needs_x, needs_weights = needed
    later_terms: dict[tuple[int, int], Array] = {}

    def multiply(piece: _Piece) -> None:
        group, turn, rows = piece
        slopes = upstream.take(rows, 0)
        if needs_x:
            of_x[rows] = slopes @ weights[group].T
        if needs_weights and turn:
            later_terms[group, turn] = x.take(rows, 0).T @ slopes
        elif needs_weights:
            np.matmul(x.take(rows, 0).T, slopes, out=of_weights[group])

    products = sum(needed) * x.size * upstream.shape[1]
    for_products(multiply, _pieces(starts, order, weights, threads), products, threads)
    of_x[order[starts[-1] :]] = 0
    if needs_weights:
        of_weights[starts[1:] == starts[:-1]] = 0
        for group, turn in sorted(later_terms):
            of_weights[group] += later_terms[group, turn]
