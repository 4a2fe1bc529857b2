"""Reductions. Sums and means of 16-bit floats accumulate in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, demand, expose_axes, group_index, size_at, volume
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import Op, Operand, accumulating, as_tensor, checked_axes, trial
from isolayer.spec.tensor import Tensor

Axis: TypeAlias = int | Sequence[int] | None
_KEYWORDS = "axis=axis, keepdims=keepdims"


def reduced_type(x: TensorType, axis: Any, keepdims: bool) -> TensorType:
    if axis is None:
        if keepdims and group_index(x.shape) is not None:
            raise SpecError("keepdims needs named axes when the shape has `...`. Give `axis`.")
        return TensorType((1,) * len(x.shape) if keepdims else (), x.dtype)
    shape, positions = expose_axes(x.shape, axis if isinstance(axis, tuple) else [axis])
    kept = ((1,) * keepdims if i in positions else (size,) for i, size in enumerate(shape))
    return TensorType(tuple(size for sizes in kept for size in sizes), x.dtype)


def count_along(x: TensorType, axis: Axis) -> Extent:
    """How many entries each result is made from."""
    if axis is None:
        return volume(x.shape)
    return math.prod(size_at(x.shape, i) for i in np.atleast_1d(axis).tolist())


def demand_entries(x: TensorType, axis: Axis) -> None:
    demand(count_along(x, axis) >= 1, "there is no entry to choose from. Give at least one.")


def _spread(g: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    return np.broadcast_to(g if keepdims or axis is None else np.expand_dims(g, axis), x.shape)


def _count(x: Any, axis: Any) -> int:
    return x.size if axis is None else math.prod(x.shape[i] for i in np.atleast_1d(axis))


def _reduce(op: Op, x: Operand, axis: Axis, keepdims: bool) -> Tensor:
    axis = checked_axes(axis)
    if axis == ():
        raise SpecError(f"ops.{op.name} was given no axes. Give some, or None for all of them.")
    return op(x, axis=axis, keepdims=bool(keepdims))


SUM = Op(
    "sum",
    {"x": "number"},
    reduced_type,
    np.sum,
    (lambda g, y, x, axis, keepdims: _spread(g, x, axis, keepdims),),
    {
        "torch": lambda x, axis, keepdims: _torch("sum", axis, keepdims),
        "jax": "x.sum(axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_sum", _KEYWORDS),
    },
    rounding="exact_if_short",
    trials=(
        trial(lambda x: (sum(x), sum(x, -1, keepdims=True), sum(x, (0, -1))), "m ... n"),
        trial(lambda flags: sum(flags, keepdims=True), "bool[m n]"),
    ),
)


def sum(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over everything. Bools are counted."""
    return _reduce(SUM, x, axis, keepdims)


MEAN = Op(
    "mean",
    {"x": "float"},
    reduced_type,
    lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims) / np.float64(_count(x, axis)),
    (lambda g, y, x, axis, keepdims: _spread(g, x, axis, keepdims) / _count(x, axis),),
    {
        "torch": lambda x, axis, keepdims: _torch("mean", axis, keepdims),
        "jax": "x.mean(axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_mean", _KEYWORDS),
    },
    trials=(
        trial(lambda x: (mean(x), mean(x, 1), mean(x, -1, keepdims=True)), "m n ..."),
        trial(lambda counts: mean(counts), "int[n]"),
    ),
)


