"""Errors, missing values and ensembles, on Gaussians whose answers have closed forms."""

import functools

import numpy as np
import pytest
import scipy.stats
from frameworks import each_framework, run, tensor
from installed import jax, tf, torch

from isolayer import layers
from isolayer.backends import lower, state
from isolayer.spec import Layer, SpecError, Trainable, ops, shaped, trainable

MIXING = np.array([[1, 0.5, 0], [0, 1, -0.5], [0.25, 0, 1]])
COVARIANCE = MIXING.T @ MIXING
SLOPES = np.array([1, -1, 0.5])  # of the mean, along the context


class Whiten(Layer):
    n_context = 1
    slopes: Trainable = trainable("3", default=SLOPES)

    @shaped("... 3", "... 1")
    def forward(self, x, context):
        z = (x - context * self.slopes) @ np.linalg.inv(MIXING)
        return z, ops.full(x.shape[:-1], -np.log(np.linalg.det(MIXING)))

    @shaped("... 3", "... 1")
    def inverse(self, z, context):
        x = z @ MIXING + context * self.slopes
        return x, ops.full(x.shape[:-1], np.log(np.linalg.det(MIXING)))


FLOW = layers.Flow(Whiten(), layers.Normal(3))
X = np.array([[0.5, -1, 1], [0, np.nan, 1], [np.nan, 0.3, np.nan], [np.nan] * 3])
CONTEXT = np.array([[0.5], [0], [-1], [1]])
ERRORS = np.array([[0.5, 0.2, 0, 0.4], [1, np.nan, 0.3, 0], [0, 0.5, 9, 0.6], [1, 1, 1, 0]])
BOUNDS = np.array([[-7, 7], [-8, 7], [-7, 8], [0, 1]]) * np.array([1, 1.1, 0.9, 1])[:, None, None]
GRID = np.linspace(-2, 2, 9) ** 3


@functools.cache
def observed(backend="numpy"):
    return lower(layers.ObservedFlow(FLOW), backend)


def exact(x, context, errors):
    errors, is_present = np.nan_to_num(errors), ~np.isnan(x)
    covariance = COVARIANCE + np.diag(errors[:3] ** 2) + errors[3] ** 2 * np.outer(SLOPES, SLOPES)
    if not is_present.any():
        return 0
    normal = scipy.stats.multivariate_normal(cov=covariance[np.ix_(is_present, is_present)])
    return normal.logpdf((x - context * SLOPES)[is_present])


@pytest.mark.parametrize(
    ("errors", "tolerance"),
    [(None, 2e-3), (ERRORS, 0.04), pytest.param(-ERRORS, 0.04, marks=pytest.mark.slow)],
)
def test_log_prob_and_posterior_are_the_gaussians(errors, tolerance):
    rows = [*zip(X, CONTEXT, 0 * ERRORS if errors is None else errors, strict=True)]
    found = observed().log_prob(X, CONTEXT, errors, BOUNDS, 20_000)
    np.testing.assert_allclose(found, [exact(*row) for row in rows], atol=tolerance)
    density = np.exp(
        [[exact(np.r_[at, x[1:]], c, np.r_[0, e[1:]]) for at in GRID] for x, c, e in rows]
    )
    found = observed().posterior(X, 0, GRID, CONTEXT, errors, BOUNDS, 5000)
    expected = density / np.trapezoid(density, GRID)[:, None]
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_without_errors_or_bounds_it_is_the_flow():
    flow, x, context = lower(FLOW, "numpy"), X.reshape(2, 2, 3), CONTEXT.reshape(2, 2, 1)
    np.testing.assert_allclose(observed()(x, context), flow(x, context))
    found = observed().posterior(x, 1, GRID, context)
    np.testing.assert_allclose(found, flow.posterior(x, 1, GRID, context))
    assert observed().posterior(X[:0], 1, GRID, CONTEXT[:0], ERRORS[:0], BOUNDS[:0]).shape == (0, 9)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 35])
