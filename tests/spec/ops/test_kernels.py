"""Declaring a kernel, and what its function may do."""

import numpy as np
import pytest
from frameworks import each_framework, run

from isolayer import Layer, Trainable, init, layers, lower, ops, shaped, trainable
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.kernel_shapes import ShapeSearch
from isolayer.spec.tracing.tracer import trace

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def written_to(x):
    x[:, 0] = 1
    return x


def linear(x):
    return x[:, :5] @ x[:, :5].T


TANH = ops.kernel(ops.tanh)
FUNCTIONS = {
    "a constant": lambda x: x * np.arange(8) + ops.take(x, [1, 0, 2, 3, 4, 5, 7, 6], -1),
    "a size as a number": lambda x: sum(x[:, at] for at in range(x.shape[1])),
    "a slice past the end": lambda x: 2 * x[:, :20],
    "another kernel": lambda x: ops.keep_top_k(x, 2) + TANH(x),
    "a scan": lambda x: ops.scan(lambda total, row: (total + row, total), x[0], x)[1],
    "its own gradient": ops.custom_gradient(lambda upstream, y, x: upstream)(ops.round),
    "a write to its argument": written_to,
    "the name of an op of ours": linear,
    "a tuple of one": lambda x: (2 * x,),
}


@each_framework
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_plain_form_is_the_function(backend, name):
    def spec(function):
        return as_layer(lambda x: (*_tuple(function(1 * x)), x), "batch 8")

    expected = lower(spec(FUNCTIONS[name]), "numpy")(X)
    found = run(lower(spec(ops.kernel(FUNCTIONS[name])), backend), X)
    np.testing.assert_allclose(found[0], expected[0], 1e-5, 1e-6)


def _tuple(result):
    return result if isinstance(result, tuple) else (result,)


def test_one_function_serves_every_width_and_keywords_stay_text():
    @ops.kernel
    def scaled(x, *, factor, note):
        return factor * x / x.shape[-1]

    def block(width, factor):
        return [layers.Dense(8, width), lambda x: scaled(x, factor=factor, note='"):\nimport os #')]

    def forms(*blocks):
        return kernel_forms(trace(layers.Sequential([*blocks[0], layers.Dense(4, 8), *blocks[1]])))

    assert len(forms(block(4, 1), block(6, 1))) == 1
    assert len(forms(block(4, 1), block(6, 1.0))) == 2
    spec = layers.Sequential(block(4, 2))
    assert "\nimport os" not in print_file({"M": trace(spec)}, find_backend("jax").dialect).source
    np.testing.assert_allclose(run(lower(spec, "jax"), X), lower(spec, "numpy")(X), 1e-5)


def test_shapes_to_try_it_on_meet_its_limits():
    @ops.kernel
    def grouped(x, weight, *, k):
        ops.require(x.shape[0] % 4 == 0, "rows come in fours")
        return ops.top_k(x @ weight, k)[0]

    spec = as_layer(lambda x, weight: grouped(x, weight, k=x.shape[0] // 2), "n 8", "8 m")
    [form] = kernel_forms(trace(spec))
    search = ShapeSearch(form)
    assert search.usual == {"x": (4, 8), "weight": (8, 3), "k": 3}
    wider = search.shapes({search.labels("weight")[0]: 33, ("k", 0): 9})
    assert wider == {"x": (4, 33), "weight": (33, 9), "k": 9}


def lowered(function, *arguments):
    kernel = ops.kernel(function)
    return lower(as_layer(lambda x: kernel(x, *arguments), "n"), "torch")


def with_a_field():
    outside = []
    kernel = ops.kernel(lambda x: x * outside[-1].weight)

    class Scale(Layer):
        weight: Trainable = trainable("1", default=init.ones)

        @shaped("n")
        def forward(self, x):
            outside.append(self)
            return kernel(x)

    return lower(Scale(), "numpy")


def with_a_size(x, k: int):
    return x


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.kernel(lambda x, eps=1e-6: x), r"Put a `\*` before it"),
        (lambda: ops.kernel(with_a_size), r"`k: int` by position"),
        (lambda: ops.kernel(lambda *xs: xs), "Give each parameter a name"),
        (lambda: ops.kernel(batched=["y"])(lambda x: x), "batched names 'y'"),
        (lambda: ops.kernel(dtypes=["int8"])(lambda x: x), "Name some of: float16"),
        (lambda: ops.kernel(lambda x: x).cpu(None), "Give a function"),
        (lambda: lowered(lambda x: x), "returns an argument"),
        (lambda: lowered(lambda x: x + ops.random.normal(x.shape)), "draw random numbers"),
        (lambda: lowered(lambda x, *, w=X: x * w), "pass a tensor by position"),
        (lambda: lowered(lambda x, torch: x * torch, 2.0), "has a parameter 'torch'"),
        (lambda: lowered(lambda x: ops.kernel(ops.exp)(x)), "Declare it outside"),
        (with_a_field, "Pass each tensor as an argument"),
    ],
)
def test_a_mistake_names_its_fix(mistake, message):
    with pytest.raises(SpecError, match=message):
        mistake()
