import enum
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest

from isolayer.backends import lower, native, state, wrap
from isolayer.backends.runtime.models import runtime_of
from isolayer.layers import (
    BatchNorm,
    Dense,
    Dropout,
    MaskedDense,
    MultiHeadAttention,
    Sequential,
    TopK,
)
from isolayer.spec import Layer, SpecError, ops, shaped

FIXTURES = Path(__file__).parents[2] / "fixtures"
X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
SHARED = Dense(6, 6, ops.tanh)
SPEC = Sequential(
    [MaskedDense(4, 6, np.tri(4, 6) > 0), BatchNorm(6), SHARED, Dropout(0.1), TopK(k=4), SHARED]
)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def test_fit_save_and_load(tmp_path):
    layer = lower(SPEC, "keras")
    model = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.AdamW(0.02, weight_decay=0.5), "mse")
    before, losses = state(layer), model.fit(X, X[:, :1], 8, 6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    same = {path for path, x in state(layer).items() if np.array_equal(x, before[path])}
    assert same == {"layers.0.mask"}
    again = reloaded(model, tmp_path)
    np.testing.assert_equal(state(again.layers[0]), state(layer))
    np.testing.assert_array_equal(again.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.slow
@pytest.mark.parametrize("below", ["torch", "jax"])
def test_on_kerass_other_backends(below):
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "not built"]
    environment = {**os.environ, "KERAS_BACKEND": below}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


class Sum(Layer):
    @shaped("... 4", "... 4")
    def forward(self, a, b):
        return a + 2 * b


def test_a_users_layer_of_two_inputs_in_a_functional_model(tmp_path):
    inputs = [keras.Input((4,)), keras.Input((4,))]
    model = reloaded(keras.Model(inputs, lower(Sum(), "keras")(*inputs)), tmp_path)
    np.testing.assert_allclose(model.predict([X, X], verbose=0), 3 * X, 1e-6)


def test_loading_runs_no_code_from_the_file():
    layer = lower(Sum(), "keras")
    config = layer.get_config()
    config["spec"][1] = "subprocess:Popen"
    with pytest.raises(SpecError, match="needs the class subprocess:Popen"):
        type(layer).from_config(config)
    with pytest.raises(SpecError, match="Upgrade isolayer"):
        type(layer).from_config({**config, "format": 3})


def test_a_built_class(tmp_path):
    cls = runpy.run_path(str(FIXTURES / "spec_v1_tensorflow.py"))["SmallNet"]
    model = keras.Sequential([keras.Input((2,)), wrap(cls(seed=3), "keras")])
    np.testing.assert_array_equal(reloaded(model, tmp_path)(X[:, :2]), cls(seed=3)(X[:, :2]))


def test_a_file_of_format_1_still_loads():
    import isolayer.backends.keras.runtime  # noqa: F401

    model, expected = (
        keras.saving.load_model(FIXTURES / "layer_v1.keras"),
        lower(SPEC, "numpy", seed=5),
    )
    np.testing.assert_allclose(model.predict(X, verbose=0), expected(X), 1e-4, 1e-5)


def test_attention_whose_child_is_named_output(tmp_path):
    x, mask = X.reshape(16, 2, 4), np.tile(np.eye(2, dtype=bool), (16, 1, 1))
    layer, after = lower(spec := MultiHeadAttention(4, 2), "keras", seed=1), lower(Sum(), "keras")
    inputs = [keras.Input((2, 4)), keras.Input((2, 2), dtype="bool")]
    y = after(layer(inputs[0], mask=inputs[1]), inputs[0])
    assert after.output is y and layer.output.n_in == 4
    model = reloaded(keras.Model(inputs, y), tmp_path)
    expected = lower(spec, "numpy", seed=1)(x, mask=mask) + 2 * x
    np.testing.assert_allclose(runtime_of(layer).to_numpy(model([x, mask])), expected, 1e-4, 1e-5)


def alone(layer):
    return keras.Sequential([keras.Input((4,)), layer])


def test_a_frozen_child_stays_frozen(tmp_path):
    layer = lower(Sequential([Dense(4, 4), Dense(4, 4)]), "keras")
    layer.layers[0].trainable = False
    [again] = reloaded(alone(layer), tmp_path).layers
    assert [each.trainable for each in (again, *again.layers)] == [True, False, True]


class Sign(enum.IntEnum):
    MINUS = 1


class Gain(NamedTuple):
    sign: Sign
    size: float


class Amplifier(Layer):
    gain: Gain

    @shaped("... 4")
    def forward(self, x):
        return x * self.gain.size * (-1 if self.gain.sign is Sign.MINUS else 1)


def test_enums_and_named_tuples_keep_their_classes(tmp_path):
    model = reloaded(alone(lower(Amplifier(Gain(Sign.MINUS, 2.0)), "keras")), tmp_path)
    np.testing.assert_array_equal(runtime_of(model.layers[0]).to_numpy(model(X)), -2 * X)


def test_what_a_file_would_lose_is_refused():
    class Subclass(native(Dense, "keras")):
        pass

    class Doubling(Layer):
        gain: float

        def __post_init__(self):
            object.__setattr__(self, "gain", 2 * self.gain)

        @shaped("... 4")
        def forward(self, x):
            return x * self.gain

    changed = lower(Sequential([Dense(4, 4)]), "keras")
    changed.layers[0] = lower(Dense(4, 4, "tanh"), "keras")
    for layer in (Subclass(4, 4), changed):
        with pytest.raises(SpecError, match="a subclass or a replaced child"):
            layer.get_config()
    with pytest.raises(SpecError, match="__post_init__ changes 'gain'"):
        lower(Doubling(1.0), "keras").get_config()


def test_a_child_saved_without_its_parent(tmp_path):
    decoder = Sequential([Dense(4, 4, "tanh"), Dense(4, 4)])
    child = lower(Sequential([Dense(4, 4), decoder]), "keras", seed=1).layers[1]
    np.testing.assert_equal(state(reloaded(alone(child), tmp_path).layers[0]), state(child))


def test_a_frozen_child_keeps_its_statistics_while_its_sibling_trains():
    layer = lower(Sequential([BatchNorm(2), BatchNorm(2), Dropout(0.5)]), "keras")
    layer.layers[0].trainable = layer.layers[2].trainable = False
    y = keras.ops.convert_to_numpy(layer(np.arange(200.0).reshape(100, 2), training=True))
    assert not state(layer)["layers.0.mean"].any()
    np.testing.assert_allclose(state(layer)["layers.1.mean"], [9.9, 10], rtol=1e-4)
    assert 0.3 < np.mean(y == 0) < 0.7
