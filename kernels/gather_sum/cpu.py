"""Gather, scale and sum in Numba.

Each thread owns a range of the sums, and picks its edges out of the whole list. Sorting them first
would take longer, and would turn the reads of the sources and weights from streams into jumps.
"""

import math
from collections.abc import Sequence

import numpy as np

from isolayer.kernels.gather_sum.runs import add_scaled, dot
from isolayer.kernels.machinery.groups.cpu import group_of
from isolayer.kernels.machinery.host import read_only
from isolayer.kernels.machinery.numba_tools import compiled, inlined, prefetch, u64
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_BATCH = 1024  # edges that are picked from at once
_AHEAD = 8  # edges whose rows are on their way from memory
_LINE, _MOST_PREFETCHED = 64, 512  # bytes; along a longer row the processor follows by itself
_SAMPLE = 1024  # ids, from which the threads' ranges are chosen
_STEPS_PER_THREAD, _STEPS_PER_EDGE = 1 << 20, 16
_USUAL_HEAD = 8  # features


@inlined
def _address(rows: Array, index: int, missing: int) -> int:
    """Of that row, or else `missing`."""
    row = np.int64(group_of(index, len(rows)))
    own = np.int64(rows.ctypes.data) + row * rows.shape[1] * rows.itemsize
    return own if row < len(rows) else missing


@inlined
def _prefetch_row(address: int, size: int) -> None:
    for offset in range(0, min(size, _MOST_PREFETCHED), _LINE):
        prefetch(address + offset)


@inlined
def _add_heads(target: int, source: int, width: int, weights: Array, edge: int) -> None:
    for head in range(weights.shape[1]):
        offset = head * width * weights.itemsize
        add_scaled(target + offset, source + offset, width, weights[u64(edge), head])


@inlined
def _dot_heads(a: int, b: int, width: int, out: Array, edge: int) -> None:
    for head in range(out.shape[1]):
        offset = head * width * out.itemsize
        out[u64(edge), head] = dot(a + offset, b + offset, width, out.dtype.type(0))


@compiled
def _sum(
    x: Array, sources: Array, ids: Array, weights: Array, fill: Array, out: Array, own: Array
) -> None:
    """For the rows from `own[0]` up to `own[1]`. With no weights, each is 1.

    `fill` is the row that a source out of range reads. If that is empty, such an edge is dropped.
    """
    first, end, heads = own[0], own[1], weights.shape[1]
    width, size, one = x.shape[1] // heads, x.shape[1] * x.itemsize, out.dtype.type(1)
    missing = np.int64(fill.ctypes.data) if len(fill) else 0
    out[first:end] = 0
    edges, reads, writes = np.empty((3, _BATCH), np.int64)
    for start in range(0, len(ids), _BATCH):
        found = 0
        for edge in range(start, min(start + _BATCH, len(ids))):
            edges[u64(found)] = edge  # with no branch, which could not be predicted
            found += group_of(ids[u64(edge)], len(out)) - u64(first) < u64(end - first)
        for at in range(found):
            reads[at] = _address(x, sources[u64(edges[at])], missing)
            writes[at] = _address(out, ids[u64(edges[at])], 0)
        for at in range(found):
            ahead = u64(min(at + _AHEAD, found - 1))
            _prefetch_row(reads[ahead], size)
            _prefetch_row(writes[ahead], size)
            if not reads[at]:
                continue
            if not len(weights):
                add_scaled(writes[at], reads[at], width, one)
            elif width == _USUAL_HEAD:  # a constant, for which there is no inner loop
                _add_heads(writes[at], reads[at], _USUAL_HEAD, weights, edges[at])
            else:
                _add_heads(writes[at], reads[at], width, weights, edges[at])


@compiled
def _dots(x: Array, sources: Array, upstream: Array, ids: Array, fill: Array, out: Array) -> None:
    width, size, missing = len(fill) // out.shape[1], fill.nbytes, np.int64(fill.ctypes.data)
    for edge in range(len(ids)):
        ahead = u64(min(edge + _AHEAD, len(ids) - 1))
        _prefetch_row(_address(x, sources[ahead], missing), size)
        _prefetch_row(_address(upstream, ids[ahead], missing), size)
        row, slopes = _address(x, sources[edge], missing), _address(upstream, ids[edge], 0)
        if not slopes:
            out[edge] = 0
        elif width == _USUAL_HEAD:
            _dot_heads(row, slopes, _USUAL_HEAD, out, edge)
        else:
            _dot_heads(row, slopes, width, out, edge)


def _matrix(x: Array, dtype: np.dtype[np.generic] | None = None) -> Array:
    matrix = x.reshape(len(x), math.prod(x.shape[1:]))
    return matrix if dtype is None else read_only(matrix.astype(dtype, copy=False))


def _borders(ids: Array, count: int, parts: int) -> Array:
    """Of ranges of ids that have about as many edges each."""
    sample = ids[:: len(ids) // _SAMPLE + 1 | 1] if parts > 1 else ids[:0]
    sample = np.sort(sample[(sample >= -count) & (sample < count)] % count)
    inner = sample[np.arange(1, parts) * len(sample) // parts] if len(sample) else sample
    return np.array([0, *inner, count], np.int64)


def _gather_sum(
    x: Array,
    sources: Array,
    ids: Array,
    weights: Array | None,
    fill: float | None,
    out: Array,
    threads: Threads,
) -> None:
    if not out.size:
        return
    x, out = _matrix(x, out.dtype), _matrix(out)
    weights = _matrix(np.empty((0, 1)) if weights is None else weights, out.dtype)
    missing = np.empty(0, x.dtype) if fill is None else np.full(x.shape[1], fill, x.dtype)
    steps = len(ids) * (x.shape[1] + _STEPS_PER_EDGE)
    parts = min(threads.usable, steps // _STEPS_PER_THREAD)
    borders = _borders(ids, len(out), parts)

    def work(at: slice) -> None:
        for part in range(len(borders) - 1)[at]:
            _sum(x, sources, ids, weights, missing, out, borders[part : part + 2])

    threads.for_rows(work, len(borders) - 1, _STEPS_PER_THREAD)


def run(
    x: Array,
    sources: Array,
    ids: Array,
    weights: Array | None,
    out: Array,
    *,
    fill: float,
    threads: Threads,
) -> None:
    _gather_sum(x, sources, ids, weights, fill, out, threads)


def run_backward(
    x: Array,
    sources: Array,
    ids: Array,
    weights: Array | None,
    upstream: Array,
    of_x: Array,
    of_weights: Array | None,
    *,
    fill: float,
    threads: Threads,
    needed: Sequence[bool],
) -> None:
    if needed[0]:
        _gather_sum(upstream, ids, sources, weights, None, of_x, threads)
    if of_weights is None or not (needed[1] and of_weights.size):
        return
    out = _matrix(of_weights)
    x, upstream = _matrix(x, out.dtype), _matrix(upstream, out.dtype)
    missing = np.full(x.shape[1], fill, x.dtype)
    threads.for_rows(
        lambda at: _dots(x, sources[at], upstream, ids[at], missing, out[at]),
        len(ids),
        x.shape[1] // 8 + 1,
    )
