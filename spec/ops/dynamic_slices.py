"""Reads and replaces a block of entries, whose start may be known only at run time."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import agree_shapes, around, demand, show, size_at
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.concatenation import concat
from isolayer.spec.ops.creation import arange
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import GATHER, take, where_along
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import Operand, as_tensor, checked_size, errors_of, trial
from isolayer.spec.ops.scatters import as_entries_of
from isolayer.spec.ops.slices import along
from isolayer.spec.tensor import Tensor

Start: TypeAlias = Extent | Tensor
Cuts: TypeAlias = Mapping[int, tuple[Start, Extent]]  # by axis, a block's start and length


def checked_start(start: Any) -> Start:
    if not isinstance(start, Tensor):
        return checked_size("the start", start)
    if start.dtype != dtypes.INT or start.type.shape != ():
        raise SpecError(
            f"the start is {start.type}, but must be one int. Declare it as int[]. For a position "
            "in each row, use ops.take_along_axis or ops.put_along_axis."
        )
    return as_tensor(start)


def _demand_fit(start: Extent, length: Extent, size: Extent) -> None:
    message = (
        f"{length} entries from position {start} on do not fit in an axis of size {size}. "
        "Take fewer, or make the axis longer."
    )
    demand(start >= 0, message)
    demand(start + length <= size, message)


def _shifted_copies(x: Tensor, at: Tensor) -> tuple[Tensor, ...]:
    y, z = x * 2, x * 3
    y[1:, at : at + 2] = x[1:, :1]
    z[at - 1 : at, 2 * at : 2 * at + x.shape[1]] = 5
    return y, z, x[0, at - 2 : at + 1] > 0


@fused(
    trial(
        lambda x, update, at: (
            dynamic_slice(x, at, update.shape[-1], -1, fill=2),
            dynamic_update_slice(x, update, at, -1),
        ),
        "... m",
        "... n",
        "int[]",
    ),
    trial(_shifted_copies, "m n", "int[]"),
    takes_complex=True,
)
def _dynamic_slice(
    x: Tensor, start: Tensor, *, size: Extent, axis: int, fill: float | None
) -> Tensor:
    positions = start + arange(size)
    return take(x, where(positions < 0, size_at(x.type.shape, axis), positions), axis, fill)


def dynamic_slice(
    x: Operand, start: Start, size: Extent, axis: int = 0, fill: float | None = None
) -> Tensor:
    """`size` entries along `axis` from `start` on, as `x[start : start + size]` gives.

    If `start` is a number or a size, they must fit. If it is an int scalar tensor, entries outside
    the axis read `fill`, as in `take`. It is never clamped, and does not count from the end.

    >>> run(lambda: ops.dynamic_slice([1.0, 2.0, 3.0], ops.asarray(2), 2))
    array([ 3., nan])
    """
    with errors_of("dynamic_slice"):
        x, start, size = as_tensor(x), checked_start(start), checked_size("size", size)
        whole = size_at(x.type.shape, axis)
        demand(size >= 0, f"the size {size} is negative. Give 0 or more.")
        if not isinstance(start, Tensor):
            _demand_fit(start, size, whole)
            return along(x, axis, slice(start, start + size))
        return _dynamic_slice(x, start, size=size, axis=axis, fill=fill)


def dynamic_update_slice(x: Operand, update: Operand, start: Start, axis: int = 0) -> Tensor:
    """`x` with `update` in place of the entries along `axis` from `start` on.

    If `start` is a number or a size, the update must fit. If it is an int scalar tensor, what
    falls outside the axis is dropped. Assigned to the buffer `x`, it is written in place.

    >>> run(lambda: ops.dynamic_update_slice([0, 0, 0], [7, 8], ops.asarray(2)))
    array([0, 0, 7])
    """
    with errors_of("dynamic_update_slice"):
        x, start = as_tensor(x), checked_start(start)
        update = as_entries_of(x, update)
        message = (
            f"an update of the shape {show(update.shape)} does not fit in {show(x.shape)}. Make "
            f"them equal on every axis but {axis}."
        )
        demand(update.ndim == x.ndim, message)
        before, whole, after = around(x.type.shape, axis)
        length = size_at(update.type.shape, axis)
        agree_shapes((*before, length, *after), update.type.shape, message)
        if not isinstance(start, Tensor):
            _demand_fit(start, length, whole)
        return with_block(x, {axis: (start, length)}, update)


def with_block(x: Tensor, cuts: Cuts, values: Tensor) -> Tensor:
    """At most one start is a tensor. `values` has the block's entries, perhaps with fewer axes."""
    shape = x.type.shape
    for axis, (_, length) in cuts.items():
        before, _, after = around(shape, axis)
        shape = (*before, length, *after)
    block = reshape(values, shape)
    fixed_first = sorted(cuts.items(), key=lambda cut: isinstance(cut[1][0], Tensor))
    result = _spliced(x, dict(fixed_first), block)
    x.run.note_update(result, x, {axis: start for axis, (start, _) in cuts.items()}, block)
    return result


def _spliced(x: Tensor, cuts: Cuts, block: Tensor) -> Tensor:
    """Cuts a block out of `x`, one axis after another, and puts `block` in its place."""
    if not cuts:
        return block
    (axis, (start, length)), *others = cuts.items()
    if isinstance(start, Tensor):
        return _overlaid(x, block, start, axis)
    stop = start + length
    middle = _spliced(along(x, axis, slice(start, stop)), dict(others), block)
    before = [] if (start == 0) is True else [along(x, axis, slice(None, start))]
    ends = (stop == size_at(x.type.shape, axis)) is True
    after = [] if ends else [along(x, axis, slice(stop, None))]
    return concat([*before, middle, *after], axis)


def _overlaid(x: Tensor, block: Tensor, start: Tensor, axis: int) -> Tensor:
    _, size, after = around(x.type.shape, axis)
    length = size_at(block.type.shape, axis)
    sources = arange(size) - start
    is_covered = (sources >= 0) & (sources < length)
    if (length >= 1) is not True:  # nothing can be gathered from an empty axis
        block = pad(block, {axis: (0, 1)})
    rows = GATHER(block, where(is_covered, sources, 0), axis=axis)
    return where_along(is_covered, rows, x, (*around(x.type.shape, axis)[0], size), after)
