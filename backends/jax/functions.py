"""Array ops that take more than one call in JAX: arithmetic, indexing, sorting and search."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from isolayer.backends.jax.transforms import reshape
from isolayer.backends.runtime.neighbors import TILE, Search

_Axis: TypeAlias = int | Sequence[int] | None


def wide(x: jax.Array) -> jax.Array:
    """With at least float32's precision."""
    return x.astype(jnp.float32) if x.dtype.itemsize == 2 else x


def widened(function: Callable[..., jax.Array], *operands: ArrayLike, **options: Any) -> jax.Array:
    """Computes with 16-bit floats in float32. Any numbers and sizes go straight to that dtype."""
    dtype = next(x.dtype for x in operands if isinstance(x, jax.Array))
    wider = jnp.promote_types(dtype, jnp.float32)
    return function(*(jnp.asarray(x, wider) for x in operands), **options).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _extreme(x: jax.Array, name: str, axis: _Axis, keepdims: bool) -> jax.Array:
    return getattr(x, name)(axis, keepdims=keepdims)


@_extreme.defjvp
def _shared_by_ties(
    name: str,
    axis: _Axis,
    keepdims: bool,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> Any:
    """XLA may compute `x` twice and round it differently, and then no entry equals the result."""
    [x], [slope] = primals, tangents
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    ends, y = range(-len(axes), 0), _extreme(x, name, axis, keepdims)
    count = math.prod(x.shape[at] for at in axes)
    rows, slopes = (reshape(jnp.moveaxis(a, axes, ends), (*y.shape, count)) for a in (x, slope))
    is_first = jnp.arange(count) == getattr(rows, f"arg{name}")(-1, keepdims=True)
    winners = is_first | (rows == y[..., None])
    return y, (jnp.where(winners, slopes, 0).sum(-1) / winners.sum(-1)).astype(y.dtype)


def reduce_max(x: jax.Array, axis: _Axis = None, keepdims: bool = False) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return _extreme(x, "max", axis, keepdims) if is_float else x.max(axis, keepdims=keepdims)


def reduce_min(x: jax.Array, axis: _Axis = None, keepdims: bool = False) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return _extreme(x, "min", axis, keepdims) if is_float else x.min(axis, keepdims=keepdims)


def floor_divide(a: ArrayLike, b: ArrayLike) -> jax.Array:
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


def _top_k(x: jax.Array, k: int) -> Any:
    """On a GPU, XLA's top-k can lose other entries of a row that has a NaN."""
    return jax.lax.top_k(jnp.where(jnp.isnan(x), jnp.inf, x), k)


class _Search(Search):
    shape = staticmethod(jnp.shape)
    least = staticmethod(jax.core.min_dim)
    where = staticmethod(jnp.where)
    sum = staticmethod(jnp.sum)
    mean = staticmethod(jnp.mean)
    min = staticmethod(jnp.min)
    sort = staticmethod(lambda x: jnp.sort(x).astype(int))
    top_k = staticmethod(_top_k)
    top_indices = staticmethod(top_indices)
    take_along_axis = staticmethod(jnp.take_along_axis)

    def products(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b.mT, precision="highest")

    def rows(self, among: jax.Array, indices: jax.Array) -> jax.Array:
        return jax.vmap(lambda own, chosen: own[chosen])(among, indices)

    def if_all(
        self, flags: jax.Array, then: Callable[[], jax.Array], otherwise: Callable[[], jax.Array]
    ) -> jax.Array:
        return jax.lax.cond(flags.all(), then, otherwise)

    def by_tiles(
        self, function: Callable[[jax.Array], jax.Array], points: jax.Array, cost: int, count: int
    ) -> jax.Array:
        sets, n, _ = points.shape
        step = max(1, min(n, TILE // cost)) if isinstance(cost * n, int) else 1
        tiles = -(-n // step)
        runs = jnp.minimum(jnp.arange(tiles * step), n - 1).reshape(tiles, step)
        found = jax.lax.map(lambda run: function(points[:, run]), runs)
        return found.swapaxes(0, 1).reshape(sets, tiles * step, count)[:, :n]


@functools.partial(jax.jit, static_argnums=2)
def nearest(points: jax.Array, among: jax.Array, count: int) -> jax.Array:
    return _Search()(jax.lax.stop_gradient(points), jax.lax.stop_gradient(among), count)
