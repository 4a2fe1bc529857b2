"""The softmax of each column of a matrix, over the rows that share an id.

The gradient is `y * (upstream - total)`, where `total` is the segment's sum of `y * upstream`.
Every sum is added in a fixed order, so both passes give the same bits on every run.
"""

from typing import Any

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context

kernel = Kernel(
    "segment_softmax",
    dtypes=["float16", "bfloat16", "float32", "float64"],
    tolerance=1e-4,
    saves_results=True,
    is_verified=True,
)
kernel.triton("isolayer.kernels.segment_softmax.gpu:launch")
kernel.triton_backward("isolayer.kernels.segment_softmax.gpu:launch_backward")
kernel.cpu("isolayer.kernels.segment_softmax.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.segment_softmax.cpu:run_backward", needs="numba")


@kernel.pays
def pays(x: Layout, ids: Layout, *, context: Context) -> bool:
    """On a GPU the rows are sorted first, which only many columns make up for."""
    if context.device == "gpu":
        return x.shape[1] >= 8 and x.size >= 2**23
    if context.overhead < 1:  # JAX, whose plain form is the quicker one for few columns
        return x.shape[1] >= 8 and x.size >= 2**19
    return x.size >= (2**17 if context.is_compiled else 2**14)


@kernel.examples
def examples(*, count: int | None = None) -> list[tuple[Any, ...]]:
    """A segment of several tiles, an empty one, and ids that are out of range."""
    rng, segments = np.random.default_rng(0), 4 if count is None else count
    ids = rng.choice([0, 0, 0, 0, 0, 0, 2, -1, segments, -segments - 1], 67)
    sizes = [segments] if count is None else []
    return [(3 * rng.normal(size=(len(ids), columns)), ids, *sizes) for columns in (1, 3)]
