"""Batch normalisation. The second derivative of `tf.nn.moments` is wrong, so it is not used."""

import math

import tensorflow as tf

from isolayer.backends.tensorflow.functions import shape, unconverted, wide


@unconverted
def batch_norm(
    x: tf.Tensor,
    mean: tf.Tensor,
    var: tf.Tensor,
    scale: tf.Tensor | None,
    shift: tf.Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    *leading, channels = shape(x)
    count, values = math.prod(leading), wide(x)
    scale = tf.ones([channels], values.dtype) if scale is None else wide(scale)
    shift = tf.zeros([channels], values.dtype) if shift is None else wide(shift)
    if tf.is_tensor(count) or not count:  # the NaN of an empty batch must not reach the gradient
        scale = tf.where(count == 0, tf.stop_gradient(scale), scale)
    rows = tf.reshape(values, [count, 1, 1, channels])
    if values.dtype == tf.float32:
        # XLA takes this op's variance in one pass, which a large offset would swallow.
        offset = tf.reduce_mean(tf.stop_gradient(rows), [0, 1, 2])
        y, rest, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
            x=rows - offset, scale=scale, offset=shift, mean=[], variance=[], epsilon=eps
        )
        centre = offset + rest
    else:
        centre = tf.reduce_mean(rows, [0, 1, 2])
        variance = tf.reduce_mean(tf.square(rows - centre), [0, 1, 2])
        y = (rows - centre) * tf.math.rsqrt(variance + eps) * scale + shift
        unbiased = variance * tf.cast(count, values.dtype) / tf.cast(count - 1, values.dtype)

    def updated(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        average = (1 - momentum) * wide(old) + momentum * tf.stop_gradient(new)
        return tf.stop_gradient(tf.where(count == 0, old, tf.cast(average, old.dtype)))

    y = tf.cast(tf.reshape(y, [*leading, channels]), x.dtype)
    return y, updated(mean, centre), updated(var, unbiased)
