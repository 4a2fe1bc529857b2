"""Scaled dot-product attention."""

import math
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import (
    Dims,
    TensorType,
    agree,
    broadcast,
    demand,
    expose,
    group_index,
    same_shape,
    show,
)
from isolayer.spec.ir.sizes import Size, same
from isolayer.spec.ops import random, statistical
from isolayer.spec.ops.creation import arange
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import BROADCAST_TO, broadcast_to
from isolayer.spec.ops.nn.probabilities import softmax
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    checked_number,
    errors_of,
    narrowed,
    promoted,
    trial,
)
from isolayer.spec.tensor import Tensor


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """The attention weights; and with a mask, which queries may attend to at least one key."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    allowed: Any = mask
    if mask is not None and mask.dtype != dtypes.BOOL:
        allowed = mask > -math.inf
        scores = scores + where(allowed, mask, 0)
    if causal:
        earlier = arange(key.shape[-2]) <= arange(query.shape[-2])[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    if mask is None:
        return softmax(scores if allowed is None else where(allowed, scores, -math.inf)), None
    # A row of only -inf would be NaN, in the gradients too.
    sees_any = statistical.any(allowed, -1, keepdims=True)
    return softmax(where(allowed | ~sees_any, scores, -math.inf)), sees_any


def _weighted_values(weights: Tensor, sees_any: Tensor | None, value: Tensor) -> Tensor:
    return weights @ value if sees_any is None else where(sees_any, weights @ value, 0)


@fused(
    trial(
        lambda q, k, mask: (
            attention(q, k, 2 * k),
            attention(q, k, k, causal=True, scale=0.7),
            attention(q, k, k[..., :1], mask),
            attention(q, k, k, mask, causal=True),
            attention(q, k, k, where(mask, k[0, 0, :, 0], -math.inf)),
        ),
        "batch 2 time 4",
        "batch 2 source 4",
        "bool[time source]",
    ),
    trial(
        lambda q, k, mask: attention(q, k, k, mask),
        "... time depth",
        "source depth",
        "bool[source]",
    ),
    torch="iso.attention(query, key, value, mask=mask, causal=causal, scale=scale)",
)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
) -> Tensor:
    weights, sees_any = _weights(query, key, mask, causal, scale)
    return _weighted_values(weights, sees_any, value)


def spread(x: Tensor, shape: Dims) -> Tensor:
    """Broadcasts run-time sizes of 1 too. The caller sees to it that they fit."""
    wide = x.run.apply(BROADCAST_TO, [x], {"shape": shape}, TensorType(shape, x.type.dtype))
    wide.narrow = x if x.narrow is None else x.narrow
    return wide


def _with_sizes_of(mask: Tensor, scores: Dims) -> Tensor:
    """Lets each run-time size of a mask be either that of the scores or 1."""
    own = mask.type.shape
    at = group_index(own)
    count = len(own) if at is None else len(own) - at - 1
    scores, shape = expose(scores, back=count), list(own)
    for axis in range(-min(count, len(scores)), 0):
        size, wanted = own[axis], scores[axis]
        if isinstance(size, Size) and not same(size, wanted):
            message = f"the mask has the shape {show(own)}, and the scores {show(scores)}."
            demand((size - 1) * (size - wanted) == 0, f"{message} Make each size equal, or 1.")
            shape[axis] = wanted
    return mask if same_shape(own, tuple(shape)) else spread(mask, tuple(shape))


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale) @ value`.

    `query` is [..., time, depth], and `key` is [..., source, depth]. `scale` is by default `depth
    ** -0.5`. `mask` broadcasts to [..., time, source], from run-time sizes of 1 too: a bool says
    where a query may look, and a float is added to the scores. With `causal`, query i looks at keys
    0 to i. A query that may look nowhere gives 0. `dropout` is applied to the weights.

    >>> run(lambda: ops.attention(np.ones((2, 4)), np.ones((2, 4)), [[1], [3]], causal=True))
    array([[1.], [2.]])
    """
    with errors_of("attention"):
        query, key, value = promoted(query, key, value, kind="float")
        shapes = [expose(x.type.shape, back=2) for x in (query, key, value)]
        message = (
            "the query, key and value have the shapes {}, {} and {}. They should be "
            "[..., time, depth], [..., source, depth] and [..., source, width]."
        ).format(*map(show, shapes))
        if min(map(len, shapes)) < 2:
            raise SpecError(message)
        agree(shapes[0][-1], shapes[1][-1], message)
        source = agree(shapes[1][-2], shapes[2][-2], message)
        if mask is not None:
            mask = as_tensor(mask)
            if mask.dtype == dtypes.INT:
                raise SpecError("the mask holds ints. Make it bool, as in mask == 1.")
            mask = mask if mask.dtype == dtypes.BOOL else narrowed(mask, query)
            scores = (*broadcast(shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], source)
            mask = _with_sizes_of(mask, scores)
            broadcast_to(mask, scores)  # only to check it
            mask = broadcast_to(mask, broadcast(mask.type.shape, (1, source)))
            if mask.narrow is not None:  # each op on it broadcasts, so it need not be filled out
                mask = Tensor(mask.run, mask.type, mask.narrow.value)
        options: dict[str, Any] = {
            "causal": bool(causal),
            "scale": checked_number("scale", scale) if scale else scale,
        }
        if not dropout:
            return _attention(query, key, value, mask, **options)
        weights, sees_any = _weights(query, key, mask, **options)
        return _weighted_values(random.dropout(weights, dropout), sees_any, value)
