"""A top-k that feeds a product takes one kernel, wherever nobody can tell."""

from collections.abc import Callable

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import torch

from isolayer.backends import lower, state
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, MaskedDense, Sequential, TopK
from isolayer.spec import Layer, init, ops, shaped
from isolayer.spec.tracing.kernel_forms import kernel_choices
from isolayer.spec.tracing.tracer import trace

X = np.random.default_rng(0).normal(size=(3, 2, 32))
DENSE = Dense(32, 3, "tanh", bias=init.ones)
BY_BATCH = as_layer(lambda x: ops.keep_top_k(x, 2 + x.shape[0] // 8), "b n")


def choice_for(spec):
    program = trace(spec)
    found = (each for layer in program.paths for each in kernel_choices(program, layer))
    return dict(found).get("top_k_product")


@pytest.mark.parametrize(
    ("spec", "outcome"),
    [
        (Sequential([TopK(k=2), DENSE]), 2),
        (Sequential([TopK(fraction=0.05, axis=-1), DENSE]), 1),
        (Sequential([TopK(k=2), MaskedDense(32, 3, init.ones, bias=None)]), 2),
        (as_layer(lambda x, w: ops.keep_top_k(x, 2) @ w, "... 32", "32 3"), 2),
        (Sequential([TopK(k=3), DENSE]), "keeps 3 of 32"),
        (Sequential([TopK(k=2, axis=0), DENSE]), None),
        (Sequential([BY_BATCH, DENSE]), None),
        (Sequential([TopK(k=2), ops.relu, DENSE]), None),
        (as_layer(lambda x, w: ((y := ops.keep_top_k(x, 2)) @ w, y), "... 32", "32 3"), None),
    ],
)
def test_what_is_rewritten(spec, outcome):
    choice = choice_for(spec)
    if isinstance(outcome, int):
        assert dict(choice.attributes)["k"] == outcome
    else:
        assert choice is None if outcome is None else outcome in choice


@each_framework
@pytest.mark.parametrize(("axis", "x", "runs"), [(None, X[0], 2), (-1, X, 2), (None, X, 1)])
def test_the_pair_keeps_its_meaning_and_its_paths(backend, axis, x, runs, routes):
    spec = Sequential([TopK(k=2, axis=axis), DENSE])
    fast, plain = lower(spec, backend, kernels="require"), lower(spec, "torch", kernels="off")
    (y, found), (expected, slopes) = gradients(fast, x, None, "eager"), gradients(plain, x)
    assert len(routes) == runs  # top-k by itself has no backward kernel
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    assert state(fast).keys() | {"x"} == slopes.keys()
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "hook",
    [
        lambda model, see: model.layers[0].register_forward_hook(see),
        lambda model, see: model.layers[1].register_forward_pre_hook(see),
        lambda model, see: model.layers[1].register_full_backward_hook(see),
        lambda model, see: model.layers[1].register_full_backward_pre_hook(see),
        lambda model, see: torch.nn.modules.module.register_module_forward_hook(see),
    ],
)
def test_a_child_with_a_hook_runs_by_itself(hook):
    model, seen = lower(Sequential([TopK(k=2), DENSE]), "torch"), []
    with hook(model, lambda module, *details: seen.append(module)):
        gradients(model, X[0])
    assert {*seen} & {*model.layers}


@each_framework
def test_so_does_one_that_was_swapped(backend):
    model = lower(Sequential([TopK(k=2), DENSE]), backend)
    model.layers[0] = lower(TopK(k=1), backend)
    expected = lower(Sequential([TopK(k=1), DENSE]), "numpy")(X[0])
    np.testing.assert_allclose(run(model, X[0]), expected, 1e-5, 1e-5)


class Decoding(Layer):
    """`also` is another use of the kept entries."""

    dense: Layer
    also: Callable = lambda kept: 0

    @shaped("... 32")
    def forward(self, x):
        kept = ops.keep_top_k(x, 2)
        return self.dense(kept) + self.also(kept)


def counted(kept):
    return ops.sum(ops.abs(kept) > 0, -1, keepdims=True)


def penalty(kept):
    return ops.sum(ops.abs(kept), -1, keepdims=True)


@pytest.mark.parametrize(
    ("spec", "is_fused"),
    [
        (Decoding(DENSE), True),
        (Decoding(DENSE, counted), True),
        (Decoding(DENSE, penalty), False),
        (Decoding(Dense(32, 64), penalty), True),
        (Decoding(Sequential([ops.relu, DENSE])), False),
        (as_layer(lambda x, w: ((y := ops.keep_top_k(x, 2)) @ w, y), "... 32", "32 64"), True),
    ],
)
def test_what_is_rewritten_after_the_op(spec, is_fused):
    assert (choice_for(spec) is not None) == is_fused


@each_framework
@pytest.mark.parametrize(("also", "runs"), [(lambda kept: 0, 2), (penalty, 3)])
def test_a_child_after_the_op_keeps_its_meaning(backend, also, runs, routes):
    spec = Decoding(Dense(32, 64, "tanh", bias=init.ones), also)
    fast, plain = lower(spec, backend, kernels="require"), lower(spec, "torch", kernels="off")
    compiler = "eager" if backend == "torch" else None
    (y, found), (expected, slopes) = gradients(fast, X, None, compiler), gradients(plain, X)
    assert len(routes) == runs
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-5, 1e-5)


@pytest.mark.parametrize("also", [lambda kept: 0, counted])
def test_a_hooked_or_swapped_child_gets_the_result_of_the_op(also):
    model, seen = lower(Decoding(DENSE, also), "torch"), []
    expected = run(model, X)
    with model.dense.register_forward_pre_hook(lambda module, given: seen.extend(given)):
        np.testing.assert_allclose(run(model, X), expected, 1e-5, 1e-5)
    assert [int(x.count_nonzero()) for x in seen] == [12]
    model.dense = torch.nn.Identity()
    assert run(model, X).shape == X.shape
