"""Bijectors are inverses with the right log-determinants, and flows are densities."""

import numpy as np
import pytest
from frameworks import FRAMEWORKS, each_backend, each_framework, gradients, run
from installed import torch

from isolayer import layers
from isolayer.backends import load, lower, regrow, state
from isolayer.spec import Layer, SpecError, ops, shaped, static

SMALL = {"hidden": (8,)}
BIJECTORS = {
    "spline": layers.SplineCoupling(3, **SMALL),
    "conditional spline": layers.SplineCoupling(3, 2, n_moved=3, **SMALL),
    "periodic spline": layers.SplineCoupling(3, periodic=True, bound=np.pi, **SMALL),
    "free spline": layers.SplineCoupling(3, n_moved=3),
    "rolling": layers.RollingSplineCoupling(3, 2, depth=2, **SMALL),
    "affine": layers.AffineCoupling(3, **SMALL),
    "autoregressive": layers.MaskedAutoregressive(3, 2, **SMALL),
    "roll": layers.Roll(-1),
    "reverse": layers.Reverse(),
    "shuffle": layers.Shuffle(3, seed=1),
    "scale": layers.Scale(-2.5),
    "standard": layers.StandardScaler(3, [1, 2, 3], [0.5, 2, 3]),
    "bounds": layers.ShiftBounds(3, [0, 1, -4], [2, 3, 4]),
    "softplus": layers.InverseSoftplus(3, [0, 2], sharpness=3),
    "color": layers.ColorTransform(3, 0, [2, 0]),
    "chain": layers.Chain([layers.Scale(2), layers.Roll(), layers.AffineCoupling(3, 2, **SMALL)]),
}


def drawn(spec, backend, **options):
    """With no trainable left at 0."""
    model, rng = lower(spec, backend, **options), np.random.default_rng(0)
    paths = [path for path in state(model) if path.endswith(("weight", "bias", "values"))]
    return load(model, state(model) | {p: rng.normal(0, 0.3, state(model)[p].shape) for p in paths})


def rows_for(name, count):
    rng = np.random.default_rng(1)
    x = rng.uniform(0.05 if name == "softplus" else -6, 6, (count, 3))
    return x, *[rng.normal(size=(count, 2))] * bool(getattr(BIJECTORS[name], "n_context", 0))


def jacobians(model, x, *context):
    by_output = torch.autograd.functional.jacobian(lambda x: model(x, *context)[0].sum(0), x)
    return by_output.movedim(1, 0)


@pytest.mark.parametrize("name", BIJECTORS)
def test_the_log_determinant_is_the_jacobians(name):
    model = drawn(BIJECTORS[name], "torch", dtype="float64")
    x, *context = map(torch.tensor, rows_for(name, 50))
    y, log_det = model(x, *context)
    expected = torch.linalg.slogdet(jacobians(model, x, *context)).logabsdet
    torch.testing.assert_close(log_det, expected, rtol=0, atol=1e-8)
    torch.testing.assert_close(model.inverse(y, *context), (x, -expected), rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", BIJECTORS)
@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(name, marks=pytest.mark.slow) for name in FRAMEWORKS[1:])]
)
def test_a_round_trip_in_float32_is_as_good_as_its_conditioning(backend, name):
    model, (x, *context) = drawn(BIJECTORS[name], backend), rows_for(name, 500)
    back = run(model, run(model, x, *context)[0], *context, method="inverse")[0]
    exact = drawn(BIJECTORS[name], "torch", dtype="float64")
    slopes = torch.linalg.svdvals(jacobians(exact, *map(torch.tensor, (x, *context)))).numpy()
    allowance = np.maximum(0.1 / slopes.min(-1), 1) * np.maximum(slopes.max(-1) / 10, 1)
    assert np.all(np.abs(back - x).max(-1) <= 1e-4 * allowance)


