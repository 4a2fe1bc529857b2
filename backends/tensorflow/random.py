"""Random numbers: TensorFlow's own, or those of a layer's portable stream."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from isolayer.backends.runtime.setup import LoopPosition, RandomLayer
from isolayer.backends.tensorflow import arrays
from isolayer.backends.tensorflow.arrays import Size, unconverted
from isolayer.backends.tensorflow.functions import at_least_float32
from isolayer.backends.tensorflow.transforms import assign, repeatable_seed, snapshot
from isolayer.spec.ir import streams

_Layer: TypeAlias = RandomLayer[tf.Variable]
_WORDS = streams.Words(shift=tf.bitwise.right_shift)
_DIGITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def _native(
    draw: Callable[..., tf.Tensor],
    stateless: Callable[..., tf.Tensor],
    shape: Sequence[Size],
    dtype: tf.DType,
) -> tf.Tensor:
    seed = repeatable_seed()
    return draw(shape, dtype=dtype) if seed is None else stateless(shape, seed, dtype=dtype)


def _next_position(layer: _Layer) -> tf.Tensor:
    if isinstance(layer, LoopPosition):
        return layer._stream
    position = snapshot(layer._stream)
    assign(layer._stream, _WORDS.wrap(position + streams.ONE_DRAW))
    return position


@unconverted
def next_key(layer: _Layer) -> tf.Tensor:
    if layer._stream is None:
        return tf.cast(uniform(layer, [2]) / streams.UNIT, tf.int64)
    return _WORDS.draw(_next_position(layer), tf.range(2, dtype=tf.int64))


@unconverted
def stream_at(key: tf.Tensor, count: tf.Tensor) -> LoopPosition:
    return LoopPosition(tf.concat([key, count[None]], 0))


@unconverted
def uniform(layer: _Layer, shape: Sequence[Size]) -> tf.Tensor:
    if layer._stream is None:
        return _native(tf.random.uniform, tf.random.stateless_uniform, shape, tf.float32)
    indices = tf.range(count := math.prod(shape), dtype=tf.int64)
    # Each replica takes the next run of a draw, as it takes the next rows of a batch.
    if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
        indices = _WORDS.wrap(indices + tf.cast(replica.replica_id_in_sync_group, tf.int64) * count)
    bits = _WORDS.draw(_next_position(layer), indices)
    return tf.reshape(tf.cast(bits, tf.float32) * streams.UNIT, shape)


@unconverted
def unit(layer: _Layer, shape: Sequence[Size], dtype: tf.DType) -> tf.Tensor:
    largest = 1 - 2.0 ** -_DIGITS[dtype.name]
    return tf.minimum(tf.cast(uniform(layer, shape), dtype), largest)


@unconverted
def normal(layer: _Layer, shape: Sequence[Size], dtype: tf.DType) -> tf.Tensor:
    if layer._stream is None:
        return _native(tf.random.normal, tf.random.stateless_normal, shape, dtype)
    radius, angle = tf.unstack(tf.cast(uniform(layer, (2, *shape)), at_least_float32(dtype)), 2)
    return tf.cast(tf.sqrt(-2 * tf.math.log1p(-radius)) * tf.cos(math.tau * angle), dtype)


@unconverted
def dropout(layer: _Layer, x: tf.Tensor, rate: float) -> tf.Tensor:
    kept = uniform(layer, arrays.shape(x)) >= streams.on_grid(rate)
    return tf.where(kept, x * (1 / (1 - rate)), 0)
