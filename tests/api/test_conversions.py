import numpy as np
import pytest
from frameworks import each_framework, run, run_training

from isolayer import (
    Layer,
    child,
    init,
    layers,
    lower,
    prune,
    shaped,
    state,
    to_masked,
    to_sparse,
    with_masks,
)
from isolayer.spec import SpecError

SPEC = with_masks(
    layers.Sequential(
        [
            layers.MaskedDense(4, 4, init.ones, "relu", bias=None),
            layers.BatchNorm(4),
            layers.Dropout(0.5),
            layers.MultiHeadAttention(4, 2),
        ]
    )
)
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@each_framework
def test_there_and_back_with_the_same_outputs(backend):
    model = prune(run_training(lower(SPEC, backend, seed=3), X)[1], 0.5)
    sparse = lower(spec := to_sparse(SPEC, model), backend)
    assert state(sparse)["layers.3.key.values"].shape == (8,)
    assert not any("mask" in path or "weight" in path for path in state(sparse) if "1." not in path)
    masked = lower(to_masked(spec, sparse), backend)
    np.testing.assert_array_equal(
        state(masked)["layers.3.key.mask"], state(model)["layers.3.key.weight_mask"]
    )
    for other in sparse, masked:
        np.testing.assert_allclose(run(other, X), run(model, X), 1e-5, 1e-6)


@pytest.mark.parametrize("only", ["*.0", "layers.0.weight", "*.0.mask", "layers.2", "*.2.weight"])
def test_only_chooses_as_in_prune_and_a_shared_layer_stays_shared(only):
    shared = layers.MaskedDense(4, 4, init.bernoulli(0.5))
    spec = layers.Sequential([shared, layers.MaskedDense(4, 4, init.ones), shared])
    first, second, third = to_sparse(spec, lower(spec, "numpy"), only=only).layers
    assert (type(first), type(second), third) == (layers.SparseLinear, layers.MaskedDense, first)


def test_a_connection_whose_value_is_zero_stays_and_one_out_of_range_goes():
    spec = layers.SparseLinear(2, 2, ([0, -1, 2], [0, -1, 0]), values=[0, 5, 7])
    model = lower(masked := to_masked(spec, lower(spec, "numpy")), "numpy")
    assert (model.mask.tolist(), model.weight.tolist()) == ([[1, 0], [0, 1]], [[0, 0], [0, 5]])
    assert to_sparse(masked, model).connections == 2


class Tied(Layer):
    @child
    def encoder(self):
        return layers.MaskedDense(4, 2, init.ones)

    @shaped("... 4")
    def forward(self, x):
        return self.encoder(x) @ self.encoder.weight.T


@pytest.mark.parametrize(
    ("spec", "other", "message"),
    [
        (layers.Dense(2, 2), None, "found no masked dense layer"),
        (layers.MaskedDense(2, 2, init.ones), layers.MaskedDense(2, 3, init.ones), "differ at"),
        (Tied(), None, "(?s)'weight'.*leave it out with only="),
    ],
)
def test_bad_input(spec, other, message):
    with pytest.raises(SpecError, match=message):
        to_sparse(spec, lower(other or spec, "numpy"))


def test_swapped_arguments():
    with pytest.raises(SpecError, match="It got a model of Sequential and the spec Sequential"):
        to_sparse(lower(SPEC, "numpy"), SPEC)
