"""Convolution, pooling and normalisation in JAX. Images are channels-last."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.backends.jax.functions import wide, widened
from isolayer.backends.jax.transforms import by_batch
from isolayer.spec.ir.windows import Padding, Steps, for_each_axis, padding_cells, spans


def _convolved(
    x: jax.Array,
    weight: jax.Array,
    stride: Steps,
    padding: Any,
    dilation: Steps,
    groups: int,
    spread: Steps = 1,
) -> jax.Array:
    count = weight.ndim - 2
    axes = "DHW"[-count:]

    def convolve(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x,
            weight,
            for_each_axis(stride, count),
            padding.upper() if isinstance(padding, str) else padding,
            for_each_axis(spread, count),
            for_each_axis(dilation, count),
            (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            groups,
        )

    return by_batch(convolve, x, weight)


def conv(
    x: jax.Array,
    weight: jax.Array,
    *,
    stride: Steps = 1,
    padding: Padding = "valid",
    dilation: Steps = 1,
    groups: int = 1,
) -> jax.Array:
    return _convolved(x, weight, stride, padding, dilation, groups)


def conv_transpose(
    x: jax.Array, weight: jax.Array, *, stride: Steps = 1, dilation: Steps = 1, groups: int = 1
) -> jax.Array:
    window = weight.shape[:-2]
    cells = [(span - 1, span - 1) for span in spans(window, dilation)]
    flipped = jnp.flip(weight, tuple(range(len(window))))
    return _convolved(x, flipped, 1, cells, dilation, groups, spread=stride)


def _pooled(
    x: jax.Array,
    start: float,
    combine: Callable[..., jax.Array],
    window: tuple[int, ...],
    stride: Steps,
    padding: Padding,
) -> jax.Array:
    cells = padding.upper() if isinstance(padding, str) else ((0, 0), *padding, (0, 0))
    steps = (1, *for_each_axis(stride, len(window)), 1)
    return jax.lax.reduce_window(x, start, combine, (1, *window, 1), steps, cells)


def max_pool(
    x: jax.Array, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> jax.Array:
    return _pooled(x, -math.inf, jax.lax.max, window, stride, padding)


def avg_pool(
    x: jax.Array, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> jax.Array:
    def mean(wide: jax.Array) -> jax.Array:
        own = padding
        if 1 in wide.shape[1:-1]:  # XLA's CPU backend would pad that axis with copies of it
            cells = padding_cells(wide.shape[1:-1], window, stride, padding)
            padded = jax.numpy.pad(wide, ((0, 0), *cells, (0, 0)))
            wide, own = jax.lax.optimization_barrier(padded), "valid"
        return _pooled(wide, 0.0, jax.lax.add, window, stride, own) / math.prod(window)

    return widened(mean, x)


# As jax.nn does: an eager call then costs one dispatch.
@functools.partial(jax.jit, static_argnames=("momentum", "eps"), inline=True)
def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    scale: jax.Array | None,
    shift: jax.Array | None,
    momentum: float,
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    axes, count, kept = range(x.ndim - 1), math.prod(x.shape[:-1]), mean.dtype
    centre, variance = wide(x).mean(axes), wide(x).var(axes)
    y = ((x - centre) * jax.lax.rsqrt(variance + eps)).astype(x.dtype)
    y = y if scale is None else y * scale
    if count != 0:
        mean = (1 - momentum) * wide(mean) + momentum * centre
        var = (1 - momentum) * wide(var) + momentum * variance * count / (count - 1)
    mean, var = jax.lax.stop_gradient((mean.astype(kept), var.astype(kept)))
    return y if shift is None else y + shift, mean, var
