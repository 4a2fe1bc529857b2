"""Loops and custom gradients under TensorFlow's transformations.

These also fail when the private functions that they use change.
"""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import GRU, LSTM, Dense, MaskedDense, Sequential, TopK
from isolayer.spec import Layer, SpecError, Trainable, child, init, ops, shaped, trainable

slow = pytest.mark.slow
X = tf.constant(np.random.default_rng(0).normal(size=(2, 3, 4)), tf.float32)


@ops.custom_gradient(lambda upstream, y, x, w: (3 * upstream * y, ops.sum(upstream * x, 0)))
def gated(x, w):
    return ops.round(x * w)


@ops.custom_gradient(lambda upstream, y, x: 2 * upstream * ops.cos(x))
def binarized(x):
    return ops.sign(x)


class Quantized(Layer):
    """One custom gradient has a mapped operand, and the other has none."""

    weight: Trainable = trainable("4", default=init.normal(1.0))

    @shaped("batch 4")
    def forward(self, x):
        return gated(x, self.weight) + x * binarized(self.weight)


class Recurrent(Layer):
    """Its step uses a variable, a child, a tensor from outside, ints, and a loop of its own."""

    gain: Trainable = trainable("4", default=init.normal(1.0))

    @child
    def cell(self):
        return MaskedDense(4, 4, init.bernoulli(0.5), "tanh")

    @shaped("batch time 4")
    def forward(self, x):
        start = ops.mean(x, 1)

        def step(carry, row):
            total = ops.scan(lambda c, entry: (c * 0.5 + entry, None), row[:, 0], row, axis=1)[0]
            hidden = self.cell(carry[0]) * self.gain + start * total[:, None]
            return (hidden, carry[1] + 1), hidden

        return ops.scan(step, (start, 0), x, axis=1, reverse=True)[1]


def slopes(call, model, x=X):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(call(x))
    return [y, *tape.gradient(y, [x, *model.trainable_variables])]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert np.any(b)
        np.testing.assert_allclose(a, b, 1e-4, 1e-5)


def traced(function, **options):
    return tf.function(function, autograph=False, **options)


def one_by_one(model):
    return lambda x: tf.stack([model(each) for each in x])


MAPPED = {
    "custom": (Quantized(), "off"),
    "mask": (TopK(k=2), "require"),
    "backward": (Sequential([Dense(4, 32), TopK(k=2), Dense(32, 3, bias=None)]), "require"),
}


@pytest.mark.parametrize(
    ("name", "is_traced_first", "has_tape_inside"),
    [
        ("custom", False, True),
        ("mask", True, False),
        pytest.param("custom", False, False, marks=slow),
        pytest.param("custom", True, False, marks=slow),
        pytest.param("custom", True, True, marks=slow),
        pytest.param("mask", True, True, marks=slow),
        pytest.param("backward", True, False, marks=slow),
        pytest.param("backward", True, True, marks=slow),
    ],
)
def test_vectorized_map_keeps_a_custom_gradient(name, is_traced_first, has_tape_inside):
    spec, kernels = MAPPED[name]
    call = model = lower(spec, "tensorflow", kernels=kernels)
    if is_traced_first:
        call = traced(model)
        call(X[0])

    def step():
        return slopes(lambda x: tf.vectorized_map(call, x), model)

    # There TensorFlow gives None for the variables of any function.
    count = 2 if is_traced_first and has_tape_inside else None
    found = (traced(step) if has_tape_inside else step)()
    assert_close(found[:count], slopes(one_by_one(model), model)[:count])


@slow
@pytest.mark.parametrize("name", MAPPED)
def test_nested_maps_and_a_second_derivative(name):
    spec, kernels = MAPPED[name]
    model, x = lower(spec, "tensorflow", kernels=kernels), tf.stack([X, 1 - X])
    call = traced(model)
    call(X[0])

    def both(function):
        with tf.GradientTape() as outer:
            outer.watch(x)
            first = slopes(function, model, x)
        return [*first, outer.gradient(first[1], x)]

    nested = both(lambda x: tf.vectorized_map(lambda rows: tf.vectorized_map(call, rows), x))
    assert_close(nested, both(one_by_one(one_by_one(model))))


@slow
@pytest.mark.parametrize("name", MAPPED)
def test_a_gradient_for_each_example(name):
    spec, kernels = MAPPED[name]
    model = lower(spec, "tensorflow", kernels=kernels)
    of_one = traced(lambda x: slopes(model, model, x))
    expected = [*map(tf.stack, zip(*map(of_one, X), strict=True))]
    assert_close(tf.vectorized_map(of_one, X), expected)


@pytest.mark.parametrize(
    "spec", [LSTM(4, 3), pytest.param(GRU(4, 3), marks=slow), pytest.param(Recurrent(), marks=slow)]
)
@pytest.mark.parametrize("shape", [X.shape, pytest.param([None, None, 4], marks=slow)])
def test_a_tape_around_a_compiled_scan(spec, shape):
    model = lower(spec, "tensorflow")
    compiled = traced(model, input_signature=[tf.TensorSpec(shape)], jit_compile=True)
    assert_close(slopes(compiled, model), slopes(model, model))


@slow
def test_a_compiled_scan_between_other_functions():
    model = lower(Recurrent(), "tensorflow")
    expected, inner = slopes(model, model), traced(model)
    compiled = traced(lambda x: inner(x), jit_compile=True)
    assert_close(slopes(compiled, model), expected)
    assert_close(slopes(traced(lambda x: compiled(x)), model), expected)
    assert_close(traced(lambda: slopes(compiled, model))(), expected)
    assert_close(traced(lambda: slopes(inner, model), jit_compile=True)(), expected)


