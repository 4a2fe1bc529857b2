"""Operators that move, pick or replace entries."""

import math
from typing import Any

import sympy
import torch

from isolayer.importers.operands import Array, UntranslatableError, Use, last_axis
from isolayer.importers.operators.table import (
    scaled,
    translates,
)

_END = 2**63 - 1  # of a slice that has none


@translates("view _unsafe_view")
def _reshape(op: Use) -> str:
    x, shape = op.x, [*op.result.shape]
    if x.shape == op.result.shape:
        op.as_it_is()
        return "x"
    if not x.is_last and (kept := [n for n in shape if n != 1]) == [*x.shape] and kept:
        entries = ", ".join("None" if n == 1 else ":" for n in shape)
        return f"x[{entries.rstrip(':, ')}]"
    # What is hard to name need not be.
    sizes = [
        -1 if given == -1 and 0 not in shape else n for given, n in zip(op.size, shape, strict=True)
    ]
    unnamed = [at for at, n in enumerate(sizes) if not isinstance(n, int) and n not in x.shape]
    if unnamed and -1 not in sizes:
        sizes[unnamed[-1]] = -1
    if len(shape) == 2 < x.ndim and shape[0] == x.shape[0] and -1 not in sizes and 0 not in shape:
        sizes[1] = -1  # so that one class flattens any size
    if x.is_last and len(shape) > 2 and x.shape[:2] == op.result.shape[:2]:
        op.with_channels_last("x")
        sizes = [sizes[0], *sizes[2:], sizes[1]]
    op.size = sizes
    return "x.reshape(*size)" if sizes else "x.reshape(())"


@translates("expand")
def _expand(op: Use) -> str:
    if op.x.shape == op.result.shape:
        op.as_it_is()
        return "x"
    return "ops.broadcast_to(x, SHAPE)"


@translates("permute transpose.int")
def _permute(op: Use) -> str:
    count = op.x.ndim
    if count < 2:
        return "x"
    order = [dim % count for dim in op.dims or range(count)]
    if op.dims is None:
        order[op.dim0], order[op.dim1] = order[op.dim1], order[op.dim0]
    if op.x.is_last:
        op.last, order = {"x"}, [last_axis(dim, count) for dim in order]
    if count > 2 and (
        op.wants_last or (count > 3 and order == [0, count - 1, *range(1, count - 1)])
    ):
        op.gives_last, order = True, [order[0], *order[2:], order[1]]
    moved = [at for at, dim in enumerate(order) if at != dim]
    if len(moved) == 2:
        return "x.mT" if moved == [count - 2, count - 1] else f"x.swapaxes({moved[0]}, {moved[1]})"
    return f"x.transpose{tuple(order)}" if moved else "x"


def _at(dim: int, ndim: int, entry: str) -> str:
    """A subscript with this entry on one axis."""
    dim %= ndim
    return f"..., {entry}" if dim == ndim - 1 and dim > 1 else ":, " * dim + entry


@translates("unsqueeze")
def _unsqueeze(op: Use) -> str:
    return f"x[{':, ' * (op.dim % op.result.ndim)}None]"


@translates("squeeze")
def _squeeze(op: Use) -> str:
    dims = range(op.x.ndim) if op.dim is None else op.dim if isinstance(op.dim, list) else [op.dim]
    axes = tuple(dim for dim in dims if op.x.ndim and op.x.shape[dim] == 1)
    return f"x.squeeze({axes[0] if len(axes) == 1 else axes})" if axes else "x"


def _cut(op: Use, length: Any) -> str:
    """PyTorch clamps the bounds, so the end follows from the length."""
    size = op.x.shape[op.dim]
    start, end = op.start or 0, _END if op.end is None else op.end
    if isinstance(start, int) and isinstance(size, int):
        op.start = start = slice(start, None).indices(size)[0]
    first = "start" if start != 0 else ""
    if op.step != 1:
        return f"{first}:{'end' * (end != _END)}:step"
    if (
        sympy.expand(length - (-start if isinstance(start, int) and start < 0 else size - start))
        == 0
    ):
        return f"{first}:" if end == _END or not isinstance(size, int) or start else ":"
    return f"{first}:end"


