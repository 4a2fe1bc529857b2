"""Elementwise arithmetic."""

import math
from typing import Any

import numpy as np

from isolayer.spec import dtypes
from isolayer.spec.errors import SpecError
from isolayer.spec.ops.logic import logical_and, logical_or
from isolayer.spec.ops.record import (
    ASTYPE,
    Operand,
    always,
    as_tensor,
    elementwise,
    everywhere,
    trial,
)
from isolayer.spec.tensor import Tensor


def astype(x: Operand, dtype: Any) -> Tensor:
    """Converts to bool, int, float (the model's own), a named float, or another's `.dtype`."""
    x, dtype = as_tensor(x), dtypes.parse(dtype)
    return x if x.dtype == dtype else ASTYPE(x, dtype=dtype)


def _are_bool(*operands: Operand) -> bool:
    return all(getattr(x, "dtype", type(x).__name__) == dtypes.BOOL for x in operands)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


ADD = elementwise(
    "add",
    {"a": "number", "b": "number"},
    np.add,
    lambda g, y, a, b: g,
    lambda g, y, a, b: g,
    rounding="exact_if_short",
    **everywhere("a + b"),
)


def add(a: Operand, b: Operand) -> Tensor:
    return logical_or(a, b) if _are_bool(a, b) else ADD(a, b)


SUBTRACT = elementwise(
    "subtract",
    {"a": "number", "b": "number"},
    np.subtract,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g,
    rounding="exact_if_short",
    **everywhere("a - b"),
)


def subtract(a: Operand, b: Operand) -> Tensor:
    return SUBTRACT(a, b)


MULTIPLY = elementwise(
    "multiply",
    {"a": "number", "b": "number"},
    np.multiply,
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    steep=lambda a, b: not (_is_finite_number(a) or _is_finite_number(b)),
    rounding="exact_if_short",
    **everywhere("a * b"),
)


def multiply(a: Operand, b: Operand) -> Tensor:
    return logical_and(a, b) if _are_bool(a, b) else MULTIPLY(a, b)


DIVIDE = elementwise(
    "divide",
    {"a": "float", "b": "float"},
    np.divide,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * y / b,
    steep=lambda a, b: not (_is_finite_number(b) and b),
    trials=(
        trial(lambda a, b: a / (b * b + 0.5), "... n", "n"),
        trial(lambda a, b: a / (b * b + 1), "int[n]", "int[n]"),
    ),
    **everywhere("a / b"),
)


def divide(a: Operand, b: Operand) -> Tensor:
    """True division: the result is a float even for two ints."""
    return DIVIDE(a, b)


NEGATIVE = elementwise(
    "negative",
    {"x": "number"},
    np.negative,
    lambda g, y, x: -g,
    rounding="exact",
    **everywhere("-x"),
)


def negative(x: Operand) -> Tensor:
    return NEGATIVE(x)


ABS = elementwise(
    "abs",
    {"x": "number"},
    np.abs,
    lambda g, y, x: g * np.sign(x),
    rounding="exact",
    choices=np.sign,
    torch="x.abs()",
    jax="x * jnp.sign(x)",  # jnp.abs has slope 1 at 0
    tensorflow="tf.abs(x)",
)


def abs(x: Operand) -> Tensor:
    """The magnitude. Its gradient at 0 is 0."""
    return ABS(x)


POW = elementwise(
    "pow",
    {"x": "number"},
    lambda x, exponent: np.power(x, exponent),
    lambda g, y, x, exponent: g * exponent * np.power(x, exponent - 1.0) if exponent else g * 0,
    steep=always,
    torch="x ** exponent",
    jax="x ** exponent",
    tensorflow=lambda x, exponent: "x ** exponent" if exponent else "tf.where(False, x, 1)",
    trials=(trial(lambda x: (x**3, x**0, (x * x + 1) ** -0.5, 2**x), "... n"),),
)


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.generic | np.ndarray) and value.ndim == 0


def pow(x: Any, exponent: Any) -> Tensor:
    """`x ** exponent`, where one of the two is a Python number. `x ** 0` has gradient 0."""
    x, exponent = (v.item() if _is_numpy_number(v) else v for v in (x, exponent))
    if isinstance(exponent, int | float):
        x = as_tensor(x)
        if not dtypes.is_float(x.dtype) and (isinstance(exponent, float) or exponent < 0):
            x = astype(x, float)
        return POW(x, exponent=int(exponent) if exponent % 1 == 0 else exponent)
    if isinstance(x, int | float) and x > 0:
        return exp(multiply(exponent, math.log(x)))
    raise SpecError(
        "ops.pow needs a number as its exponent, or a positive number as its base. "
        "For a positive x, write ops.exp(exponent * ops.log(x))."
    )


EXP = elementwise(
    "exp",
    {"x": "float"},
    np.exp,
    lambda g, y, x: g * y,
    steep=always,
    torch="torch.exp(x)",
    jax="jnp.exp(x)",
    tensorflow="tf.exp(x)",
)


def exp(x: Operand) -> Tensor:
    return EXP(x)


LOG = elementwise(
    "log",
    {"x": "float"},
    np.log,
    lambda g, y, x: g / x,
    steep=always,
    torch="torch.log(x)",
    jax="jnp.log(x)",
    tensorflow="tf.math.log(x)",
    trials=(trial(lambda x: log(x * x + 0.25), "... n"),),
)


def log(x: Operand) -> Tensor:
    return LOG(x)


SQRT = elementwise(
    "sqrt",
    {"x": "float"},
    np.sqrt,
    lambda g, y, x: g / (2 * y),
    steep=always,
    torch="torch.sqrt(x)",
    jax="jnp.sqrt(x)",
    tensorflow="tf.sqrt(x)",
    trials=(trial(lambda x: sqrt(x * x + 0.25), "... n"),),
)


def sqrt(x: Operand) -> Tensor:
    return SQRT(x)