@slow
def test_a_tape_inside_a_compiled_function_runs_no_loop_again():
    model = lower(GRU(4, 3), "tensorflow")
    for call in (model, traced(model)):
        with mock.patch.object(tf, "while_loop", wraps=tf.while_loop) as loop:
            traced(functools.partial(slopes, call, model), jit_compile=True)(X)
        assert loop.call_count == 1


@slow
def test_two_tapes_around_a_compiled_scan_are_refused():
    model = lower(GRU(4, 3), "tensorflow")
    with pytest.raises(SpecError, match="no second derivative"), tf.GradientTape():
        slopes(traced(model, jit_compile=True), model)


def tangent(call, x=X):
    with tf.autodiff.ForwardAccumulator(x, x[::-1]) as forward:
        y = call(x)
    return forward.jvp(y)


def smoothed(x):
    return ops.scan(lambda level, row: (ops.tanh(level + row),) * 2, x[:, 0], x, axis=1)[1]


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=slow)])
def test_forward_mode_through_a_traced_scan(jit_compile):
    model = lower(as_layer(smoothed, "batch time n"), "tensorflow")
    found = traced(lambda x: tangent(model, x), jit_compile=jit_compile)(X)
    assert_close([found], [tangent(model)])
    with pytest.raises(SpecError, match="length is unknown"):
        traced(lambda x: tangent(model, x), input_signature=[tf.TensorSpec([2, None, 4])])(X)


@slow
def test_forward_mode_around_a_traced_scan():
    model = lower(as_layer(smoothed, "batch time n"), "tensorflow")
    assert_close([tangent(traced(model))], [tangent(model)])


@slow
def test_forward_mode_along_the_weights_of_a_traced_scan():
    model = lower(Recurrent(), "tensorflow")

    def along_gain():
        with tf.autodiff.ForwardAccumulator(model.gain, tf.ones(4)) as forward:
            y = model(X)
        return [forward.jvp(y)]

    assert_close(traced(along_gain)(), along_gain())


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])
def test_forward_mode_through_a_custom_gradient_is_refused(wrap):
    model = lower(as_layer(binarized, "..."), "tensorflow")
    with pytest.raises(SpecError, match="binarized has its own gradient"):
        wrap(lambda x: tangent(model, x))(X)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda y: ops.max(y, 0),
        pytest.param(lambda y: ops.min(-y, -2, keepdims=True), marks=slow),
        pytest.param(lambda y: ops.max(y[None], (1, 0)), marks=slow),
    ],
)
def test_xla_finds_the_winner_of_an_operand_that_it_rounds_twice(reduce):
    model = lower(as_layer(lambda x: reduce(x * ops.tanh(x) + x[0]), "m n"), "tensorflow")
    compiled = traced(lambda x: slopes(model, model, x), jit_compile=True)
    for x in tf.constant(np.random.default_rng(0).normal(size=(20, 33, 7)), tf.float32):
        assert_close(compiled(x), slopes(model, model, x))


class Branching(Layer):
    gain: Trainable = trainable("4", default=init.normal(1.0))

    @child
    def cell(self):
        return Dense(4, 4, "tanh")

    @shaped("... 4")
    def forward(self, x):
        def step(a):
            return ops.cond(a.sum() > 0, lambda: self.cell(a) - 1, lambda: a * self.gain + x + 2)

        last = ops.while_loop(lambda s: s[1] < 3, lambda s: (step(s[0]), s[1] + 1), (x, 0), 5)[0]
        return ops.cond(x.max() > 0, self.cell, ops.negative, last)


@pytest.mark.parametrize(
    "jit_compile", [pytest.param(False, marks=slow), pytest.param(True, marks=pytest.mark.promises)]
)
def test_a_tape_around_a_function_follows_branches_and_loops(jit_compile):
    model = lower(Branching(), "tensorflow")
    assert_close(slopes(traced(model, jit_compile=jit_compile), model), slopes(model, model))


@slow
def test_mapped_samples_take_their_own_branches():
    model = lower(Branching(), "tensorflow")
    mapped = traced(lambda x: tf.vectorized_map(model, x))
    assert_close(slopes(mapped, model), slopes(one_by_one(model), model))


@slow
def test_forward_mode_follows_branches_and_eager_loops():
    looping = lower(Branching(), "tensorflow")
    spec = as_layer(lambda x: ops.cond(x.max() > 0, lambda: x * x, lambda: x), "...")
    branching = lower(spec, "tensorflow")

    def tangent(model, x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = tf.reduce_sum(tf.sin(model(x)))
        return accumulator.jvp(y)

    for call, model in (tangent, looping), (traced(tangent), branching):
        assert_close([call(model, X)], [tf.reduce_sum(slopes(model, model)[1])])
    with pytest.raises(SpecError, match="forward mode cannot follow a loop"):
        traced(tangent)(looping, X)


@slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_unknown_length_is_combined_in_the_same_order(jit_compile):
    spec = as_layer(lambda x: ops.associative_scan(lambda a, b: 3 * a - b, x, 1), "1 time 1")
    model = lower(spec, "tensorflow")
    signature = [tf.TensorSpec([1, None, 1])]
    function = traced(lambda x: model(x), input_signature=signature, jit_compile=jit_compile)
    for length in (1, 2, 3, 13) if jit_compile else range(20):
        x = tf.range(float(length))[None, :, None]
        np.testing.assert_array_equal(function(x), model(x))