def test_the_batch_size_changes_no_result(batch_size):
    found, expected = (
        lower(layers.ObservedFlow(FLOW, size), "numpy").posterior(
            X, 2, GRID, CONTEXT, ERRORS, BOUNDS, 7
        )
        for size in (batch_size, 999)
    )
    np.testing.assert_allclose(found, expected)


def test_rows_with_gaps_may_stand_anywhere():
    model, rows = observed(), [0, 1, 0, 0, 2, 0, 1]
    x, context, bounds = X[rows] + np.arange(7)[:, None] / 9, CONTEXT[rows], BOUNDS[rows]
    found = model.posterior(x, 0, GRID, context, bounds=bounds, samples=2000)
    np.testing.assert_allclose(
        found, model.posterior(x, 0, GRID, context, np.zeros((7, 4)), bounds, 2000)
    )


@pytest.mark.promises
def test_each_row_gets_its_own_noise():
    """One sample for each row is how a flow trains on data that is drawn from its errors."""
    model = lower(layers.ObservedFlow(layers.Flow(layers.Scale(1), layers.Normal(1))), "numpy")
    x = np.zeros((5000, 1))
    squares = -2 * model.log_prob(x, errors=x + 1, samples=1) - np.log(2 * np.pi)
    assert scipy.stats.kstest(squares, scipy.stats.chi2(1).cdf).pvalue > 1e-3


@pytest.mark.promises
def test_a_far_row_does_not_underflow():
    x, context = [40, 0, 0], [0]
    found = run(observed("torch"), x, context, np.zeros(4))
    assert found == pytest.approx(lower(FLOW, "numpy")(x, context), 1e-5)


def test_a_missing_context_is_averaged_over():
    contexts = (np.arange(50)[:, None] + 0.5) / 25
    expected = np.exp(lower(FLOW, "numpy")(X[[0] * 50], contexts)).mean()
    found = observed()(X[0], [np.nan], bounds=[[0, 2]] * 4, samples=50)
    assert np.exp(found) == pytest.approx(expected)


@pytest.mark.promises
def test_a_subclass_has_its_own_error_model():
    class Biased(layers.ObservedFlow):
        def perturbed(self, values, errors, noise):
            return values + errors

    found = lower(Biased(FLOW), "numpy")(X[0], [0], [1, 2, 3, 4])
    assert found == pytest.approx(lower(FLOW, "numpy")(X[0] + [1, 2, 3], [4]))


@pytest.mark.promises
def test_a_row_that_cannot_be_integrated_is_nan_and_poisons_no_other():
    model, bounds = observed("torch"), BOUNDS.copy()
    bounds[0], bounds[1, 1], bounds[2, 0], bounds[3, 2] = np.nan, [1, -1], [0, np.inf], np.nan
    y = model(X, CONTEXT, ERRORS, bounds)
    assert y.isnan().tolist() == [False, True, True, True]
    y[0].backward()
    assert model.flow.bijector.slopes.grad.isfinite().all()


@each_framework
@pytest.mark.slow
def test_each_backend_gives_the_references_posterior(backend):
    found, expected = (
        run(
            lower(layers.ObservedFlow(FLOW, 100), name, random="portable"),
            *(X, 2, GRID, CONTEXT, ERRORS, BOUNDS, 20),
            method="posterior",
        )
        for name in (backend, "numpy")
    )
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6)


@each_framework
@pytest.mark.slow
def test_an_ensemble_of_flows_that_draw_fits_inside(backend):
    bijectors = [layers.Chain([layers.Dequantizer(3, [0]), Whiten()]) for _ in range(2)]
    ensemble = layers.FlowEnsemble([layers.Flow(each, layers.Normal(3)) for each in bijectors])
    model = lower(layers.ObservedFlow(ensemble, 5000), backend)
    found = run(model, X[:2], CONTEXT[:2], np.zeros((2, 4)), BOUNDS[:2], 10_000)
    shifts = np.linspace(0.01, 0.99, 50)[:, None] * [1, 0, 0]
    rows = zip(X[:2], CONTEXT[:2], strict=True)
    expected = [np.mean(np.exp([exact(x + s, c, np.zeros(4)) for s in shifts])) for x, c in rows]
    np.testing.assert_allclose(np.exp(found), expected, 0.03)


