"""A product with a masked matrix, then a bias and an activation. It has no CPU kernel.

Neither pass adds atomically, so both give the same bits on every run.
"""

import math

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.spec.ir.values import Array

# With more, `where` and the vendor's matmul are faster unless most blocks are empty.
_MOST_ROWS = 64

kernel = Kernel("masked_product", batched=["x"], is_verified=True)
kernel.triton("isolayer.kernels.masked_product.gpu:launch")
kernel.triton_backward("isolayer.kernels.masked_product.gpu:launch_backward")


@kernel.residuals
def slope(x: Layout, weight: Layout, *others: Layout | None, then: str | None) -> Layout | None:
    """The activation's."""
    return Layout((*x.shape[:-1], weight.shape[1]), x.dtype) if then else None


@kernel.pays
def pays(x: Layout, *others: Layout | None) -> bool:
    return math.prod(x.shape[:-1]) <= _MOST_ROWS


@kernel.examples
def examples(*, biased: bool) -> list[tuple[Array | None, ...]]:
    """Short fractions, so that the sums are exact; and an empty block."""
    rng = np.random.default_rng(0)
    mask = rng.random((67, 69)) < 0.5
    mask[:64, :64] = False
    x, weight, bias = (rng.integers(-3, 4, shape) / 4 for shape in [(35, 67), (67, 69), (69,)])
    return [(x, weight, bias if biased else None, mask)]
