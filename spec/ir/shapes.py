"""Symbolic shapes: sizes, with at most one run of `...` axes among them."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from isolayer.spec.errors import NotConcreteError, SpecError, line_of
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.entries import show as show
from isolayer.spec.ir.sizes import (
    Atom,
    Axes,
    Condition,
    Dim,
    Extent,
    IntArgument,
    Rank,
    Size,
    Volume,
    evaluate,
    same,
)

# Entries are ints, Sizes and Axes. Code that has looked for the Axes knows which is which.
Dims: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class TensorType:
    shape: Dims
    dtype: str

    def __repr__(self) -> str:
        return f"{self.dtype}{show(self.shape)}"


def demand(condition: bool | Condition, message: str) -> None:
    """Fails now if the condition is false, and at the call if only the call can tell."""
    if isinstance(condition, Condition):
        active_run("ops.require").require(condition, message)
    elif not condition:
        raise SpecError(message)


def group_index(shape: Dims) -> int | None:
    return next((i for i, size in enumerate(shape) if isinstance(size, Axes)), None)


def same_shape(left: Dims, right: Dims) -> bool:
    left, right = fold(left), fold(right)
    return len(left) == len(right) and all(map(same, left, right))


def rank(shape: Dims) -> Extent:
    at = group_index(shape)
    if at is None:
        return len(shape)
    group = shape[at]
    return Size.of(Rank(group.argument)) + (len(shape) - 1 - group.front - group.back)


def volume(shape: Dims) -> Extent:
    return math.prod(shape)


def expose(shape: Dims, front: int = 0, back: int = 0) -> Dims:
    """The same shape, with at least so many single axes before and after its `...`."""
    at = group_index(shape)
    if at is None:
        return shape
    old = shape[at]
    name = old.argument
    new = Axes(
        name, old.front + max(0, front - at), old.back + max(0, back - (len(shape) - 1 - at))
    )
    if new == old:
        return shape
    needed = new.front + new.back
    demand(Size.of(Rank(name)) >= needed, f"{name} needs {needed} or more axes. Add an axis.")
    before = [Size.of(Dim(name, index)) for index in range(old.front, new.front)]
    after = [Size.of(Dim(name, index)) for index in range(-new.back, -old.back)]
    return (*shape[:at], *before, new, *after, *shape[at + 1 :])


def fold(shape: Dims) -> Dims:
    """Undoes `expose`: puts back into the `...` the neighbours that came out of it."""
    at = group_index(shape)
    if at is None:
        return shape
    name, front, back = shape[at].argument, shape[at].front, shape[at].back
    before, after = list(shape[:at]), list(shape[at + 1 :])
    while front and before and same(before[-1], Size.of(Dim(name, front - 1))):
        before.pop()
        front -= 1
    while back and after and same(after[0], Size.of(Dim(name, -back))):
        after.pop(0)
        back -= 1
    return (*before, Axes(name, front, back), *after)


def expose_axes(shape: Dims, axes: Sequence[int]) -> tuple[Dims, list[int]]:
    """The shape with these axes as single entries, and the position of each in it."""
    for axis in axes:
        if not isinstance(axis, Integral) or isinstance(axis, bool):
            raise SpecError(f"an axis must be an int, not {axis!r}.")
    axes = [*map(int, axes)]
    shape = expose(shape, max(axes, default=-1) + 1, -min(axes, default=0))
    for axis in axes:
        if not -len(shape) <= axis < len(shape):
            raise SpecError(
                f"there is no axis {axis} in the shape {show(shape)}. "
                "Axes count from 0, or back from -1."
            )
    positions = [axis % len(shape) for axis in axes]
    if len(set(positions)) < len(positions):
        raise SpecError(f"the axes {tuple(axes)} name one axis twice. Give each once.")
    return shape, positions


def size_at(shape: Dims, axis: int) -> Extent:
    shape, [position] = expose_axes(shape, [axis])
    return shape[position]


def sliced(shape: Dims, start: int | None, stop: int | None) -> Dims:
    bounds = [bound for bound in (start, stop) if bound]
    return expose(shape, max(bounds, default=0), -min(bounds, default=0))[start:stop]


def agree(left: Extent, right: Extent, message: str) -> Extent:
    """Demands that two sizes be equal, and returns the one that says more."""
    demand(left == right, message)
    return right if isinstance(right, int) else left


def with_rank(shape: Dims, count: int, message: str) -> Dims:
    """Demands exactly so many axes, and returns them with no `...`."""
    at = group_index(shape)
    demand(rank(shape) == count, message)
    if at is None:
        return shape
    if count < len(shape) - 1:
        raise SpecError(message)
    exposed = expose(shape, front=at + count - (len(shape) - 1))
    return tuple(size for size in exposed if not isinstance(size, Axes))


def agree_shapes(left: Dims, right: Dims, message: str) -> Dims:
    """Demands that two shapes be equal, and returns the one that says more."""
    if group_index(left) is None:
        right = with_rank(right, len(left), message)
    elif group_index(right) is None:
        left = with_rank(left, len(right), message)
    else:
        left, right = _share_group(left, right, message)
    if len(left) != len(right) or group_index(left) != group_index(right):
        raise SpecError(message)
    pairs = zip(left, right, strict=True)
    return tuple(a if isinstance(a, Axes) else agree(a, b, message) for a, b in pairs)


def around(shape: Dims, axis: int) -> tuple[Dims, Extent, Dims]:
    """The sizes before an axis, its own, and those after it."""
    shape, [at] = expose_axes(shape, [axis])
    return shape[:at], shape[at], shape[at + 1 :]


def one_group(shape: Dims) -> Dims:
    if sum(isinstance(size, Axes) for size in shape) > 1:
        raise SpecError(
            f"the shape {show(shape)} would have `...` twice. Name the axes of one tensor in "
            "@shaped, or flatten them with math.prod."
        )
    return shape


def broadcast(left: Dims, right: Dims) -> Dims:
    message = (
        f"the shapes {show(left)} and {show(right)} do not broadcast. "
        "Make their last axes equal, or 1 (keepdims=True keeps a reduced axis)."
    )
    if group_index(left) is None:
        left, right = right, left
    if group_index(right) is None:
        return _broadcast_sizes(expose(left, back=len(right)), right, message)
    left, right = _share_group(left, right, message)
    at_left, at_right = group_index(left), group_index(right)
    assert at_left is not None and at_right is not None
    if len(left) - at_left != len(right) - at_right:
        raise SpecError(message)
    before = _broadcast_sizes(left[:at_left], right[:at_right], message)
    after = _broadcast_sizes(left[at_left + 1 :], right[at_right + 1 :], message)
    return (*before, left[at_left], *after)


def _broadcast_sizes(left: Dims, right: Dims, message: str) -> Dims:
    length = max(len(left), len(right))
    left, right = ((1,) * (length - len(shape)) + shape for shape in (left, right))
    return tuple(
        b if same(a, 1) else a if same(b, 1) else agree(a, b, message)
        for a, b in zip(left, right, strict=True)
    )


def _share_group(left: Dims, right: Dims, message: str) -> tuple[Dims, Dims]:
    groups = [size for size in left + right if isinstance(size, Axes)]
    if groups[0].argument != groups[1].argument:
        raise SpecError(f"{message} Give the arguments one `...` in @shaped.")
    front, back = max(group.front for group in groups), max(group.back for group in groups)
    return _narrow_group(left, front, back), _narrow_group(right, front, back)


def _narrow_group(shape: Dims, front: int, back: int) -> Dims:
    at = group_index(shape)
    assert at is not None
    group = shape[at]
    return expose(shape, at + front - group.front, len(shape) - 1 - at + back - group.back)


def with_common_groups(shapes: Sequence[Dims]) -> list[Dims]:
    """The same shapes, with each argument's `...` cut in one place. It asks nothing of a run."""
    groups = [size for shape in shapes for size in shape if isinstance(size, Axes)]

    def entries(size: Any) -> Dims:
        if not isinstance(size, Axes):
            return (size,)
        name = size.argument
        front = max(group.front for group in groups if group.argument == name)
        back = max(group.back for group in groups if group.argument == name)
        before = (Size.of(Dim(name, index)) for index in range(size.front, front))
        after = (Size.of(Dim(name, index)) for index in range(-back, -size.back))
        return *before, Axes(name, front, back), *after

    return [tuple(entry for size in shape for entry in entries(size)) for shape in shapes]


