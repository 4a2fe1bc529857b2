"""Each layer takes what TensorFlow does to any module: alone, and inside a hand-written one."""

import math

import numpy as np
import pytest
import tensorflow as tf
from catalogue import HOST, SPECS, input_of, model_of

from isolayer.backends import cast


class Host(tf.Module):
    def __init__(self, **options):
        self.own = tf.Variable(np.full(4, 0.5, options.get("dtype", "float32")))
        self.parts = {name: model_of(name, "tensorflow", **options) for name in SPECS}

    def __call__(self, x, training=False):
        outputs = []
        for name, part in self.parts.items():
            given = tf.cast(x > 0, tf.int32) if name == "Embedding" else x * self.own
            y = part(tf.reshape(given, [-1, *SPECS[name][1]]), training=training)
            outputs.append(tf.reshape(y, [-1, math.prod(y.shape[1:])]))
        return tf.concat(outputs, 1)


IN_HOST = pytest.param(HOST, marks=pytest.mark.promises)
each_subject = pytest.mark.parametrize("name", [IN_HOST, *SPECS])
# Tracing takes seconds, and the host holds every layer.
each_to_compile = pytest.mark.parametrize(
    "name", [IN_HOST, *(pytest.param(name, marks=pytest.mark.slow) for name in SPECS)]
)


def make(name, **options):
    options["random"] = "portable"
    return Host(**options) if name == HOST else model_of(name, "tensorflow", **options)


def tensor_for(name, dtype="float32", **options):
    x = input_of(name, **options)
    return tf.constant(x if name == "Embedding" else x.astype(dtype))


def any_batch(name):
    x = tensor_for(name)
    return [tf.TensorSpec([None, *x.shape[1:]], x.dtype)]


def varied(model, x):
    return [*model.trainable_variables, *[x] * x.dtype.is_floating]


def step(model, x, call=None):
    """The output, every gradient, and the buffers afterwards."""
    with tf.GradientTape() as tape:
        tape.watch(varied(model, x))
        y = call(x) if call else model(x, training=True)
        loss = tf.reduce_sum(tf.sin(y))
    gradients = tape.gradient(loss, varied(model, x))
    assert all(isinstance(gradient, tf.Tensor) for gradient in gradients)  # neither None nor slices
    return y, gradients, [tf.identity(buffer) for buffer in model.non_trainable_variables]


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a.numpy().astype(float), b, tolerance, tolerance)


@each_subject
def test_nested_tapes_match_finite_differences(name):
    model, x = make(name, dtype="float64"), tensor_for(name, "float64")
    x = tf.Variable(x) if x.dtype.is_floating else x
    variables, rng = varied(model, x), np.random.default_rng(0)
    directions = [rng.normal(size=variable.shape) for variable in variables]

    def along(gradients):
        return sum(tf.reduce_sum(g * d) for g, d in zip(gradients, directions, strict=True))

    def slope_after(distance):
        for variable, direction in zip(variables, directions, strict=True):
            variable.assign_add(distance * direction)
        return along(step(model, x, model)[1])

    with tf.GradientTape() as outer:
        slope = along(step(model, x, model)[1])
    expected = (slope_after(1e-6) - slope_after(-2e-6)) / 2e-6
    slope_after(1e-6)
    assert_close(along(outer.gradient(slope, variables)), expected, 1e-6)


def test_the_fused_batch_norm_has_the_second_derivative_of_the_plain_one():
    found = []
    for dtype in ("float32", "float64"):
        model, x = make("BatchNorm", dtype=dtype), tf.Variable(tensor_for("BatchNorm", dtype))
        with tf.GradientTape() as outer:
            penalty = tf.reduce_sum(step(model, x)[1][-1] ** 2)
        found.append(outer.gradient(penalty, x))
    assert_close(*found)


@each_to_compile
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.slow
def test_a_function_with_an_unknown_batch(name, jit_compile):
    model, plain = make(name), make(name)
    compiled = tf.function(lambda x: step(model, x), any_batch(name), jit_compile=jit_compile)
    for batch in (3,) if jit_compile else (3, 5):
        x = tensor_for(name, batch=batch)
        assert_close(compiled(x), step(plain, x))
    assert compiled.experimental_get_tracing_count() == 1


@each_subject
def test_a_keras_optimiser_and_a_checkpoint(name, tmp_path):
    model, twin, x = make(name), make(name, seed=1), tensor_for(name)
    _, gradients, buffers = step(model, x)
    if variables := model.trainable_variables:
        before = [variable.numpy() for variable in variables]
        pairs = zip(gradients, variables, strict=False)
        tf.keras.optimizers.AdamW(0.1, weight_decay=0.5).apply_gradients(pairs)
        assert not any(map(np.array_equal, before, variables))
    assert_close(list(model.non_trainable_variables), buffers, 0)
    path = tf.train.Checkpoint(model=model).write(str(tmp_path / "model"))
    tf.train.Checkpoint(model=twin).read(path).assert_consumed()
    assert_close(step(twin, x), step(model, x), 0)


@each_to_compile
def test_a_saved_model_runs_and_trains(name, tmp_path):
    model, archive = make(name), tf.Module()
    archive.model = model
    archive.trained = list(model.trainable_variables)
    archive.train = tf.function(lambda x: model(x, training=True), any_batch(name))
    tf.saved_model.save(archive, str(tmp_path))
    loaded, x = tf.saved_model.load(str(tmp_path)), tensor_for(name, batch=5)
    loaded.trainable_variables, loaded.non_trainable_variables = loaded.trained, []
    assert_close(step(loaded, x, loaded.train)[:2], step(model, x)[:2])


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.006)])
def test_a_cast(name, dtype, tolerance):
    model, x = cast(make(name), dtype), tensor_for(name, dtype)
    y, gradients, _ = step(model, x)
    assert {tensor.dtype.name for tensor in (y, *gradients)} == {dtype}
    assert_close(y, make(name)(x.numpy(), training=True), tolerance)
