import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from frameworks import each_backend
from installed import torch
from specimens import Offset
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, load, lower, save, state
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import init

FIXTURE = Path(__file__).parents[2] / "fixtures/checkpoint_v1.safetensors"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@each_backend
def test_a_file_of_version_1_still_opens(backend):
    spec = Sequential([MaskedDense(2, 3, init.ones), Offset()])
    found = state(load(lower(spec, backend), FIXTURE))
    assert {path: array.tolist() for path, array in found.items()} == {
        "layers.0.mask": [[True, False, True], [True, True, False]],
        "layers.0.weight": [[1, 0, 3], [4, 5, 0]],
        "layers.0.bias": [0.5, -0.5, 0.25],
        "layers.1.weight": [2, 3, 4],
        "layers.1.offset": [-1],
        "layers.1.precise": [259],
        "layers.1.order": [1, 2, 0],
    }
    holder = load(stream_holder(backend), FIXTURE, rename=lambda name: None)
    assert positions(holder)["inner"] == [2**32 - 1, 2, 3]


def with_record(record):
    return lambda path: safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), path, {"isolayer_checkpoint": json.dumps(record)}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: (path.unlink(), path.mkdir()), "holds no safetensors file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_text("some words of mine"), "not a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
        (lambda path: torch.save({"bias": torch.ones(2)}, path), "a pickle or a zip"),
        (lambda path: path.write_bytes(pickle.dumps({"bias": [1.0]})), "a pickle or a zip"),
        (lambda path: path.write_bytes(pickle.dumps({"bias": [1.0]}, 2)), "a pickle or a zip"),
        (with_record({"version": 2}), "newer format 2.*Upgrade"),
        (with_record({"version": "1", "streams": {}}), "metadata entry .* is damaged"),
        (with_record([]), "metadata entry .* is damaged"),
        *(
            (with_record({"version": 1, "streams": {"a": words}}), "stream of a is not three")
            for words in ([1, 2], [1, 2, 2**32], [1, 2, -1], [1, 2, 3.0], "abc")
        ),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(damage, message, file):
    model = lower(Dense(2, 2, bias=init.ones), "numpy")
    save(lower(Dense(2, 2), "numpy"), file)
    damage(file)
    with pytest.raises(CheckpointError, match=rf"(?s)cannot load .*model\.safetensors.*{message}"):
        load(model, file)
    assert model.bias.tolist() == [1, 1]


def test_a_dtype_that_no_field_has_matters_only_if_it_is_used(file):
    arrays = {"weight": np.ones((1, 1), ml_dtypes.float8_e4m3fn), "bias": np.array([3], "int8")}
    safetensors.numpy.save_file(arrays, file, {"format": "pt"})
    model = lower(Dense(1, 1), "numpy")
    with pytest.raises(CheckpointError, match="weight holds F8_E4M3"):
        load(model, file)
    assert load(model, file, strict=False, rename={"weight": None}).bias == 3
