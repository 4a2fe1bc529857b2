"""Random numbers. A layer's stream is its key, for JAX's own generator and the portable one."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from isolayer.backends.runtime.setup import LoopPosition, RandomLayer
from isolayer.spec.ir import streams

_Layer: TypeAlias = RandomLayer[jax.Array]
_WORDS = streams.Words(wrap=lambda x: x)  # they are uint32


def _next_position(layer: _Layer) -> jax.Array:
    position = layer._stream
    layer._stream = position + jnp.asarray(streams.ONE_DRAW, jnp.uint32)
    return position


def _replica(along: Collection[str]) -> Any:
    """The number of this shard inside `shard_map`, along the given axes or else along all."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    axes = tuple(name for name in manual if name in along) or manual
    return jax.lax.axis_index(axes).astype(jnp.uint32) if axes else None


def _next_key(layer: _Layer, along: Collection[str] = ()) -> jax.Array:
    position = _next_position(layer)
    key = jax.random.wrap_key_data(position[:2], impl="threefry2x32")
    key, replica = jax.random.fold_in(key, position[2]), _replica(along)
    return key if replica is None else jax.random.fold_in(key, replica)


def next_key(layer: _Layer) -> jax.Array:
    return _WORDS.draw(_next_position(layer), jnp.arange(2, dtype=jnp.uint32)).astype(int)


def stream_at(key: jax.Array, count: jax.Array) -> LoopPosition:
    return LoopPosition(jnp.append(key, count).astype(jnp.uint32))


def uniform(layer: _Layer, shape: Sequence[int], along: Collection[str] = ()) -> jax.Array:
    if layer._manifest.random == "native":
        return jax.random.uniform(_next_key(layer, along), shape, jnp.float32)
    indices = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    # Each shard takes the next run of a draw, as it takes the next rows of a batch.
    if (replica := _replica(along)) is not None:
        indices += replica * indices.size
    bits = _WORDS.draw(_next_position(layer), indices)
    return (bits.astype(jnp.float32) * streams.UNIT).reshape(shape)


def unit(layer: _Layer, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    return jnp.minimum(uniform(layer, shape).astype(dtype), 1 - float(jnp.finfo(dtype).epsneg))


def normal(layer: _Layer, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    if layer._manifest.random == "native":
        return jax.random.normal(_next_key(layer), shape, dtype)
    radius, angle = uniform(layer, (2, *shape)).astype(jnp.promote_types(dtype, jnp.float32))
    return (jnp.sqrt(-2 * jnp.log1p(-radius)) * jnp.cos(math.tau * angle)).astype(dtype)


def dropout(layer: _Layer, x: jax.Array, rate: float) -> jax.Array:
    # Shards that hold the same values, as along a mesh's model axis, must drop the same ones.
    draw = uniform(layer, x.shape, jax.typeof(x).mat.varying)
    return jnp.where(draw >= streams.on_grid(rate), x / (1 - rate), 0)
