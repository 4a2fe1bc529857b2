"""A product for each group of rows.

Both passes sort the rows by group, and gather them as they go. Each entry of a result has one
owner, or is a sum in a fixed order, so nothing is added atomically.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

kernel = Kernel("grouped_matmul", batched=["x", "ids"], is_verified=True)
kernel.triton("isolayer.kernels.grouped_matmul.gpu:launch")
kernel.triton_backward("isolayer.kernels.grouped_matmul.gpu:launch_backward")
kernel.cpu("isolayer.kernels.grouped_matmul.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.grouped_matmul.cpu:run_backward", needs="numba")


@kernel.pays
def pays(x: Layout, weights: Layout, ids: Layout, *, context: Context) -> bool:
    """The plain form sorts, pads and copies matrices. A CPU part pays Python for each group."""
    rows, (groups, n_in, n_out) = ids.size, weights.shape
    # In nanoseconds, for both passes.
    saved = 150 * rows + (rows // 25 + 2 * min(rows, 2 * groups)) * n_in * n_out
    spent = (1_200_000 if context.is_compiled else 800_000) + 25_000 * min(rows, groups)
    return context.device == "gpu" or saved > spent


@kernel.examples
def examples() -> list[tuple[Array, Array, Array]]:
    """Short fractions, so that products are exact. One group fills two tiles, and one is empty."""
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-3, 4, shape) / 4 for shape in [(168, 35), (4, 35, 69)])
    ids = rng.permutation(np.repeat([0, 1, -1], [131, 1, 36]))
    return [
        (x.reshape(*lead, 35), weights, ids.reshape(lead)) for lead in [(168,), (84, 2), (4, 21, 2)]
    ]
