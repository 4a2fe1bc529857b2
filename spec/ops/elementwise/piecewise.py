"""Elementwise functions with kinks or steps. Each has one gradient there, on every backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType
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
    "The magnitude. Its gradient at 0 is 0.",
    kind="number",
    steep=never,
    rounding="exact",
    choices=np.sign,
    torch="x.abs()",
    jax="x * jnp.sign(x)",  # jnp.abs has slope 1 at 0
    tensorflow="tf.abs(x)",
)


def _steps(name: str, doc: str, tensorflow: str, **spellings: Any) -> Callable[[Operand], Tensor]:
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
        kind="number",
        domain=lambda x: 2.5 * x,
        steep=never,
        rounding="exact",
        choices=getattr(np, name),
        flat=always,
        **{backend: keeping_ints(spelling) for backend, spelling in usual.items()} | spellings,
    )


floor = _steps("floor", "Rounds down.", "tf.floor(x)")
ceil = _steps("ceil", "Rounds up.", "tf.math.ceil(x)")
round = _steps("round", "Rounds to the nearest whole number, and halves to even.", "tf.round(x)")
trunc = _steps("trunc", "Rounds towards 0.", "tf.sign(x) * tf.floor(tf.abs(x))")
sign = unary(
    "sign",
    np.sign,
    lambda x, y: 0,
    "-1, 0, 1 or NaN. Its gradient is 0.",
    kind="number",
    steep=never,
    rounding="exact",
    choices=np.sign,
    flat=always,
    torch="torch.where(x.isnan(), x, x.sign())",
)


def copysign(a: Operand, b: Operand) -> Tensor:
    return abs(a) * where(signbit(b), -1, 1)


def _extreme(name: str, wins: Callable[[Any, Any], Any]) -> Op:
    def share(g: Any, own: Any, other: Any) -> Any:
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
    """The larger, or NaN if either is. At a tie each gets half of the gradient."""
    return MAXIMUM(a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The lesser, or NaN if either is. At a tie each gets half of the gradient."""
    return MINIMUM(a, b)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Keeps `x` within the bounds; `max` wins if they cross. At a bound, `x` gets the gradient."""
    x = as_tensor(x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)
