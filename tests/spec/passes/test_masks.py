"""A product with a masked matrix takes one kernel, with as much after it as can be fused."""

import numpy as np
import pytest
from frameworks import gradients
from installed import torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import MaskedDense
from isolayer.spec import init, ops
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace


def masked(w):
    return ops.where(w > 0, w, 0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b: x @ masked(w), [(False, None)]),
        (lambda x, w, b: ops.relu(b + x @ masked(w)), [(True, "relu")]),
        (lambda x, w, b: ops.gelu(ops.linear(x, masked(w), b)), [(True, "gelu")]),
        (lambda x, w, b: ops.gelu(x @ masked(w), approximate=True), [(False, None)]),
        (lambda x, w, b: ops.tanh(x @ masked(w) + 1), [(False, None)]),
        (lambda x, w, b: ops.tanh(y := x @ masked(w) + b) + y, [(True, None)]),
        (lambda x, w, b: ops.tanh(x @ masked(w) + b @ masked(w)), [(True, "tanh"), (False, None)]),
        (lambda x, w, b: ops.relu(x @ masked(w).T + b), [(True, "relu")]),
        (lambda x, w, b: ops.linear(x, ops.transpose(masked(w)), b), [(True, None)]),
        (lambda x, w, b: x @ ops.where(w > 0, w, 1), []),
        (lambda x, w, b: x @ ops.where(b > 0, w, 0), []),
    ],
)
def test_what_is_fused_keeps_its_meaning(function, expected):
    spec = as_layer(function, "... 3", "3 3", "3")
    found = [dict(form.attributes) for form in kernel_forms(trace(spec))]
    assert {(each["biased"], each["then"]) for each in found} == {*expected}
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in ((2, 2, 3), (3, 3), 3)]
    for kernels in ("off", "interpret", "require"):
        y = lower(spec, "torch", kernels=kernels)(*arrays)
        np.testing.assert_allclose(y, lower(spec, "numpy")(*arrays), 1e-5, 1e-6)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu", "sigmoid", "tanh"])
def test_the_kernel_with_each_activation_and_an_empty_block(activation, routes):
    rng = np.random.default_rng(0)
    mask = rng.random((35, 67)) < 0.5
    mask[:32, :64] = False
    spec = MaskedDense(35, 67, mask, activation, bias=init.normal(1e-3) if activation else None)
    x, upstream = rng.normal(size=(33, 35)) * np.logspace(-4, 2, 33)[:, None], rng.normal(size=67)
    fast, plain = (lower(spec, "torch", kernels=mode) for mode in ("interpret", "off"))
    fast.weight.data[~fast.mask] = torch.nan  # whatever is stored there, it reads as 0
    (y, found), (expected, slopes) = gradients(fast, x, upstream), gradients(plain, x, upstream)
    assert routes == ["interpret"] * 2
    np.testing.assert_allclose(y, expected, 1e-4, 1e-5)
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-4, 1e-5 * np.abs(slope).max())
    assert not found["weight"][~mask].any()


def test_the_kernel_does_not_read_what_meets_only_an_empty_block():
    x, mask = np.ones((1, 33)), np.arange(33)[:, None] == 32
    x[0, 0] = np.nan
    model = lower(MaskedDense(33, 1, mask, weight=init.ones), "torch", kernels="interpret")
    assert model(x).item() == 1