def comparable(*sizes: Extent) -> list[Extent]:
    """Rewrites sizes so that they cut each `...` in the same place, and like terms cancel."""
    cuts: dict[str, tuple[int, int]] = {}

    def find_cuts(atom: Atom) -> Extent:
        if isinstance(atom, Volume):
            name, front, back = atom.axes.argument, atom.axes.front, atom.axes.back
        elif isinstance(atom, Dim):
            name, front, back = atom.argument, atom.index + 1, -atom.index
        else:
            return Size.of(atom)
        most_front, most_back = cuts.get(name, (0, 0))
        cuts[name] = max(most_front, front), max(most_back, back)
        return Size.of(atom)

    def cut(atom: Atom) -> Extent:
        if not isinstance(atom, Volume):
            return Size.of(atom)
        return volume(_narrow_group((atom.axes,), *cuts[atom.axes.argument]))

    for size in sizes:
        evaluate(size, find_cuts)
    return [evaluate(size, cut) for size in sizes]


@dataclass(frozen=True)
class Arguments:
    """What a call passes: a shape for each tensor, and a size for each int."""

    given: Mapping[str, Any]

    def size(self, size: Extent) -> Extent:
        return evaluate(size, self._atom)

    def shape(self, shape: Dims) -> Dims:
        parts = (self._axes(s) if isinstance(s, Axes) else (self.size(s),) for s in fold(shape))
        return tuple(size for part in parts for size in part)

    def _axes(self, axes: Axes) -> Dims:
        return sliced(self.given[axes.argument], axes.front, -axes.back or None)

    def _atom(self, atom: Atom) -> Extent:
        if isinstance(atom, Volume):
            return volume(self._axes(atom.axes))
        if isinstance(atom, Dim):
            return size_at(self.given[atom.argument], atom.index)
        if isinstance(atom, Rank):
            return rank(self.given[atom.argument])
        assert isinstance(atom, IntArgument)
        return self.given[atom.argument]


