"""Ops that take more than one call in JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.backends.jax.sharding import reshape


def wide(x: jax.Array) -> jax.Array:
    """With at least float32's precision."""
    return x.astype(jnp.float32) if x.dtype.itemsize == 2 else x


def widened(function: Callable[..., jax.Array], *operands: Any, **options: Any) -> jax.Array:
    """Computes with 16-bit floats in float32. Any numbers and sizes go straight to that dtype."""
    dtype = next(x.dtype for x in operands if isinstance(x, jax.Array))
    wider = jnp.promote_types(dtype, jnp.float32)
    return function(*(jnp.asarray(x, wider) for x in operands), **options).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _extreme(x: jax.Array, name: str, axis: Any, keepdims: bool) -> jax.Array:
    return getattr(x, name)(axis, keepdims=keepdims)


@_extreme.defjvp
def _shared_by_ties(name: str, axis: Any, keepdims: bool, primals: Any, tangents: Any) -> Any:
    """XLA may compute `x` twice and round it differently, and then no entry equals the result."""
    [x], [slope] = primals, tangents
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    ends, y = range(-len(axes), 0), _extreme(x, name, axis, keepdims)
    count = math.prod(x.shape[at] for at in axes)
    rows, slopes = (reshape(jnp.moveaxis(a, axes, ends), (*y.shape, count)) for a in (x, slope))
    is_first = jnp.arange(count) == getattr(rows, f"arg{name}")(-1, keepdims=True)
    winners = is_first | (rows == y[..., None])
    return y, (jnp.where(winners, slopes, 0).sum(-1) / winners.sum(-1)).astype(y.dtype)


def reduce_max(x: jax.Array, axis: Any = None, keepdims: bool = False) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return _extreme(x, "max", axis, keepdims) if is_float else x.max(axis, keepdims=keepdims)


def reduce_min(x: jax.Array, axis: Any = None, keepdims: bool = False) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return _extreme(x, "min", axis, keepdims) if is_float else x.min(axis, keepdims=keepdims)


def floor_divide(a: Any, b: Any) -> jax.Array:
    """Of floats. By 0 it gives an infinity, as NumPy does, where `//` gives NaN."""
    a, b = jax.lax.stop_gradient((a, b))
    return jnp.where(b == 0, jnp.divide(a, b), jnp.floor_divide(a, b))


def take(x: jax.Array, indices: jax.Array, axis: int, **options: Any) -> jax.Array:
    axis %= x.ndim
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]

    def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
        # From an empty axis it gives its operand back, whatever shape the indices have.
        return jnp.take(x, indices, axis, **options).reshape(shape)

    own, given = (jax.typeof(each).sharding for each in (x, indices))
    if not any(given.spec) and not own.spec[axis]:
        return gather(x, indices)
    # With explicit axes JAX asks how the result is split: as the indices are.
    spec = jax.P(*own.spec[:axis], *given.spec, *own.spec[axis + 1 :])
    result = (given if any(given.spec) else own).update(spec=spec)
    return jax.sharding.auto_axes(gather, out_sharding=result)(x, indices)


def _ranks(x: jax.Array) -> jax.Array:
    """Ints that are ordered as the floats are, with NaN above all."""
    ints = jnp.int64 if x.dtype.itemsize == 8 else jnp.int32
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(wide(x)), ints)
    return jnp.where(jnp.isnan(x), jnp.iinfo(ints).max, jnp.where(x < 0, -magnitude, magnitude))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def top_indices(x: jax.Array, k: int) -> jax.Array:
    def largest(keys: jax.Array) -> jax.Array:
        return jax.lax.top_k(keys, k)[1].astype(int)

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return largest(x)
    return jax.lax.platform_dependent(
        jax.lax.stop_gradient(x),
        # Floats are ten times as fast there, but rank -NaN lowest, and -0 below 0.
        cpu=lambda x: largest(jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))),
        # A GPU's kernel for floats does not rank NaN at all (openxla/xla#48119).
        default=lambda x: largest(_ranks(x)),
    )


def searchsorted(sequence: jax.Array, values: jax.Array, side: str) -> jax.Array:
    def search(row: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.searchsorted(row, wanted, side).astype(int)

    return jnp.vectorize(search, signature="(n),(k)->(k)")(sequence, values)


# As jax.nn does: an eager call then costs one dispatch.
@functools.partial(jax.jit, static_argnames=("momentum", "eps"), inline=True)
def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    scale: jax.Array | None,
    shift: jax.Array | None,
    momentum: float,
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    axes, count, kept = range(x.ndim - 1), math.prod(x.shape[:-1]), mean.dtype
    centre, variance = wide(x).mean(axes), wide(x).var(axes)
    y = ((x - centre) * jax.lax.rsqrt(variance + eps)).astype(x.dtype)
    y = y if scale is None else y * scale
    if count != 0:
        mean = (1 - momentum) * wide(mean) + momentum * centre
        var = (1 - momentum) * wide(var) + momentum * variance * count / (count - 1)
    mean, var = jax.lax.stop_gradient((mean.astype(kept), var.astype(kept)))
    return y if shift is None else y + shift, mean, var
