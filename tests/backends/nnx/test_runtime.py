import numpy as np
import optax
import pytest
from flax import nnx

from isolayer.backends import explain_gradients, lower, state
from isolayer.layers import BatchNorm, Dropout, MaskedDense, Sequential
from isolayer.spec import init

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
SPEC = Sequential([MaskedDense(4, 6, init.bernoulli(0.5), "tanh"), BatchNorm(6), Dropout(0.1)])


def test_it_trains_inside_a_users_module():
    inner = lower(SPEC, "nnx")
    model, before = nnx.Sequential(inner, nnx.Linear(6, 1, rngs=nnx.Rngs(0))), state(inner)
    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
    trained = {path[-1] for path, _ in nnx.to_flat_state(nnx.state(inner, nnx.Param))}
    assert trained == {"weight", "bias", "scale", "shift"}

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(X) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(5)]
    assert losses[-1] < losses[0]
    same = {path for path, x in state(inner).items() if np.array_equal(x, before[path])}
    assert same == {"layers.0.mask"}
    assert not inner.layers[0].weight[...][~before["layers.0.mask"]].any()


@pytest.mark.parametrize(
    "evaluating", [lambda m: m.eval() or m, lambda m: nnx.view(m, deterministic=True)]
)
def test_a_parent_sets_the_mode(evaluating):
    model = nnx.Sequential(lower(Dropout(0.5), "nnx"))
    assert not np.array_equal(model(X), model(X))
    np.testing.assert_array_equal(evaluating(model)(X), X)


def test_gradients_are_explained():
    model = lower(MaskedDense(4, 2, init.zeros), "nnx")
    [problem] = explain_gradients(model, nnx.grad(lambda model: model(X).sum())(model))
    assert (problem.path, problem.kind) == ("weight", "zero")


def test_a_child_keeps_a_mode_of_its_own():
    model = lower(Sequential([BatchNorm(4), BatchNorm(4)]), "nnx")
    model.layers[0].eval()
    model(X)
    assert [each.mean[...].any() for each in model.layers] == [False, True]
    model(X, training=True)
    assert model.layers[0].mean[...].any()
