"""Reductions. Sums and means of 16-bit floats accumulate in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, demand, expose_axes, group_index, size_at, volume
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import Op, Operand, accumulating, as_tensor, checked_axes, trial
from isolayer.spec.tensor import Tensor

Axis: TypeAlias = int | Sequence[int] | None
_CheckedAxis: TypeAlias = int | tuple[int, ...] | None
_KEYWORDS = "axis=axis, keepdims=keepdims"


def reduced_type(x: TensorType, axis: _CheckedAxis, keepdims: bool) -> TensorType:
    if axis is None:
        if keepdims and group_index(x.shape) is not None:
            raise SpecError("keepdims needs named axes when the shape has `...`. Give `axis`.")
        return TensorType((1,) * len(x.shape) if keepdims else (), x.dtype)
    shape, positions = expose_axes(x.shape, axis if isinstance(axis, tuple) else [axis])
    if keepdims:
        sizes = [1 if i in positions else size for i, size in enumerate(shape)]
    else:
        sizes = [size for i, size in enumerate(shape) if i not in positions]
    return TensorType(tuple(sizes), x.dtype)


def count_along(x: TensorType, axis: Axis) -> Extent:
    """How many entries each result is made from."""
    if axis is None:
        return volume(x.shape)
    return math.prod(size_at(x.shape, i) for i in np.atleast_1d(axis).tolist())


def demand_entries(x: TensorType, axis: Axis) -> None:
    demand(count_along(x, axis) >= 1, "there is no entry to choose from. Give at least one.")


def _unreduce(g: Array, x: Array, axis: _CheckedAxis, keepdims: bool) -> Array:
    return np.broadcast_to(g if keepdims or axis is None else np.expand_dims(g, axis), x.shape)


def _count(x: Array, axis: _CheckedAxis) -> int:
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
    (lambda g, y, x, axis, keepdims: _unreduce(g, x, axis, keepdims),),
    {
        "torch": lambda x, axis, keepdims: _torch_spelling("sum", axis, keepdims),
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
    """The sum over `axis`, or over everything. Bools are counted.

    >>> run(lambda: ops.sum([[1, 2], [3, 4]], axis=1))
    array([3, 7])
    """
    return _reduce(SUM, x, axis, keepdims)


MEAN = Op(
    "mean",
    {"x": "float"},
    reduced_type,
    lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims) / np.float64(_count(x, axis)),
    (lambda g, y, x, axis, keepdims: _unreduce(g, x, axis, keepdims) / _count(x, axis),),
    {
        "torch": lambda x, axis, keepdims: _torch_spelling("mean", axis, keepdims),
        "jax": "x.mean(axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_mean", _KEYWORDS),
    },
    trials=(
        trial(lambda x: (mean(x), mean(x, 1), mean(x, -1, keepdims=True)), "m n ..."),
        trial(lambda counts: mean(counts), "int[n]"),
    ),
)


def mean(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over everything. That of no entries is NaN.

    >>> run(lambda: ops.mean([[1, 2], [3, 4]], axis=0))
    array([2., 3.])
    """
    return _reduce(MEAN, x, axis, keepdims)


def _torch_spelling(name: str, axis: _CheckedAxis, keepdims: bool) -> str:
    if axis is None and keepdims:
        return f"x.{name}(dim=None, keepdim=True)"
    return f"x.{name}(dim=axis, keepdim=keepdims)"


def _extreme(name: str) -> Op:
    def rule(x: TensorType, axis: _CheckedAxis, keepdims: bool) -> TensorType:
        demand_entries(x, axis)
        return reduced_type(x, axis, keepdims)

    def is_extreme(x: Array, axis: _CheckedAxis, keepdims: bool) -> Array:
        return x == getattr(np, name)(x, axis, keepdims=True)

    def pullback(g: Array, y: Array, x: Array, axis: _CheckedAxis, keepdims: bool) -> Array:
        tied = is_extreme(x, axis, keepdims)
        return np.where(tied, _unreduce(g, x, axis, keepdims) / tied.sum(axis, keepdims=True), 0)

    return Op(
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
        choices=is_extreme,
        trials=_EXTREMES,
    )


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
    """The largest entry, like `torch.amax`, or NaN if there is one. Ties share the gradient.

    >>> run(lambda: ops.max([[1, 2], [4, 3]], axis=1))
    array([2, 4])
    """
    return _reduce(MAX, x, axis, keepdims)


