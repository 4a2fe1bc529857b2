"""The driver of TensorFlow modules."""

import functools
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
import tensorflow as tf

from isolayer.backends import cast, move
from isolayer.backends.tensorflow import arrays, private
from isolayer.conformance.checks.experiments import EAGER, SGD
from isolayer.conformance.workers.drivers import base
from isolayer.conformance.workers.drivers.base import Invocation, Outcome
from isolayer.spec.ir.values import Array

# The outputs, and the gradients of the arguments and of the trainable variables.
_Gradients: TypeAlias = tuple[Sequence[tf.Tensor], tuple[dict[str, tf.Tensor], list[tf.Tensor]]]


class Driver(base.Driver[tf.Module, tf.Tensor, str]):
    compilers = ("tf.function", "XLA")
    wanted = "a tf.Module or a Keras layer"
    _compiled: Callable[..., _Gradients] | None = None

    def _is_a_model(self) -> bool:
        return hasattr(self.model, "trainable_variables")

    @staticmethod
    def prepare() -> list[str]:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        tf.config.experimental.enable_tensor_float_32_execution(False)
        gpus = map(
            tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")
        )
        return [details.get("device_name", "GPU") for details in gpus]

    @contextmanager
    def second_device(self) -> Iterator[tuple[str, str]]:
        """Models start on the default device, which is the GPU if there is one."""
        device = tf.config.list_logical_devices("CPU")[-1].name
        yield device, f"{device}, moved from {Driver.device_of(tf.identity(0.0))}"

    @staticmethod
    def to_numpy(array: tf.Tensor) -> Array:
        return np.array(arrays.to_numpy(tf.convert_to_tensor(array)))

    @staticmethod
    def device_of(array: tf.Tensor) -> str:
        spec = tf.DeviceSpec.from_string(_unboxed(array).device)
        return f"/device:{spec.device_type}:{spec.device_index}"

    def write(self, arrays: Mapping[str, Array]) -> None:
        for path, values in arrays.items():
            old = self.array(path)
            values = values.astype(tf.as_dtype(old.dtype).as_numpy_dtype)
            if hasattr(old, "assign"):
                old.assign(values)
            else:
                new = tf.identity(values) if tf.is_tensor(old) else values
                base.replace_attribute(self.model, path, new)

    def _trainable_paths(self) -> list[str]:
        paths, variables = self._paths_by_id(), enumerate(self.model.trainable_variables)
        # A name alone may be a field's path too: Keras calls every bias "bias".
        return [paths.get(id(x), f"trainable_variables[{at}] ({x.name})") for at, x in variables]

    def trainables(self) -> set[str]:
        return set(self._trainable_paths())

    def move(self, device: str) -> None:
        if self.is_generated:
            move(self.model, device)
            return
        values = self._values(self.paths)
        with tf.device(device):  # a variable stays where it was made
            self.model = self._make()
            self.write(values)

    def _values(self, paths: Iterable[str]) -> dict[str, Array]:
        return {path: self.to_numpy(self.array(path)) for path in paths}

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        if not self.is_generated:
            raise base.NotApplicableError("TensorFlow has no way to cast a hand-written module")
        cast(self.model, dtype)

    def restore(self, source: Self) -> None:
        with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
            file = tf.train.Checkpoint(model=source.model).write(str(Path(folder, "model")))
            tf.train.Checkpoint(model=self.model).read(file).assert_consumed()

    def _gradients(
        self, call: Invocation, tensors: Mapping[str, tf.Tensor], upstream: Sequence[tf.Tensor]
    ) -> _Gradients:
        varied = {name: tensors[name] for name in call.float_names()}
        given = iter(upstream)
        upstream = [None if g is None else next(given) for g in call.upstream]
        with tf.GradientTape() as tape:
            tape.watch(varied)
            outputs = base.as_outputs(call.on(self.model, tensors), call.result)
            pairs = [
                (y, g) for y, g in base.with_upstream(outputs, upstream) if y.dtype.is_floating
            ]
        sources = varied, [*map(_unboxed, self.model.trainable_variables)]
        if not pairs:
            return outputs, tf.nest.map_structure(lambda _: None, sources)
        seeds = [tf.cast(g, y.dtype) for y, g in pairs]
        return outputs, tape.gradient([y for y, _ in pairs], sources, seeds)

    def differentiate(
        self, call: Invocation, execution: str, device: str | None = None
    ) -> Outcome[tf.Tensor]:
        with tf.device(device):
            given = call.arrays(), [g for g in call.upstream if g is not None]
            tensors, upstream = tf.nest.map_structure(lambda x: tf.identity(x.copy()), given)
            run: Callable[..., _Gradients] = functools.partial(self._gradients, call)
            if execution != EAGER:
                run = self._compiled = self._compiled or self._compile(call, execution, upstream)
            outputs, (by_input, self._last_gradients) = run(tensors, upstream)
        by_path = dict(zip(self._trainable_paths(), self._last_gradients, strict=True))
        used = self._variables_of(call, tensors) if device else ()
        return Outcome(outputs, by_input, by_path, used=used)

    def _variables_of(
        self, call: Invocation, tensors: Mapping[str, tf.Tensor]
    ) -> Sequence[tf.Variable]:
        """Eager mode copies a misplaced variable in silence, where XLA would raise."""
        try:
            run = tf.function(lambda: call.on(self.model, tensors), autograph=False)
            return run.get_concrete_function().variables
        except Exception:  # whether it can be traced is for another check
            return getattr(self.model, "variables", ())

    def _compile(
        self, call: Invocation, execution: str, upstream: Sequence[tf.Tensor]
    ) -> Callable[..., _Gradients]:
        signature = None
        if self.is_generated and execution != "XLA":
            arrays = call.arrays().items()
            specs = {name: tf.TensorSpec(call.open_shapes[name], x.dtype) for name, x in arrays}
            signature = [specs, [*map(tf.TensorSpec.from_tensor, upstream)]]
        return tf.function(
            lambda tensors, upstream: self._gradients(call, tensors, upstream),
            signature,
            autograph=not self.is_generated,  # generated code has no use for it, and it is slow
            jit_compile=execution == "XLA",
        )

    def train(self) -> None:
        pairs = zip(self._last_gradients, self.model.trainable_variables, strict=True)
        given = [(g, variable) for g, variable in pairs if g is not None]
        # Keras's own is ten times as slow, but only it knows the constraints of its variables.
        is_keras = any(_unboxed(variable) is not variable for _, variable in given)
        kind = tf.keras.optimizers.SGD if is_keras else tf.compat.v1.train.MomentumOptimizer
        optimizer = kind(SGD.rate, SGD.momentum)
        for _ in range(SGD.steps if given else 0):
            optimizer.apply_gradients([(SGD.weight_decay * x + g, x) for g, x in given])

    def record(self, call: Invocation) -> tuple[Outcome[tf.Tensor], Iterable[tf.Tensor]]:
        with private.recording() as tensors:
            outcome = self.differentiate(call, EAGER)
        return outcome, (x for x in tensors if x.dtype.is_numeric or x.dtype.is_bool)


def _unboxed(array: tf.Tensor | tf.Variable) -> tf.Tensor | tf.Variable:
    """Keras keeps each of TensorFlow's variables in one of its own."""
    is_boxed = not isinstance(array, tf.Variable | tf.Tensor) and hasattr(array, "value")
    return array.value if is_boxed else array
