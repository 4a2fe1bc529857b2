"""Each way to lose a gradient in a training loop gets its own diagnosis."""

import numpy as np
import pytest
from frameworks import each_framework, gradients
from installed import jax, tf, torch

from isolayer.backends import explain_gradients, load, lower, prune
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import SpecError, init, ops

SPEC = Sequential([MaskedDense(2, 2, init.ones, bias=None), Dense(2, 1, bias=None)])
PATHS = FIRST, LAST = "layers.0.weight", "layers.1.weight"
X = np.float32([[1, 2]])


def assert_explained(problems, paths, kind, cause):
    assert [(problem.path, problem.kind) for problem in problems] == [(p, kind) for p in paths]
    assert all(cause in str(problem) for problem in problems)


def test_pytorch():
    model = lower(SPEC, "torch")
    with torch.no_grad():
        y = model(X)
    (y * torch.ones(1, requires_grad=True)).backward()
    assert_explained(
        explain_gradients(model), PATHS, "missing", "the model ran under torch.no_grad"
    )
    y = model.layers[1](model.layers[0](X).detach())
    found = torch.autograd.grad(y, [*model.parameters()], allow_unused=True)
    assert_explained(explain_gradients(model, found), [FIRST], "missing", ".detach()")
    model.layers[1].requires_grad_(False)
    model(X).backward()
    assert_explained(explain_gradients(model), [LAST], "missing", "frozen")


def test_jax():
    model = lower(SPEC, "jax")
    found = jax.grad(lambda params: model(X).sum())(model.params())
    assert_explained(explain_gradients(model, found), PATHS, "zero", "closure over the model")
    assert_explained(explain_gradients(model, found), PATHS, "zero", "dead or saturated")
    found = jax.grad(lambda params: model.bind(params)(X).sum())({LAST: model.params()[LAST]})
    assert_explained(explain_gradients(model, found), [FIRST], "missing", "model.params()")
    with pytest.raises(SpecError, match="outside any compiled function"):
        jax.jit(lambda found: explain_gradients(model, found))(found)


def test_tensorflow():
    model = lower(SPEC, "tensorflow")
    hidden = model.layers[0](X)
    with tf.GradientTape(persistent=True) as tape:
        y = model.layers[1](hidden)
    found = tape.gradient(y, model.trainable_variables)
    assert_explained(
        explain_gradients(model, found), [FIRST], "missing", "outside the GradientTape"
    )
    found = tape.gradient(y * 2, model.trainable_variables)
    assert_explained(explain_gradients(model, found), PATHS, "missing", "the loss ran outside")


def test_tensorflows_sparse_gradient_of_a_gather():
    model = lower(Dense(2, 1, bias=None), "tensorflow")
    with tf.GradientTape() as tape:
        y = tf.gather(model.weight, [1])
    [found] = tape.gradient(y, model.trainable_variables)
    assert explain_gradients(model, [found]) == explain_gradients(model, {"weight": found}) == []


@each_framework
def test_causes_that_every_framework_has(backend):
    def explained(model):
        return explain_gradients(model, gradients(model, X)[1])

    assert explained(lower(SPEC, backend)) == []
    model = load(lower(SPEC, backend), {LAST: np.zeros((2, 1))}, strict=False)
    assert_explained(explained(model), [FIRST], "zero", "a later weight that is 0")
    assert_explained(explained(prune(model, 1))[:1], [FIRST], "zero", "mask 'mask' is false")
    rooted = Sequential([Dense(2, 1, weight=init.zeros, bias=None), ops.sqrt])
    assert_explained(explained(lower(rooted, backend)), [FIRST], "not finite", "sqrt")


@each_framework
@pytest.mark.parametrize("grads", [[None], {"weight": None}, 3, {FIRST: np.ones(3)}])
def test_gradients_that_do_not_fit(backend, grads):
    with pytest.raises(SpecError, match=r"cannot match|Check the order"):
        explain_gradients(lower(SPEC, backend), grads)