def min(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest entry, like `torch.amin`, or NaN if there is one. Ties share the gradient.

    >>> run(lambda: ops.min([[1, 2], [4, 3]], axis=1))
    array([1, 3])
    """
    return _reduce(MIN, x, axis, keepdims)


def _quantifier(name: str) -> Op:
    return Op(
        name,
        {"x": "bool"},
        reduced_type,
        getattr(np, name),
        (None,),
        {
            "torch": lambda x, axis, keepdims: _torch_spelling(name, axis, keepdims),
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
    """Whether any entry is true or nonzero, over `axis` or over everything.

    >>> run(lambda: ops.any([[0, 0], [0, 1]], axis=1))
    array([False, True])
    """
    return _reduce(ANY, astype(x, bool), axis, keepdims)


def all(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every entry is true or nonzero, over `axis` or over everything.

    >>> run(lambda: ops.all([[0, 1], [1, 1]], axis=1))
    array([False, True])
    """
    return _reduce(ALL, astype(x, bool), axis, keepdims)


def count_nonzero(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The number of entries that are not 0, over `axis` or over everything.

    >>> run(lambda: ops.count_nonzero([0, 5, 7]))
    array(2)
    """
    return sum(astype(x, bool), axis, keepdims)


def axis_by_axis(op: Op, x: Operand, axis: Axis, keepdims: bool) -> Tensor:
    """Any reduction, by an op that takes one axis."""
    return _reduce_each_axis(functools.partial(_reduce, op), x, axis, keepdims)


def _reduce_each_axis(
    reduce: Callable[..., Tensor], x: Operand, axis: Axis, keepdims: bool
) -> Tensor:
    x, axis = as_tensor(x), checked_axes(axis)
    if isinstance(axis, int):
        return reduce(x, axis, keepdims)
    shape = reduced_type(x.type, axis, keepdims).shape
    if axis is None:
        x, axis = reshape(x, -1), (0,)
    for one in axis:
        x = reduce(x, one, True)
    return reshape(x, shape)


def _product_of_others(x: Array, axis: int) -> Array:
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
    (
        lambda g, y, x, axis, keepdims: (
            _unreduce(g, x, axis, keepdims) * _product_of_others(x, axis)
        ),
    ),
    {
        "torch": "x.prod(dim=axis, keepdim=keepdims)",
        "jax": "x.prod(axis=axis, keepdims=keepdims)",
        "tensorflow": accumulating("tf.reduce_prod", _KEYWORDS),
    },
    trials=(trial(lambda x: (prod(x, -1), prod(x, (0, -1), True), prod(x)), "m 2 3"),),
)


def prod(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or over everything.

    >>> run(lambda: ops.prod([2, 3, 4]))
    array(24)
    """
    return axis_by_axis(PROD, x, axis, keepdims)


def _logsumexp(x: Array, axis: int, keepdims: bool) -> Array:
    total = np.logaddexp.reduce(x, axis, keepdims=True, initial=-np.inf)
    return total if keepdims else total.squeeze(axis)


LOGSUMEXP = Op(
    "logsumexp",
    {"x": "float"},
    reduced_type,
    _logsumexp,
    (
        lambda g, y, x, axis, keepdims: (
            _unreduce(g, x, axis, keepdims) * np.exp(x - _unreduce(y, x, axis, keepdims))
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
    """`log(sum(exp(x)))`, without overflow. That of no entries, or only -inf, is -inf.

    >>> run(lambda: ops.logsumexp([1000, 1000])).round(3).item()
    1000.693
    """
    return _reduce_each_axis(_logsumexp_along, x, axis, keepdims)
