"""On a machine with a GPU, not all of TensorFlow runs there. The PTX here would fail if it ran."""

import numpy as np
import pytest
import tensorflow as tf
from kernel_uses import USES, X, assert_close
from pretend_gpu import interpret_launches, trust_kernels

from isolayer.backends import lower
from isolayer.backends.runtime import recipes
from isolayer.backends.tensorflow import bridge
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels.machinery.ptx import XlaCall
from isolayer.layers import TopK
from isolayer.spec import SpecError, ops

FUNCTIONS = {name: function for name, (function, _) in USES.items()}
FUNCTIONS["top-k"] = lambda x: ops.keep_top_k(x, 3)
SIGNATURE = [tf.TensorSpec(X.shape)]


@pytest.fixture(autouse=True)
def has_gpu(first_use, monkeypatch):
    monkeypatch.setattr(bridge, "gpu_architecture", lambda: 90)
    trust_kernels(monkeypatch)
    recipes._load.cache_clear()
    yield
    recipes._load.cache_clear()


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def top_2(kernels="auto"):
    return lower(TopK(k=2), "tensorflow", kernels=kernels)


def holds_ptx(function):
    return XlaCall.target in str(function.get_concrete_function().graph.as_graph_def())


def with_gradient(model):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(model(x))
        return y, tape.gradient(y, x)

    return step


@pytest.mark.parametrize(
    "name", ["top-k", "product", slow("masked"), slow("nearest"), slow("spline")]
)
def test_a_trace_for_the_gpu_also_runs_under_a_cpu_device_and_under_xla(name):
    fast, plain = (
        lower(as_layer(FUNCTIONS[name], "5 33"), "tensorflow", kernels=mode)
        for mode in ("auto", "off")
    )
    step, expected = (
        tf.function(with_gradient(fast), SIGNATURE),
        with_gradient(plain)(tf.constant(X)),
    )
    assert holds_ptx(step)
    with tf.device("CPU:0"):
        assert_close(step(X), expected)
        assert_close(tf.function(step.get_concrete_function(), jit_compile=True)(X), expected)


@pytest.mark.parametrize("with_xla", [False, True])
def test_a_function_that_is_first_called_under_a_cpu_device(with_xla):
    function = tf.function(top_2(), SIGNATURE, jit_compile=with_xla)
    with tf.device("CPU:0"):
        np.testing.assert_array_equal(function(X), top_2("off")(X))
        assert not holds_ptx(function)
    assert holds_ptx(tf.function(top_2(), SIGNATURE, jit_compile=with_xla))


def test_a_dataset_takes_the_cpu_kernel(routes):
    model, batches = top_2("require"), tf.data.Dataset.from_tensor_slices(X).batch(5)
    [y] = batches.map(lambda x: model(x))
    np.testing.assert_array_equal(y, top_2("off")(X))
    assert routes == ["cpu"]


def test_a_dataset_may_call_a_function_that_was_traced_for_the_gpu():
    function = tf.function(top_2(), SIGNATURE)
    assert holds_ptx(function)
    [y] = tf.data.Dataset.from_tensors(X).map(function.get_concrete_function())
    np.testing.assert_array_equal(y, top_2("off")(X))


def test_a_saved_model_holds_no_ptx(tmp_path):
    def saved(model):
        model.serve = tf.function(model.forward, SIGNATURE)
        assert holds_ptx(model.serve)
        tf.saved_model.save(model, str(tmp_path))
        return tf.saved_model.load(str(tmp_path))

    np.testing.assert_array_equal(saved(top_2()).serve(X), top_2("off")(X))
    assert XlaCall.target.encode() not in (tmp_path / "saved_model.pb").read_bytes()
    with pytest.raises(SpecError, match="a SavedModel cannot hold it"):
        saved(top_2("require"))


@pytest.mark.parametrize(
    "name",
    ["masked", slow("spline"), slow("product")],
)
def test_on_its_device_a_graph_takes_the_kernel_with_every_derivative(name, routes, monkeypatch):
    def derivatives(kernels):
        model = lower(as_layer(FUNCTIONS[name], "5 33"), "tensorflow", kernels=kernels)
        step = with_gradient(model)

        def run(x):
            with tf.autodiff.ForwardAccumulator(x, x[::-1]) as forward:
                y = model(x)
            return step(x), with_gradient(lambda x: step(x)[1])(x), forward.jvp(y)

        return tf.function(run, autograph=False)(tf.constant(X))

    interpret_launches(monkeypatch)
    assert_close(derivatives("require"), derivatives("off"))
    assert routes.count("interpret") >= USES[name][1]
