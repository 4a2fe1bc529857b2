"""`out[ids[e]] += weights[e] * x[sources[e]]` over the edges e, with no array of edges x features.

A row of `x` is one run of features for each of an edge's weights. The gradient of `x` is the same
sum along the reversed edges, and that of a weight is a dot product of two runs. An edge whose id is
out of range has no part in either. Each row of a sum has one owner, which adds in a fixed order,
so both passes give the same bits on every run.
"""

import math
from typing import Any

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context

kernel = Kernel(
    "gather_sum",
    dtypes=["float16", "bfloat16", "float32", "float64"],
    tolerance=1e-4,
    is_verified=True,
)
kernel.triton("isolayer.kernels.gather_sum.gpu:launch")
kernel.triton_backward("isolayer.kernels.gather_sum.gpu:launch_backward")
# Any spec with `scatter_add` may get this kernel, and must not fail for the lack of it.
kernel.cpu("isolayer.kernels.gather_sum.cpu:run", needs="numba", optional=True)
kernel.cpu_backward("isolayer.kernels.gather_sum.cpu:run_backward", needs="numba")


@kernel.pays
def pays(x: Layout, sources: Layout, ids: Layout, weights: Any, *, context: Context) -> bool:
    """On a GPU the edges are sorted first, which only many wide rows make up for."""
    features = math.prod(x.shape[1:])
    if context.device == "gpu":
        return features >= 32 and ids.size * features >= 2**24
    if context.overhead < 1:  # JAX, whose plain form is the quicker one for narrow rows
        return features >= 8 and ids.size * features >= 2**20
    return ids.size * (features + 4) >= 2**18


@kernel.examples
def examples(*, count: int | None = None) -> list[tuple[Any, ...]]:
    """For each rank: a segment of several tiles, an empty one, and ids that are out of range."""
    rng, nodes, segments = np.random.default_rng(0), 5, 4 if count is None else count
    sources = rng.integers(-nodes, nodes - 1, 45)
    ids = rng.choice([0, 0, 0, 0, 0, 0, 2, -1, segments, -segments - 1], len(sources))
    shapes = [((), ()), ((1,), (1,)), ((19,), (1,)), ((1, 9), (1, 1))]
    shapes += [((3, 9), (1, 1)), ((3, 9), (3, 1)), ((3, 1), (3, 1))]
    sizes = [segments] if count is None else []
    return [
        (rng.normal(size=(nodes, *row)), sources, ids, rng.normal(size=(len(ids), *own)), *sizes)
        for row, own in shapes
    ]
