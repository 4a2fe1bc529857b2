"""Joins tensors, splits them, and repeats or pads their entries."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, agree_shapes, around, demand, show, size_at
from isolayer.spec.ir.sizes import Extent, Size
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import broadcast_to, reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    Shape,
    as_tensor,
    checked_axes,
    checked_shape,
    checked_size,
    errors_of,
    promoted,
    trial,
)
from isolayer.spec.ops.slices import along, expand_dims
from isolayer.spec.tensor import Tensor
from isolayer.spec.writes import gives_views


def _concat_type(*types: TensorType, axis: int) -> TensorType:
    message = (
        f"the shapes {' and '.join(dict.fromkeys(show(x.shape) for x in types))} cannot be joined. "
        "Make them equal on every other axis."
    )
    parts = [around(x.shape, axis) for x in types]
    others = [(*before, 1, *after) for before, _, after in parts]
    common = functools.reduce(lambda a, b: agree_shapes(a, b, message), others)
    before, _, after = around(common, axis)
    return TensorType((*before, sum(size for _, size, _ in parts), *after), types[0].dtype)


@functools.cache
def _concat(count: int) -> Op:
    def pullback(position: int, g: Array, y: Array, *arrays: Array, axis: int) -> Array:
        start = sum(x.shape[axis] for x in arrays[:position])
        return g.take(np.arange(start, start + arrays[position].shape[axis]), axis)

    names = [f"x{position}" for position in range(count)]
    listed = f"[{', '.join(names)}]"
    return Op(
        "concat",
        dict.fromkeys(names, "any"),
        _concat_type,
        lambda *arrays, axis: np.concatenate(arrays, axis),
        tuple(functools.partial(pullback, position) for position in range(count)),
        {
            "torch": f"torch.cat({listed}, dim=axis)",
            "jax": f"iso.concatenate({listed}, axis=axis)",
            "tensorflow": f"tf.concat({listed}, axis=axis)",
        },
        rounding="exact",
        trials=(
            trial(
                lambda a, b: (concat([a, b], -1), stack([a, a > 0, a], 1)),
                "l ... m",
                "l ... n",
            ),
        ),
        is_listed=count == 2,
    )


CONCAT = _concat(2)


def _checked_tensors(arrays: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise SpecError(f"it takes a list of one or more tensors, not {arrays!r}.")
    return promoted(*arrays)


def concat(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """Joins tensors along an existing axis, like `torch.cat`.

    >>> run(lambda: ops.concat([[1, 2], [3]]))
    array([1, 2, 3])
    """
    with errors_of("concat"):
        tensors = _checked_tensors(arrays)
        if axis is None:
            tensors, axis = [reshape(x, -1) for x in tensors], 0
        if len(tensors) == 1:
            return tensors[0]
        return _concat(len(tensors))(*tensors, axis=checked_axes(axis))


concatenate = concat


def stack(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis.

    >>> run(lambda: ops.stack([[1, 2], [3, 4]], axis=1))
    array([[1, 3], [2, 4]])
    """
    with errors_of("stack"):
        tensors = _checked_tensors(arrays)
        for x in tensors:
            shapes = tensors[0].type.shape, x.type.shape
            agree_shapes(*shapes, "the shapes {} and {} differ.".format(*map(show, shapes)))
        return concat([expand_dims(x, axis) for x in tensors], axis)


@gives_views
def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """Splits a tensor into its slices along an axis of fixed size, like `torch.unbind`.

    >>> run(lambda: ops.unstack([[1, 2], [3, 4]]))
    (array([1, 2]), array([3, 4]))
    """
    with errors_of("unstack"):
        x = as_tensor(x)
        count = size_at(x.type.shape, axis)
        if isinstance(count, Size):
            raise SpecError("the axis has a run-time size. Loop over it with ops.scan.")
        return tuple(along(x, axis, index) for index in range(count))


def _pieces(x: Tensor, cuts: Sequence[Extent], axis: int) -> tuple[Tensor, ...]:
    return tuple(along(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None]))


