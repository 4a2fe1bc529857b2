"""Pickles and the frameworks' own checkpoints, as a release wrote them."""

import importlib
import pickle

import numpy as np
import pytest

from isolayer.backends import lower, native
from isolayer.spec import SpecError

from .measuring import FRAMEWORKS, assert_same, behaviour
from .releases import each_release, need

pytestmark = each_release
PICKLED = [
    (backend, way)
    for backend in ("numpy", *FRAMEWORKS, "nnx", "keras")
    for way in ("lower", "native", "built")
    if (backend, way) != ("numpy", "built")
]


def unpickled(release, name):
    release.specs()
    return pickle.loads((release.folder / "pickles" / f"{name}.pickle").read_bytes())


def before_training(numbers):
    return {name: array for name, array in numbers.items() if not name.startswith("training/")}


def other_model(release, backend, way):
    """Its seed gives it other weights, another mask and another stream than the stored ones."""
    need(backend)
    if way == "built":
        return release.built(backend).StatefulNet(seed=7, random="portable")
    return lower(release.specs().stateful_net, backend, seed=7, random="portable")


@pytest.mark.parametrize(("backend", "way"), PICKLED)
def test_a_pickled_model_continues_where_it_was(release, backend, way):
    need(backend)
    if way == "built":
        release.built({"nnx": "jax", "keras": "tensorflow"}.get(backend, backend))
    model = unpickled(release, f"{backend}_{way}")
    assert model.body.layers[0] is model.body.layers[4]
    if way == "native" and backend != "keras":  # Keras makes the layer again from its spec
        assert isinstance(model, native(release.specs().Stateful, backend))
    x = release.numbers("stored")["x"]
    assert_same(behaviour(backend, model, x), release.numbers("trained"))


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_a_pickled_model_with_the_default_options_runs(release, backend):
    need(backend)
    model, x = unpickled(release, f"{backend}_defaults"), release.numbers("stored")["x"]
    found = behaviour(backend, model, x)
    assert_same(before_training(found), before_training(release.numbers("new")))
    assert np.isfinite(found["training/output"]).all()
    assert found["training/state/calls"] == 1


@pytest.mark.parametrize("backend", ["numpy", *FRAMEWORKS])
def test_a_pickled_model_still_says_where_it_was_made(release, backend):
    need(backend)
    with pytest.raises(SpecError, match=rf"made at {release.name}\.py:\d+"):
        unpickled(release, f"{backend}_lower")(np.ones((2, 5)))


@pytest.mark.parametrize("backend", ["numpy", *FRAMEWORKS])
def test_a_pickled_spec_gives_the_same_model(release, backend):
    need(backend)
    model = lower(unpickled(release, "spec"), backend, random="portable")
    assert_same(behaviour(backend, model, release.numbers("stored")["x"]), release.numbers("new"))


def test_a_pickle_still_finds_every_layer_op_and_initializer(release):
    for module, things in unpickled(release, "references").items():
        assert things == {name: getattr(importlib.import_module(module), name) for name in things}


@pytest.mark.parametrize("way", ["lower", "built"])
def test_a_state_dict_loads_strictly(release, way):
    torch = pytest.importorskip("torch")
    model, x = other_model(release, "torch", way), release.numbers("stored")["x"]
    model.load_state_dict(
        torch.load(release.folder / "state_dict.pt", weights_only=True), strict=True
    )
    # It holds no stream, so training would drop other entries.
    found = behaviour("torch", model, x, modes=["evaluation"])
    assert_same(found, before_training(release.numbers("trained")))


@pytest.mark.parametrize("way", ["lower", "built"])
def test_a_tensorflow_checkpoint_loads_strictly(release, way):
    tf = pytest.importorskip("tensorflow")
    model, x = other_model(release, "tensorflow", way), release.numbers("stored")["x"]
    tf.train.Checkpoint(model=model).read(str(release.folder / "checkpoint")).assert_consumed()
    assert_same(behaviour("tensorflow", model, x), release.numbers("trained"))
