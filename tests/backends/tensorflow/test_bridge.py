"""These also fail when the private functions of TensorFlow that the bridge uses change."""

import re

import numpy as np
import pytest
import tensorflow as tf
from rows import LARGE_CASES

from isolayer.backends import lower
from isolayer.backends.fast_ops import FastOp, KernelWarning
from isolayer.backends.tensorflow import bridge
from isolayer.kernels.ptx import XlaCall, entry_parameters
from isolayer.layers import TopK
from isolayer.spec import SpecError

X = tf.constant(np.random.default_rng(0).normal(size=(3, 2000)), tf.float32)


def top_2(kernels="auto"):
    return lower(TopK(k=2), "tensorflow", kernels=kernels)


def test_the_cpu_kernel_takes_unknown_sizes(routes):
    model = lower(TopK(fraction=0.5), "tensorflow", kernels="require")
    y = tf.function(model, input_signature=[tf.TensorSpec([None, None])])(X)
    assert (np.count_nonzero(y), routes) == (3000, ["cpu"])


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
    model.serve = tf.function(model.forward, input_signature=[tf.TensorSpec([None, 2000])])
    expected = model.serve(X)
    tf.saved_model.save(model, str(tmp_path))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path)).serve(X), expected)
    assert routes == ["cpu"]


@pytest.fixture
def pretend_gpu(first_use, monkeypatch):
    def pretend(architecture):
        monkeypatch.setattr(bridge, "gpu_architecture", lambda: architecture)
        monkeypatch.setattr(bridge, "_device_kind", lambda x: "gpu")

    return pretend


def test_a_gpu_kernel_that_fails_on_first_use_is_replaced(pretend_gpu):
    pretend_gpu(90)  # and XLA for the CPU cannot run PTX
    with pytest.warns(KernelWarning, match="failed on first use"):
        assert np.count_nonzero(tf.function(top_2())(X)) == 6
    with pytest.raises(SpecError, match="failed on first use"):
        top_2("require")(X)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("layout", "k"), LARGE_CASES, ids=["wide", "tall"])
def test_the_gpu_call_matches_the_kernels_parameters(
    layout, k, architecture, pretend_gpu, monkeypatch
):
    pretend_gpu(architecture)
    monkeypatch.setattr(FastOp, "_first_use", lambda *details: None)
    model = lower(TopK(k=k), "tensorflow", kernels="require")

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return y, tape.gradient(y, x)

    text = step.experimental_get_compiler_ir(tf.zeros(layout.shape))(stage="hlo")
    [call] = [line for line in text.splitlines() if XlaCall.target in line]
    ptx = re.sub(r"\\+([0-9A-F]{2})", lambda m: chr(int(m[1], 16)), call)
    outputs, inputs = re.search(r"= \((.*?)\) custom-call\((.*?)\)", call).groups()
    buffers = re.findall(r"\w+\[[\d,]+\]", outputs)
    rows, width = layout.shape
    assert buffers[:2] == [f"f32[{rows},{width}]", f"pred[{rows},{width}]"]
    assert inputs.count("%") + len(buffers) == len(entry_parameters(ptx))
    assert f".target sm_{architecture}" in ptx
    assert f".reqntid {re.search(r'block_x = ([0-9]+)', call)[1]}" in ptx
