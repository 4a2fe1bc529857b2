"""Each mistake is a SpecError that names the layer, the field or line, and the fix."""

import dataclasses
import re

import numpy as np
import pytest
from installed import jnp, tf, torch
from specimens import SparseDense

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Sequential
from isolayer.spec import (
    Buffer,
    Layer,
    SpecError,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)


def refusal(*fragments):
    return pytest.raises(SpecError, match="(?s)" + ".*".join(map(re.escape, fragments)))


ARRAYS = {
    "numpy": lambda: np.ones(2),
    "list": lambda: [np.ones(2)],
    "dict": lambda: {"a": np.ones(2)},
    "torch": lambda: torch.ones(2),
    "jax": lambda: jnp.ones(2),
    "tensorflow": lambda: tf.ones(2),
    "variable": lambda: tf.Variable([1.0]),
}


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("name", ["untagged", "tagged_static"])
def test_an_array_needs_a_tag(kind, name):
    class Holder(Layer):
        untagged: object = None
        tagged_static: object = static(default=None)

    with refusal("Holder", f"'{name}'", "trainable(", "buffer(", "test_bad_specs.py:"):
        Holder(**{name: ARRAYS[kind]()})


def test_an_untagged_array_is_found_wherever_it_hides():
    with refusal("InClass", "'table'", "buffer("):

        class InClass(Layer):
            table = np.ones(3)

    with refusal("AsDefault", "'table'", "buffer("):

        class AsDefault(Layer):
            table: np.ndarray = np.ones(3)

    with refusal("OnlyAnnotated", "'weight'", "trainable("):

        class OnlyAnnotated(Layer):
            weight: Trainable = init.zeros

    class Smuggled(Layer):
        def __post_init__(self):
            object.__setattr__(self, "table", np.ones(3))

    with refusal("Smuggled", "'table'"):
        Smuggled()


def test_a_field_needs_an_annotation():
    with refusal("Bare", "weight", "name: type"):

        class Bare(Layer):
            weight = trainable("3")


@pytest.mark.parametrize(
    ("fields", "fragments"),
    [
        ({"weight": np.ones((3, 2))}, ("'weight'", "[2, 3]", "[3, 2]", "transpose")),
        ({"bias": 0.0}, ("'bias'", "[3]", "[]")),
        ({"mask": np.ones((2, 3))}, ("'mask'", "bool", "float64", "astype(bool)")),
        ({"mask": np.full((2, 3), 2)}, ("'mask'", "bool", "int64")),
        ({"mask": init.glorot}, ("'mask'", "init.glorot", "init.bernoulli")),
        ({"weight": np.ones((2, 3), complex)}, ("'weight'", "complex128")),
        ({"weight": [[1, 2, 3], [4]]}, ("'weight'", "no array")),
        ({"weight": "glorot"}, ("'weight'", "initialiser")),
        ({"weight": init.normal}, ("'weight'", "function", "init.normal(0.02)")),
        ({"n_in": -1}, ("n_in", "-1", "whole number")),
        ({"n_in": 2.0}, ("n_in", "2.0", "whole number")),
    ],
)
def test_a_field_of_the_wrong_shape_or_dtype(fields, fragments):
    with refusal("SparseDense", *fragments):
        SparseDense(**{"n_in": 2, "n_out": 3, **fields})


@pytest.mark.parametrize(
    ("shape", "fragment"),
    [
        ("n m", "'m' is unknown"),
        ("n, n", "spaces"),
        ("... n", "whole number"),
        ("n/2", "not a size"),
        ((2, 2), "string"),
    ],
)
def test_a_malformed_field_shape(shape, fragment):
    class Typo(Layer):
        n: int = 2
        weight: Trainable = trainable(shape, default=init.zeros)

    with refusal("Typo", "'weight'", fragment):
        Typo()


