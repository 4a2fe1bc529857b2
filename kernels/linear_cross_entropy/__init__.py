"""A product and its cross entropy, a tile of logits at a time.

The forward pass keeps two numbers of each row, from which the backward pass makes the softmax of
the logits again. So the two take four products, where the plain form takes three. Neither adds
atomically, and both give the same bits on every run.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import Context
from isolayer.spec.ir.values import Array

_FEWEST_LOGITS, _FEWEST_CLASSES, _WIDEST = 2**26, 4096, 576

kernel = Kernel("linear_cross_entropy", batched=["x", "labels"], is_verified=True)
kernel.triton("isolayer.kernels.linear_cross_entropy.gpu:launch")
kernel.triton_backward("isolayer.kernels.linear_cross_entropy.gpu:launch_backward")
kernel.cpu("isolayer.kernels.linear_cross_entropy.cpu:run", needs="numba")
kernel.cpu_backward("isolayer.kernels.linear_cross_entropy.cpu:run_backward", needs="numba")


@kernel.residuals
def normalizers(x: Layout, weight: Layout, labels: Layout) -> Layout:
    """The largest logit, and the logsumexp above it. Their sum would round the second away."""
    return Layout((*labels.shape, 2), "float32")


@kernel.pays
def pays(x: Layout, weight: Layout, labels: Layout, *, context: Context) -> bool:
    """On a CPU, where the passes over the logits that it saves cost more than its fourth product.

    On a GPU it is taken for its memory, where there are enough classes to fill the card.
    """
    rows, (width, classes) = labels.size, weight.shape
    if rows * classes < _FEWEST_LOGITS or classes < _FEWEST_CLASSES:
        return False
    if context.device == "gpu":
        return True
    # XLA fuses those passes, so a compiled plain form keeps up for longer.
    is_large = not context.is_compiled or rows * classes >= 3 * _FEWEST_LOGITS
    return is_large and width <= min(_WIDEST, rows // 4)


@kernel.examples
def examples() -> list[tuple[Array, Array, Array]]:
    """Short fractions, so that the logits are exact. The classes fill more than one chunk."""
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-3, 4, shape) / 4 for shape in [(69, 35), (35, 261)])
    labels = np.linspace(0, 260, 69).astype(np.int64)
    return [(x, weight, labels), (x.reshape(3, 23, 35), weight, labels.reshape(3, 23))]
