"""A product with a masked matrix, then a bias and an activation.

With `transposed`, the matrix and its mask are stored as PyTorch's are: [n_out, n_in].

Neither pass adds atomically, so both give the same bits on every run.
"""

import math

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

# With more, `where` and the vendor's matmul are faster unless most blocks are empty.
_MOST_ROWS = 64

kernel = Kernel("masked_product", batched=["x"], is_verified=True)
kernel.triton("isolayer.kernels.masked_product.gpu:launch")
kernel.triton_backward("isolayer.kernels.masked_product.gpu:launch_backward")
# Release 0.1 had no CPU parts, and so "require" refused nothing there.
kernel.cpu("isolayer.kernels.masked_product.cpu:run", needs="numba", optional=True)
kernel.cpu_backward("isolayer.kernels.masked_product.cpu:run_backward", needs="numba")


@kernel.residuals
def slope(
    x: Layout, weight: Layout, *others: Layout | None, then: str | None, transposed: bool = False
) -> Layout | None:
    """The activation's."""
    return Layout((*x.shape[:-1], weight.shape[0 if transposed else 1]), x.dtype) if then else None


@kernel.pays
def pays(x: Layout, weight: Layout, *others: Layout | None, context: Context) -> bool:
    """On a CPU it must not lose even if the mask keeps everything, which only the call shows."""
    rows = math.prod(x.shape[:-1])
    if context.device == "gpu":
        return rows <= _MOST_ROWS
    fewest = 2**22 if context.is_compiled and rows < 128 else 2**20
    is_large = weight.size >= fewest and min(weight.shape) >= 256
    return is_large and weight.dtype == "float32"  # a 16-bit matrix would be widened at each call


@kernel.examples
def examples(*, biased: bool, transposed: bool = False) -> list[tuple[Array | None, ...]]:
    """Short fractions, so that the sums are exact; and an empty block."""
    rng = np.random.default_rng(0)
    mask = rng.random((67, 69)) < 0.5
    mask[:64, :64] = False
    x, weight, bias = (rng.integers(-3, 4, shape) / 4 for shape in [(35, 67), (67, 69), (69,)])
    if transposed:
        weight, mask = weight.T.copy(), mask.T.copy()
    return [(x, weight, bias if biased else None, mask)]
