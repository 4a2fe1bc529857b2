"""Views between CPU tensors and NumPy arrays. PyTorch itself has none for bfloat16."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from isolayer.backends.runtime.setup import rounded


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def sharded_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """Every process has all of `whole`, so each only keeps its own part."""
    if not is_sharded(like) or is_sharded(whole):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach()
    tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).cpu()  # type: ignore[attr-defined]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.numpy()


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def converted(array: NDArray[Any], dtype: str) -> torch.Tensor:
    """A copy. NumPy alone has no bfloat16, and ml_dtypes too rounds to it through float32."""
    if dtype == "bfloat16":
        return from_numpy(rounded(array, "float32")).bfloat16()
    return from_numpy(rounded(array, dtype))


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def mapped_first(tensors: Sequence[Any], axes: Sequence[int | None], size: int) -> list[Any]:
    """For a vmap rule: each tensor with the mapped axis in front, even if it had none."""
    pairs = zip(tensors, axes, strict=False)
    return [x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]
