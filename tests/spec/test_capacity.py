"""Specs that are too large, or endless, are refused with their cause."""

import functools
import re

import numpy as np
import pytest
from frameworks import each_backend, gradients, run

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Residual, Sequential
from isolayer.spec import Layer, SpecError, capacity, child, ops


def nested(depth, around=lambda inner: Sequential([inner])):
    return functools.reduce(lambda inner, _: around(inner), range(depth - 1), Dense(2, 2))


@each_backend
def test_the_deepest_nesting_works(backend):
    model, x = lower(nested(capacity.DEEPEST_NESTING), backend), np.ones((1, 2))
    y = run(model, x) if backend == "numpy" else gradients(model, x)[0]
    assert y.shape == x.shape
    assert len(re.findall(r"Sequential\w*\(", repr(model))) == capacity.DEEPEST_NESTING - 1


def test_one_level_more_is_refused():
    with pytest.raises(SpecError, match=r"Residual: its layers are nested more than 40 deep"):
        nested(capacity.DEEPEST_NESTING + 1, Residual)


class Endless(Layer):
    @child
    def halves(self):
        return [Endless(), Endless()]


class Narcissus(Layer):
    @child
    def inner(self):
        return Sequential([self])


class Regress(Layer):
    def forward(self, x):
        return self.again(x)

    def again(self, x):
        return self.again(x)


class Holder(Layer):
    layers: list


def in_its_own_list():
    layers = [Dense(1, 1)]
    layers.append(layers)
    return Holder(layers)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Endless, r"give that recursion an end(.|\n)*return \[Endless"),
        (Narcissus, r"contains itself(.|\n)*return Sequential"),
        (in_its_own_list, "'layers' holds a list or dict that contains itself"),
        (Regress, r"Give the recursion an end(.|\n)*self.again"),
        (lambda: nested(30, lambda inner: Sequential([inner] * 2)), "more than 1,000,000 ops"),
    ],
)
def test_what_has_no_end(make, message):
    with pytest.raises(SpecError, match=message):
        lower(make(), "numpy")


def test_a_loop_that_unrolls_too_far(monkeypatch):
    def function(x):
        while True:
            x = ops.tanh(x)

    monkeypatch.setattr(capacity, "MOST_OPS_IN_A_METHOD", 1000)
    with pytest.raises(SpecError, match=r"more than 1,000 ops. Use ops.scan(.|\n)*x = ops.tanh"):
        lower(as_layer(function, "n"), "numpy")
