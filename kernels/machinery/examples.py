"""Arrays to try a kernel on."""

from collections.abc import Sequence

import numpy as np

from isolayer.kernels.machinery.bound import Layout
from isolayer.spec.ir.values import Array


def drawn(layouts: Sequence[Layout], is_positive: bool = False) -> list[Array]:
    """Ints may be indices, so they stay below the length of every axis."""
    rng = np.random.default_rng(0)
    shortest = min((size for x in layouts for size in x.shape), default=1)

    def numbers(layout: Layout) -> Array:
        if layout.dtype == "bool":
            return np.asarray(rng.random(layout.shape) < 0.5)
        if not layout.is_float:
            return rng.integers(shortest, size=layout.shape)
        if is_positive:
            return rng.uniform(0.1, 0.9, layout.shape)
        return rng.standard_normal(layout.shape, np.float32)

    return [np.asarray(numbers(layout), layout.dtype) for layout in layouts]
