"""`merged_state`: a model's arrays, with each adapter added into its weight."""

import numpy as np

from isolayer.backends.checkpoints.writer import state
from isolayer.backends.runtime.models import inventory, mask_path
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Array, factors_of


def merged_state(model: object) -> dict[str, Array]:
    """`state(model)` for the spec before `with_lora`: each adapter is added into its weight.

    Load it into a model of that spec, on any backend. The sums are in at least float32.

    >>> spec = layers.Dense(2, 1, weight=[[1], [10]])
    >>> adapter = {"weight_a": [[1], [2]], "weight_b": [[3]]}
    >>> tuned = load(lower(with_lora(spec, 1), "numpy"), adapter, part="trained")
    >>> load(lower(spec, "numpy"), merged_state(tuned)).weight
    array([[ 4.], [16.]])
    """
    places = inventory(model).places
    slots = {path: place.slot for path, place in places.items()}
    scales = {path: slot.adapter_scale for path, slot in slots.items() if slot.adapter_scale}
    if not scales:
        raise SpecError(
            f"merged_state found no adapter in {type(model).__name__}. Give a model of "
            "with_lora(spec, rank), or use state."
        )
    arrays = state(model)
    for path, scale in scales.items():
        dtype = np.promote_types(arrays[path].dtype, np.float32)
        a, b = (arrays.pop(factor).astype(dtype) for factor in factors_of(path))
        if b.ndim != 2:
            raise SpecError(f"{path} has a stack of adapters. Merge each model of it by itself.")
        merged = arrays[path].astype(dtype, copy=False) + a @ (b * scale)
        if slots[path].mask:
            merged = np.where(arrays[mask_path(path, places[path])], merged, 0)
        arrays[path] = merged
    return arrays
