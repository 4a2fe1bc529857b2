"""The rational-quadratic spline, fused: each parameter is read once, and nothing is kept."""

import math

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

# As in the op, which a running model does not import.
LEAST_SIZE, LEAST_SLOPE = 0.01, 1e-4
SLOPE_SHIFT = math.log(math.expm1(1 - LEAST_SLOPE))

kernel = Kernel(
    "spline", batched=["x", "widths", "heights", "slopes"], tolerance=1e-3, is_verified=True
)
kernel.triton("isolayer.kernels.spline.gpu:launch")
kernel.triton_backward("isolayer.kernels.spline.gpu:launch_backward")
kernel.cpu("isolayer.kernels.spline.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.spline.cpu:run_backward", needs="numba")


@kernel.pays
def pays(x: Layout, widths: Layout, *others: Layout, context: Context) -> bool:
    if context.device == "gpu" or not context.is_compiled:
        return True
    return widths.size >= int(131_072 * context.overhead)


@kernel.examples
def examples(*, bins: int, bound: float, periodic: bool) -> list[tuple[Array, ...]]:
    rng, rows = np.random.default_rng(0), 259
    x = rng.uniform(-1.2 * bound, 1.2 * bound, rows)
    sizes = bins, bins, bins if periodic else bins - 1
    return [(x, *(rng.normal(0, 0.5, (rows, size)) for size in sizes))]
