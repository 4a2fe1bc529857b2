"""How PyTorch's gradients come, and how they get lost."""

from collections.abc import Mapping
from typing import Any

import torch

from isolayer.backends.live.gradient_report import in_order
from isolayer.backends.runtime.models import Place

WANTED = "a dict by path, one for each of model.parameters(), or nothing, to read each .grad"


def by_path(
    model: torch.nn.Module, trainables: Mapping[str, Place], grads: object
) -> dict[str, Any] | None:
    if grads is None:
        return {path: place.array.grad for path, place in trainables.items()}
    return in_order(trainables, list(model.parameters()), grads)


def cause(array: torch.Tensor, kind: str, is_total: bool, usual: str) -> str:
    if not array.requires_grad:
        return "it is frozen: its requires_grad is False"
    cut = "under torch.no_grad(), or its result went through .detach(), .item() or NumPy"
    if kind == "missing" and is_total:
        return f"the model ran {cut}; or backward() has not run since zero_grad()"
    if kind == "missing":
        return f"its layer ran {cut}; or {usual}"
    return f"zero_grad() came after backward(); or {usual}" if is_total else usual
