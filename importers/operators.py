"""The table from PyTorch's operators to our ops.

An entry is a Python expression over the operator's arguments, or a function of its `Use` that gives
one. `DTYPE` and `SHAPE` are the result's. PyTorch decomposes whatever the table lacks.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import sympy
import torch

from isolayer.importers.operands import Array, UntranslatableError, Use, last_axis

Entry: TypeAlias = str | Callable[[Use], str]
TABLE: dict[str, Entry] = {}
ELEMENTWISE: set[str] = set()
WANTS_CHANNELS_LAST: set[str] = set()
_END = 2**63 - 1  # of a slice that has none


def translates(names: str, kind: set[str] | None = None) -> Callable[[Any], Any]:
    """A name is that of all of an operator's overloads, or of one, as in `max.dim`."""

    def register(entry: Entry) -> Entry:
        TABLE.update(dict.fromkeys(names.split(), entry))
        if kind is not None:
            kind.update(names.split())
        return entry

    return register


def name_in_table(operator: Any) -> str | None:
    if not hasattr(operator, "overloadpacket") or operator.namespace not in ("aten", "isolayer"):
        return None
    whole = operator.__name__
    return next((name for name in (whole, whole.partition(".")[0]) if name in TABLE), None)


_SAME_NAME = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor hardsigmoid hardswish
    isfinite isinf isnan lgamma log log10 log1p log2 log_sigmoid mish reciprocal relu
    relu6 rsqrt selu sigmoid sign signbit silu sin sinh sqrt square tan tanh trunc
"""
_SAME_NAME_OF_TWO = "atan2 copysign hypot logaddexp maximum minimum"
for _names, _entry in {
    **{name: f"ops.{name}(x)" for name in _SAME_NAME.split()},
    **{name: f"ops.{name}(x, other)" for name in _SAME_NAME_OF_TWO.split()},
    "alias clone contiguous lift_fresh_copy": "x",
    "detach": "ops.stop_gradient(x)",
    "neg": "-x",
    "round.default": "ops.round(x)",
    "round.decimals": "ops.round(x * 10.0**decimals) / 10.0**decimals",
    "eq": "x == other",
    "ne": "x != other",
    "lt": "x < other",
    "le": "x <= other",
    "gt": "x > other",
    "ge": "x >= other",
    "bitwise_and __and__": "x & other",
    "bitwise_or __or__": "x | other",
    "bitwise_xor __xor__": "x ^ other",
    "bitwise_not": "~x",
    "bitwise_left_shift __lshift__": "x << other",
    "bitwise_right_shift __rshift__": "x >> other",
    "remainder": "x % other",
    "floor_divide": "x // other",
    "fmod": "ops.sign(x) * (ops.abs(x) % ops.abs(other))",
    "pow": "x**exponent",
    "clamp": "ops.clip(x, min, max)",
    "hardtanh": "ops.clip(x, min_val, max_val)",
    "leaky_relu": "ops.leaky_relu(x, negative_slope)",
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": "ops.where(condition, x, other)",
    "masked_fill": "ops.where(mask, value, x)",
}.items():
    translates(_names, ELEMENTWISE)(_entry)

for _names, _entry in {
    "mm bmm matmul": lambda op: f"x @ {'other' if op.other else 'mat2'}",
    "linear": lambda op: f"ops.linear(x, weight.T{', bias' * bool(op.bias)})",
    "einsum": "ops.einsum(equation, *tensors)",
    "t": lambda op: "x.T" if op.x.ndim == 2 else "x",
    "empty empty_strided empty_permuted empty_like": "ops.zeros(SHAPE, DTYPE)",
    "zeros zeros_like new_zeros": "ops.zeros(SHAPE, DTYPE)",
    "ones ones_like new_ones": "ops.ones(SHAPE, DTYPE)",
    "full full_like new_full": "ops.full(SHAPE, fill_value, DTYPE)",
    "fill.Scalar": "ops.full(SHAPE, value, DTYPE)",
    "scalar_tensor": "ops.asarray(s, DTYPE)",
    "rand rand_like": "ops.random.uniform(SHAPE)",
    "randn randn_like": "ops.random.normal(SHAPE)",
    "bernoulli.p": "ops.random.bernoulli(SHAPE, p).astype(DTYPE)",
    "bernoulli.default": "(ops.random.uniform(SHAPE) < x).astype(DTYPE)",
    "randperm": "ops.argsort(ops.random.uniform(SHAPE))",
    "tril": "ops.tril(x, diagonal)",
    "triu": "ops.triu(x, diagonal)",
    "repeat": "ops.tile(x, repeats)",
    "stack": "ops.stack(tensors, dim)",
    "masked_scatter": "masked_scatter(x, mask, source)",
    "_cdist_forward": "distances(x, x2, p)",
    "linalg_inv": "ops.linalg.inv(x)",
    "linalg_det": "ops.linalg.det(x)",
}.items():
    translates(_names)(_entry)


def _in_result_dtype(op: Use, code: str) -> str:
    """PyTorch's arithmetic keeps bools."""
    return f"({code}).astype(bool)" if op.result.dtype == torch.bool else code


