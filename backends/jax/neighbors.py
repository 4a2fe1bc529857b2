"""Neighbour search."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.backends.jax import functions
from isolayer.backends.runtime.neighbors import TILE, Search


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
    top_indices = staticmethod(functions.top_indices)
    take_along_axis = staticmethod(jnp.take_along_axis)

    def products(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b.mT, precision="highest")

    def rows(self, among: jax.Array, indices: jax.Array) -> jax.Array:
        return jax.vmap(lambda own, chosen: own[chosen])(among, indices)

    def if_all(self, flags: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.lax.cond(flags.all(), then, otherwise)

    def by_tiles(self, function: Callable[[Any], Any], points: Any, cost: Any, count: Any) -> Any:
        sets, n, _ = points.shape
        step = max(1, min(n, TILE // cost)) if isinstance(cost * n, int) else 1
        tiles = -(-n // step)
        runs = jnp.minimum(jnp.arange(tiles * step), n - 1).reshape(tiles, step)
        found = jax.lax.map(lambda run: function(points[:, run]), runs)
        return found.swapaxes(0, 1).reshape(sets, tiles * step, count)[:, :n]


@functools.partial(jax.jit, static_argnums=2)
def nearest(points: jax.Array, among: jax.Array, count: int) -> jax.Array:
    return _Search()(jax.lax.stop_gradient(points), jax.lax.stop_gradient(among), count)
