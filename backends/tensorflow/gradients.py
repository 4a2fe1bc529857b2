"""How TensorFlow's gradients come, and how they get lost."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from isolayer.backends.live.gradient_report import in_order
from isolayer.backends.runtime.models import Place

WANTED = "the list from tape.gradient(loss, model.trainable_variables), or a dict by path"


def by_path(
    model: tf.Module, trainables: Mapping[str, Place], grads: object
) -> dict[str, Any] | None:
    given = in_order(trainables, model.trainable_variables, grads)
    if given is None:
        return None
    return {
        path: tf.convert_to_tensor(each) if isinstance(each, tf.IndexedSlices) else each
        for path, each in given.items()
    }


def cause(array: tf.Variable, kind: str, is_total: bool, usual: str) -> str:
    cut = "ran outside the GradientTape, or a result went through .numpy() or tf.stop_gradient"
    if kind == "missing":
        return f"the model or the loss {cut}" if is_total else f"its layer {cut}; or {usual}"
    return usual
