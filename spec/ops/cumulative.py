"""Running sums and products. Those of 16-bit floats accumulate in float32."""

from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, expose_axes
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import (
    NumpyFunction,
    Op,
    Operand,
    accumulating,
    as_tensor,
    checked_axes,
    trial,
)
from isolayer.spec.ops.slices import along
from isolayer.spec.tensor import Tensor


def _cumulative_op(name: str, pullback: NumpyFunction, **details: Any) -> Op:
    def rule(x: TensorType, axis: int) -> TensorType:
        expose_axes(x.shape, [axis])
        return x

    spellings = {
        "torch": accumulating(f"torch.{name}", "dim=axis"),
        "jax": accumulating(f"jnp.{name}", "axis=axis"),
        "tensorflow": accumulating(f"tf.math.{name}", "axis=axis"),
    }
    return Op(name, {"x": "number"}, rule, getattr(np, name), (pullback,), spellings, **details)


CUMSUM = _cumulative_op(
    "cumsum",
    lambda g, y, x, axis: np.flip(np.cumsum(np.flip(g, axis), axis), axis),
    rounding="exact_if_short",
    trials=(trial(lambda x: (cumsum(x), cumsum(x, 0), cumsum(x > 0, -1)), "m ... n"),),
)


def _cumprod_pullback(g: Array, y: Array, x: Array, axis: int) -> Array:
    """With no division, so that a 0 among the entries is an ordinary case."""
    g, y, x = (np.moveaxis(array, axis, 0) for array in (g, y, x))
    gradient, later = np.zeros(x.shape), 0
    for index in reversed(range(len(x))):
        total = g[index] + later
        gradient[index], later = total * (y[index - 1] if index else 1), total * x[index]
    return np.moveaxis(gradient, 0, axis)


CUMPROD = _cumulative_op(
    "cumprod",
    _cumprod_pullback,
    trials=(trial(lambda x: (cumprod(x, 0), cumulative_prod(x, -1, True)), "m 4"),),
)


def _accumulate(op: Op, x: Operand, axis: int | None, initial: int | None = None) -> Tensor:
    x, axis = (reshape(x, -1), 0) if axis is None else (x, checked_axes(axis))
    y = op(x, axis=axis)
    return y if initial is None else pad(y, {axis: (1, 0)}, initial)


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or along the flattened tensor.

    >>> run(lambda: ops.cumsum([1, 2, 3]))
    array([1, 3, 6])
    """
    return _accumulate(CUMSUM, x, axis)


def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Running products along `axis`, or along the flattened tensor.

    >>> run(lambda: ops.cumprod([2, 3, 4]))
    array([ 2,  6, 24])
    """
    return _accumulate(CUMPROD, x, axis)


def cumulative_sum(x: Operand, axis: int | None = None, include_initial: bool = False) -> Tensor:
    """Running sums, as `cumsum` gives. With `include_initial` a 0 comes first.

    >>> run(lambda: ops.cumulative_sum([1, 2], include_initial=True))
    array([0, 1, 3])
    """
    return _accumulate(CUMSUM, x, axis, 0 if include_initial else None)


def cumulative_prod(x: Operand, axis: int | None = None, include_initial: bool = False) -> Tensor:
    """Running products, as `cumprod` gives. With `include_initial` a 1 comes first.

    >>> run(lambda: ops.cumulative_prod([2, 3], include_initial=True))
    array([1, 2, 6])
    """
    return _accumulate(CUMPROD, x, axis, 1 if include_initial else None)


def diff(x: Operand, n: int = 1, axis: int = -1) -> Tensor:
    """The differences of neighbouring entries along `axis`, taken `n` times.

    >>> run(lambda: ops.diff([1, 4, 9]))
    array([3, 5])
    """
    x = as_tensor(x)
    if n < 0:
        raise SpecError(f"ops.diff got n={n}. Give 0 or more, or write axis={n}.")
    for _ in range(n):
        x = along(x, axis, slice(1, None)) - along(x, axis, slice(None, -1))
    return x
