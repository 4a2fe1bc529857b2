"""Random numbers: PyTorch's own, or those of a layer's portable stream."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from isolayer.backends.runtime.setup import LoopPosition, RandomLayer
from isolayer.backends.torch.arrays import model_device
from isolayer.backends.torch.transforms import assign_once, snapshot_once
from isolayer.spec.ir import streams

_Layer: TypeAlias = RandomLayer[torch.Tensor | None]
_WORDS = streams.Words()
_CANNOT_REPEAT = (
    'random="portable" cannot repeat a draw, which activation checkpointing asks for. '
    'Use random="native", or keep this layer outside the checkpoint.'
)


def _replica() -> int:
    """Each takes the next run of a draw, as it takes the next rows of a batch."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0


def _next_position(layer: _Layer, stream: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, LoopPosition):
        return stream
    position = snapshot_once(layer, stream, _CANNOT_REPEAT)
    moved = torch.cat([position[:2], _WORDS.wrap(position[2:] + 1)])
    assign_once(layer, stream, moved, _CANNOT_REPEAT)
    return position


def next_key(layer: _Layer) -> torch.Tensor:
    if layer._stream is None:
        return torch.randint(2**24, (2,), device=model_device(layer))
    position = _next_position(layer, layer._stream)
    return _WORDS.draw(position, torch.arange(2, device=position.device))


def stream_at(key: torch.Tensor, count: torch.Tensor) -> LoopPosition:
    return LoopPosition(torch.cat([key, count[None]]))


def uniform(layer: _Layer, shape: Sequence[int]) -> torch.Tensor:
    if layer._stream is None:
        return torch.rand(shape, dtype=torch.float32, device=model_device(layer))
    position, count = _next_position(layer, layer._stream), math.prod(shape)
    indices = _WORDS.wrap(torch.arange(count, device=position.device) + _replica() * count)
    return (_WORDS.draw(position, indices).float() * streams.UNIT).reshape(shape)


def unit(layer: _Layer, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return uniform(layer, shape).to(dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


def normal(layer: _Layer, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if layer._stream is None:
        return torch.randn(shape, dtype=dtype, device=model_device(layer))
    radius, angle = uniform(layer, (2, *shape)).to(torch.promote_types(dtype, torch.float32))
    return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(math.tau * angle)).to(dtype)


def dropout(layer: _Layer, x: torch.Tensor, rate: float) -> torch.Tensor:
    if layer._stream is None:
        return torch.nn.functional.dropout(x, rate)
    return x * (uniform(layer, x.shape) >= streams.on_grid(rate)) / (1 - rate)
