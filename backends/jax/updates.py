"""Updates a part of an array in a form that XLA runs in place, once the array is donated.

A corner has, for each axis that is cut, where the block starts, or else a vector of indices.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp


def _last_of_equals(indices: jax.Array, size: int) -> jax.Array:
    """Counted from the front, with `size` for each that a later one would overwrite."""
    places, turns = jnp.where(indices < 0, indices + size, indices), jnp.arange(indices.shape[0])
    places = jnp.where(places < 0, size, places)
    writers = jnp.full(size, -1).at[places].max(turns, mode="drop")
    return jnp.where(writers[places] == turns, places, size)


def updated(x: jax.Array, corner: Mapping[int, Any], values: jax.Array) -> jax.Array:
    values, starts = values.astype(x.dtype), [corner.get(axis, 0) for axis in range(x.ndim)]
    if not any(isinstance(start, jax.Array) for start in starts):
        return jax.lax.dynamic_update_slice(x, values, starts)
    if x.size == 0:
        return x
    # With an index for each leading axis, XLA need not transpose the array.
    places = [
        _last_of_equals(start, x.shape[axis])
        if getattr(start, "ndim", 0)
        else start + jnp.arange(values.shape[axis])
        for axis, start in enumerate(starts[: max(corner) + 1])
    ]
    grid = tuple(jnp.meshgrid(*places, indexing="ij", sparse=True))
    return x.at[grid].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)
