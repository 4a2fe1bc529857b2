"""`ops.spline`: its definition, and the places where other implementations lose gradients."""

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import Layer, SpecError, Trainable, ops, shaped, static, trainable
from isolayer.spec.ops.nn import splines


class Spline(Layer):
    bound: float = static()
    inverse: bool = static()
    n_slopes: int = static()
    widths: Trainable = trainable("2")
    heights: Trainable = trainable("2")
    slopes: Trainable = trainable("n_slopes")

    @shaped("n")
    def forward(self, x):
        fields = self.widths, self.heights, self.slopes
        return ops.stack(ops.spline(x, *fields, self.bound, self.inverse))


def two_bins(widths, heights, slopes, inverse=False):
    """From the sizes and slopes themselves."""

    def unconstrained(sizes):
        return np.log(np.divide(sizes, sum(sizes)) - splines.LEAST_SIZE / 2)

    raw = np.log(np.expm1(np.subtract(slopes, splines.LEAST_SLOPE))) - splines.SLOPE_SHIFT
    return Spline(
        sum(widths) / 2, inverse, len(slopes), *map(unconstrained, (widths, heights)), raw
    )


def test_it_is_the_papers_formula():
    x, (s, first, last) = np.linspace(0, 1, 9), (3, 0.5, 4)
    y, log_slope = lower(two_bins([1, 3], [3, 1], [last, first]), "numpy")(x - 2)
    denominator = s + (first + last - 2 * s) * x * (1 - x)
    slope = s**2 * (last * x**2 + 2 * s * x * (1 - x) + first * (1 - x) ** 2) / denominator**2
    np.testing.assert_allclose(y + 2, 3 * (s * x**2 + first * x * (1 - x)) / denominator, 0, 1e-12)
    np.testing.assert_allclose(log_slope, np.log(slope), 0, 1e-12)


@each_framework
@pytest.mark.parametrize("inverse", [False, True])
def test_zeros_give_the_identity_at_edges_and_bounds_too(backend, inverse):
    x, model = [-3, -1, 0, 2, 3], lower(Spline(3, inverse, 1, [0, 0], [0, 0], [0]), backend)
    y, found = gradients(model, x, [[1], [0]])
    np.testing.assert_allclose([*y, found["x"]], [x, [0] * 5, [1] * 5], atol=1e-6)


@each_framework
@pytest.mark.parametrize("inverse", [False, True])
def test_outside_it_is_the_identity_with_no_gradient_for_the_parameters(backend, inverse):
    x = np.float32([3, -3, 1e30, -3e38, 2.001])
    y, found = gradients(lower(two_bins([1, 3], [3, 1], [0.2], inverse), backend), x)
    assert (y.tolist(), found.pop("x").tolist()) == ([x.tolist(), [0] * 5], [1] * 5)
    assert not any(map(np.any, found.values()))


@each_framework
def test_a_steep_bin_that_ends_flat_is_inverted_at_its_top(backend):
    spec = two_bins([3, 1], [1, 3], [10, 0.001], inverse=True)
    y, found = gradients(lower(spec, backend), [2, 2, 2, 2, np.nextafter(np.float32(2), 0)])
    np.testing.assert_allclose(y[0], 2, atol=1e-3)
    assert all(np.isfinite(each).all() for each in (y, *found.values()))


@pytest.mark.parametrize("kernels", ["off", "auto"])
@pytest.mark.parametrize("inverse", [False, True])
def test_rounding_takes_nothing_out_of_the_interval(inverse, kernels):
    def at_the_top(a):
        return ops.spline(ops.full(a.shape[:1], 5.0), a, a * a, a, 5, inverse)[0]

    model = lower(as_layer(at_the_top, "n 16"), "torch", kernels=kernels)
    assert run(model, np.random.default_rng(0).normal(size=(200, 16))).max() == 5


@each_backend
def test_the_inverse_needs_no_earlier_call(backend):
    ahead, back = (lower(two_bins([1, 3], [3, 1], [2], way), backend) for way in (False, True))
    np.testing.assert_allclose(run(ahead, [-1] * 5)[:, 0], [1, np.log(2)], atol=1e-5)
    np.testing.assert_allclose(run(back, [1] * 5)[:, 0], [-1, -np.log(2)], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        *((lambda x, b=b: ops.spline(x, x, x, x, b), "bound") for b in (0, -1, np.nan, None)),
        (lambda x: ops.spline(x, x, x[:2], x, 1), "K, K and K - 1"),
        (lambda x: ops.spline(x, x, x, x[:1], 1), "K, K and K - 1"),
        (lambda x: ops.spline(x, 0, 0, 0, 1), "K, K and K - 1"),
    ],
)
def test_a_bad_call(call, fragment):
    with pytest.raises(SpecError, match=rf"ops\.spline.*{fragment}"):
        lower(as_layer(call, "3"), "numpy")
