"""Arguments of a generated PyTorch method."""

import itertools
from typing import Any

import torch
from torch import Tensor

from isolayer.backends.runtime import arguments
from isolayer.backends.runtime.arguments import plainly_fits
from isolayer.backends.runtime.edits import check_containers, descendants_float, find
from isolayer.backends.runtime.setup import dtype_name
from isolayer.backends.torch import private
from isolayer.backends.torch.arrays import converted
from isolayer.backends.torch.autocast import is_autocast
from isolayer.spec.ir.entries import Entries


def _find(layer: Any, path: str) -> Any:
    found = private.submodule(layer, path)
    return find(layer, path) if found is None else found  # a wrapper lends it plain lists


def model_dtype(layer: Any) -> torch.dtype:
    return layer._placement.dtype


def dtype_of(layer: Any, owner: str, name: str) -> torch.dtype:
    """The model's float, by a descendant's field if that is still there."""
    found = descendants_float(_find(layer, owner), name)
    return model_dtype(layer) if found is None else found


def model_device(layer: Any) -> torch.device:
    return next(itertools.chain(layer.parameters(), layer.buffers(), [layer._placement])).device


def accept(
    layer: Any, name: str, x: Any, shape: Entries, dtype: Any, sizes: dict[str, Any] | None = None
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


def _in_dtype(layer: Any, name: str, x: torch.Tensor, dtype: Any) -> torch.Tensor:
    if dtype is bool:
        fits = x.dtype == torch.bool
    elif dtype is int:
        fits = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    else:
        fits = x.is_floating_point() and is_autocast(x.device.type)
    if not fits:
        arguments.refuse_dtype(layer, name, x.dtype, dtype)
    return x.long() if dtype is int else x


def accept_size(layer: Any, name: str, size: Any) -> int:
    check_containers(layer, _find)
    return size if isinstance(size, torch.SymInt) else arguments.check_size(layer, name, size)  # type: ignore[return-value]
