"""Attention in PyTorch, through `scaled_dot_product_attention`.

On a CPU its fused kernel takes only some shapes, and an offset only as a mask of every score. Long
inputs that it would so hold whole go a block of queries at a time, in an op of their own.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from isolayer.backends.runtime.attention import is_large_cache, is_long, rows_at_once
from isolayer.backends.torch.arrays import is_autocast
from isolayer.backends.torch.private import (
    current_dispatch_mode,
    is_batched_gradient,
    is_transforming,
    with_autograd,
)
from isolayer.backends.torch.transforms import OP_LIBRARY, is_exporting


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    offset: Any = None,
    grouped: bool = False,
) -> torch.Tensor:
    if mask is not None and mask.ndim < 2:
        mask = mask.reshape(1, -1)
    is_traced = is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    if not query.is_cpu or is_transforming() or is_traced:
        return _whole(query, key, value, mask, causal, scale, offset, grouped)
    if torch.compiler.is_compiling():
        # Only an op can read the offset. A length that may change gets no needless guard.
        if offset is not None and _holds(is_large_cache(key.shape[-2])):
            return _in_blocks(query, key, value, mask, causal, scale, offset)
        if _is_fused(query, key, value, mask) and _mask_is_free(mask, causal, offset):
            key, value = _cleared(query, key, value, mask, causal, grouped=True)
            return _fused_call(query, key, value, mask, causal, scale, grouped=True)
    elif type(offset) in (int, torch.Tensor):  # a fake tensor has no value
        key, value, mask, causal, offset = _filled(query.shape[-2], key, value, mask, offset)
        grouped = grouped or (query.ndim == key.ndim == 4 and key.shape[1] == 1)
    if _holds(is_long(query.shape[-2], key.shape[-2])):
        return _in_blocks(query, key, value, mask, causal, scale, offset)
    return _whole(query, key, value, mask, causal, scale, offset, grouped)


def _holds(condition: Any) -> bool:
    """False for sizes that a compiler cannot know."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)


def _filled(
    time: int, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, offset: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, bool, Any]:
    """Views without the keys that no query sees, and the `causal` and `offset` that are left."""
    is_shared = isinstance(offset, int) or offset.numel() == 1
    reach = int(offset) if is_shared else max(offset.flatten().tolist(), default=0)
    end = min(max(reach + time, 1), key.shape[-2])
    key, value = key.narrow(-2, 0, end), value.narrow(-2, 0, end)
    mask = None if mask is None else mask[..., :end]
    if not is_shared:
        return key, value, mask, True, offset
    if reach >= end - 1:
        return key, value, mask, False, None
    return key, value, mask, True, reach or None


def _is_fused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    """Whether the CPU's fused kernel takes these as they are."""
    return (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and query.shape[1] >= key.shape[1]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or (mask.ndim != 3 and not mask.requires_grad))
    )


def _mask_is_free(mask: torch.Tensor | None, causal: bool, offset: Any) -> bool:
    """Whether the kernel needs no new mask with a row for each query."""
    if mask is None:
        return offset is None
    return not causal and (mask.shape[-2] == 1 or mask.is_floating_point())


def _as_batch(x: torch.Tensor, batch: Sequence[int], heads: int | None = None) -> torch.Tensor:
    """With the four axes that the fused kernel takes."""
    x = x[None] if x.ndim == 2 else x
    if heads is None and math.prod(x.shape[:-3]) == 1:  # a mask may broadcast
        return x.reshape(1, *x.shape[-3:])
    rest = (x.shape[-3] if heads is None else heads, *x.shape[-2:])
    return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _as_batches(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, offset: Any
) -> tuple[tuple[int, ...], list[Any]]:
    """The result's shape, and the operands with four axes."""
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    heads, key_heads, value_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (query, key, value))
    groups = value_heads if key_heads == 1 else key_heads
    heads = groups if heads == 1 else heads
    if heads == 0:  # PyTorch would divide by that
        key, value = (x[..., :0, :, :] if x.ndim > 2 else x for x in (key, value))
        groups = 0
    has_heads = max(query.ndim, key.ndim, value.ndim) > 2
    shape = (*batch, *([heads] if has_heads else []), query.shape[-2], value.shape[-1])
    tensors = [_as_batch(query, batch, heads), *(_as_batch(x, batch, groups) for x in (key, value))]
    for x in (mask, offset):
        tensors.append(_as_batch(x, batch) if isinstance(x, torch.Tensor) and x.ndim else x)
    return shape, tensors


