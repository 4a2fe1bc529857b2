"""Images of other sizes: by interpolation, or by pooling windows that follow the sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import demand
from isolayer.spec.ir.sizes import Extent, same
from isolayer.spec.ops import statistical
from isolayer.spec.ops.creation import arange
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.elementwise.piecewise import clip, maximum, minimum
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import GATHER, take_along_axis
from isolayer.spec.ops.nn.window_shapes import image_shape
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    checked_size,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.slices import squeeze
from isolayer.spec.ops.sorting import argmax
from isolayer.spec.tensor import Tensor

_Sizes = Extent | Sequence[Extent]
_SHARPNESS = -0.75  # of the cubic, as in PyTorch and OpenCV


def _new_sizes(x: Tensor, sizes: _Sizes) -> dict[int, Extent]:
    """By axis, from the last to the first."""
    count = len(sizes) if isinstance(sizes, Sequence) else x.ndim - 2
    if not isinstance(count, int):
        raise SpecError("the shape of x has `...`. Give a size for each axis of the image.")
    old = image_shape(x.type.shape, count)[1:-1]
    new = [
        checked_size("a size", n)
        for n in (sizes if isinstance(sizes, Sequence) else [sizes] * count)
    ]
    for size in (*old, *new):
        demand(size >= 1, "an image has no cells. Give each of its axes at least one.")
    return {axis: new[axis - 1] for axis in range(count, 0, -1)}


def _ratio(old: Extent, new: Extent) -> tuple[Extent, Extent]:
    """`old / new` in small terms. Places are worked out in ints, so that no rounding moves one."""
    if isinstance(old, int) and isinstance(new, int):
        return old // math.gcd(old, new), new // math.gcd(old, new)
    for factor in range(1, 17):
        if same(new, factor * old) or same(old, factor * new):
            return (1, factor) if same(new, factor * old) else (factor, 1)
    return old, new


def _scaled(odd: Tensor, old: Extent, new: Extent) -> tuple[Tensor, Extent]:
    """The numerators and the denominator of `odd / 2 * old / new`."""
    above, below = _ratio(old, new)
    message = "the old and the new size are too large for JAX's ints. Resize by a whole factor."
    demand(2 * new * above < 2**31, message)
    return odd * above, 2 * below


def _cubic(t: Tensor) -> list[Tensor]:
    """The weights of four cells, for a point that lies `t` past the second."""

    def near(d: Tensor) -> Tensor:
        return ((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1

    return [_SHARPNESS * t * (1 - t) * (1 - t), near(t), near(1 - t), _SHARPNESS * t * t * (1 - t)]


_WEIGHTS: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "linear": lambda t: [1 - t, t],
    "cubic": _cubic,
}


def _resize_trial(x: Tensor) -> tuple[Tensor, ...]:
    doubled = resize(x, (2 * x.shape[1], 3))
    return (
        doubled,
        resize(x, (2 * x.shape[1], 4 * x.shape[2])),
        resize(x, (2, x.shape[1] + 1), "cubic"),
        resize(x[:, 0], 5, "nearest"),
    )


_RESIZING = trial(_resize_trial, "batch height width 2")


@fused(_RESIZING)
def _resized_axis(x: Tensor, *, size: Extent, axis: int, method: str) -> Tensor:
    old = x.shape[axis]
    centres, unit = _scaled(2 * arange(size) + 1, old, size)
    if method == "nearest":
        return GATHER(x, centres // unit, axis=axis)
    centres -= unit // 2
    if method == "linear":
        centres = maximum(centres, 0)
    past = astype(centres % unit, x.dtype) / unit
    weights = _WEIGHTS[method](past[(..., *[None] * (x.ndim - 1 - axis))])
    first = centres // unit - (len(weights) // 2 - 1)
    cells = (GATHER(x, clip(first + at, 0, old - 1), axis=axis) for at in range(len(weights)))
    total, *terms = (cell * weight for cell, weight in zip(cells, weights, strict=True))
    return sum(terms, total)


@fused(_RESIZING, torch="iso.resize(x, sizes)")
def _rescaled(x: Tensor, *, sizes: tuple[Extent, ...]) -> Tensor:
    """Linear, by powers of 2. For any other ratio, PyTorch's floats would misplace the cells."""
    for axis in range(len(sizes), 0, -1):
        x = _resized_axis(x, size=sizes[axis - 1], axis=axis, method="linear")
    return x


