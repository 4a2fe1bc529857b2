"""Makes JAX models with other arrays."""

from typing import Any

import jax
import numpy as np

from isolayer.backends.jax.arrays import float64
from isolayer.backends.jax.module import Module, copied
from isolayer.backends.runtime.models import Place, inventory, is_saved, start_of
from isolayer.backends.runtime.setup import dtype_name, rounded
from isolayer.backends.runtime.storage import Blocks, gathered, replace_floats
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array


def editable(model: Module) -> Module:
    """A model from `jax.eval_shape` gets back what no checkpoint need hold."""
    model = copied(model)
    for place in inventory(model).places.values():
        if not isinstance(place.array, jax.ShapeDtypeStruct):
            continue
        if (original := place.module._manifest.originals.get(place.name)) is not None:
            write(place, [(..., original)])
        elif not is_saved(place.slot) and (start := start_of(place)):
            write(place, [(..., start.values())])
    return model


def _has_values(leaf: object) -> bool:
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, jax.core.Tracer) and not leaf.is_deleted()
    return isinstance(leaf, np.ndarray)


def obstacle(place: Place, writing: bool) -> str | None:
    is_fillable = writing and isinstance(place.array, jax.ShapeDtypeStruct)
    if not (is_fillable or _has_values(place.array)):
        return "holds no values. Use a model of real arrays that were not donated, outside jax.jit."
    if writing and jax.dtypes.canonicalize_dtype(place.array.dtype) != place.array.dtype:
        return 'would be narrowed. Call jax.config.update("jax_enable_x64", True) first.'
    return None


def write(place: Place, blocks: Blocks) -> None:
    setattr(place.module, place.name, _placed(gathered(blocks, place.array), place.array))


def _placed(values: Array, like: object) -> jax.Array:
    """Committing an array that was free to move would recompile every function that takes it."""
    if not isinstance(like, jax.Array):
        return jax.device_put(values, getattr(like, "sharding", None))
    if like.committed:
        return jax.device_put(values, like.sharding)
    with jax.default_device(next(iter(like.devices()))):
        return jax.device_put(values)


def require_dtype(dtype: str) -> None:
    if dtype == "float64":
        float64()


def converted(place: Place, dtype: str) -> Any:
    array, original = place.array, place.module._manifest.originals.get(place.name)
    dtype = dtypes.held_as(place.slot.dtype, dtype)
    # A constant is a leaf, so it may have been traced, stacked or swapped since it was made.
    if original is not None and _has_values(array):
        expected = rounded(original, dtype_name(array.dtype))
        if expected.shape == array.shape and expected.tobytes() == np.asarray(array).tobytes():
            return _placed(rounded(original, dtype), array)
    return array.astype(jax.numpy.dtype(dtype))


def cast(model: Module, dtype: str) -> Module:
    require_dtype(dtype)
    return replace_floats(copied(model), dtype, lambda place: converted(place, dtype))
