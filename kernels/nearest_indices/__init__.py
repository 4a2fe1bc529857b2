"""Neighbour search by differences, in tiles. It stores no distance but the best so far.

A key holds a distance's bits above the point's index, so the least keys are the nearest points, and
the lowest index wins a tie. A NaN has the bits of infinity.
"""

import math

import numpy as np

from isolayer.kernels.machinery.kernel import Example, Kernel, Layout

INFINITY_BITS = 0x7F80_0000
NO_KEY = 2**63 - 1


def outputs(points: Layout, among: Layout, count: int) -> tuple[Layout]:
    return (Layout((*points.shape[:-1], count), "int32"),)


def _examples() -> list[Example]:
    """On a lattice, so that there are ties and no rounding."""
    rng = np.random.default_rng(0)
    return [(tuple(rng.integers(-3, 4, (2, n, 3)).astype(float) for n in (19, 67)), (5,))]


KERNEL = Kernel(
    "nearest_indices",
    ("float16", "bfloat16", "float32"),
    sizes=1,
    outputs=outputs,
    gradient=None,
    work=lambda points, among: math.prod(points[:-1]) * among[-2],
    pays_from=(0, 16_384),
    probes=_examples,
    edges=_examples,
)
