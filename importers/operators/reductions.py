"""Operators along an axis: sums, extremes, sorts and scans."""

import math

import torch

from isolayer.importers.operands import UntranslatableError, Use, last_axis
from isolayer.importers.operators.table import (
    translates,
)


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


@translates("var.correction std.correction var_mean.correction")
def _variance(op: Use) -> str:
    op.correction = 1 if op.correction is None else op.correction
    arguments = ", ".join(filter(None, ["x", _axes(op), "correction=correction"]))
    return f"ops.{op.name[:3]}({arguments})" + f", x.mean({_axes(op)})" * (op.name == "var_mean")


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


@translates("histc")
def _histogram(op: Use) -> str:
    if op.min == op.max:
        raise UntranslatableError("its range depends on the values")
    return "histogram(x, bins, min, max)"


@translates("logcumsumexp")
def _log_cumulative_sum(op: Use) -> str:
    return "ops.associative_scan(ops.logaddexp, x, axis=dim)" if op.x.ndim else "x"


@translates("kthvalue")
def _order_statistic(op: Use) -> str:
    if not op.x.ndim:
        return "x, ops.zeros((), int)"
    op.place = op.k - 1
    return "extreme(x, ops.dynamic_slice(ops.argsort(x, dim), place, 1, dim), dim, keepdim)"
