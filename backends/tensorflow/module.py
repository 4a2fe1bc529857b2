"""The base class of generated TensorFlow modules."""

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from isolayer.backends.runtime import edits, reprs
from isolayer.backends.runtime import setup as building
from isolayer.backends.runtime.models import Place, inventory
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.tensorflow.children import call_forward, reads_mode, with_overlooked
from isolayer.spec.errors import SpecError, warn_of_model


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

    def adopt(self, module: Any, /, **statics: object) -> building.Manifest:
        if len(self._lineage) > 1 and not reads_mode(module.__class__):
            parent = self._lineage[-2]
            parent.modeless += (parent.children[-1],)
        return super().adopt(module, **statics)

    def convert(self, array: NDArray[Any], dtype: str) -> tf.Tensor:
        with tf.init_scope():  # a constant must outlive a tf.function that makes the model
            return tf.constant(building.rounded(array, dtype))

    def convert_position(self, position: NDArray[Any]) -> tf.Variable:
        return buffer(super().convert_position(position), "stream")


class Module(PicklesByRecipe, tf.Module):
    def __init__(self, setup: Setup, /, **statics: object) -> None:
        name = type(self).__name__
        super().__init__(name=None if name.isascii() and name[0] != "_" else "module")
        self._manifest = setup.adopt(self, **statics)
        self.__dict__.update(statics)  # which is quicker to read

    def __setattr__(self, name: str, value: Any) -> None:
        edits.check_assignment(self, name, value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`. Pass `training=True` to train."""
        return call_forward(self, args, kwargs)

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().variables, None)

    @property
    def trainable_variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().trainable_variables, True)

    @property
    def non_trainable_variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().non_trainable_variables, False)

    def __repr__(self) -> str:
        return reprs.tree(self)


def move(model: Module, device: Any) -> Module:
    """A variable cannot change its device, so this makes new ones: move before compiling."""
    device = getattr(device, "name", device)
    with tf.device(device):
        # TensorFlow would quietly use another device in place of one that is missing.
        wanted, actual = (tf.DeviceSpec.from_string(d) for d in (device, tf.identity(0.0).device))
        if actual.make_merged_spec(wanted) != actual:
            names = ", ".join(known.name for known in tf.config.list_logical_devices())
            raise SpecError(f"TensorFlow has no device {device!r}. Use one of: {names}.")
        moved = [(place, _copy(place)) for place in inventory(model).places.values()]
    for place, array in moved:
        setattr(place.module, place.name, array)
    return model


def _copy(place: Place) -> Any:
    array, copy = place.array, tf.identity(place.array)
    if place.is_added:
        return array if array.device == copy.device else left_as_it_is(place, "moved")
    return like(array, copy, place.name) if isinstance(array, tf.Variable) else copy


def left_as_it_is(place: Place, change: str) -> tf.Variable:
    warn_of_model(
        f"the variable {place.array.name} is not {change}, since no spec declares it and "
        "TensorFlow cannot change one in place. Make its layer anew."
    )
    return place.array
