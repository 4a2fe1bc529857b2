import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy
from frameworks import each_backend, run_training, stored
from installed import FRAMEWORKS, jax, needs, tf, torch
from unsaved import Echo

from isolayer import Buffer, Layer, Trainable, buffer, init, trainable
from isolayer.backends import CheckpointError, load, lower, save, state
from isolayer.conformance import check
from isolayer.layers import Sequential
from isolayer.spec import SpecError

SPEC, X = Echo(2), np.float32([3, 4])
INITIAL = lower(SPEC, "numpy").previous


def used(backend):
    return run_training(lower(SPEC, backend, seed=1), X)[1]


@each_backend
def test_it_is_neither_saved_nor_asked_for(backend, tmp_path):
    save(source := used(backend), file := tmp_path / "model.safetensors")
    assert [*state(source)] == [*safetensors.numpy.load_file(file)] == ["gain"]
    made, kept = load(lambda: lower(SPEC, backend), file), load(source, file)
    np.testing.assert_array_equal(stored(made, "previous"), INITIAL)
    assert (stored(made, "calls"), stored(kept, "calls")) == (5, 6)
    assert "previous: buffer" in repr(made)
    assert repr(made).count("not saved") == 2


def test_a_checkpoint_that_has_it_is_refused():
    arrays = {"gain": X, "previous": X}
    with pytest.raises(CheckpointError, match=r"saved=False.*\n  previous"):
        load(lower(SPEC, "numpy"), arrays)
    assert load(lower(SPEC, "numpy"), arrays, rename={"previous": None}).gain[0] == 3


def test_pytorch_moves_it_but_leaves_it_out_of_the_state_dict():
    model = pickle.loads(pickle.dumps(used("torch"))).double()
    assert [*model.state_dict()] == ["gain"]
    assert (model.previous.dtype, model.previous.tolist()) == (torch.float64, [3, 4])
    assert model.to_empty(device="cpu").previous.tolist() == [3, 4]


@pytest.mark.parametrize("assign", [False, True])
def test_it_starts_afresh_in_a_model_from_the_meta_device(assign):
    spec = Sequential([Echo(2), Echo(2), Echo(2)])
    expected = lower(spec, "torch")
    with torch.device("meta"):
        model = lower(spec, "torch")
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(expected.state_dict(), assign=assign)
    assert [*model.state_dict()] == [f"layers.{n}.gain" for n in range(3)]
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))


def test_it_starts_afresh_in_a_jax_model_of_shapes():
    model = load(jax.eval_shape(lambda: lower(SPEC, "jax")), {"gain": X})
    np.testing.assert_array_equal(model(X), X * X + INITIAL.astype("f"))


def test_tensorflows_checkpoints_leave_it_out(tmp_path):
    source, model = used("tensorflow"), lower(SPEC, "tensorflow")
    file = tf.train.Checkpoint(model=source).write(str(tmp_path / "model"))
    assert not [name for name, _ in tf.train.list_variables(file) if "previous" in name]
    tf.train.Checkpoint(model=model).read(file).assert_consumed()
    np.testing.assert_array_equal([model.gain, model.previous], [source.gain, INITIAL])


@pytest.mark.promises
def test_a_saved_model_keeps_it(tmp_path):
    model = used("tensorflow")
    model.serve = tf.function(model, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(model, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).serve([0.0, 0.0]).numpy().tolist() == [3, 4]


@pytest.mark.promises
def test_keras_leaves_it_out(tmp_path):
    needs("keras", "tensorflow")
    import keras

    source, model = keras.Sequential([used("keras")]), keras.Sequential([lower(SPEC, "keras")])
    source.built = model.built = True
    source.save_weights(file := tmp_path / "model.weights.h5")
    model.load_weights(file)
    np.testing.assert_equal(state(model.layers[0]), state(source.layers[0]))
    np.testing.assert_array_equal(model.layers[0].previous.numpy(), INITIAL)


@pytest.mark.promises
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_keras_model_keeps_it(copied):
    needs("keras", "tensorflow")
    import keras

    model = keras.Sequential([used("keras")])
    for layer in (copied(model.layers[0]), copied(model).layers[0]):
        assert (layer.previous.numpy().tolist(), layer.calls.numpy()) == ([3, 4], 6)


@pytest.mark.promises
def test_it_is_a_cache_to_nnx():
    needs("flax")
    from flax import nnx

    model = used("nnx")
    assert [*nnx.state(model, nnx.Not(nnx.Cache))] == ["gain"]
    assert model.previous.get_value().tolist() == [3, 4]


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=pytest.mark.promises if name == "torch" else pytest.mark.slow)
        for name in [*FRAMEWORKS, "nnx", "keras"]
    ],
)
def test_it_conforms(backend):
    report = check(SPEC, [backend], checks=["state", "values"] if backend == "torch" else None)
    assert report.ok, report


def test_bad_declarations():
    class Masked(Layer):
        mask: Buffer = buffer("2", dtype=bool, default=init.ones, saved=False)
        weight: Trainable = trainable("2", default=init.ones, mask="mask")

    with pytest.raises(SpecError, match="its mask 'mask' has saved=False"):
        Masked()
    with pytest.raises(SpecError, match="saved='no'"):
        buffer("2", saved="no")
