"""Differentiates, trains and places TensorFlow modules for the conformance suite."""

import functools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from isolayer.backends import cast, driving, move
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import to_numpy


class Driver(driving.Driver):
    compilers = ("tf.function", "XLA")
    wanted = "a tf.Module or a Keras layer"
    _compiled: Any = None

    def _is_a_model(self) -> bool:
        return hasattr(self.model, "trainable_variables")

    @staticmethod
    def prepare() -> list[str]:
        [cpu], logical = (
            tf.config.list_physical_devices("CPU"),
            tf.config.LogicalDeviceConfiguration(),
        )
        tf.config.set_logical_device_configuration(cpu, [logical] * 2)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        gpus = map(
            tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")
        )
        return [details.get("device_name", "GPU") for details in gpus]

    @contextmanager
    def second_device(self) -> Iterator[tuple[Any, str]]:
        """Models start on the default device, which is the GPU if there is one."""
        device = tf.config.list_logical_devices("CPU")[-1].name
        yield device, f"{device}, moved from {Driver.device_of(tf.identity(0.0))}"

    @staticmethod
    def to_numpy(array: Any) -> NDArray[Any]:
        return np.array(to_numpy(tf.convert_to_tensor(array)))

    @staticmethod
    def device_of(array: Any) -> str:
        spec = tf.DeviceSpec.from_string(_unboxed(array).device)
        return f"/device:{spec.device_type}:{spec.device_index}"

    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for path, values in arrays.items():
            old = self.array(path)
            values = values.astype(tf.as_dtype(old.dtype).as_numpy_dtype)
            if hasattr(old, "assign"):
                old.assign(values)
            else:
                new = tf.identity(values) if tf.is_tensor(old) else values
                driving.replace_attribute(self.model, path, new)

    def _trainable_paths(self) -> list[str]:
        paths = {id(self.array(path)): path for path in self.paths}
        variables = enumerate(self.model.trainable_variables)
        # A name alone may be a field's path too: Keras calls every bias "bias".
        return [paths.get(id(x), f"trainable_variables[{at}] ({x.name})") for at, x in variables]

    def trainables(self) -> set[str]:
        return set(self._trainable_paths())

    def move(self, device: Any) -> None:
        if self.is_generated:
            move(self.model, device)
            return
        values = {path: self.to_numpy(self.array(path)) for path in self.paths}
        with tf.device(device):  # a variable stays where it was made
            self.model = self._make()
            self.write(values)

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        if not self.is_generated:
            raise driving.NotApplicableError("TensorFlow has no way to cast a hand-written module")
        cast(self.model, dtype)

    def restore(self, source: Self) -> None:
        with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
            file = tf.train.Checkpoint(model=source.model).write(str(Path(folder, "model")))
            tf.train.Checkpoint(model=self.model).read(file).assert_consumed()

    def _gradients(self, call: driving.Invocation, tensors: Any, upstream: Any) -> Any:
        varied = {name: tensors[name] for name in call.float_names()}
        method, (args, kwargs) = driving.bound_method(self.model, call.method), call.split(tensors)
        given = iter(upstream)
        upstream = [None if g is None else next(given) for g in call.upstream]
        with tf.GradientTape() as tape:
            tape.watch(varied)
            result = method(*args, **kwargs, **driving.mode_keyword(method, call.training))
            outputs = driving.as_outputs(result)
            pairs = [
                (y, g) for y, g in driving.with_upstream(outputs, upstream) if y.dtype.is_floating
            ]
        sources = varied, [*map(_unboxed, self.model.trainable_variables)]
        if not pairs:
            return outputs, tf.nest.map_structure(lambda _: None, sources)
        seeds = [tf.cast(g, y.dtype) for y, g in pairs]
        return outputs, tape.gradient([y for y, _ in pairs], sources, seeds)

    def differentiate(
        self, call: driving.Invocation, manner: str, device: Any = None
    ) -> driving.Outcome:
        with tf.device(device):
            given = call.arrays(), [g for g in call.upstream if g is not None]
            tensors, upstream = tf.nest.map_structure(lambda x: tf.identity(x.copy()), given)
            run = functools.partial(self._gradients, call)
            if manner != driving.EAGER:
                run = self._compiled = self._compiled or self._compile(call, manner, upstream)
            outputs, (by_input, self._slopes) = run(tensors, upstream)
        by_path = dict(zip(self._trainable_paths(), self._slopes, strict=True))
        used = self._variables_of(call, tensors) if device else ()
        return driving.Outcome(outputs, by_input, by_path, used=used)

    def _variables_of(self, call: driving.Invocation, tensors: Any) -> Sequence[Any]:
        """Eager mode copies a misplaced variable in silence, where XLA would raise."""
        method, (args, kwargs) = driving.bound_method(self.model, call.method), call.split(tensors)
        run = functools.partial(
            method, *args, **kwargs, **driving.mode_keyword(method, call.training)
        )
        try:
            return tf.function(lambda: run(), autograph=False).get_concrete_function().variables
        except Exception:  # whether it can be traced is for another check
            return getattr(self.model, "variables", ())

    def _compile(self, call: driving.Invocation, manner: str, upstream: Any) -> Any:
        signature = None
        if self.is_generated and manner != "XLA":
            arrays = call.arrays().items()
            specs = {name: tf.TensorSpec(call.open_shapes[name], x.dtype) for name, x in arrays}
            signature = [specs, [*map(tf.TensorSpec.from_tensor, upstream)]]
        return tf.function(
            lambda tensors, upstream: self._gradients(call, tensors, upstream),
            signature,
            autograph=not self.is_generated,  # generated code has no use for it, and it is slow
            jit_compile=manner == "XLA",
        )

    def train(self) -> None:
        pairs = zip(self._slopes, self.model.trainable_variables, strict=True)
        given = [(g, variable) for g, variable in pairs if g is not None]
        # Keras's own is ten times as slow, but only it knows the constraints of its variables.
        is_keras = any(_unboxed(variable) is not variable for _, variable in given)
        kind = tf.keras.optimizers.SGD if is_keras else tf.compat.v1.train.MomentumOptimizer
        optimizer = kind(driving.LEARNING_RATE, driving.MOMENTUM)
        for _ in range(driving.STEPS if given else 0):
            optimizer.apply_gradients([(driving.WEIGHT_DECAY * x + g, x) for g, x in given])

    def record(self, call: driving.Invocation) -> tuple[driving.Outcome, Iterable[Any]]:
        with private.recording() as tensors:
            outcome = self.differentiate(call, driving.EAGER)
        return outcome, (x for x in tensors if x.dtype.is_numeric or x.dtype.is_bool)


def _unboxed(array: Any) -> Any:
    """Keras keeps each of TensorFlow's variables in one of its own."""
    is_boxed = not isinstance(array, tf.Variable | tf.Tensor) and hasattr(array, "value")
    return array.value if is_boxed else array
