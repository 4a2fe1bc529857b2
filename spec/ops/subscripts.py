"""`x[key]` and `x[key] = value`, with NumPy's rules."""

import functools
import math
import operator
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import agree_shapes, demand, expose_axes, group_index, show, size_at
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.dynamic_slices import Start, checked_start, dynamic_slice, with_block
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.indexing import as_indices, guarded, is_in_range, take
from isolayer.spec.ops.manipulation import broadcast_to, moveaxis, reshape
from isolayer.spec.ops.record import Operand, as_tensor
from isolayer.spec.ops.scatters import as_entries_of, positions_of, scatter, write_flat
from isolayer.spec.ops.slices import (
    EVERYTHING,
    axes_of,
    basic,
    bounds_in,
    is_everything,
    position_in,
)
from isolayer.spec.tensor import Tensor


def _entries(x: Tensor, key: object) -> list[Any]:
    """Arrays become tensors, and a fixed mask becomes the indices of its true entries."""
    entries: list[Any] = []
    masked_sizes: dict[int, int] = {}
    for entry in key if isinstance(key, tuple) else (key,):
        if not isinstance(entry, Tensor | list | tuple | range | np.ndarray):
            entries.append(entry)
        elif isinstance(entry, Tensor) and entry.dtype == dtypes.BOOL:
            raise SpecError(
                "a mask that is a tensor would give a size that depends on its values. Keep the "
                "shape with ops.where(mask, x, 0), or write x[mask] = value with the mask alone."
            )
        elif not isinstance(entry, Tensor) and np.asarray(entry).dtype == bool:
            masked_sizes.update(enumerate(np.shape(entry), len(entries)))
            entries += map(as_indices, np.asarray(entry).nonzero())
        else:
            entries.append(as_indices(entry))
    for at, size in masked_sizes.items():
        own = size_at(x.type.shape, axes_of(entries)[at] or 0)
        demand(own == size, f"a mask has size {size} where {show(x.shape)} has {own}.")
    return entries


def read(x: Tensor, key: object) -> Tensor:
    x = as_tensor(x)
    return _read(x, _entries(x, key), fill=None)


def _is_dynamic(entry: object) -> bool:
    bounds = (entry.start, entry.stop) if isinstance(entry, slice) else ()
    return any(isinstance(bound, Tensor) for bound in bounds)


def _start_and_length(x: Tensor, cut: slice) -> tuple[Start, Extent]:
    length = None
    if cut.start is not None and cut.stop is not None and cut.step is None:
        length = x.run.distance(checked_start(cut.start), checked_start(cut.stop))
    if length is None:
        raise SpecError(
            "the length of this slice would depend on a tensor's value. Write x[at : at + n] with "
            "no step, where n is a number or a size; or keep the shape, and mask with "
            "ops.arange(size) < at."
        )
    return checked_start(cut.start), length


def _read(x: Tensor, entries: list[Any], fill: int | None) -> Tensor:
    if any(map(_is_dynamic, entries)):
        fixed = [EVERYTHING if _is_dynamic(entry) else entry for entry in entries]
        for entry, axis in zip(entries, axes_of(entries), strict=True):
            if _is_dynamic(entry):
                x = dynamic_slice(x, *_start_and_length(x, entry), axis or 0, fill)
        entries = fixed
    indices = [entry for entry in entries if isinstance(entry, Tensor)]
    x = basic(x, [EVERYTHING if isinstance(entry, Tensor) else entry for entry in entries])
    if not indices:
        return x
    # The axes that are left: one for each array, slice and None.
    left = [e for e in entries if e is None or e is ... or isinstance(e, Tensor | slice)]
    found = axes_of([EVERYTHING if e is None else e for e in left])
    axes = [axis or 0 for e, axis in zip(left, found, strict=True) if isinstance(e, Tensor)]
    # Beside an array, an int counts as one. If they do not all stand together, they go first.
    picks = [
        i for i, e in enumerate(entries) if not (e is None or e is ... or isinstance(e, slice))
    ]
    if picks[-1] - picks[0] >= len(picks):
        for destination, axis in enumerate(axes):
            x = moveaxis(x, axis, destination)
        axes = list(range(len(axes)))
    if len(axes) == 1:
        return take(x, indices[0], axes[0], fill)
    shape, positions = expose_axes(x.type.shape, axes)
    sizes = [shape[position] for position in positions]
    merged = reshape(x, (*shape[: positions[0]], math.prod(sizes), *shape[positions[-1] + 1 :]))
    return take(merged, _merged(indices, sizes), axes[0] if axes[0] >= 0 else axes[-1], fill)


def _merged(indices: list[Tensor], sizes: list[Extent]) -> Tensor:
    """One index into several axes that were flattened. It is out of range if any part is."""
    total: Any = None
    checks = []
    for part, size in zip(indices, sizes, strict=True):
        if not is_in_range(part, size):
            part, in_range = guarded(part, size)
            checks.append(in_range)
        total = part if total is None else total * size + part
    if checks:
        return where(functools.reduce(operator.and_, checks), total, math.prod(sizes))
    total.bound = math.prod(sizes)
    return total


def written(x: Tensor, key: object, value: Operand) -> Tensor:
    x = as_tensor(x)
    value = as_entries_of(x, value)
    if isinstance(key, Tensor) and key.dtype == dtypes.BOOL:
        return _written_by_mask(x, key, value)
    entries = _entries(x, key)
    axes = dict(enumerate(axes_of(entries)))
    indices = [at for at, entry in enumerate(entries) if isinstance(entry, Tensor)]
    if len(indices) == 1 and sum(not is_everything(entry) for entry in entries) == 1:
        return scatter(x, entries[indices[0]], value, axes[indices[0]] or 0)
    has_steps = any(isinstance(e, slice) and e.step not in (None, 1) for e in entries)
    if indices or has_steps or sum(map(_is_dynamic, entries)) > 1:
        return write_flat(scatter, x, _read(positions_of(x), entries, fill=-1), value)
    value = broadcast_to(value, _read(x, entries, fill=None).shape)
    cuts: dict[int, tuple[Start, Extent]] = {}
    for entry, axis in zip(entries, axes.values(), strict=True):
        if axis is None or is_everything(entry):
            continue
        size = size_at(x.type.shape, axis)
        if _is_dynamic(entry):
            cuts[axis] = _start_and_length(x, entry)
        elif isinstance(entry, slice):
            start, stop = bounds_in(entry, size)
            cuts[axis] = start, stop - start
        else:
            cuts[axis] = position_in(entry, size), 1
    return with_block(x, cuts, value)


def _written_by_mask(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    message = f"the mask's shape {show(mask.shape)} is not how {show(x.shape)} begins."
    extra = x.ndim - mask.ndim
    if not isinstance(extra, int) or extra < 0:
        raise SpecError(f"{message} Choose with ops.where(mask, value, x).")
    if group_index(value.type.shape) is not None or value.ndim > extra:
        raise SpecError(
            f"x[mask] = value takes one value for all, not {value.type}: the number of true "
            "entries is known only at run time. Choose with ops.where(mask, values, x)."
        )
    agree_shapes(tuple(x.shape[: -extra or None]), mask.type.shape, message)
    return broadcast_to(where(mask[(..., *[None] * extra)], value, x), x.shape)
