import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from frameworks import INSTALLED, each_backend
from installed import jax, needs_a_framework, torch
from specimens import Offset, shared_stack, sparse_network
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, load, lower, save, state
from isolayer.layers import Dense, MaskedDense, Sequential, TopK

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals and modes")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_framework_writes_the_same_bytes(file):
    needs_a_framework()
    spec, written = Sequential([sparse_network(), Offset(), shared_stack()]), set()
    for backend in INSTALLED:
        save(model := lower(spec, backend), file)
        written.add(file.read_bytes())
    found = safetensors.numpy.load_file(file)
    assert len(written) == 1
    assert set(found) == set(state(model))
    assert found["layers.1.order"].dtype == np.int64
    assert [path for path in found if path.startswith("layers.2")] == ["layers.2.layers.0.weight"]


@each_backend
def test_streams_are_metadata(backend, file):
    save(model := stream_holder(backend), file)
    with safetensors.safe_open(file, "numpy") as opened:
        [(key, record)] = opened.metadata().items()
        assert not opened.keys()
    assert key == "isolayer_checkpoint"
    assert json.loads(record) == {"version": 1, "streams": positions(stream_holder("numpy"))}
    assert positions(model)[""] != positions(model)["inner"]


def test_a_masked_weight_is_saved_as_zero_and_strides_do_not_matter(file):
    model = lower(MaskedDense(2, 2, [[True, True], [False, True]]), "torch")
    model.weight.data = torch.tensor([[1, np.nan], [2, 4]]).T
    save(model, file)
    assert safetensors.numpy.load_file(file)["weight"].tolist() == [[1, 2], [0, 4]]


def test_a_model_with_no_arrays(file):
    save(model := lower(TopK(k=1), "numpy"), str(file))
    assert load(model, str(file)) is model


def test_what_cannot_be_saved(file):
    model = lower(Dense(1, 1), "numpy")
    stack = jax.tree.map(lambda words: words[None], stream_holder("jax"))
    for call, message in [
        (lambda: save(model, file.parent / "absent" / "x"), "the folder .*absent does not exist"),
        (lambda: save(model, file.parent), "it is a folder"),
        (lambda: save(model, None), "NoneType is not a path"),
        (lambda: save(lower(Dense(1, 1), "torch").to("meta"), file), "weight is on the meta"),
        (lambda: save(stack, file), "a stack of random streams"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    assert not list(file.parent.iterdir())


@posix_only
@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"])
def test_a_save_that_is_killed_or_fails_midway_leaves_the_old_file(action, file):
    """The system kills a process that passes its limit on a file's size, or fails the write."""
    save(lower(Dense(2, 2), "numpy"), file)
    before = file.read_bytes()
    script = f"""
import resource, signal, sys
from isolayer.backends import lower, save
from isolayer.layers import Dense
model = lower(Dense(300, 300), "numpy")
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
save(model, sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert file.read_bytes() == before
    if action == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
        assert len(list(file.parent.iterdir())) == 2
        save(lower(Dense(2, 2), "numpy"), later := file.with_name("next step"))
        assert {*file.parent.iterdir()} == {file, later}
    else:
        assert "CheckpointError: cannot save" in done.stderr
        assert list(file.parent.iterdir()) == [file]


@posix_only
def test_permissions_and_links_are_as_for_any_other_file(file):
    model, plain, link = lower(Dense(1, 1), "numpy"), file.with_name("a"), file.with_name("b")
    plain.touch()
    save(model, file)
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o640)
    link.symlink_to(file)
    save(lower(Dense(1, 3), "numpy"), link)
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)
    assert safetensors.numpy.load_file(file)["bias"].shape == (3,)
