"""Reads entries at indices that are data.

The primitives take only indices in range. The public functions guard them, unless the indices
come from an op that keeps them in range.
"""

import math
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import (
    Dims,
    TensorType,
    around,
    broadcast,
    demand,
    group_index,
    one_group,
    show,
    size_at,
    volume,
)
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import broadcast_to, reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_number,
    errors_of,
    trial,
)
from isolayer.spec.tensor import Tensor


def as_indices(indices: Any) -> Tensor:
    is_fixed = isinstance(indices, list | tuple | range | np.ndarray | int | np.integer)
    is_empty = is_fixed and not np.size(indices)
    tensor = as_tensor(np.asarray(indices, int) if is_empty else indices)
    if tensor.dtype != dtypes.INT:
        raise SpecError(f"the indices are {tensor.type}. Give ints, or convert with ops.astype.")
    if is_fixed and np.min(indices, initial=0) >= 0:
        tensor.bound = int(np.max(indices, initial=0)) + 1
    return tensor


def is_in_range(indices: Tensor, size: Extent) -> bool:
    return indices.bound is not None and (indices.bound <= size) is True


def guarded(indices: Tensor, size: Extent) -> tuple[Tensor, Tensor]:
    """Indices counted from the front, with 0 for those out of range; and which were in range."""
    is_valid = (indices >= -size) & (indices < size)
    return where(is_valid, where(indices < 0, indices + size, indices), 0), is_valid


def demand_reachable(size: Extent, indices: Tensor) -> None:
    if (size >= 1) is not True:
        count = indices.size
        demand(size * count >= count, "indices point into an empty axis. Give it an entry.")


def _fill_for(x: Tensor, fill: float | None) -> float:
    if fill is None:
        return {dtypes.BOOL: False, dtypes.INT: 0}.get(x.dtype, math.nan)
    return {dtypes.BOOL: bool, dtypes.INT: int}.get(x.dtype, float)(checked_number("fill", fill))


def where_along(flags: Tensor, a: Tensor, b: Operand, lead: Dims, after: Dims) -> Tensor:
    """`where`, with flags for the axes that have those of `after` behind them."""
    if group_index(after) is None:
        return where(flags[(..., *[None] * len(after))], a, b)
    flat = (*lead, volume(after))
    b = reshape(b, flat) if isinstance(b, Tensor) else b
    return reshape(where(flags[..., None], reshape(a, flat), b), (*lead, *after))


def _take_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    before, _, after = around(x.shape, axis)
    return TensorType(one_group((*before, *indices.shape, *after)), x.dtype)


def _at(indices: Array, axis: int, rank: int) -> tuple[Array | slice, ...]:
    return (*[slice(None)] * (axis % rank), indices)


def added_at(x: Array, key: Any, values: Array) -> Array:
    total = np.array(x)
    np.add.at(total, key, values)
    return total


_TAKES = (
    trial(
        lambda x, i: (take(x, i, 0, fill=2), take(x, i[0], -1, fill=0), take(x, [0, 0], -1)),
        "m ... n",
        "int[2 k]",
    ),
    trial(lambda x, i: (take(x, i), take(i, i), take(x > 0, i)), "n", "int[k]"),
)


GATHER = Op(
    "take",
    {"x": "any", "indices": "int"},
    _take_type,
    np.take,
    (
        lambda g, y, x, indices, axis: added_at(np.zeros(x.shape), _at(indices, axis, x.ndim), g),
        None,
    ),
    {
        "torch": "iso.take(x, indices, axis)",
        "jax": 'iso.take(x, indices, axis, mode="clip")',
        "tensorflow": "iso.take(x, indices, axis)",
    },
    rounding="exact",
    rearranges=True,
    trials=_TAKES,
)


def _jax_take_or_fill(x: TensorType, indices: TensorType, axis: int, fill: float) -> str:
    value = "False" if fill is False else "fill"
    return f"iso.take(x, indices, axis, fill_value={value})"


@fused(*_TAKES, takes_complex=True, jax=_jax_take_or_fill)
def _take_or_fill(x: Tensor, indices: Tensor, *, axis: int, fill: float) -> Tensor:
    before, size, after = around(x.type.shape, axis)
    safe, in_range = guarded(indices, size)
    return where_along(in_range, GATHER(x, safe, axis=axis), fill, (*before, *safe.shape), after)


def take(
    x: Operand, indices: Operand, axis: int | None = None, fill: float | None = None
) -> Tensor:
    """Picks entries by index along `axis`, like `torch.index_select` with indices of any shape.

    A negative index counts from the end. One out of range reads `fill` (by default NaN for
    floats, and 0 otherwise) and has no gradient.

    >>> run(lambda: ops.take([10.0, 20.0, 30.0], [0, -1, 5]))
    array([10., 30., nan])
    """
    with errors_of("take"):
        x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
        indices, size = as_indices(indices), size_at(x.type.shape, axis)
        if is_in_range(indices, size):
            return GATHER(x, indices, axis=axis)
        demand_reachable(size, indices)
        return _take_or_fill(x, indices, axis=axis, fill=_fill_for(x, fill))


def _along_pullback(g: Array, y: Array, x: Array, indices: Array, axis: int) -> Array:
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return added_at(np.zeros(x.shape), tuple(key), g)


GATHER_ALONG = Op(
    "take_along_axis",
    {"x": "any", "indices": "int"},
    lambda x, indices, axis: TensorType(indices.shape, x.dtype),
    np.take_along_axis,
    (_along_pullback, None),
    {
        "torch": "iso.take_along_axis(x, indices, axis)",
        "jax": 'jnp.take_along_axis(x, indices, axis, mode="clip")',
        "tensorflow": "iso.take_along_axis(x, indices, axis)",
    },
    rounding="exact",
    rearranges=True,
    trials=(
        trial(
            lambda x, i: (take_along_axis(x, i, fill=0), take_along_axis(x[..., :1], i, 0, fill=1)),
            "m ... n",
            "int[m ... k]",
        ),
    ),
)


def take_along_axis(
    x: Operand, indices: Operand, axis: int = -1, fill: float | None = None
) -> Tensor:
    """Picks its own entries from each row along `axis`, like `torch.gather`.

    The other axes broadcast. Indices are read as in `take`.

    >>> run(lambda: ops.take_along_axis([[1, 2], [3, 4]], [[1], [0]]))
    array([[2], [3]])
    """
    with errors_of("take_along_axis"):
        x, indices = as_tensor(x), as_indices(indices)
        demand(
            x.ndim == indices.ndim,
            f"the shapes {show(x.shape)} and {show(indices.shape)} differ in their number of "
            "axes. Add axes to the indices, as in indices[..., None].",
        )
        (size, count), others = zip(
            *(_without_axis(t.type.shape, axis) for t in (x, indices)), strict=True
        )
        before, _, after = around(broadcast(*others), axis)
        x = broadcast_to(x, (*before, size, *after))
        indices = broadcast_to(indices, (*before, count, *after))
        if is_in_range(indices, size):
            return GATHER_ALONG(x, indices, axis=axis)
        demand_reachable(size, indices)
        safe, in_range = guarded(indices, size)
        return where(in_range, GATHER_ALONG(x, safe, axis=axis), _fill_for(x, fill))


def _without_axis(shape: Dims, axis: int) -> tuple[Extent, Dims]:
    before, size, after = around(shape, axis)
    return size, (*before, 1, *after)
