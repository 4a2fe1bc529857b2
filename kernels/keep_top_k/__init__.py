"""Top-k in place. Both kernels rank the floats' bits as integers, and look for a threshold.

The key of a float is its magnitude's bits, negated for a negative number, so -0 equals 0. Every NaN
has the key just above infinity's.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}

kernel = Kernel(
    "keep_top_k",
    dtypes=INFINITY_BITS,
    batched=["x"],
    tolerance=0,
    selects=True,
    cpu_takes_16_bits=True,
    is_verified=True,
)
kernel.triton("isolayer.kernels.keep_top_k.gpu:launch")
kernel.cpu("isolayer.kernels.keep_top_k.cpu:run", needs="numba")


@kernel.pays
def pays(x: Layout, *others: Layout, context: Context) -> bool:
    return context.device == "gpu" or x.size >= int(12_288 * context.overhead)


@kernel.examples
def examples() -> list[tuple[Array, int]]:
    """One for each strategy. Every entry has rivals, and the winners stand at both ends."""
    rng = np.random.default_rng(0)
    shapes = (37, 50), (2, 4099), (1, 16_411), (3, 9)
    arrays = [np.round(rng.normal(size=shape) * 16) / 16 for shape in shapes]
    for x in arrays:
        x[..., [0, -1]], x[..., -2] = 8, 0
    arrays[-1][0, 4] = np.nan
    return [(x, x.shape[1] // 3) for x in arrays]
