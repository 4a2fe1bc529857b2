"""Neighbour search by differences, in tiles. It stores no distance but the best so far.

A key holds a distance's bits above the point's index, so the least keys are the nearest points, and
the lowest index wins a tie. A NaN has the bits of infinity.
"""

import math

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

INFINITY_BITS = 0x7F80_0000
NO_KEY = 2**63 - 1

kernel = Kernel("nearest_indices", batched=["points", "among"], tolerance=0, is_verified=True)
kernel.triton("isolayer.kernels.nearest_indices.gpu:launch")
kernel.cpu("isolayer.kernels.nearest_indices.cpu:run", needs="numba")


@kernel.pays
def pays(points: Layout, among: Layout, *, context: Context) -> bool:
    if context.device == "gpu" or not context.is_compiled:
        return True
    return math.prod(points.shape[:-1]) * among.shape[-2] >= int(32_768 * context.overhead)


@kernel.examples
def examples() -> list[tuple[Array, Array, int]]:
    """On a lattice, so that there are ties and no rounding."""
    rng = np.random.default_rng(0)
    points, among = (rng.integers(-3, 4, (2, n, 3)).astype(float) for n in (19, 67))
    return [(points, among, 5)]
