import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run
from installed import torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(3, 5))


def ignoring(x, labels):
    return ops.linear_cross_entropy(x, WEIGHT, labels, ignore_index=2)


@each_backend
def test_it_is_the_negative_log_probability_with_any_leading_axes(backend):
    model = lower(as_layer(ignoring, "... 3", "int[...]"), backend)
    for lead in (), (2, 4), (0,):
        x, labels = RNG.normal(size=(*lead, 3)), np.full(lead, 4)
        expected = np.log(np.exp(x @ WEIGHT).sum(-1)) - (x @ WEIGHT)[..., 4]
        np.testing.assert_allclose(run(model, x, labels), expected, 1e-5, 1e-6, strict=False)


@each_framework
@pytest.mark.parametrize("kernels", ["off", "require"])
def test_an_ignored_label_gives_0_and_one_out_of_range_nan_with_no_gradient(backend, kernels):
    spec = as_layer(lambda x: ops.linear_cross_entropy(x[:4], x[4:], [2, -1, 3, 0], 2), "7 3")
    x = RNG.normal(size=(7, 3))
    x[0] = np.nan
    losses, found = gradients(lower(spec, backend, kernels=kernels), x)
    np.testing.assert_array_equal(losses[:3], [0, np.nan, np.nan])
    assert not found["x"][:3].any()
    assert np.isfinite(found["x"]).all() and found["x"][3:].all()


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_from_logits_it_is_pytorchs(smoothing):
    x, labels = RNG.normal(size=(4, 5)), [4, -100, 0, 2]
    spec = as_layer(lambda x: ops.cross_entropy(x, labels, -100, smoothing), "4 n")
    logits = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels), reduction="none", label_smoothing=smoothing
    )
    x = x + np.array([0, np.nan, 0, 0])[:, None]
    losses, found = gradients(lower(spec, "torch"), x)
    np.testing.assert_allclose(losses, expected.detach(), 1e-5)
    np.testing.assert_allclose(found["x"], torch.autograd.grad(expected.sum(), logits)[0], 0, 1e-6)