def _scaled(op: Use, name: str) -> str:
    return name if op.alpha in (1, None) else f"alpha * {name}"


@translates("add", ELEMENTWISE)
def _add(op: Use) -> str:
    if type(op.other) is int and op.other == 0 and op.x.dtype == op.result.dtype:
        return "x"
    return _in_result_dtype(op, f"x + {_scaled(op, 'other')}")


translates("sub", ELEMENTWISE)(lambda op: f"x - {_scaled(op, 'other')}")
translates("rsub", ELEMENTWISE)(lambda op: f"other - {_scaled(op, 'x')}")
translates("mul", ELEMENTWISE)(lambda op: _in_result_dtype(op, "x * other"))


@translates("logical_and logical_or logical_xor logical_not", ELEMENTWISE)
def _logical(op: Use) -> str:
    given = {name: getattr(op, name) for name in ("x", "other") if getattr(op, name)}
    flags = (name if x.dtype == torch.bool else f"{name} != 0" for name, x in given.items())
    return f"ops.{op.name}({', '.join(flags)})"


@translates("div", ELEMENTWISE)
def _divide(op: Use) -> str:
    if op.rounding_mode != "trunc":
        return "x // other" if op.rounding_mode else "x / other"
    if op.result.dtype.is_floating_point:
        return "ops.trunc(x / other)"
    return "ops.sign(x * other) * (ops.abs(x) // ops.abs(other))"


@translates("gelu", ELEMENTWISE)
def _gelu(op: Use) -> str:
    return "ops.gelu(x, approximate=True)" if op.approximate == "tanh" else "ops.gelu(x)"


@translates("elu", ELEMENTWISE)
def _elu(op: Use) -> str:
    if op.input_scale == 1:
        return "ops.elu(x, alpha)" if op.scale == 1 else "scale * ops.elu(x, alpha)"
    return "scale * ops.where(x > 0, x, alpha * ops.expm1(input_scale * x))"


@translates("softplus", ELEMENTWISE)
def _softplus(op: Use) -> str:
    smooth = "ops.softplus(x)" if op.beta == 1 else "ops.softplus(beta * x) / beta"
    return smooth if op.threshold >= 20 else f"ops.where(beta * x > threshold, x, {smooth})"


@translates("_to_copy", ELEMENTWISE)
def _convert(op: Use) -> str:
    return "x" if op.x.dtype == op.result.dtype else "x.astype(DTYPE)"


@translates("native_dropout")
def _dropout(op: Use) -> str:
    op.only(0)
    op.as_it_is()
    return "x" if op.train is False else "ops.dropout(x, p)"


@translates("copy")
def _copy(op: Use) -> str:
    code = "src" if op.src.dtype == op.result.dtype else "src.astype(DTYPE)"
    return code if op.src.shape == op.result.shape else f"ops.broadcast_to({code}, SHAPE)"


@translates("arange")
def _arange(op: Use) -> str:
    bounds = "end" if not op.start and op.step in (1, None) else "start, end"
    dtype = ", dtype=DTYPE" * op.result.dtype.is_floating_point
    return f"ops.arange({bounds}{', step' * (op.step not in (1, None))}{dtype})"


@translates("addmm baddbmm")
def _add_product(op: Use) -> str:
    a, b = ("mat1", "mat2") if op.mat1 else ("batch1", "batch2")
    if op.mat1 and op.x.shape == op.result.shape[1:] and op.alpha == op.beta == 1:
        return "ops.linear(mat1, mat2, x)"
    product = _scaled(op, f"({a} @ {b})")
    return {0: product, 1: f"x + {product}"}.get(op.beta, f"beta * x + {product}")


