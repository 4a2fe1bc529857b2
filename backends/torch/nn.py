"""Convolution, pooling and normalisation in PyTorch.

Images are channels-last, which to PyTorch are `channels_last` views.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.torch.functions import wide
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
    x = _padded(x, cells, 0)
    follows_kernel = _is_cheaper_to_move(x, kernel)
    x = x.contiguous() if follows_kernel else x
    y = _CONV[count - 1](x, kernel, bias, stride, own, dilation, groups).movedim(1, -1)
    return y.contiguous() if follows_kernel else y


def _is_cheaper_to_move(x: torch.Tensor, kernel: torch.Tensor) -> bool:
    """PyTorch would copy a kernel in its own layout, as an import has, to that of the images."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return False
    is_own = kernel.ndim == 4 and kernel.is_contiguous() and kernel.shape[2:] != (1, 1)
    return is_own and kernel.numel() > 2 * x.numel()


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


def _is_one(size: Any) -> bool:
    if torch.compiler.is_compiling():  # a size that may change must get no guard
        return torch.fx.experimental.symbolic_shapes.statically_known_true(size == 1)
    return size == 1


def _as_batch(x: torch.Tensor) -> torch.Tensor:
    """Channels first, or else rows of channels."""
    # Only images and volumes stay channels-last. With other axes, the compiler would expect
    # strides that the kernel does not give. The stride of an axis of size 1 can make the CPU's
    # backward pass take one layout for the other, and give wrong gradients.
    if x.ndim == 2 or (x.ndim in (4, 5) and not (x.is_cpu and any(map(_is_one, x.shape[:-1])))):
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
