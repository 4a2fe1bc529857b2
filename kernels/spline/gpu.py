"""The spline in Triton. A program holds all the bins of a block of points in registers."""

import functools

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout, spline
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS
from isolayer.kernels.spline import formulas

LEAST_SIZE, LEAST_SLOPE = tl.constexpr(spline.LEAST_SIZE), tl.constexpr(spline.LEAST_SLOPE)
SLOPE_SHIFT = tl.constexpr(spline.SLOPE_SHIFT)
_curve, _pulled_back = triton.jit(formulas.curve), triton.jit(formulas.pulled_back)


@triton.jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _softmax(pointers, exists, is_bin):
    raw = tl.where(is_bin, read(pointers, exists & is_bin), -float("inf"))
    powers = tl.exp(raw - tl.max(raw, 1, keep_dims=True))
    return powers / _total(powers)


@triton.jit
def _softplus(x):
    """A knot's slope, and its derivative."""
    x += SLOPE_SHIFT
    small = tl.exp(-tl.abs(x))
    # 1 + small would lose the digits that a flat knot's slope consists of.
    z = small / (2 + small)
    log1p = tl.where(small < 0.1, 2 * z * (1 + z * z * (1 / 3 + z * z / 5)), tl.log(1 + small))
    return tl.where(x > 0, x, 0) + log1p + LEAST_SLOPE, tl.where(x > 0, 1, small) / (1 + small)


@triton.jit
def _through_softmax(shares, column, index, of_start, of_size):
    of_bins = tl.where(column < index, of_start, tl.where(column == index, of_size, 0))
    return shares * (of_bins - _total(shares * of_bins))


@triton.jit
def _spline(
    x, widths, heights, slopes, y, log_slope, of_x, of_widths, of_heights, of_slopes, rows,
    BINS: tl.constexpr, SLOPES: tl.constexpr, BOUND: tl.constexpr, INVERSE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """In the backward pass, `y` and `log_slope` hold their gradients."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    exists, is_bin, cell = row < rows, column < BINS, row * BINS + column
    SCALE: tl.constexpr = (1 - LEAST_SIZE) * 2 * BOUND
    LEAST: tl.constexpr = LEAST_SIZE * 2 * BOUND / BINS
    across, up = _softmax(widths + cell, exists, is_bin), _softmax(heights + cell, exists, is_bin)
    spans, rises = across * SCALE + LEAST, up * SCALE + LEAST
    point = read(x + row, exists)
    is_inside = tl.abs(point) <= BOUND
    place = tl.where(is_inside, point, 0) + BOUND

    knots = tl.cumsum(rises if INVERSE else spans, 1)
    index = _total(((place >= knots) & (column < BINS - 1)).to(tl.int32))
    earlier, own = column < index, column == index
    left, width = _total(tl.where(earlier, spans, 0)), _total(tl.where(own, spans, 0))
    bottom, height = _total(tl.where(earlier, rises, 0)), _total(tl.where(own, rises, 0))
    # The first bin starts at the last slope, which only a periodic spline has.
    starting = tl.where(index == 0, BINS, index) - 1
    first, first_rate = _softplus(
        read(slopes + row * SLOPES + starting, exists & (starting < SLOPES))
    )
    last, last_rate = _softplus(read(slopes + row * SLOPES + index, exists & (index < SLOPES)))

    slope = height / width
    share = (place - bottom) / height if INVERSE else (place - left) / width
    before = tl.where(share < 0, 0, tl.where(share > 1, 1, share))
    after = 1 - before
    if INVERSE:
        tilt, below, above = after * first - before * last, 2 * slope * before, 2 * slope * after
        root = tl.abs(tilt) + tl.sqrt(tilt * tilt + below * above)
        before, after = tl.where(tilt >= 0, below, root), tl.where(tilt >= 0, root, above)
        before, after = before / (before + after), after / (before + after)
    rise, steepness = _curve(before, after, slope, first, last)

    if not BACKWARD:
        moved = left + width * before if INVERSE else bottom + height * rise
        logarithm = -tl.log(steepness) if INVERSE else tl.log(steepness)
        moved = tl.where(moved > 2 * BOUND, 2 * BOUND, moved)
        write(y + row, tl.where(is_inside, moved - BOUND, point), exists)
        write(log_slope + row, tl.where(is_inside, logarithm, 0), exists)
    else:
        upstream = read(y + row, exists)
        of_y, of_log = tl.where(is_inside, upstream, 0), read(log_slope + row, exists & is_inside)
        of_top = of_y
        if INVERSE:  # the point's place is whatever gives it its rise
            of_log = -of_log
            of_before, _, _, _ = _pulled_back(before, after, slope, first, last, 0.0, of_log)
            of_top = -(of_y + of_before / width) / steepness
        of_before, of_slope, of_first, of_last = _pulled_back(
            before, after, slope, first, last, of_top * height, of_log
        )
        of_side = of_y if INVERSE else -of_before / width
        write(of_x + row, tl.where(is_inside, -of_top if INVERSE else -of_side, upstream), exists)
        of_width = of_side * before - of_slope * slope / width
        found = _through_softmax(across, column, index, of_side, of_width)
        write(of_widths + cell, found * SCALE, exists & is_bin)
        found = _through_softmax(up, column, index, of_top, of_top * rise + of_slope / width)
        write(of_heights + cell, found * SCALE, exists & is_bin)
        found = tl.where(
            own, of_last * last_rate, tl.where(column == starting, of_first * first_rate, 0)
        )
        write(of_slopes + row * SLOPES + column, found, exists & (column < SLOPES))


@triton.jit
def spline_forward(
    x, widths, heights, slopes, y, log_slope, rows,
    BINS: tl.constexpr, SLOPES: tl.constexpr, BOUND: tl.constexpr, INVERSE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _spline(
        x, widths, heights, slopes, y, log_slope, None, None, None, None, rows,
        BINS, SLOPES, BOUND, INVERSE, ROWS, BLOCK, False,
    )  # fmt: skip


@triton.jit
def spline_backward(
    x, widths, heights, slopes, of_y, of_log, of_x, of_widths, of_heights, of_slopes, rows,
    BINS: tl.constexpr, SLOPES: tl.constexpr, BOUND: tl.constexpr, INVERSE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _spline(
        x, widths, heights, slopes, of_y, of_log, of_x, of_widths, of_heights, of_slopes, rows,
        BINS, SLOPES, BOUND, INVERSE, ROWS, BLOCK, True,
    )  # fmt: skip


def _launch(
    function, tiling: str, x: Layout, *others: Layout,
    bins: int, bound: float, inverse: bool, periodic: bool,
) -> Launch:  # fmt: skip
    """A tiling's block is a program's points times their bins."""
    (tile, warps), block = TILINGS[tiling], power_of_two(bins)
    rows = max(tile // block, 1)
    constants = {"rows": x.size, "BINS": bins, "SLOPES": bins if periodic else bins - 1}
    constants |= {"INVERSE": inverse, "ROWS": rows, "BLOCK": block}
    grid = -(-x.size // rows)
    return Launch(
        function, grid, {**constants, "BOUND": float(bound)}, num_warps=warps, num_stages=1
    )


launch = functools.partial(_launch, spline_forward, "spline")
launch_backward = functools.partial(_launch, spline_backward, "spline backward")
