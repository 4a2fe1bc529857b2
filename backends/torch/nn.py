"""Convolution, pooling, attention and normalisation in PyTorch.

Images are channels-last, which to PyTorch are `channels_last` views.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from isolayer.backends.torch.functions import wide
from isolayer.backends.torch.private import is_transforming
from isolayer.backends.torch.transforms import gathered_from, is_compiling_to_run
from isolayer.spec.ir.windows import Padding, Steps, padding_cells, spans

_CONV = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)
_MAX = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)
_MEAN = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)


def _padded(x: torch.Tensor, cells: Sequence[tuple[int, int]], value: float) -> torch.Tensor:
    """Channels first, with the padding."""
    if any(before or after for before, after in cells):
        x = functional.pad(x, [0, 0, *(n for pair in reversed(cells) for n in pair)], value=value)
    return x.movedim(-1, 1)


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = "valid",
    dilation: Steps = 1,
    groups: int = 1,
) -> torch.Tensor:
    count = weight.ndim - 2
    cells = padding_cells(x.shape[1:-1], spans(weight.shape[:-2], dilation), stride, padding)
    own: Any = 0
    if all(isinstance(before, int) and before == after for before, after in cells):
        own, cells = [before for before, _ in cells], []
    kernel = weight.permute(count + 1, count, *range(count))
    y = _CONV[count - 1](_padded(x, cells, 0), kernel, bias, stride, own, dilation, groups)
    return y.movedim(1, -1)


def conv_transpose(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride: Steps = 1,
    dilation: Steps = 1,
    groups: int = 1,
) -> torch.Tensor:
    count = weight.ndim - 2
    by_group = weight.unflatten(-1, (groups, -1))
    kernel = by_group.permute(count + 1, count, count + 2, *range(count)).flatten(0, 1)
    y = _TRANSPOSED[count - 1](x.movedim(-1, 1), kernel, None, stride, 0, 0, groups, dilation)
    return y.movedim(1, -1)


def max_pool(
    x: torch.Tensor, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> torch.Tensor:
    x = _padded(x, padding_cells(x.shape[1:-1], window, stride, padding), -math.inf)
    x = gathered_from(x) if x.is_cpu else x  # only the CPU's scheduler forgets the order
    return _MAX[len(window) - 1](x, window, stride).movedim(1, -1)


def avg_pool(
    x: torch.Tensor, window: tuple[int, ...], *, stride: Steps = 1, padding: Padding = "valid"
) -> torch.Tensor:
    x = _padded(x, padding_cells(x.shape[1:-1], window, stride, padding), 0)
    wide = x.float() if len(window) == 3 and x.itemsize == 2 else x  # the CPU has no such kernel
    return _MEAN[len(window) - 1](wide, window, stride).to(x.dtype).movedim(1, -1)


def resize(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    if not is_compiling_to_run():
        mode = ("linear", "bilinear", "trilinear")[len(sizes) - 1]
        return functional.interpolate(x.movedim(-1, 1), sizes, mode=mode).movedim(1, -1)
    # The compiler's own formula subtracts neighbours, which makes NaN of an infinity.
    for axis in range(len(sizes), 0, -1):
        old, new = x.shape[axis], sizes[axis - 1]
        centres = ((2 * torch.arange(new, device=x.device) + 1) * old - new).clamp(min=0)
        first, share = centres // (2 * new), (centres % (2 * new)).to(x.dtype) / (2 * new)
        share, source = share[(..., *[None] * (x.ndim - 1 - axis))], gathered_from(x)
        left, right = (
            source.index_select(axis, at.clamp(max=old - 1)) for at in (first, first + 1)
        )
        x = left * (1 - share) + right * share
    return x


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
    if offset is not None:
        time, is_eager = query.shape[-2], not (torch.compiler.is_compiling() or is_transforming())
        if is_eager and query.is_cpu and not getattr(offset, "ndim", 0):
            offset = int(offset)
            filled = max(offset + time, 1)
            key, value = key[..., :filled, :], value[..., :filled, :]
            mask = None if mask is None else mask[..., :filled]
        keys = torch.arange(key.shape[-2], device=query.device)
        earlier = keys - torch.arange(time, device=query.device)[:, None] <= offset
        if mask is not None:
            earlier = torch.where(earlier, mask, -math.inf if mask.is_floating_point() else False)
        causal, mask = False, earlier
    if grouped:
        key, value = (
            x.repeat_interleave(query.shape[-3] // max(x.shape[-3], 1), -3) for x in (key, value)
        )
    if mask is not None:  # the fused kernels broadcast only its other axes
        mask = mask.expand(*mask.shape[:-1], key.shape[-2])
    if mask is None and query.is_cpu and _is_short(key.shape[-2]):
        mask = torch.ones((1, key.shape[-2]), dtype=torch.bool, device=query.device)
    if causal and mask is not None:  # PyTorch takes only one of the two
        shape = query.shape[-2], key.shape[-2]
        earlier = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
        hidden = -math.inf if mask.is_floating_point() else False
        causal, mask = False, torch.where(earlier, mask, hidden)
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


_Optional = torch.Tensor | None


def _alike(x: torch.Tensor, *parameters: _Optional) -> Sequence[Any]:
    """A norm takes parameters that all have x's dtype, or all float32. Autocast may mix them."""
    for parameter in parameters:
        if parameter is not None and parameter.dtype is not x.dtype:
            return [None if each is None else wide(each) for each in parameters]
    return parameters


