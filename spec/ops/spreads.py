"""Spreads and lengths."""

import math

from isolayer.spec.errors import SpecError
from isolayer.spec.ops.complex_tensor import Complex
from isolayer.spec.ops.elementwise.arithmetic import sqrt, square
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.elementwise.piecewise import abs, maximum
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.record import (
    Operand,
    checked_axes,
    checked_number,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.statistical import Axis, count_along, max, mean, sum
from isolayer.spec.tensor import Tensor


def _variance(x: Tensor, axis: Axis, correction: float, keepdims: bool) -> Tensor:
    """In two passes, so that a large offset does not swallow it."""
    if isinstance(correction, bool):  # where the other reductions have `keepdims`
        raise SpecError(f"correction is {correction}. Give 0 or 1, or write keepdims={correction}.")
    if isinstance(x, Complex):
        real, imag = (_variance(part, axis, correction, keepdims) for part in (x.real, x.imag))
        return real + imag
    wide = widened(x)
    squares = square(wide - mean(wide, axis, keepdims=axis is not None))
    if not correction:
        return mean(squares, axis, keepdims)
    freedom = maximum(narrowed(count_along(x.type, axis), wide) - correction, 0)
    return sum(squares, axis, keepdims) / freedom


def _root(x: Tensor) -> Tensor:
    return where(x == 0, 0, sqrt(x))


def var(x: Operand, axis: Axis = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: the sum of squared deviations from the mean, over `count - correction`.

    The default correction is 0, where PyTorch's is 1.

    >>> run(lambda: ops.var([1, 5]))
    array(4.)
    """
    with errors_of("var"):
        [x] = promoted(x, kind="float")
        return narrowed(_variance(x, axis, correction, keepdims), x)


def std(x: Operand, axis: Axis = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`. That of a constant has gradient 0.

    >>> run(lambda: ops.std([1, 5]))
    array(2.)
    """
    with errors_of("std"):
        [x] = promoted(x, kind="float")
        return narrowed(_root(_variance(x, axis, correction, keepdims)), x)


@fused(
    trial(lambda x: (norm(x), norm(x, axis=-1, keepdims=True), norm(x, axis=(0, -1))), "m ... n"),
    torch="torch.linalg.vector_norm(x, dim=axis, keepdim=keepdims)",
)
def _euclidean_norm(x: Tensor, *, axis: Axis, keepdims: bool) -> Tensor:
    return narrowed(_root(sum(square(widened(x)), axis, keepdims)), x)


def norm(x: Operand, ord: float = 2, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The vector norm of `x` over `axis`. Its gradient at the origin is 0.

    `ord` is at least 1, and may be `math.inf`.

    >>> run(lambda: ops.norm([3, 4]))
    array(5.)
    """
    with errors_of("norm"):
        [x], axis = promoted(x, kind="float"), checked_axes(axis)
        x = abs(x) if isinstance(x, Complex) else x
        if not checked_number("ord", ord) >= 1:
            raise SpecError(f"ord={ord} gives no norm. Use 1 or more, or math.inf.")
        if ord == 1:
            return sum(abs(x), axis, keepdims)
        if ord == 2:
            return _euclidean_norm(x, axis=axis, keepdims=bool(keepdims))
        if ord == math.inf:
            return max(abs(x), axis, keepdims)
        total = sum(abs(widened(x)) ** ord, axis, keepdims)
        return narrowed(where(total == 0, 0, total ** (1 / ord)), x)