def test_fixed_bijectors_by_their_definitions():
    def forward(spec, *row):
        return lower(spec, "numpy")([row])[0][0].tolist()

    assert forward(layers.ColorTransform(5, 3, [1, 3, 4]), 9, 20, 8, 17, 16) == [9, 8, 17, 3, 1]
    assert forward(layers.ShiftBounds(2, [0, 0], [2, 8], bound=4), 0, 6) == [-4, 2]
    assert forward(layers.Roll(), 1, 2, 3) == [3, 1, 2]
    assert forward(layers.Shuffle(4), 0, 1, 2, 3) == [3, 2, 1, 0]
    assert forward(layers.InverseSoftplus(2, [1]), -1, np.log(2)) == pytest.approx([-1, 0])


@each_backend
def test_dequantized_columns_come_back_whole(backend):
    model, x = lower(layers.Dequantizer(2, [0]), backend), np.tile([[4e6, 0.5], [-3, 2]], (200, 1))
    y = run(model, x)[0]
    assert np.array_equal(run(model, y, method="inverse")[0], x)
    assert (y - x)[1::2].mean(0) == pytest.approx([0.5, 0], abs=0.1)


@each_framework
def test_shifted_ends_are_exactly_the_bounds(backend):
    ends = np.sort(np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32), 0)
    y = run(lower(layers.ShiftBounds(200, *ends), backend), ends)[0]
    assert np.array_equal(y, np.repeat([[-5], [5]], 200, 1))


def test_a_periodic_coupling_joins_its_ends():
    model = drawn(BIJECTORS["periodic spline"], "numpy")
    log_dets = model([[np.pi, np.pi, 1], [-np.pi, np.pi, 1], [np.pi, -np.pi, 1]])[1]
    assert log_dets == pytest.approx([log_dets[0]] * 3)


def test_regrowing_cannot_break_the_autoregressive_order():
    model = regrow(drawn(BIJECTORS["autoregressive"], "torch"), 0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    found = jacobians(model, *(torch.tensor(x).float() for x in rows_for("autoregressive", 4)))
    assert not found.triu(1).any()
    assert found[:, 2].all()


ON_A_SQUARE = layers.Flow(
    layers.RollingSplineCoupling(2, depth=2, bins=4, **SMALL), layers.Uniform(2)
)
POSITIVE = layers.Flow(
    layers.Chain([layers.InverseSoftplus(2, [0]), layers.AffineCoupling(2, **SMALL)]),
    layers.Normal(2),
)


@pytest.mark.parametrize(
    "spec",
    [
        layers.SplineFlow(2, depth=2, bins=4, **SMALL),
        layers.MaskedAutoregressiveFlow(2, depth=2, hidden=()),
        ON_A_SQUARE,
        POSITIVE,
    ],
    ids=["spline", "autoregressive", "uniform", "positive"],
)
def test_a_density_integrates_to_one_and_its_samples_follow_it(spec):
    torch.manual_seed(0)
    model, line = drawn(spec, "torch").requires_grad_(False), torch.arange(-20, 20, 0.1) + 0.05
    grid = torch.cartesian_prod(line, line)
    masses = model.log_prob(grid).exp() * 0.1**2
    assert masses.sum() == pytest.approx(1, abs=0.01)
    samples = model.sample(20_000)
    torch.testing.assert_close(samples.tanh().mean(0), masses @ grid.tanh(), rtol=0, atol=0.02)


@each_framework
@pytest.mark.parametrize(("spec", "outside"), [(ON_A_SQUARE, [7, 0]), (POSITIVE, [-1, 0])])
@pytest.mark.slow
def test_an_impossible_row_or_a_nan_poisons_no_other(backend, spec, outside):
    model, good = drawn(spec, backend), [[1, 2], [0.5, -1]]
    expected, slopes = gradients(model, [*good, *good, good[0]], [1, 1, 0, 0, 0], "eager")
    y, found = gradients(model, [*good, outside, [np.nan, 1], [1, np.inf]], None, "eager")
    np.testing.assert_array_equal(y, [*expected[:2], -np.inf, np.nan, -np.inf])
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-5, 1e-6)
        assert slope.any()


class Own(Layer):
    both_ways: object = static()

    @shaped("... n")
    def forward(self, x):
        return self.both_ways(x)

    @shaped("... n")
    def inverse(self, y):
        return self.both_ways(y)


