from typing import NamedTuple

import pytest

from isolayer.conformance.cases.variations import variations
from isolayer.layers import MLP, Dense, Sequential, TopK
from isolayer.spec import Layer, SpecError


def test_a_descendant_varies_by_path_and_a_shared_layer_stays_shared():
    dense = Dense(2, 2)
    vary = {"layers.1.k": [1, 2], "layers.0.activation": ["tanh"]}
    found = variations(Sequential([dense, TopK(k=1), dense]), vary)
    assert [spec.layers[1].k for spec, _ in found] == [1, 2]
    (first, _, last), words = found[1][0].layers, found[1][1]
    assert first is last and first.activation == "tanh"
    assert words == ", layers.1.k=2, layers.0.activation='tanh'"


def test_a_derived_child_cannot_vary():
    with pytest.raises(SpecError, match="The static fields are: sizes"):
        variations(MLP([2, 3]), {"layers.0.n_in": [1]})


def test_a_child_in_a_named_tuple_varies():
    class Pair(NamedTuple):
        dense: Dense
        top: TopK

    class Both(Layer):
        parts: Pair

        def forward(self, x):
            return self.parts.top(self.parts.dense(x))

    [(spec, _)] = variations(Both(Pair(Dense(2, 2), TopK(k=1))), {"parts.1.k": [2]})
    assert spec.parts.top.k == 2


def test_a_bad_value_is_named():
    with pytest.raises(SpecError, match="with n_out=-1: "):
        variations(Dense(2, 2), {"n_out": [1, -1]})