@pytest.mark.parametrize(
    "mask",
    [
        lambda: buffer("2", default=init.ones),
        lambda: trainable("2", default=init.ones),
        lambda: static(default=(True, False)),
    ],
)
@pytest.mark.parametrize("name", ["keep", "missing"])
def test_a_mask_must_be_a_bool_buffer(mask, name):
    class Masked(Layer):
        keep: object = mask()
        weight: Trainable = trainable("2", default=init.ones, mask=name)

    with refusal("Masked", "'weight'", f"'{name}'", "bool buffer", "dtype=bool"):
        Masked()


def test_a_mask_must_have_its_weights_shape_and_a_trainable_must_be_a_float():
    class Masked(Layer):
        keep: Buffer = buffer("3", default=init.ones, dtype=bool)
        weight: Trainable = trainable("2", default=init.ones, mask="keep")

    class Counts(Layer):
        weight: Trainable = trainable("2", default=init.ones, dtype=int)

    with refusal("Masked", "[2]", "'keep'", "[3]"):
        Masked()
    with refusal("Counts", "'weight'", "buffer"):
        Counts()


class Doing(Layer):
    action: object = static()
    n: int = static(default=2)
    weight: Trainable = trainable("n", default=init.ones)
    total: Buffer = buffer("n", default=init.zeros)
    inner: Layer = Dense(2, 2)

    @shaped("batch n")
    def forward(self, x):
        return self.action(self, x)


def branch(self, x):
    if ops.sum(x) > 0:
        return x
    return -x


MISTAKES = [
    (lambda self, x: setattr(self, "weight", x), ("weight", "trainable", "buffer")),
    (lambda self, x: self.weight.assign(self.total), ("weight", "trainable", "buffer")),
    (lambda self, x: setattr(self, "n", 3), ("Doing.n", "static", "dataclasses.replace")),
    (lambda self, x: self.n.assign(3), ("static", "buffer")),
    (lambda self, x: setattr(self, "total", x), ("self.total.assign(value)",)),
    (lambda self, x: setattr(self, "cache", x), ("cache", "local variable")),
    (lambda self, x: self.total.assign(x), ("total", "float[2]", "Reduce")),
    (lambda self, x: (x + 1).assign(x), ("only on a buffer",)),
    (branch, ("`if`", "ops.where")),
    (lambda self, x: x if x.shape[0] > 1 else -x, ("run time", "ops.require")),
    (lambda self, x: [x for _ in range(x.shape[0])], ("run time", "static field")),
    (lambda self, x: np.tanh(x), ("numpy.tanh", "ops")),
    (lambda self, x: np.concatenate([x, x]), ("numpy.concatenate", "ops")),
    (lambda self, x: np.asarray(x), ("cut it out", "ops")),
    (lambda self, x: float(ops.sum(x)), ("Python number", "ops")),
    (lambda self, x: torch.relu(x), ("torch's relu", "ops")),
    (lambda self, x: torch.nn.functional.gelu(x), ("torch's gelu", "ops")),
    (lambda self, x: jnp.tanh(x), ("traced tensor", "ops")),
    (lambda self, x: jnp.sum(x), ("traced tensor", "ops")),
    (lambda self, x: jnp.asarray(x), ("isolayer.spec.ops",)),
    (lambda self, x: tf.nn.relu(x), ("isolayer.spec.ops",)),
    (lambda self, x: tf.reduce_sum(x), ("isolayer.spec.ops",)),
    (lambda self, x: x + torch.ones(2), ("torch", "NumPy array")),
    (lambda self, x: x.sigmoid(), ("'sigmoid'", "ops")),
    (lambda self, x: ops.fourier(x), ("no ops.fourier", "ops.primitive")),
    (lambda self, x: x if x.shape[0] in {1, 2} else -x, ("run time",)),
    (lambda self, x: ops.where(x.shape[0] > 1, x, 0), ("ops.astype(size, int)",)),
    (lambda self, x: x / len(x), ("len()", "x.shape")),
    (lambda self, x: x[0.5], ("an index", "whole number")),
    (lambda self, x: x + np.ones(3), ("ops.add", "[3]", "broadcast")),
    (lambda self, x: x @ np.ones((3, 3)), ("ops.matmul", "[3, 3]", "transpose")),
    (lambda self, x: ops.where(x, x, 0), ("condition", "bool")),
    (lambda self, x: ops.sum(x, axis=2), ("no axis 2",)),
    (lambda self, x: ops.reshape(self.weight, (3,)), ("[2]", "[3]")),
    (lambda self, x: self.inner(x > 0), ("Dense at layers.0.inner", "bool", "ops.astype")),
    (lambda self, x: Dense(2, 2)(x), ("Dense.weight", "@child")),
    (lambda self, x: ops.require(self.n > 2, "Use more."), ("Use more.",)),
]


