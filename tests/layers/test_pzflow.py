"""Flows beside pzflow itself, which `make bench` installs."""

import numpy as np
import pytest
import scipy.stats

from isolayer import layers
from isolayer.backends import lower

pytestmark = pytest.mark.slow
pzflow, pandas = pytest.importorskip("pzflow"), pytest.importorskip("pandas")
bijectors = pytest.importorskip("pzflow.bijectors")
distributions = pytest.importorskip("pzflow.distributions")

NAMES, GRID = ["a", "b", "c"], np.linspace(-3, 3, 31)
X = np.random.default_rng(0).normal(size=(6, 3))
ERRORS = np.random.default_rng(1).uniform(0.1, 0.5, X.shape)


def twins(factor=1.25):
    """One flow in both libraries. Its colours tie each column to the others."""
    chain = bijectors.Chain(bijectors.ColorTransform(1, [0, 1, 2]), bijectors.Scale(factor))
    ours = layers.Chain([layers.ColorTransform(3, 1, [0, 1, 2]), layers.Scale(factor)])
    return pzflow.Flow(NAMES, chain, distributions.Tdist(3)), layers.Flow(ours, layers.StudentT(3))


def table(x, errors=None):
    if errors is None:
        return pandas.DataFrame(x, columns=NAMES)
    return pandas.DataFrame(np.hstack([x, errors]), columns=NAMES + [f"{n}_err" for n in NAMES])


@pytest.mark.parametrize("name", ["CentBeta", "CentBeta13", "Tdist", "Joint"])
def test_latents(name):
    pairs = ((0.5, -0.3), (0.0, 0.0), (2.0, 1.0))
    beta = distributions.CentBeta(3, 4), pairs, layers.Beta(3, 4, *np.transpose(pairs))
    student = distributions.Tdist(3), 1.5, layers.StudentT(3, 1.5)
    theirs, parameters, spec = {
        "CentBeta": beta,
        "CentBeta13": (distributions.CentBeta13(3), (), layers.SymmetricBeta(3)),
        "Tdist": student,
        "Joint": (
            distributions.Joint(beta[0], student[0]),
            [beta[1], student[1]],
            layers.Joint([beta[2], student[2]]),
        ),
    }[name]
    ours, x = lower(spec, "numpy"), np.random.default_rng(0).uniform(-5.2, 5.2, (500, spec.n))
    np.testing.assert_allclose(ours.log_prob(x), theirs.log_prob(parameters, x), 1e-4)
    columns = zip(ours.sample(9999).T, np.array(theirs.sample(parameters, 9999, 0)).T, strict=True)
    assert min(scipy.stats.ks_2samp(*pair).pvalue for pair in columns) > 1e-3


def test_the_beta_dequantizer():
    x = np.full((9999, 1), 2.0)
    forward = bijectors.Beta13Dequantizer([0])[0](None, 1)[1]
    expected = forward((), pzflow.flow.jnp.asarray(x))[0]
    found = lower(layers.Dequantizer(1, [0], concentration=13), "numpy")(x)[0]
    assert scipy.stats.ks_2samp(found[:, 0], np.array(expected)[:, 0]).pvalue > 1e-3


def test_errors():
    theirs, spec = twins()
    ours, rows = lower(layers.ObservedFlow(spec), "numpy"), table(X, ERRORS)
    found = ours.log_prob(X, errors=ERRORS, samples=200_000)
    np.testing.assert_allclose(found, theirs.log_prob(rows, 200_000, seed=0), atol=0.02)
    found = ours.posterior(X, 0, GRID, errors=ERRORS, samples=20_000)
    expected = theirs.posterior(rows, "a", GRID, err_samples=20_000, seed=0)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_missing_values():
    (theirs, spec), x = twins(), X.copy()
    x[1, 1] = x[2, 2] = x[3, 1:] = np.nan
    midpoints = (np.arange(200) + 0.5) / 20 - 5
    rules = {"flag": np.nan, "b": lambda row: midpoints, "c": lambda row: midpoints}
    ours, bounds = lower(layers.ObservedFlow(spec), "numpy"), np.tile([-5, 5], (*x.shape, 1))
    expected = np.array(theirs.posterior(table(x), "a", GRID, rules))
    found = ours.posterior(x, 0, GRID, bounds=bounds, samples=200)
    np.testing.assert_allclose(np.delete(found, 3, 0), np.delete(expected, 3, 0), 1e-4)
    # With two missing, pzflow takes 200 x 200 points.
    found = ours.posterior(x[3], 0, GRID, bounds=bounds[3], samples=2000)
    np.testing.assert_allclose(found, expected[3], 2e-3)


def test_ensembles():
    flows, specs = zip(*map(twins, (0.5, 1.25, 2.0)), strict=True)
    theirs = pzflow.FlowEnsemble(NAMES, bijectors.Reverse(), N=3)
    theirs._ensemble = dict(zip(theirs._ensemble, flows, strict=True))
    ours, rows = lower(layers.FlowEnsemble(specs), "numpy"), table(X)
    np.testing.assert_allclose(ours.log_prob(X), theirs.log_prob(rows), 1e-4)
    np.testing.assert_allclose(ours.log_probs(X), theirs.log_prob(rows, return_ensemble=True), 1e-4)
    np.testing.assert_allclose(ours.posterior(X, 1, GRID), theirs.posterior(rows, "b", GRID), 1e-4)
