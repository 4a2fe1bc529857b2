"""Top-k in place. Both kernels rank the floats' bits as integers, and look for a threshold.

The key of a float is its magnitude's bits, negated for a negative number, so -0 equals 0. Every NaN
has the key just above infinity's.
"""

import math

import numpy as np

from isolayer.kernels.machinery.kernel import Array, Example, Kernel, Layout

INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}


def _rounded(shape: tuple[int, int]) -> Array:
    """Every entry has rivals."""
    return np.round(np.random.default_rng(0).normal(size=shape) * 16) / 16


def _probes(by: str) -> list[Example]:
    arrays = [*map(_rounded, ((37, 50), (3, 9001), (2, 16_411)))]
    for x in arrays:
        x[0, -1] = np.nan
    return [((x,), (x.shape[1] // 5,)) for x in arrays]


def _edges(by: str) -> list[Example]:
    arrays = [*map(_rounded, ((37, 50), (2, 4099), (1, 16_411)))]
    for x in arrays:
        x[..., [0, -1]], x[..., -2] = 8, 0  # the winners stand at both ends of a row
    return [((x,), (x.shape[1] // 3,)) for x in arrays]


KERNEL = Kernel(
    "keep_top_k",
    tuple(INFINITY_BITS),
    sizes=1,
    outputs=lambda x, k, by: (x, Layout(x.shape, "bool")),
    gradient="mask",
    work=math.prod,
    pays_from=(12_288, 12_288),
    probes=_probes,
    edges=_edges,
)
