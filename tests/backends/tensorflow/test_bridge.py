"""These also fail when the private functions of TensorFlow that the bridge uses change."""

import numpy as np
import pytest
import tensorflow as tf

from isolayer.backends import lower
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import SpecError

X = tf.constant(np.random.default_rng(0).normal(size=(3, 5000)), tf.float32)


def top_2(kernels="auto"):
    return lower(TopK(k=2), "tensorflow", kernels=kernels)


def test_the_cpu_kernel_takes_unknown_sizes(routes):
    model = lower(TopK(fraction=0.5), "tensorflow", kernels="require")
    y = tf.function(model, input_signature=[tf.TensorSpec([None, None])])(X)
    np.testing.assert_array_equal(y, lower(TopK(fraction=0.5), "numpy")(X.numpy()))
    assert routes == ["cpu"]


def test_nested_tapes_and_forward_mode():
    def derivatives(model):
        with tf.GradientTape() as outer, tf.autodiff.ForwardAccumulator(X, X) as forward:
            outer.watch(X)
            with tf.GradientTape() as inner:
                inner.watch(X)
                y = model(X) ** 3
            slope = inner.gradient(y, X)
        return outer.gradient(slope, X), forward.jvp(y)

    np.testing.assert_allclose(derivatives(top_2("require")), derivatives(top_2("off")))


def test_xla_takes_the_plain_form(routes):
    model = top_2()
    inner, expected = tf.function(model), model(X)
    np.testing.assert_array_equal(tf.function(lambda x: inner(x), jit_compile=True)(X), expected)
    assert routes == ["cpu"]
    with pytest.raises(SpecError, match="XLA cannot call a CPU kernel"):
        tf.function(top_2("require"), jit_compile=True)(X)


def test_a_saved_model_takes_the_plain_form(tmp_path, routes):
    model = top_2()
    model.serve = tf.function(model.forward, input_signature=[tf.TensorSpec([None, 5000])])
    expected = model.serve(X)
    tf.saved_model.save(model, str(tmp_path))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path)).serve(X), expected)
    assert routes == ["cpu"]


def slope(function, x=X):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(function(x))
    return tape.gradient(y, x)


def test_vectorized_map_keeps_the_gradient():
    def mapped(model):
        return slope(lambda x: tf.vectorized_map(model, x), tf.stack([X, -X]))

    np.testing.assert_allclose(mapped(top_2()), mapped(top_2("off")))
    with pytest.raises(SpecError, match="vectorized_map"):
        mapped(top_2("require"))


def test_a_backward_kernel_takes_the_sparse_gradient_of_a_gather():
    def gathered(kernels):
        model = lower(
            Sequential([TopK(k=2), Dense(32, 3, bias=None)]), "tensorflow", kernels=kernels
        )
        return slope(lambda x: tf.gather(model(x), [0, 0, 2]), X[:, :32])

    np.testing.assert_allclose(gathered("require"), gathered("off"), 1e-5, 1e-6)


@pytest.mark.parametrize("spec", [TopK(k=2), Sequential([TopK(k=2), Dense(32, 3, bias=None)])])
def test_forward_mode_inside_a_traced_function(spec):
    def tangents(kernels, x=X[:, :32]):
        model, scale = lower(spec, "tensorflow", kernels=kernels), tf.constant(2.0)

        def run(x):
            with tf.autodiff.ForwardAccumulator(x, x[::-1]) as of_x:
                y = model(x)
            # Here only the upstream gradient has a tangent.
            with tf.autodiff.ForwardAccumulator(scale, scale) as of_scale:
                gradient = slope(lambda x: scale * model(x), x)
            return of_x.jvp(y), of_scale.jvp(gradient)

        return tf.function(run, autograph=False)(x)

    for got, expected in zip(tangents("require"), tangents("off"), strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(got, expected, 1e-5, 1e-5)
