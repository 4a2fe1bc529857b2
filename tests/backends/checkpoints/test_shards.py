import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from frameworks import INSTALLED
from installed import needs_a_framework
from specimens import Offset, shared_stack, sparse_network
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, load, lower, save, state
from isolayer.layers import MLP, Dense, Sequential

INDEX = "model.safetensors.index.json"
SPEC = MLP([2, 3, 2])
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's locks and modes")


def model_of(seed):
    return lower(SPEC, "numpy", seed=seed)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shard_of(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def assert_holds_only(folder, model):
    assert {*files_in(folder)} == {INDEX, *shard_of(folder).values()}
    np.testing.assert_equal(state(load(model_of(99), folder)), state(model))


def test_every_framework_writes_the_same_files_in_the_hubs_layout(tmp_path):
    needs_a_framework()
    spec = Sequential([sparse_network(), Offset(), shared_stack()])
    for backend in INSTALLED:
        save(model := lower(spec, backend), folder := tmp_path / backend, max_shard_size=80)
        assert files_in(folder) == files_in(tmp_path / INSTALLED[0])
    found, listed = {}, shard_of(folder)
    for shard in {*listed.values()}:
        arrays = safetensors.numpy.load_file(folder / shard)
        assert len(arrays) == 1 or sum(x.nbytes for x in arrays.values()) <= 80
        assert {listed[name] for name in arrays} == {shard}
        with safetensors.safe_open(folder / shard, "numpy") as opened:
            assert opened.metadata() == {"format": "pt"}
        found |= arrays
    np.testing.assert_equal(found, state(model))
    assert 1 < len({*listed.values()}) < len(found)
    total = json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
    assert total == sum(x.nbytes for x in found.values())


def test_streams_are_in_the_index(tmp_path):
    save(source := stream_holder("numpy", seed=1), tmp_path, max_shard_size=1e9)
    assert positions(load(stream_holder("numpy"), tmp_path)) == positions(source)


def test_a_save_replaces_the_earlier_shards_and_nothing_else(tmp_path):
    theirs = "model-00001-of-00001.safetensors"
    safetensors.numpy.save_file(state(model_of(0)), tmp_path / theirs)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": theirs, "b": "config.json"}}))
    (tmp_path / "config.json").touch()
    save(model_of(1), tmp_path, max_shard_size=1)
    (tmp_path / "config.json").unlink()
    for seed, size in [(1, 1), (2, 1), (3, 1e6)]:
        save(model := model_of(seed), tmp_path, max_shard_size=size)
        assert_holds_only(tmp_path, model)

    best = shutil.copy(tmp_path / INDEX, tmp_path / "best.safetensors.index.json")
    save(model_of(4), tmp_path, max_shard_size=1)
    np.testing.assert_equal(state(load(model_of(99), best)), state(model))


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_save_that_fails_at_any_rename_leaves_the_folder_as_it_was(error, tmp_path, monkeypatch):
    old, new, replace = model_of(0), model_of(1), os.replace
    save(old, tmp_path, max_shard_size=1)
    before = files_in(tmp_path)

    def failing(source, target):
        if next(turns) == failure:
            raise error
        replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    for failure in range(len(before)):  # noqa: B007
        for folder in (tmp_path, tmp_path / "new"):
            turns = itertools.count()
            with pytest.raises(CheckpointError if isinstance(error, OSError) else type(error)):
                save(new, folder, max_shard_size=1)
            assert files_in(tmp_path) == before


@posix_only
@pytest.mark.promises
@pytest.mark.parametrize(("method", "is_new"), [("replace", False), ("unlink", True)])
def test_a_killed_save_leaves_one_whole_checkpoint(method, is_new, tmp_path):
    save(model_of(0), tmp_path, max_shard_size=1)
    script = f"""
import os, pathlib, sys
from isolayer import layers, lower, save
original = pathlib.Path.{method}
pathlib.Path.{method} = lambda *args, **kwargs: (original(*args, **kwargs), os._exit(7))
save(lower(layers.MLP([2, 3, 2]), "numpy", seed=1), sys.argv[1], max_shard_size=80)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 7
    np.testing.assert_equal(state(load(model_of(99), tmp_path)), state(model_of(int(is_new))))
    save(model := model_of(2), tmp_path, max_shard_size=1)
    assert_holds_only(tmp_path, model)


@posix_only
def test_saves_at_once_leave_one_of_them(tmp_path):
    models = [model_of(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda model: save(model, tmp_path, max_shard_size=1), models * 2)]
    weight = load(model_of(99), tmp_path).layers[0].weight
    [last] = [model for model in models if np.array_equal(model.layers[0].weight, weight)]
    assert_holds_only(tmp_path, last)


@posix_only
def test_shards_take_the_permissions_of_the_earlier_index(tmp_path):
    save(model_of(0), tmp_path, max_shard_size=1)
    (tmp_path / INDEX).chmod(0o640)
    save(model_of(1), tmp_path, max_shard_size=1)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_what_cannot_be_saved(tmp_path):
    save(model := lower(Dense(1, 1), "numpy"), file := tmp_path / "model.safetensors")
    for path, size, message in [
        (tmp_path, 1, "it holds model.safetensors, which other libraries would read"),
        (file, 1, "shards go in a folder"),
        (tmp_path / "new.safetensors", 1, "shards go in a folder"),
        (tmp_path / "absent/new", 1, "the folder .*absent does not exist"),
        *((tmp_path / "new", size, "a number of bytes") for size in ("5GB", 0, True, np.nan)),
    ]:
        with pytest.raises(CheckpointError, match=message):
            save(model, path, max_shard_size=size)
    assert [*tmp_path.iterdir()] == [file]