def after_a_log():
    log = Own(lambda x: (ops.log(x), -ops.sum(ops.log(x), -1)))
    return layers.Flow(layers.Chain([log, layers.AffineCoupling(2, **SMALL)]), layers.Normal(2))


@pytest.mark.parametrize(
    ("spec", "row"), [(after_a_log(), [np.nan, 1]), (ON_A_SQUARE, [9.97e36, 0.3])]
)
def test_nor_does_a_nan_before_a_log_or_a_huge_fill_value(spec, row):
    model = drawn(spec, "torch")
    model.log_prob([[1, 2], row])[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "wrong", [lambda x: x, lambda x: (x, x), lambda x: (x, ops.sum(x)), lambda x: (x, x[..., :1])]
)
def test_a_bijector_gives_one_log_determinant_for_each_row(wrong):
    for spec in (layers.Flow(Own(wrong), layers.Normal(2)), layers.Chain([Own(wrong)])):
        with pytest.raises(SpecError, match=r"Own\.\w+ must return"):
            lower(spec, "numpy")(np.ones((2, 2)))


def test_a_posterior_is_the_normalised_density_along_one_column():
    model = drawn(layers.SplineFlow(2, 1, **SMALL), "numpy")
    grid, context = np.linspace(-2, 2, 9) ** 3, np.array([[0.5], [1], [1]])
    found = model.posterior([[np.nan, 1], [0, -1], [0, np.nan]], 0, grid, context)
    density = np.exp(model.log_prob(np.stack([grid, np.ones(9)], -1), context[[0] * 9]))
    np.testing.assert_allclose(found[0], density / np.trapezoid(density, grid))
    assert np.isnan(found).any(-1).tolist() == [False, False, True]
    assert not lower(ON_A_SQUARE, "numpy").posterior([[0, 9]], 0, grid).any()
    assert model.sample(4, context).shape == (3, 4, 2)


@each_backend
def test_a_missing_misshapen_or_needless_context(backend):
    model, x = lower(layers.SplineFlow(1, 2, depth=1, **SMALL), backend), np.zeros((4, 1))
    for call, fragment in (
        (lambda: model.log_prob(x), "needs a context"),
        (lambda: model.sample(3), "needs a context"),
        (lambda: model.posterior(x, 0, [0, 1]), "needs a context"),
        (lambda: model.log_prob(x, np.zeros((4, 3))), r"context has shape \[4, 3\]"),
        (lambda: model.log_prob(x, np.zeros((5, 2))), r"context has shape \[5, 2\]"),
        (lambda: model.posterior(x, 1, [0, 1], np.zeros((4, 2))), "no such column"),
        (lambda: lower(layers.SplineFlow(1), backend)(x, x), "takes no context"),
    ):
        with pytest.raises(SpecError, match=fragment):
            call()


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: layers.SplineFlow(2, bound=0), "'bound' is 0"),
        (lambda: layers.Uniform(2, -1), "'bound' is -1"),
        (lambda: layers.SplineFlow(2, hidden=64), "List each width"),
        (lambda: layers.SplineCoupling(2, n_moved=3), "at most n=2"),
        (lambda: layers.Scale(0), "other than 0"),
        (lambda: layers.StandardScaler(2, std=[1, 0]), "constant column"),
        (lambda: layers.ShiftBounds(1, [1], [1]), "not below"),
        (lambda: layers.Dequantizer(2, [2]), "0 to 1"),
        (lambda: layers.ColorTransform(3, 0, [1, 2]), "one of the magnitudes"),
        (lambda: layers.Chain([layers.Dense(2, 2)]), "log-determinant"),
        (lambda: layers.Chain([layers.Shuffle(2), layers.Shuffle(3)]), r"n = \[2, 3\]"),
        (lambda: layers.Flow(layers.Shuffle(2), layers.Normal(3)), r"\[\.\.\., 2\]"),
        (lambda: layers.SparseAutoencoder(2, 3, 4), "at most n_features=3"),
        (lambda: layers.NearestNeighbors(0), "'k' is 0"),
    ],
)
def test_a_bad_field_is_named(make, fragment):
    with pytest.raises(SpecError, match=fragment):
        lower(make(), "numpy")
