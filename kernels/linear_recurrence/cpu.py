"""The recurrence in Numba, step by step. The last axis is the vector axis."""

import math
from collections.abc import Callable

import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, f32, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_NARROW = 4  # columns, below which a loop over them costs more than its work
_FEWEST_COLUMNS = 64  # in a strip, so that threads seldom share a cache line
_ENOUGH_STRIPS = 8


@inlined
def _columns(strip: int, strips: int, width: int) -> tuple[int, np.uint64, np.uint64]:
    """Its sequence and its columns. Numba vectorises a loop only if no index can be negative."""
    sequence, part = divmod(strip, strips)
    return sequence, np.uint64(part * width // strips), np.uint64((part + 1) * width // strips)


@compiled
def _forward(first: int, end: int, strips: int, a: Array, b: Array, h: Array) -> None:
    length, width = h.shape[1:]
    states = np.empty(width, f32)
    for strip in range(first, end):
        s, left, right = _columns(strip, strips, width)
        if width < _NARROW:
            for i in range(left, right):
                state = f32(0)
                for t in range(length):
                    h[s, t, i] = state = a[s, t, i] * state + b[s, t, i]
            continue
        states[left:right] = 0
        for t in range(length):
            for i in range(left, right):
                h[s, t, i] = states[i] = a[s, t, i] * states[i] + b[s, t, i]


@compiled
def _backward(
    first: int, end: int, strips: int, a: Array, h: Array, upstream: Array, of_a: Array, of_b: Array
) -> None:
    length, width = h.shape[1:]
    laters, start = np.empty(width, f32), np.zeros(width, f32)
    for strip in range(first, end):
        s, left, right = _columns(strip, strips, width)
        if width < _NARROW:
            for i in range(left, right):
                later = f32(0)
                for t in range(length - 1, -1, -1):
                    of_b[s, t, i] = total = later + upstream[s, t, i]
                    of_a[s, t, i] = total * (h[s, t - 1, i] if t else f32(0))
                    later = total * a[s, t, i]
            continue
        laters[left:right] = 0
        for t in range(length - 1, -1, -1):
            before = h[s, t - 1] if t else start
            for i in range(left, right):
                of_b[s, t, i] = total = laters[i] + upstream[s, t, i]
                of_a[s, t, i] = total * before[i]
                laters[i] = total * a[s, t, i]


def _in_strips(function: Callable[..., None], arrays: list[Array], threads: Threads) -> None:
    """A few wide sequences are cut along their width, so that every thread has work."""
    *lead, length, width = arrays[0].shape
    sequences = math.prod(lead)
    strips = max(min(_ENOUGH_STRIPS // sequences, width // _FEWEST_COLUMNS), 1)
    flat, count = [x.reshape(sequences, length, width) for x in arrays], sequences * strips

    def work(at: slice) -> None:
        function(at.start, min(at.stop, count), strips, *flat)

    threads.for_rows(work, count, length * width // strips)


def run(a: Array, b: Array, h: Array, *, threads: Threads) -> None:
    _in_strips(_forward, [a, b, h], threads)


def run_backward(a: Array, b: Array, *others: Array, threads: Threads) -> None:
    _in_strips(_backward, [a, *others], threads)
