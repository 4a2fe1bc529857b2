"""Top-k in place, and sparse products. All have kernels."""

import math
from typing import Literal

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import Entries
from isolayer.spec.ir.shapes import TensorType, sliced
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops import cumulative, linalg, statistical
from isolayer.spec.ops.elementwise import logic, piecewise
from isolayer.spec.ops.elementwise.transcendental import tanh
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.linalg import MATMUL
from isolayer.spec.ops.manipulation import moveaxis
from isolayer.spec.ops.nn.activations import gelu, relu, sigmoid, silu
from isolayer.spec.ops.record import Op, Operand, as_tensor, checked_size, trial
from isolayer.spec.ops.sorting import demand_rankable
from isolayer.spec.tensor import Tensor


def _larger_half(x: Tensor) -> Tensor:
    """As in the plain form, no NaN reaches `LARGEST`."""
    return LARGEST(logic.where(logic.isnan(x), math.inf, x), x.shape[-1] // 2)


# The plain form needs these two, which are not public and have no gradient. Frameworks disagree
# on how NaN ranks and on which tie wins, but not on the least of the k largest numbers.
LARGEST: Op = Op(
    "largest",
    {"x": "float", "k": "size"},
    lambda x, k: TensorType((*sliced(x.shape, None, -1), k), x.dtype),
    lambda x, k: np.sort(x)[..., x.shape[-1] - k :],
    (None, None),
    {
        "torch": "x.detach().topk(k, sorted=False).values",
        "jax": "jax.lax.top_k(jax.lax.stop_gradient(x), k)[0]",
        "tensorflow": "tf.math.top_k(tf.stop_gradient(x), k, sorted=False).values",
    },
    rounding="exact",
    trials=(trial(lambda x: statistical.sum(_larger_half(x), -1), "... n"),),
)

LEAST: Op = Op(
    "least",
    {"x": "float"},
    lambda x: TensorType((*sliced(x.shape, None, -1), 1), x.dtype),
    lambda x: x.min(-1, keepdims=True, initial=np.inf),
    (None,),
    {
        "torch": "nn.functional.pad(x, (0, 1), value=math.inf).amin(dim=-1, keepdim=True)",
        "jax": "x.min(axis=-1, keepdims=True, initial=math.inf)",
        "tensorflow": "tf.reduce_min(x, axis=-1, keepdims=True)",
    },
    rounding="exact",
    trials=(trial(lambda x: LEAST(_larger_half(x)), "... n"),),
)


def _kept(x: Array, k: int, by: str) -> Array:
    score = np.abs(x) if by == "magnitude" else x
    # The sort is stable, so ties keep their order; its last key counts most.
    order = np.lexsort((-np.nan_to_num(score, posinf=np.inf, neginf=-np.inf), ~np.isnan(score)))
    kept = np.zeros(x.shape, bool)
    np.put_along_axis(kept, order[..., :k], True, axis=-1)
    return kept


def _plain(x: Tensor, k: Extent, by: str) -> Tensor:
    """Keeps each row's k largest entries. NaN ranks first, and ties go to the lowest index."""
    is_nan = logic.isnan(x)
    score = logic.where(is_nan, math.inf, piecewise.abs(x) if by == "magnitude" else x)
    largest = LARGEST(score, k)
    threshold = LEAST(largest)
    only_nans = statistical.sum(is_nan, -1, keepdims=True) >= k
    above = ~only_nans & (is_nan | (score > threshold))
    tied = (score == threshold) & (is_nan == only_nans)
    room = k - statistical.sum(above, -1, keepdims=True)
    first_tied = tied & (cumulative.cumsum(tied, -1) <= room)
    return logic.where(above | first_tied, x, 0)


KEEP_TOP_K = Op(
    "keep_top_k",
    {"x": "float", "k": "size"},
    lambda x, k, by: x,
    lambda x, k, by: np.where(_kept(x, k, by), x, 0),
    (lambda g, y, x, k, by: np.where(_kept(x, k, by), g, 0), None),
    kernel="isolayer.kernels.keep_top_k:kernel",
    plain=_plain,
    rounding="exact",
    choices=_kept,
    trials=(
        trial(lambda x: keep_top_k(x, x.shape[-1] // 2), "... n"),
        trial(lambda x: keep_top_k(x, 2, axis=0, by="magnitude"), "m n"),
    ),
)


def keep_top_k(
    x: Operand, k: Extent, axis: int = -1, by: Literal["value", "magnitude"] = "value"
) -> Tensor:
    """Keeps the `k` largest entries along `axis` where they are, and sets the rest to 0.

    NaN ranks above infinity, and ties go to the lowest index. Only kept entries get a gradient.

    >>> run(lambda: ops.keep_top_k([1.0, 9.0, 3.0, 7.0], 2))
    array([0., 9., 0., 7.])
    """
    x, k = as_tensor(x), checked_size("ops.keep_top_k: k", k)
    if by not in ("value", "magnitude"):
        raise SpecError(f'ops.keep_top_k got by={by!r}. Use "value" or "magnitude".')
    if not dtypes.is_float(x.dtype):
        raise SpecError(f"ops.keep_top_k got {x.type}. Convert it with ops.astype(x, float).")
    demand_rankable(x, k, axis)
    if axis == -1:
        return KEEP_TOP_K(x, k, by=by)
    return moveaxis(KEEP_TOP_K(moveaxis(x, axis, -1), k, by=by), -1, axis)


def _plain_product(x: Tensor, weight: Tensor, *, k: int, by: str) -> Tensor:
    """The product of each row's k largest entries with a matrix."""
    return MATMUL(_plain(x, k, by), weight)


# Only a rewrite of the graph makes the products, so they are not among the ops that have trials.
TOP_K_PRODUCT = FusedOp(
    "top_k_product",
    lambda x, weight, *, k, by: MATMUL(KEEP_TOP_K(x, k, by=by), weight),
    spellings={},
    trials=(),
    is_finite=False,
    kernel="isolayer.kernels.top_k_product:kernel",
    patterns=lambda **types: {"x": ("...", "width"), "weight": ("width", "n_out")},
    plain=_plain_product,
)


ACTIVATIONS = {f.__name__: f for f in (relu, gelu, silu, sigmoid, tanh)}


def _masked_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor,
    *,
    biased: bool,
    linear: bool,  # PyTorch's autocast tells `ops.linear` from a sum
    then: str | None,
    transposed: bool = False,
) -> Tensor:
    """The product with a matrix that reads as 0 wherever its mask is false."""
    weight = logic.where(mask, weight, 0)
    weight = weight.T if transposed else weight
    y = linalg.linear(x, weight, bias) if linear else MATMUL(x, weight)
    if biased and not linear:
        y = y + bias
    return ACTIVATIONS[then](y) if then else y


def _masked_operands(biased: bool, transposed: bool = False, **types: object) -> dict[str, Entries]:
    bias = {"bias": ("n_out",)} if biased else {}
    matrix = ("n_out", "n_in") if transposed else ("n_in", "n_out")
    return {"x": ("...", "n_in"), "weight": matrix, **bias, "mask": matrix}


MASKED_PRODUCT = FusedOp(
    "masked_product",
    _masked_product,
    spellings={},
    trials=(),
    is_finite=False,
    kernel="isolayer.kernels.masked_product:kernel",
    patterns=_masked_operands,
)
