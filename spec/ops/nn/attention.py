"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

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
from isolayer.spec.ir.sizes import Axes, Extent, Size, same
from isolayer.spec.ops import random, statistical
from isolayer.spec.ops.creation import arange, ones
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import BROADCAST_TO, broadcast_to, reshape
from isolayer.spec.ops.nn.probabilities import softmax
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    checked_number,
    checked_size,
    errors_of,
    everywhere,
    narrowed,
    promoted,
    trial,
)
from isolayer.spec.tensor import Tensor


def _at_least_one(size: Extent) -> Extent:
    return size + 1 // (size + 1)


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """The heads of a group as rows of one matrix, so that `shared` need not be copied."""
    (heads, time, depth), groups = x.shape[-3:], shared.shape[-3]
    return reshape(x, (*x.shape[:-3], groups, heads // _at_least_one(groups) * time, depth))


def _product(x: Tensor, shared: Tensor, grouped: bool) -> Tensor:
    if not grouped or same(shared.shape[-3], 1):
        return x @ shared
    y = _by_group(x, shared) @ shared
    return reshape(y, (*y.shape[:-3], *x.shape[-3:-1], y.shape[-1]))


def _cleared(allowed: Tensor, query: Tensor, shared: list[Tensor], grouped: bool) -> list[Tensor]:
    """Keys or values with zeros for those that no query sees, since 0 times NaN is NaN."""
    # The ones fill out a mask, whose array may be smaller than its type.
    seen = statistical.any(allowed & ones((1, allowed.shape[-1]), bool), -2, keepdims=True)
    if not grouped:
        return [where(seen.mT, x, 0) for x in shared]
    seen = seen & ones(broadcast(seen.type.shape, (query.shape[-3], 1, 1)), bool)
    return [where(statistical.any(_by_group(seen, x), -2)[..., None], x, 0) for x in shared]


def _weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    offset: Tensor | Extent | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The weights; if some may not, which queries attend to at least one key; and the values."""
    allowed: Any = mask
    bias = None
    if mask is not None and mask.dtype != dtypes.BOOL:
        allowed = mask > -math.inf
        bias = where(allowed, mask, 0)
    if causal:
        keys, queries = arange(key.shape[-2]), arange(query.shape[-2])[:, None]
        earlier = keys <= queries if offset is None else keys - queries <= offset
        allowed = earlier if allowed is None else allowed & earlier
    is_plain = mask is None and offset is None
    if not is_plain or (causal and not same(query.shape[-2], key.shape[-2])):
        key, value = _cleared(allowed, query, [key, value], grouped)
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = _product(scaled, key.mT, grouped)
    scores = scores if bias is None else scores + bias
    if is_plain:
        scores = scores if allowed is None else where(allowed, scores, -math.inf)
        return softmax(scores), None, value
    # A row of only -inf would be NaN, in the gradients too.
    sees_any = statistical.any(allowed, -1, keepdims=True)
    return softmax(where(allowed | ~sees_any, scores, -math.inf)), sees_any, value


def _weighted_values(
    weights: Tensor, sees_any: Tensor | None, value: Tensor, grouped: bool
) -> Tensor:
    y = _product(weights, value, grouped)
    return y if sees_any is None else where(sees_any, y, 0)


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
    trial(
        lambda q, k, mask, at: (
            attention(q, k, 2 * k, mask),
            attention(q, k, k, causal=True, offset=1),
            attention(q, k, k[:, :1], causal=True, offset=k.shape[-2] - q.shape[-2]),
            attention(q, k, k, causal=True, offset=at[0]),
            attention(q, k, k, mask, causal=True, offset=at),
        ),
        "batch 4 time 3",
        "batch 2 source 3",
        "bool[4 time source]",
        "int[batch]",
    ),
    **everywhere(
        "iso.attention(query, key, value, mask=mask, causal=causal, scale=scale, offset=offset, "
        "grouped=grouped)"
    ),
)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    offset: Tensor | Extent | None,
    *,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """A tensor of offsets has no axes, or broadcasts to the scores and ends in three of size 1."""
    weights, sees_any, value = _weights(query, key, value, mask, offset, causal, scale, grouped)
    return _weighted_values(weights, sees_any, value, grouped)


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


def _heads(shape: Dims) -> Extent | None:
    """None if there is no such axis, or if `...` may hide it."""
    return None if len(shape) < 3 or isinstance(shape[-3], Axes) else shape[-3]


def _is_grouped(query: Dims, key: Dims, value: Dims) -> bool:
    """Whether heads share keys in another way than by broadcasting."""
    counts = [n for n in map(_heads, (key, value)) if n is not None and not same(n, 1)]
    if not counts:
        return False
    heads = _heads(expose(query, back=3))
    if heads is None or same(heads, 1) or all(same(heads, n) for n in counts):
        return False
    groups = agree(
        counts[0],
        counts[-1],
        f"the key has {counts[0]} heads (axis -3), and the value {counts[-1]}. Make them equal.",
    )
    demand(
        heads // _at_least_one(groups) * groups == heads,
        f"the query has {heads} heads (axis -3), which the {groups} of the key and value do not "
        "divide. Give each key head the same number of query heads.",
    )
    return True


def _checked_offset(offset: Any, causal: bool, leading: Dims) -> Tensor | Extent | None:
    """None for 0. `leading` are the axes of the scores up to their heads."""
    if isinstance(offset, Tensor | list | tuple) or np.ndim(offset):
        offset = as_tensor(offset)
        if offset.dtype != dtypes.INT:
            raise SpecError(f"offset is {offset.type}, but must hold ints. Use ops.astype.")
    elif same(offset := checked_size("offset", offset), 0):
        return None
    if not causal:
        raise SpecError("offset moves the causal mask, but there is none. Add causal=True.")
    if not isinstance(offset, Tensor) or not offset.type.shape:
        return offset
    batch = expose(leading, back=1)[:-1]
    try:
        broadcast_to(offset, batch)  # only to check it
    except SpecError:
        raise SpecError(
            f"offset has the shape {show(offset.type.shape)}. Give one number, or one for each "
            f"entry of the axes before the heads, which are {show(batch)}."
        ) from None
    return offset[..., None, None, None]


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    offset: Operand = 0,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale) @ value`.

    `query` is [..., time, depth], and `key` is [..., source, depth]. `scale` is by default `depth
    ** -0.5`. `mask` broadcasts to [..., time, source], from run-time sizes of 1 too: a bool says
    where a query may look, and a float is added to the scores. A query that may look nowhere gives
    0. A key and value that no query sees may hold anything. `dropout` is applied to the weights.

    With `causal`, query i looks at keys 0 to `offset + i`. `offset` is an int, a run-time size or
    an int tensor, which may have an entry for each of the axes before the heads. The key and value
    may have fewer heads (axis -3) than the query: each then serves a run of neighbouring heads.

    >>> run(lambda: ops.attention(np.ones((2, 4)), np.ones((2, 4)), [[1], [3]], causal=True))
    array([[1.], [2.]])
    >>> cache = np.array([[1.0], [3.0], [0.0]])  # two of its slots are filled
    >>> run(lambda: ops.attention([[0.0]], cache, cache, causal=True, offset=1))
    array([[2.]])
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
        grouped = _is_grouped(*shapes)
        if grouped:
            key, value = (x[None] if len(x.type.shape) == 2 else x for x in (key, value))
            shapes[1] = (*expose(key.type.shape, back=3)[:-3], 1, *shapes[1][-2:])
        leading = broadcast(shapes[0][:-2], shapes[1][:-2])
        if mask is not None:
            mask = as_tensor(mask)
            if mask.dtype == dtypes.INT:
                raise SpecError("the mask holds ints. Make it bool, as in mask == 1.")
            mask = mask if mask.dtype == dtypes.BOOL else narrowed(mask, query)
            scores = (*leading, shapes[0][-2], source)
            mask = _with_sizes_of(mask, scores)
            broadcast_to(mask, scores)  # only to check it
            mask = broadcast_to(mask, broadcast(mask.type.shape, (1, source)))
            if mask.narrow is not None:  # each op on it broadcasts, so it need not be filled out
                mask = Tensor(mask.run, mask.type, mask.narrow.value)
        shift = _checked_offset(offset, causal, leading)
        options: dict[str, Any] = {
            "causal": bool(causal),
            "scale": checked_number("scale", scale) if scale else scale,
            "grouped": grouped,
        }
        if not dropout:
            return _attention(query, key, value, mask, shift, **options)
        weights, sees_any, value = _weights(query, key, value, mask, shift, **options)
        return _weighted_values(random.dropout(weights, dropout), sees_any, value, grouped)