@translates("slice")
def _slice(op: Use) -> str:
    op.as_it_is()
    if op.result.shape == op.x.shape:
        return "x"
    return f"x[{_at(op.axis(op.dim, op.x.ndim), op.x.ndim, _cut(op, op.result.shape[op.dim]))}]"


@translates("select.int")
def _select(op: Use) -> str:
    return f"x[{_at(op.dim, op.x.ndim, 'index')}]"


@translates("slice_scatter select_scatter")
def _write_part(op: Use) -> str:
    if op.index is None and op.src.shape == op.x.shape:
        return "src"
    entry = "index" if op.index is not None else _cut(op, op.src.shape[op.dim])
    return f"indexed(x, np.s_[{_at(op.dim, op.x.ndim, entry)},], src)"


def _key(op: Use) -> str:
    if any(x and x.dtype in (torch.bool, torch.uint8) for x in op.indices):
        raise UntranslatableError("a mask as an index gives a shape that depends on values")
    return ", ".join(f"indices_{at}" if op.indices[at] else ":" for at in op.spread("indices"))


translates("index.Tensor _unsafe_index")(lambda op: f"x[{_key(op)}]")


@translates("index_put _unsafe_index_put")
def _index_put(op: Use) -> str:
    [*others, mask] = op.indices
    if mask and mask.dtype == torch.bool and not any(others) and math.prod(op.values.shape) == 1:
        op.mask, spare = mask, op.x.ndim - len(others) - mask.ndim
        new = "x + values.reshape(())" if op.accumulate else "values.reshape(())"
        return f"ops.where(mask{'[..., ' + 'None, ' * spare + ']' if spare else ''}, {new}, x)"
    return f"indexed(x, np.s_[{_key(op)},], values, adds=accumulate)"


@translates("index_select")
def _index_select(op: Use) -> str:
    if not op.x.ndim:
        return "x"
    return f"ops.take(x, index{'[None]' * (not op.index.ndim)}, dim)"


@translates("embedding")
def _embedding(op: Use) -> str:
    if op.scale_grad_by_freq:
        raise UntranslatableError("it has scale_grad_by_freq")
    if op.padding_idx < 0:
        return "ops.take(x, indices, axis=0)"
    return "padded_lookup(x, indices, padding_idx)"


def _corner(name: str, whole: Array, op: Use, skipped: int | None = None) -> str:
    """PyTorch's index may be smaller than the other operands."""
    cuts = []
    for at, (size, own) in enumerate(zip(op.index.shape, whole.shape, strict=False)):
        vars(op)[f"size_{at}"] = size
        cuts.append(":" if at == skipped or size == own else f":size_{at}")
    return f"{name}[{', '.join(cuts)}]" if {*cuts} - {":"} else name


@translates("gather")
def _gather(op: Use) -> str:
    if not op.x.ndim or not op.index.ndim:
        return "x.reshape(-1)[index]"
    return f"ops.take_along_axis({_corner('x', op.x, op, op.dim % op.x.ndim)}, index, dim)"


@translates("scatter.src scatter.value scatter_add")
def _scatter(op: Use) -> str:
    if not op.x.ndim and op.name == "scatter_add" and op.index.shape == op.src.shape:
        return "x + src.sum()"
    if not op.x.ndim:
        raise UntranslatableError("its operand has no axes")
    op.dim %= op.x.ndim
    values, adds = _corner("src", op.src, op) if op.src else "value", op.name == "scatter_add"
    if _corner("x", op.x, op, op.dim) == "x":
        return f"ops.{'add' if adds else 'put'}_along_axis(x, index, {values}, dim)"
    write = "scatter_add" if adds else "scatter"
    return f"ops.{write}(x.reshape(-1), positions_along(x, index, dim), {values}).reshape(SHAPE)"


