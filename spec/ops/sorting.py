"""Sorting and searching. NaN ranks above infinity, -0 equals 0, and ties keep their order."""

from typing import Literal

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType, agree_shapes, around, demand, show, size_at
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.indexing import take_along_axis
from isolayer.spec.ops.manipulation import moveaxis, reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_size,
    errors_of,
    everywhere,
    trial,
)
from isolayer.spec.ops.statistical import axis_by_axis, count_along, demand_entries, reduced_type
from isolayer.spec.tensor import Tensor


def _index_of_extreme(name: str) -> Op:
    def rule(x: TensorType, axis: int, keepdims: bool) -> TensorType:
        demand_entries(x, axis)
        return TensorType(reduced_type(x, axis, keepdims).shape, dtypes.INT)

    spellings = {
        "torch": f"x.{name}(dim=axis, keepdim=keepdims)",
        "jax": f"x.{name}(axis=axis, keepdims=keepdims)",
        "tensorflow": f"iso.{name}(x, axis=axis, keepdims=keepdims)",
    }
    return Op(name, {"x": "number"}, rule, getattr(np, name), (None,), spellings, trials=_EXTREMES)


_EXTREMES = (
    trial(lambda x: (argmax(x), argmin(x, 0), argmax(x, -1, True), argmax(x > 0, 0)), "m ... n"),
)
ARGMAX, ARGMIN = _index_of_extreme("argmax"), _index_of_extreme("argmin")


def _in_range(indices: Tensor, size: Extent) -> Tensor:
    indices.bound = size
    return indices


def _extreme(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if not isinstance(axis, int | np.integer | None):
        raise SpecError(f"ops.{op.name} takes one axis or None, not {axis!r}.")
    return _in_range(axis_by_axis(op, x, axis, keepdims), count_along(x.type, axis))


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest entry, along `axis` or in the flattened tensor.

    >>> run(lambda: ops.argmax([1, 5, 5]))
    array(1)
    """
    return _extreme(ARGMAX, as_tensor(x), axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest entry, or of a NaN if there is one.

    >>> run(lambda: ops.argmin([5, 1, 1]))
    array(1)
    """
    return _extreme(ARGMIN, as_tensor(x), axis, keepdims)


def _stable_argsort(x: Array, axis: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _argsort_type(x: TensorType, axis: int, descending: bool) -> TensorType:
    around(x.shape, axis)
    return TensorType(x.shape, dtypes.INT)


ARGSORT = Op(
    "argsort",
    {"x": "number"},
    _argsort_type,
    _stable_argsort,
    (None,),
    {
        "torch": "iso.argsort(x, axis=axis, descending=descending)",
        "jax": "jnp.argsort(x, axis=axis, descending=descending)",
        "tensorflow": "iso.argsort(x, axis=axis, descending=descending)",
    },
    trials=(
        trial(
            lambda x, i: (sort(x), sort(x, 0, True), argsort(i, descending=True)),
            "m ... n",
            "int[n]",
        ),
    ),
)


def argsort(x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
    """The indices that sort `x`. Equal entries come lowest index first, in either direction.

    >>> run(lambda: ops.argsort([30, 10, 20]))
    array([1, 2, 0])
    """
    order = ARGSORT(x, axis=axis, descending=bool(descending))
    return _in_range(order, size_at(order.type.shape, axis))


def sort(x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
    """The entries in order along `axis`. Unlike `torch.sort`, it returns no indices.

    >>> run(lambda: ops.sort([30, 10, 20]))
    array([10, 20, 30])
    """
    with errors_of("sort"):
        return take_along_axis(x, argsort(x, axis, descending), axis)


TOP_INDICES = Op(
    "top_k",
    {"x": "number", "k": "size"},
    lambda x, k: TensorType((*around(x.shape, -1)[0], k), dtypes.INT),
    lambda x, k: _stable_argsort(x, -1, descending=True)[..., :k],
    (None, None),
    everywhere("iso.top_indices(x, k)"),
    trials=(
        trial(
            lambda x, i: (*top_k(x, x.shape[-1] // 2), *top_k(x, 1, 0), *top_k(i, i.shape[0])),
            "m ... n",
            "int[n]",
        ),
    ),
)


def top_k(x: Operand, k: Extent, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest entries along `axis`, largest first, and their indices.

    >>> run(lambda: ops.top_k([1, 9, 3, 7], 2))
    (array([9, 7]), array([1, 3]))
    """
    with errors_of("top_k"):
        x, k = as_tensor(x), checked_size("k", k)
        size = demand_rankable(x, k, axis)
        indices = moveaxis(_in_range(TOP_INDICES(moveaxis(x, axis, -1), k), size), -1, axis)
        return take_along_axis(x, indices, axis), indices


def demand_rankable(x: Tensor, k: Extent, axis: int) -> Extent:
    """Gives the number of entries to rank."""
    size, count = size_at(x.type.shape, axis), f"k={k}" if isinstance(k, int) else "k"
    demand(k >= 0, f"{count} is negative. Use 0 or more.")
    demand(k <= size, f"{count} is above the number of entries to rank. Lower k.")
    return size


def _searchsorted_type(sequence: TensorType, values: TensorType, side: str) -> TensorType:
    message = (
        f"the shapes {show(sequence.shape)} and {show(values.shape)} differ before their last "
        "axes. Give one sequence, or one for each row of values."
    )
    agree_shapes(around(sequence.shape, -1)[0], around(values.shape, -1)[0], message)
    return TensorType(values.shape, dtypes.INT)


def _search(sequence: Array, values: Array, side: Literal["left", "right"]) -> Array:
    found = np.empty(values.shape, int)
    for row in np.ndindex(values.shape[:-1]):
        found[row] = np.searchsorted(sequence[row], values[row], side)
    return found


SEARCHSORTED = Op(
    "searchsorted",
    {"sequence": "number", "values": "number"},
    _searchsorted_type,
    _search,
    (None, None),
    everywhere("iso.searchsorted(sequence, values, side)"),
    trials=(
        trial(
            lambda x, v: (searchsorted(sort(x), v), searchsorted([-1, 0, 0, 2], v, "right")),
            "... n",
            "... k",
        ),
    ),
)


def searchsorted(
    sequence: Operand, values: Operand, side: Literal["left", "right"] = "left"
) -> Tensor:
    """The index at which each value would go into a sorted vector, or into its own row of several.

    >>> run(lambda: ops.searchsorted([10, 20, 30], [20, 25]))
    array([1, 2])
    """
    if side not in ("left", "right"):
        raise SpecError(f'ops.searchsorted got side={side!r}. Use "left" or "right".')
    sequence, values = as_tensor(sequence), as_tensor(values)
    if (sequence.ndim == 1) is True:
        found = reshape(SEARCHSORTED(sequence, reshape(values, -1), side=side), values.shape)
    else:
        found = SEARCHSORTED(sequence, values, side=side)
    return _in_range(found, sequence.shape[-1] + 1)
