"""Writes and casts the arrays of PyTorch models."""

import torch

from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.storage import Blocks, gathered
from isolayer.backends.torch.arrays import from_numpy, is_sharded, sharded_like
from isolayer.backends.torch.module import Module


def obstacle(place: Place, writing: bool) -> str | None:
    if torch.nn.parameter.is_lazy(place.array):
        return "is in a lazy module, and has no shape yet. Call the model once first."
    if place.array.is_meta:
        fix = ' Call model.to_empty(device="cpu") first.' if writing else ""
        return f"is on the meta device, which holds no values.{fix}"
    is_computed = place.slot.role == "trainable" and not isinstance(place.array, torch.nn.Parameter)
    if writing and is_computed:
        return "is computed from other tensors. Load before you prune or parametrize it."
    return None


def write(place: Place, blocks: Blocks) -> None:
    with torch.inference_mode(place.array.is_inference()):
        values = place.array.detach()
        if is_sharded(values):
            values.copy_(sharded_like(from_numpy(gathered(blocks, values)), values))
            return
        for rows, block in blocks:
            values[rows].copy_(from_numpy(block))


def cast(model: Module, dtype: str) -> Module:
    return model.to(getattr(torch, dtype))
