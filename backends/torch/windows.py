"""Convolution and pooling of channels-last images. To PyTorch those are `channels_last` views."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.torch.fences import gathered_from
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
