"""Keeps autocast away from an op whose dtype the spec names."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from isolayer.backends.torch.fences import is_compiling_to_run
from isolayer.backends.torch.private import is_transforming


def is_autocast(device: str) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device)


def without_autocast(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    device = tensors[0].device.type
    if not is_autocast(device):
        return function(*args, **kwargs)
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    floats = {k: x for k, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    # They have one dtype, unless autocast has widened the result of an op such as `exp`.
    dtype = functools.reduce(_narrower, [x.dtype for x in floats.values()], torch.float64)

    def run(*operands: torch.Tensor) -> torch.Tensor:
        filled = {**given, **{k: x.to(dtype) for k, x in zip(floats, operands, strict=True)}}
        keywords = {name: filled[name] for name in kwargs}
        with torch.autocast(device, enabled=False):
            return function(*[filled[at] for at in range(len(args))], **keywords)

    if is_compiling_to_run() and not is_transforming():
        # torch.compile refuses one tensor as two inputs.
        return _BothPasses.apply(run, *(x.view_as(x) for x in floats.values()))
    return run(*floats.values())


def _narrower(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a.itemsize <= b.itemsize else b


class _BothPasses(torch.autograd.Function):
    """`torch.compile` traces the whole backward pass under the caller's autocast."""

    @staticmethod
    def forward(ctx: Any, run: Any, *operands: torch.Tensor) -> torch.Tensor:
        ctx.run = run
        ctx.save_for_backward(*operands)
        return run(*operands)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        with torch.autocast(upstream.device.type, enabled=False):
            return None, *torch.func.vjp(ctx.run, *ctx.saved_tensors)[1](upstream)
