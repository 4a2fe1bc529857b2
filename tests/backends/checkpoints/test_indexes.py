import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from frameworks import each_backend
from specimens import Offset
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, load, lower, state
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import init

FIXTURES = Path(__file__).parents[2] / "fixtures"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
WEIGHT, BIAS = np.float32([[1, 2], [3, 4]]), np.float32([5, 6])
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def index_of(**shard_of):
    return json.dumps({"metadata": {"total_size": 24}, "weight_map": shard_of}, indent=2)


@pytest.fixture
def folder(tmp_path):
    """As transformers writes it."""
    (folder := tmp_path / "published").mkdir()
    safetensors.numpy.save_file({"weight": WEIGHT}, folder / FIRST, {"format": "pt"})
    safetensors.numpy.save_file({"bias": BIAS}, folder / SECOND, {"format": "pt"})
    (folder / INDEX).write_text(index_of(weight=FIRST, bias=SECOND))
    (folder / "config.json").write_text("{}")
    return folder


def assert_loads(path):
    found = state(load(lower(Dense(2, 2), "numpy"), path))
    np.testing.assert_equal(found, {"weight": WEIGHT, "bias": BIAS})


@each_backend
def test_shards_of_version_1_still_open(backend):
    spec, shards = Sequential([MaskedDense(2, 3, init.ones), Offset()]), FIXTURES / "shards_v1"
    expected = load(lower(spec, backend), FIXTURES / "checkpoint_v1.safetensors")
    np.testing.assert_equal(state(load(lower(spec, backend), shards)), state(expected))
    holder = load(stream_holder(backend), shards, rename=lambda name: None)
    assert positions(holder)["inner"] == [2**32 - 1, 2, 3]


def test_a_folder_or_its_index(folder, monkeypatch):
    (folder / f"._{FIRST}").write_text("left by macOS")
    (folder / f"._{INDEX}").write_text("left by macOS")
    (folder / "model-00001-of-00007.safetensors").write_text("left by an earlier save")
    monkeypatch.chdir(folder)
    for path in (folder, f"{folder}/", folder / INDEX, ".", INDEX):
        assert_loads(path)
    (folder / INDEX).rename(folder / "model.safetensors.index.fp16.json")
    assert_loads(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_saved(encoding, folder):
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding, newline="\r\n")
    assert_loads(folder)


def test_a_folder_with_one_file(tmp_path):
    safetensors.numpy.save_file({"weight": WEIGHT, "bias": BIAS}, tmp_path / "adapter.safetensors")
    assert_loads(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_the_hubs_cache(folder, tmp_path):
    (snapshot := tmp_path / "cache/snapshots/12fd").mkdir(parents=True)
    (tmp_path / "cache/blobs").mkdir()
    for number, name in enumerate([INDEX, FIRST, SECOND]):
        (folder / name).rename(tmp_path / f"cache/blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot)
    assert_loads(snapshot / INDEX)
    with pytest.raises(CheckpointError, match=r"such as .*snapshots/12fd"):
        assert_loads(tmp_path / "cache")
    (tmp_path / "cache/blobs/2").unlink()
    with pytest.raises(CheckpointError, match=rf"{SECOND}: it is a link to \S+2, which is missing"):
        assert_loads(snapshot)


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


def removing(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def holding(name, **arrays):
    return lambda folder: safetensors.numpy.save_file(arrays, folder / name)


def only_a_pickle(folder):
    removing(INDEX, FIRST, SECOND)(folder)
    (folder / "pytorch_model.bin").touch()


def with_record(record):
    index = {"metadata": {"isolayer_checkpoint": record}, "weight_map": {}}
    return writing(INDEX, json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (removing(SECOND), f"{SECOND}: No such file"),
        (removing(FIRST, SECOND), f"{FIRST}: No such file.*{SECOND}: No such file"),
        (lambda folder: os.truncate(folder / SECOND, 90), f"{SECOND}: it is truncated"),
        (writing(SECOND, ""), f"{SECOND}: it is truncated"),
        (writing(SECOND, LFS), f"{SECOND}: it is a Git LFS pointer"),
        (writing(INDEX, LFS), f"{INDEX}: it is a Git LFS pointer"),
        (writing(INDEX, ""), f"{INDEX}: it is not JSON"),
        (writing(INDEX, "<html>"), f"{INDEX}: it is not JSON"),
        (writing(INDEX, "[]"), f"{INDEX}: it is no index"),
        (writing(INDEX, index_of(weight=FIRST, bias=2)), f"{INDEX}: it is no index"),
        (writing(INDEX, index_of(weight=FIRST, bias="")), "it is not a file"),
        (writing(INDEX, index_of(weight=FIRST, bias="a\0")), "null byte"),
        (writing(INDEX, index_of(weight=FIRST, bias=FIRST)), f"not in its shard.*bias, in {FIRST}"),
        (holding(SECOND, bias=BIAS, more=BIAS), f"not listed for it.*more, in {SECOND}"),
        (holding(SECOND, bias=BIAS, weight=-WEIGHT), f"not listed for it.*weight, in {SECOND}"),
        (holding(SECOND, bias=BIAS[:1]), r"bias has shape \[1\]"),
        *(
            (writing(INDEX, index_of(weight=FIRST, bias=name)), "names '.*x', which is outside")
            for name in ("../x", "a/../../x", "/x", "..\\x", "C:x")
        ),
        (with_record({"version": 2}), "newer format 2.*Upgrade"),
        (with_record("text"), "metadata entry .* is damaged"),
        (removing(INDEX), f"shards, such as {FIRST}, but no index"),
        (removing(INDEX, FIRST, SECOND), "holds no safetensors file and no index"),
        (only_a_pickle, r"pytorch_model\.bin may be a pickle"),
        (holding("model.safetensors"), f"several checkpoints: {INDEX}, model.safetensors"),
        (
            lambda folder: shutil.copy(folder / INDEX, folder / "b.safetensors.index.json"),
            f"several checkpoints: b.safetensors.index.json, {INDEX}",
        ),
    ],
)
def test_a_bad_folder_is_named_and_changes_nothing(damage, message, folder):
    model = lower(Dense(2, 2), "numpy")
    before = state(model)
    damage(folder)
    with pytest.raises(CheckpointError, match=rf"(?s)cannot load \S*published.*{message}"):
        load(model, folder, strict=False)
    np.testing.assert_equal(state(model), before)
