"""One class for each kind of layer, and a loop for what repeats."""

import ast
import pickle
import re

import numpy as np
import pytest
from frameworks import each_framework, run
from installed import jax, needs

from isolayer import Layer, init, lower, ops, shaped, state, static
from isolayer.backends import wrap
from isolayer.backends.codegen.files import print_file
from isolayer.backends.keras_names import keras_name
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.recipes import load_class
from isolayer.layers import LSTM, MLP, BatchNorm, Conv, Dense, Dropout, Residual, Sequential, TopK
from isolayer.spec import SpecError
from isolayer.spec.tracing.tracer import trace

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)


def source(*specs, backend="torch"):
    programs = {f"Model{at or ''}": trace(spec) for at, spec in enumerate(specs)}
    return print_file(programs, find_backend(backend).dialect).source


def classes(spec):
    return [node.name for node in ast.parse(source(spec)).body if isinstance(node, ast.ClassDef)]


def assert_like_the_reference(spec, backend, x=X):
    np.testing.assert_allclose(run(lower(spec, backend), x), lower(spec, "numpy")(x), 1e-4, 1e-5)


def test_sizes_and_initialisers_are_arguments():
    spec = Sequential([Dense(8, 8), Dense(8, 5, weight=init.he), Dense(5, 10)])
    assert classes(spec) == ["Dense", "Model"]
    assert 'Dense(setup.at("layers.2"), 5, 10, initial_weight=init.glorot)' in source(spec)
    assert 'Dense(setup.at("layers.0"), 512, 10)' in source(Sequential([Dense(512, 10)]))


def test_a_class_is_split_where_its_code_differs_and_is_named_for_that():
    spec = Sequential([Dense(8, 8, "relu"), Dense(8, 8, bias=None), Dense(8, 2), Dense(2, 2)])
    assert classes(spec) == ["DenseRelu", "DenseWithoutBias", "Dense", "Model"]


@each_framework
def test_convolutions_of_any_window_and_stride_share_a_class(backend):
    spec = Sequential([Conv(3, 6, 5, 2, padding=2), Conv(6, 6, 3, padding=1), Conv(6, 7, 1, 2, 0)])
    assert classes(spec) == ["Conv", "Model"]
    assert_like_the_reference(spec, backend, np.random.default_rng(0).random((1, 9, 9, 3), "f"))


class Scaled(Layer):
    n: int = static()
    range: int = static()
    module: str = static(default="")

    @shaped("batch width")
    def forward(self, x):
        ops.require(x.shape[0] <= self.n, f"give {{at most}} {self.n} rows.")
        return x * self.n**-0.5 + self.range**3


@each_framework
def test_each_layer_keeps_its_own_numbers_statics_and_messages(backend):
    spec = Sequential([Scaled(7, 2, "a"), Scaled(3, 5, "b"), Dense(8, 2), Dense(2, 3)])
    assert classes(spec) == ["Scaled", "Dense", "Model"]
    assert_like_the_reference(spec, backend)
    model = pickle.loads(pickle.dumps(lower(spec, backend)))
    assert [(x.n, x.range, x.module) for x in model.layers[:2]] == [(7, 2, "a"), (3, 5, "b")]
    assert "n_in=2, n_out=3" in repr(model)
    with pytest.raises(SpecError, match=r"give \{at most\} 3 rows"):
        run(model, np.ones((4, 8), np.float32))
    with pytest.raises(SpecError, match="'n' is part of the code"):
        model.layers[0].n = 3


def test_on_jax_statics_are_structure():
    first, second = lower(Sequential([Scaled(7, 2), Scaled(3, 2)]), "jax").layers
    call = jax.jit(lambda layer: layer(X))
    assert jax.tree.leaves(first) == []
    np.testing.assert_allclose([call(first), call(second)], [first(X), second(X)], 1e-6)
    assert not np.allclose(first(X), second(X))


