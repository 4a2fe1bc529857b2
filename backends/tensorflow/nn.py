"""Convolution, pooling and normalisation in TensorFlow. Images are channels-last.

They use only calls that have gradients on a CPU, and not `tf.nn.moments`, whose second derivative
is wrong.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from isolayer.backends.tensorflow.arrays import shape, unconverted
from isolayer.backends.tensorflow.functions import wide, widened
from isolayer.spec.ir.windows import Padding, Steps, for_each_axis, spans

# Named each time, since the eager gradients of the 3D ops fail on the default.
_LAYOUTS = {1: "NWC", 2: "NHWC", 3: "NDHWC"}


def _never_empty(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Gives an empty batch one blank sample, or a filter's gradient would be unwritten memory."""

    @functools.wraps(function)
    def guarded(x: tf.Tensor, *args: Any, **options: Any) -> tf.Tensor:
        if x.shape[0]:
            return function(x, *args, **options)
        batch = shape(x)[0]
        # TensorFlow copies nothing for a padding of 0, or for a slice of everything.
        wider = tf.pad(x, [(0, tf.cast(batch == 0, tf.int32)), *[(0, 0)] * (x.shape.rank - 1)])
        return function(tf.ensure_shape(wider, [None, *x.shape[1:]]), *args, **options)[:batch]

    return unconverted(guarded)


def _padded(x: tf.Tensor, padding: Padding, value: float = 0) -> tuple[tf.Tensor, str]:
    """Applies the padding, unless TensorFlow has a name for it."""
    if isinstance(padding, str):
        return x, padding.upper()
    if all(isinstance(cells, int) and not cells for pair in padding for cells in pair):
        return x, "VALID"
    return tf.pad(x, [(0, 0), *padding, (0, 0)], constant_values=value), "VALID"


def _with_gaps(weight: tf.Tensor, dilation: Steps) -> tf.Tensor:
    """A dilated window as a wider one with zeros in it."""
    window = weight.shape[:-2]
    reach = spans(window, dilation)
    for axis, gap in enumerate(for_each_axis(dilation, len(window))):
        if gap > 1:
            wide = tf.repeat(weight, gap, axis)[(*[slice(None)] * axis, slice(reach[axis]))]
            flags = [at % gap == 0 for at in range(reach[axis])]
            weight = tf.where(tf.reshape(flags, [-1] + [1] * (len(window) + 1 - axis)), wide, 0)
    return weight


def _by_group(
    convolve: Callable[..., tf.Tensor], x: tf.Tensor, weight: tf.Tensor, groups: int
) -> tf.Tensor:
    if groups == 1:
        return convolve(x, weight)
    return tf.concat([*map(convolve, tf.split(x, groups, -1), tf.split(weight, groups, -1))], -1)


