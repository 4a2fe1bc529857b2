"""A product and its cross entropy, a tile of logits at a time.

The forward pass keeps two numbers of each row, from which the backward pass makes the softmax of
the logits again. So the two take four products, where the plain form takes three. Neither adds
atomically, and both give the same bits on every run.
"""

import numpy as np

from isolayer.kernels import Kernel, Layout
from isolayer.spec.ir.values import Array

_FEWEST_LOGITS, _FEWEST_CLASSES = 2**25, 4096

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
def pays(x: Layout, weight: Layout, labels: Layout) -> bool:
    """It is taken for its memory, even where its fourth product costs more than it saves."""
    classes = weight.shape[1]
    return classes >= _FEWEST_CLASSES and labels.size * classes >= _FEWEST_LOGITS


@kernel.examples
def examples() -> list[tuple[Array, Array, Array]]:
    """Short fractions, so that the logits are exact. The classes fill more than one chunk."""
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-3, 4, shape) / 4 for shape in [(69, 35), (35, 261)])
    labels = np.linspace(0, 260, 69).astype(np.int64)
    return [(x, weight, labels), (x.reshape(3, 23, 35), weight, labels.reshape(3, 23))]
