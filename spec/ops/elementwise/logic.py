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


def _comparison(name: str, numpy: np.ufunc, spelling: str, kind: Kind) -> Op:
    """An exact op of two operands that gives bools."""
    operands = {"a": kind, "b": kind}
    return elementwise(
        name, operands, numpy, dtype=dtypes.BOOL, rounding="exact", **everywhere(spelling)
    )


EQUAL = _comparison("equal", np.equal, "a == b", "any")
NOT_EQUAL = _comparison("not_equal", np.not_equal, "a != b", "any")
LESS = _comparison("less", np.less, "a < b", "number")
LESS_EQUAL = _comparison("less_equal", np.less_equal, "a <= b", "number")
GREATER = _comparison("greater", np.greater, "a > b", "number")
GREATER_EQUAL = _comparison("greater_equal", np.greater_equal, "a >= b", "number")
LOGICAL_AND = _comparison("logical_and", np.logical_and, "a & b", "bool")
LOGICAL_OR = _comparison("logical_or", np.logical_or, "a | b", "bool")
LOGICAL_XOR = _comparison("logical_xor", np.logical_xor, "a ^ b", "bool")


def equal(a: Operand, b: Operand) -> Tensor:
    """`a == b` for each entry, like `torch.eq`.

    >>> run(lambda: ops.equal([1, 2, 3], 2))
    array([False, True, False])
    """
    return EQUAL(a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """`a != b` for each entry.

    >>> run(lambda: ops.not_equal([1, 2, 3], 2))
    array([ True, False,  True])
    """
    return NOT_EQUAL(a, b)


def less(a: Operand, b: Operand) -> Tensor:
    """`a < b` for each entry.

    >>> run(lambda: ops.less([1, 2, 3], 2))
    array([ True, False, False])
    """
    return LESS(a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    """`a <= b` for each entry.

    >>> run(lambda: ops.less_equal([1, 2, 3], 2))
    array([ True,  True, False])
    """
    return LESS_EQUAL(a, b)


def greater(a: Operand, b: Operand) -> Tensor:
    """`a > b` for each entry.

    >>> run(lambda: ops.greater([1, 2, 3], 2))
    array([False, False, True])
    """
    return GREATER(a, b)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    """`a >= b` for each entry.

    >>> run(lambda: ops.greater_equal([1, 2, 3], 2))
    array([False, True, True])
    """
    return GREATER_EQUAL(a, b)


def logical_and(a: Operand, b: Operand) -> Tensor:
    """`a & b`, for bools.

    >>> run(lambda: ops.logical_and([True, False], True))
    array([ True, False])
    """
    return LOGICAL_AND(a, b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """`a | b`, for bools.

    >>> run(lambda: ops.logical_or([True, False], True))
    array([ True,  True])
    """
    return LOGICAL_OR(a, b)


LOGICAL_NOT = elementwise(
    "logical_not", {"x": "bool"}, np.logical_not, rounding="exact", **everywhere("~x")
)


def logical_not(x: Operand) -> Tensor:
    """`~x`, for bools.

    >>> run(lambda: ops.logical_not([True, False]))
    array([False, True])
    """
    return LOGICAL_NOT(x)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    """`a ^ b`, for bools.

    >>> run(lambda: ops.logical_xor([True, False], True))
    array([False, True])
    """
    return LOGICAL_XOR(a, b)


def _predicate(name: str, doc: str, example: str, **spellings: Any) -> Callable[[Operand], Tensor]:
    return unary(
        name,
        getattr(np, name),
        None,
        doc,
        example=example,
        domain=lambda x: where(x > 1, np.inf, where(x < -1, np.nan, x)),
        dtype=dtypes.BOOL,
        rounding="exact",
        **spellings,
    )


isnan = _predicate(
    "isnan",
    "Whether each entry is NaN.",
    example="[1, np.nan, np.inf] -> [False, True, False]",
    tensorflow="tf.math.is_nan(x)",
)
isinf = _predicate(
    "isinf",
    "Whether each entry is infinite.",
    example="[1, np.nan, np.inf] -> [False, False, True]",
    tensorflow="tf.math.is_inf(x)",
)
isfinite = _predicate(
    "isfinite",
    "Whether each entry is neither NaN nor infinite.",
    example="[1, np.nan, np.inf] -> [True, False, False]",
    tensorflow="tf.math.is_finite(x)",
)
signbit = _predicate(
    "signbit",
    "Whether each entry is negative or -0.",
    example="[-1.0, -0.0, 0.0] -> [True, True, False]",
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

    >>> run(lambda: ops.where([True, False], [1, 2], 0))
    array([1, 0])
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
    """The same values with no gradient, like `Tensor.detach`.

    >>> run(lambda: ops.stop_gradient([1.0, 2.0]))
    array([1., 2.])
    """
    x = as_tensor(x)
    return STOP_GRADIENT(x) if dtypes.is_float(x.dtype) else x
