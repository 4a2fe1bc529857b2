"""Exponentials, logarithms and trigonometry."""

import math
from typing import Any

import numpy as np

from isolayer.spec.ops.elementwise.arithmetic import sqrt, square
from isolayer.spec.ops.elementwise.logic import isinf, stop_gradient, where
from isolayer.spec.ops.elementwise.piecewise import abs, maximum
from isolayer.spec.ops.record import Operand, always, elementwise, promoted, trial, unary
from isolayer.spec.tensor import Tensor


def _positive(x: Tensor) -> Tensor:
    return x * x + 0.25


def _within_one(x: Tensor) -> Tensor:
    return 0.9 * tanh(x)


def _widened(name: str) -> dict[str, Any]:
    """For a function whose slope squares its argument, which would overflow float16."""
    modules = {"torch": "torch", "jax": "jnp", "tensorflow": "tf.math"}
    return {backend: f"iso.widened({module}.{name}, x)" for backend, module in modules.items()}


exp = unary(
    "exp",
    np.exp,
    lambda x, y: y,
    "`e ** x`.",
    example="[0, 1] -> [1.0, 2.718]",
    tensorflow="tf.exp(x)",
)
expm1 = unary(
    "expm1",
    np.expm1,
    lambda x, y: y + 1,
    "`exp(x) - 1`, precise near 0.",
    example="[0, 1] -> [0.0, 1.718]",
    torch="iso.expm1(x)",
)
log = unary(
    "log",
    np.log,
    lambda x, y: 1 / x,
    "The natural logarithm.",
    example="[1, 2] -> [0.0, 0.693]",
    domain=_positive,
)
log1p = unary(
    "log1p",
    np.log1p,
    lambda x, y: 1 / (1 + x),
    "`log(1 + x)`, precise near 0.",
    example="[0, 1] -> [0.0, 0.693]",
    domain=_within_one,
)
log2 = unary(
    "log2",
    np.log2,
    lambda x, y: 1 / (x * math.log(2)),
    "The logarithm to base 2.",
    example="[1, 8] -> [0.0, 3.0]",
    domain=_positive,
    tensorflow="tf.math.log(x) / math.log(2)",
)
log10 = unary(
    "log10",
    np.log10,
    lambda x, y: 1 / (x * math.log(10)),
    "The logarithm to base 10.",
    example="[1, 100] -> [0.0, 2.0]",
    domain=_positive,
    tensorflow="tf.math.log(x) / math.log(10)",
)
erf = unary(
    "erf",
    lambda x: np.vectorize(math.erf, otypes=[float])(x),
    lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    "The error function.",
    example="[0, 1] -> [0.0, 0.843]",
    jax="jax.lax.erf(x)",
)

sin = unary("sin", np.sin, lambda x, y: np.cos(x), "The sine.", example="[0, 1] -> [0.0, 0.841]")
cos = unary("cos", np.cos, lambda x, y: -np.sin(x), "The cosine.", example="[0, 1] -> [1.0, 0.54]")
tan = unary(
    "tan",
    np.tan,
    lambda x, y: 1 + y * y,
    "The tangent.",
    example="[0, 1] -> [0.0, 1.557]",
    domain=_within_one,
)
asin = unary(
    "asin",
    np.arcsin,
    lambda x, y: (1 - x * x) ** -0.5,
    "The inverse sine.",
    example="[0, 1] -> [0.0, 1.571]",
    domain=_within_one,
)
acos = unary(
    "acos",
    np.arccos,
    lambda x, y: -((1 - x * x) ** -0.5),
    "The inverse cosine.",
    example="[0, 1] -> [1.571, 0.0]",
    domain=_within_one,
)
atan = unary(
    "atan",
    np.arctan,
    lambda x, y: 1 / (1 + x * x),
    "The inverse tangent.",
    example="[0, 1] -> [0.0, 0.785]",
)
sinh = unary(
    "sinh",
    np.sinh,
    lambda x, y: np.cosh(x),
    "The hyperbolic sine.",
    example="[0, 1] -> [0.0, 1.175]",
)
cosh = unary(
    "cosh",
    np.cosh,
    lambda x, y: np.sinh(x),
    "The hyperbolic cosine.",
    example="[0, 1] -> [1.0, 1.543]",
)
tanh = unary(
    "tanh",
    np.tanh,
    lambda x, y: 1 - y * y,
    "The hyperbolic tangent.",
    example="[0, 1] -> [0.0, 0.762]",
    tensorflow="tf.tanh(x)",
)
asinh = unary(
    "asinh",
    np.arcsinh,
    lambda x, y: 1 / np.cosh(y),
    "The inverse hyperbolic sine.",
    example="[0, 1] -> [0.0, 0.881]",
    **_widened("asinh"),
)
acosh = unary(
    "acosh",
    np.arccosh,
    lambda x, y: 1 / np.sinh(y),
    "The inverse hyperbolic cosine.",
    example="[1, 2] -> [0.0, 1.317]",
    domain=lambda x: x * x + 1.25,
    **_widened("acosh"),
)
atanh = unary(
    "atanh",
    np.arctanh,
    lambda x, y: 1 / (1 - x * x),
    "The inverse hyperbolic tangent.",
    example="[0, 0.5] -> [0.0, 0.549]",
    domain=_within_one,
)

ATAN2 = elementwise(
    "atan2",
    {"a": "float", "b": "float"},
    np.arctan2,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
    is_singular=always,
    torch="torch.atan2(tensor(a), tensor(b))",
    jax="jnp.arctan2(a, b)",
    tensorflow="tf.math.atan2(tensor(a), tensor(b))",
    trials=(trial(lambda a, b: (atan2(a, b), atan2(0.5, b), hypot(a, b)), "... n", "n"),),
)


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y). Its gradient at the origin is 0.

    >>> run(lambda: ops.atan2(1, -1)).round(3).item()
    2.356
    """
    a, b = promoted(y, x, kind="float")
    is_origin = (a == 0) & (b == 0)
    return ATAN2(*(where(is_origin, stop_gradient(side), side) for side in (a, b)))


def hypot(a: Operand, b: Operand) -> Tensor:
    """`sqrt(a**2 + b**2)`, without overflow. Its gradient at the origin is 0.

    >>> run(lambda: ops.hypot(3, 4))
    array(5.)
    """
    a, b = promoted(a, b, kind="float")
    longer = stop_gradient(maximum(abs(a), abs(b)))
    length = where(longer == 0, 0, longer * sqrt(square(a / longer) + square(b / longer)))
    return where(isinf(a) | isinf(b), math.inf, length)


LOGADDEXP = elementwise(
    "logaddexp",
    {"a": "float", "b": "float"},
    np.logaddexp,
    lambda g, y, a, b: g * np.exp(a - y),
    lambda g, y, a, b: g * np.exp(b - y),
    is_singular=always,
    rounding="absolute",
    torch="torch.logaddexp(tensor(a), tensor(b))",
    jax="jnp.logaddexp(a, b)",
    tensorflow="iso.logaddexp(tensor(a), tensor(b))",
    trials=(trial(lambda a, b: (logaddexp(a, b), logaddexp(0, 99 * b)), "... n", "n"),),
)


def logaddexp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow.

    >>> run(lambda: ops.logaddexp(1000, 1000)).round(3).item()
    1000.693
    """
    a, b = promoted(a, b, kind="float")
    is_impossible = (a == -math.inf) & (b == -math.inf)  # there the gradient would be 0 / 0
    total = LOGADDEXP(where(is_impossible, 0, a), where(is_impossible, 0, b))
    return where(is_impossible, -math.inf, total)
