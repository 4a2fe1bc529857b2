"""A functional call in PyTorch: a generated class's method, on arrays that a wrapper holds."""

from collections.abc import Sequence
from typing import Any

import torch

from isolayer.backends.runtime.models import modules
from isolayer.backends.runtime.setup import Manifest, Model
from isolayer.backends.torch.private import has_been_written


def module_with(cls: type, manifest: Manifest, members: dict[str, Any]) -> Model:
    module: Any = object.__new__(cls)
    torch.nn.Module.__init__(module)
    masks = {slot.mask for slot in manifest.slots.values()}
    for name, slot in manifest.slots.items():
        # It would assign in place, even where the wrapper is only asking for shapes.
        if slot.role in ("buffer", "stream") and name not in masks and not slot.is_frozen:
            members[name] = members[name].detach().clone()
    device = next((x.device for x in members.values() if isinstance(x, torch.Tensor)), None)
    placement = torch.empty(0, dtype=getattr(torch, manifest.dtype), device=device)
    vars(module).update(members, _manifest=manifest, _placement=placement)
    return module


def call(
    model: Model,
    method: str,
    modes: dict[str, bool],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    for path, module in modules(model).items():
        vars(module)["training"] = modes[path]
    return getattr(model, method)(*args, **kwargs)


def was_assigned(before: torch.Tensor, after: torch.Tensor) -> bool:
    return not isinstance(after, torch.nn.Parameter) and has_been_written(after)
