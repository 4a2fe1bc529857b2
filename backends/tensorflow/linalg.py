"""Linear algebra in TensorFlow. A bad matrix gives NaN in its own entry, and never an error."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import shape, unconverted
from isolayer.backends.tensorflow.functions import wide
from isolayer.backends.tensorflow.transforms import Rule, with_rule

_NEAR = 1 - 2.0**-16  # entries of an eigenvector that tie with its largest
_EPSILON = 1e-14  # where XLA's iterations end in float64
_Pair = tuple[tf.Tensor, tf.Tensor]


def _is_finite(a: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(a), (-2, -1))


def _identity_like(a: tf.Tensor) -> tf.Tensor:
    rows, columns = (tf.range(size, dtype=tf.int64) for size in shape(a)[-2:])
    return tf.cast(rows[:, None] == columns, a.dtype)


def _or_identity(a: tf.Tensor, is_good: tf.Tensor) -> tf.Tensor:
    return wide(tf.where(is_good[..., None, None], a, _identity_like(a)))


def _or_nan(y: tf.Tensor, is_good: tf.Tensor, axes: int, like: tf.Tensor) -> tf.Tensor:
    """Each entry of the batch has so many axes."""
    y = tf.where(is_good[(..., *[None] * axes)], y, tf.constant(math.nan, y.dtype))
    return tf.cast(y, like.dtype)


def _transposed(a: tf.Tensor) -> tf.Tensor:
    return tf.linalg.matrix_transpose(a)


def _symmetric(a: tf.Tensor) -> tf.Tensor:
    return a / 2 + _transposed(a) / 2


def _diagonal(a: tf.Tensor) -> tf.Tensor:
    """`diag_part` refuses a matrix with no entries."""
    return tf.reduce_sum(tf.linalg.band_part(a, 0, 0), -1)


def _is_compiling() -> bool:
    return not tf.executing_eagerly() and private.is_compiling()


def _stops_early(a: tf.Tensor) -> bool:
    """Whether XLA's iterations would end before they reach this dtype's precision."""
    is_known = None not in a.shape[-2:].as_list() and 0 not in a.shape.as_list()
    return a.dtype == tf.float64 and is_known and _is_compiling() and not private.has_tangents([a])


def _largest(a: tf.Tensor) -> tf.Tensor:
    """To divide by before an SVD: XLA takes any entry under 1e-6 for 0."""
    largest = tf.stop_gradient(tf.reduce_max(tf.abs(a), (-2, -1), keepdims=True))
    return tf.where(largest > 0, largest, 1)


def _svd(a: tf.Tensor) -> Sequence[tf.Tensor]:
    """With no gradient."""
    a, scale = tf.stop_gradient(a), _largest(a)
    if not _stops_early(a):
        s, u, v = tf.linalg.svd(a / scale)
    elif a.shape[-2] < a.shape[-1]:
        s, v, u = _svd(_transposed(a / scale))
    else:
        s, u, v = private.jacobi_svd(a / scale, _EPSILON)
    return [*map(tf.stop_gradient, (s * scale[..., 0], u, v))]


def _with_gradient(function: Callable[..., Any], rule: Rule, a: tf.Tensor) -> Sequence[tf.Tensor]:
    """Forward mode cannot follow a rule, and takes TensorFlow's own."""
    return function(a) if private.has_tangents([a]) else with_rule(function, rule, [a])


def _meets_zero_pivot(a: tf.Tensor) -> tf.Tensor:
    """Gaussian elimination. XLA has only QR, whose rounding hides that a matrix is singular."""
    n = tf.shape(a)[-1]

    def eliminate(column: tf.Tensor, rest: tf.Tensor, is_singular: tf.Tensor) -> Any:
        entries = tf.gather(rest, column, axis=-1)
        is_pivot = tf.range(n) == tf.argmax(tf.abs(entries), -1, tf.int32)[..., None]
        pivot = tf.reduce_sum(tf.where(is_pivot, entries, 0), -1, keepdims=True)
        row = tf.reduce_sum(tf.where(is_pivot[..., None], rest, 0), -2, keepdims=True)
        left = tf.where(
            is_pivot[..., None], tf.zeros_like(rest), rest - (entries / pivot)[..., None] * row
        )
        found = is_singular | (pivot[..., 0] == 0)
        return column + 1, tf.ensure_shape(left, a.shape), tf.ensure_shape(found, a.shape[:-2])

    start = 0, a, ~_is_finite(a)
    return tf.while_loop(lambda column, *_: column < n, eliminate, start)[2]