def test_on_jax_a_copy_has_the_same_structure_whatever_the_statics():
    class Odd(Scaled):
        limit: float = static(default=0.0)
        str: tuple = static(default=(1, 2))

    spec = Sequential([Odd(7, 2, "a"), Odd(7, 2, "b"), Odd(7, 2, limit=float("nan"))])
    model = lower(spec, "jax")
    assert jax.tree.structure(pickle.loads(pickle.dumps(model))) == jax.tree.structure(model)


@pytest.mark.parametrize("wrapper", ["nnx", "keras"])
def test_a_wrapper_has_each_layers_statics(wrapper):
    needs({"nnx": "flax"}.get(wrapper, wrapper))
    spec = Sequential([Dense(8, 4), Dense(4, 2)])
    model = lower(spec, wrapper)
    assert [layer.n_out for layer in model.layers] == [4, 2]
    np.testing.assert_allclose(model(X), lower(spec, "numpy")(X), 1e-5)


@each_framework
def test_a_fused_top_k_that_is_swapped_for_its_sibling_is_noticed(backend):
    spec = Sequential([TopK(k=1), Dense(32, 32), TopK(k=2), Dense(32, 2)])
    model, x = lower(spec, backend), np.random.default_rng(0).random((2, 32), "f")
    model.layers[0] = model.layers[2]
    expected = lower(Sequential([TopK(k=2), *spec.layers[1:]]), "numpy")(x)
    np.testing.assert_allclose(run(model, x), expected, 1e-4)


def with_static(name):
    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x * getattr(self, name) + sum(getattr(part, name) for part in self.parts[:1])

    fields = {"__annotations__": {name: int, "parts": list}}
    return type(Layer)("Named", (Layer,), {**fields, "forward": shaped("batch 8")(forward)})


@pytest.mark.parametrize("name", ["i", "layer", "range", "size", "_scale", "आकार"])
def test_a_static_may_have_any_name(name):
    named = with_static(name)
    spec = Sequential([named(n, [named(n + 4, []) for _ in range(3)]) for n in (1, 2)])
    assert_like_the_reference(spec, "torch")


def test_a_loops_variable_hides_neither_a_class_nor_range():
    class block(Layer):
        def forward(self, x, factor):
            return x * factor

    class Chain(Layer):
        blocks: list
        ranges: list

        @shaped("batch 8")
        def forward(self, x):
            for each in self.blocks:
                x = each(x, 2)
            for each in self.ranges:
                x = each(x)
            x = ops.tanh(x)
            for each in self.ranges[1:]:
                x = each(x)
            return x

    spec = Chain([block() for _ in range(3)], [Dense(8, 8) for _ in range(4)])
    assert_like_the_reference(spec, "torch")


def test_a_long_table_or_a_huge_number_may_be_a_static():
    class Table(Scaled):
        entries: tuple = static(default=())
        key: int = static(default=10**400)

        @shaped("batch n")
        def forward(self, x):
            return x * 100_003 + self.entries[self.range]

    spec = Sequential([Table(8, at, entries=tuple(range(5, 20_000))) for at in (0, 1)])
    assert_like_the_reference(spec, "torch")


def test_no_class_is_named_for_an_address():
    class Applied(Layer):
        fs: tuple

        def forward(self, x):
            return self.fs[0](x)

    spec = Sequential([Applied((lambda x: -x,)), Applied((lambda x: x * x,))])
    assert classes(spec) == ["Applied", "Applied2", "Model"]


class Stack(Layer):
    blocks: list

    @shaped("batch 8")
    def forward(self, x):
        for block in reversed(self.blocks):
            x = x + ops.tanh(block["inner"](x))
        return x


