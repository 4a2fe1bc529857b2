"""Fourier transforms in TensorFlow. A complex value comes and goes as its two parts.

TensorFlow transforms only the last axes, and has no gradient for a transform that cuts or pads.
"""

from collections.abc import Sequence

import tensorflow as tf

from isolayer.backends.tensorflow.arrays import Size, shape, unconverted
from isolayer.backends.tensorflow.functions import moveaxis, wide

_Parts = tuple[tf.Tensor, tf.Tensor]


def _last(x: tf.Tensor, axis: int, size: Size | None = None) -> tf.Tensor:
    """With this axis at the end, and cut or padded to the size."""
    x = moveaxis(x, axis, -1)
    if size is None or (not tf.is_tensor(size) and size == x.shape[-1]):
        return x
    x = x[..., :size]
    return tf.pad(x, [*[(0, 0)] * (x.shape.rank - 1), (0, size - shape(x)[-1])])


def _normed(x: tf.Tensor, n: Size, norm: str | None, inverse: bool) -> tf.Tensor:
    if norm is None:
        return x
    count = tf.cast(n, x.dtype.real_dtype)
    factor = tf.sqrt(count) if norm == "ortho" else count
    return x * tf.cast(factor if inverse else 1 / factor, x.dtype)


def _along(
    z: tf.Tensor, axes: Sequence[int], sizes: Sequence[Size] | None, norm: str | None, inverse: bool
) -> tf.Tensor:
    for at, axis in enumerate(axes):
        z = _last(z, axis, sizes[at] if sizes else None)
        z = _normed((tf.signal.ifft if inverse else tf.signal.fft)(z), shape(z)[-1], norm, inverse)
        z = moveaxis(z, -1, axis)
    return z


def _parts(z: tf.Tensor, like: tf.Tensor) -> _Parts:
    return tf.cast(tf.math.real(z), like.dtype), tf.cast(tf.math.imag(z), like.dtype)


@unconverted
def fftn(
    real: tf.Tensor,
    imag: tf.Tensor | None,
    axes: Sequence[int],
    sizes: Sequence[Size] | None = None,
    norm: str | None = None,
    inverse: bool = False,
) -> _Parts:
    z = tf.complex(wide(real), wide(tf.zeros_like(real) if imag is None else imag))
    return _parts(_along(z, axes, sizes, norm, inverse), real)


@unconverted
def rfftn(
    x: tf.Tensor, axes: Sequence[int], sizes: Sequence[Size] | None = None, norm: str | None = None
) -> _Parts:
    rows = _last(wide(x), axes[-1], sizes[-1] if sizes else None)
    z = moveaxis(_normed(tf.signal.rfft(rows), shape(rows)[-1], norm, False), -1, axes[-1])
    return _parts(_along(z, axes[:-1], sizes, norm, False), x)


@unconverted
def irfftn(
    real: tf.Tensor,
    imag: tf.Tensor,
    axes: Sequence[int],
    sizes: Sequence[Size],
    norm: str | None = None,
) -> tf.Tensor:
    z, n = _along(tf.complex(wide(real), wide(imag)), axes[:-1], sizes, norm, True), sizes[-1]
    z, bins = _last(z, axes[-1], n // 2 + 1), tf.range(n // 2 + 1, dtype=tf.int64)
    # cuFFT leaves open what the ignored parts do.
    z = tf.complex(tf.math.real(z), tf.where((bins != 0) & (2 * bins != n), tf.math.imag(z), 0))
    rows = tf.signal.irfft(z, [tf.cast(n, tf.int32) if tf.is_tensor(n) else n])
    return tf.cast(moveaxis(_normed(rows, n, norm, True), -1, axes[-1]), real.dtype)