@pytest.mark.parametrize(("action", "fragments"), MISTAKES)
def test_a_mistake_in_a_method_names_the_layer_the_fix_and_the_line(action, fragments):
    line = action.__code__.co_firstlineno + (action is branch)
    with refusal("Doing at layers.0, in forward", *fragments, f"at test_bad_specs.py:{line}:"):
        lower(Sequential([Doing(action)]), "numpy")


def test_a_method_must_return_tensors_and_must_not_recurse():
    with refusal("returns None", "Return a tensor"):
        lower(Doing(lambda self, x: None), "numpy")
    with refusal("calls itself"):
        lower(Doing(lambda self, x: self(x)), "numpy")


def test_a_tensor_kept_from_another_trace_is_refused():
    kept = []
    lower(as_layer(lambda x: kept.append(x) or x, "n"), "numpy")
    with refusal("kept from another"):
        lower(as_layer(lambda x: x + kept[0], "n"), "numpy")


def test_layers_that_do_not_fit_together_name_both_shapes():
    with refusal("Dense at layers.1", "[..., 3]", "[..., 4]", "test_bad_specs.py"):
        lower(Sequential([Dense(2, 3), Dense(4, 5)]), "numpy")


def test_shaped_must_match_the_signature():
    class Two(Layer):
        @shaped("n")
        def forward(self, a, b):
            return a + b

    class Flag(Layer):
        @shaped("n")
        def forward(self, x, scale="half"):
            return x * scale

    with refusal("Two", "1 shapes", "(a, b)"):
        lower(Two(), "numpy")
    with refusal("Flag", "scale='half'", "static field"):
        lower(Flag(), "numpy")
    with refusal("one string for each tensor"):
        shaped(lambda self, x: x)


def test_a_spec_is_frozen_and_is_no_model():
    spec = Dense(2, 3)
    with refusal("Dense.n_in", "static"):
        spec.n_in = 5
    with refusal("lower(spec"):
        spec(np.ones(2))
    with refusal("Dense is a class", "native"):
        lower(Dense, "numpy")
    assert dataclasses.replace(spec, n_in=5).n_in == 5


def test_a_method_may_not_draw_its_own_random_numbers():
    rng = np.random.default_rng(0)
    with refusal("Function", "other numbers each time", "buffer"):
        lower(as_layer(lambda x: x * rng.random(8), "8"), "numpy")


def test_two_layers_may_not_share_weights_through_a_default():
    class Block(Layer):
        inner: Layer = Dense(2, 2)

        def forward(self, x):
            return self.inner(x)

    with refusal("Block at layers.1", "default of 'inner'", "@child"):
        lower(Sequential([Block(), Block()]), "numpy")
    assert lower(Sequential([Block(), Block(Dense(2, 2))]), "numpy")([0, 0]).shape == (2,)


def test_habits_from_other_libraries():
    with refusal("Dense", "'bias'", "None"):
        Dense(2, 2, bias=False)
    with refusal("Torchlike", "Remove __init__"):

        class Torchlike(Layer):
            def __init__(self, n):
                self.n = n

    class Keraslike(Layer):
        def forward(self, x, training=False):
            return x

    with refusal("Keraslike", "self.training"):
        lower(Keraslike(), "numpy")
