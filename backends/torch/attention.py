"""PyTorch's fused attention, with the derivatives that its kernels lack."""

import functools
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from isolayer.backends.torch.private import is_transforming


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    if mask is None and query.is_cpu and _is_short(key.shape[-2]):
        mask = torch.ones((1, key.shape[-2]), dtype=torch.bool, device=query.device)
    if causal and mask is not None:  # PyTorch takes only one of the two
        shape = query.shape[-2], key.shape[-2]
        earlier = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
        causal, mask = False, torch.where(earlier, mask, mask.is_floating_point() and -math.inf)
    if scale is not None and scale <= 0:  # the fused kernel scales the -inf of a causal mask too
        query, scale = query * scale, 1.0
    attend = functools.partial(scaled_dot_product_attention, is_causal=causal, scale=scale)
    if torch.compiler.is_compiling():
        y = attend(query, key, value, mask)
        is_long = torch.fx.experimental.symbolic_shapes.statically_known_true(key.shape[-2] >= 16)
        return _with_nan_rows(y, query, key) if mask is None and query.is_cpu and not is_long else y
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


def _with_nan_rows(y: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """For a length that may be short or long, where a mask could take too much memory.

    Every query sees the first key, so a row of only NaN scores has a NaN there or in its query.
    """
    is_nan = query.isnan().any(-1, keepdim=True) | key[..., :1, :].isnan().any(-1, keepdim=True)
    return y.masked_fill(is_nan, math.nan)


class _SecondOrder(torch.autograd.Function):
    """Leaves the gradient to the fused kernel, unless that gradient is to be differentiated."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, attend: Any, *operands: Any) -> torch.Tensor:
        ctx.attend = attend
        ctx.save_for_backward(*operands)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return upstream, *[None] * 5
        # Views, since one tensor may be several of the operands. Autocast may have mixed dtypes.
        operands = [
            x.to(upstream.dtype).view_as(x) if x is not None and x.is_floating_point() else x
            for x in ctx.saved_tensors
        ]
        with sdpa_kernel(SDPBackend.MATH):
            y = ctx.attend(*operands)
        needed = ctx.needs_input_grad[2:]
        wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(y, wanted, upstream, create_graph=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
