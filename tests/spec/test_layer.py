import inspect

import numpy as np
import pytest
from installed import jnp, tf, torch
from specimens import Classifier, Scale, SparseDense, shared_stack

from isolayer.backends import lower, state
from isolayer.layers import Dense, Sequential
from isolayer.spec import Layer, SpecError, Trainable, init, shaped, static, trainable


def shapes(spec):
    return {path: array.shape for path, array in state(lower(spec, "numpy")).items()}


def test_a_shape_may_use_arithmetic_tuples_and_properties():
    class Sized(Layer):
        n: int = static()
        window: tuple = (2, 5)
        gates: Trainable = trainable("n 3*n", default=init.zeros)
        spaced: Trainable = trainable("n + 1 half", default=init.zeros)
        kernel: Trainable = trainable("window n", default=init.zeros)
        scalar: Trainable = trainable("", default=init.zeros)

        @property
        def half(self):
            return self.n // 2

        @shaped("window half")
        def forward(self, x):
            return x

    assert shapes(Sized(4)) == {
        "gates": (4, 12),
        "spaced": (5, 2),
        "kernel": (2, 5, 4),
        "scalar": (),
    }
    with pytest.raises(SpecError, match=r"should have shape \[2, 5, 2\]"):
        lower(Sized(4), "numpy")(np.ones(3))


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        lambda x: jnp.array(x),
        lambda x: tf.constant(x),
        lambda x: tf.Variable(x),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).bfloat16(),
    ],
)
def test_a_field_takes_any_frameworks_array(convert):
    spec = Dense(1, 2, bias=convert([0.5, 2.0]))
    assert state(lower(spec, "numpy"))["bias"].tolist() == [0.5, 2.0]


def test_a_spec_keeps_its_own_copy_of_what_it_is_given():
    bias, layers = np.zeros(2), []
    layers.append(Dense(1, 2, bias=bias))
    spec = Sequential(layers)
    bias[:] = 1
    layers.append(Dense(2, 2))
    assert shapes(spec) == {"layers.0.weight": (1, 2), "layers.0.bias": (2,)}
    assert not state(lower(spec, "numpy"))["layers.0.bias"].any()


def test_paths_go_through_lists_dicts_and_derived_children():
    assert list(shapes(Classifier(4, classes=(2, 3)))) == [
        *("body.layers.0.mask", "body.layers.0.weight", "body.layers.0.bias"),
        *("heads.head 2.weight", "heads.head 2.bias", "heads.head 3.weight", "heads.head 3.bias"),
    ]


def test_sharing_goes_by_identity():
    assert list(shapes(shared_stack())) == ["layers.0.weight"]
    assert list(shapes(Sequential([Scale(), Scale()]))) == ["layers.0.weight", "layers.1.weight"]


def test_a_subclass_adds_fields_and_calls_super():
    class Doubled(SparseDense):
        factor: float = 2.0

        @shaped("... n_in")
        def forward(self, x):
            return self.factor * super().forward(x)

    x = np.ones(3)
    np.testing.assert_array_equal(
        lower(Doubled(3, 8), "numpy")(x), 2 * lower(SparseDense(3, 8), "numpy")(x)
    )
    assert list(inspect.signature(Doubled).parameters) == [
        "n_in",
        "n_out",
        "mask",
        "weight",
        "bias",
        "factor",
    ]


def test_repr_shows_statics_and_children():
    assert (
        repr(Sequential([Dense(2, 3, "relu")]))
        == "Sequential(layers=[Dense(n_in=2, n_out=3, activation='relu')])"
    )


def test_a_type_error_of_the_users_own_is_not_blamed_on_the_arguments():
    class Broken(Layer):
        n: int = static()

        def __post_init__(self):
            len(self.n)

    with pytest.raises(TypeError, match="has no len") as caught:
        Broken(3)
    assert not isinstance(caught.value, SpecError)
    with pytest.raises(SpecError, match="Its fields are: n"):
        Broken(3, 4)