def mean(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over everything. That of no entries is NaN."""
    return _reduce(MEAN, x, axis, keepdims)


def _torch(name: str, axis: Any, keepdims: bool) -> str:
    if axis is None and keepdims:
        return f"x.{name}(dim=None, keepdim=True)"
    return f"x.{name}(dim=axis, keepdim=keepdims)"


def _extreme(name: str) -> Op:
    def rule(x: TensorType, axis: Any, keepdims: bool) -> TensorType:
        demand_entries(x, axis)
        return reduced_type(x, axis, keepdims)

    def winners(x: Any, axis: Any, keepdims: bool) -> Any:
        return x == getattr(np, name)(x, axis, keepdims=True)

    def pullback(g: Any, y: Any, x: Any, axis: Any, keepdims: bool) -> Any:
        tied = winners(x, axis, keepdims)
        return np.where(tied, _spread(g, x, axis, keepdims) / tied.sum(axis, keepdims=True), 0)

    op: Op = Op(
        name,
        {"x": "number"},
        rule,
        getattr(np, name),
        (pullback,),
        {
            "torch": f"iso.rounded_once(x).a{name}(dim=axis, keepdim=keepdims)",
            "jax": f"iso.reduce_{name}(x, axis=axis, keepdims=keepdims)",
            "tensorflow": f"iso.reduce_{name}(x, axis=axis, keepdims=keepdims)",
        },
        rounding="exact",
        choices=winners,
        trials=_EXTREMES,
    )
    return op


_EXTREMES = (
    trial(
        lambda x, i: (
            max(x),
            min(x, (0, -1), True),
            max(x, -1, True),
            min(i, None, True),
            max(i, 0),
        ),
        "m ... n",
        "int[m n]",
    ),
)
MAX, MIN = _extreme("max"), _extreme("min")


def max(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest entry, or NaN if there is one. Tied entries share the gradient equally."""
    return _reduce(MAX, x, axis, keepdims)


def min(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The least entry, or NaN if there is one. Tied entries share the gradient equally."""
    return _reduce(MIN, x, axis, keepdims)


def _quantifier(name: str) -> Op:
    return Op(
        name,
        {"x": "bool"},
        reduced_type,
        getattr(np, name),
        (None,),
        {
            "torch": lambda x, axis, keepdims: _torch(name, axis, keepdims),
            "jax": f"x.{name}(axis=axis, keepdims=keepdims)",
            "tensorflow": f"tf.reduce_{name}(x, axis=axis, keepdims=keepdims)",
        },
        trials=_QUANTIFIERS,
    )


_QUANTIFIERS = (
    trial(lambda x: (any(x), all(x, -1), any(x, (0, 1), True), all(x, None, True)), "bool[l m n]"),
)
ANY, ALL = _quantifier("any"), _quantifier("all")


def any(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(ANY, astype(x, bool), axis, keepdims)


def all(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(ALL, astype(x, bool), axis, keepdims)


def count_nonzero(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return sum(astype(x, bool), axis, keepdims)


def axis_by_axis(op: Op, x: Operand, axis: Axis, keepdims: bool) -> Tensor:
    """Any reduction, by an op that takes one axis."""
    return _in_turn(functools.partial(_reduce, op), x, axis, keepdims)


def _in_turn(reduce: Callable[..., Tensor], x: Operand, axis: Axis, keepdims: bool) -> Tensor:
    x, axis = as_tensor(x), checked_axes(axis)
    if isinstance(axis, int):
        return reduce(x, axis, keepdims)
    shape = reduced_type(x.type, axis, keepdims).shape
    if axis is None:
        x, axis = reshape(x, -1), (0,)
    for one in axis:
        x = reduce(x, one, True)
    return reshape(x, shape)


def _product_of_others(x: Any, axis: int) -> Any:
    """With no division, so that a 0 among the entries is an ordinary case."""
    x = np.moveaxis(x, axis, -1)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], constant_values=1)
    before = np.cumprod(padded, -1)[..., :-2]
    after = np.cumprod(padded[..., ::-1], -1)[..., ::-1][..., 2:]
    return np.moveaxis(before * after, -1, axis)


PROD = Op(
    "prod",
    {"x": "number"},
    reduced_type,
    np.prod,
    (lambda g, y, x, axis, keepdims: _spread(g, x, axis, keepdims) * _product_of_others(x, axis),),
    {
        "torch": "x.prod(dim=axis, keepdim=keepdims)",
        "jax": "x.prod(axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_prod", _KEYWORDS),
    },
    trials=(trial(lambda x: (prod(x, -1), prod(x, (0, -1), True), prod(x)), "m 2 3"),),
)


def prod(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return axis_by_axis(PROD, x, axis, keepdims)


def _logsumexp(x: Any, axis: int, keepdims: Any) -> Any:
    return np.logaddexp.reduce(x, axis, keepdims=keepdims, initial=-np.inf)


LOGSUMEXP = Op(
    "logsumexp",
    {"x": "float"},
    reduced_type,
    _logsumexp,
    (
        lambda g, y, x, axis, keepdims: (
            _spread(g, x, axis, keepdims) * np.exp(x - _spread(y, x, axis, keepdims))
        ),
    ),
    {
        "torch": accumulating("torch.logsumexp", "dim=axis, keepdim=keepdims"),
        "jax": "jax.nn.logsumexp(x, axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_logsumexp", _KEYWORDS),
    },
    rounding="absolute",
    trials=(trial(lambda x: (logsumexp(x), logsumexp(90 * x, -1, True)), "m ... n"),),
)


def _logsumexp_along(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    """Where every entry is -inf, each framework's gradient would be 0 / 0."""
    is_impossible = x == -math.inf
    possible = where(all(is_impossible, axis, keepdims=True), 0.0, x)
    total = _reduce(LOGSUMEXP, possible, axis, keepdims)
    return where(all(is_impossible, axis, keepdims), -math.inf, total)


def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. That of no entries, or only -inf, is -inf."""
    return _in_turn(_logsumexp_along, x, axis, keepdims)
