"""Basic indexing: ints, slices, `None` and `...`."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import Dims, TensorType, demand, expose, expose_axes, show, size_at
from isolayer.spec.ir.sizes import Axes, Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_axes,
    checked_size,
    errors_of,
    everywhere,
    trial,
)
from isolayer.spec.tensor import Tensor
from isolayer.spec.writes import gives_views

EVERYTHING = slice(None)


class Index(tuple[Any, ...]):
    """What stands between square brackets. Its slices step forwards."""


def axes_of(key: Sequence[object]) -> list[int | None]:
    """The axis that each entry reads: from the front before a `...`, and from the back after it."""
    reads = [entry is not None and entry is not ... for entry in key]
    split = next((i for i, entry in enumerate(key) if entry is ...), len(key))
    axes = [sum(reads[:i]) if i < split else -sum(reads[i:]) for i in range(len(key))]
    return [axis if is_read else None for axis, is_read in zip(axes, reads, strict=True)]


def is_everything(entry: object) -> bool:
    if not isinstance(entry, slice):
        return entry is ...
    return entry.start is None and entry.stop is None and entry.step is None


def _from_front(position: Extent, size: Extent) -> Extent:
    if (position <= 0) is not True or (position == 0) is True:
        return position
    demand(position < 0, f"the position {position} counts from the end, so it cannot be 0.")
    return size + position


def position_in(index: Extent, size: Extent) -> Extent:
    position = _from_front(index, size)
    message = f"the index {index} is out of range for an axis of size {size}."
    demand(position >= 0, message)
    demand(position < size, message)
    return position


def bounds_in(cut: slice, size: Extent) -> tuple[Extent, Extent]:
    """Fixed sizes are clamped, as in NumPy. Run-time ones must fit, so that lengths stay simple."""
    if all(isinstance(number, int | None) for number in (cut.start, cut.stop, size)):
        first, last, _ = cut.indices(size)
        return first, max(first, last)
    start = 0 if cut.start is None else _from_front(cut.start, size)
    stop = size if cut.stop is None else _from_front(cut.stop, size)
    shown = ":".join("" if bound is None else str(bound) for bound in (cut.start, cut.stop))
    for low, high in ((0, start), (start, stop), (stop, size)):
        demand(high >= low, f"the slice {shown} does not fit in an axis of size {size}.")
    return start, stop


def _slice_type(x: TensorType, index: Index) -> TensorType:
    axes = [axis for axis in axes_of(index) if axis is not None]
    front = sum(axis >= 0 for axis in axes)
    shape = expose(x.shape, front, len(axes) - front)
    if len(axes) > len(shape):
        raise SpecError(f"{len(axes)} indices are too many for the shape {show(shape)}.")
    untouched = shape[front : len(shape) - (len(axes) - front)]
    result: Dims = ()
    for entry, axis in zip(index, axes_of(index), strict=True):
        if axis is None:
            result += (1,) if entry is None else untouched
        elif isinstance(entry, slice):
            start, stop = bounds_in(entry, shape[axis])
            result += ((stop - start + (entry.step or 1) - 1) // (entry.step or 1),)
        else:
            position_in(entry, shape[axis])
    return TensorType(result if any(e is ... for e in index) else result + untouched, x.dtype)


def _slice_pullback(g: Array, y: Array, x: Array, index: Index) -> Array:
    gradient = np.zeros(x.shape)
    gradient[tuple(index)] = g
    return gradient


SLICE = Op(
    "index",
    {"x": "any"},
    _slice_type,
    lambda x, index: x[tuple(index)],
    (_slice_pullback,),
    everywhere("x[index]"),
    rounding="exact",
    rearranges=True,
    trials=(
        trial(
            lambda x: (
                x[-1, None],
                x[..., 1:],
                x[::2, ..., ::-2],
                x[..., : x.shape[-1] // 2, None],
            ),
            "m ... n",
        ),
    ),
)


def basic(x: Tensor, key: Iterable[object]) -> Tensor:
    entries = [_checked(entry) for entry in key]
    if sum(entry is ... for entry in entries) > 1:
        raise SpecError("an index has `...` twice. Keep one.")
    for at, (entry, axis) in enumerate(zip(entries, axes_of(entries), strict=True)):
        if isinstance(entry, slice) and (entry.step or 1) < 0:  # PyTorch has no such slices
            start, stop = (None if b is None else -1 - b for b in (entry.start, entry.stop))
            x, entries[at] = flip(x, axis), _checked(slice(start, stop, -entry.step))
    _slice_type(x.type, Index(entries))
    if not any(entry is ... for entry in entries[:-1]):
        while entries and is_everything(entries[-1]):
            entries.pop()
    return x if all(map(is_everything, entries)) else SLICE(x, index=Index(entries))


def _checked(entry: object) -> Any:
    if entry is None or entry is ...:
        return entry
    if not isinstance(entry, slice):
        return checked_size("an index", entry)
    start, stop, step = (
        None if part is None else checked_size("each part of a slice", part)
        for part in (entry.start, entry.stop, entry.step)
    )
    if not isinstance(step, int | None) or step == 0:
        raise SpecError(f"a slice has the step {step}. Give a fixed number other than 0.")
    return slice(start, stop, None if step == 1 else step)


def along(x: Tensor, axis: int, entry: object) -> Tensor:
    """Indexes one axis, or with None adds one there."""
    if axis >= 0:
        return basic(x, [*[EVERYTHING] * axis, entry])
    return basic(x, [..., entry, *[EVERYTHING] * (-1 - axis)])


def _flip_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    expose_axes(x.shape, axes)
    return x


FLIP = Op(
    "flip",
    {"x": "any"},
    _flip_type,
    lambda x, axes: np.flip(x, axes),
    (lambda g, y, x, axes: np.flip(g, axes),),
    {"torch": "x.flip(axes)", "jax": "jnp.flip(x, axes)", "tensorflow": "tf.reverse(x, axes)"},
    rounding="exact",
    rearranges=True,
    trials=(trial(lambda x: (flip(x), flip(x, (0, -1))), "m ... n"),),
)


def _as_tuple(axis: int | Sequence[int]) -> tuple[int, ...]:
    axes = checked_axes(axis)
    return axes if isinstance(axes, tuple) else (axes,)


@gives_views
def flip(x: Operand, axis: int | Sequence[int] | None = None) -> Tensor:
    """Reverses the entries along `axis`, or along every axis.

    >>> run(lambda: ops.flip([1, 2, 3]))
    array([3, 2, 1])
    """
    x = as_tensor(x)
    if axis is None:
        return reshape(FLIP(reshape(x, -1), axes=(0,)), x.shape)
    return FLIP(x, axes=_as_tuple(axis))


@gives_views
def expand_dims(x: Operand, axis: int = 0) -> Tensor:
    """Adds an axis of size 1 at the position `axis` of the result, like `torch.unsqueeze`.

    >>> run(lambda: ops.expand_dims([1, 2], 1))
    array([[1], [2]])
    """
    with errors_of("expand_dims"):
        return along(as_tensor(x), cast(int, checked_size("axis", axis)), None)


@gives_views
def squeeze(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Removes axes of size 1. `axis` is required, lest a batch of one lose its batch axis too.

    >>> run(lambda: ops.squeeze([[1], [2]], 1))
    array([1, 2])
    """
    with errors_of("squeeze"):
        x, axes = as_tensor(x), _as_tuple(axis)
        shape, positions = expose_axes(x.type.shape, axes)
        for one in axes:
            demand(size_at(shape, one) == 1, f"axis {one} of {show(shape)} does not have size 1.")
        key: list[object] = [... if isinstance(size, Axes) else EVERYTHING for size in shape]
        for position in positions:
            key[position] = 0
        return basic(x, key)
