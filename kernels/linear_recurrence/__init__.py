"""`h[t] = a[t] * h[t - 1] + b[t]`, along the last axis but one.

The gradient of b is the same recurrence from the end, `g[t] = a[t + 1] * g[t + 1] + upstream[t]`,
and that of a is `g[t] * h[t - 1]`.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

kernel = Kernel(
    "linear_recurrence", batched=["a", "b"], tolerance=1e-4, saves_results=True, is_verified=True
)
kernel.triton("isolayer.kernels.linear_recurrence.gpu:launch")
kernel.triton_backward("isolayer.kernels.linear_recurrence.gpu:launch_backward")
kernel.cpu("isolayer.kernels.linear_recurrence.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.linear_recurrence.cpu:run_backward", needs="numba")


@kernel.pays
def pays(a: Layout, b: Layout, *, context: Context) -> bool:
    """The plain form pays for each step, except in JAX, whose overhead is the low one."""
    length = b.shape[-2]
    if context.device == "gpu" or (length >= 8 and b.size >= 2**19):
        return True
    return context.overhead >= 1 and length >= (256 if context.is_compiled else 32)


@kernel.examples
def examples() -> list[tuple[Array, Array]]:
    """Two tiles of steps, and sequences that share a tile. The interpreter scans slowly."""
    rng, shapes = np.random.default_rng(0), [(1, 131, 7), (3, 3, 1), (1, 5, 1)]
    return [(rng.uniform(-1, 1, shape), rng.normal(size=shape)) for shape in shapes]
