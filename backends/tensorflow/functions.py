"""What NumPy, PyTorch and JAX do in one call, and TensorFlow's stable API does not."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# This package has no Python control flow on tensors, so AutoGraph would only slow tracing down.
unconverted = tf.autograph.experimental.do_not_convert


@unconverted
def shape(x: tf.Tensor) -> list[Any]:
    """Each size as an int where it is known while tracing, and as a tensor where it is not."""
    known = x.shape.as_list()
    if None not in known:
        return known
    actual = tf.shape(x, out_type=tf.int64)
    return [actual[axis] if size is None else size for axis, size in enumerate(known)]


@unconverted
def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`a @ b`, for vectors too."""
    if b.shape.rank == 1:
        return tf.squeeze(matmul(a, tf.expand_dims(b, -1)), -1)
    if a.shape.rank == 1:
        return tf.squeeze(tf.matmul(tf.expand_dims(a, 0), b), -2)
    return tf.matmul(a, b)


@unconverted
def moveaxis(x: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    order = list(range(x.shape.rank))
    order.insert(destination % x.shape.rank, order.pop(source))
    return tf.transpose(x, order)


def at_least_float32(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


@unconverted
def widened(reduce: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any) -> tf.Tensor:
    """Reduces 16-bit floats in float32."""
    if x.dtype == at_least_float32(x.dtype):
        return reduce(x, **options)
    return tf.cast(reduce(tf.cast(x, tf.float32), **options), x.dtype)
