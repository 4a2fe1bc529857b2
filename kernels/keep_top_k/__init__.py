"""Top-k in place. Both kernels rank the floats' bits as integers, and look for a threshold.

The key of a float is its magnitude's bits, negated for a negative number, so -0 equals 0. Every NaN
has the key just above infinity's.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.kernels.kernel import Kernel

INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}


def _probes() -> list[tuple[NDArray[Any], tuple[int, ...]]]:
    """Short and long rows that end in a partial block, with many ties and a NaN."""
    probes: list[tuple[NDArray[Any], tuple[int, ...]]] = []
    for shape in ((37, 50), (3, 9001)):
        x = np.round(np.random.default_rng(0).normal(size=shape) * 8) / 8
        x[0, -1] = np.nan
        probes.append((x, (shape[1] // 5,)))
    return probes


KERNEL = Kernel(
    "keep_top_k",
    tuple(INFINITY_BITS),
    fewest_entries_for_callback=4096,
    probes=_probes,
    edge_shapes=((37, 50), (2, 4099), (1, 16_411)),
)
