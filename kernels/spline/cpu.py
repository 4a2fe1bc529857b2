"""The spline in Numba. A block of points is transposed, so that every loop runs along points."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.kernels.machinery.numba_tools import (
    compiled,
    exp_of_negative,
    f32,
    i32,
    inlined,
    log,
    log1p_of_small,
    transpose,
)
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.spline import LEAST_SIZE, LEAST_SLOPE, SLOPE_SHIFT, formulas
from isolayer.spec.ir.values import Array

_BLOCK = 128
# Rows of the scratch array, which holds one number of each point in each.
(
    _PLACE,
    _INDEX,
    _PEAK,
    _TOTAL,
    _LEFT,
    _WIDTH,
    _BOTTOM,
    _HEIGHT,
    _FIRST,
    _LAST,
    _OF_FIRST,
    _OF_LAST,
    _BEFORE,
    _AFTER,
    _OF_LEFT,
    _OF_WIDTH,
    _OF_BOTTOM,
    _OF_HEIGHT,
    _OF_Y,
    _OF_LOG,
    _OF_X,
    _ROWS,
) = range(22)
_curve, _pulled_back = inlined(formulas.curve), inlined(formulas.pulled_back)


@inlined
def _at(row: int) -> int:
    """Constant offsets into one flat array tell LLVM that rows do not overlap."""
    return row * _BLOCK


@compiled
def _exponentiate(values: Array) -> None:
    for i in range(len(values)):
        values[i] = exp_of_negative(values[i])


@compiled
def _softmax(raw: Array, shares: Array, own: Array, scale: np.float32) -> None:
    """Fills `shares`, [bins, block], so that each column sums to `scale`."""
    count, bins = raw.shape
    transpose(raw, shares, count, bins)
    peak, total = own[_at(_PEAK) :], own[_at(_TOTAL) :]
    for i in range(_BLOCK):
        peak[i], total[i] = shares[0, i], 0
    for k in range(1, bins):
        row = shares[k]
        for i in range(_BLOCK):
            peak[i] = row[i] if row[i] > peak[i] else peak[i]
    for k in range(bins):
        row = shares[k]
        for i in range(_BLOCK):
            row[i] -= peak[i]
    _exponentiate(shares.reshape(-1))
    for k in range(bins):
        row = shares[k]
        for i in range(_BLOCK):
            total[i] += row[i]
    for i in range(_BLOCK):
        total[i] = scale / total[i]
    for k in range(bins):
        row = shares[k]
        for i in range(_BLOCK):
            row[i] *= total[i]


@compiled
def _find_bins(shares: Array, own: Array, least: np.float32) -> None:
    for i in range(_BLOCK):
        own[_at(_INDEX) + i] = own[_at(_TOTAL) + i] = 0
    for k in range(len(shares) - 1):
        row = shares[k]
        for i in range(_BLOCK):
            knot = own[_at(_TOTAL) + i] + (row[i] + least)
            own[_at(_TOTAL) + i] = knot
            own[_at(_INDEX) + i] += f32(1) if own[_at(_PLACE) + i] >= knot else f32(0)


@compiled
def _measure(shares: Array, index: Array, start: Array, size: Array, least: np.float32) -> None:
    for i in range(_BLOCK):
        start[i] = size[i] = 0
    for k in range(len(shares)):
        row = shares[k]
        for i in range(_BLOCK):
            length, so_far = row[i] + least, size[i]
            start[i] += length if f32(k) < index[i] else f32(0)
            size[i] = length if f32(k) == index[i] else so_far


@inlined
def _softplus(x: Any) -> tuple[Any, Any]:
    """A knot's slope, and its derivative."""
    x += f32(SLOPE_SHIFT)
    small = exp_of_negative(-abs(x))
    slope = (x if x > 0 else f32(0)) + log1p_of_small(small) + f32(LEAST_SLOPE)
    return slope, (f32(1) if x > 0 else small) / (f32(1) + small)


@compiled
def _locate(own: Array, inverse: bool) -> None:
    """Makes the knots' slopes, and finds each point's place in its bin."""
    for i in range(_BLOCK):
        first, own[_at(_OF_FIRST) + i] = _softplus(own[_at(_FIRST) + i])
        last, own[_at(_OF_LAST) + i] = _softplus(own[_at(_LAST) + i])
        own[_at(_FIRST) + i], own[_at(_LAST) + i] = first, last
        left, bottom = own[_at(_LEFT) + i], own[_at(_BOTTOM) + i]
        width, height = own[_at(_WIDTH) + i], own[_at(_HEIGHT) + i]
        share = (own[_at(_PLACE) + i] - (bottom if inverse else left)) / (
            height if inverse else width
        )
        share = f32(0) if share < 0 else f32(1) if share > 1 else share
        before, after = share, f32(1) - share
        if inverse:
            tilt, twice = after * first - share * last, f32(2) * height / width
            root = abs(tilt) + np.sqrt(tilt * tilt + twice * share * twice * after)
            before, after = (twice * share, root) if tilt >= 0 else (root, twice * after)
            before, after = before / (before + after), after / (before + after)
        own[_at(_BEFORE) + i], own[_at(_AFTER) + i] = before, after


