"""Writes and casts the arrays of TensorFlow models."""

from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import rounded
from isolayer.backends.runtime.storage import Blocks, gathered, replace_floats
from isolayer.backends.tensorflow.arrays import adopted
from isolayer.backends.tensorflow.module import Module, left_as_it_is, like
from isolayer.spec.ir import dtypes


def obstacle(place: Place, writing: bool) -> str | None:
    if not tf.executing_eagerly():
        return "has no value while a graph is traced. Make this call outside tf.function."
    return None


def write(place: Place, blocks: Blocks) -> None:
    # Assigning slices would need less memory, but would make each later read copy the variable.
    whole = gathered(blocks, place.array)
    place.array.assign(whole if whole.nbytes < 2**16 else adopted(whole))


def cast(model: Module, dtype: str) -> Module:
    """A variable cannot change its dtype, so this makes new ones: cast before compiling."""

    def converted(place: Place) -> Any:
        array, wanted = place.array, dtypes.held_as(place.slot.dtype, dtype)
        if array.dtype == tf.as_dtype(wanted):
            return array
        if place.is_added:
            return left_as_it_is(place, "cast")
        with tf.init_scope(), tf.device(array.device):
            if place.slot.role == "constant":
                original = place.module._manifest.originals[place.name]
                return tf.identity(tf.constant(rounded(original, wanted)))
            return like(array, tf.cast(array, wanted), place.name)

    return replace_floats(model, dtype, converted)
