"""Gamma, beta and categorical draws."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from frameworks import each_framework, gradients, run
from installed import tf, torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops

COUNT = 20_000
CONCENTRATIONS = np.float32([1e-30, 1e-3, 0.3, 1, 4.5, 1e3, 1e7])
LOGITS = np.float32([[0, -np.inf, 1, -2], [1e4, 1e4, -np.inf, 0]])
DRAWS = as_layer(
    lambda a, logits: (
        ops.random.gamma((COUNT, 7), a, 2),
        ops.random.gamma((COUNT, 7), a, log=True),
        ops.random.beta((COUNT, 7), a, 3 * a),
        ops.random.beta(COUNT, 13, 0.7),
        ops.random.categorical((COUNT, 2), logits),
    ),
    "7",
    "2 4",
)
slow = pytest.mark.slow


def assert_right_distributions(gamma, log_gamma, beta, fixed_beta, classes):
    tests = [scipy.stats.kstest(fixed_beta, scipy.stats.beta(13, 0.7).cdf)]
    for at, a in enumerate(CONCENTRATIONS.astype(float)):
        tests.append(scipy.stats.kstest(log_gamma[:, at], scipy.stats.loggamma(a).cdf))
        if a > 0.1:
            tests.append(scipy.stats.kstest(gamma[:, at], scipy.stats.gamma(a, scale=0.5).cdf))
            tests.append(scipy.stats.kstest(beta[:, at], scipy.stats.beta(a, 3 * a).cdf))
        else:  # most have rounded to an end
            chance = scipy.stats.gamma(a, scale=0.5).sf(1e-20)
            tests.append(scipy.stats.binomtest(int((gamma[:, at] > 1e-20).sum()), COUNT, chance))
            tests.append(scipy.stats.binomtest(int((beta[:, at] > 0.5).sum()), COUNT, 0.25))
    for drawn, chances in zip(
        classes.T, scipy.special.softmax(LOGITS * np.ones(4), 1), strict=True
    ):
        counts, can_be = np.bincount(drawn, minlength=4), chances > 0
        assert not counts[~can_be].any()
        tests.append(scipy.stats.chisquare(counts[can_be], COUNT * chances[can_be]))
    assert min(test.pvalue for test in tests) > 1e-4


def test_the_references_draws_have_their_distributions():
    assert_right_distributions(*lower(DRAWS, "numpy")(CONCENTRATIONS, LOGITS))


@pytest.mark.parametrize(
    "backend", ["torch", pytest.param("jax", marks=slow), pytest.param("tensorflow", marks=slow)]
)
@pytest.mark.parametrize("random", ["native", pytest.param("portable", marks=slow)])
def test_so_have_each_frameworks(backend, random):
    if backend != "jax":
        (torch.manual_seed if backend == "torch" else tf.random.set_seed)(0)
    found = run(lower(DRAWS, backend, random=random), CONCENTRATIONS, LOGITS)
    assert_right_distributions(*found)
    if random == "portable":
        expected = lower(DRAWS, "numpy")(CONCENTRATIONS, LOGITS)
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "backend", ["torch", pytest.param("jax", marks=slow), pytest.param("tensorflow", marks=slow)]
)
@pytest.mark.promises
def test_gradients_are_those_of_the_expectations(backend):
    def means(x):
        shape, (a, b, c) = (100_000, 4), x
        draws = [
            ops.square(ops.random.gamma(shape, a)),
            ops.random.gamma(shape, b, log=True),
            ops.random.beta(shape, c, 2),
        ]
        return ops.mean(ops.stack(draws), 1)

    a = np.array([0.2, 1, 30, 1e6])
    model = lower(as_layer(means, "3 4"), backend, random="portable")
    expected = [2 * a + 1, scipy.special.polygamma(1, a), 2 / (a + 2) ** 2]
    found = gradients(model, [a] * 3)[1]["x"]
    np.testing.assert_allclose(found[:2], expected[:2], 0.04)
    np.testing.assert_allclose(found[2], expected[2], 0.04)


@each_framework
@slow
def test_extreme_concentrations_have_finite_gradients(backend):
    def draws(a):
        shape = (1000, 5)
        return ops.random.gamma(shape, a) + ops.random.beta(shape, a, a) * ops.random.beta(
            shape, 1, a
        )

    y, slopes = gradients(lower(as_layer(draws, "5"), backend), [1e-35, 1e-20, 1e-9, 1e15, 1e30])
    assert np.isfinite(y).all()
    assert np.isfinite(slopes["x"]).all()


@each_framework
@slow
def test_a_16_bit_model_draws_in_float32(backend):
    spec = as_layer(lambda: (ops.random.gamma(500, 1e5, 1e5), ops.random.beta(500, 1e-3, 2e-3)))
    found = run(lower(spec, backend, dtype="float16", random="portable"))
    assert found[0].dtype == found[1].dtype == np.float16
    np.testing.assert_allclose(found, lower(spec, "numpy")(), 1e-3, 1e-6)


def test_bad_values_show():
    def draws(a, logits):
        return ops.random.gamma(3, a), ops.random.beta(3, a, 1), ops.random.categorical(4, logits)

    logits = [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf], [-np.inf, -1e30]]
    found = lower(as_layer(draws, "3", "4 2"), "numpy")([-0.5, np.nan, 0], logits)
    np.testing.assert_array_equal(found[:2], [[np.nan, np.nan, 0]] * 2)
    assert found[2].tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        (lambda x: ops.random.gamma(3, 0), "gamma: concentration is 0. Give a number above 0"),
        (lambda x: ops.random.gamma(3, 1, -1), "rate is -1"),
        (lambda x: ops.random.beta(3, x, np.nan), "beta: b is nan"),
        (lambda x: ops.random.gamma(2, x), "random.gamma: .*broadcast"),
        (lambda x: ops.random.beta((), x, 1), "random.beta: .*broadcast"),
        (lambda x: ops.random.categorical((), ops.stack([x, x])), "categorical: .*broadcast"),
        (lambda x: ops.random.categorical(3, x[0]), "last axis of classes"),
        (lambda x: ops.random.categorical(3, x[:0]), "no class to draw"),
    ],
)
def test_a_bad_call_is_named(call, fragment):
    with pytest.raises(SpecError, match=fragment):
        lower(as_layer(call, "3"), "numpy")


@each_framework
@slow
def test_the_step_of_a_loop_may_draw_them(backend):
    def walk(a):
        def step(x, logits):
            return ops.random.gamma(3, x + 1), ops.random.categorical(5, logits)

        return ops.scan(step, a, LOGITS)

    found, expected = (
        run(lower(as_layer(walk, "3"), name, random="portable"), [0.5, 1, 9])
        for name in (backend, "numpy")
    )
    np.testing.assert_allclose(found[0], expected[0], 1e-4)
    np.testing.assert_array_equal(found[1], expected[1])
