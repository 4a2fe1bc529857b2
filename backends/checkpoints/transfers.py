"""The values on their way to one array of a model, a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from isolayer.backends.checkpoints.errors import Problems
from isolayer.backends.checkpoints.files import Stored, Transposed
from isolayer.backends.runtime.models import Place, reach, runtime_of
from isolayer.backends.runtime.storage import Blocks, Part, numpy_dtype, row_runs
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array

Values: TypeAlias = Array | Stored

WRONG_KIND = "Of the wrong kind (convert it with a transform in rename)"
_TRANSPOSED = (
    "A shape is transposed: weights are [n_in, n_out] here, and [n_out, n_in] in torch.nn.Linear. "
    "Have rename give (path, np.transpose), for square weights too."
)


def fits(values: Values | Transposed, place: Place, label: str, problems: Problems) -> bool:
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
    if has_floats and wanted == dtypes.BOOL:  # PyTorch's pruning stores its masks as floats
        has_floats = any(np.any((block != 0) & (block != 1)) for _, block in _blocks_of(values))
    if has_floats and not dtypes.is_float(wanted):
        problems.add(WRONG_KIND, f"{label} holds {values.dtype}, but the field holds {wanted}")
        return False
    return is_shaped


@dataclass(frozen=True)
class Transfer:
    place: Place
    values: Values | Transposed | None  # None where the model keeps its own
    mask: Values | None  # likewise

    def check(self, label: str, problems: Problems) -> None:
        """Reads every value, so that writing them cannot fail."""
        dtype = numpy_dtype(self.place.array)
        for _, block in self._masked():
            may_overflow = block.size and not np.can_cast(block.dtype, dtype)
            if may_overflow and (problem := _out_of_range(block, dtype)):
                problems.add("Out of range", f"{label} {problem}")
                return

    def drops_values(self) -> bool:
        """Whether a mask that is not being loaded sets some of the values to 0."""
        if self.values is None or self.mask is not None or not self.place.slot.mask:
            return False
        pairs = zip(_blocks_of(self.values), self._masked(), strict=True)
        return any(np.any((given != 0) & (block == 0)) for (_, given), (_, block) in pairs)

    def blocks(self) -> Blocks:
        dtype = numpy_dtype(self.place.array)
        for rows, block in self._masked():
            # Always a new array, so that the model shares no memory with the caller.
            yield rows, _converted(block, dtype)

    def _masked(self) -> Iterator[tuple[Part, Array]]:
        values = self._kept(self.place.name) if self.values is None else self.values
        if not self.place.slot.mask:
            yield from _blocks_of(values)
            return
        assert not isinstance(values, Transposed)  # a stored mask can only be read by rows
        mask = self._kept(self.place.slot.mask) if self.mask is None else self.mask
        for rows in row_runs(values.shape):
            yield rows, np.where(mask[rows], values[rows], np.zeros((), values.dtype))

    def _kept(self, name: str) -> Array:
        module = self.place.module
        return runtime_of(module).to_numpy(reach(module, name))


def _blocks_of(values: Values | Transposed) -> Iterator[tuple[Part, Array]]:
    if isinstance(values, Transposed):
        return values.blocks()
    return ((rows, values[rows]) for rows in row_runs(values.shape))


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
