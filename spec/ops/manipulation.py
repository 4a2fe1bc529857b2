"""Ops that rearrange a tensor's entries, and limits on sizes."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from isolayer.spec.errors import SpecError, UnmetError
from isolayer.spec.ir.shapes import (
    Dims,
    TensorType,
    agree_shapes,
    broadcast,
    comparable,
    demand,
    expose_axes,
    group_index,
    same_shape,
    show,
    volume,
    with_rank,
)
from isolayer.spec.ir.sizes import Axes, Condition, Extent, same
from isolayer.spec.ops.record import (
    Op,
    Operand,
    Shape,
    as_tensor,
    checked_axes,
    checked_shape,
    errors_of,
    trial,
)
from isolayer.spec.tensor import Tensor
from isolayer.spec.writes import gives_views


def require(condition: bool | np.bool_ | Condition, message: str) -> None:
    """Asserts a condition on sizes: as the model is built if possible, and else at each call.

    `require(context is not None, message)` refuses the calls that leave that argument out.

    >>> run(lambda: ops.require(ops.zeros(3).shape[0] % 2 == 0, "give an even number."))
    Traceback (most recent call last):
    isolayer.spec.SpecError: ...give an even number...
    """
    if not isinstance(condition, bool | np.bool_ | Condition):
        raise SpecError(
            f"ops.require takes a comparison of sizes, such as k <= x.shape[-1], not {condition!r}."
        )
    if isinstance(condition, Condition):
        demand(condition, str(message))
    elif not condition:
        raise UnmetError(str(message))


def _reshape_type(x: TensorType, shape: Dims) -> TensorType:
    old, new = comparable(volume(x.shape), volume(shape))
    demand(
        old == new,
        f"the shape {show(x.shape)} cannot become {show(shape)}. Keep the number of entries.",
    )
    return TensorType(shape, x.dtype)


RESHAPE = Op(
    "reshape",
    {"x": "any"},
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    (lambda g, y, x, shape: g.reshape(x.shape),),
    {
        "torch": "x.reshape(shape)",
        "jax": "iso.reshape(x, shape)",
        "tensorflow": "tf.reshape(x, shape)",
    },
    rounding="exact",
    rearranges=True,
    trials=(
        trial(lambda x: reshape(x, (x.shape[0], -1)), "m ... 3"),
        trial(lambda x: reshape(x, (*x.shape[:-1], 2, 3)), "... 6"),
        trial(lambda x: reshape(x, (-1, 2)), "n"),
    ),
)


@gives_views
def reshape(x: Operand, shape: Shape) -> Tensor:
    """The same entries in another shape. One size may be -1, even for an empty batch.

    >>> run(lambda: ops.reshape([1, 2, 3, 4], (2, -1)))
    array([[1, 2], [3, 4]])
    """
    x = as_tensor(x)
    with errors_of("reshape"):
        sizes = list(checked_shape(shape))
    negative = [i for i, size in enumerate(sizes) if isinstance(size, int) and size < 0]
    if len(negative) > 1 or any(sizes[i] != -1 for i in negative):
        raise SpecError(f"ops.reshape got the shape {show(sizes)}. Only one size may be -1.")
    for i in negative:
        sizes[i] = _inferred_size(x.type.shape, (*sizes[:i], *sizes[i + 1 :]))
    return x if same_shape(x.type.shape, tuple(sizes)) else RESHAPE(x, shape=tuple(sizes))


def _inferred_size(old: Dims, others: Dims) -> Extent:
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


def _moveaxis_type(x: TensorType, source: int, destination: int) -> TensorType:
    shape, [start] = expose_axes(x.shape, [source])
    rest = shape[:start] + shape[start + 1 :]
    if destination in (0, -1):
        return TensorType(
            (shape[start], *rest) if destination == 0 else (*rest, shape[start]), x.dtype
        )
    # The neighbour that it lands beside is the axis that must come out of any `...`.
    rest, [neighbour] = expose_axes(rest, [destination - 1 if destination > 0 else destination + 1])
    at = neighbour + 1 if destination > 0 else neighbour
    return TensorType((*rest[:at], shape[start], *rest[at:]), x.dtype)


MOVEAXIS = Op(
    "moveaxis",
    {"x": "any"},
    _moveaxis_type,
    np.moveaxis,
    (lambda g, y, x, source, destination: np.moveaxis(g, destination, source),),
    {
        "torch": "x.movedim(source, destination)",
        "jax": "jnp.moveaxis(x, source, destination)",
        "tensorflow": "iso.moveaxis(x, source, destination)",
    },
    rounding="exact",
    rearranges=True,
    trials=(trial(lambda x: (moveaxis(x, 0, -1), moveaxis(x, -1, 1), x.mT), "l m ... n"),),
)


@gives_views
def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    """Moves one axis to a new position, like `torch.movedim`.

    >>> run(lambda: ops.moveaxis(np.ones((2, 3, 4)), 0, -1)).shape
    (3, 4, 2)
    """
    x, source, destination = as_tensor(x), checked_axes(source), checked_axes(destination)
    if isinstance(source, int) and source == destination:
        expose_axes(x.type.shape, [source])
        return x
    return MOVEAXIS(x, source=source, destination=destination)


def matrix_transpose(x: Operand) -> Tensor:
    """Swaps the last two axes, as `x.mT` does.

    >>> run(lambda: ops.matrix_transpose(np.ones((2, 3, 4)))).shape
    (2, 4, 3)
    """
    return moveaxis(x, -1, -2)


def _permute_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    message = f"{axes} is no order of the axes of {show(x.shape)}. Name each axis once."
    shape, positions = expose_axes(with_rank(x.shape, len(axes), message), axes)
    return TensorType(tuple(shape[position] for position in positions), x.dtype)


PERMUTE = Op(
    "permute_dims",
    {"x": "any"},
    _permute_type,
    lambda x, axes: x.transpose(axes),
    (lambda g, y, x, axes: g.transpose(np.argsort(axes)),),
    {"torch": "x.permute(axes)", "jax": "x.transpose(axes)", "tensorflow": "tf.transpose(x, axes)"},
    rounding="exact",
    rearranges=True,
    trials=(
        trial(lambda x: (permute_dims(x, (2, 0, -2)), transpose(x), swapaxes(x, 0, -1)), "l m n"),
    ),
)


@gives_views
def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    """Puts the axes in the given order, like `torch.permute`.

    >>> run(lambda: ops.permute_dims(np.ones((2, 3, 4)), (2, 0, 1))).shape
    (4, 2, 3)
    """
    axes = checked_axes(list(axes))
    return PERMUTE(x, axes=tuple(i + len(axes) if -len(axes) <= i < 0 else i for i in axes))


@gives_views
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Puts the axes in the given order, or reverses them. For `torch.transpose`, see `swapaxes`.

    >>> run(lambda: ops.transpose(np.ones((2, 3, 4)))).shape
    (4, 3, 2)
    """
    x = as_tensor(x)
    return permute_dims(x, range(len(x.shape))[::-1] if axes is None else axes)


