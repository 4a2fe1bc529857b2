"""Rounding errors for the reference to suffer, so that it shows how much they matter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.subject import stored_as

# Noise is many times a rounding error, so that a few runs outdo any backend. In 16 bits that would
# leave no digit. In float64, libraries approximate their functions less well.
_EPSILONS = {"float16": 0.5, "bfloat16": 0.5, "float32": 8, "float64": 1024}


class Look(NamedTuple):
    pairs: int  # of noisy runs
    strength: int


USUAL = Look(pairs=3, strength=1)
CLOSER = Look(pairs=16, strength=4)  # before any blame, since a few runs can miss a near tie


class Rounding:
    """Real rounding, which shows what noise cannot: a large number swallowing a small one."""

    spares_exact_ops = False

    def __init__(self, precision: str, look: Look) -> None:
        self.precision, self._strength = precision, look.strength

    def held_as(self, dtype: str) -> np.dtype[Any]:
        """No result is asked to beat a model's own float, or else float32."""
        return stored_as("wide" if dtype == "float64" else dtype, self.precision)

    def error(self, dtype: str) -> float:
        held = self.held_as(dtype)
        return self._strength * _EPSILONS[held.name] * float(ml_dtypes.finfo(held).eps)

    def is_short(self, x: Any, dtype: str) -> bool:
        """Whether values have so few bits that the dtype adds and multiplies them exactly."""
        fraction, whole = (1, 4) if self.held_as(dtype).itemsize == 2 else (10, 10)
        scaled = np.asarray(x, np.float64) * 2**fraction
        return bool(
            np.all((scaled == np.round(scaled)) & (np.abs(scaled) < 2 ** (fraction + whole)))
        )

    def __call__(self, x: Any, dtype: str, floor: float = 0) -> NDArray[Any]:
        return np.asarray(x, np.float64).astype(self.held_as(dtype)).astype(np.float64)


class Noise(Rounding):
    """Two noises with one seed and opposite signs push every near tie both ways."""

    spares_exact_ops = True

    def __init__(self, precision: str, look: Look, seed: Sequence[int], sign: int) -> None:
        super().__init__(precision, look)
        self._rng, self._sign = np.random.default_rng(seed), sign

    def __call__(self, x: Any, dtype: str, floor: float = 0) -> NDArray[Any]:
        x, limits = np.asarray(x, np.float64), ml_dtypes.finfo(self.held_as(dtype))
        least = float(limits.smallest_normal)
        size = self._sign * self.error(dtype) * self._rng.uniform(-1, 1, x.shape)
        is_moved = np.isfinite(x) & (x != 0)
        noisy = np.where(is_moved, x + size * np.maximum(np.abs(x), max(floor, least)), x)
        # The dtype also has a narrower range, and some backends flush what is below it.
        if limits.dtype != np.float16:
            noisy = np.where(np.abs(noisy) < least, 0, noisy)
        return np.where(np.abs(noisy) > float(limits.max), noisy * np.inf, noisy)


def noises(precision: str, seed: int, look: Look) -> list[Rounding]:
    drawn = (Noise(precision, look, [seed, n], sign) for n in range(look.pairs) for sign in (1, -1))
    return [Rounding(precision, look), *drawn]
