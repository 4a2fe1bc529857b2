"""Compares one array with its target, and says how they differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.oracle import Target
from isolayer.spec import dtypes
from isolayer.spec.shapes import show


def difference(got: NDArray[Any], target: Target) -> str | None:
    expected = target.values
    if got.shape != expected.shape:
        return f"has shape {show(got.shape)}, should have {show(expected.shape)}"
    wanted = "float32" if target.dtype in (dtypes.FLOAT, dtypes.WIDE) else target.dtype
    if wanted not in (got.dtype.name, dtypes.kind_of(got.dtype)):
        return f"has dtype {got.dtype}, should have {wanted}"
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_near = (got == expected) | (np.abs(got - expected) <= target.tolerance)
    wrong = ~(is_near | (np.isnan(got) & np.isnan(expected)))
    tolerance = target.tolerance[wrong].ravel()[:1].sum()
    within = f" to within {tolerance:.1e}" if tolerance else ""
    return first_of(wrong, got, expected, within)


def broken_zeros(got: NDArray[Any], target: Target) -> str | None:
    """Structural zeros must be exactly 0, and what is clearly not 0 must not be."""
    if got.shape != target.values.shape or not dtypes.is_float(target.dtype):
        return None
    got = got.astype(np.float64)
    vanished = (got == 0) & (np.abs(target.values) > target.tolerance)
    return first_of((target.zeros & (got != 0)) | vanished, got, target.values)


def first_of(wrong: Any, got: NDArray[Any], expected: NDArray[Any], suffix: str = "") -> str | None:
    if not np.any(wrong):
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"at {show(index)} is {float(got[index]):.7g}, should be {float(expected[index]):.7g}"
        f"{suffix} ({np.count_nonzero(wrong)} of {got.size} entries differ)"
    )
