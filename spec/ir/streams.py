"""The portable random stream: a keyed hash of each entry's index, in 32-bit integers alone.

A layer's position is three words: two of key, from the seed and its path, and a count of draws.
The functions take any framework's integer arrays, so that every backend runs this very code.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.ir.values import Array

STREAM = "_stream"  # the attribute that holds a layer's position
ONE_DRAW = (0, 0, 1)
UNIT = 2.0**-24  # the spacing of uniform numbers, all of which float32 holds
# What draws give where two frameworks are compared without streams. Dropout then keeps each entry.
FIXED_UNIFORM, FIXED_NORMAL = 2.0**-10, 0.5


def first_position(seed: int, path: str) -> NDArray[np.int64]:
    digest = hashlib.sha256(f"{seed}/{path}/{STREAM}".encode()).digest()
    return np.array([*np.frombuffer(digest[:8], "<u4"), 0], np.int64)


@dataclass(frozen=True)
class Words:
    """Unsigned 32-bit arithmetic, by default on int64 arrays."""

    shift: Callable[[Any, int], Any] = operator.rshift
    wrap: Callable[[Any], Any] = lambda x: x & 0xFFFFFFFF

    def mix(self, x: Any) -> Any:
        # Both multipliers are below 2**31, so no product overflows an int64.
        x = self.wrap((x ^ self.shift(x, 16)) * 0x21F0AAAD)
        x = self.wrap((x ^ self.shift(x, 15)) * 0x735A2D97)
        return x ^ self.shift(x, 15)

    def draw(self, position: Any, indices: Any) -> Any:
        """24 random bits for each index."""
        keys = self.mix(position[:2] ^ self.mix(position[2:]))
        return self.shift(self.mix(self.mix(indices ^ keys[0]) ^ keys[1]), 8)


def uniform(position: Array, shape: tuple[int, ...]) -> NDArray[np.float64]:
    return np.reshape(Words().draw(position, np.arange(math.prod(shape))) * UNIT, shape)


def on_grid(share: float) -> float:
    """The nearest of the uniform numbers, with which a comparison is the same at any precision."""
    return round(share / UNIT) * UNIT
