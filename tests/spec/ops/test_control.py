"""`scan`, and the two ways to add an op: a gradient of one's own, and a primitive."""

import numpy as np
import pytest
import scipy.special
from frameworks import INSTALLED
from installed import jax, tf, torch
from modes import MODES, run_all

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense
from isolayer.spec import Layer, SpecError, Trainable, child, init, ops, shaped, trainable


@ops.custom_gradient(lambda upstream, result, x: upstream)
def straight_through(x):
    return ops.round(x)


def _scaled_gradient(upstream, result, picks, x, scale, *, factor):
    return None, factor * upstream * scale, None


@ops.custom_gradient(_scaled_gradient)
def scaled(picks, x, scale, *, factor):
    return ops.where(picks, x * scale, np.array([1.0, 2.0, 3.0]))


@ops.custom_gradient(lambda upstream, result, x: 2 * upstream * result)
def exp_with_twice_the_slope(x):
    return ops.exp(x)


@ops.primitive(
    torch="torch.special.erfc(x * rate)",
    jax="jax.scipy.special.erfc(x * rate)",
    tensorflow="tf.math.erfc(x * rate)",
)
def erfc(x, *, rate=1.0):
    return scipy.special.erfc(x * rate)


@ops.primitive(
    shape=lambda x: x[:-2],
    torch="torch.diagonal(x, dim1=-2, dim2=-1).sum(-1)",
    jax="jnp.trace(x, axis1=-2, axis2=-1)",
    tensorflow="tf.reduce_sum(tf.linalg.diag_part(x), -1)",
)
def matrix_trace(x):
    return np.trace(x, axis1=-2, axis2=-1)


def running(x, reverse=False):
    def step(carry, row):
        total, count = carry
        return (total * 0.5 + row, count + 1), (total, row > 0)

    start = ops.zeros(x.shape[1:]), 0
    (total, count), (totals, flags) = ops.scan(step, start, x, reverse=reverse)
    return total, count, totals, flags


def nested(x):
    def outer(carry, row):
        return ops.scan(lambda c, entry: (c + entry * row[0], None), carry, row)[0], carry

    return ops.scan(outer, 0.0, x)


class Recurrent(Layer):
    """Its step reads a field, and calls a child and a function with its own gradient."""

    gain: Trainable = trainable("2", default=init.normal(1.0))

    @child
    def cell(self):
        return Dense(2, 2, "tanh")

    @shaped("batch time 2")
    def forward(self, x):
        def step(hidden, row):
            hidden = self.cell(hidden) * self.gain + exp_with_twice_the_slope(-row * row)
            return hidden, hidden

        return ops.scan(step, ops.zeros((x.shape[0], 2)), x, axis=1)


GRID = np.array([[1, 2], [3, 4], [-5, 6]], np.float32)
ROW = np.array([0.25, 1.75, -3], np.float32)
# The spec, its inputs, its outputs and the gradients of their sum.
CASES = {
    "scan": (
        as_layer(running, "time n"),
        [GRID],
        [[-3.25, 8.5], 3, [[0, 0], [1, 2], [3.5, 5]], GRID > 0],
        [[[1.75] * 2, [1.5] * 2, [1] * 2]],
    ),
    "scan in reverse": (
        as_layer(lambda x: running(x, reverse=True)[2], "time n"),
        [GRID],
        [[[0.5, 7], [-5, 6], [0, 0]]],
        [[[0] * 2, [1] * 2, [1.5] * 2]],
    ),
    "scan of nothing": (
        as_layer(lambda x: (*running(x), ops.scan(lambda _, row: (None, -row), None, x)[1]), "m n"),
        [GRID[:0]],
        [[0, 0], 0, GRID[:0], GRID[:0] > 0, GRID[:0]],
        [GRID[:0]],
    ),
    "scan in a scan": (
        as_layer(nested, "m n"),
        [GRID],
        [19, [0, 3, 24]],
        [[[12, 3], [20, 6], [-4, -5]]],
    ),
    "straight through": (as_layer(straight_through, "n"), [ROW], [[0, 2, -3]], [[1, 1, 1]]),
    "a gradient with options": (
        as_layer(lambda x, s: scaled(x > 0, x, s, factor=-2), "3", "3"),
        [ROW, ROW],
        [[0.0625, 3.0625, 3]],
        [-2 * ROW, [0, 0, 0]],
    ),
    "a primitive": (as_layer(matrix_trace, "n n"), [GRID[:2]], [5], [np.eye(2)]),
}


