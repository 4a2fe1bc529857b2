"""The sparse autoencoder and its count of idle batches."""

import numpy as np
import pytest
from frameworks import backend_of, each_backend, each_framework, run, run_training
from installed import torch

from isolayer.backends import load, lower, state
from isolayer.backends.keras_names import keras_name
from isolayer.backends.runtime.dispatch import Dispatcher
from isolayer.layers import Dense, Sequential, SparseAutoencoder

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


SPARSE = SparseAutoencoder(4, 64, 3, dead_after=1)  # both k and n / 2 are few enough to fuse
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


@each_framework
@pytest.mark.parametrize("training", [False, True])
def test_it_decodes_with_the_fused_product(backend, training, monkeypatch):
    ran = []

    def logged(op, *details, real=Dispatcher.run_on_host, **options):
        ran.append(op.kernel.name)
        real(op, *details, **options)

    def call(model, method):
        if backend_of(model) == "torch":
            return getattr(model.train(training), method)(X).detach(), model
        if backend_of(model) == "jax":
            return model.apply(X, training=training, method=method)
        return getattr(model, method)(X, training=training), model

    monkeypatch.setattr(Dispatcher, "run_on_host", logged)
    model, reference = lower(SPARSE, backend, kernels="require"), lower(SPARSE, "numpy")
    for method, products in ("forward", 1), ("loss", 2):
        ran.clear()
        y, model = call(model, method)
        np.testing.assert_allclose(y, call(reference, method)[0], 1e-5, 1e-6)
        assert (ran.count("top_k_product"), ran.count("keep_top_k")) == (products, training)
        np.testing.assert_array_equal(state(model)["idle"], state(reference)["idle"])


def test_the_backward_pass_keeps_no_features_and_gives_the_plain_gradients():
    slopes = []
    for kernels in "off", "require":
        model, saved = lower(SPARSE, "torch", kernels=kernels), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            model(X)
        model.loss(X).sum().backward()
        slopes.append([weight.grad for weight in model.parameters()])
    wide = {x.data_ptr() for x in saved if x.shape == (5, 64) and x.is_floating_point()}
    assert len(wide) == 1  # the activations
    torch.testing.assert_close(*slopes)


def test_keras_files_its_decoder_under_the_name_of_an_equal_dense_layer():
    model = lower(Sequential([SPARSE, Dense(4, 64), Dense(64, 4)]), "torch")
    layers = model.layers[0].decoder, model.layers[2]
    assert {keras_name(layer._manifest.outline) for layer in layers} == {"Dense2"}
