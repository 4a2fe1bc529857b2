"""Writes entries at indices that are data."""

from collections.abc import Callable

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import (
    around,
    one_group,
    size_at,
)
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.creation import arange, zeros
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.indexing import (
    GATHER,
    added_at,
    as_indices,
    demand_reachable,
    guarded,
    is_in_range,
    take_along_axis,
    where_along,
)
from isolayer.spec.ops.manipulation import broadcast_to, moveaxis, reshape
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    errors_of,
    narrowed,
    trial,
    widened,
)
from isolayer.spec.tensor import Tensor

_SCATTERS = (
    trial(
        lambda x, i, v: (scatter(x, i, v), scatter_add(x, i, v), scatter(x, i[:1], 2.5, -1)),
        "m ... n",
        "int[k]",
        "k ... n",
    ),
    trial(
        lambda x, i, v: (put_along_axis(x, i, v), add_along_axis(x, i, v), scatter_add(i, i, 1, 1)),
        "m n",
        "int[m k]",
        "m k",
    ),
)

# These two take a vector of indices into the first axis.
ADD_AT = Op(
    "scatter_add",
    {"x": "number", "indices": "int", "values": "number"},
    lambda x, indices, values: x,
    added_at,
    (lambda g, y, x, indices, values: g, None, lambda g, y, x, indices, values: g[indices]),
    {
        "torch": "iso.add_at(x, indices, values)",
        "jax": "x.at[indices].add(values)",
        "tensorflow": "x + tf.math.unsorted_segment_sum(values, indices, iso.shape(x)[0])",
    },
    rounding="exact_if_short",
    trials=_SCATTERS,
)


def _maximum_at(x: Array, indices: Array, values: Array) -> Array:
    largest = np.array(x)
    np.maximum.at(largest, indices, values)
    return largest


MAXIMUM_AT = Op(
    "scatter_max",
    {"x": "int", "indices": "int", "values": "int"},
    lambda x, indices, values: x,
    _maximum_at,
    (None, None, None),
    {
        "torch": "iso.maximum_at(x, indices, values)",
        "jax": "x.at[indices].max(values)",
        "tensorflow": (
            "tf.maximum(x, tf.math.unsorted_segment_max(values, indices, iso.shape(x)[0]))"
        ),
    },
    trials=_SCATTERS,
)


def as_entries_of(x: Tensor, values: Operand) -> Tensor:
    values = as_tensor(values)
    if not dtypes.is_float(x.dtype) and values.dtype not in (x.dtype, dtypes.BOOL):
        raise SpecError(
            f"{values.type} cannot be written into {x.type} without loss. "
            "Convert one of them with ops.astype."
        )
    return astype(values, x.dtype)


def _as_block(x: Tensor, indices: Tensor, values: Operand, axis: int) -> tuple[Tensor, Tensor]:
    """The indices as a vector, and the values with one entry along `axis` for each."""
    before, _, after = around(x.type.shape, axis)
    values = broadcast_to(as_entries_of(x, values), one_group((*before, *indices.shape, *after)))
    block = reshape(values, (*before, indices.size, *after))
    return reshape(indices, (indices.size,)), block


def _as_rows(
    x: Tensor, indices: Tensor, block: Tensor, axis: int
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """`x` with `axis` first; the indices made safe; which were in range; a row for each."""
    size, rows, x = size_at(x.type.shape, axis), moveaxis(block, axis, 0), moveaxis(x, axis, 0)
    if is_in_range(indices, size):
        return x, indices, None, rows
    demand_reachable(size, indices)
    return x, *guarded(indices, size), rows


def scatter(x: Operand, indices: Operand, values: Operand, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` written at `indices` along `axis`, like `torch.index_copy`.

    An index out of range is dropped. Of equal indices the last wins, and only it gets a gradient.

    >>> run(lambda: ops.scatter([0, 0, 0], [2, 0], [7, 8]))
    array([8, 0, 7])
    """
    with errors_of("scatter"):
        base = as_tensor(x)
        indices, block = _as_block(base, as_indices(indices), values, axis)
        x, safe, in_range, rows = _as_rows(base, indices, block, axis)
        _, size, after = around(x.type.shape, 0)
        # Frameworks write equal indices in any order, so each row asks for its last writer.
        turns = arange(1, safe.size + 1)
        turns = turns if in_range is None else where(in_range, turns, 0)
        writers = MAXIMUM_AT(zeros(size, int), safe, turns)
        written = GATHER(pad(rows, {0: (1, 0)}), writers, axis=0)
        result = moveaxis(where_along(writers > 0, written, x, (size,), after), 0, axis)
        x.run.note_update(result, base, {axis: indices}, block)
        return result


def scatter_add(x: Operand, indices: Operand, values: Operand, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added at `indices` along `axis`, like `torch.index_add`.

    Values at equal indices add up, and an index out of range is dropped.

    >>> run(lambda: ops.scatter_add([1, 1, 1], [2, 2], [7, 8]))
    array([ 1,  1, 16])
    """
    with errors_of("scatter_add"):
        x = as_tensor(x)
        indices, block = _as_block(x, as_indices(indices), values, axis)
        x, safe, in_range, rows = _as_rows(x, indices, block, axis)
        if in_range is not None:
            rows = where_along(in_range, rows, 0, (safe.size,), around(x.type.shape, 0)[2])
        if not dtypes.is_float(x.dtype):
            return moveaxis(ADD_AT(x, safe, rows), 0, axis)
        return moveaxis(narrowed(ADD_AT(widened(x), safe, widened(rows)), x), 0, axis)


def positions_of(x: Tensor) -> Tensor:
    """Each entry's index in the flattened tensor."""
    return reshape(arange(x.size), x.shape)


def _along(
    write: Callable[..., Tensor], x: Tensor, indices: Operand, values: Operand, axis: int
) -> Tensor:
    positions = take_along_axis(positions_of(x), indices, axis, fill=-1)
    return write_flat(write, x, positions, values)


def write_flat(
    write: Callable[..., Tensor], x: Tensor, positions: Tensor, values: Operand
) -> Tensor:
    """Scatters at positions in the flattened tensor, where -1 stands for none."""
    if positions.bound is None:
        positions = where(positions < 0, x.size, positions)
    return reshape(write(reshape(x, (x.size,)), positions, values), x.shape)


def put_along_axis(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Tensor:
    """A copy of `x` with `values` written at each row's own indices, like `torch.scatter`.

    It writes where `take_along_axis` would read, and treats indices as `scatter` does.

    >>> run(lambda: ops.put_along_axis([[1, 2], [3, 4]], [[1], [0]], 9))
    array([[1, 9], [9, 4]])
    """
    with errors_of("put_along_axis"):
        return _along(scatter, as_tensor(x), indices, values, axis)


def add_along_axis(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Tensor:
    """A copy of `x` with `values` added at each row's own indices, like `torch.scatter_add`.

    Values at equal indices add up, and an index out of range is dropped.

    >>> run(lambda: ops.add_along_axis([[1, 2], [3, 4]], [[1], [0]], 10))
    array([[ 1, 12], [13,  4]])
    """
    with errors_of("add_along_axis"):
        return _along(scatter_add, as_tensor(x), indices, values, axis)
