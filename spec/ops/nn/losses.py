"""A classifier's last product and its loss, as one op."""

import math
from numbers import Integral

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import agree, agree_shapes, demand, show, with_rank
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.indexing import take_along_axis
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.nn.probabilities import log_softmax
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.tensor import Tensor


def _check_shapes(x: Tensor, weight: Tensor, labels: Tensor) -> None:
    message = f"the weight has shape {show(weight.shape)}. Give a matrix, [d, classes]."
    width, classes = with_rank(weight.type.shape, 2, message)
    demand(classes >= 1, "the weight has no columns. Give it one for each class.")
    message = (
        f"x has shape {show(x.shape)}, and the weight {show(weight.shape)}. Give [..., d] and "
        "[d, classes]: check the sizes, or transpose the weight with .T."
    )
    demand(x.ndim >= 1, message)
    agree(x.shape[-1], width, message)
    message = (
        f"x has shape {show(x.shape)}, and the labels {show(labels.shape)}. Give one label for "
        "each row: x's shape without its last axis."
    )
    agree_shapes(tuple(x.shape[:-1]), labels.type.shape, message)


@with_trials(trial(lambda x, w, i: linear_cross_entropy(x, w, i, 1), "... d", "d n", "int[...]"))
@kernel(parts="isolayer.kernels.linear_cross_entropy:kernel")
def _linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    _check_shapes(x, weight, labels)  # so that no part gets labels that would broadcast
    is_class = (labels >= 0) & (labels < weight.shape[1])
    chosen = where(is_class, labels, 0)[..., None]
    chosen.bound = weight.shape[1]
    picked = take_along_axis(log_softmax(widened(x @ weight)), chosen)[..., 0]
    return narrowed(where(is_class, -picked, math.nan), x)


def linear_cross_entropy(
    x: Operand, weight: Operand, labels: Operand, ignore_index: int | None = None
) -> Tensor:
    """For each label, `-log_softmax(x @ weight)` at it. Its kernel never holds all the logits.

    `x` is [..., d], `weight` is [d, classes], and `labels` are ints, [...]. A label that equals
    `ignore_index` has loss and gradient 0. Any other outside 0 to classes - 1 gives NaN.

    >>> x, weight = np.ones((3, 1)), np.log([[1, 3]])
    >>> run(lambda: ops.linear_cross_entropy(x, weight, [0, -100, 2], ignore_index=-100)).round(3)
    array([1.386, 0.   ,   nan])
    """
    with errors_of("linear_cross_entropy"):
        (x, weight), labels = promoted(x, weight, kind="float"), as_tensor(labels)
        if labels.dtype != dtypes.INT:
            raise SpecError(
                f"the labels have dtype {labels.dtype}. Give each class's index, as an int."
            )
        _check_shapes(x, weight, labels)
        if ignore_index is None:
            return _linear_cross_entropy(x, weight, labels)
        if not isinstance(ignore_index, Integral) or isinstance(ignore_index, bool):
            raise SpecError(f"ignore_index is {ignore_index!r}. Give a Python int, or None.")
        is_ignored = labels == int(ignore_index)
        # Padding may hold anything, and a NaN there would reach the weight's gradient.
        x, labels = where(is_ignored[..., None], 0, x), where(is_ignored, -1, labels)
        return where(is_ignored, 0, _linear_cross_entropy(x, weight, labels))
