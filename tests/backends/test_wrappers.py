"""What "nnx" and "keras" have in common."""

import copy
import pickle

import numpy as np
import pytest
import specimens
from catalogue import HARD, SPECS, Gate

from isolayer.backends import load, lower, native, prune, save, state, wrap
from isolayer.backends.runtime.models import runtime_of
from isolayer.layers import BatchNorm, Dense, Dropout, MaskedDense, Sequential, TopK
from isolayer.spec import Layer, SpecError, Trainable, child, init, trainable

BELOW = {"nnx": "jax", "keras": "tensorflow"}
pytestmark = pytest.mark.parametrize("backend", BELOW)
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
SHARED = Dense(4, 4)
NET = Sequential([Gate(4), SHARED, BatchNorm(4), Dropout(0.25), TopK(k=3), SHARED])


def assert_like_the_reference(model, spec):
    reference = lower(spec, "numpy", random="portable")
    for training in (True, True, False):
        y = runtime_of(model).to_numpy(model(X, training=training))
        np.testing.assert_allclose(y, reference(X, training=training), 1e-4, 1e-5)
    assert state(model).keys() == state(reference).keys()
    for path, values in state(reference).items():
        np.testing.assert_allclose(state(model)[path], values, 1e-4, 1e-5)


def test_buffers_streams_and_shared_layers(backend):
    model = lower(NET, backend, random="portable")
    assert model.layers[1] is model.layers[5]
    assert (type(model.layers[1]).__name__, model.layers[1].n_in) == ("Dense", 4)
    assert_like_the_reference(model, NET)


def test_a_wrapped_model_and_a_native_class(backend):
    assert_like_the_reference(wrap(lower(NET, BELOW[backend], random="portable"), backend), NET)
    cls = native(Gate, backend)
    model = cls(n=4, random="portable")
    assert isinstance(model, cls)
    assert_like_the_reference(model, Gate(4))
    with pytest.raises(SpecError, match="this one is of 'torch'"):
        wrap(lower(SHARED, "torch"), backend)


def test_checkpoints_pruning_and_copies(backend, tmp_path):
    spec = MaskedDense(4, 6, init.bernoulli(0.5))
    save(source := lower(spec, "torch", seed=1), tmp_path / "model")
    model = prune(load(lower(spec, backend), tmp_path / "model"), 0.75)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal(state(each), state(prune(source, 0.75)))


def test_a_name_that_the_library_uses_is_refused(backend):
    class Clashing(Layer):
        sow: Trainable = trainable("", default=1.0)
        losses: Trainable = trainable("", default=1.0)

        def forward(self, x):
            return x * self.sow + self.losses

    with pytest.raises(SpecError, match={"nnx": "'sow'", "keras": "'losses'"}[backend]):
        lower(Clashing(), backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SPECS, "SparseAutoencoder", "shared"])
def test_conformance(backend, name, checked):
    spec = SPECS[name][0] if name in SPECS else HARD.get(name) or specimens.shared_centre()
    report = checked(spec, [backend], examples=4)
    assert not report.failures, report
    assert {result.status for result in report.results} <= {"passed", "not applicable"}, report


def test_children_under_awkward_names(backend):
    class Named(Layer):
        parts: dict

        @child
        def _inner(self):
            return Dense(4, 4)

        def forward(self, x):
            return self._inner(self.parts["items"](x) + self.parts["keys"](x))

    spec = Named({"keys": Dense(4, 4), "items": Dense(4, 4)})
    assert_like_the_reference(lower(spec, backend), spec)


def test_a_child_that_isolayer_did_not_make_is_refused(backend):
    model = lower(Sequential([SHARED]), backend)
    model.layers[0] = abs
    with pytest.raises(SpecError, match="a child was replaced"):
        model(X)
