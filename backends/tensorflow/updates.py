"""Writes a part of a variable in place. TensorFlow copies it first if a tensor still shares it.

A corner has, for each axis that is cut, where the block starts, or else a vector of indices.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import shape, unconverted
from isolayer.backends.tensorflow.transforms import may_assign, with_rule

_Corner: TypeAlias = Mapping[int, Any]


def _last_of_equals(indices: tf.Tensor, size: int) -> tf.Tensor:
    """Counted from the front, with `size` for each that a later one would overwrite."""
    places = tf.where(indices < 0, indices + size, indices)
    beyond = tf.constant(size, tf.int64)
    places = tf.where((places < 0) | (places > size), beyond, places)
    turns = tf.range(shape(indices)[0], dtype=tf.int64)
    writers = tf.math.unsorted_segment_max(turns, places, size + 1)
    return tf.where(tf.gather(writers, places) == turns, places, beyond)


def _indices(x: tf.Tensor, corner: _Corner, values: tf.Tensor) -> tf.Tensor:
    """For each row of the block, its place on the axes up to the last that is cut."""
    depth, lengths, indices = max(corner) + 1, shape(values), 0
    for axis in range(depth):
        start = corner.get(axis, 0)
        if tf.is_tensor(start) and start.shape.rank:
            places = _last_of_equals(start, x.shape[axis])
        else:
            places = tf.range(lengths[axis], dtype=tf.int64) + start
        column = tf.reshape(places, [lengths[axis], *[1] * (depth - axis)])
        indices += column * [int(axis == each) for each in range(depth)]
    return indices


def _is_inside(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    sizes = x.shape.as_list()[: indices.shape[-1]]
    return tf.reduce_all((indices >= 0) & (indices < sizes), -1)


@unconverted
def updated(x: tf.Tensor, corner: _Corner, values: tf.Tensor) -> tf.Tensor:
    """What is dropped goes to a spare row, since the gradient of a scatter takes no bad index."""
    if not x.shape.num_elements():
        return x
    indices = _indices(x, corner, values)
    spare = tf.constant([x.shape[0], *[0] * (indices.shape[-1] - 1)], tf.int64)
    indices = tf.where(_is_inside(x, indices)[..., None], indices, spare)
    padded = tf.concat([x, x[:1]], 0)
    return tf.tensor_scatter_nd_update(padded, indices, values)[:-1]


@private.left_unconverted
def assign_at(buffer: tf.Variable, corner: _Corner, values: tf.Tensor) -> None:
    if not may_assign(buffer) or not buffer.shape.num_elements():
        return
    if isinstance(buffer, tf.distribute.DistributedValues):  # its replicas' values are combined
        buffer.assign(updated(buffer.read_value(), corner, values))
        return
    indices = _indices(buffer, corner, values)
    tf.raw_ops.ResourceScatterNdUpdate(
        ref=buffer.handle, indices=indices, updates=values, bad_indices_policy="IGNORE"
    )
    # After a scatter each read would copy the variable. XLA has neither that habit nor this op.
    if not (private.is_compiling() or private.is_saving()):
        tf.raw_ops.DisableCopyOnRead(resource=buffer.handle)


@unconverted
def holding(x: tf.Tensor, corner: _Corner, values: tf.Tensor) -> tf.Tensor:
    """`x` has the values already, and this adds their gradient."""
    if not (x.dtype.is_floating and x.shape.num_elements()):
        return x
    if private.has_tangents([values]):
        return updated(x, corner, values)

    def rule(cotangents: Sequence[Any], _: Sequence[Any], operands: Sequence[Any]) -> Any:
        [cotangent], indices = cotangents, operands[1]
        cotangent = tf.ensure_shape(cotangent, x.shape)
        is_inside = _is_inside(cotangent, indices)
        rows = tf.gather_nd(cotangent, indices * tf.cast(is_inside[..., None], tf.int64))
        along = (..., *[None] * (rows.shape.rank - is_inside.shape.rank))
        return [tf.where(is_inside[along], rows, tf.zeros_like(rows))]

    operands = values, _indices(x, corner, values), x
    return with_rule(lambda values, indices, x: [x], rule, operands)[0]
