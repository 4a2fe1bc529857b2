"""Top-k and a product with a matrix, of which it reads only the kept rows.

Its residual, kept for the backward kernel, is the chosen indices. Neither pass adds atomically, so
both give the same bits on every run.
"""

import math
from typing import Any

import numpy as np

from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.machinery.kernel import Example, Kernel, Layout


def outputs(
    x: Layout, weight: Layout, *others: Layout, k: int, by: str, backward: bool = False
) -> tuple[Layout, ...]:
    if backward:
        return x, weight
    lead = x.shape[:-1]
    return Layout((*lead, weight.shape[1]), x.dtype), Layout((*lead, k), "int32")


def _examples(k: int, **attributes: Any) -> list[Example]:
    """Small whole numbers, so that there are ties and little rounding."""
    rng, width = np.random.default_rng(0), 16 * k + 3
    x = rng.integers(-8, 9, (3, width)).astype(float)
    x[:, -1] = 9
    return [((x, rng.integers(-2, 3, (width, 37)).astype(float)), ())]


KERNEL = Kernel(
    "top_k_product",
    tuple(INFINITY_BITS),
    outputs=outputs,
    gradient="kernel",
    work=lambda x, weight: math.prod(x),
    pays_from=(12_288, 12_288),
    probes=_examples,
    edges=_examples,
    tolerance=1e-3,
    residuals=1,
    is_product=True,
)
