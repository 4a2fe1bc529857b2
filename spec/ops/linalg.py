"""Linear algebra, with the names of the array API standard. Leading axes are a batch."""

import math
from numbers import Real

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
from isolayer.spec.ops import spreads  # its `norm` here would pass for NumPy's, which differs
from isolayer.spec.ops.creation import arange, eye
from isolayer.spec.ops.decompositions import cholesky, eigh, qr, svdvals
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import GATHER
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.matrices import matrix_sizes, smaller
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import Op, Operand, as_tensor, errors_of, promoted, trial
from isolayer.spec.ops.solvers import det, inv, slogdet, solve, solve_triangular
from isolayer.spec.tensor import Tensor

__all__ = [
    "cholesky",
    "det",
    "diagonal",
    "eigh",
    "inv",
    "matrix_norm",
    "outer",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svdvals",
    "trace",
]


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
    takes_complex=True,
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


def outer(a: Operand, b: Operand) -> Tensor:
    """The matrix `a[i] * b[j]` of two vectors.

    >>> run(lambda: ops.linalg.outer([1, 2], [1, 10]))
    array([[ 1, 10], [ 2, 20]])
    """
    with errors_of("linalg.outer"):
        a, b = promoted(a, b, kind="number")
        for x in (a, b):
            message = f"{x.type} is no vector. For batches, write a[..., None] * b[..., None, :]."
            with_rank(x.type.shape, 1, message)
        return a[..., None] * b


def _diagonals_trial(x: Tensor) -> tuple[Tensor, ...]:
    return diagonal(x), trace(x, offset=1), diag(diagonal(x[0], offset=-1), 1), matrix_norm(x, 1)


@fused(
    trial(_diagonals_trial, "batch m n"),
    takes_complex=True,
    torch="x.diagonal(offset, -2, -1)",
    jax="x.diagonal(offset, -2, -1)",
)
def _diagonal(x: Tensor, *, offset: int) -> Tensor:
    batch, rows, columns = matrix_sizes(x.type)
    down, right = smaller(rows, max(-offset, 0)), smaller(columns, max(offset, 0))
    places = arange(smaller(rows - down, columns - right)) * (columns + 1) + down * columns + right
    return GATHER(reshape(x, (*batch, rows * columns)), places, axis=-1)


def _checked_offset(name: str, offset: object) -> int:
    if not isinstance(offset, int | np.integer):
        raise SpecError(f"{name} is {offset!r}. Give a Python int.")
    return int(offset)


def diagonal(x: Operand, *, offset: int = 0) -> Tensor:
    """The diagonal of the last two axes, or the one that lies `offset` above it.

    >>> run(lambda: ops.linalg.diagonal([[1, 2], [3, 4]]))
    array([1, 4])
    """
    with errors_of("linalg.diagonal"):
        return _diagonal(as_tensor(x), offset=_checked_offset("offset", offset))


def trace(x: Operand, *, offset: int = 0) -> Tensor:
    """The sum of `diagonal`.

    >>> run(lambda: ops.linalg.trace([[1, 2], [3, 4]]))
    array(5)
    """
    with errors_of("linalg.trace"):
        return diagonal(x, offset=offset).sum(-1)


def diag(x: Operand, k: int = 0) -> Tensor:
    """A matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix, as in NumPy.

    >>> run(lambda: ops.diag([1, 2]))
    array([[1, 0], [0, 2]])
    """
    with errors_of("diag"):
        x, k = as_tensor(x), _checked_offset("k", k)
        if (x.ndim == 2) is True:
            return diagonal(x, offset=k)
        if (x.ndim == 1) is not True:
            raise SpecError(
                f"{x.type} is neither one vector nor one matrix. For batches, write "
                "x[..., None] * ops.eye(n), or ops.linalg.diagonal(x)."
            )
        row = pad(x, (max(k, 0), max(-k, 0)))
        return where(eye(row.shape[0], k=k, dtype=bool), row, False)


def matrix_norm(x: Operand, ord: float | str = "fro", *, keepdims: bool = False) -> Tensor:
    """The norm of each matrix in the last two axes. Its gradient at the origin is 0.

    `ord` is "fro"; "nuc", the sum of the singular values; or the largest singular value (2), sum
    of a column's magnitudes (1) or of a row's (`math.inf`). Negative, it takes the smallest.

    >>> run(lambda: ops.linalg.matrix_norm([[1, 2], [2, 4]]))
    array(5.)
    """
    with errors_of("linalg.matrix_norm"):
        [x] = promoted(x, kind="float")
        matrix_sizes(x.type)
        if ord == "fro":
            return spreads.norm(x, axis=(-2, -1), keepdims=keepdims)
        if ord == "nuc":
            y = svdvals(x).sum(-1)
        elif isinstance(ord, Real) and abs(ord) in (1, 2, math.inf):
            sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
            y = sizes.min(-1) if ord < 0 else sizes.max(-1)
        else:
            raise SpecError(f'ord is {ord!r}. Use "fro", "nuc", or 1, 2 or math.inf of any sign.')
        return y[..., None, None] if keepdims else y
