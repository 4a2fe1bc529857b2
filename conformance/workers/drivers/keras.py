"""The driver of Keras layers, which a worker runs on TensorFlow."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Self

import keras

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import places
from isolayer.conformance.workers.drivers import base

find_backend("tensorflow").require_installed()
from isolayer.conformance.workers.drivers import tensorflow  # noqa: E402


class Driver(tensorflow.Driver):
    wanted = "a Keras layer"

    def _is_a_model(self) -> bool:
        return isinstance(self.model, keras.layers.Layer)

    def _remake(self, **options: str) -> None:
        """A Keras variable keeps its device and its dtype, so those take a new layer."""
        paths = [*self.paths]
        if self.is_generated:
            paths += [path for path, x in places(self.model).items() if x.slot.role == "stream"]
        values = self._values(paths)
        self.model = self._make(**options)
        self.write(values)

    def move(self, device: str) -> None:
        with keras.device(device.removeprefix("/device:").lower()):
            self._remake()

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        if not self.is_generated:
            raise base.NotApplicableError("Keras has no way to cast a hand-written layer")
        self._remake(dtype=dtype)

    def restore(self, source: Self) -> None:
        with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
            file = Path(folder, "model.weights.h5")
            _in_a_model(source.model).save_weights(file)
            _in_a_model(self.model).load_weights(file)


def _in_a_model(layer: keras.layers.Layer) -> keras.Model:
    model = keras.Model()
    model.inner, model.built = layer, True
    return model
