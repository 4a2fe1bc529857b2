"""Elementwise functions with kinks or steps. Each has one gradient there, on every backend."""

from collections.abc import Callable

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.complex_tensor import is_complex, refusal
from isolayer.spec.ops.elementwise.logic import signbit, where
from isolayer.spec.ops.record import (
    Op,
    Operand,
    always,
    as_tensor,
    elementwise,
    never,
    trial,
    unary,
)
from isolayer.spec.tensor import Tensor

abs = unary(
    "abs",
    np.abs,
    lambda x, y: np.sign(x),
    "The absolute value. Its gradient at 0 is 0.",
    example="[-2, 3] -> [2, 3]",
    kind="number",
    is_singular=never,
    rounding="exact",
    choices=np.sign,
    torch="x.abs()",
    jax="x * jnp.sign(x)",  # jnp.abs has slope 1 at 0
    tensorflow="tf.abs(x)",
)


def _rounding(name: str, doc: str, tensorflow: str, example: str) -> Callable[[Operand], Tensor]:
    def keeping_ints(spelling: str) -> Callable[[TensorType], str]:
        return lambda x: spelling if dtypes.is_float(x.dtype) else "x"

    usual = {
        "torch": f"torch.{name}(x)",
        "jax": f"jnp.{name}(x)",
        "tensorflow": f"tf.where(False, x, {tensorflow})",  # or the gradient would be None
    }
    return unary(
        name,
        getattr(np, name),
        lambda x, y: 0,
        f"{doc} Its gradient is 0.",
        example=example,
        kind="number",
        domain=lambda x: 2.5 * x,
        is_singular=never,
        rounding="exact",
        choices=getattr(np, name),
        is_flat=always,
        **{backend: keeping_ints(spelling) for backend, spelling in usual.items()},
    )


floor = _rounding("floor", "Rounds down.", "tf.floor(x)", example="[-1.5, 1.5] -> [-2.0, 1.0]")
ceil = _rounding("ceil", "Rounds up.", "tf.math.ceil(x)", example="[-1.5, 1.5] -> [-1.0, 2.0]")
round = _rounding(
    "round",
    "Rounds to the nearest whole number, and halves to even.",
    "tf.round(x)",
    example="[1.5, 2.5] -> [2.0, 2.0]",
)
trunc = _rounding(
    "trunc",
    "Rounds towards 0.",
    "tf.sign(x) * tf.floor(tf.abs(x))",
    example="[-1.5, 1.5] -> [-1.0, 1.0]",
)
sign = unary(
    "sign",
    np.sign,
    lambda x, y: 0,
    "The sign of each entry: -1, 0, 1 or NaN. Its gradient is 0.",
    example="[-2, 0, 3] -> [-1, 0, 1]",
    kind="number",
    is_singular=never,
    rounding="exact",
    choices=np.sign,
    is_flat=always,
    torch="torch.where(x.isnan(), x, x.sign())",
)


def copysign(a: Operand, b: Operand) -> Tensor:
    """The magnitude of `a` with the sign of `b`.

    >>> run(lambda: ops.copysign([1.0, -2.0], [-5.0, 5.0]))
    array([-1., 2.])
    """
    if is_complex(a):
        raise SpecError(f"ops.copysign: {refusal(a)}")
    return abs(a) * where(signbit(b), -1, 1)


def _extreme(name: str, wins: np.ufunc) -> Op:
    def share(g: Array, own: Array, other: Array) -> Array:
        return np.where(wins(own, other), g, np.where(own == other, g / 2, 0))

    return elementwise(
        name,
        {"a": "number", "b": "number"},
        getattr(np, name),
        lambda g, y, a, b: share(g, a, b),
        lambda g, y, a, b: share(g, b, a),
        rounding="exact",
        choices=lambda a, b: np.sign(a - b),
        torch=f"torch.{name}(tensor(a), tensor(b))",
        jax=f"jnp.{name}(a, b)",
        tensorflow=f"iso.{name}(tensor(a), tensor(b))",
        trials=_EXTREMES,
    )


_EXTREMES = (
    trial(
        lambda a, b, i: (maximum(a, b), minimum(a, b), maximum(0, a), minimum(i, 2)),
        "... n",
        "n",
        "int[n]",
    ),
)
MAXIMUM, MINIMUM = _extreme("maximum", np.greater), _extreme("minimum", np.less)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of entries, or NaN if either is. A tie halves the gradient.

    >>> run(lambda: ops.maximum([1, 5], 3))
    array([3, 5])
    """
    return MAXIMUM(a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of entries, or NaN if either is. A tie halves the gradient.

    >>> run(lambda: ops.minimum([1, 5], 3))
    array([1, 3])
    """
    return MINIMUM(a, b)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Keeps `x` between `min` and `max`, like `torch.clamp`.

    `max` wins if the bounds cross. At a bound, `x` gets the gradient.

    >>> run(lambda: ops.clip([-2, 1, 5], 0, 3))
    array([0, 1, 3])
    """
    x = as_tensor(x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)
