"""Comparisons, and choosing between values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec.ir import dtypes
from isolayer.spec.ops.record import (
    Kind,
    Op,
    Operand,
    as_tensor,
    elementwise,
    everywhere,
    trial,
    unary,
)
from isolayer.spec.tensor import Tensor


def _test(name: str, numpy: Callable[..., Any], spelling: str, kind: Kind) -> Op:
    """An exact op of two operands that gives bools."""
    operands = {"a": kind, "b": kind}
    return elementwise(
        name, operands, numpy, dtype=dtypes.BOOL, rounding="exact", **everywhere(spelling)
    )


EQUAL = _test("equal", np.equal, "a == b", "any")
NOT_EQUAL = _test("not_equal", np.not_equal, "a != b", "any")
LESS = _test("less", np.less, "a < b", "number")
LESS_EQUAL = _test("less_equal", np.less_equal, "a <= b", "number")
GREATER = _test("greater", np.greater, "a > b", "number")
GREATER_EQUAL = _test("greater_equal", np.greater_equal, "a >= b", "number")
LOGICAL_AND = _test("logical_and", np.logical_and, "a & b", "bool")
LOGICAL_OR = _test("logical_or", np.logical_or, "a | b", "bool")
LOGICAL_XOR = _test("logical_xor", np.logical_xor, "a ^ b", "bool")


def equal(a: Operand, b: Operand) -> Tensor:
    return EQUAL(a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return NOT_EQUAL(a, b)


def less(a: Operand, b: Operand) -> Tensor:
    return LESS(a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    return LESS_EQUAL(a, b)


def greater(a: Operand, b: Operand) -> Tensor:
    return GREATER(a, b)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    return GREATER_EQUAL(a, b)


def logical_and(a: Operand, b: Operand) -> Tensor:
    return LOGICAL_AND(a, b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    return LOGICAL_OR(a, b)


LOGICAL_NOT = elementwise(
    "logical_not", {"x": "bool"}, np.logical_not, rounding="exact", **everywhere("~x")
)


def logical_not(x: Operand) -> Tensor:
    return LOGICAL_NOT(x)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    return LOGICAL_XOR(a, b)


def _property(name: str, doc: str, **spellings: Any) -> Callable[[Operand], Tensor]:
    return unary(
        name,
        getattr(np, name),
        None,
        doc,
        domain=lambda x: where(x > 1, np.inf, where(x < -1, np.nan, x)),
        dtype=dtypes.BOOL,
        rounding="exact",
        **spellings,
    )


isnan = _property("isnan", "Whether each entry is NaN.", tensorflow="tf.math.is_nan(x)")
isinf = _property("isinf", "Whether each entry is infinite.", tensorflow="tf.math.is_inf(x)")
isfinite = _property(
    "isfinite", "Whether each entry is neither NaN nor infinite.", tensorflow="tf.math.is_finite(x)"
)
signbit = _property(
    "signbit",
    "Whether each entry is negative or -0.",
    tensorflow="(x < 0) | ((x == 0) & (1 / x < 0))",
)


WHERE = elementwise(
    "where",
    {"condition": "bool", "a": "any", "b": "any"},
    np.where,
    None,
    lambda g, y, condition, a, b: np.where(condition, g, 0),
    lambda g, y, condition, a, b: np.where(condition, 0, g),
    rounding="exact",
    torch="torch.where(condition, a, b)",
    jax="jnp.where(condition, a, b)",
    tensorflow="tf.where(condition, tensor(a), b)",
    trials=(
        trial(lambda taken, a, b: where(taken, a, b), "bool[n]", "... n", "n"),
        trial(lambda x: (where(x > 0, 1.5, x), where(x > 0, 1, 0.5)), "... n"),
        trial(lambda x, y: where(x <= 0, y, x**0.5 * y), "n", "... n"),
    ),
)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere.

    An elementwise expression that feeds only one branch adds exactly 0 to gradients where that
    branch is not taken, even if it is NaN or infinite there.
    """
    return WHERE(condition, a, b)


STOP_GRADIENT = elementwise(
    "stop_gradient",
    {"x": "float"},
    np.asarray,
    rounding="exact",
    torch="x.detach()",
    jax="jax.lax.stop_gradient(x)",
    tensorflow="tf.stop_gradient(x)",
    trials=(trial(lambda x: x * stop_gradient(x), "... n"),),
)


def stop_gradient(x: Operand) -> Tensor:
    """The same values, as a constant."""
    x = as_tensor(x)
    return STOP_GRADIENT(x) if dtypes.is_float(x.dtype) else x
