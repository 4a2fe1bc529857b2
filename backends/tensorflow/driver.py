"""Differentiates, trains and places TensorFlow models for the conformance suite."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from isolayer.backends import driving
from isolayer.backends.models import places, reach


def prepare() -> None:
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.experimental.enable_tensor_float_32_execution(False)


@contextmanager
def second_device() -> Iterator[tuple[Any, str]]:
    """Models start on the default device, which is the GPU if there is one."""
    device = tf.config.list_logical_devices("CPU")[-1].name
    yield device, f"{device}, moved from {device_of(tf.identity(0.0))}"


def device_of(array: Any) -> str:
    spec = tf.DeviceSpec.from_string(array.device)
    return f"/device:{spec.device_type}:{spec.device_index}"


def write(model: tf.Module, arrays: Mapping[str, NDArray[Any]]) -> tf.Module:
    for path, array in arrays.items():
        variable = reach(model, path)
        variable.assign(array.astype(variable.dtype.as_numpy_dtype))
    return model


def differentiate(model: Any, call: driving.Invocation, device: Any = None) -> driving.Outcome:
    variables = list(model.trainable_variables)

    def run(tensors: dict[str, tf.Tensor], upstream: list[Any]) -> Any:
        varied = {name: tensors[name] for name in call.float_names()}
        with tf.GradientTape() as tape:
            tape.watch(varied)
            arguments = {**call.arguments, **tensors, "training": call.training}
            outputs = driving.as_outputs(getattr(model, call.method)(**arguments))
            loss = driving.weighted_sum(outputs, upstream, tf.reduce_sum) + tf.constant(0.0)
        return outputs, tape.gradient(loss, (varied, variables))

    with tf.device(device):
        inputs = tf.nest.map_structure(
            lambda x: None if x is None else tf.identity(x), (call.arrays(), list(call.upstream))
        )
        # Eager mode copies a misplaced variable in silence, and XLA raises.
        compiled = tf.function(run, jit_compile=True, autograph=False) if device else run
        outputs, (by_input, gradients) = compiled(*inputs)

    def step() -> tf.Module:
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        if pairs:
            rate, decay = driving.LEARNING_RATE, driving.WEIGHT_DECAY
            tf.keras.optimizers.SGD(rate, weight_decay=decay).apply_gradients(pairs)
        return model

    paths = {id(place.array): path for path, place in places(model).items()}
    by_path = {paths.get(id(v), v.name): g for g, v in zip(gradients, variables, strict=True)}
    return driving.Outcome(outputs, by_input, by_path, step)
