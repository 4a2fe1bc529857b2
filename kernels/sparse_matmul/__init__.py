"""A product with a matrix that is a list of connections. It never holds rows x connections.

Each pass groups the connections by one of their ends. So none adds atomically, and all give the
same bits on every run.
"""

import math
from typing import Any

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context

kernel = Kernel(
    "sparse_matmul",
    dtypes=["float16", "bfloat16", "float32", "float64"],
    batched=["x"],
    is_verified=True,
)
kernel.triton("isolayer.kernels.sparse_matmul.gpu:launch")
kernel.triton_backward("isolayer.kernels.sparse_matmul.gpu:launch_backward")
kernel.cpu("isolayer.kernels.sparse_matmul.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.sparse_matmul.cpu:run_backward", needs="numba")


@kernel.pays
def pays(x: Layout, values: Layout, *ends: Layout, context: Context) -> bool:
    rows = math.prod(x.shape[:-1])
    if context.device == "gpu":  # where the sort takes a dozen launches
        return rows * values.size >= 2**23
    if context.overhead < 1:  # JAX, which fuses the plain form
        return rows >= 16 and rows * values.size >= 2**17
    return (rows + 8) * values.size >= 2**17


@kernel.examples
def examples(*, n_out: int | None = None) -> list[tuple[Any, ...]]:
    """Short fractions, so that the sums are exact. Some connections repeat, or are out of range."""
    rng, width = np.random.default_rng(0), 21 if n_out is None else n_out
    x, values = (rng.integers(-3, 4, shape) / 4 for shape in [(6, 19), (150,)])
    ends = [rng.integers(-size - 1, size + 1, 150) for size in (19, width)]
    sizes = [width] if n_out is None else []
    return [(each, values, *ends, *sizes) for each in (x, x.reshape(2, 3, 19), x[0])]
