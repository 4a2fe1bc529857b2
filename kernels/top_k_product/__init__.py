"""Top-k and a product with a matrix, of which it reads only the kept rows.

Neither pass adds atomically, so both give the same bits on every run.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout, keep_top_k
from isolayer.spec.ir.values import Array

kernel = Kernel(
    "top_k_product",
    dtypes=keep_top_k.INFINITY_BITS,
    batched=["x"],
    tolerance=1e-3,
    is_verified=True,
)
kernel.triton("isolayer.kernels.top_k_product.gpu:launch")
kernel.triton_backward("isolayer.kernels.top_k_product.gpu:launch_backward")
kernel.cpu("isolayer.kernels.top_k_product.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.top_k_product.cpu:run_backward", needs="numba")
kernel.pays(keep_top_k.pays)


@kernel.residuals
def chosen_indices(x: Layout, weight: Layout, *, k: int) -> Layout:
    return Layout((*x.shape[:-1], k), "int32")


@kernel.examples
def examples(*, k: int) -> list[tuple[Array, Array]]:
    """Small whole numbers, so that there are ties and little rounding."""
    rng, width = np.random.default_rng(0), 16 * k + 3
    x = rng.integers(-8, 9, (3, width)).astype(float)
    x[:, -1] = 9
    return [(x, rng.integers(-2, 3, (width, 37)).astype(float))]
