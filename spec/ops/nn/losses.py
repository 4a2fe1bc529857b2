"""A classifier's loss: from its logits, or with its last product as one op."""

import functools
import math
from collections.abc import Callable
from numbers import Integral

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import agree, agree_shapes, demand, show, with_rank
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import take_along_axis
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.nn.probabilities import log_softmax
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    checked_number,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.statistical import mean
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
    return _losses(x @ weight, labels)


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
        _check_labels(labels)
        _check_shapes(x, weight, labels)
        return _ignoring(ignore_index, lambda x, i: _linear_cross_entropy(x, weight, i), x, labels)


def _check_labels(labels: Tensor) -> None:
    if labels.dtype != dtypes.INT:
        raise SpecError(
            f"the labels have dtype {labels.dtype}. Give each class's index, as an int."
        )


def _ignoring(
    index: int | None, loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, labels: Tensor
) -> Tensor:
    if index is None:
        return loss(x, labels)
    if not isinstance(index, Integral) or isinstance(index, bool):
        raise SpecError(f"ignore_index is {index!r}. Give a Python int, or None.")
    is_ignored = labels == int(index)
    # Padding may hold anything, and a NaN there would reach the gradients.
    x, labels = where(is_ignored[..., None], 0, x), where(is_ignored, -1, labels)
    return where(is_ignored, 0, loss(x, labels))


def _losses(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    chosen = where(is_class, labels, 0)[..., None]
    chosen.bound = logits.shape[-1]
    logs = log_softmax(widened(logits))
    picked = take_along_axis(logs, chosen)[..., 0]
    if smoothing:
        picked = (1 - smoothing) * picked + smoothing * mean(logs, -1)
    return narrowed(where(is_class, -picked, math.nan), logits)


@fused(trial(lambda x, i: (cross_entropy(x, i), cross_entropy(x, i, 1, 0.25)), "... n", "int[...]"))
def _cross_entropy(logits: Tensor, labels: Tensor, *, smoothing: float) -> Tensor:
    return _losses(logits, labels, smoothing)


def cross_entropy(
    logits: Operand, labels: Operand, ignore_index: int | None = None, label_smoothing: float = 0
) -> Tensor:
    """For each label, `-log_softmax(logits)` at it. The classes are the last axis.

    A label that equals `ignore_index` has loss and gradient 0. Any other outside 0 to classes - 1
    gives NaN. `label_smoothing` is the share of each target that is spread over all classes.

    >>> logits = np.log([[1, 3], [1, 3]])
    >>> run(lambda: ops.cross_entropy(logits, [0, -100], ignore_index=-100)).round(3)
    array([1.386, 0.   ])
    """
    with errors_of("cross_entropy"):
        [logits], labels = promoted(logits, kind="float"), as_tensor(labels)
        _check_labels(labels)
        message = (
            f"the logits have shape {show(logits.shape)}, and the labels {show(labels.shape)}. "
            "Give [..., classes] and [...], with the classes last."
        )
        demand(logits.ndim >= 1, message)
        agree_shapes(tuple(logits.shape[:-1]), labels.type.shape, message)
        demand(
            logits.shape[-1] >= 1, "the logits have no class. Give their last axis one for each."
        )
        if not 0 <= checked_number("label_smoothing", label_smoothing) <= 1:
            raise SpecError(f"label_smoothing is {label_smoothing}. Give a number from 0 to 1.")
        loss = functools.partial(_cross_entropy, smoothing=label_smoothing)
        return _ignoring(ignore_index, loss, logits, labels)
