"""Simulated rounding errors, with which the reference measures how much rounding matters."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.cases.costs import BULKY
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

# Noise is many times a rounding error, so that a few runs outdo any backend. In 16 bits that would
# leave no digit. In float64, libraries approximate their functions less well.
_EPSILONS = {"float16": 0.5, "bfloat16": 0.5, "float32": 8, "float64": 1024}
# XLA and TensorFlow flush each denormal term inside a matrix product, which no noise shows.
_FLUSHED_TERMS = 4096


class NoiseLevel(NamedTuple):
    """How many noisy runs a case gets, and how hard they push."""

    pairs: int  # of noisy runs
    strength: int
    # A library may give equal entries unequal results, from its vector loop and its last few.
    trusts_libraries: bool = True
    holds_ties: bool = False  # those that are exact in the reference

    def for_work(self, work: int) -> "NoiseLevel":
        """A bulky case has so many entries that a few runs show what noise can do to it."""
        return self._replace(pairs=math.ceil(self.pairs / 4)) if work > BULKY else self


USUAL_NOISE = NoiseLevel(pairs=3, strength=1)
# For the recheck before a failure is reported, since a few runs can miss a near tie.
STRONG_NOISE = NoiseLevel(pairs=16, strength=4, trusts_libraries=False)


class _Format(NamedTuple):
    dtype: np.dtype[Any]
    error: float
    least: float  # normal number
    most: float
    exponents: int  # a number whose own is nearer to 0 is well within the range


@functools.cache
def _format(dtype: str, precision: str) -> _Format:
    """No result is asked to beat a model's own float, or else float32."""
    held = stored_as(dtypes.WIDE if dtype == "float64" else dtype, precision)
    limits = ml_dtypes.finfo(held)
    error = _EPSILONS[held.name] * float(limits.eps)
    return _Format(
        held, error, float(limits.smallest_normal), float(limits.max), -limits.minexp - 1
    )


class Rounding:
    """Real rounding, which shows what noise cannot: a large number swallowing a small one."""

    spares_exact_ops = False

    def __init__(self, precision: str, level: NoiseLevel) -> None:
        self.precision, self.level = precision, level

    def error(self, dtype: str) -> float:
        return self.level.strength * _format(dtype, self.precision).error

    def least(self, dtype: str) -> float:
        """What denormals may change a result by. A recheck allows for a sum of many."""
        held = _format(dtype, self.precision)
        is_flushed = held.dtype != np.float16 and not self.level.trusts_libraries
        return held.least * (_FLUSHED_TERMS if is_flushed else 1)

    def zero(self) -> float | None:
        """What every zero that arithmetic gives becomes, if anything: its sign is not defined."""
        return None

    def anything(self, like: Array) -> Array | None:
        """What stands for entries that are not defined, if they are not the reference's."""
        return None

    def is_short(self, x: ArrayLike, dtype: str) -> Array:
        """Which entries have so few bits that the dtype adds and multiplies them exactly."""
        fraction, whole = (1, 4) if _format(dtype, self.precision).dtype.itemsize == 2 else (10, 10)
        scaled = np.multiply(x, 2.0**fraction, dtype=np.float64)
        return np.asarray((scaled == np.rint(scaled)) & (np.abs(scaled) < 2 ** (whole + fraction)))

    def __call__(
        self, x: ArrayLike, dtype: str, floor: Array | float = 0, keeps_ties: bool = False
    ) -> Array:
        """The error is in proportion to each value, or to `floor` if that is larger."""
        held = _format(dtype, self.precision).dtype
        return np.asarray(x, np.float64).astype(held).astype(np.float64)

    def mixed(self, x: Array, dtype: str, axes: tuple[int, ...]) -> Array:
        """With errors that follow the largest entry along the axes, and so move a 0 too."""
        return x

    def mixed_error(self, x: Array, dtype: str, axes: tuple[int, ...]) -> Array:
        """The size of those. Ops that mix their entries compute in float32 or wider."""
        largest = np.max(np.abs(x), axes, keepdims=True, initial=0, where=np.isfinite(x))
        return self.error(dtypes.promote([dtype, "float32"])) * largest


class Noise(Rounding):
    """Random errors. Two with one seed and opposite signs push every near tie both ways."""

    spares_exact_ops = True

    def __init__(self, precision: str, level: NoiseLevel, seed: Sequence[int], sign: int) -> None:
        super().__init__(precision, level)
        self._rng, self._sign = np.random.default_rng(seed), sign
        self._is_first = seed[-1] == 0 and sign > 0

    def __call__(
        self, x: ArrayLike, dtype: str, floor: Array | float = 0, keeps_ties: bool = False
    ) -> Array:
        x, held = np.asarray(x, np.float64), _format(dtype, self.precision)
        error = self._sign * self.error(dtype)
        draws = np.asarray(self._by_value(x) if keeps_ties else self._rng.uniform(-1, 1, x.shape))
        draws *= error
        exponents = np.frexp(x)[1]
        is_in_range = not x.size or max(exponents.max(), -exponents.min()) < held.exponents
        if is_in_range and not (isinstance(floor, np.ndarray) or floor):
            draws += 1  # most calls, and most of a run's time
            return np.multiply(draws, x, out=draws)
        sizes = np.abs(x)
        scale = np.copysign(np.maximum(sizes, np.maximum(floor, held.least)), x)
        noisy = np.where((x != 0) & np.isfinite(x), x + draws * scale, x)
        if self._sign > 0 and not self.level.trusts_libraries:
            # An error near zero may be that the result is zero, which noise would never hit.
            noisy = np.where(sizes < self.error(dtype) * floor, 0 * x, noisy)
        if is_in_range:
            return noisy
        # The dtype also has a narrower range, and some backends flush what is below it.
        if held.dtype != np.float16:
            noisy = np.where((sizes if self._sign > 0 else np.abs(noisy)) < held.least, 0, noisy)
        noisy = np.where(np.abs(noisy) > held.most, noisy * np.inf, noisy)
        return np.where(np.isfinite(x), noisy, x)

    def mixed(self, x: Array, dtype: str, axes: tuple[int, ...]) -> Array:
        return x + self._sign * self._rng.uniform(-1, 1, x.shape) * self.mixed_error(x, dtype, axes)

    def zero(self) -> float | None:
        return None if self.level.trusts_libraries else self._sign * 0.0

    def anything(self, like: Array) -> Array | None:
        if self.level.trusts_libraries:
            return None
        if self._is_first and like.dtype.kind == "f":  # among many entries, draws would miss one
            return np.full(like.shape, np.nan)
        choices = (0, 1, 2**30, np.inf, np.nan) if like.dtype.kind == "f" else (0, 1, 2**30)
        return self._sign * self._rng.choice(choices, like.shape)

    def _by_value(self, x: Array) -> Array:
        """From -1 to 1, and equal for entries of equal size: a multiplicative hash."""
        bits = np.abs(x.reshape(-1)).view(np.uint64) ^ self._rng.bit_generator.random_raw()
        mixed = (bits ^ (bits >> 32)) * (self._rng.bit_generator.random_raw() | 1)
        return mixed.view(np.int64).reshape(x.shape) * 2.0**-63


def noises(precision: str, seed: int, level: NoiseLevel) -> list[Rounding]:
    seeds = [[seed, n] for n in range(level.pairs)]
    drawn = (Noise(precision, level, each, sign) for each in seeds for sign in (1, -1))
    return [Rounding(precision, level), *drawn]
