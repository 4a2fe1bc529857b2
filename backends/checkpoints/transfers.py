"""The values on their way to one array of a model, a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from isolayer.backends.checkpoints.errors import Problems
from isolayer.backends.checkpoints.files import Stored
from isolayer.backends.runtime.models import Place, reach, runtime_of
from isolayer.backends.runtime.storage import Blocks, Rows, numpy_dtype, row_runs
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array

Values: TypeAlias = Array | Stored

WRONG_KIND = "Of the wrong kind (convert it with a transform in rename)"
_TRANSPOSED = (
    "A shape is transposed: weights are [n_in, n_out] here, and [n_out, n_in] in torch.nn.Linear. "
    "Have rename give (path, np.transpose), for square weights too."
)


def fits(values: Values, place: Place, label: str, problems: Problems) -> bool:
    """Whether the shape and the kind of number are right."""
    shape, wanted = tuple(place.array.shape), place.slot.dtype
    is_shaped = values.shape == shape
    if not is_shaped:
        line = f"{label} has shape {show(values.shape)}, but should have {show(shape)}"
        if values.shape == shape[::-1]:
            line += " (transposed)"
            problems.hints.append(_TRANSPOSED)
        problems.add("Of the wrong shape", line)
    has_floats = dtypes.kind_of(values.dtype) == dtypes.FLOAT and 0 not in values.shape
    if has_floats and not dtypes.is_float(wanted):
        problems.add(WRONG_KIND, f"{label} holds {values.dtype}, but the field holds {wanted}")
        return False
    return is_shaped


@dataclass(frozen=True)
class Transfer:
    place: Place
    values: Values | None  # None where the model keeps its own
    mask: Values | None  # likewise

    def check(self, label: str, problems: Problems) -> None:
        """Reads every value, so that writing them cannot fail."""
        dtype = numpy_dtype(self.place.array)
        for _, block in self._masked():
            if block.dtype != dtype and block.size and (problem := _out_of_range(block, dtype)):
                problems.add("Out of range", f"{label} {problem}")
                return

    def drops_values(self) -> bool:
        """Whether a mask that is not being loaded sets some of the values to 0."""
        if self.values is None or self.mask is not None or not self.place.slot.mask:
            return False
        return any(
            np.any((self.values[rows] != 0) & (block == 0)) for rows, block in self._masked()
        )

    def blocks(self) -> Blocks:
        dtype = numpy_dtype(self.place.array)
        for rows, block in self._masked():
            # Always a new array, so that the model shares no memory with the caller.
            yield rows, _converted(block, dtype)

    def _masked(self) -> Iterator[tuple[Rows, Array]]:
        values, mask = self._or_kept(self.values, self.place.name), None
        if self.place.slot.mask:
            mask = self._or_kept(self.mask, self.place.slot.mask)
        for rows in row_runs(values.shape):
            block = values[rows]
            if mask is not None:
                block = np.where(mask[rows], block, np.zeros((), block.dtype))
            yield rows, block

    def _or_kept(self, values: Values | None, name: str) -> Values:
        module = self.place.module
        return runtime_of(module).to_numpy(reach(module, name)) if values is None else values


def _converted(block: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.array(block, dtype, order="C")


def _out_of_range(block: Array, dtype: np.dtype[Any]) -> str | None:
    if dtypes.kind_of(dtype) == dtypes.FLOAT:
        with np.errstate(all="ignore"):
            lost = np.isfinite(block) & ~np.isfinite(_converted(block, dtype))
        if not lost.any():
            return None
        return (
            f"holds {float(block[lost][0]):g}, which overflows {dtype} (at most "
            f"{float(ml_dtypes.finfo(dtype).max):g}). Cast the model to a wider float first."
        )
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in (int(block.min()), int(block.max())):
        if not low <= value <= high:
            fix = (
                ' Call jax.config.update("jax_enable_x64", True) before you make the model.'
                if dtype == np.int32  # only JAX narrows
                else ""
            )
            return f"holds {value}, which does not fit {dtype}.{fix}"
    return None
