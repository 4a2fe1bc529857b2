"""Graph attention's weights in Numba. The scores go into the result, and become it in place."""

import numpy as np

from isolayer.kernels.machinery.groups.cpu import group_of
from isolayer.kernels.machinery.numba_tools import compiled
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.segment_softmax import cpu as segment_softmax
from isolayer.spec.ir.values import Array


@compiled
def _score(a: Array, sources: Array, b: Array, targets: Array, slopes: Array, y: Array) -> None:
    """`slopes` has those left and right of 0, since a branch could not be predicted."""
    for edge in range(len(y)):
        source, target = group_of(sources[edge], len(a) - 1), group_of(targets[edge], len(b) - 1)
        for head in range(y.shape[1]):
            score = a[source, head] + b[target, head]
            y[edge, head] = score * slopes[np.uint64(score > 0)]


@compiled
def _of_first(
    tables: tuple[Array, Array],
    ends: tuple[Array, Array],
    ids: Array,
    y: Array,
    upstream: Array,
    totals: Array,
    slopes: Array,
    out: Array,
) -> None:
    """The gradient of the first table."""
    (a, b), (sources, targets) = tables, ends
    out[:] = 0
    for edge in range(len(y)):
        source, target = group_of(sources[edge], len(a) - 1), group_of(targets[edge], len(b) - 1)
        group = group_of(ids[edge], len(totals) - 1)
        if source < len(out) and group < len(totals) - 1:
            for head in range(y.shape[1]):
                share = y[edge, head] * (upstream[edge, head] - totals[group, head])
                is_positive = a[source, head] + b[target, head] > 0
                out[source, head] += share * slopes[np.uint64(is_positive)]


def _with_fill(table: Array, fill: float, like: Array) -> Array:
    """With a last row for the indices that are out of range."""
    return np.concatenate([table, np.full((1, table.shape[1]), fill)], dtype=like.dtype)


def run(
    a: Array,
    sources: Array,
    b: Array,
    targets: Array,
    ids: Array,
    y: Array,
    *,
    count: int,
    fill: float,
    slope: float,
    threads: Threads,
) -> None:
    a, b, slopes = _with_fill(a, fill, y), _with_fill(b, fill, y), np.array([slope, 1], y.dtype)
    threads.for_rows(lambda at: _score(a, sources[at], b, targets[at], slopes, y[at]), *y.shape)
    segment_softmax.run(y, ids, y, count=count, threads=threads)


def run_backward(*arrays: Array, count: int, fill: float, slope: float, threads: Threads) -> None:
    a, sources, b, targets, ids, y, upstream, of_a, of_b = arrays
    a, b, slopes = _with_fill(a, fill, y), _with_fill(b, fill, y), np.array([slope, 1], y.dtype)
    totals = segment_softmax.weighted_totals(y, upstream, ids, count)
    sides = [((a, b), (sources, targets), of_a), ((b, a), (targets, sources), of_b)]

    def work(at: slice) -> None:
        for tables, ends, out in sides[at]:
            _of_first(tables, ends, ids, y, upstream, totals, slopes, out)

    threads.for_rows(work, len(sides), y.size)