def _is_by_a_power_of_2(old: Extent, new: Extent) -> bool:
    return any(same(new, n * old) or same(old, n * new) for n in (2, 4, 8, 16))


def resize(
    x: Operand, sizes: _Sizes, method: Literal["linear", "nearest", "cubic"] = "linear"
) -> Tensor:
    """Interpolates [batch, *sizes, channels] to other sizes, which may be run-time sizes.

    Cells have their centres at halves, and there is no antialiasing, as in PyTorch's `bilinear`,
    `nearest-exact` and `bicubic`. "nearest" keeps ints and bools as they are.

    >>> run(lambda: ops.resize([[[0], [4]]], 4))[0, :, 0]
    array([0., 1., 3., 4.])
    """
    with errors_of("resize"):
        if method not in ("nearest", *_WEIGHTS):
            raise SpecError(f'there is no method {method!r}. Use "linear", "nearest" or "cubic".')
        x = as_tensor(x) if method == "nearest" else promoted(x, kind="float")[0]
        y = x if method == "nearest" else widened(x)
        new = _new_sizes(x, sizes)
        is_plain = all(_is_by_a_power_of_2(x.shape[axis], size) for axis, size in new.items())
        if method == "linear" and is_plain and 1 <= len(new) <= 3:
            return narrowed(_rescaled(y, sizes=(*reversed(new.values()),)), x)
        for axis, size in new.items():
            if not same(size, x.shape[axis]):
                y = _resized_axis(y, size=size, axis=axis, method=method)
        return narrowed(y, x)


def _adaptive_trial(x: Tensor) -> tuple[Tensor, ...]:
    return adaptive_avg_pool(x, (2, 3)), adaptive_avg_pool(x, 1), adaptive_max_pool(x, (3, 2))


@fused(trial(_adaptive_trial, "batch height width 2"))
def _pooled_axis(x: Tensor, *, size: Extent, axis: int, is_max: bool) -> Tensor:
    old, cells = x.shape[axis], 2 * arange(size)[:, None]
    (starts, unit), (ends, _) = _scaled(cells, old, size), _scaled(cells + 2, old, size)
    starts, ends = starts // unit, (ends + (unit - 1)) // unit
    places = starts + arange(old // size + (0 if same(old % size, 0) else 2))
    windows = GATHER(x, minimum(places, ends - 1), axis=axis)
    if is_max:
        first = argmax(windows, axis + 1, keepdims=True)
        return squeeze(take_along_axis(windows, first, axis + 1), axis + 1)
    after = (..., *[None] * (x.ndim - 1 - axis))
    total = statistical.sum(where((places < ends)[after], windows, 0), axis + 1)
    return total / astype((ends - starts)[:, 0], x.dtype)[after]


def adaptive_avg_pool(x: Operand, sizes: _Sizes) -> Tensor:
    """Average pooling of [batch, *sizes, channels] to given sizes, like `nn.AdaptiveAvgPool2d`.

    From n cells to m, window i goes from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.

    >>> run(lambda: ops.adaptive_avg_pool([[[1], [3], [8]]], 2))[0, :, 0]
    array([2. , 5.5])
    """
    with errors_of("adaptive_avg_pool"):
        [x] = promoted(x, kind="float")
        y = widened(x)
        for axis, size in _new_sizes(x, sizes).items():
            if same(size, 1):
                y = statistical.mean(y, axis, keepdims=True)
            else:
                y = _pooled_axis(y, size=size, axis=axis, is_max=False)
        return narrowed(y, x)


def adaptive_max_pool(x: Operand, sizes: _Sizes) -> Tensor:
    """The largest entry of each window of `adaptive_avg_pool`. A tie's first gets the gradient.

    >>> run(lambda: ops.adaptive_max_pool([[[1], [3], [8]]], 2))[0, :, 0]
    array([3., 8.])
    """
    with errors_of("adaptive_max_pool"):
        [x] = promoted(x, kind="float")
        for axis, size in _new_sizes(x, sizes).items():
            x = _pooled_axis(x, size=size, axis=axis, is_max=True)
        return x