@_never_empty
def conv(
    x: tf.Tensor,
    weight: tf.Tensor,
    *,
    stride: Steps = 1,
    padding: Padding = "valid",
    dilation: Steps = 1,
    groups: int = 1,
) -> tf.Tensor:
    count = weight.shape.rank - 2
    x, mode = _padded(x, padding)
    if stride != 1:  # TensorFlow does not dilate and stride at once
        weight, dilation = _with_gaps(weight, dilation), 1
    if groups > 1 and weight.shape[-2] == 1 and count < 3 and isinstance(stride, int):
        return _depthwise(x, weight, stride, mode, dilation, groups)
    steps, gaps = (list(for_each_axis(each, count)) for each in (stride, dilation))

    def convolve(part: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(part, kernel, steps, mode, _LAYOUTS[count], gaps)

    return _by_group(convolve, x, weight, groups)


def _depthwise(
    x: tf.Tensor, weight: tf.Tensor, stride: int, mode: str, dilation: Steps, groups: int
) -> tf.Tensor:
    if x.shape.rank == 3:
        gaps = 1, *for_each_axis(dilation, 1)
        return _depthwise(x[:, None], weight[None], stride, mode, gaps, groups)[:, 0]
    kernel = tf.reshape(weight, [*weight.shape[:2], groups, -1])
    gaps = for_each_axis(dilation, 2)
    return tf.nn.depthwise_conv2d(x, kernel, [1, stride, stride, 1], mode, dilations=gaps)


@_never_empty
def conv_transpose(
    x: tf.Tensor, weight: tf.Tensor, *, stride: Steps = 1, dilation: Steps = 1, groups: int = 1
) -> tf.Tensor:
    weight = _with_gaps(weight, dilation)
    (batch, *sizes, _), window = shape(x), weight.shape[:-2]
    steps = list(for_each_axis(stride, len(window)))
    sizes = [(n - 1) * step + span for n, step, span in zip(sizes, steps, window, strict=True)]
    result = [batch, *sizes, weight.shape[-1] // groups]

    def convolve(part: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        wanted = tf.cast(tf.stack(result), tf.int32)
        kernel = tf.linalg.matrix_transpose(kernel)
        y = tf.nn.conv_transpose(
            part, kernel, [*tf.unstack(wanted)], steps, "VALID", _LAYOUTS[len(window)]
        )
        return tf.ensure_shape(y, [size if isinstance(size, int) else None for size in result])

    return _by_group(convolve, x, weight, groups)


def _pooled(
    pool: Callable[..., tf.Tensor], x: tf.Tensor, window: tuple[int, ...], stride: Steps, mode: str
) -> tf.Tensor:
    """The 3D ops lack float64, and max pooling's gradient there ties all that is within 1e-5."""
    steps = for_each_axis(stride, len(window))
    if len(window) < 3:
        return pool(x, list(window), list(steps), mode, _LAYOUTS[len(window)])
    batch, depth, *rest = shape(x)
    planes = _pooled(pool, tf.reshape(x, [batch * depth, *rest]), window[1:], steps[1:], mode)
    _, height, width, channels = shape(planes)
    columns = tf.reshape(planes, [batch, depth, height * width, channels])
    y = _pooled(pool, columns, (window[0], 1), (steps[0], 1), mode)
    return tf.reshape(y, [batch, shape(y)[1], height, width, channels])


@_never_empty
def max_pool(
    x: tf.Tensor, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> tf.Tensor:
    values = tf.stop_gradient(x)

    def pool(cells: tf.Tensor, least: float) -> tf.Tensor:
        cells, mode = _padded(cells, padding, least)
        return _pooled(tf.nn.max_pool, cells, window, stride, mode)

    def missing() -> tf.Tensor:
        # TensorFlow skips NaN, and may give its least finite number for -inf. Each window's worst
        # kind of entry tells what is missing: 0 for -inf, 1 for a number, and 2 for NaN.
        is_number, is_nan = values > -math.inf, tf.math.is_nan(values)
        kinds = pool(tf.cast(is_number, x.dtype) + 2 * tf.cast(is_nan, x.dtype), 0)
        special = tf.where(kinds == 0, tf.constant(-math.inf, x.dtype), math.nan)
        return tf.where(kinds == 1, tf.zeros((), x.dtype), special)

    y = pool(x, -math.inf)
    is_ordinary = tf.math.is_finite(tf.reduce_sum(values))
    if tf.executing_eagerly():
        return y if is_ordinary else y + missing()
    return y + tf.stop_gradient(tf.cond(is_ordinary, lambda: tf.zeros_like(y), missing))


@_never_empty
def avg_pool(
    x: tf.Tensor, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> tf.Tensor:
    steps = list(for_each_axis(stride, len(window)))
    if padding == "same":  # TensorFlow's own would not count the padding
        sizes = shape(x)[1:-1]
        totals: list[Any] = [
            span - 1 - (size - 1) % step
            for size, span, step in zip(sizes, window, steps, strict=True)
        ]
        totals = [tf.maximum(n, 0) if tf.is_tensor(n) else max(n, 0) for n in totals]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    x, mode = _padded(x, padding)
    return widened(lambda wide: _pooled(tf.nn.avg_pool, wide, window, stride, mode), x)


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
