"""Random numbers inside branches and loops."""

import numpy as np
import pytest
from frameworks import each_framework, run_training
from installed import torch

from isolayer import Layer, child, lower, ops, shaped
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dropout, MultiHeadAttention
from isolayer.spec import SpecError


def noise(x):
    """Draws in each turn, in an inner loop, in a branch, and afterwards."""

    def step(_, row):
        inner = ops.while_loop(
            lambda state: state[0] < 2,
            lambda state: (state[0] + 1, ops.random.uniform(4)),
            (0, ops.zeros(4)),
            5,
        )[1]
        maybe = ops.cond(row > 0, lambda: ops.random.uniform(4), lambda: -ops.ones(4))
        return None, ops.stack([ops.random.uniform(4), inner, maybe])

    untaken = ops.cond(x.sum() > 9, lambda: ops.random.uniform(()), lambda: 0.0)
    drawn = ops.scan(step, None, x)[1].reshape(-1)
    return ops.concat([drawn, ops.random.uniform(4) + untaken])


NOISE = as_layer(noise, "time")


@pytest.mark.promises
@each_framework
def test_the_portable_stream_is_the_references_at_each_call(backend):
    model, reference = (lower(NOISE, each, random="portable") for each in (backend, "numpy"))
    for x in np.array([1, -1, 1], np.float32), np.zeros(0, np.float32), np.ones(1, np.float32):
        y, model = run_training(model, x)
        np.testing.assert_array_equal(y, reference(x))


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_no_two_draws_are_the_same(backend):
    model = lower(NOISE, backend)
    drawn = np.concatenate([model(np.ones(5, np.float32)) for _ in range(2)])
    assert len(np.unique(drawn)) == len(drawn) == 128 and 0.35 < drawn.mean() < 0.65


class Dropping(Layer):
    @child
    def drop(self):
        return Dropout(0.5)

    @shaped("time n")
    def forward(self, x):
        return ops.scan(lambda _, row: (None, self.drop(row)), None, x)[1]


@each_framework
def test_a_childs_dropout_differs_by_turn(backend):
    y, _ = run_training(lower(Dropping(), backend), np.ones((6, 40), np.float32))
    assert len({*map(bytes, y)}) == 6 and {*y.flat} == {0, 2}


@pytest.mark.promises
def test_a_compiled_backward_pass_gets_the_same_native_draws():
    x = torch.ones(6, 40, requires_grad=True)
    model = torch.compile(lower(Dropping(), "torch"), backend="aot_eager", fullgraph=True)
    first, second = model(x), model(x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_every_check_passes(checked):
    report = checked(Dropping())
    assert report.ok, str(report)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.while_loop(lambda a: ops.random.bernoulli(()), ops.abs, x),
        lambda x: ops.associative_scan(lambda a, b: ops.dropout(a + b, 0.5), x),
        lambda x: ops.cond(
            x[0] > 0,
            ops.abs,
            ops.custom_gradient(lambda g, y, a: g)(lambda a: ops.dropout(a, 0.5)),
            x,
        ),
    ],
)
def test_code_that_is_run_again_in_another_way_cannot_draw(function):
    with pytest.raises(SpecError, match="cannot draw random numbers"):
        lower(as_layer(function, "3"), "numpy")


class Attending(Layer):
    @child
    def attention(self):
        return MultiHeadAttention(4, 2, dropout=0.5)

    @shaped("batch time 4", "bool[batch time]")
    def forward(self, x, keys):
        def twice(x, _):
            return self.attention(x, mask=keys[:, None, None]), None

        return ops.scan(twice, x, ops.arange(2))[0]


def test_a_child_with_an_argument_that_broadcasts_may_draw_in_a_loop():
    x, keys = np.arange(24.0).reshape(2, 3, 4) / 24, np.tri(2, 3, dtype=bool)
    got, expected = (
        run_training(lower(Attending(), backend, random="portable"), x, keys)[0]
        for backend in ("torch", "numpy")
    )
    np.testing.assert_allclose(got, expected, 1e-4, 1e-6)