class _Padding(enum.Enum):
    """No axis at all. With one on each side of `...`, code that counts its entries goes astray."""

    BEFORE, AFTER = enum.auto(), enum.auto()

    def __mul__(self, other: Any) -> Any:
        return other

    __rmul__ = __mul__


def with_padding(axes: Axes) -> tuple[Any, ...]:
    return _Padding.BEFORE, axes, _Padding.AFTER


def without_padding(sizes: Iterable[Any]) -> Dims:
    """Only padding that is still whole and in its order goes."""
    sizes = tuple(sizes)
    for at in range(1, len(sizes) - 1):
        before, group, after = sizes[at - 1 : at + 2]
        if before is _Padding.BEFORE and isinstance(group, Axes) and after is _Padding.AFTER:
            return (*sizes[: at - 1], group, *sizes[at + 2 :])
    return sizes


class OpenShape:
    """`x.shape` while it holds a `...`: indexed, sliced, joined and unpacked like a tuple."""

    def __init__(self, dims: Dims) -> None:
        self._dims = dims

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return size_at(self._dims, index)
        if index.step not in (None, 1):
            raise SpecError("a shape with `...` cannot be sliced with a step. Name its axes.")
        return as_public(sliced(self._dims, index.start, index.stop))

    def __iter__(self) -> Any:
        line, at = line_of(sys._getframe(1)), group_index(self._dims)
        if line is None or at is None:
            return iter(self._dims)
        entries = active_run("A shape").unpacked(self._dims[at], line)
        return iter((*self._dims[:at], *entries, *self._dims[at + 1 :]))

    def __len__(self) -> int:
        raise NotConcreteError(
            "the number of axes in `...` is known only at run time. "
            "Use x.ndim in ops.require, or name every axis in @shaped."
        )

    def __add__(self, other: Iterable[Any]) -> Any:
        return as_public((*self._dims, *without_padding(other)))

    def __radd__(self, other: Iterable[Any]) -> Any:
        return as_public((*without_padding(other), *self._dims))

    def __eq__(self, other: Any) -> bool:
        if same_shape(self._dims, without_padding(other)):
            return True
        raise NotConcreteError(
            "shapes with `...` can be compared only at run time. Give both the same pattern in "
            "@shaped, or compare single sizes in ops.require."
        )

    def __repr__(self) -> str:
        return show(self._dims)


def as_public(shape: Dims) -> Any:
    return shape if group_index(shape) is None else OpenShape(shape)