def layer_norm(
    x: torch.Tensor, shape: Sequence[int], scale: _Optional, shift: _Optional, eps: float
) -> torch.Tensor:
    scale, shift = _alike(x, scale, shift)
    return torch.layer_norm(x, shape, scale, shift, eps)


def group_norm(
    x: torch.Tensor, groups: int, scale: _Optional, shift: _Optional, eps: float
) -> torch.Tensor:
    # A 16-bit kernel keeps its mean in 16 bits for the gradient. The channels-last one takes its
    # variance in one pass, and with three axes no strides can be read as that layout.
    cells = wide(x).reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]).mT.contiguous()
    scale, shift = (None if p is None else p.to(cells.dtype) for p in (scale, shift))
    return torch.group_norm(cells, groups, scale, shift, eps).mT.reshape(x.shape).to(x.dtype)


def _dense(*parameters: _Optional) -> Sequence[Any]:
    """Batch norm's backward pass ignores their strides, and would read past a broadcast one."""
    return [None if each is None else each.contiguous() for each in parameters]


def _as_batch(x: torch.Tensor) -> torch.Tensor:
    """Channels first, or else rows of channels."""
    # Only images and volumes stay channels-last. With other axes, the compiler would expect
    # strides that the kernel does not give.
    if x.ndim in (2, 4, 5):
        return x.movedim(-1, 1)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _shaped_like(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return y.movedim(1, -1) if y.ndim == x.ndim else y.reshape(x.shape)


def batch_norm(
    x: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    scale: _Optional,
    shift: _Optional,
    momentum: float,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    mean, var, scale, shift = _dense(*_alike(x, mean, var, scale, shift))
    mean, var = mean.detach().clone(), var.detach().clone()  # PyTorch updates them in place
    y = functional.batch_norm(_as_batch(x), mean, var, scale, shift, True, momentum, eps)
    return _shaped_like(y, x), mean, var


def standardize(
    x: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    scale: _Optional,
    shift: _Optional,
    eps: float,
) -> torch.Tensor:
    mean, var, scale, shift = _dense(*_alike(x, mean, var, scale, shift))
    y = functional.batch_norm(_as_batch(x), mean.detach(), var.detach(), scale, shift, eps=eps)
    return _shaped_like(y, x)
