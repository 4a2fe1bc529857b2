"""Linear algebra in JAX. A bad matrix gives NaN in its own entry."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.backends.jax.functions import wide

_NEAR = 1 - 2.0**-16  # entries of an eigenvector that tie with its largest


def _is_finite(a: jax.Array) -> jax.Array:
    return jnp.isfinite(a).all((-2, -1))


def _or_identity(a: jax.Array, is_good: jax.Array) -> jax.Array:
    identity = jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype)
    return wide(jnp.where(is_good[..., None, None], a, identity))


def _or_nan(y: jax.Array, is_good: jax.Array, axes: int, like: jax.Array) -> jax.Array:
    """Each entry of the batch has so many axes."""
    return jnp.where(is_good[(..., *[None] * axes)], y, jnp.nan).astype(like.dtype)


def _diagonal(a: jax.Array) -> jax.Array:
    return a.diagonal(0, -2, -1)


@jax.jit
def solve(a: jax.Array, b: jax.Array) -> jax.Array:
    factors = jax.lax.linalg.lu(jax.lax.stop_gradient(wide(a)))[0]  # XLA shares it with `solve`
    is_good = _is_finite(a) & (_diagonal(factors) != 0).all(-1)
    return _or_nan(jnp.linalg.solve(wide(a), wide(b)), is_good, 2, a)


@functools.partial(jax.jit, static_argnames=("upper", "unitriangular"))
def solve_triangular(
    a: jax.Array, b: jax.Array, upper: bool = False, unitriangular: bool = False
) -> jax.Array:
    triangle = wide(jnp.triu(a) if upper else jnp.tril(a))
    if unitriangular:
        triangle = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, triangle)
    one = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=not upper)
    x = jnp.vectorize(one, signature="(n,n),(n,k)->(n,k)")(triangle, wide(b))
    return _or_nan(x, _is_finite(triangle) & (_diagonal(triangle) != 0).all(-1), 2, a)


def inv(a: jax.Array) -> jax.Array:
    return solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


@jax.custom_jvp
def _det(a: jax.Array) -> jax.Array:
    """By the pivots that `inv` has, so that their rounding cancels in the gradient."""
    factors, swaps, _ = jax.lax.linalg.lu(a)
    pivots = _diagonal(factors)
    return jnp.where(swaps == jnp.arange(a.shape[-1]), pivots, -pivots).prod(-1)


def _cofactors(a: jax.Array) -> jax.Array:
    u, s, vh = jnp.linalg.svd(a)
    others = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    signs = jnp.sign(_det(u) * _det(vh))
    return jnp.matmul(u * (signs[..., None] * others)[..., None, :], vh, precision="highest")


@_det.defjvp
def _by_cofactors(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    """JAX's own rule gives 0 for a singular matrix unless the last pivot is the one that is 0."""
    [a], [slope] = primals, tangents
    y = _det(a)
    is_singular = (y == 0)[..., None, None]
    singular = jax.lax.stop_gradient(jnp.where(is_singular, a, 0))
    by_svd = jax.lax.cond(is_singular.any(), _cofactors, jnp.zeros_like, singular)
    by_inverse = y[..., None, None] * inv(_or_identity(a, y != 0)).mT
    return y, (jnp.where(is_singular, by_svd, by_inverse) * slope).sum((-2, -1))


@jax.jit
def det(a: jax.Array) -> jax.Array:
    is_good = _is_finite(a)
    return _or_nan(_det(_or_identity(a, is_good)), is_good, 0, a)


@jax.jit
def slogdet(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    (sign, logarithm), is_good = jnp.linalg.slogdet(wide(a)), _is_finite(a)
    return _or_nan(sign, is_good, 0, a), _or_nan(logarithm, is_good, 0, a)


@jax.jit
def cholesky(a: jax.Array) -> jax.Array:
    factor = jnp.linalg.cholesky(wide(a))  # of the symmetric part
    return _or_nan(factor, _is_finite(a) & (_diagonal(factor) > 0).all(-1), 2, a)


@jax.jit
def qr(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, rows, is_good = wide(a), a.shape[-2], _is_finite(a)
    if a.shape[-1] > rows:  # JAX has no gradient for a wide matrix
        q, r = jnp.linalg.qr(x[..., :rows])
        r = jnp.concatenate([r, jnp.matmul(q.mT, x[..., rows:], precision="highest")], -1)
    else:
        q, r = jnp.linalg.qr(x)
    flips = _diagonal(r) < 0
    q, r = jnp.where(flips[..., None, :], -q, q), jnp.where(flips[..., None], -r, r)
    return _or_nan(q, is_good, 2, a), _or_nan(r, is_good, 2, a)


def eigh(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Under a `jit` of its own, vectors that nothing uses could send 0 / 0 to the gradient."""
    is_good = _is_finite(a)
    values, vectors = jnp.linalg.eigh(_or_identity(a, is_good))  # of the symmetric part
    if a.shape[-1]:
        sizes = jnp.abs(held := jax.lax.stop_gradient(vectors))
        first = (sizes >= _NEAR * sizes.max(-2, keepdims=True)).argmax(-2, keepdims=True)
        vectors = vectors * jnp.sign(jnp.take_along_axis(held, first, -2))
    return _or_nan(values, is_good, 1, a), _or_nan(vectors, is_good, 2, a)


@jax.jit
def svdvals(a: jax.Array) -> jax.Array:
    is_good = _is_finite(a)
    values = jnp.linalg.svdvals(_or_identity(a, is_good))
    return _or_nan(jnp.where(values == 0, 0, values), is_good, 1, a)