@translates("scatter_reduce.two")
def _scatter_reduce(op: Use) -> str:
    if op.reduce == "prod" or not op.x.ndim:
        raise UntranslatableError("it multiplies, or its operand has no axes")
    if op.reduce == "mean" and not op.x.dtype.is_floating_point:
        raise UntranslatableError("it averages integers")
    op.dim %= op.x.ndim
    return "scatter_reduce(x, dim, index, src, reduce, include_self)"


@translates("index_add")
def _index_add(op: Use) -> str:
    if not op.x.ndim:
        return f"x + {scaled(op, 'source')}.sum()"
    return f"ops.scatter_add(x, index{'[None]' * (not op.index.ndim)}, {scaled(op, 'source')}, dim)"


@translates("as_strided")
def _as_strided(op: Use) -> str:
    given = op.x.node.meta["val"]
    if not given.is_contiguous() or given.storage_offset() != 0:
        raise UntranslatableError("its operand is a view, whose strides a spec does not know")
    op.storage_offset = op.storage_offset or 0
    return "strided(x, size, stride, storage_offset)"


@translates("unfold")
def _unfold(op: Use) -> str:
    if not op.x.ndim:
        return "x[None][:size]"
    op.dim = op.dimension % op.x.ndim
    return "windows(x, dim, size, step)"


@translates("diagonal")
def _diagonal(op: Use) -> str:
    dims = op.dim1 % op.x.ndim, op.dim2 % op.x.ndim
    order = (*(dim for dim in range(op.x.ndim) if dim not in dims), *dims)
    moved = "x" if order == tuple(range(op.x.ndim)) else f"x.transpose{order}"
    return f"ops.linalg.diagonal({moved}, offset=offset)"


@translates("cat")
def _concat(op: Use) -> str:
    op.tensors = [x for x in op.tensors if x.ndim == op.result.ndim]  # an empty vector fits any
    op.as_it_is("tensors")
    op.dim = op.axis(op.dim, op.result.ndim)
    return "ops.concat(tensors, dim)"


@translates("split_with_sizes split.Tensor")
def _split(op: Use) -> str:
    op.as_it_is()
    sizes = [y.shape[op.dim] for y in op.results]
    op.dim = op.axis(op.dim, op.x.ndim)
    if len({*sizes}) == 1:
        return f"ops.split(x, {len(sizes)}, dim)"
    op.cuts = [sum(sizes[:at]) for at in range(1, len(sizes))]
    return "ops.split(x, cuts, dim)"


@translates("flip roll")
def _flip_or_roll(op: Use) -> str:
    if not op.x.ndim or (op.name == "flip" and not op.dims):
        return "x"
    if not op.dims:
        return "ops.roll(x, *shifts)"
    op.as_it_is()
    op.dims = [op.axis(dim, op.x.ndim) for dim in op.dims]
    return "ops.roll(x, shifts, dims)" if op.shifts else "ops.flip(x, dims)"


_MODES = {"reflection": "reflect", "replication": "edge"}


@translates("constant_pad_nd " + " ".join(f"{m}_pad{n}d" for m in _MODES for n in (1, 2, 3)))
def _pad(op: Use) -> str:
    op.as_it_is()
    cuts, widths, count = [":"] * op.x.ndim, list[str](), op.x.ndim
    for at, width in enumerate(op.pad or op.padding or ()):
        is_cut = isinstance(width, int) and width < 0
        vars(op).update({f"width_{at}": 0 if is_cut else width, f"cut_{at}": abs(width)})
        axis = op.axis(count - 1 - at // 2, count)
        if is_cut:
            cuts[axis] = f"{cuts[axis]}-cut_{at}" if at % 2 else f"cut_{at}:"
        if at % 2 and (vars(op)[f"width_{at - 1}"], vars(op)[f"width_{at}"]) != (0, 0):
            widths.insert(0, f"{axis}: (width_{at - 1}, width_{at})")
    mode = _MODES.get(op.name.partition("_")[0])
    how = f', mode="{mode}"' if mode else ", value" * (op.value != 0)
    cut = f"[{', '.join(cuts)}]" if {*cuts} != {":"} else ""
    return f"ops.pad(x, {{{', '.join(widths)}}}{how}){cut}" if widths else f"x{cut}"