@translates("view _unsafe_view")
def _reshape(op: Use) -> str:
    x, shape = op.x, [*op.result.shape]
    if x.shape == op.result.shape:
        op.as_it_is()
        return "x"
    # What is hard to name need not be.
    sizes = [
        -1 if given == -1 and 0 not in shape else n for given, n in zip(op.size, shape, strict=True)
    ]
    unnamed = [at for at, n in enumerate(sizes) if not isinstance(n, int) and n not in x.shape]
    if unnamed and -1 not in sizes:
        sizes[unnamed[-1]] = -1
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
    op.dim %= op.x.ndim
    return "scatter_reduce(x, dim, index, src, reduce, include_self)"


@translates("index_add")
def _index_add(op: Use) -> str:
    if not op.x.ndim:
        return f"x + {_scaled(op, 'source')}.sum()"
    return (
        f"ops.scatter_add(x, index{'[None]' * (not op.index.ndim)}, {_scaled(op, 'source')}, dim)"
    )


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
    cuts, widths, count = [":"] * op.x.ndim, [], op.x.ndim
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


def _axes(op: Use) -> str:
    """The arguments of a reduction after its operand."""
    count, dims = op.x.ndim, op.dim if isinstance(op.dim, list | None) else [op.dim]
    if not dims or not count:
        return "keepdims=keepdim" if op.keepdim and count else ""
    if op.x.is_last and op.keepdim:
        op.with_channels_last("x")
    elif op.x.is_last and {dim % count for dim in dims} >= {*range(2, count)}:
        op.last = {"x"}
    axes = tuple(last_axis(dim % count, count) if op.last else dim for dim in dims)
    return f"{axes[0] if len(axes) == 1 else tuple(sorted(axes))}, keepdims=keepdim"


def _in_dtype(op: Use) -> str:
    return "x" if op.x.dtype == op.result.dtype else "x.astype(DTYPE)"


translates("sum mean")(lambda op: f"{_in_dtype(op)}.{op.name}({_axes(op)})")
translates("amax amin max.default min.default")(lambda op: f"x.{op.name[-3:]}({_axes(op)})")
translates("prod logsumexp")(lambda op: f"ops.{op.name}({_in_dtype(op)}, {_axes(op)})")
translates("argmax argmin")(lambda op: f"ops.{op.name}(x, {_axes(op)})")


@translates("any all")
def _any_or_all(op: Use) -> str:
    flags = "x" if op.x.dtype == torch.bool else "x != 0"
    return flags if op.dim == [] else f"ops.{op.name}({flags}, {_axes(op)})"


@translates("var.correction std.correction")
def _variance(op: Use) -> str:
    op.correction = 1 if op.correction is None else op.correction
    arguments = ", ".join(filter(None, ["x", _axes(op), "correction=correction"]))
    return f"ops.{op.name}({arguments})"


@translates("linalg_vector_norm")
def _norm(op: Use) -> str:
    axes = _axes(op)
    if op.ord >= 1:
        return f"ops.norm(x, ord, {axes})"
    if op.ord in (0, -math.inf):
        return f"(x != 0).astype(DTYPE).sum({axes})" if op.ord == 0 else f"ops.abs(x).min({axes})"
    return f"(ops.abs(x) ** ord).sum({axes}) ** (1 / ord)"


@translates("max.dim min.dim")
def _extreme(op: Use) -> str:
    if not op.x.ndim:
        return "x, ops.zeros((), int)"
    return f"extreme(x, ops.arg{op.name}(x, dim, keepdims=True), dim, keepdim)"


@translates("sort topk")
def _sort(op: Use) -> str:
    if not op.x.ndim:
        return "x, ops.zeros((), int)"
    if op.name == "sort":
        return "ranked(x, dim, descending)"
    return "ops.top_k(x, k, dim)" if op.largest else "ranked(x, dim, False, k)"


@translates("cumsum cumprod _softmax softmax.int _log_softmax log_softmax.int")
def _along_axis(op: Use) -> str:
    function = f"ops.{op.name.lstrip('_')}"
    if not op.x.ndim:
        return f"{function}({_in_dtype(op)}[None], 0)[0]"
    op.as_it_is()
    return f"{function}({_in_dtype(op)}, {op.axis(op.dim, op.x.ndim)})"


