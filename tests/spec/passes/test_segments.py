"""Segment ops of gathered rows take one kernel, however a spec writes them."""

import numpy as np
import pytest
from frameworks import run
from installed import torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

SUM, ATTENTION, SOFTMAX = ["gather_sum"], ["edge_softmax"], ["segment_softmax"]


def summed(terms):
    return lambda x, w, s, t: ops.segment_sum(terms(x, w, s), t, x.shape[0])


def scattered(terms, start=ops.zeros_like):
    return lambda x, w, s, t: ops.scatter_add(start(x), t, terms(x, w, s))


def attended(scores, activation=ops.leaky_relu):
    return lambda x, w, s, t: ops.segment_softmax(activation(scores(x[..., 0], s, t)), t, 4)


def in_a_scan(x, w, s, t):
    return ops.scan(lambda h, _: (ops.segment_sum(h[s], t, x.shape[0]), None), x, ops.zeros(2))[0]


# `x` is [nodes, 2, 3] and `w` is [edges, 2].
USES = {
    "bare": (summed(lambda x, w, s: x[s]), SUM),
    "a fill": (summed(lambda x, w, s: ops.take(x, s, -3, fill=2)), SUM),
    "a vector": (summed(lambda x, w, s: w[:, 0] * x[:, 0, 0][s]), SUM),
    "by edge": (summed(lambda x, w, s: w[:, :1, None] * x[s]), SUM),
    "by head": (summed(lambda x, w, s: x[s] * w[..., None]), SUM),
    "two weights": (summed(lambda x, w, s: x[:, :1, :1][s] * x[s] * w[..., None]), SUM),
    "known indices": (summed(lambda x, w, s: w[ops.argsort(s)]), SUM),
    "a mask": (summed(lambda x, w, s: ops.where(w[:, :1] > 0, x[:, 0][s] * w[:, 1:], 0)), SUM),
    "a mean": (lambda x, w, s, t: ops.segment_mean(x[s], t, 3), SUM),
    "used again": (lambda x, w, s, t: ops.segment_sum(m := x[s], t, 3) + m[0], SUM),
    "scatter_add": (scattered(lambda x, w, s: x[s]), SUM),
    "scatter_add by head": (scattered(lambda x, w, s: x[s] * w[..., None]), SUM),
    "in a scan": (in_a_scan, SUM),
    "scatter_add into ones": (scattered(lambda x, w, s: x[s], ops.ones_like), []),
    "by feature": (summed(lambda x, w, s: x[s] * x[0]), []),
    "by edge and feature": (summed(lambda x, w, s: x[s] * x[s]), []),
    "one weight": (summed(lambda x, w, s: x[s] * w[:1, :, None]), []),
    "rows that broadcast": (summed(lambda x, w, s: x[:, :1][s] * w[..., None]), []),
    "a mask by head": (summed(lambda x, w, s: ops.where(w[..., None] > 0, x[s], 0)), []),
    "a matrix of indices": (summed(lambda x, w, s: x[s[:, None]]), []),
    "ints": (lambda x, w, s, t: ops.segment_sum(t[s], t, 3), []),
    "attention": (attended(lambda a, s, t: a[s] + (-a)[t]), ATTENTION),
    "one head": (attended(lambda a, s, t: a[:, 0][t] + a[:, 1][s]), ATTENTION),
    "two fills": (attended(lambda a, s, t: a[s] + ops.take(a, t, 0, 1)), SOFTMAX),
    "heads that broadcast": (attended(lambda a, s, t: a[s] + a[:, :1][t]), SOFTMAX),
    "another activation": (attended(lambda a, s, t: a[s] + a[t], ops.tanh), SOFTMAX),
}
RNG = np.random.default_rng(0)
# Node 3 gets a source out of range, and the last edge is padding.
EDGES = np.array([[0, 1, 1, -1, 2, 4, 9, 0, 4], [1, 0, 0, 1, 7, 3, -5, -3, 4]])
ARRAYS = RNG.normal(size=(4, 2, 3)), RNG.normal(size=(9, 2)), *EDGES
each_use = pytest.mark.parametrize("name", USES)


def spec_of(name):
    return as_layer(USES[name][0], "nodes 2 3", "edges 2", "int[edges]", "int[edges]")


@each_use
def test_what_is_fused_keeps_its_meaning(name):
    spec = spec_of(name)
    assert [form.name for form in kernel_forms(trace(spec))] == USES[name][1]
    found = run(lower(spec, "torch", kernels="off"), *ARRAYS)
    np.testing.assert_allclose(found, lower(spec, "numpy")(*ARRAYS), 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in USES if USES[name][1]])
@pytest.mark.parametrize("kernels", ["require", "interpret"])
def test_the_kernels_give_the_plain_forms_values_and_gradients(name, kernels, routes):
    def step(mode):
        floats = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in ARRAYS[:2]]
        y = lower(spec_of(name), "torch", kernels=mode)(*floats, *EDGES)
        upstream = torch.arange(y.numel()).reshape(y.shape).sin()
        return y, *torch.autograd.grad(y, floats, upstream, materialize_grads=True)

    # The gradient of a softmax that meets a NaN is not defined.
    judged = slice(None) if USES[name][1] == SUM else slice(1)
    torch.testing.assert_close(step(kernels)[judged], step("off")[judged], equal_nan=True)
    assert routes


@pytest.mark.parametrize("name", ["by head", "scatter_add by head"])
def test_padding_that_reads_nan_has_no_gradient(name):
    weights = torch.ones((2, 2), requires_grad=True)
    y = lower(spec_of(name), "torch")(np.ones((4, 2, 3)), weights, [0, 4], [1, 4])
    assert torch.autograd.grad(y.sum(), weights)[0].tolist() == [[3, 3], [0, 0]]


def test_rows_of_any_rank():
    spec = as_layer(lambda x, s, t: ops.segment_sum(x[s], t, 4), "...", "int[e]", "int[e]")
    assert [form.name for form in kernel_forms(trace(spec))] == SUM
    for x in (ARRAYS[0], ARRAYS[0][:, 0, 0]):
        found = run(lower(spec, "torch", kernels="off"), x, *EDGES)
        np.testing.assert_allclose(found, lower(spec, "numpy")(x, *EDGES), 1e-5, 1e-6)
