"""What NumPy, PyTorch and JAX do in one call, and TensorFlow's stable API does not."""

import math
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
def wide(x: tf.Tensor) -> tf.Tensor:
    """With at least float32's precision."""
    return tf.cast(x, tf.float32) if x.dtype.size == 2 else x


@unconverted
def widened(function: Callable[..., tf.Tensor], *operands: Any, **options: Any) -> tf.Tensor:
    """Computes with 16-bit floats in float32. Any numbers and sizes go straight to that dtype."""
    tensors = [x for x in operands if tf.is_tensor(x)]
    dtype = next((x.dtype for x in tensors if x.dtype.is_floating), tensors[0].dtype)
    wider = at_least_float32(dtype)
    operands = tuple(
        tf.cast(x, wider) if tf.is_tensor(x) else tf.constant(x, wider) for x in operands
    )
    return tf.cast(function(*operands, **options), dtype)


@unconverted
def floor_divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Agrees with `%`, where `//` floors a quotient that has been rounded: 1 // 0.1 is 9."""
    quotient, rest = a / b, a % b
    has_rest = tf.math.is_finite(quotient) | (tf.math.is_inf(a) & (b != 0))  # which is NaN then
    whole = tf.where(has_rest, tf.round((a - rest) / b), quotient)
    # Only an infinite divisor of the other sign leaves that much.
    whole = tf.where(tf.math.is_inf(rest), -tf.ones_like(whole), whole)
    return tf.where(False, a, tf.where(False, b, tf.stop_gradient(whole)))


@unconverted
def elu(x: tf.Tensor, alpha: float) -> tf.Tensor:
    """`tf.nn.elu` takes `exp(x) - 1`, which is 0 for a tiny `x`."""
    rest = tf.where(is_positive := x > 0, tf.zeros_like(x), x)
    return tf.where(is_positive, x, alpha * tf.math.expm1(rest))


@unconverted
def gelu(x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
    """The constants of `tf.nn.gelu` pass through float32."""
    if approximate:
        z = wide(x)  # its cube would overflow float16
        inner = math.sqrt(2 / math.pi) * (z + 0.044715 * z * tf.square(z))
        return tf.cast(0.5 * z * (1 + tf.tanh(inner)), x.dtype)
    return 0.5 * x * tf.math.erfc(x * -math.sqrt(0.5))


@unconverted
def logaddexp(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    larger = tf.stop_gradient(tf.maximum(a, b))
    offset = tf.where(tf.math.is_finite(larger), larger, 0)
    # One of the two is exactly 1, so this keeps all of the other, however small.
    first, second = tf.exp(a - offset), tf.exp(b - offset)
    return offset + tf.math.log1p(tf.where(a > b, first - 1 + second, second - 1 + first))


def _with_dense_gradient(x: tf.Tensor) -> tf.Tensor:
    """The gradient of a gather is an IndexedSlices, and that of a reshape makes it dense."""
    return tf.reshape(x, shape(x))


@unconverted
def take(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(_with_dense_gradient(x), indices, axis=axis % x.shape.rank)


@unconverted
def take_along_axis(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    """As one gather from the flattened tensor, whose gradient takes any rank and empty axes."""
    sizes, axis = shape(x), axis % x.shape.rank
    positions, stride = 0, 1
    for at in reversed(range(len(sizes))):
        own = tf.reshape(tf.range(sizes[at], dtype=tf.int64), [-1] + [1] * (len(sizes) - 1 - at))
        positions, stride = (
            positions + (indices if at == axis else own) * stride,
            stride * sizes[at],
        )
    return tf.gather(tf.reshape(x, [-1]), positions)
