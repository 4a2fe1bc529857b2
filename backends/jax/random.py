"""Random numbers. A layer's stream is its key, for JAX's own generator and the portable one."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.spec import streams

_WORDS = streams.Words(wrap=lambda x: x)  # they are uint32


def _next_position(layer: Any) -> jax.Array:
    position = layer._stream
    layer._stream = position + jnp.asarray(streams.ONE_DRAW, jnp.uint32)
    return position


def _next_key(layer: Any) -> jax.Array:
    position = _next_position(layer)
    key = jax.random.wrap_key_data(position[:2], impl="threefry2x32")
    return jax.random.fold_in(key, position[2])


def uniform(layer: Any, shape: Sequence[int]) -> jax.Array:
    if layer._manifest.random == "native":
        return jax.random.uniform(_next_key(layer), shape, jnp.float32)
    bits = _WORDS.draw(_next_position(layer), jnp.arange(math.prod(shape), dtype=jnp.uint32))
    return (bits.astype(jnp.float32) * streams.UNIT).reshape(shape)


def unit(layer: Any, shape: Sequence[int], dtype: Any) -> jax.Array:
    return jnp.minimum(uniform(layer, shape).astype(dtype), 1 - float(jnp.finfo(dtype).epsneg))


def normal(layer: Any, shape: Sequence[int], dtype: Any) -> jax.Array:
    if layer._manifest.random == "native":
        return jax.random.normal(_next_key(layer), shape, dtype)
    radius, angle = uniform(layer, (2, *shape)).astype(jnp.promote_types(dtype, jnp.float32))
    return (jnp.sqrt(-2 * jnp.log1p(-radius)) * jnp.cos(math.tau * angle)).astype(dtype)


def dropout(layer: Any, x: jax.Array, rate: float) -> jax.Array:
    return jnp.where(uniform(layer, x.shape) >= streams.on_grid(rate), x / (1 - rate), 0)
