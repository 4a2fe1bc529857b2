"""Decompositions of matrices, with the signs that libraries leave open made definite."""

import contextlib
from typing import NamedTuple

import numpy as np

from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.creation import eye, tril, triu
from isolayer.spec.ops.elementwise.logic import isnan, where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.matrices import (
    is_finite,
    least_singular_value,
    matrix_op,
    matrix_sizes,
    of_finite,
    or_identity,
    real_floats,
    singular_values,
    smaller,
    square_sizes,
)
from isolayer.spec.ops.record import Operand, errors_of, everywhere, trial
from isolayer.spec.ops.solvers import solution
from isolayer.spec.tensor import Tensor

# Entries of an eigenvector that are this near its largest tie with it, so that rounding does not
# choose the sign of (1, -1). Each backend's `eigh` has the same number.
_NEAR = 1 - 2.0**-16


def _symmetric(a: Array) -> Array:
    return a / 2 + a.mT / 2


def _square_type(a: TensorType) -> TensorType:
    batch, n = square_sizes(a)
    return TensorType((*batch, n, n), a.dtype)


_eigenvalues = of_finite(lambda a: np.linalg.eigvalsh(_symmetric(a)), 1)


def _factor(a: Array) -> Array:
    a, factors = _symmetric(a), np.full(a.shape, np.nan)
    for at in np.ndindex(a.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            factors[at] = np.linalg.cholesky(a[at])
    return factors


def _cholesky_pullback(g: Array, y: Array, a: Array) -> Array:
    middle = np.tril(y.mT @ np.tril(g)) * (1 - np.eye(a.shape[-1]) / 2)
    return _symmetric(solution(y.mT, solution(y.mT, middle).mT))


_CHOLESKY = matrix_op(
    "cholesky",
    _square_type,
    of_finite(_factor, 2),
    _cholesky_pullback,
    clearance=lambda a: np.abs(_eigenvalues(a).min(-1, initial=np.inf)),
)


def _trial(x: Tensor) -> tuple[Tensor, ...]:
    a = x + np.array([[2.75, 0.25, 0.5], [0.25, -1.25, 0.75], [-0.5, 1.25, 5.5]])
    factor = cholesky(x @ x.mT + 3 * eye(3) + (x - x.mT))
    return factor, *qr(a[..., :2]), *qr(a[..., :2, :]), *eigh(a), svdvals(a[..., :2])


_TRIAL = trial(_trial, "... 3 3")


def _triangle(x: Tensor, triangle: Tensor) -> Tensor:
    """A bad matrix gives NaN in the other triangle too."""
    return where(isnan(x), x, triangle)


@fused(_TRIAL, **everywhere("iso.cholesky(a)"))
def _cholesky(a: Tensor) -> Tensor:
    factor = _CHOLESKY(a)
    return _triangle(factor, tril(factor))


def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mT` is the symmetric part of `a`, or its transpose.

    A matrix that is not positive definite gives NaN.

    >>> run(lambda: ops.linalg.cholesky([[4, 2], [2, 10]]))
    array([[2., 0.], [1., 3.]])
    """
    with errors_of("linalg.cholesky"):
        factor = _cholesky(*real_floats(a))
        return factor.mT if upper else factor


def _orthonormal_type(a: TensorType) -> TensorType:
    batch, rows, columns = matrix_sizes(a)
    return TensorType((*batch, rows, smaller(rows, columns)), a.dtype)


def _triangular_type(a: TensorType) -> TensorType:
    batch, rows, columns = matrix_sizes(a)
    return TensorType((*batch, smaller(rows, columns), columns), a.dtype)


def _factors(a: Array) -> tuple[Array, Array]:
    q, r = np.linalg.qr(a)
    signs = np.where(np.linalg.diagonal(r) < 0, -1, 1)
    return q * signs[..., None, :], r * signs[..., None]


_orthonormal = of_finite(lambda a: _factors(a)[0], 2)


def _orthonormal_pullback(g: Array, q: Array, a: Array) -> Array:
    """Columns beyond the first square do not count."""
    count, inner = q.shape[-1], -g.mT @ q
    spread = g + q @ (np.tril(inner) + np.tril(inner, -1).mT)
    first = solution(np.triu(q.mT @ a[..., :count]), spread.mT).mT
    return np.concatenate([first, np.zeros_like(a[..., count:])], -1)


def _triangular_pullback(g: Array, r: Array, a: Array) -> Array:
    g, q = np.triu(g), _orthonormal(a)  # r is q.mT @ a
    return q @ g + _orthonormal_pullback(a @ g.mT, q, a)


def _independence(a: Array) -> Array:
    return least_singular_value(a[..., : a.shape[-2]])


_Q = matrix_op(
    "orthonormal", _orthonormal_type, _orthonormal, _orthonormal_pullback, clearance=_independence
)
_R = matrix_op(
    "triangular",
    _triangular_type,
    of_finite(lambda a: _factors(a)[1], 2),
    _triangular_pullback,
    clearance=_independence,
)


@fused(_TRIAL, **everywhere("iso.qr(a)"))
def _qr(a: Tensor) -> tuple[Tensor, Tensor]:
    r = _R(a)
    return _Q(a), _triangle(r, triu(r))


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def qr(a: Operand) -> QRResult:
    """`Q` [..., m, k] with orthonormal columns, and upper triangular `R` [..., k, n].

    `Q @ R` is `a`, k is the smaller of m and n, and the diagonal of `R` is not negative.

    >>> run(lambda: ops.linalg.qr([[3], [4]]))
    QRResult(Q=array([[0.6], [0.8]]), R=array([[5.]]))
    """
    with errors_of("linalg.qr"):
        return QRResult(*_qr(*real_floats(a)))


def _leading(vectors: Array) -> Array:
    """Marks the entry of each column that is to be positive."""
    sizes = np.abs(vectors)
    is_large = sizes >= _NEAR * sizes.max(-2, keepdims=True, initial=0)
    return is_large & (is_large.cumsum(-2) == 1)


def _signed_eigenvectors(a: Array) -> Array:
    vectors = np.linalg.eigh(_symmetric(a)).eigenvectors
    return vectors * np.sign((vectors * _leading(vectors)).sum(-2, keepdims=True))


_eigenvectors = of_finite(_signed_eigenvectors, 2)


def _eigenvalues_pullback(g: Array, y: Array, a: Array) -> Array:
    vectors = _eigenvectors(a)
    return (vectors * g[..., None, :]) @ vectors.mT


def _eigenvectors_pullback(g: Array, vectors: Array, a: Array) -> Array:
    values = _eigenvalues(a)
    gaps = np.where(np.eye(a.shape[-1]), np.inf, values[..., None, :] - values[..., None])
    return _symmetric(vectors @ (vectors.mT @ g / gaps) @ vectors.mT)


_EIGENVALUES = matrix_op(
    "eigenvalues",
    lambda a: TensorType(_square_type(a).shape[:-1], a.dtype),
    _eigenvalues,
    _eigenvalues_pullback,
)
_EIGENVECTORS = matrix_op(
    "eigenvectors",
    _square_type,
    _eigenvectors,
    _eigenvectors_pullback,
    clearance=lambda a: np.diff(_eigenvalues(a)).min(-1, initial=np.inf) / 2,
    choices=lambda a: _leading(_eigenvectors(a)),
)


@fused(_TRIAL, **everywhere("iso.eigh(a)"))
def _eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    return _EIGENVALUES(a), _EIGENVECTORS(a)


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(a: Operand) -> EighResult:
    """The ascending `eigenvalues` of the symmetric part of `a`, and `eigenvectors` as columns.

    Each vector's entry of largest magnitude is positive; of several, the first.

    >>> run(lambda: ops.linalg.eigh([[2, 1], [1, 2]]).eigenvectors).round(3)
    array([[ 0.707,  0.707], [-0.707,  0.707]])
    """
    with errors_of("linalg.eigh"):
        return EighResult(*_eigh(*real_floats(a)))


def _svdvals_pullback(g: Array, y: Array, a: Array) -> Array:
    u, s, vh = np.linalg.svd(or_identity(a, is_finite(a)), full_matrices=False)
    return (u * np.where(s == 0, 0, g)[..., None, :]) @ vh


_SVDVALS = matrix_op(
    "svdvals",
    lambda a: TensorType(_triangular_type(a).shape[:-1], a.dtype),
    singular_values,
    _svdvals_pullback,
)


@fused(_TRIAL, **everywhere("iso.svdvals(a)"))
def _svdvals(a: Tensor) -> Tensor:
    return _SVDVALS(a)


def svdvals(a: Operand) -> Tensor:
    """The singular values of each matrix, in descending order. One that is 0 has gradient 0.

    >>> run(lambda: ops.linalg.svdvals([[0, -2, 0], [3, 0, 0]]))
    array([3., 2.])
    """
    with errors_of("linalg.svdvals"):
        return _svdvals(*real_floats(a))
