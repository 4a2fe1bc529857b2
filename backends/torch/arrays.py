"""Tensors to and from NumPy, and the checks on a generated PyTorch method's arguments."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isolayer.backends.runtime import arguments
from isolayer.backends.runtime.arguments import plainly_fits
from isolayer.backends.runtime.edits import check_containers, descendants_float, find
from isolayer.backends.runtime.setup import Model, dtype_name, rounded
from isolayer.backends.torch import private
from isolayer.spec.ir.entries import Entries
from isolayer.spec.ir.values import Array


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def sharded_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """Every process has all of `whole`, so each only keeps its own part."""
    if not is_sharded(like) or is_sharded(whole):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).cpu()  # type: ignore[attr-defined]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.numpy()


def from_numpy(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def converted(array: Array, dtype: str) -> torch.Tensor:
    """A copy. NumPy alone has no bfloat16, and ml_dtypes too rounds to it through float32."""
    if dtype == "bfloat16":
        return from_numpy(rounded(array, "float32")).bfloat16()
    return from_numpy(rounded(array, dtype))


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def mapped_first(
    tensors: Sequence[torch.Tensor], axes: Sequence[int | None], size: int
) -> list[torch.Tensor]:
    """For a vmap rule: each tensor with the mapped axis in front, even if it had none."""
    pairs = zip(tensors, axes, strict=False)
    return [x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]


def is_autocast(device: str) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device)


def _find(layer: Model, path: str) -> Any:
    found = None if layer._manifest.path_names else private.submodule(layer, path)
    return find(layer, path) if found is None else found  # a functional call gives it plain lists


def model_dtype(layer: Any) -> torch.dtype:
    return layer._placement.dtype


def dtype_of(layer: Model, owner: str, name: str) -> torch.dtype:
    """The model's float, by a descendant's field if that is still there."""
    found = descendants_float(_find(layer, owner), name)
    return model_dtype(layer) if found is None else found


def model_device(layer: Any) -> torch.device:
    return next(itertools.chain(layer.parameters(), layer.buffers(), [layer._placement])).device


def accept(
    layer: Model,
    name: str,
    x: object,
    shape: Entries,
    dtype: object,
    sizes: dict[str, Any] | None = None,
) -> torch.Tensor:
    """Checks a tensor, or converts an array. `dtype` is PyTorch's, or int, bool or any float."""
    if layer._manifest.containers:
        check_containers(layer, _find)
    if not isinstance(x, Tensor):
        array = arguments.foreign_array(layer, name, x, dtype)
        wanted = dtype_name(model_dtype(layer) if dtype is float else dtype)
        x = converted(array, wanted).to(model_device(layer))
    elif x.dtype is not dtype and not (dtype is float and x.is_floating_point()):
        x = _in_dtype(layer, name, x, dtype)
    # This runs in every method, so the usual case saves even the call of `check_shape`.
    if sizes is not None or not plainly_fits(x.shape, shape):
        arguments.check_shape(layer, name, x.shape, shape, sizes)
    return x


def _in_dtype(layer: Model, name: str, x: torch.Tensor, dtype: object) -> torch.Tensor:
    if dtype is bool:
        fits = x.dtype == torch.bool
    elif dtype is int:
        fits = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    else:
        fits = x.is_floating_point() and is_autocast(x.device.type)
    if not fits:
        arguments.refuse_dtype(layer, name, x.dtype, dtype)
    if dtype is int and x.dtype == torch.uint64:
        return _unwrapped(layer, name, x.long())
    return x.long() if dtype is int else x


def _unwrapped(layer: Model, name: str, x: torch.Tensor) -> torch.Tensor:
    """Refuses what has become negative on its way from uint64."""
    fits, problem = (x >= 0).all(), arguments.too_large(name, "int64")
    if torch.compiler.is_compiling() or x.is_meta:
        private.assert_later(fits, problem)
    elif not private.holds_in_every_batch(fits):
        arguments.refuse(layer, problem)
    return x


def accept_float(layer: Model, name: str, number: Any, dtype: Any) -> torch.Tensor:
    if layer._manifest.containers:
        check_containers(layer, _find)
    dtype, device = model_dtype(layer) if dtype is float else dtype, model_device(layer)
    if isinstance(number, (float, torch.SymFloat, torch.SymInt)) or type(number) is int:
        # `torch.full` and `torch.tensor` would make `torch.compile` start again for each value.
        return torch.ones((), dtype=dtype, device=device) * number  # type: ignore[operator, return-value]
    if not isinstance(number, Tensor) and torch.compiler.is_compiling():
        number = torch.as_tensor(number)  # NumPy's, which has no values here
    arguments.check_number(layer, name, number)
    if not isinstance(number, Tensor):
        number = converted(arguments.foreign_array(layer, name, number, float), dtype_name(dtype))
    return number.to(device if number.is_cpu else number.device, dtype)


def accept_size(layer: Model, name: str, size: object) -> int:
    check_containers(layer, _find)
    return size if isinstance(size, torch.SymInt) else arguments.check_size(layer, name, size)  # type: ignore[return-value]
