"""The base class of generated PyTorch modules."""

from collections.abc import Callable
from typing import Any, Self

import torch
from numpy.typing import NDArray

from isolayer.backends import building
from isolayer.backends.loading import PicklesByRecipe
from isolayer.backends.torch.arrays import from_numpy
from isolayer.spec import dtypes


class Setup(building.Setup):
    backend = "torch"
    has_generator = True

    def convert(self, array: NDArray[Any], dtype: str) -> torch.Tensor:
        return from_numpy(building.rounded(array, dtype)).to(torch.get_default_device())

    def convert_position(self, position: NDArray[Any]) -> torch.Tensor:
        return torch.nn.Buffer(super().convert_position(position), persistent=False)


class Module(PicklesByRecipe, torch.nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._manifest = setup.adopt(self)
        # Follows `.to()`, so that even a layer with no arrays knows its device and dtype.
        self._placement = torch.empty(0, dtype=getattr(torch, self._manifest.dtype))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here. A field that names its dtype keeps it."""
        slots = self._manifest.slots
        fixed = [getattr(self, name) for name in slots if slots[name].dtype != dtypes.FLOAT]
        fixed += [field.grad for field in fixed if field.is_leaf]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and any(tensor is field for field in fixed):
                return tensor.to(converted.device)
            return converted

        self._placement = fn(self._placement)
        return super()._apply(convert if fixed else fn, recurse)


def move(model: Module, device: Any) -> Module:
    return model.to(device=device)
