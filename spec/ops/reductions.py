"""Sums and means. Those of 16-bit floats accumulate in float32."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from isolayer.spec import dtypes
from isolayer.spec.errors import SpecError
from isolayer.spec.ops.record import Op, Operand, trial
from isolayer.spec.shapes import TensorType, expose_axes, group_index
from isolayer.spec.tensor import Tensor

Axis: TypeAlias = int | Sequence[int] | None


def _reduced(x: TensorType, axis: Any, keepdims: bool) -> TensorType:
    if axis is None:
        if keepdims and group_index(x.shape) is not None:
            raise SpecError("keepdims needs named axes when the shape has `...`. Give `axis`.")
        return TensorType((1,) * len(x.shape) if keepdims else (), x.dtype)
    shape, positions = expose_axes(x.shape, axis if isinstance(axis, tuple) else [axis])
    kept = ((1,) * keepdims if i in positions else (size,) for i, size in enumerate(shape))
    return TensorType(tuple(size for sizes in kept for size in sizes), x.dtype)


def _spread(g: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    return np.broadcast_to(g if keepdims or axis is None else np.expand_dims(g, axis), x.shape)


def _count(x: Any, axis: Any) -> int:
    return x.size if axis is None else math.prod(x.shape[i] for i in np.atleast_1d(axis))


def _reduce(op: Op, x: Operand, axis: Axis, keepdims: bool) -> Tensor:
    if axis is not None:
        axis = np.asarray(axis).tolist()  # NumPy's integers become Python's
        axis = tuple(axis) if isinstance(axis, list) else axis
    if axis == ():
        raise SpecError(f"ops.{op.name} was given no axes. Give some, or None for all of them.")
    return op(x, axis=axis, keepdims=bool(keepdims))


SUM = Op(
    "sum",
    {"x": "number"},
    _reduced,
    np.sum,
    (lambda g, y, x, axis, keepdims: _spread(g, x, axis, keepdims),),
    {
        "torch": lambda x, axis, keepdims: _torch("sum", axis, keepdims),
        "jax": "x.sum(axis=axis, keepdims=keepdims)",
        "tensorflow": lambda x, axis, keepdims: (
            "iso.widened(tf.reduce_sum, x, axis=axis, keepdims=keepdims)"
            if dtypes.is_float(x.dtype)
            else "tf.reduce_sum(x, axis=axis, keepdims=keepdims)"
        ),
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
    _reduced,
    lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims) / np.float64(_count(x, axis)),
    (lambda g, y, x, axis, keepdims: _spread(g, x, axis, keepdims) / _count(x, axis),),
    {
        "torch": lambda x, axis, keepdims: _torch("mean", axis, keepdims),
        "jax": "x.mean(axis=axis, keepdims=keepdims)",
        "tensorflow": "iso.widened(tf.reduce_mean, x, axis=axis, keepdims=keepdims)",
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


# The plain form of top-k counts ties with this; it is not public, and has no gradient.
RUNNING_COUNT: Op = Op(
    "running_count",
    {"flags": "bool"},
    lambda flags: TensorType(flags.shape, dtypes.INT),
    lambda flags: np.cumsum(flags, -1),
    (None,),
    {
        "torch": "flags.cumsum(dim=-1)",
        "jax": "jnp.cumsum(flags, axis=-1)",
        "tensorflow": "tf.cumsum(tf.cast(flags, DTYPE), axis=-1)",
    },
    rounding="exact",
    trials=(trial(lambda flags: RUNNING_COUNT(flags), "bool[... n]"),),
)