def _is_regular(a: tf.Tensor) -> tf.Tensor:
    """Whether TensorFlow's solvers take it, since they factor it in the same way."""
    a = tf.stop_gradient(wide(a))
    if _is_compiling() and a.shape[-1] != 0:
        return ~tf.stop_gradient(_meets_zero_pivot(a))
    return _is_finite(a) & tf.math.is_finite(tf.linalg.slogdet(a)[1])


def _broadcast(a: tf.Tensor, b: tf.Tensor) -> Sequence[tf.Tensor]:
    if a.shape[:-2].is_fully_defined() and a.shape[:-2] == b.shape[:-2]:
        return a, b
    blank = tf.zeros([*shape(a)[:-2], 1, 1], a.dtype) + tf.zeros([*shape(b)[:-2], 1, 1], a.dtype)
    return a + blank, b + blank


@unconverted
def solve(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    is_good = _is_regular(a) & _is_regular(_transposed(a))  # which the gradient solves for
    return _or_nan(tf.linalg.solve(*_broadcast(_or_identity(a, is_good), wide(b))), is_good, 2, a)


@unconverted
def solve_triangular(
    a: tf.Tensor, b: tf.Tensor, upper: bool = False, unitriangular: bool = False
) -> tf.Tensor:
    triangle = tf.linalg.band_part(wide(a), *((0, -1) if upper else (-1, 0)))
    if unitriangular:
        triangle = tf.where(_identity_like(triangle) == 1, tf.ones_like(triangle), triangle)
    is_good = _is_finite(triangle) & tf.reduce_all(_diagonal(triangle) != 0, -1)
    x = tf.linalg.triangular_solve(_or_identity(triangle, is_good), wide(b), lower=not upper)
    return _or_nan(x, is_good, 2, a)


@unconverted
def inv(a: tf.Tensor) -> tf.Tensor:
    is_good = _is_regular(a)
    return _or_nan(tf.linalg.inv(_or_identity(a, is_good)), is_good, 2, a)


def _det(a: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own second derivative is wrong where singular values repeat."""

    def rule(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
        s, u, v = _svd(given[0])
        others = tf.math.cumprod(s, -1, True) * tf.math.cumprod(s, -1, True, reverse=True)
        signs = tf.sign(tf.linalg.det(u) * tf.linalg.det(v))
        cofactors = tf.matmul(u * (signs[..., None] * others)[..., None, :], v, transpose_b=True)
        regular = _or_identity(given[0], _is_regular(given[0]))
        smooth = _det(regular)[..., None, None] * _transposed(tf.linalg.inv(regular))
        smooth = tf.where(tf.math.is_finite(smooth), smooth - tf.stop_gradient(smooth), 0)
        return [cotangents[0][..., None, None] * (tf.stop_gradient(cofactors) + smooth)]

    return _with_gradient(lambda a: [tf.linalg.det(a)], rule, a)[0]


@unconverted
def det(a: tf.Tensor) -> tf.Tensor:
    is_good = _is_finite(a)
    y = _det(_or_identity(a, is_good))
    if _is_compiling():
        y = tf.where(_is_regular(a), y, y - tf.stop_gradient(y))
    return _or_nan(y, is_good, 0, a)


@unconverted
def slogdet(a: tf.Tensor) -> _Pair:
    """TensorFlow's own gradient leaves out the small singular values."""

    def rule(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
        return [cotangents[1][..., None, None] * _transposed(inv(given[0]))]

    is_good, is_regular = _is_finite(a), _is_regular(a)
    regular = _or_identity(a, is_regular)
    sign, logarithm = _with_gradient(lambda a: [*tf.linalg.slogdet(a)], rule, regular)
    sign = tf.where(is_regular, tf.stop_gradient(sign), 0)
    logarithm = tf.where(is_regular, logarithm, -math.inf)
    return _or_nan(sign, is_good, 0, a), _or_nan(logarithm, is_good, 0, a)


@unconverted
def cholesky(a: tf.Tensor) -> tf.Tensor:
    factor = tf.linalg.cholesky(_symmetric(wide(a)))
    return _or_nan(factor, _is_finite(a) & tf.reduce_all(_diagonal(factor) > 0, -1), 2, a)


def _qr_gradient(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
    """TensorFlow's own needs to know the sizes while it traces."""
    (to_q, to_r), (q, r), [a] = cotangents, results, given
    to_r, count = tf.linalg.band_part(to_r, 0, -1), shape(q)[-1]
    to_q = to_q + tf.matmul(a, to_r, transpose_b=True)  # r is transpose(q) @ a
    inner = tf.linalg.band_part(-tf.matmul(to_q, q, transpose_a=True), -1, 0)
    spread = to_q + q @ (inner + _transposed(inner) - tf.linalg.band_part(inner, 0, 0))
    first = tf.linalg.triangular_solve(r[..., :count], _transposed(spread), lower=False)
    return [q @ to_r + tf.concat([_transposed(first), tf.zeros_like(a[..., count:])], -1)]


@unconverted
def qr(a: tf.Tensor) -> _Pair:
    is_good = _is_finite(a)
    q, r = _with_gradient(lambda a: [*tf.linalg.qr(a)], _qr_gradient, _or_identity(a, is_good))
    flips = _diagonal(r) < 0
    q, r = tf.where(flips[..., None, :], -q, q), tf.where(flips[..., None], -r, r)
    return _or_nan(q, is_good, 2, a), _or_nan(r, is_good, 2, a)


def _eigh(a: tf.Tensor) -> list[tf.Tensor]:
    values, vectors = tf.linalg.eigh(a)
    if _stops_early(a):  # one step of Newton's method, between eigenvalues that lie apart
        rest = _symmetric(tf.matmul(vectors, a @ vectors, transpose_a=True))
        gaps = values[..., None, :] - values[..., None]
        vectors += vectors @ tf.where(tf.abs(rest) < 1e-5 * tf.abs(gaps), rest / gaps, 0)
    return [values, vectors]


def _eigh_gradient(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
    """TensorFlow's own damps the terms of eigenvalues that are within 1e-10 of each other."""
    (to_values, to_vectors), (values, vectors) = cotangents, results
    identity, turns = _identity_like(vectors), tf.matmul(vectors, to_vectors, transpose_a=True)
    gaps = values[..., None, :] - values[..., None]
    gaps = tf.where((gaps == 0) & (turns == 0), tf.ones_like(gaps), gaps)  # if only values are used
    middle = tf.where(identity == 1, to_values[..., None], turns / (gaps + identity * (1 - gaps)))
    return [_symmetric(tf.matmul(vectors @ middle, vectors, transpose_b=True))]


@unconverted
def eigh(a: tf.Tensor) -> _Pair:
    is_good = _is_finite(a)
    symmetric = _symmetric(_or_identity(a, is_good))
    values, vectors = _with_gradient(_eigh, _eigh_gradient, symmetric)
    sizes = tf.abs(vectors)
    is_large = sizes >= _NEAR * tf.reduce_max(sizes, -2, keepdims=True)
    is_first = is_large & (tf.cumsum(tf.cast(is_large, tf.int32), -2) == 1)
    vectors = tf.where(tf.reduce_any(is_first & (vectors < 0), -2, True), -vectors, vectors)
    return _or_nan(values, is_good, 1, a), _or_nan(vectors, is_good, 2, a)


def _svdvals_gradient(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
    """The precise vectors give its value, and TensorFlow's own its derivative."""
    precise, rough = (
        tf.matmul(u * cotangents[0][..., None, :], v, transpose_b=True)
        for _, u, v in (_svd(given[0]), tf.linalg.svd(given[0] / _largest(given[0])))
    )
    return [rough + tf.stop_gradient(precise - rough)]


@unconverted
def svdvals(a: tf.Tensor) -> tf.Tensor:
    is_good = _is_finite(a)
    x = _or_identity(a, is_good)
    if _stops_early(x):
        [values] = with_rule(lambda x: _svd(x)[:1], _svdvals_gradient, [x])
    else:
        scale = _largest(x)
        values = tf.linalg.svd(x / scale, compute_uv=False) * scale[..., 0]
    return _or_nan(tf.where(values == 0, tf.zeros_like(values), values), is_good, 1, a)
