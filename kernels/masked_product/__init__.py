"""A product with a masked matrix, then a bias and an activation. It has no CPU kernel.

Its arrays are x, the weight, the bias if there is one, and the mask. Its residual, kept
for the backward kernel, is the activation's slope. Neither pass adds atomically, so both give the
same bits on every run.
"""

import math
from typing import Any

import numpy as np

from isolayer.kernels.machinery.kernel import Example, Kernel, Layout

# With more, `where` and the vendor's matmul are faster unless most blocks are empty.
_MOST_ROWS = 64


def outputs(
    *inputs: Layout, biased: bool, then: str | None, backward: bool = False, **attributes: Any
) -> tuple[Layout, ...]:
    x, weight = inputs[:2]
    if backward:
        return inputs[:3] if biased else inputs[:2]
    y = Layout((*x.shape[:-1], weight.shape[1]), x.dtype)
    return y, y if then else Layout((1,), x.dtype)


def _examples(biased: bool, **attributes: Any) -> list[Example]:
    """Short fractions, so that the sums are exact; and an empty block."""
    rng = np.random.default_rng(0)
    shapes: list[tuple[int, ...]] = [(35, 67), (67, 69), (69,)] if biased else [(35, 67), (67, 69)]
    mask = rng.random(shapes[1]) < 0.5
    mask[:64, :64] = False
    return [((*(rng.integers(-3, 4, shape) / 4 for shape in shapes), mask), ())]


def _has_few_rows(x: tuple[int, ...], *others: Any) -> bool:
    return math.prod(x[:-1]) <= _MOST_ROWS


KERNEL = Kernel(
    "masked_product",
    ("float16", "bfloat16", "float32"),
    outputs=outputs,
    gradient="kernel",
    work=None,
    probes=_examples,
    edges=_examples,
    tolerance=2e-3,
    flags=1,
    residuals=1,
    is_product=True,
    pays_on_gpu=_has_few_rows,
)
