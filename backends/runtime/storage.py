"""How `load` and `cast` change a model's arrays: what each backend provides, and shared parts."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import Place, inventory, manifest_of
from isolayer.backends.runtime.setup import dtype_name
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.memory import aligned_empty
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

_Model = TypeVar("_Model")
Rows: TypeAlias = slice | EllipsisType  # a run of the first axis, or everything
Part: TypeAlias = Rows | tuple[slice, Rows]  # or a run of a matrix's columns
Blocks: TypeAlias = Iterable[tuple[Part, Array]]

BLOCK_ENTRIES = 2**18


class Storage(Protocol):
    """A backend's `storage` module. One whose models are immutable also has `editable`."""

    def obstacle(self, place: Place, writing: bool) -> str | None:
        """Why an array cannot be read or written, if it cannot."""

    def write(self, place: Place, blocks: Blocks) -> None:
        """Stores values that already have the array's dtype."""

    def cast(self, model: _Model, dtype: str) -> _Model: ...


def storage_of(model: object) -> Storage:
    return find_backend(manifest_of(model).backend).storage


def editable(model: _Model) -> _Model:
    """The model to write to: itself, or a copy where models are immutable."""
    copy = getattr(storage_of(model), "editable", None)
    return model if copy is None else copy(model)


def row_runs(shape: tuple[int, ...]) -> Iterator[Rows]:
    """Splits an array into blocks that are small, unless a single row is large."""
    if math.prod(shape) <= BLOCK_ENTRIES:
        yield ...
        return
    step = max(1, BLOCK_ENTRIES // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def numpy_dtype(array: Any) -> np.dtype[Any]:
    return dtypes.as_numpy_dtype(dtype_name(array.dtype))


def gathered(blocks: Blocks, like: Any) -> Array:
    """A whole array, for a framework that cannot write a part of one."""
    whole = aligned_empty(Layout(tuple(like.shape), dtype_name(like.dtype)))
    for rows, block in blocks:
        whole[rows] = block
    return whole


def replace_floats(model: _Model, dtype: str, converted: Callable[[Place], object]) -> _Model:
    """Casts a model by giving it a new array for each one that follows its dtype."""
    found = inventory(model)
    floats = [place for place in found.places.values() if place.slot.follows_casts]
    for place, array in [(place, converted(place)) for place in floats]:
        setattr(place.module, place.name, array)
    for module in found.modules.values():
        # A new manifest, because JAX's copies and cached traces hold the old one.
        module._manifest = dataclasses.replace(module._manifest, dtype=dtype)
    return model
