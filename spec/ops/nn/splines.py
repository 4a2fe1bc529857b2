"""The monotone rational-quadratic spline of Durkan et al. (2019), "Neural Spline Flows"."""

import math

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import Entries
from isolayer.spec.ir.shapes import TensorType, agree, demand, same_shape, show
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.concatenation import roll
from isolayer.spec.ops.creation import arange
from isolayer.spec.ops.cumulative import cumsum
from isolayer.spec.ops.elementwise.arithmetic import astype, sqrt
from isolayer.spec.ops.elementwise.logic import stop_gradient, where
from isolayer.spec.ops.elementwise.piecewise import abs, clip
from isolayer.spec.ops.elementwise.transcendental import log
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.nn.activations import softplus
from isolayer.spec.ops.nn.probabilities import softmax
from isolayer.spec.ops.record import (
    Operand,
    checked_number,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.statistical import sum
from isolayer.spec.tensor import Tensor

LEAST_SIZE = 0.01  # of a bin, as a share of an even one
LEAST_SLOPE = 1e-4  # at a knot
SLOPE_SHIFT = math.log(math.expm1(1 - LEAST_SLOPE))  # so that 0 stands for the slope 1


def _sizes(unconstrained: Tensor, bound: float) -> Tensor:
    shares, count = softmax(widened(unconstrained)), unconstrained.shape[-1]
    count = count if isinstance(count, int) else narrowed(count, shares)
    return shares * ((1 - LEAST_SIZE) * 2 * bound) + LEAST_SIZE * 2 * bound / count


def _slope(unconstrained: Tensor) -> Tensor:
    return softplus(unconstrained + SLOPE_SHIFT) + LEAST_SLOPE


def _within(x: Tensor, low: float, high: float) -> Tensor:
    """Undoes rounding that has left the range, and keeps the gradient."""
    return x - stop_gradient(x - clip(x, low, high))


def _solved(rise: Tensor, slope: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of a bin's width before and after the point that has this share of its height.

    Their ratio solves a quadratic whose discriminant is a sum of terms that are not negative.
    """
    fall = 1 - rise
    tilt = fall * first - rise * last
    below, above = 2 * slope * rise, 2 * slope * fall
    is_low = tilt >= 0
    root = where(is_low, tilt, -tilt) + sqrt(tilt * tilt + below * above)
    before, after = where(is_low, below, root), where(is_low, root, above)
    total = before + after
    return before / total, after / total


def _in_kernels(
    x: TensorType, bins: Extent, periodic: bool, **others: TensorType
) -> dict[str, Entries] | str:
    if not isinstance(bins, int):
        return "the number of bins is known only at run time"
    lasts = {"widths": bins, "heights": bins, "slopes": bins if periodic else bins - 1}
    if not all(same_shape(others[name].shape, (*x.shape, last)) for name, last in lasts.items()):
        return "its parameters are broadcast, and the plain form prepares them only once"
    if bins == 1:
        return "it has only one bin"
    return {"x": ("...",), **{name: ("...", last) for name, last in lasts.items()}}


@fused(
    trial(
        lambda x, a, b: (*spline(x, a, b, a[1:], 3), *spline(x, b, a, b, 2.5, inverse=True)),
        "... n",
        "3",
        "n 3",
    ),
    is_finite=True,
    kernel="isolayer.kernels.spline:kernel",
    patterns=_in_kernels,
)
def _spline(
    x: Tensor,
    widths: Tensor,
    heights: Tensor,
    slopes: Tensor,
    *,
    bins: Extent,
    bound: float,
    inverse: bool,
    periodic: bool,
) -> tuple[Tensor, Tensor]:
    """A rational-quadratic spline, and the log of its slope."""
    spans, rises = _sizes(widths, bound), _sizes(heights, bound)
    point, raw_slopes = widened(x), widened(slopes)
    is_inside = abs(point) <= bound
    distance = where(is_inside, point, 0) + bound
    knots = cumsum(rises if inverse else spans, -1)[..., :-1]
    index = sum(distance[..., None] >= knots, -1, keepdims=True)
    # Masks, because the gradient of a gather costs more. A slope that none selects is 0, and so 1.
    order = arange(bins)
    earlier, own = astype(order < index, spans.dtype), astype(order == index, spans.dtype)
    left, width = sum(spans * earlier, -1), sum(spans * own, -1)
    bottom, height = sum(rises * earlier, -1), sum(rises * own, -1)
    starting, ending = (roll(own, -1, -1), own) if periodic else (own[..., 1:], own[..., :-1])
    first, last = _slope(sum(raw_slopes * starting, -1)), _slope(sum(raw_slopes * ending, -1))
    slope = height / width
    share = (distance - bottom) / height if inverse else (distance - left) / width
    share = _within(share, 0, 1)
    before, after = _solved(share, slope, first, last) if inverse else (share, 1 - share)
    start, middle, end = after * after, before * after, before * before
    denominator = slope * (start + end) + (first + last) * middle
    ratio = slope / denominator
    log_slope = log(ratio * ratio * (first * start + 2 * slope * middle + last * end))
    if inverse:
        y, log_slope = left + width * before - bound, -log_slope
    else:
        y = bottom + height * (slope * end + first * middle) / denominator - bound
    y = _within(y, -bound, bound)
    return where(is_inside, narrowed(y, x), x), where(is_inside, narrowed(log_slope, x), 0)


def spline(
    x: Operand,
    widths: Operand,
    heights: Operand,
    slopes: Operand,
    bound: float,
    inverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """A monotone rational-quadratic spline on [-bound, bound], and the log of its slope at `x`.

    The parameters are unconstrained, and zeros give the identity. Their last axes are K, K and
    K - 1, for the bins and the inner knots, and their other axes broadcast against `x`. A K-th
    slope is that of both ends, which is otherwise 1. Outside the interval the map is the identity.

    >>> y, log_slope = run(lambda: ops.spline(0.0, [0.0, 0.0], np.log([3, 1]), [0.0], bound=1))
    >>> y.round(3).item()  # the first of two bins takes about 3/4 of the height
    0.495
    """
    with errors_of("spline"):
        if isinstance(bound, bool) or not 0 < (bound := checked_number("bound", bound)) < math.inf:
            raise SpecError(f"bound is {bound}. Give half the interval's length, which is above 0.")
        x, widths, heights, slopes = promoted(x, widths, heights, slopes, kind="float")
        shapes = ", ".join(show(each.shape) for each in (widths, heights, slopes))
        message = (
            f"widths, heights and slopes have the shapes {shapes}. Give them last axes of K, K "
            "and K - 1 (or K, for a periodic spline), with K at least 1."
        )
        for each in (widths, heights, slopes):
            demand(each.ndim >= 1, message)
        count = widths.shape[-1]
        periodic = (slopes.shape[-1] == count) is True
        demand(count >= 1, message)
        agree(heights.shape[-1], count, message)
        agree(slopes.shape[-1], count if periodic else count - 1, message)
        options = {"bins": count, "bound": bound, "inverse": bool(inverse), "periodic": periodic}
        return _spline(x, widths, heights, slopes, **options)
