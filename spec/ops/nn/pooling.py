"""Pooling in 1 to 3 dimensions, on channels-last images."""

import math
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import windows
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.creation import ones
from isolayer.spec.ops.nn.window_shapes import (
    Padding,
    PerAxis,
    checked_padding,
    checked_steps,
    image_shape,
    padded,
    result_sizes,
    runtime_call,
)
from isolayer.spec.ops.record import Op, Operand, Trial, errors_of, everywhere, promoted, trial
from isolayer.spec.tensor import Tensor


def _pool_type(
    x: TensorType, window: tuple[int, ...], stride: windows.Steps, padding: windows.Padding
) -> TensorType:
    batch, *sizes, channels = image_shape(x.shape, len(window))
    return TensorType(
        (batch, *result_sizes(tuple(sizes), window, stride, padding), channels), x.dtype
    )


def _patches(
    x: Array, fill: float, window: tuple[int, ...], stride: windows.Steps, padding: windows.Padding
) -> Array:
    """What each window holds, along a new first axis."""
    wider, _, counts = padded(x, window, stride, padding, fill)
    return np.stack([wider[cuts] for _, cuts in windows.taps(window, counts, stride)])


def _patches_pullback(
    cotangents: list[Array],
    x: Array,
    window: tuple[int, ...],
    stride: windows.Steps,
    padding: windows.Padding,
) -> Array:
    """The adjoint of `_patches`."""
    gradient, inside, counts = padded(np.zeros(x.shape), window, stride, padding)
    for cotangent, (_, cuts) in zip(cotangents, windows.taps(window, counts, stride), strict=True):
        gradient[cuts] += cotangent
    return gradient[inside]


def _argmax(x: Array, **options: Any) -> Array:
    return _patches(x, -np.inf, **options).argmax(0)


def _max_pullback(g: Array, y: Array, x: Array, **options: Any) -> Array:
    argmax, places = _argmax(x, **options), range(math.prod(options["window"]))
    return _patches_pullback([np.where(argmax == place, g, 0) for place in places], x, **options)


def _mean_pullback(g: Array, y: Array, x: Array, **options: Any) -> Array:
    count = math.prod(options["window"])
    return _patches_pullback([g / count] * count, x, **options)


def _trials(name: str) -> tuple[Trial, ...]:
    def pool(*arguments: Any, **options: Any) -> Tensor:
        return {"max": max_pool, "avg": avg_pool}[name](*arguments, **options)

    return (
        trial(
            lambda x: (
                pool(x, 2),
                pool(x, (3, 2), stride=(2, 1), padding="same"),
                pool(x[:, 0], 3, stride=1, padding=[(2, 0)]),
                pool(x, (2, 3), stride=(3, 2), padding=(0, 1), ceil_mode=True),
                pool(x[:, None], (1, 2, 3), padding=(0, 1, 1)),
            ),
            "batch height width 2",
        ),
    )


MAX_POOL = Op(
    "max_pool",
    {"x": "float"},
    _pool_type,
    lambda x, **options: _patches(x, -np.inf, **options).max(0),
    (_max_pullback,),
    everywhere(runtime_call("iso.max_pool(x, window")),
    rounding="exact",
    choices=_argmax,
    trials=_trials("max"),
)

AVG_POOL = Op(
    "avg_pool",
    {"x": "float"},
    _pool_type,
    lambda x, **options: _patches(x, 0, **options).mean(0),
    (_mean_pullback,),
    everywhere(runtime_call("iso.avg_pool(x, window")),
    trials=_trials("avg"),
)


def _options(
    x: Tensor, window: PerAxis, stride: PerAxis | None, padding: Padding
) -> dict[str, Any]:
    count = len(window) if isinstance(window, list | tuple) else x.ndim - 2
    if not isinstance(count, int):
        raise SpecError("the shape of x has `...`. Give the window a size for each of its axes.")
    image_shape(x.type.shape, count)
    window = windows.for_each_axis(checked_steps("window", window, count), count)
    padding = checked_padding(padding, count)
    if not isinstance(padding, str) and np.any(np.max(padding, 1) >= window):
        raise SpecError("a window would hold only padding. Pad by less than its size.")
    stride = checked_steps("stride", window if stride is None else stride, count)
    return {"window": window, "stride": stride, "padding": padding}


def _rounding_up(options: dict[str, Any]) -> dict[str, Any]:
    """With enough cells at the end for one more window, if that would start inside the image."""
    window, stride, padding = options.values()
    if padding == "same":
        raise SpecError('ceil_mode does not go with padding="same", which rounds up by itself.')
    cells, steps = (
        windows.padding_cells(window, window, stride, padding),
        windows.for_each_axis(stride, len(window)),
    )
    pairs = [
        (before, min(after + step - 1, size - 1))
        for (before, after), step, size in zip(cells, steps, window, strict=True)
    ]
    return options | {"padding": checked_padding(pairs, len(window))}


def max_pool(
    x: Operand,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
) -> Tensor:
    """Max pooling of [batch, *sizes, channels]: each window's largest entry, or NaN if it has one.

    `stride` is by default the window, and `padding` is as in `conv`. With `ceil_mode`, a last
    window may hang over the end, as in PyTorch.

    Of tied entries, the first gets the gradient.

    >>> run(lambda: ops.max_pool([[[1], [3], [6], [2]]], window=2))
    array([[[3.], [6.]]])
    """
    with errors_of("max_pool"):
        [x] = promoted(x, kind="float")
        options = _options(x, window, stride, padding)
        return MAX_POOL(x, **(_rounding_up(options) if ceil_mode else options))


def avg_pool(
    x: Operand,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    count_padding: bool = True,
    ceil_mode: bool = False,
) -> Tensor:
    """Average pooling of [batch, *sizes, channels]: the mean of each window.

    Padding counts as zeros, unless `count_padding` is false. What hangs over the end with
    `ceil_mode` never counts.

    >>> run(lambda: ops.avg_pool([[[1], [3], [6], [2]]], window=2))
    array([[[2.], [4.]]])
    """
    with errors_of("avg_pool"):
        [x] = promoted(x, kind="float")
        given = _options(x, window, stride, padding)
        options = _rounding_up(given) if ceil_mode else given
        y = AVG_POOL(x, **options)
        if (count_padding and options == given) or options["padding"] == "valid":
            return y
        sizes = image_shape(x.type.shape, len(options["window"]))[1:-1]
        if count_padding and given["padding"] != "valid":
            sizes = tuple(n + sum(pair) for n, pair in zip(sizes, given["padding"], strict=True))
            ends = zip(options["padding"], given["padding"], strict=True)
            options |= {"padding": tuple((0, new[1] - old[1]) for new, old in ends)}
        return y / AVG_POOL(ones((1, *sizes, 1), x.dtype), **options)
