"""Matrix products."""

import math

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import (
    TensorType,
    agree,
    agree_shapes,
    broadcast,
    expose,
    rank,
    show,
    with_rank,
)
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.record import Op, Operand, errors_of, promoted, trial
from isolayer.spec.tensor import Tensor


def _matmul_type(a: TensorType, b: TensorType) -> TensorType:
    if not dtypes.is_float(a.dtype):
        raise SpecError("neither operand is a float. Convert one with ops.astype(x, float).")
    message = (
        f"the shapes {show(a.shape)} and {show(b.shape)} cannot be multiplied. The last axis of "
        "the first must match the rows of the second: check the sizes, or transpose with .T."
    )
    left, right = expose(a.shape, back=1), expose(b.shape, back=2)
    if not left or not right:
        raise SpecError(message)
    agree(left[-1], right[-2:][0], message)
    if len(right) <= 2:
        return TensorType(left[:-1] + right[1:], a.dtype)
    left = expose(left, back=2)
    return TensorType(broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[-1:], a.dtype)


def _as_matrices(g: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    if b.ndim == 1:
        g, b = g[..., None], b[:, None]
    if a.ndim == 1:
        g, a = g[..., None, :], a[None]
    return g, a, b


def _left_pullback(g: Array, y: Array, a: Array, b: Array) -> Array:
    g, _, right = _as_matrices(g, a, b)
    return g @ right.mT


def _right_pullback(g: Array, y: Array, a: Array, b: Array) -> Array:
    g, left, _ = _as_matrices(g, a, b)
    if b.ndim <= 2:  # one sum over all rows, and not a matrix for each entry of the batch
        g, left = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (g, left))
    return left.mT @ g if b.ndim > 1 else (left.mT @ g)[..., 0]


def _tensorflow_spelling(a: TensorType, b: TensorType) -> str:
    are_matrices = (rank(a.shape) == 2) is True and (rank(b.shape) == 2) is True
    return "a @ b" if are_matrices else "iso.matmul(a, b)"


MATMUL = Op(
    "matmul",
    {"a": "number", "b": "number"},
    _matmul_type,
    np.matmul,
    (_left_pullback, _right_pullback),
    {"torch": "a @ b", "jax": "a @ b", "tensorflow": _tensorflow_spelling},
    rounding="exact_if_short",
    trials=(
        trial(lambda a, b: a @ b, "... k", "k n"),
        trial(lambda a, b: a @ b, "... m k", "... k n"),
        trial(lambda a, b: (a @ b, b @ b, b @ a.mT), "batch m k", "k"),
    ),
)


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, with NumPy's rules for vectors and for leading axes.

    >>> run(lambda: ops.matmul([[1.0, 2.0], [3.0, 4.0]], [1, 10]))
    array([21., 43.])
    """
    return MATMUL(a, b)


@fused(
    trial(lambda x, w, b: (linear(x, w, b), linear(w.T, w, b)), "... k", "k n", "n"),
    torch="iso.linear(x, weight, bias)",
)
def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return MATMUL(x, weight) + bias


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight + bias`. The weight is [n_in, n_out]: the transpose of `nn.Linear`'s.

    PyTorch's autocast treats it as one op.

    >>> run(lambda: ops.linear([1, 2], [[1], [10]], [0.5]))
    array([21.5])
    """
    with errors_of("linear"):
        x, weight, bias = promoted(x, weight, bias, kind="float")
        message = f"the weight has shape {show(weight.shape)}. Give a matrix, [n_in, n_out]."
        n_out = with_rank(weight.type.shape, 2, message)[1:]
        if bias is None:
            return MATMUL(x, weight)
        message = f"the bias has shape {show(bias.shape)}, but should have {show(n_out)}."
        agree_shapes(n_out, bias.type.shape, message)
        return _linear(x, weight, bias)
