"""The sparse autoencoder and its count of idle batches."""

import numpy as np
import pytest
from frameworks import each_backend, run, run_training

from isolayer.backends import load, lower, state
from isolayer.layers import SparseAutoencoder

ENCODER = np.float32([[1, 0, 0.5], [0, 1, 0.25]])


def model_on(backend):
    model = lower(SparseAutoencoder(2, 3, 1, dead_after=2), backend)
    return load(model, {"encoder.weight": ENCODER, "decoder.weight": ENCODER.T}, strict=False)


@each_backend
def test_a_feature_dies_by_not_firing_in_training(backend):
    model = model_on(backend)
    assert run(model, [[2, 1]], method="encode").tolist() == [[2, 0, 0]]
    counts = []
    for batch in ([[2, 1]], np.empty((0, 2)), [[2, 1]], [[1, 2]]):
        model = run_training(model, batch)[1]
        counts.append(state(model)["idle"].tolist())
    assert counts == [[0, 1, 1], [0, 1, 1], [0, 2, 2], [1, 0, 2]]
    assert run(model, method="dead").tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("idle", "expected"), [(1, 0.5), (2, 0.5 + (0.625**2 + 0.6875**2) / 2 / 32)]
)
def test_the_loss_by_its_definition(idle, expected):
    """[2, 1] is rebuilt as [2, 0]. The third feature, 1.25, explains [0.625, 0.3125] of [0, 1]."""
    model = load(model_on("numpy"), {"idle": [0, 0, idle]}, strict=False)
    assert model([[2, 1]]).tolist() == [[2, 0]]
    assert model.loss([[2, 1]]).tolist() == [pytest.approx(expected)]


def test_only_a_dead_feature_learns_from_the_error_without_firing():
    def slope(idle):
        model = load(model_on("torch"), {"idle": [0, 0, idle]}, strict=False).eval()
        model.loss([[2, 1]]).sum().backward()
        return model.encoder.weight.grad[:, 2]

    assert not slope(idle=1).any()
    assert slope(idle=2).all()