@translates("searchsorted.Tensor bucketize.Tensor")
def _search(op: Use) -> str:
    if op.sorter:
        raise UntranslatableError("it has a sorter")
    op.side = "right" if op.right or op.side == "right" else "left"
    return f"ops.searchsorted({'boundaries' if op.boundaries else 'sorted_sequence'}, x, side)"


@translates("layer_norm rms_norm")
def _layer_norm(op: Use) -> str:
    op.eps = torch.finfo(op.x.dtype).eps if op.eps is None else op.eps
    axes = f", n_axes={len(op.normalized_shape)}" * (len(op.normalized_shape) > 1)
    function = "rms_norm(x, weight" if op.name == "rms_norm" else "layer_norm(x, weight, bias"
    return f"ops.{function}, eps=eps{axes})"


def _channels(op: Use) -> None:
    if op.x.ndim > 2:
        op.with_channels_last("x")


@translates("group_norm", WANTS_CHANNELS_LAST)
def _group_norm(op: Use) -> str:
    _channels(op)
    op.fixed.append(op.x.shape[1])
    return "ops.group_norm(x, num_groups, weight, bias, eps=eps)"


@translates(
    "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
    "_native_batch_norm_legit.no_stats",
    WANTS_CHANNELS_LAST,
)
def _batch_norm(op: Use) -> str:
    _channels(op)
    given = "x, running_mean, running_var, weight, bias"
    if not op.running_mean:
        op.only(0)
        op.n = op.x.shape[1]
        return "ops.batch_norm(x, ops.zeros(n), ops.ones(n), weight, bias, eps=eps)[0]"
    if op.training:
        op.only(0, 3, 4)
        return f"ops.batch_norm({given}, momentum=momentum, eps=eps)"
    op.only(0)
    return f"ops.standardize({given}, eps=eps)"


def _per_axis(op: Use, count: int, *names: str) -> None:
    """One number where all axes have the same."""
    for name in names:
        if isinstance(sizes := getattr(op, name), list):
            setattr(op, name, sizes[0] if len({*sizes}) == 1 else sizes[:count] or None)


def _images(op: Use, count: int, call: str) -> str:
    """`call` takes `images`: a batch with the channels last."""
    if op.x.ndim == count + 2:
        op.with_channels_last("x")
        return call.replace("images", "x")
    return f"ops.moveaxis({call.replace('images', 'ops.moveaxis(x, 0, -1)[None]')}[0], -1, 0)"


@translates("convolution conv1d conv2d conv3d", WANTS_CHANNELS_LAST)
def _convolution(op: Use) -> str:
    count = op.weight.ndim - 2
    op.fixed += op.weight.shape
    _per_axis(op, count, "stride", "padding", "dilation", "output_padding")
    options = "stride=stride, padding=padding, dilation=dilation, groups=groups"
    rest = f"{'bias, ' * bool(op.bias)}{options}"
    if op.transposed:
        weight = "grouped_for_transpose(weight, groups)"
        call = f"ops.conv_transpose(images, {weight}, {rest}, output_padding=output_padding)"
    else:
        call = f"ops.conv(images, weight.transpose{(*range(2, count + 2), 1, 0)}, {rest})"
    return _images(op, count, call)


def _dimensions(op: Use) -> int:
    return int(next(character for character in op.name if character.isdigit()))


_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg") for n in (1, 2, 3)]


@translates(
    " ".join([*_POOLS, "max_pool2d_with_indices max_pool3d_with_indices"]), WANTS_CHANNELS_LAST
)
def _pool(op: Use) -> str:
    count = _dimensions(op)
    _per_axis(op, count, "kernel_size", "stride", "padding", "dilation")
    if op.dilation not in (1, None) or op.divisor_override or 1 in op.used:
        steps = op.kernel_size, op.stride or op.kernel_size, op.padding, op.dilation or 1
        by_axis = (x if isinstance(x, list) else [x] * count for x in steps)
        op.steps, op.counts = [*map(list, zip(*by_axis, strict=True))], [*op.result.shape[-count:]]
        if op.divisor_override:
            return "window_cells(x, counts, steps, 0)[0].sum(-1) / divisor_override"
        return "max_pool_with_indices(x, counts, steps)" + "[0]" * (len(op.results) == 1)
    op.only(0)
    window = (
        "kernel_size"
        if isinstance(op.kernel_size, list) or count == 2
        else f"(kernel_size,) * {count}"
    )
    options = "stride=stride, padding=padding, ceil_mode=ceil_mode"
    options += ", count_padding=False" * (op.count_include_pad is False)
    return _images(op, count, f"ops.{op.name[:3]}_pool(images, {window}, {options})")


