"""The rational-quadratic spline, fused: each parameter is read once, and nothing is kept."""

import math
from typing import Any

import numpy as np

from isolayer.kernels.machinery.kernel import Example, Kernel, Layout

# As in the op, which this package may not import.
LEAST_SIZE, LEAST_SLOPE = 0.01, 1e-4
SLOPE_SHIFT = math.log(math.expm1(1 - LEAST_SLOPE))


def outputs(*inputs: Layout, backward: bool = False, **attributes: Any) -> tuple[Layout, ...]:
    return inputs[:4] if backward else (inputs[0], inputs[0])


def _examples(bins: int, bound: float, inverse: bool, periodic: bool) -> list[Example]:
    rng, rows = np.random.default_rng(0), 259
    x = rng.uniform(-1.2 * bound, 1.2 * bound, rows)
    sizes = bins, bins, bins if periodic else bins - 1
    return [((x, *(rng.normal(0, 0.5, (rows, size)) for size in sizes)), ())]


KERNEL = Kernel(
    "spline",
    ("float16", "bfloat16", "float32"),
    outputs=outputs,
    gradient="kernel",
    work=lambda x, widths, heights, slopes: math.prod(widths),
    pays_from=(0, 131_072),
    probes=_examples,
    edges=_examples,
    tolerance=1e-3,
)