SHARED = Dense(8, 8)
REPEATS = {
    "equal blocks": lambda n: Sequential([Residual(MLP([8, 16, 8])) for _ in range(n)]),
    "pairs": lambda n: Sequential(
        [x for _ in range(n) for x in (Dense(8, 8), ops.tanh, Dropout())]
    ),
    "between others": lambda n: Sequential([Dense(8, 4), *(Dense(4, 4) for _ in range(n)), abs]),
    "dicts, backwards": lambda n: Stack([{"inner": Dense(8, 8)} for _ in range(n)]),
    "with state": lambda n: Sequential([BatchNorm(8) for _ in range(n)]),
}


@pytest.mark.parametrize("name", REPEATS)
def test_forty_blocks_take_no_more_lines_than_four(name):
    few, many = (source(REPEATS[name](n)).count("\n") for n in (4, 40))
    assert many <= few


@each_framework
@pytest.mark.parametrize("name", REPEATS)
def test_a_loop_makes_and_calls_each_block_once(backend, name):
    spec = REPEATS[name](5)
    assert_like_the_reference(spec, backend)
    assert [*state(lower(spec, backend))] == [*state(lower(spec, "numpy"))]


@each_framework
def test_a_layer_that_a_list_repeats_is_shared(backend):
    spec = Sequential([SHARED] * 5)
    assert_like_the_reference(spec, backend)
    assert len(state(lower(spec, backend))) == 2


def test_a_step_is_printed_once_and_no_value_is_named_for_being_a_result():
    text = source(Sequential([LSTM(4, 8), LSTM(8, 16)]))
    assert text.count("def step(") == 2  # with lengths, and without
    assert not re.search(r"\w_result|scanned", text)


def test_keras_still_files_weights_under_the_released_names():
    needs("keras", "tensorflow")
    first = Sequential([Dense(8, 8), Dense(8, 8, weight=init.he), Dense(8, 8), Dropout()])
    second = Sequential([Sequential([Dense(8, 2)]), Dense(2, 2, "relu"), Dropout()])

    def names(model):
        return [type(layer).__name__ for layer in model.layers]

    assert names(lower(first, "keras")) == ["Dense1", "Dense2", "Dense1", "Dropout"]
    assert names(lower(second, "keras")) == ["Sequential1", "Dense2", "Dropout"]
    built = load_class(source(first, second, backend="tensorflow"), "Model1")
    assert names(wrap(built(), "keras")) == ["Sequential", "Dense4", "Dropout"]
    alone = wrap(lower(Sequential([Dense(2, 8), first]), "tensorflow").layers[1], "keras")
    assert [type(alone).__name__, *names(alone)[:2]] == ["Sequential1", "Dense2", "Dense3"]


class Gated(Layer):
    gate: object = static()
    dense: Dense

    def forward(self, x, mask=None):
        return self.gate(self.dense(x))


class AlsoOnARow(Layer):
    layers: list

    @shaped("batch 8")
    def forward(self, x):
        return self.layers[0](x) + self.layers[0](x[0]) + self.layers[1](x)


class AlsoMasked(AlsoOnARow):
    @shaped("batch 8")
    def forward(self, x):
        return self.layers[0](x) + self.layers[0](x, x) + self.layers[1](x, x)


def test_keras_names_ignore_code_that_the_release_wrote_out_in_the_caller():
    def names(spec):
        model = lower(spec, "torch")
        return [keras_name(layer._manifest.outline) for layer in model.layers]

    def gated():
        return [Gated(lambda x, n=n: x * np.arange(n, n + 8), Dense(8, 8)) for n in (1, 2)]

    assert names(Sequential(gated())) == ["Gated", "Gated"]
    assert names(Sequential([Residual(each) for each in gated()])) == ["Residual1", "Residual2"]
    blocks = [Residual(Sequential([Dense(8, 8)])) for _ in range(2)]
    assert names(AlsoOnARow(blocks)) == ["Residual", "Residual"]
    assert names(AlsoMasked([Gated(abs, Dense(8, 8)) for _ in range(2)])) == ["Gated", "Gated"]