@translates(
    " ".join([*(f"adaptive_{x}" for x in _POOLS), "_adaptive_avg_pool2d _adaptive_avg_pool3d"]),
    WANTS_CHANNELS_LAST,
)
def _adaptive_pool(op: Use) -> str:
    count, kind = _dimensions(op), "max" if "max" in op.name else "avg"
    op.only(0)
    op.output_size = [*op.result.shape[-count:]]
    if kind == "avg" and {*op.output_size} == {1}:
        return _images(op, count, f"images.mean({tuple(range(1, count + 1))}, keepdims=True)")
    return _images(op, count, f"ops.adaptive_{kind}_pool(images, output_size)")


_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
"""


@translates(" ".join(f"{name}.vec" for name in _RESIZES.split()), WANTS_CHANNELS_LAST)
def _resize(op: Use) -> str:
    op.with_channels_last("x")
    op.sizes, op.cubic = [*op.result.shape[2:]], "cubic" in op.name
    # A whole factor is the ratio of the sizes, and any other may not be.
    op.factors = op.scale_factors if any(x % 1 for x in op.scale_factors or ()) else None
    if "nearest" in op.name and "exact" not in op.name:
        return "nearest(x, sizes, factors)" if op.factors else "nearest(x, sizes)"
    if "exact" in op.name and op.factors:
        raise UntranslatableError("its factor is no whole number")
    if op.align_corners or op.factors:
        return f"interpolated(x, sizes, {'None' if op.align_corners else 'factors'}, cubic=cubic)"
    op.method = "nearest" if "exact" in op.name else "cubic" if op.cubic else "linear"
    return "ops.resize(x, sizes, method)"


@translates("scaled_dot_product_attention")
def _attention(op: Use) -> str:
    depth = op.x.shape[-1]
    if op.scale and isinstance(depth, int) and math.isclose(op.scale, depth**-0.5, rel_tol=1e-12):
        op.scale = None
    op.dropout = op.dropout_p
    mask = ", attn_mask" * bool(op.attn_mask)
    return f"ops.attention(x, key, value{mask}, causal=is_causal, scale=scale, dropout=dropout)"


@translates("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", WANTS_CHANNELS_LAST)
def _antialiased(op: Use) -> str:
    if op.align_corners or op.scale_factors or op.scales_h or op.scales_w:
        raise UntranslatableError("it aligns corners or has factors")
    op.with_channels_last("x")
    op.sizes, op.cubic = [*op.result.shape[2:]], "cubic" in op.name
    return "antialiased(x, sizes, cubic=cubic)"


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(op: Use) -> str:
    if op.scale_grad_by_freq:
        raise UntranslatableError("it has scale_grad_by_freq")
    op.only(0)
    op.count = op.result.shape[0]
    rows = "ops.take(x, indices, 0)" + " * per_sample_weights[:, None]" * bool(
        op.per_sample_weights
    )
    return f"embedding_bag({rows}, indices != padding_idx, offsets, count, {op.mode})"


@translates("_pdist_forward")
def _pair_distances(op: Use) -> str:
    op.fixed.append(op.x.shape[0])
    return "pair_distances(x, p)"


@translates("_fft_r2c _fft_c2c _fft_c2r")
def _fourier(op: Use) -> str:
    is_forward = op.name == "_fft_r2c" or op.forward
    op.norm = ("backward", "ortho", "forward")[:: 1 if is_forward else -1][op.normalization]
    is_half = op.onesided or op.name == "_fft_c2r"
    op.sizes = [op.result.shape[dim] for dim in op.dim] if op.name == "_fft_c2r" else None
    return f"ops.fft.{'' if is_forward else 'i'}{'r' if is_half else ''}fftn(x, sizes, dim, norm)"


translates("view_as_real")("ops.stack([ops.real(x), ops.imag(x)], -1)")
translates("view_as_complex")("ops.complex(x[..., 0], x[..., 1])")
translates("_conj _conj_physical", ELEMENTWISE)("ops.conj(x)")
translates("complex")("ops.complex(x, imag)")
translates("recurrent")("recurrent(kind, x, states, weights, directions, time_axis, dropout)")
