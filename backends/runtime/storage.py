"""What each backend's `storage` module takes and gives, and the parts that they share.

It has `editable(model)`, the model to write to; `obstacle(place, writing)`, why an array cannot be
read or written, if it cannot; `write(place, blocks)`, which stores values that already have the
array's dtype; and `cast(model, dtype)`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.runtime.models import Place, inventory
from isolayer.backends.runtime.setup import dtype_name
from isolayer.kernels.machinery.kernel import Layout
from isolayer.kernels.machinery.memory import aligned_empty
from isolayer.spec.ir import dtypes

Rows: TypeAlias = slice | EllipsisType  # a run of the first axis, or everything
Blocks: TypeAlias = Iterable[tuple[Rows, NDArray[Any]]]

BLOCK_ENTRIES = 2**18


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


def gathered(blocks: Blocks, like: Any) -> NDArray[Any]:
    """A whole array, for a framework that cannot write a part of one."""
    whole = aligned_empty(Layout(tuple(like.shape), dtype_name(like.dtype)))
    for rows, block in blocks:
        whole[rows] = block
    return whole


def replace_floats(model: Any, dtype: str, converted: Callable[[Place], Any]) -> Any:
    """Casts a model by giving it a new array for each one that follows its dtype."""
    found = inventory(model)
    floats = [place for place in found.places.values() if place.slot.follows_casts]
    for place, array in [(place, converted(place)) for place in floats]:
        setattr(place.module, place.name, array)
    for module in found.modules.values():
        # A new manifest, because JAX's copies and cached traces hold the old one.
        module._manifest = dataclasses.replace(module._manifest, dtype=dtype)
    return model