@pytest.fixture(scope="module", params=MODES)
def results(request):
    backend = request.param.partition("-")[0]
    return run_all(request.param, {k: (lower(c[0], backend), c[1]) for k, c in CASES.items()})


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_every_mode(results, name):
    for found, expected in zip(results[name], CASES[name][2:], strict=True):
        for got, wanted in zip(found, expected, strict=True):
            assert got.shape == np.shape(wanted)
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.promises
def test_conformance_judges_them_and_finds_a_wrong_spelling(checked):
    @ops.primitive(torch="x * x", jax="x * jax.lax.stop_gradient(x)", tensorflow="x + x")
    def squared(x):
        return x * x

    specs = {
        "recurrent": Recurrent(),
        "primitives": as_layer(lambda x: erfc(matrix_trace(x), rate=0.5), "... 2 2"),
        "wrong": as_layer(squared, "n"),
    }
    *right, wrong = (checked(s, checks=["values", "gradients"], examples=2) for s in specs.values())
    assert all(report.ok for report in right), right
    found = {(failure.backend, failure.check) for failure in wrong.failures}
    planted = {("jax", "gradients"), ("tensorflow", "values")}
    assert {pair for pair in planted if pair[0] in INSTALLED} <= found
    assert not {pair for pair in found if pair[0] == "torch" or pair == ("jax", "values")}


def test_a_function_with_its_own_gradient_compiles_for_inference():
    model = lower(as_layer(straight_through, "n"), "torch")
    assert torch.compile(model, backend="eager", fullgraph=True)(torch.tensor(ROW)).tolist() == [
        0,
        2,
        -3,
    ]


def test_a_second_derivative_follows_the_rule():
    spec = as_layer(exp_with_twice_the_slope, "")
    assert jax.grad(jax.grad(lower(spec, "jax")))(0.0) == 4
    assert torch.func.grad(torch.func.grad(lower(spec, "torch")))(torch.tensor(0.0)) == 4
    x = tf.Variable(0.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = lower(spec, "tensorflow")(x)
        slope = inner.gradient(y, x)
    assert outer.gradient(slope, x) == 4


def test_a_missing_spelling_stops_only_its_own_backend():
    @ops.primitive(torch="x + 1")
    def successor(x):
        return x + 1

    spec = as_layer(successor, "n")
    assert lower(spec, "torch")([1]).tolist() == [2]
    with pytest.raises(SpecError, match="successor has no spelling for 'jax'"):
        lower(spec, "jax")


@pytest.mark.parametrize(
    ("spellings", "message"),
    [
        ({"torch": "import os"}, "one expression"),
        ({"torch": np.exp}, "one expression as a string"),
        ({"torch": "jnp.exp(x)"}, "uses 'jnp'"),
        ({"pytorch": "x"}, "for no backend"),
    ],
)
def test_a_bad_spelling_is_refused(spellings, message):
    with pytest.raises(SpecError, match=message):
        ops.primitive(**spellings)(lambda x: x)


def test_an_option_of_a_primitive_stays_text():
    @ops.primitive(torch="x + len(text)")
    def lengthened(x, *, text):
        return x + len(text)

    text = '") + __import__("os").getpid() #\n'
    model = lower(as_layer(lambda x: lengthened(x, text=text), "n"), "torch")
    assert model([0]).tolist() == [len(text)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.custom_gradient(lambda g, y, a: g)(lambda a: a * x)(x), "as an argument"),
        (lambda x: ops.custom_gradient(lambda g, y, a, b: g)(ops.add)(x, x), "1 values for 2"),
        (lambda x: ops.custom_gradient(lambda g, y, a: g)(ops.sum)(x), "gradient of sum has shape"),
        (lambda x: ops.custom_gradient(lambda g, y, a: g)(ops.argmax)(x), "one float"),
    ],
)
def test_a_gradient_that_cannot_be_right_is_refused(function, message):
    with pytest.raises(SpecError, match=message):
        lower(as_layer(function, "3"), "numpy")
