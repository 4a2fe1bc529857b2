"""The base class of generated TensorFlow modules."""

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from isolayer.backends import building, describing
from isolayer.backends.loading import PicklesByRecipe
from isolayer.backends.models import places
from isolayer.spec.errors import SpecError


def buffer(values: tf.Tensor, name: str) -> tf.Variable:
    """Under a strategy, what the replicas assign is combined, so that their copies stay equal."""
    kinds = tf.VariableAggregation
    aggregation = kinds.MEAN if values.dtype.is_floating else kinds.ONLY_FIRST_REPLICA
    return tf.Variable(values, trainable=False, name=name, aggregation=aggregation)


def like(variable: tf.Variable, values: tf.Tensor, name: str) -> tf.Variable:
    return tf.Variable(values, name=name) if variable.trainable else buffer(values, name)


class Setup(building.Setup):
    backend = "tensorflow"
    has_generator = True

    def convert(self, array: NDArray[Any], dtype: str) -> tf.Tensor:
        with tf.init_scope():  # a constant must outlive a tf.function that makes the model
            return tf.constant(building.rounded(array, dtype))

    def convert_position(self, position: NDArray[Any]) -> tf.Variable:
        return buffer(super().convert_position(position), "stream")


class Module(PicklesByRecipe, tf.Module):
    def __init__(self, setup: Setup) -> None:
        name = type(self).__name__
        super().__init__(name=None if name.isascii() and name[0] != "_" else "module")
        self._manifest = setup.adopt(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`. Pass `training=True` to train."""
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return describing.tree(self)


def move(model: Module, device: Any) -> Module:
    """A variable cannot change its device, so this makes new ones: move before compiling."""
    device = getattr(device, "name", device)
    with tf.device(device):
        # TensorFlow would quietly use another device in place of one that is missing.
        wanted, actual = (tf.DeviceSpec.from_string(d) for d in (device, tf.identity(0.0).device))
        if actual.make_merged_spec(wanted) != actual:
            names = ", ".join(known.name for known in tf.config.list_logical_devices())
            raise SpecError(f"TensorFlow has no device {device!r}. Use one of: {names}.")
        moved = [(place, _copy(place.array, place.name)) for place in places(model).values()]
    for place, array in moved:
        setattr(place.module, place.name, array)
    return model


def _copy(array: Any, name: str) -> Any:
    if isinstance(array, tf.Variable):
        return like(array, tf.identity(array), name)
    return tf.identity(array)
