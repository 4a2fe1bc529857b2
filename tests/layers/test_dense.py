import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run, stored, train_with_adamw

from isolayer.backends import lower, state
from isolayer.conformance.workers.drivers import find_driver
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import SpecError, init, ops

WEIGHT = [[1.0, -2.0], [3.0, 1.0]]


@each_backend
@pytest.mark.parametrize(
    ("activation", "expected"), [(None, [4.5, -1]), ("relu", [4.5, 0]), (ops.relu, [4.5, 0])]
)
def test_dense(backend, activation, expected):
    model = lower(Dense(2, 2, activation, weight=WEIGHT, bias=[0.5, 0]), backend)
    assert run(model, [1, 1]).tolist() == expected
    assert run(model, np.ones((3, 1, 2))).tolist() == [[expected]] * 3


@each_backend
def test_a_bias_is_optional(backend):
    model = lower(Dense(2, 2, weight=WEIGHT, bias=None), backend)
    assert (model.bias, list(state(model)), model.n_in) == (None, ["weight"], 2)
    assert run(model, [1, 1]).tolist() == [4, -1]


@pytest.mark.parametrize("activation", ["rleu", "matmul", 3])
def test_an_unknown_activation(activation):
    with pytest.raises(SpecError, match=r"Dense.*'activation'.*\"relu\""):
        Dense(2, 2, activation)


@pytest.mark.parametrize("layers", [Dense(1, 1), [Dense], [None]])
def test_sequential_takes_a_list_of_layers(layers):
    with pytest.raises(SpecError, match=r"Sequential.*'layers'"):
        Sequential(layers)


@each_framework
def test_a_masked_weight_reads_as_zero_whatever_is_stored(backend):
    model = lower(MaskedDense(2, 1, [[1], [0]], weight=[[1], [np.nan]]), backend)
    assert stored(model, "weight").tolist() == [[1], [0]]
    driver = find_driver(backend)(lambda: model, ["weight"])
    driver.write({"weight": np.float32([[1], [np.nan]])})
    model = driver.model
    y, found = gradients(model, [2, 3])
    assert (y.tolist(), found["weight"].tolist(), found["x"].tolist()) == ([2], [[2], [0]], [1, 0])
    assert state(model)["weight"].tolist() == [[1], [0]]


@each_framework
def test_training_leaves_the_mask_and_its_zeros_alone(backend):
    model = lower(MaskedDense(6, 6, init.bernoulli(0.5)), backend)
    before = state(model)
    model = train_with_adamw(model, np.ones((2, 6)))
    np.testing.assert_array_equal(stored(model, "mask"), before["mask"])
    np.testing.assert_array_equal(stored(model, "weight") != 0, before["mask"])
    np.testing.assert_array_equal(stored(model, "weight") != before["weight"], before["mask"])