# A framework's split has one gradient for the whole, where slices would each make their own.
@fused(
    trial(lambda x: (*split(x, 3, -1), *split(x, [1], 0)), "m ... 6"),
    takes_complex=True,
    torch="x.split(size, dim=axis)",
    jax="jnp.split(x, count, axis=axis)",
    tensorflow="tf.split(x, count, axis=axis)",
)
def _split_evenly(x: Tensor, *, count: int, size: int, axis: int) -> tuple[Tensor, ...]:
    return _pieces(x, range(size, count * size, size), axis)


@gives_views
def split(x: Operand, sections: int | Sequence[Extent], axis: int = 0) -> tuple[Tensor, ...]:
    """Cuts an axis into `sections` equal parts, or at listed positions, like `torch.tensor_split`.

    >>> run(lambda: ops.split([1, 2, 3, 4], 2))
    (array([1, 2]), array([3, 4]))
    """
    with errors_of("split"):
        x = as_tensor(x)
        if not isinstance(sections, int | np.integer):
            return _pieces(x, list(sections), axis)
        count, whole = int(sections), size_at(x.type.shape, axis)
        message = f"an axis of size {whole} cannot be split into {count} equal parts."
        demand(count >= 1, message)
        demand(whole % count == 0, message)
        size = whole // count
        if isinstance(size, int) and size > 0 and count > 1:
            return _split_evenly(x, count=count, size=size, axis=axis)
        return _pieces(x, [size * part for part in range(1, count)], axis)


def _repeat_along(x: Tensor, axis: int, count: Extent, interleave: bool) -> Tensor:
    before, size, after = around(x.type.shape, axis)
    single, several = ((size, 1), (size, count)) if interleave else ((1, size), (count, size))
    copies = broadcast_to(reshape(x, (*before, *single, *after)), (*before, *several, *after))
    return reshape(copies, (*before, size * count, *after))


def repeat(x: Operand, repeats: Extent, axis: int | None = None) -> Tensor:
    """Repeats each entry `repeats` times along `axis`, like `torch.repeat_interleave`.

    >>> run(lambda: ops.repeat([1, 2], 2))
    array([1, 1, 2, 2])
    """
    with errors_of("repeat"):
        x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
        return _repeat_along(x, axis, checked_size("repeats", repeats), interleave=True)


def tile(x: Operand, repetitions: Shape) -> Tensor:
    """Repeats the whole tensor along each of its last axes.

    >>> run(lambda: ops.tile([1, 2], 2))
    array([1, 2, 1, 2])
    """
    with errors_of("tile"):
        x, counts = as_tensor(x), checked_shape(repetitions)
        while (x.ndim < len(counts)) is True:
            x = expand_dims(x, 0)
        for axis, count in enumerate(counts, -len(counts)):
            x = x if (count == 1) is True else _repeat_along(x, axis, count, interleave=False)
        return x


def _roll_type(x: TensorType, shift: Extent, axis: int) -> TensorType:
    around(x.shape, axis)
    return x


ROLL = Op(
    "roll",
    {"x": "any", "shift": "size"},
    _roll_type,
    np.roll,
    (lambda g, y, x, shift, axis: np.roll(g, -shift, axis), None),
    {
        "torch": "x.roll(shift, axis)",
        "jax": "jnp.roll(x, shift, axis)",
        "tensorflow": "tf.roll(x, shift, axis)",
    },
    rounding="exact",
    rearranges=True,
    trials=(trial(lambda x: (roll(x, 3), roll(x, (-1, x.shape[0] // 2), (-1, 0))), "m ... n"),),
)


def roll(
    x: Operand, shift: Extent | Sequence[Extent], axis: int | Sequence[int] | None = None
) -> Tensor:
    """Moves entries along `axis`; those that leave at the end come in at the start.

    >>> run(lambda: ops.roll([1, 2, 3], 1))
    array([3, 1, 2])
    """
    x, axis = as_tensor(x), checked_axes(axis)
    if axis is None:
        return reshape(ROLL(reshape(x, -1), shift, axis=0), x.shape)
    axes = axis if isinstance(axis, tuple) else (axis,)
    shifts = shift if isinstance(shift, list | tuple) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise SpecError(f"ops.roll got {len(shifts)} shifts for {len(axes)} axes. Give one each.")
    for one_shift, one_axis in zip(shifts, axes, strict=True):
        x = ROLL(x, one_shift, axis=one_axis)
    return x
