"""The beta, Student's t and joint latents, beside SciPy."""

import numpy as np
import pytest
import scipy.stats
from frameworks import each_framework, gradients, run

from isolayer import layers
from isolayer.backends import lower
from isolayer.spec import SpecError

A, B = np.array([0.5, 1, 3]), np.array([2, 1, 0.7])
BETA = layers.Beta(3, 4, np.log(A), np.log(B))
STUDENT = layers.StudentT(3, np.log(2.5))
X = np.random.default_rng(0).uniform(-5, 5, (200, 3))


def log_prob(spec, x):
    return lower(spec, "numpy").log_prob(x)


def test_densities():
    x = np.concatenate([X, 4 * np.eye(3), -4 * np.eye(3), [[np.nan, 9, 0]]])
    expected = scipy.stats.beta(A, B, -4, 8).logpdf(x).sum(1)
    np.testing.assert_allclose(log_prob(BETA, x), expected)
    assert log_prob(BETA, [-4, 0, -4]) == -np.inf
    for a in (13, 1, 0.5, 1e4):
        expected = scipy.stats.beta(a, a, -4, 8).logpdf(x).sum(1)
        np.testing.assert_allclose(log_prob(layers.SymmetricBeta(3, 4, a), x), expected)
    for df in (0.3, 15.9, 16.1, 30, 1e4):
        expected = scipy.stats.multivariate_t(np.zeros(3), df=df).logpdf(X)
        np.testing.assert_allclose(log_prob(layers.StudentT(3, np.log(df)), X), expected, 1e-10)
    joint = layers.Joint([layers.Normal(1), BETA, STUDENT])
    expected = scipy.stats.norm.logpdf(X[:, 0]) + log_prob(BETA, -X) + log_prob(STUDENT, X)
    np.testing.assert_allclose(log_prob(joint, np.hstack([X[:, :1], -X, X])), expected)


def test_a_nearly_normal_t_keeps_its_digits_in_float32():
    found = run(lower(layers.StudentT(3, np.log(1e12)), "torch"), X, method="log_prob")
    np.testing.assert_allclose(found, log_prob(layers.Normal(3), X), 1e-6)


def test_samples():
    joint = layers.Joint([BETA, layers.SymmetricBeta(1), STUDENT])
    x = lower(joint, "numpy").sample(20_000)
    columns = [*x.T[:5], np.square(x[:, 4:]).mean(1)]
    expected = [scipy.stats.beta(a, b, -4, 8) for a, b in zip(A, B, strict=True)]
    expected += [scipy.stats.beta(13, 13, -5, 10), scipy.stats.t(2.5), scipy.stats.f(3, 2.5)]
    for column, distribution in zip(columns, expected, strict=True):
        assert scipy.stats.kstest(column, distribution.cdf).pvalue > 1e-3


@each_framework
@pytest.mark.slow
def test_an_end_of_the_support_or_a_far_row_spoils_no_gradient(backend):
    joint = layers.Joint([layers.Beta(1), layers.SymmetricBeta(1), layers.StudentT(1)])
    rows = [[1, 1, 1], [5, 0, 0], [-5, 0, 0], [6, 0, 0], [0, 5, 0], [0, 1e30, 0], [0, 0, 1e30]]
    y, slopes = gradients(lower(layers.Flow(layers.Scale(1), joint), backend), rows)
    assert np.isfinite(y[:3]).all()
    assert (y[3:] == -np.inf).all()
    assert all(np.isfinite(slope).all() and slope.any() for slope in slopes.values())


def test_beta_noise_dequantizes():
    model, x = lower(layers.Dequantizer(2, [0], concentration=13), "numpy"), np.full((9999, 2), -3)
    y = model(x)[0]
    assert scipy.stats.kstest(y[:, 0], scipy.stats.beta(13, 13, -3).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(model.inverse(y)[0], x)
    assert not np.array_equal(model(x)[0], y)


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: layers.Beta(2, 0), "'bound' is 0"),
        (lambda: layers.SymmetricBeta(2, concentration=0), "'concentration' is 0"),
        (lambda: layers.Dequantizer(2, [0], concentration=-1), "'concentration' is -1"),
        (lambda: layers.StudentT(0), "'n' is 0"),
        (lambda: layers.Joint(layers.Normal(1)), "Write Joint"),
        (lambda: layers.Joint([layers.Reverse()]), "'latents' is Reverse"),
    ],
)
def test_a_bad_field_is_named(make, fragment):
    with pytest.raises(SpecError, match=fragment):
        make()
