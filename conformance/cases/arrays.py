"""NumPy arrays as cases hold them: their type, their dtypes and their memory layouts."""

from typing import Any

import numpy as np

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

LAYOUTS = ("contiguous", "transposed", "gapped", "broadcast")


def stored_as(dtype: str, precision: str = "float32") -> np.dtype[Any]:
    """How a model of this precision holds a spec's dtype."""
    wide = "float64" if precision == "float64" else "float32"
    return dtypes.as_numpy_dtype({dtypes.FLOAT: precision, dtypes.WIDE: wide}.get(dtype, dtype))


def laid_out(array: Array, layout: str) -> Array:
    """The same values with other strides. Only an array of equal rows can be a broadcast."""
    if layout == "contiguous" or array.size < 2:
        return array
    if layout == "transposed":
        return np.asfortranarray(array)
    if layout == "broadcast" and (array == array[:1]).all():
        return np.broadcast_to(array[:1], array.shape)
    return np.repeat(array, 2, -1)[..., ::2]
