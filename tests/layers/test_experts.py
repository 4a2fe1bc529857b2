"""The mixture of experts, against PyTorch code that runs every expert."""

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run
from installed import torch

from isolayer.backends import load, lower, state
from isolayer.layers import MixtureOfExperts
from isolayer.spec import Layer, SpecError, child, shaped, static

X = np.random.default_rng(0).normal(size=(2, 5, 4)).astype(np.float32)


class WithLoss(Layer):
    k: int = static()

    @child
    def mixture(self):
        return MixtureOfExperts(4, 6, 7, self.k, "tanh")

    @shaped("... 4")
    def forward(self, x):
        return self.mixture(x) + self.mixture.balancing_loss(x)


def by_every_expert(arrays, k):
    given = {path: torch.tensor(x).double().requires_grad_() for path, x in arrays.items()}
    x, router, up, down = (
        given["x"],
        *(given[f"mixture.{n}.weight"] for n in ("router", "up", "down")),
    )
    probabilities = (x @ router).softmax(-1)
    is_chosen = probabilities >= probabilities.topk(k).values[..., -1:]
    hidden = torch.einsum("btn,enh->bteh", x, up).tanh()
    y = torch.einsum("bteh,ehn,bte->btn", hidden, down, probabilities * is_chosen)
    y = y + 7 * (is_chosen.double().mean((0, 1)) / k * probabilities.mean((0, 1))).sum()
    y.sum().backward()
    return y.detach(), {path: x.grad for path, x in given.items()}


@each_framework
@pytest.mark.parametrize(
    ("k", "kernels"),
    [(2, "require"), *(pytest.param(k, "off", marks=pytest.mark.slow) for k in (1, 2, 7))],
)
def test_it_equals_running_every_expert(backend, k, kernels):
    model = lower(WithLoss(k), backend, kernels=kernels)
    y, found = gradients(model, X, compiler="jit" if backend == "jax" else None)
    expected, slopes = by_every_expert({"x": X, **state(model)}, k)
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-4, 1e-4)


@each_backend
def test_equal_scores_go_to_the_lowest_index_and_tiny_gates_do_not_tie(backend):
    model = lower(MixtureOfExperts(1, 2, 4, 2), backend)
    model = load(model, {"router.weight": [[0.0, 1, 1, 1000]]}, strict=False)
    gates, chosen = run(model, [[0.0], [1.0], [-1.0]], method="route")
    assert chosen.tolist() == [[0, 1], [3, 1], [0, 1]]
    assert gates[:2].tolist() == [[0.25, 0.25], [1, 0]]


@pytest.mark.parametrize("kernels", ["off", "require"])
def test_one_expert_takes_every_token_and_only_it_and_the_router_learn(kernels):
    model = lower(MixtureOfExperts(4, 6, 3, 1), "torch", kernels=kernels)
    model = load(model, {"router.weight": np.ones((4, 1)) * [0, 1, 0]}, strict=False)
    y, found = gradients(model, np.abs(X))
    assert y.any(-1).all()
    assert found["router.weight"].all()
    for path in ("up.weight", "down.weight"):
        assert found[path].any((1, 2)).tolist() == [False, True, False]


def test_frozen_experts_pass_a_gradient_on_and_a_fixed_input_needs_none():
    model = lower(MixtureOfExperts(4, 6, 3, 2), "torch", kernels="require")
    expected = gradients(model, X)[1]
    model.down.requires_grad_(False)
    [found] = torch.autograd.grad(model(X).sum(), model.up.weight)
    np.testing.assert_array_equal(found, expected["up.weight"])


def test_the_balancing_loss_runs_no_expert_and_is_0_for_no_token():
    model = lower(MixtureOfExperts(4, 6, 3, 1), "torch")
    model.up.register_forward_hook(lambda *given: pytest.fail("an expert ran"))
    model = load(model, {"router.weight": np.ones((4, 1)) * [0, 99, 0]}, strict=False)
    assert model.balancing_loss(np.ones((5, 4))).item() == 3
    assert model.balancing_loss(np.ones((0, 4))).item() == 0


def test_the_balancing_loss_counts_past_the_range_of_float16():
    model = lower(MixtureOfExperts(1, 1, 2, 1), "torch", dtype="float16")
    assert model.balancing_loss(np.zeros((140_000, 1))).item() == 1


def test_under_autocast_it_trains_in_float32():
    model = lower(MixtureOfExperts(4, 6, 3, 3), "torch")
    expected = gradients(model, X)[1]
    with torch.autocast("cpu"):
        y = model(X)
    model.zero_grad()
    y.sum().backward()
    assert (y.dtype, model.up.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    np.testing.assert_allclose(model.down.weight.grad, expected["down.weight"], 0.05, 0.05)


def test_each_expert_starts_as_a_dense_layer_does():
    up = state(lower(MixtureOfExperts(50, 150, 8, 2), "numpy"))["up.weight"]
    np.testing.assert_allclose(up.var((1, 2)), 2 / 200, 0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 6, 3, 4), "field 'k' is 4. Give at most experts=3"),
        ((4, 6, 3, 0), "field 'k' is 0"),
        ((4, 6, 0, 1), "field 'experts' is 0"),
        ((4, 6.0, 3, 1), "field 'hidden' is 6.0"),
        ((4, 6, 3, 1, "swish"), "field 'activation'"),
    ],
)
def test_a_bad_field_is_named(arguments, message):
    with pytest.raises(SpecError, match=message):
        MixtureOfExperts(*arguments)