def test_an_ensemble_is_the_equal_mixture():
    flows = [layers.Flow(Whiten(factor * SLOPES), layers.Normal(3)) for factor in (-9, 0, 9)]
    model, members = lower(layers.FlowEnsemble(flows), "numpy"), [lower(f, "numpy") for f in flows]
    x, context = X[[0, 0]], np.array([[0.1], [-0.2]])
    each = np.stack([member(x, context) for member in members], -1)
    np.testing.assert_allclose(model.log_probs(x, context), each)
    np.testing.assert_allclose(model(x, context), np.log(np.exp(each).mean(-1)))
    density = np.exp(model(np.c_[GRID, x[[0] * 9, 1:]], context[[0] * 9]))
    expected = density / np.trapezoid(density, GRID)
    np.testing.assert_allclose(model.posterior(x, 0, GRID, context)[0], expected)

    picks = np.rint(model.sample(1, np.full((3000, 1), 5))[:, 0] / (45 * SLOPES)).astype(int)
    assert (picks == picks[:, :1]).all()
    assert scipy.stats.chisquare(np.bincount(picks[:, 0] + 1)).pvalue > 1e-3


def test_the_flows_of_an_ensemble_start_and_train_apart():
    flows = [layers.MaskedAutoregressiveFlow(2, hidden=(4,), depth=1) for _ in range(2)]
    model = lower(layers.FlowEnsemble(flows), "torch")
    first, second = (state(flow) for flow in model.flows)
    assert any(not np.array_equal(first[path], second[path]) for path in first)
    model.log_probs(torch.ones(3, 2))[:, 0].sum().backward()
    assert [any(p.grad.any() for p in flow.parameters()) for flow in model.flows] == [True, False]


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        (lambda: layers.ObservedFlow(layers.Normal(2)), "Give a flow"),
        (lambda: layers.ObservedFlow(FLOW, 0), "'batch_size' is 0"),
        (lambda: observed()(X), "needs a context"),
        (lambda: observed()(X, CONTEXT, X), r"errors has shape \[4, 3\]"),
        (lambda: observed()(X, CONTEXT, ERRORS, samples=0), "samples is 0"),
        (lambda: observed().posterior(X, 3, GRID, CONTEXT), "no such column"),
        (lambda: layers.FlowEnsemble([]), "lists none"),
        (lambda: layers.FlowEnsemble([FLOW] * 2), "ties their weights"),
        (lambda: layers.FlowEnsemble([FLOW, layers.SplineFlow(3)]), r"n_context = \[0, 1\]"),
    ],
)
def test_bad_input_is_named(call, fragment):
    with pytest.raises(SpecError, match=fragment):
        call()


@each_framework
@pytest.mark.slow
def test_compiled_calls_agree(backend):
    model = lower(layers.ObservedFlow(FLOW, 100), backend)

    def posterior(x, context, bounds):
        return model.posterior(x, 2, grid, context, bounds=bounds, samples=20)

    grid, *arguments = (tensor(backend, np.float32(x)) for x in (GRID, X, CONTEXT, BOUNDS))
    if backend == "torch":
        compiled = [torch.no_grad()(torch.compile(posterior, fullgraph=True))]
    elif backend == "jax":
        compiled = [jax.jit(posterior)]
    else:
        any_rows = [tf.TensorSpec([None, *x.shape[1:]]) for x in arguments]
        compiled = [tf.function(posterior, any_rows, jit_compile=xla) for xla in (False, True)]
    expected = observed().posterior(X, 2, GRID, CONTEXT, bounds=BOUNDS, samples=20)
    for call in compiled:
        np.testing.assert_allclose(call(*arguments), expected, 1e-4, 1e-6)
