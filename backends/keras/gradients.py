"""How the gradients of a Keras layer come."""

from collections.abc import Mapping
from typing import Any

import keras

from isolayer.backends.live.gradient_report import in_order
from isolayer.backends.runtime.models import Place

WANTED = "a list in the order of trainable_variables, or a dict by path"


def by_path(
    model: keras.layers.Layer, trainables: Mapping[str, Place], grads: object
) -> dict[str, Any] | None:
    return in_order(trainables, model.trainable_variables, grads)


def cause(array: keras.Variable, kind: str, is_total: bool, usual: str) -> str:
    return usual if array.trainable else "its layer has trainable=False"
