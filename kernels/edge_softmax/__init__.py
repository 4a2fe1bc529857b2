"""Graph attention's weights: the softmax by ids of `leaky_relu(a[sources] + b[targets])`.

It keeps no scores for the backward pass, which sums their gradients by node in a fixed order.
"""

from typing import Any

import numpy as np

from isolayer.kernels import Kernel, Layout, segment_softmax
from isolayer.kernels.machinery.bound import Context

kernel = Kernel(
    "edge_softmax",
    dtypes=["float16", "bfloat16", "float32", "float64"],
    tolerance=1e-4,
    saves_results=True,
    is_verified=True,
)
kernel.triton("isolayer.kernels.edge_softmax.gpu:launch")
kernel.triton_backward("isolayer.kernels.edge_softmax.gpu:launch_backward")
kernel.cpu("isolayer.kernels.edge_softmax.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.edge_softmax.cpu:run_backward", needs="numba")


@kernel.pays
def pays(
    a: Layout, sources: Layout, b: Layout, targets: Layout, ids: Layout, *, context: Context
) -> bool:
    return segment_softmax.pays(Layout((ids.size, a.shape[1]), a.dtype), ids, context=context)


@kernel.examples
def examples(*, count: int | None = None) -> list[tuple[Any, ...]]:
    """Quarters, so that some scores are exactly 0 and no rounding moves one across it."""
    rng, found = np.random.default_rng(0), []
    for x, ids, *sizes in segment_softmax.examples(count=count):
        a, b = (rng.integers(-8, 9, (nodes, x.shape[1])) / 4 for nodes in (5, 3))
        sources, targets = (rng.integers(-len(table), len(table) - 1, len(ids)) for table in (a, b))
        found.append((a, sources, b, targets, ids, *sizes))
    return found