def _whole(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    offset: Any,
    grouped: bool,
) -> torch.Tensor:
    if offset is not None or (causal and mask is not None):  # PyTorch takes a mask or `causal`
        causal, mask = False, _with_causal(mask, query, key, offset)
    if not _may_hide_keys(query, key, mask, causal):
        return _by_heads(query, key, value, mask, causal, scale, grouped)
    if _can_read(query):  # to look for a spoiled entry takes much less time than a copy
        y = _by_heads(query, key, value, mask, causal, scale, grouped)
        if all(map(_is_moderate, (key, value) if y.requires_grad else (y,))):
            return y
    key, value = _cleared(query, key, value, mask, causal, grouped)
    return _by_heads(query, key, value, mask, causal, scale, grouped)


def _may_hide_keys(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, causal: bool
) -> bool:
    """Whether there may be a key that no query sees. A length that may change gets no guard."""
    if mask is not None or not causal:
        return mask is not None
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    is_covered = key.shape[-2] <= query.shape[-2]
    if torch.compiler.is_compiling() or not isinstance(is_covered, bool):
        return not torch.fx.experimental.symbolic_shapes.statically_known_true(is_covered)
    return not is_covered


def _can_read(x: torch.Tensor) -> bool:
    """With no wait for a device, and no value that a trace would keep."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    is_plain = type(x) is torch.Tensor and x.is_cpu
    return is_plain and not is_transforming() and current_dispatch_mode() is None


def _is_moderate(x: torch.Tensor) -> bool:
    """Finite, and too small for a product of two entries to overflow."""
    dtype = torch.float32 if x.dtype == torch.float16 else None
    return math.isfinite(torch.linalg.vector_norm(x.detach(), dtype=dtype))


def _cleared(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    grouped: bool,
) -> list[torch.Tensor]:
    """Keys and values with zeros for those that no query sees, since 0 times NaN is NaN."""
    if not _may_hide_keys(query, key, mask, causal):
        return [key, value]
    if mask is None:
        seen = torch.arange(key.shape[-2], device=key.device) < query.shape[-2]
    else:
        seen = (mask > -math.inf if mask.is_floating_point() else mask).any(-2)

    def cleared(x: torch.Tensor) -> torch.Tensor:
        if not (grouped and seen.ndim > 1 and x.shape[-3] > 0):
            return torch.where(seen[..., None], x, 0)
        by_head = seen.expand(*seen.shape[:-2], query.shape[-3], seen.shape[-1])
        by_group = by_head.unflatten(-2, (x.shape[-3], query.shape[-3] // x.shape[-3]))
        return torch.where(by_group.any(-2)[..., None], x, 0)

    return [cleared(key), cleared(value)]


def _by_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> torch.Tensor:
    if not grouped:
        return _fused_call(query, key, value, mask, causal, scale)
    is_usual = query.ndim == key.ndim == 4 and key.shape[:2] == value.shape[:2]
    if not (is_usual and query.shape[0] == key.shape[0] and query.shape[1] > 0):
        shape, (query, key, value, mask, _) = _as_batches(query, key, value, mask, None)
        return _fused_call(query, key, value, mask, causal, scale, grouped).reshape(shape)
    if mask is None and not causal and not torch.compiler.is_compiling():
        # With a group's heads as rows of one matrix, a step of decoding reads each key once.
        batch, heads, time, depth = query.shape
        if time == 1:
            rows = query.reshape(batch, key.shape[1], heads // key.shape[1], depth)
            y = _fused_call(rows, key, value, None, False, scale)
            return y.reshape(batch, heads, 1, value.shape[-1])
    return _fused_call(query, key, value, mask, causal, scale, grouped)


def _with_causal(
    mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, offset: Any
) -> torch.Tensor:
    time, source, device = query.shape[-2], key.shape[-2], query.device
    if offset is None:
        earlier = torch.ones((time, source), dtype=torch.bool, device=device).tril()
    else:
        reach = offset.clamp(max=source) if isinstance(offset, torch.Tensor) else offset
        last = torch.arange(time, device=device)[:, None] + reach
        earlier = torch.arange(source, device=device) <= last
    if mask is None:
        return earlier
    return torch.where(earlier, mask, -math.inf) if mask.is_floating_point() else earlier & mask


def _fused_call(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool = False,
) -> torch.Tensor:
    if mask is not None:  # the fused kernels broadcast only its other axes
        mask = mask.expand(*mask.shape[:-1], key.shape[-2])
    elif query.is_cpu and _is_short(key.shape[-2]):
        mask = torch.ones((1, key.shape[-2]), dtype=torch.bool, device=query.device)
        if causal:
            causal, mask = False, _with_causal(None, query, key, None)
    if scale is not None and scale <= 0:  # the fused kernel scales the -inf of a causal mask too
        query, scale = query * scale, 1.0
    grouped = grouped and bool(query.shape[-3] != key.shape[-3])
    attend = functools.partial(
        scaled_dot_product_attention, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    if torch.compiler.is_compiling():
        y = attend(query, key, value, mask)
        has_many = torch.fx.experimental.symbolic_shapes.statically_known_true(key.shape[-2] >= 16)
        may_be_short = mask is None and query.is_cpu and not has_many
        return _with_nan_rows(y, query, key, grouped) if may_be_short else y
    if is_transforming():
        with sdpa_kernel(SDPBackend.MATH):
            return attend(query, key, value, mask)
    y = attend(query, key, value, mask)
    return _SecondOrder.apply(y, attend, query, key, value, mask) if y.requires_grad else y


def _is_short(keys: Any) -> bool:
    """With no mask and fewer keys than a SIMD register holds, a row of NaN scores gives 0."""
    if torch.compiler.is_compiling():  # a size that may change must get no guard
        return torch.fx.experimental.symbolic_shapes.statically_known_true(keys < 16)
    return keys < 16


def _with_nan_rows(
    y: torch.Tensor, query: torch.Tensor, key: torch.Tensor, grouped: bool
) -> torch.Tensor:
    """For a length that may be short or long, where a mask could take too much memory.

    Every query sees the first key, so a row of only NaN scores has a NaN there or in its query.
    """
    in_key = key[..., :1, :].isnan().any(-1, keepdim=True)
    if grouped:
        in_key = in_key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    return y.masked_fill(query.isnan().any(-1, keepdim=True) | in_key, math.nan)


class _SecondOrder(torch.autograd.Function):
    """Leaves the gradient to the fused kernel, unless that gradient is to be differentiated."""

    @staticmethod
    def forward(
        ctx: Any, y: torch.Tensor, attend: Callable[..., torch.Tensor], *operands: torch.Tensor
    ) -> torch.Tensor:
        ctx.attend = attend
        ctx.save_for_backward(*operands)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return cotangent, *[None] * 5
        # Views, since one tensor may be several of the operands. Autocast may have mixed dtypes.
        operands = [
            x.to(cotangent.dtype).view_as(x) if x is not None and x.is_floating_point() else x
            for x in ctx.saved_tensors
        ]
        with sdpa_kernel(SDPBackend.MATH):
            y = ctx.attend(*operands)
        needed = ctx.needs_input_grad[2:]
        wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(y, wanted, cotangent, create_graph=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def _in_blocks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    offset: Any,
) -> torch.Tensor:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    shape, (query, key, value, mask, offset) = _as_batches(query, key, value, mask, offset)
    if _is_fused(query, key, value, mask) and (
        _mask_is_free(mask, causal, offset)
        or (offset is None and _holds(query.shape[-2] <= rows_at_once(key.shape[-2], True)))
    ):
        return _whole(query, key, value, mask, causal, scale, offset, True).reshape(shape)
    if is_autocast("cpu") and query.dtype != torch.float64:  # which does not see into the op
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    if causal and not isinstance(offset, torch.Tensor):
        offset = torch.full((), 0 if offset is None else offset, dtype=torch.int64, device="cpu")
    return _by_rows(query, key, value, mask, offset, scale).reshape(shape)


def _block(
    query: Any, key: Any, value: Any, mask: Any, offset: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    if is_autocast("cpu"):  # as a backward pass may be, with another dtype
        with torch.autocast("cpu", enabled=False):
            return _block(query, key, value, mask, offset, scale)
    causal = False
    if offset is not None:
        key, value, mask, causal, offset = _filled(query.shape[-2], key, value, mask, offset)
    return _whole(query, key, value, mask, causal, scale, offset, grouped=True)


def _row_blocks(
    tensors: Sequence[Any], offset: torch.Tensor | None
) -> Iterator[tuple[list[Any], torch.Tensor | None]]:
    """For each block, its index in the query, key, value and mask, and its own offset."""
    query, key, _, mask = tensors
    time, source = query.shape[-2], key.shape[-2]
    reach = source if offset is None else max(offset.flatten().tolist(), default=0)
    count = rows_at_once(min(reach + time, source), _is_fused(*tensors))
    for start in range(0, time, count):
        rows, keys = slice(start, start + count), slice(max(min(reach + start + count, source), 1))
        mask_rows = rows if mask is not None and mask.shape[-2] > 1 else slice(None)
        of_keys = (..., keys, slice(None))
        places = [(..., rows, slice(None)), of_keys, of_keys, (..., mask_rows, keys)]
        yield places, None if offset is None else offset.clamp(max=source) + start


def _parts(tensors: Sequence[Any], places: Sequence[Any]) -> list[Any]:
    return [x if x is None else x[at].detach() for x, at in zip(tensors, places, strict=True)]


def _blank_result(query: torch.Tensor, key: Any, value: torch.Tensor, *others: Any) -> torch.Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


@torch.library.custom_op(f"{OP_LIBRARY}::attention_by_rows", mutates_args=())
def _by_rows(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    offset: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    """It is causal if it has an offset."""
    if query.shape[-2] == 1:
        return _block(query, key, value, mask, offset, scale).contiguous()
    tensors, y = (query, key, value, mask), _blank_result(query, key, value)
    for places, own in _row_blocks(tensors, offset):
        query, key, value, mask = _parts(tensors, places)
        y[places[0]] = _block(query, key, value, mask, own, scale)
    return y


@torch.library.custom_op(f"{OP_LIBRARY}::attention_gradients_by_rows", mutates_args=())
def _gradients_by_rows(
    cotangent: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    offset: torch.Tensor | None,
    scale: float | None,
    count: int,
) -> list[torch.Tensor]:
    """Those of the first `count` operands, from each block computed again."""
    tensors: list[Any] = [query, key, value, mask]
    dtype = torch.promote_types(query.dtype, torch.float32)
    totals = [x.new_zeros(x.shape, dtype=dtype) for x in tensors[:count]]
    for places, own in _row_blocks(tensors, offset):
        query, key, value, mask = parts = _parts(tensors, places)
        with with_autograd():
            wanted = [x.requires_grad_() for x in parts[:count]]
            y = _block(query, key, value, mask, own, scale)
            found = torch.autograd.grad(y, wanted, cotangent[places[0]].detach())
        for total, at, gradient in zip(totals, places, found, strict=False):
            total[at].add_(gradient)
        del found, gradient  # before the next block's are made
    return [total.to(x.dtype) for total, x in zip(totals, tensors, strict=False)]


def _blank_gradients(cotangent: torch.Tensor, *operands: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in operands[: operands[-1]]]


def _save_operands(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    *tensors, offset, ctx.scale = inputs
    # The offset may be a buffer that is about to be assigned.
    ctx.save_for_backward(*tensors, None if offset is None else offset.clone())


def _pull_back(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
    *tensors, offset = ctx.saved_tensors
    if not (torch.is_grad_enabled() or is_transforming() or is_batched_gradient(cotangent)):
        count = 4 if ctx.needs_input_grad[3] else 3
        found = _gradients_by_rows(cotangent, *tensors, offset, ctx.scale, count)
        return *found, *[None] * (6 - count)
    is_recorded, needed = torch.is_grad_enabled(), ctx.needs_input_grad[:4]
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        # Views, since one tensor may be several of the operands.
        views: list[Any] = [x if x is None else x.view_as(x) for x in tensors]
        query, key, value, mask = views
        y = _whole(query, key, value, mask, False, ctx.scale, offset, True)
    wanted = [x for x, is_needed in zip(views, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(y, wanted, cotangent, create_graph=is_recorded))
    return *(next(found) if is_needed else None for is_needed in needed), None, None


_by_rows.register_fake(_blank_result)
_gradients_by_rows.register_fake(_blank_gradients)
_by_rows.register_autograd(_pull_back, setup_context=_save_operands)
