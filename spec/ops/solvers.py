"""Linear systems, inverses and determinants."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, agree, broadcast
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.creation import eye, tril, triu
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.matrices import (
    is_finite,
    least_singular_value,
    matrix_op,
    matrix_sizes,
    of_finite,
    or_identity,
    or_nan,
    real_floats,
    square_sizes,
)
from isolayer.spec.ops.record import Operand, errors_of, everywhere, trial
from isolayer.spec.tensor import Tensor

_sign = of_finite(lambda a: np.linalg.slogdet(a).sign, 0)


def solution(a: Array, b: Array) -> Array:
    is_good = np.abs(_sign(a)) == 1
    return or_nan(np.linalg.solve(or_identity(a, is_good), b), is_good, 2)


def _inverse(a: Array) -> Array:
    return solution(a, np.eye(a.shape[-1]))


def _solution_type(a: TensorType, b: TensorType) -> TensorType:
    (batch, n), (others, rows, columns) = square_sizes(a), matrix_sizes(b)
    message = (
        f"the matrix {a} has {n} rows, but the right side {b} has {rows}. Give a vector [n], or "
        "matrices [..., n, k]: a batch of vectors is b[..., None]."
    )
    return TensorType((*broadcast(batch, others), agree(n, rows, message), columns), a.dtype)


_SOLVE = matrix_op(
    "solve",
    _solution_type,
    solution,
    lambda g, y, a, b: -solution(a.mT, g) @ y.mT,
    lambda g, y, a, b: solution(a.mT, g),
    clearance=least_singular_value,
)


def _trial(x: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    a = x + 2.75 * eye(3)
    upper = solve_triangular(a, b, upper=True)
    lower = solve_triangular(x, b[:, 0], upper=False, unitriangular=True)
    return solve(a, b), inv(a), det(x), *slogdet(a), upper, lower


_TRIAL = trial(_trial, "... 3 3", "3 k")


@fused(_TRIAL, **everywhere("iso.solve(a, b)"))
def _solve(a: Tensor, b: Tensor) -> Tensor:
    return _SOLVE(a, b)


def _for_columns(function: Callable[[Tensor, Tensor], Tensor], a: Operand, b: Operand) -> Tensor:
    a, b = real_floats(a, b)
    square_sizes(a.type)
    if (b.ndim == 1) is not True:
        return function(a, b)
    rows = a.shape[-1]
    agree(rows, b.shape[0], f"the matrix {a.type} has {rows} rows. Give {b.type} as many entries.")
    return function(a, b[:, None])[..., 0]


def solve(a: Operand, b: Operand) -> Tensor:
    """The `x` for which `a @ x` is `b`, or NaN for a singular matrix.

    `b` is one vector [n], or matrices [..., n, k], whose leading axes broadcast with those of `a`.

    >>> run(lambda: ops.linalg.solve([[2, 0], [1, 1]], [4, 5]))
    array([2., 3.])
    """
    with errors_of("linalg.solve"):
        return _for_columns(_solve, a, b)


@fused(_TRIAL, **everywhere("iso.solve_triangular(a, b, upper=upper, unitriangular=unitriangular)"))
def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unitriangular: bool) -> Tensor:
    a = triu(a) if upper else tril(a)
    a = where(eye(a.shape[-1], dtype=bool), 1, a) if unitriangular else a
    return _SOLVE(a, b)


def solve_triangular(a: Operand, b: Operand, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """`solve` for the upper or the lower triangle of `a`. The other is never read.

    With `unitriangular`, the diagonal counts as ones.

    >>> run(lambda: ops.linalg.solve_triangular([[2, 99], [1, 1]], [4, 5], upper=False))
    array([2., 3.])
    """
    with errors_of("linalg.solve_triangular"):
        flags = {"upper": upper, "unitriangular": unitriangular}
        for name, flag in flags.items():
            if not isinstance(flag, bool | np.bool_):
                raise SpecError(f"{name} is {flag!r}. Give True or False.")
        return _for_columns(lambda a, b: _solve_triangular(a, b, **flags), a, b)


@fused(_TRIAL, **everywhere("iso.inv(a)"))
def _inv(a: Tensor) -> Tensor:
    return _SOLVE(a, eye(square_sizes(a.type)[1], dtype=a.dtype))


def inv(a: Operand) -> Tensor:
    """The inverse of each matrix, or NaN for a singular one.

    >>> run(lambda: ops.linalg.inv([[2, 0], [0, 4]]))
    array([[0.5 , 0. ], [0. , 0.25]])
    """
    with errors_of("linalg.inv"):
        return _inv(*real_floats(a))


def _one_for_each(a: TensorType) -> TensorType:
    return TensorType(square_sizes(a)[0], a.dtype)


def _cofactors(a: Array) -> Array:
    """`det(a) * inv(a).T`, which a singular matrix has too."""
    u, s, vh = np.linalg.svd(or_identity(a, is_finite(a)))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return _sign(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh


_DET = matrix_op(
    "det",
    _one_for_each,
    of_finite(np.linalg.det, 0),
    lambda g, y, a: g[..., None, None] * _cofactors(a),
)


@fused(_TRIAL, **everywhere("iso.det(a)"))
def _det(a: Tensor) -> Tensor:
    return _DET(a)


def det(a: Operand) -> Tensor:
    """The determinant of each matrix. Its gradient is the cofactors, for a singular matrix too.

    >>> run(lambda: ops.linalg.det([[0, 2], [1, 0]]))
    array(-2.)
    """
    with errors_of("linalg.det"):
        return _det(*real_floats(a))


_SIGN = matrix_op(
    "linalg.slogdet's sign", _one_for_each, _sign, None, clearance=least_singular_value
)
_LOG_DET = matrix_op(
    "logabsdet",
    _one_for_each,
    of_finite(lambda a: np.linalg.slogdet(a).logabsdet, 0),
    lambda g, y, a: g[..., None, None] * _inverse(a).mT,
    rounding="absolute",
    clearance=least_singular_value,
)


@fused(_TRIAL, **everywhere("iso.slogdet(a)"))
def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    return _SIGN(a), _LOG_DET(a)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def slogdet(a: Operand) -> SlogdetResult:
    """The determinant's `sign`, and `logabsdet`: 0 and -inf for a singular matrix.

    >>> run(lambda: ops.linalg.slogdet([[0, 1], [1, 0]]))
    SlogdetResult(sign=array(-1.), logabsdet=array(0.))
    """
    with errors_of("linalg.slogdet"):
        return SlogdetResult(*_slogdet(*real_floats(a)))
