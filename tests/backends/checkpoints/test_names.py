import numpy as np
import pytest
from frameworks import each_backend, run
from installed import torch

from isolayer.backends import CheckpointError, load, lower, save, state
from isolayer.layers import Dense, Dropout, Sequential

DENSE = {"weight": [[1.0], [2.0]], "bias": [3.0]}


@each_backend
def test_published_weights(backend, tmp_path):
    linear, x, file = torch.nn.Linear(3, 2), torch.randn(4, 3), tmp_path / "linear.safetensors"
    from safetensors.torch import save_file

    save_file({**linear.state_dict(), "step": torch.tensor(7)}, file)
    rename = {"weight": ("weight", np.transpose), "step": None}
    model = load(lower(Dense(3, 2), backend), file, rename=rename)
    np.testing.assert_allclose(run(model, x.numpy()), linear(x).detach(), atol=1e-6)


def test_a_transform_runs_once_and_on_a_copy():
    source, calls = {"bias": np.array([3.0])}, []

    def doubled(array):
        calls.append(1)
        array *= 2
        return array

    model = load(lower(Dense(2, 1), "numpy"), source, False, lambda name: (name, doubled))
    assert (model.bias, source["bias"], calls) == (6, 3, [1])


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"weight": "bias"}, "bias, by both weight and bias"),
        ({"weight": 3}, "weight became 3"),
        ({"weight": ("weight", "T")}, r"weight became \('weight', 'T'\)"),
        ({"weight": "kernel"}, r"kernel \(from weight\)"),
        ({"bias": ("bias", lambda array: 1 / 0)}, "bias: ZeroDivisionError"),
        ({"bias": ("bias", lambda array: None)}, "gave no array"),
        (lambda name: {"weight": "weight"}[name], "bias: KeyError"),
        ("weight", "rename is a str"),
    ],
)
def test_a_bad_rename(rename, message):
    model = lower(Dense(2, 1), "numpy")
    before = model.weight.copy()
    with pytest.raises(CheckpointError, match=message):
        load(model, DENSE, rename=rename)
    np.testing.assert_array_equal(model.weight, before)


@pytest.mark.parametrize(("old", "new"), [("", "module."), ("layers.", ""), ("layers.", "net.h.")])
def test_the_hint_about_a_prefix_is_a_rename_that_works(old, new):
    spec = Sequential([Dense(2, 2), Dense(2, 2)])
    arrays = state(lower(spec, "numpy", seed=1))
    source = {new + path.removeprefix(old): array for path, array in arrays.items()}
    with pytest.raises(CheckpointError, match="differ by a prefix") as raised:
        load(lower(spec, "numpy"), source)
    rename = eval(str(raised.value).partition("Try rename=")[2])
    np.testing.assert_equal(state(load(lower(spec, "numpy"), source, rename=rename)), arrays)


def test_a_rename_in_the_place_of_strict_is_refused():
    with pytest.raises(CheckpointError, match="as rename="):
        load(lower(Dense(2, 1), "numpy"), DENSE, {"bias": ("bias", np.negative)})


def test_a_random_stream_follows_its_layer(tmp_path):
    spec, x = Sequential([Dense(2, 32), Dropout()]), np.ones(2)
    source = lower(spec, "numpy", random="portable")
    save(source, tmp_path / "file")
    expected = source(x, training=True)
    for target, rename in [
        (Sequential([spec]), lambda name: f"layers.0.{name}"),
        (spec, {path: path for path in state(source)}.__getitem__),
    ]:
        model = lower(target, "numpy", seed=1, random="portable")
        load(model, tmp_path / "file", rename=rename)
        np.testing.assert_array_equal(model(x, training=True), expected)


def test_a_misspelt_key_cannot_drop_a_transform():
    model = lower(Dense(2, 2), "numpy")
    with pytest.raises(CheckpointError, match="not in the checkpoint:\n  wieght"):
        load(model, state(model), rename={"wieght": ("weight", np.transpose)})
