"""A trained flow is steeper than one with drawn weights, and must still be a bijection."""

import numpy as np
import pytest
from frameworks import INSTALLED, run
from installed import torch
from two_moons import moons, trained

from isolayer.backends import load, lower, state
from isolayer.layers import SplineFlow


@pytest.mark.slow
def test_each_trained_coupling_round_trips_and_has_its_jacobians_log_determinant():
    arrays = state(trained("torch").model)
    exact = load(lower(SplineFlow(2), "torch", dtype="float64"), arrays).bijector.bijectors
    models = [load(lower(SplineFlow(2), backend), arrays) for backend in INSTALLED]
    rows = np.concatenate([moons(2000, seed=1), np.random.default_rng(0).uniform(-6, 6, (2000, 2))])
    x = torch.tensor(rows)
    for at, bijector in enumerate(exact):
        y, log_det = (each.detach() for each in bijector(x))
        jacobians = torch.autograd.functional.jacobian(lambda x, f=bijector: f(x)[0].sum(0), x)
        expected = torch.linalg.slogdet(jacobians.movedim(1, 0)).logabsdet
        torch.testing.assert_close(log_det, expected, rtol=0, atol=1e-8)
        slopes = log_det.exp().numpy()  # a coupling of two columns moves one
        allowance = np.maximum(1, np.maximum(0.1 / slopes, slopes / 10))
        for model in models:
            own = model.bijector.bijectors[at]
            back = run(own, run(own, x.numpy())[0], method="inverse")[0]
            assert np.all(np.abs(back - x.numpy()).max(-1) <= 1e-4 * allowance)
        x = y
