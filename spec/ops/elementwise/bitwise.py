"""Operations on the bits of ints. On bools, `& | ^ ~` are the logical ones."""

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ops.elementwise import logic
from isolayer.spec.ops.record import Op, Operand, as_tensor, elementwise, trial
from isolayer.spec.tensor import Tensor

_TRIALS = (
    trial(
        lambda a, b: (a & b, a | 5, 3 ^ b, ~a, a << (b % 8), a >> (b % 8), 1 << (b % 8)),
        "int[... n]",
        "int[n]",
    ),
)


def _binary(name: str, numpy: np.ufunc, symbol: str) -> Op:
    return elementwise(
        name,
        {"a": "number", "b": "number"},
        numpy,
        torch=f"a {symbol} b",
        jax=f"a {symbol} b",
        tensorflow=f"tf.bitwise.{numpy.__name__}(tensor(a), b)",
        trials=_TRIALS,
    )


AND = _binary("bitwise_and", np.bitwise_and, "&")
OR = _binary("bitwise_or", np.bitwise_or, "|")
XOR = _binary("bitwise_xor", np.bitwise_xor, "^")
LEFT_SHIFT = _binary("bitwise_left_shift", np.left_shift, "<<")
RIGHT_SHIFT = _binary("bitwise_right_shift", np.right_shift, ">>")


def _apply(of_ints: Op, of_bools: Op, a: Operand, b: Operand) -> Tensor:
    kinds = {as_tensor(x).dtype for x in (a, b)}
    if any(map(dtypes.is_float, kinds)):
        raise SpecError(
            f"ops.{of_ints.name} takes bools or ints, not floats. Put each comparison in "
            "brackets, as in (x > 0) & (x < 1), or convert with ops.astype."
        )
    return (of_bools if kinds == {dtypes.BOOL} else of_ints)(a, b)


def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """`a & b`, for ints or bools.

    >>> run(lambda: ops.bitwise_and(0b110, 0b011))
    array(2)
    """
    return _apply(AND, logic.LOGICAL_AND, a, b)


def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """`a | b`, for ints or bools.

    >>> run(lambda: ops.bitwise_or(0b110, 0b011))
    array(7)
    """
    return _apply(OR, logic.LOGICAL_OR, a, b)


def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """`a ^ b`, for ints or bools.

    >>> run(lambda: ops.bitwise_xor(0b110, 0b011))
    array(5)
    """
    return _apply(XOR, logic.LOGICAL_XOR, a, b)


def bitwise_left_shift(a: Operand, b: Operand) -> Tensor:
    """`a << b`, for ints.

    >>> run(lambda: ops.bitwise_left_shift([1, 3], 2))
    array([ 4, 12])
    """
    return _apply(LEFT_SHIFT, LEFT_SHIFT, a, b)


def bitwise_right_shift(a: Operand, b: Operand) -> Tensor:
    """`a >> b`, for ints. It keeps the sign.

    >>> run(lambda: ops.bitwise_right_shift([12, -5], 2))
    array([ 3, -2])
    """
    return _apply(RIGHT_SHIFT, RIGHT_SHIFT, a, b)


def bitwise_invert(x: Operand) -> Tensor:
    """`~x`, for ints or bools.

    >>> run(lambda: ops.bitwise_invert([0, 5]))
    array([-1, -6])
    """
    x = as_tensor(x)
    return -1 - x if x.dtype == dtypes.INT else logic.logical_not(x)
