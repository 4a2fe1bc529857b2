"""Each import is verified, so to import an operator is to test its translation.

`make imports` runs PyTorch's own samples. These are the cases that those miss.
"""

import math

import numpy as np
import pytest
import torch
from frameworks import INSTALLED
from modules import imported, module_of
from torch import linalg
from torch.nn import functional

from isolayer import lower

# Full of ties, and of the places at which an activation bends.
KINKS = torch.tensor([[-3, -1, 0, 0, 1, 3, 6, 6], [0] * 8, [2, 2, -2, 0.5, -0.5, 1, 1, 0]])
ACTIVATIONS = "relu relu6 leaky_relu elu hardtanh hardsigmoid hardswish softshrink normalize"


def at_kinks(x):
    other = x.flip(1)
    return [
        *(getattr(functional, name)(x) for name in ACTIVATIONS.split()),
        *(x.abs(), x.clamp(-1, 1), x.fmod(2), torch.maximum(x, other), torch.fmax(x, other)),
        *(x.amax(1), x.max(1)[0], x.norm(1, 1), x.norm(math.inf, 1), x.prod(1)),
        functional.max_pool1d(x[None], 2),
        torch.cdist(x, x),
    ]


def solvers(x):
    a, b = x @ x.T + torch.eye(3), x[:, :2]
    return [
        *(linalg.solve(a, b), linalg.solve(a, b.T, left=False), linalg.inv(a), linalg.cholesky(a)),
        linalg.solve_triangular(a, b.T, upper=True, left=False, unitriangular=True),
        *(*linalg.slogdet(a), linalg.eigvalsh(a), linalg.svdvals(a)),
    ]


def others(x):
    return [
        torch.view_as_real(torch.polar(x.abs() + 1, x)),
        functional.bilinear(x[:, :2], x[:, 2:4], x[:2, 4:].reshape(2, 2, 2)),
        (x + torch.arange(8) / 100).kthvalue(2, 1)[0],
        x.logcumsumexp(1),
        *torch.native_layer_norm(x + torch.arange(8), (8,), None, None, 1e-5),
        torch.histc(x.detach(), 4, -1, 3),
    ]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(at_kinks, marks=pytest.mark.promises),
        pytest.param(solvers, marks=pytest.mark.slow),
        pytest.param(others, marks=pytest.mark.slow),
    ],
)
def test_every_backend_agrees(function):
    found = imported(module_of(lambda self, x: function(x)), KINKS)
    for backend in INSTALLED:
        results = lower(found.spec, backend)(KINKS.numpy())
        for ours, theirs in zip(results, function(KINKS), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.promises
def test_draws_have_the_originals_distributions():
    def draws(self, x):
        return [
            torch.normal(x, 2.0),
            torch.empty_like(x).normal_(1, 3),
            torch.empty_like(x).uniform_(-1, 2),
            torch.empty_like(x).exponential_(4),
        ]

    torch.manual_seed(0)
    model, x = imported(module_of(draws), torch.ones(3)).model.eval(), torch.ones(40_000)
    for ours, theirs in zip(model(x), draws(None, x), strict=True):
        torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(theirs), rtol=0.05, atol=0)


@pytest.mark.slow
def test_offsets_stay_in_order_at_other_sizes():
    module, given = (
        torch.nn.EmbeddingBag(9, 4),
        (torch.tensor([1, 4, 2, 8, 5]), torch.tensor([0, 3])),
    )
    torch.testing.assert_close(imported(module, *given).model(*given), module(*given))


@pytest.mark.promises
def test_the_sign_of_nan_is_pytorchs():
    spec = imported(module_of(lambda self, x: x.sign()), torch.randn(3)).spec
    x = torch.tensor([math.nan, -2, 0, 3])
    for backend in INSTALLED:
        np.testing.assert_array_equal(lower(spec, backend)(x.numpy()), x.sign())