@inlined
def _knots(index: Any, bins: int) -> tuple[Any, Any]:
    """Where a bin's two slopes stand. The last place exists only in a periodic spline."""
    last = np.uint64(i32(index))  # unsigned, which spares Numba's test for a negative index
    return (last if last else np.uint64(bins)) - np.uint64(1), last


@compiled
def _prepare(
    x: Array, widths: Array, heights: Array, slopes: Array, spans: Array,
    rises: Array, own: Array, bound: np.float32, inverse: bool,
) -> None:  # fmt: skip
    bins, count = widths.shape[1], np.uint64(slopes.shape[1])
    scale, least = f32((1 - LEAST_SIZE) * 2 * bound), f32(LEAST_SIZE * 2 * bound / bins)
    _softmax(widths, spans, own, scale)
    _softmax(heights, rises, own, scale)
    for i in range(len(x)):
        own[_at(_PLACE) + i] = (x[i] if abs(x[i]) <= f32(bound) else f32(0)) + f32(bound)
    _find_bins(rises if inverse else spans, own, least)
    index = own[_at(_INDEX) :]
    _measure(spans, index, own[_at(_LEFT) :], own[_at(_WIDTH) :], least)
    _measure(rises, index, own[_at(_BOTTOM) :], own[_at(_HEIGHT) :], least)
    for i in range(len(x)):
        first, last = _knots(index[i], bins)
        own[_at(_FIRST) + i] = slopes[i, first] if first < count else f32(0)
        own[_at(_LAST) + i] = slopes[i, last] if last < count else f32(0)
    _locate(own, inverse)


@inlined
def _bin(own: Array, i: int) -> tuple[Any, Any, Any, Any, Any]:
    slope = own[_at(_HEIGHT) + i] / own[_at(_WIDTH) + i]
    ends = own[_at(_FIRST) + i], own[_at(_LAST) + i]
    return own[_at(_BEFORE) + i], own[_at(_AFTER) + i], slope, ends[0], ends[1]


@compiled
def _evaluate(own: Array, inverse: bool) -> None:
    for i in range(_BLOCK):
        before, after, slope, first, last = _bin(own, i)
        rise, steepness = _curve(before, after, slope, first, last)
        across = own[_at(_LEFT) + i] + own[_at(_WIDTH) + i] * before
        up = own[_at(_BOTTOM) + i] + own[_at(_HEIGHT) + i] * rise
        own[_at(_OF_Y) + i] = across if inverse else up
        own[_at(_OF_LOG) + i] = log(steepness) * (f32(-1) if inverse else f32(1))


@compiled
def _give_results(x: Array, own: Array, y: Array, log_slope: Array, bound: np.float32) -> None:
    for i in range(len(x)):
        point, moved, logarithm = x[i], own[_at(_OF_Y) + i] - bound, own[_at(_OF_LOG) + i]
        y[i] = (bound if moved > bound else moved) if abs(point) <= bound else point
        log_slope[i] = logarithm if abs(point) <= bound else f32(0)


@compiled
def _forward(
    x: Array, widths: Array, heights: Array, slopes: Array, y: Array,
    log_slope: Array, bound: float, inverse: bool,
) -> None:  # fmt: skip
    shape = widths.shape[1], _BLOCK
    spans, rises = np.zeros(shape, f32), np.zeros(shape, f32)
    own = np.zeros(_at(_ROWS), f32)
    for start in range(0, len(x), _BLOCK):
        at = slice(start, start + _BLOCK)
        _prepare(x[at], widths[at], heights[at], slopes[at], spans, rises, own, bound, inverse)
        _evaluate(own, inverse)
        _give_results(x[at], own, y[at], log_slope[at], f32(bound))


