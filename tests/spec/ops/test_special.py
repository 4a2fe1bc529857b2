import numpy as np
import pytest
import scipy.special
import scipy.stats
from frameworks import each_framework, gradients

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops
from isolayer.spec.ops.special import LEAST_CONCENTRATION, LGAMMA, log_gamma_quantile

REGULAR = np.float32([1e-30, 1e-4, 0.5, 1, 2, 9, 1e4, 1e30, -1e-6, -0.5, -2.999, -7.25, -1000.5])
POLES = np.float32([0, -0.0, -1, -40, -1e30, -np.inf])


def test_the_references_lgamma_is_scipys():
    x = REGULAR.astype(float)
    np.testing.assert_allclose(LGAMMA.numpy(x), scipy.special.gammaln(x), 1e-13, 1e-14)
    np.testing.assert_allclose(LGAMMA.pullbacks[0](1, None, x), scipy.special.psi(x), 1e-11)


@each_framework
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(None, marks=pytest.mark.promises),
        pytest.param("inductor", marks=pytest.mark.slow),
    ],
)
def test_lgamma_at_negative_numbers_and_poles(backend, compiler):
    model = lower(as_layer(ops.lgamma, "n"), backend)
    y, slopes = gradients(model, [*REGULAR, *POLES], None, compiler)
    x = REGULAR.astype(float)
    np.testing.assert_allclose(y, [*scipy.special.gammaln(x), *[np.inf] * len(POLES)], 2e-6, 2e-6)
    np.testing.assert_allclose(slopes["x"], [*scipy.special.psi(x), *[0] * len(POLES)], 1e-4)


def test_gamma_quantiles_have_the_promised_rank():
    a = LEAST_CONCENTRATION * np.geomspace(1, 1e5, 300)[:, None]
    z = np.linspace(-5.8, 5.8, 201)
    x = a * np.exp(lower(as_layer(log_gamma_quantile, "m 1", "n"), "numpy")(a, z))
    assert np.abs(scipy.special.gammainc(a, x) - scipy.stats.norm.cdf(z)).max() < 5e-7
