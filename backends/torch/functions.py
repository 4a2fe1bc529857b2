"""Ops that take more than one call in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.torch.fences import embedding, fenced, gathered_from

_Optional = torch.Tensor | None


def wide(x: torch.Tensor) -> torch.Tensor:
    """With at least float32's precision."""
    return x.float() if x.itemsize == 2 else x


def widened(function: Callable[..., torch.Tensor], x: torch.Tensor, **options: Any) -> torch.Tensor:
    """Computes with 16-bit floats in float32."""
    return function(wide(x), **options).to(x.dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, x, weight) if x.ndim == 2 else functional.linear(x, weight.T, bias)


def floor_divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Agrees with `%`, where Inductor floors a quotient that has been rounded: 1 // 0.1 is 9."""
    quotient = torch.div(a, b, rounding_mode="floor")
    excess = (quotient - ((a - a % b) / b).round()).detach()
    return quotient - excess.nan_to_num(0, 0, 0)


def add_at(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if x.shape[0] == 1:  # Inductor cannot compile a scatter into one row
        return x + values.sum(0)
    return fenced(x.index_add(0, indices, values))


def maximum_at(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return fenced(x.scatter_reduce(0, indices, values, "amax"))


def take_along_axis(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    return gathered_from(x).gather(axis, indices)


def take(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    axis %= x.ndim
    if axis == 0 and x.ndim == 2:
        return embedding(x, indices)
    rows = gathered_from(x).index_select(axis, indices.flatten())
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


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
    return x[None] if x.ndim == 1 else x.movedim(-1, 1)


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
    return y.movedim(1, -1), mean, var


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
    return y[0] if x.ndim == 1 else y.movedim(1, -1)
