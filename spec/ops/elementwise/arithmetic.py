"""Elementwise arithmetic."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.sizes import Size
from isolayer.spec.ops.elementwise.logic import logical_and, logical_or, stop_gradient, where
from isolayer.spec.ops.record import (
    Operand,
    Spelling,
    always,
    as_tensor,
    converted,
    elementwise,
    everywhere,
    overflows_half,
    promoted,
    trial,
    unary,
    underflows_half,
)
from isolayer.spec.tensor import Tensor


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """Converts to another dtype: bool, int, float (the model's own), a named float or `y.dtype`.

    A real tensor may also become `complex`.

    >>> run(lambda: ops.astype([1.7, -1.7], int))
    array([ 1, -1])
    """
    return converted(x, dtypes.parse(dtype, may_be_complex=True))


def _are_bool(*operands: Operand) -> bool:
    return all(getattr(x, "dtype", type(x).__name__) == dtypes.BOOL for x in operands)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _scaling_spellings(name: str, usual: str) -> dict[str, Any]:
    """JAX and TensorFlow would round a number to the tensor's dtype, and float16 is narrow."""

    def may_not_fit(x: object) -> bool:
        return underflows_half(x) or overflows_half(x) or isinstance(x, Size)

    def spelling(module: str) -> Spelling:
        def pick(*operands: object) -> str:
            may_be_half = any(
                isinstance(x, TensorType) and x.dtype in (dtypes.FLOAT, "float16") for x in operands
            )
            if may_be_half and any(map(may_not_fit, operands)):
                return f"iso.widened({module}.{name}, number(a), number(b))"
            return usual

        return pick

    return {"torch": usual, "jax": spelling("jnp"), "tensorflow": spelling("tf")}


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
    """`a + b`, with broadcasting.

    >>> run(lambda: ops.add([1, 2], 10))
    array([11, 12])
    """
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
    """`a - b`, with broadcasting.

    >>> run(lambda: ops.subtract([1, 2], 10))
    array([-9, -8])
    """
    return SUBTRACT(a, b)


MULTIPLY = elementwise(
    "multiply",
    {"a": "number", "b": "number"},
    np.multiply,
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    is_singular=lambda a, b: not (_is_finite_number(a) or _is_finite_number(b)),
    rounding="exact_if_short",
    **_scaling_spellings("multiply", "a * b"),
)


def multiply(a: Operand, b: Operand) -> Tensor:
    """`a * b`, with broadcasting.

    >>> run(lambda: ops.multiply([1, 2], 10))
    array([10, 20])
    """
    return logical_and(a, b) if _are_bool(a, b) else MULTIPLY(a, b)


DIVIDE = elementwise(
    "divide",
    {"a": "float", "b": "float"},
    np.divide,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * y / b,
    is_singular=lambda a, b: not (_is_finite_number(b) and b),
    trials=(
        trial(lambda a, b: a / (b * b + 0.5), "... n", "n"),
        trial(lambda a, b: a / (b * b + 1), "int[n]", "int[n]"),
    ),
    **_scaling_spellings("divide", "a / b"),
)


def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`. The result is a float even for two ints.

    >>> run(lambda: ops.divide([1, 2], 2))
    array([0.5, 1. ])
    """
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
    """`-x`.

    >>> run(lambda: ops.negative([1, -2]))
    array([-1, 2])
    """
    return NEGATIVE(x)


def positive(x: Operand) -> Tensor:
    """`+x`, which is `x`.

    >>> run(lambda: ops.positive([1, -2]))
    array([ 1, -2])
    """
    return as_tensor(x)


_DIVISIONS = (
    trial(
        lambda a, b: (a % (b * b + 0.7), a // (-0.7 - b * b), a % 1.3, 2.1 // (b * b + 1)),
        "... n",
        "n",
    ),
    trial(
        lambda a, b: (a % (b * b + 1), a // (-1 - b * b), a // 3, -7 % (b * b + 2)),
        "int[n]",
        "int[n]",
    ),
)

REMAINDER = elementwise(
    "remainder",
    {"a": "number", "b": "number"},
    np.remainder,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g * np.floor_divide(a, b),
    is_singular=always,
    rounding="exact_if_short",
    choices=np.floor_divide,
    trials=_DIVISIONS,
    torch="tensor(a) % b",  # a number on the left has no derivative
    jax="a % b",
    tensorflow="a % b",
)


def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, which has the sign of `b`.

    >>> run(lambda: ops.remainder([7, -7], 3))
    array([1, 2])
    """
    return REMAINDER(a, b)


def _floor_divide_spelling(usual: str, of_floats: str) -> Spelling:
    def pick(*operands: object) -> str:
        is_float = any(isinstance(x, TensorType) and dtypes.is_float(x.dtype) for x in operands)
        return of_floats if is_float else usual

    return pick


FLOOR_DIVIDE = elementwise(
    "floor_divide",
    {"a": "number", "b": "number"},
    np.floor_divide,
    lambda g, y, a, b: np.zeros_like(g),
    lambda g, y, a, b: np.zeros_like(g),
    rounding="exact_if_short",
    choices=np.floor_divide,
    is_flat=always,
    trials=_DIVISIONS,
    torch=_floor_divide_spelling("a // b", "iso.floor_divide(tensor(a), tensor(b))"),
    jax=_floor_divide_spelling("a // b", "iso.floor_divide(a, b)"),
    tensorflow=_floor_divide_spelling("a // b", "iso.floor_divide(tensor(a), tensor(b))"),
)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`, which rounds down.

    >>> run(lambda: ops.floor_divide([7, -7], 2))
    array([ 3, -4])
    """
    return FLOOR_DIVIDE(a, b)


square = unary(
    "square",
    np.square,
    lambda x, y: 2 * x,
    "`x * x`.",
    example="[-2, 3] -> [4, 9]",
    kind="number",
    rounding="exact_if_short",
)
sqrt = unary(
    "sqrt",
    np.sqrt,
    lambda x, y: 0.5 / y,
    "The square root.",
    example="[4, 2] -> [2.0, 1.414]",
    domain=lambda x: x * x + 0.25,
)
rsqrt = unary(
    "rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda x, y: -0.5 * y / x,
    "`1 / sqrt(x)`.",
    example="[4, 2] -> [0.5, 0.707]",
    domain=lambda x: x * x + 0.25,
    jax="jax.lax.rsqrt(x)",
)


def reciprocal(x: Operand) -> Tensor:
    """`1 / x`.

    >>> run(lambda: ops.reciprocal([2, 4]))
    array([0.5 , 0.25])
    """
    return divide(1, x)


POW = elementwise(
    "pow",
    {"x": "number"},
    lambda x, exponent: np.power(x, exponent),
    lambda g, y, x, exponent: g * exponent * np.power(x, exponent - 1.0) if exponent else g * 0,
    is_singular=always,
    is_flat=lambda exponent: exponent == 0,
    torch="x ** exponent",
    jax="x ** exponent",
    tensorflow=lambda x, exponent: "x ** exponent" if exponent else "tf.where(False, x, 1)",
    trials=(trial(lambda x: (x**3, x**0, (x * x + 1) ** -0.5, (x * x + 1) ** 1.3), "... n"),),
)

POWER = elementwise(
    "power",
    {"a": "number", "b": "number"},
    lambda a, b: np.power(a, b, dtype=np.float64),
    lambda g, y, a, b: g * b * np.power(a, b - 1.0),
    lambda g, y, a, b: g * y * np.log(a),
    is_singular=always,
    trials=(
        trial(lambda a, b: ((a * a + 0.5) ** b, 2**a), "... n", "n"),
        trial(lambda a, b: ((a * a + 1) ** (b % 3), (b % 4) ** (b % 3)), "... n", "int[n]"),
    ),
    **everywhere("a ** b"),
)


def _as_python_number(value: Operand) -> Operand:
    is_scalar = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
    return np.asarray(value).item() if is_scalar else value


def pow(x: Operand, exponent: Operand) -> Tensor:
    """`x ** exponent`. `x ** 0` has gradient 0, and so has the exponent where `x <= 0`.

    >>> run(lambda: ops.pow([2, 3], 2))
    array([4, 9])
    """
    x, exponent = _as_python_number(x), _as_python_number(exponent)
    if isinstance(exponent, int | float):
        x = as_tensor(x)
        if abs(exponent) == 0.5:  # as NumPy and PyTorch read it, which shows at -inf
            return sqrt(x) if exponent > 0 else rsqrt(x)
        if not dtypes.is_float(x.dtype) and (isinstance(exponent, float) or exponent < 0):
            x = astype(x, float)
        return POW(x, exponent=int(exponent) if exponent % 1 == 0 else exponent)
    if isinstance(x, int | float) and x > 0:
        return POWER(x, exponent)
    x, exponent = promoted(x, exponent, kind="number")
    if not dtypes.is_float(x.dtype):
        return POWER(x, exponent)
    base = where((x == 0) & (exponent == 0), 1, x)
    return POWER(base, where(x > 0, exponent, stop_gradient(exponent)))
