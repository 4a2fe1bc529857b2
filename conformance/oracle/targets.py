"""What one array should be, and how near a backend must come to it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.oracle.noise import Rounding
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

_MARGIN = 4  # on the largest change that the noise made
_ENTRY_MARGIN = 256  # on one entry's change, which a few runs estimate only roughly
_STEADY = 16  # times the noise, of an array's largest entry


@dataclass(frozen=True)
class Target:
    values: Array
    dtype: np.dtype[Any]
    tolerance: Array  # for each entry; infinite where any value will do
    zeros: Array  # entries that are 0 by structure: no noise moves them
    is_steady: bool  # no noise moves any entry by more than rounding would

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.tolerance).all())


class Spread:
    """How far the noisy runs moved each entry. It takes them one at a time, and keeps none."""

    def __init__(self, exact: Array, dtype: str, unit: float = 1) -> None:
        """`unit` is the size of an ordinary entry."""
        self._dtype, self._unit, self._is_float = dtype, unit, dtypes.is_float(dtype)
        self._exact = np.asarray(exact, np.float64 if self._is_float else None)
        self._changes = np.zeros(self._exact.shape)

    def add(self, run: Array) -> None:
        exact = self._exact
        with np.errstate(invalid="ignore"):
            change = np.abs(run - exact) if self._is_float else np.where(run == exact, 0, np.inf)
        if not np.isfinite(change).all():
            is_same = (run == exact) | (np.isnan(run) & np.isnan(exact))
            change = np.where(is_same, 0, np.where(np.isnan(change), np.inf, change))
        np.maximum(self._changes, change, out=self._changes)

    def target(self, rounding: Rounding, by_entry: bool = False) -> Target:
        """With `by_entry`, an int that any run changed may have any value."""
        exact, spread = self._exact, self._changes
        stored = stored_as(self._dtype, rounding.precision)
        if not self._is_float:
            tolerance = spread if by_entry else np.zeros(exact.shape)
            return Target(exact, stored, tolerance, np.zeros(exact.shape, bool), not spread.any())
        sizes, error = np.where(np.isfinite(exact), np.abs(exact), 0), rounding.error(self._dtype)
        largest, is_open = sizes.max(initial=0), np.isinf(spread)
        whole = _MARGIN * spread.max(initial=0, where=~is_open) + error * largest
        # In place, since one array may have many millions of entries.
        tolerance = np.maximum(sizes, min(largest, self._unit), out=sizes)
        tolerance *= error
        is_steady = bool(np.all(spread <= _STEADY * tolerance))
        tolerance += spread
        tolerance *= _ENTRY_MARGIN
        # One huge entry, such as a masked logit, must not excuse all the others.
        np.minimum(tolerance, whole, out=tolerance, where=~is_open)
        tolerance += rounding.least(self._dtype)
        zeros = np.asarray((exact == 0) & (spread == 0))
        return Target(exact, stored, tolerance, zeros, is_steady)


def target_of(runs: Sequence[Array], dtype: str, rounding: Rounding, unit: float = 1) -> Target:
    """The target that these runs give: the exact one, followed by the noisy ones."""
    spread = Spread(runs[0], dtype, unit)
    for run in runs[1:]:
        spread.add(run)
    return spread.target(rounding)


def centred_on(target: Target, values: Array | None) -> Target:
    """The same tolerance around other values, for comparing two runs with each other."""
    if values is None or values.shape != target.values.shape:
        return target
    zeros = target.zeros & (values == 0)
    return dataclasses.replace(target, values=values, dtype=values.dtype, zeros=zeros)