@gives_views
def swapaxes(x: Operand, first: int, second: int) -> Tensor:
    """Swaps two axes, like `torch.transpose`.

    >>> run(lambda: ops.swapaxes(np.ones((2, 3, 4)), 0, 1)).shape
    (3, 2, 4)
    """
    x = as_tensor(x)
    if first == second:
        return x
    shape, [a, b] = expose_axes(x.type.shape, [first, second])
    if group_index(shape) is None:
        return permute_dims(x, [{a: b, b: a}.get(i, i) for i in range(len(shape))])
    first, second = (first, second) if a < b else (second, first)
    x = moveaxis(x, second, first)
    # The first axis now stands one further right.
    return moveaxis(x, first + 1, second)


def _broadcast_type(x: TensorType, shape: Dims) -> TensorType:
    message = (
        f"the shape {show(x.shape)} cannot be broadcast to {show(shape)}. "
        "Make its last axes equal to those, or 1."
    )
    try:
        joint = broadcast(x.shape, shape)
    except SpecError:
        raise SpecError(message) from None
    return TensorType(agree_shapes(shape, joint, message), x.dtype)


BROADCAST_TO = Op(
    "broadcast_to",
    {"x": "any"},
    _broadcast_type,
    lambda x, shape: np.broadcast_to(x, shape),
    (lambda g, y, x, shape: g,),
    {
        "torch": "x.expand(shape)",
        "jax": "jnp.broadcast_to(x, shape)",
        "tensorflow": "tf.broadcast_to(x, shape)",
    },
    rounding="exact",
    rearranges=True,
    trials=(
        trial(
            lambda a, b: (*broadcast_arrays(a, b), broadcast_to(b > 0, (2, *b.shape))), "... 1", "n"
        ),
    ),
)


def broadcast_to(x: Operand, shape: Shape) -> Tensor:
    """Broadcasts `x` to a shape, like `Tensor.expand`.

    >>> run(lambda: ops.broadcast_to([1, 2], (2, 2)))
    array([[1, 2], [1, 2]])
    """
    x = as_tensor(x)
    with errors_of("broadcast_to"):
        shape = new_shape(shape)
    return x if same_shape(x.type.shape, shape) else BROADCAST_TO(x, shape=shape)


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Broadcasts tensors to their common shape, like `torch.broadcast_tensors`.

    >>> run(lambda: ops.broadcast_arrays([1, 2], 0))
    (array([1, 2]), array([0, 0]))
    """
    tensors = [as_tensor(x) for x in arrays]
    with errors_of("broadcast_arrays"):
        shape = functools.reduce(broadcast, (x.type.shape for x in tensors), ())
    return tuple(broadcast_to(x, shape) for x in tensors)


def new_shape(shape: Shape) -> Dims:
    """The shape of a tensor that is about to be made."""
    sizes = checked_shape(shape)
    for size in sizes:
        if not isinstance(size, Axes):
            demand(size >= 0, f"the shape {show(sizes)} has a negative size. Use 0 or more.")
    return sizes
