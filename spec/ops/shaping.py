"""Ops that rearrange a tensor's entries, and limits on sizes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ops.record import Op, Operand, as_tensor, checked_size, trial
from isolayer.spec.shapes import (
    Dims,
    TensorType,
    comparable,
    demand,
    expose_axes,
    same_shape,
    show,
    volume,
)
from isolayer.spec.sizes import Axes, Condition, same
from isolayer.spec.tensor import Tensor


def require(condition: Any, message: str) -> None:
    """States a limit on sizes. It is checked as the model is built, or else at the call."""
    if not isinstance(condition, bool | np.bool_ | Condition):
        raise SpecError(
            f"ops.require takes a comparison of sizes, such as k <= x.shape[-1], not {condition!r}."
        )
    demand(condition, str(message))  # type: ignore[arg-type]


def _reshaped(x: TensorType, shape: Dims) -> TensorType:
    old, new = comparable(volume(x.shape), volume(shape))
    demand(
        old == new,
        f"the shape {show(x.shape)} cannot become {show(shape)}. Keep the number of entries.",
    )
    return TensorType(shape, x.dtype)


RESHAPE = Op(
    "reshape",
    {"x": "any"},
    _reshaped,
    lambda x, shape: x.reshape(shape),
    (lambda g, y, x, shape: g.reshape(x.shape),),
    {"torch": "x.reshape(shape)", "jax": "x.reshape(shape)", "tensorflow": "tf.reshape(x, shape)"},
    rounding="exact",
    trials=(
        trial(lambda x: reshape(x, (x.shape[0], -1)), "m ... 3"),
        trial(lambda x: reshape(x, (*x.shape[:-1], 2, 3)), "... 6"),
        trial(lambda x: reshape(x, (-1, 2)), "n"),
    ),
)


def reshape(x: Operand, shape: Any) -> Tensor:
    """The same entries in another shape. One size may be -1, even for an empty batch."""
    x = as_tensor(x)
    sizes = [
        size if isinstance(size, Axes) else checked_size("ops.reshape: a size", size)
        for size in (shape if isinstance(shape, Iterable) else [shape])
    ]
    negative = [i for i, size in enumerate(sizes) if isinstance(size, int) and size < 0]
    if len(negative) > 1 or any(sizes[i] != -1 for i in negative):
        raise SpecError(f"ops.reshape got the shape {show(sizes)}. Only one size may be -1.")
    if sum(isinstance(size, Axes) for size in sizes) > 1:
        raise SpecError("ops.reshape got a shape with `...` twice. Flatten one with math.prod.")
    for i in negative:
        sizes[i] = _remaining(x.type.shape, (*sizes[:i], *sizes[i + 1 :]))
    return x if same_shape(x.type.shape, tuple(sizes)) else RESHAPE(x, shape=tuple(sizes))


def _remaining(old: Dims, others: Dims) -> Any:
    """What -1 stands for. Sizes on both sides cancel first, so that 0 cancels too."""
    left, divisors = list(old), []
    for size in others:
        match = next((i for i, candidate in enumerate(left) if same(candidate, size)), None)
        if match is None:
            divisors.append(size)
        else:
            del left[match]
    dividend, divisor = comparable(math.prod(left), math.prod(divisors))
    if same(divisor, 0):
        raise SpecError("ops.reshape cannot work out -1 beside a size of 0. Give every size.")
    return dividend // divisor


def _moved(x: TensorType, source: int, destination: int) -> TensorType:
    shape, [start] = expose_axes(x.shape, [source])
    rest = shape[:start] + shape[start + 1 :]
    if destination in (0, -1):
        return TensorType(
            (shape[start], *rest) if destination == 0 else (*rest, shape[start]), x.dtype
        )
    # The neighbour that it lands beside is the axis that must come out of any `...`.
    rest, [neighbour] = expose_axes(rest, [destination - 1 if destination > 0 else destination + 1])
    at = neighbour + (destination > 0)
    return TensorType((*rest[:at], shape[start], *rest[at:]), x.dtype)


MOVEAXIS = Op(
    "moveaxis",
    {"x": "any"},
    _moved,
    np.moveaxis,
    (lambda g, y, x, source, destination: np.moveaxis(g, destination, source),),
    {
        "torch": "x.movedim(source, destination)",
        "jax": "jnp.moveaxis(x, source, destination)",
        "tensorflow": "iso.moveaxis(x, source, destination)",
    },
    rounding="exact",
    trials=(trial(lambda x: (moveaxis(x, 0, -1), moveaxis(x, -1, 1), x.T), "l m ... n"),),
)


def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    return MOVEAXIS(x, source=source, destination=destination)


def matrix_transpose(x: Operand) -> Tensor:
    """Swaps the last two axes, as `x.T` does."""
    return moveaxis(x, -1, -2)