@compiled
def _differentiate(own: Array, inverse: bool) -> None:
    for i in range(_BLOCK):
        before, after, slope, first, last = _bin(own, i)
        width, height = own[_at(_WIDTH) + i], own[_at(_HEIGHT) + i]
        of_y, of_log = own[_at(_OF_Y) + i], own[_at(_OF_LOG) + i]
        rise, steepness = _curve(before, after, slope, first, last)
        if inverse:  # the point's place is whatever gives it its rise
            of_log = -of_log
            moved = _pulled_back(before, after, slope, first, last, f32(0), of_log)[0]
            of_x = (of_y + moved / width) / steepness
            of_top, of_side = -of_x, of_y
        else:
            of_x = of_side = f32(0)
            of_top = of_y
        of_before, of_slope, of_first, of_last = _pulled_back(
            before, after, slope, first, last, of_top * height, of_log
        )
        if not inverse:
            of_x = of_before / width
            of_side = -of_x
        own[_at(_OF_X) + i], own[_at(_OF_LEFT) + i], own[_at(_OF_BOTTOM) + i] = (
            of_x,
            of_side,
            of_top,
        )
        own[_at(_OF_WIDTH) + i] = of_side * before - of_slope * slope / width
        own[_at(_OF_HEIGHT) + i] = of_top * rise + of_slope / width
        own[_at(_OF_FIRST) + i] *= of_first
        own[_at(_OF_LAST) + i] *= of_last


@compiled
def _through_softmax(
    shares: Array, own: Array, of_start: Array, of_size: Array,
    scale: np.float32, found: Array,
) -> None:  # fmt: skip
    index, mean = own[_at(_INDEX) :], own[_at(_TOTAL) :]
    for i in range(_BLOCK):
        mean[i] = 0
    for k in range(len(shares)):
        row = shares[k]
        for i in range(_BLOCK):
            mean[i] += row[i] * _of_bin(f32(k), index[i], of_start[i], of_size[i])
    share = f32(1) / scale
    for k in range(len(shares)):
        row = shares[k]
        for i in range(_BLOCK):
            row[i] *= _of_bin(f32(k), index[i], of_start[i], of_size[i]) - mean[i] * share
    transpose(shares, found, len(shares), len(found))


@inlined
def _of_bin(k: Any, index: Any, of_start: Any, of_size: Any) -> Any:
    return of_start if k < index else of_size if k == index else f32(0)


@compiled
def _take_cotangents(x: Array, of_y: Array, of_log: Array, own: Array, bound: np.float32) -> None:
    for i in range(len(x)):
        given, is_inside = (of_y[i], of_log[i]), abs(x[i]) <= bound
        own[_at(_OF_Y) + i] = given[0] if is_inside else f32(0)
        own[_at(_OF_LOG) + i] = given[1] if is_inside else f32(0)


@compiled
def _give_gradients(
    x: Array, of_y: Array, own: Array, of_x: Array, of_slopes: Array,
    bins: int, bound: np.float32,
) -> None:  # fmt: skip
    flat, count = of_slopes.reshape(-1), np.uint64(of_slopes.shape[1])
    for i in range(len(flat)):
        flat[i] = 0
    for i in range(len(x)):
        inside, outside = own[_at(_OF_X) + i], of_y[i]
        of_x[i] = inside if abs(x[i]) <= bound else outside
    for i in range(len(x)):
        first, last = _knots(own[_at(_INDEX) + i], bins)
        if first < count:
            of_slopes[i, first] = own[_at(_OF_FIRST) + i]
        if last < count:
            of_slopes[i, last] += own[_at(_OF_LAST) + i]


@compiled
def _backward(
    x: Array, widths: Array, heights: Array, slopes: Array, of_y: Array,
    of_log: Array, of_x: Array, of_widths: Array, of_heights: Array,
    of_slopes: Array, bound: float, inverse: bool,
) -> None:  # fmt: skip
    bins, scale = widths.shape[1], f32((1 - LEAST_SIZE) * 2 * bound)
    spans, rises = np.zeros((bins, _BLOCK), f32), np.zeros((bins, _BLOCK), f32)
    own = np.zeros(_at(_ROWS), f32)
    for start in range(0, len(x), _BLOCK):
        at = slice(start, start + _BLOCK)
        _prepare(x[at], widths[at], heights[at], slopes[at], spans, rises, own, bound, inverse)
        _take_cotangents(x[at], of_y[at], of_log[at], own, f32(bound))
        _differentiate(own, inverse)
        _through_softmax(
            spans, own, own[_at(_OF_LEFT) :], own[_at(_OF_WIDTH) :], scale, of_widths[at]
        )
        _through_softmax(
            rises, own, own[_at(_OF_BOTTOM) :], own[_at(_OF_HEIGHT) :], scale, of_heights[at]
        )
        _give_gradients(x[at], of_y[at], own, of_x[at], of_slopes[at], bins, f32(bound))


def _run(
    function: Callable[..., None], *arrays: Array, bound: float, inverse: bool, threads: Threads
) -> None:
    x, widths = arrays[:2]
    flat = [array.reshape(x.size, *array.shape[x.ndim :]) for array in arrays]

    def work(rows: slice) -> None:
        function(*(array[rows] for array in flat), float(bound), inverse)

    threads.for_rows(work, x.size, 6 * widths.shape[-1])


run, run_backward = functools.partial(_run, _forward), functools.partial(_run, _backward)
