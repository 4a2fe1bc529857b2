import functools
import pickle
import runpy

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from frameworks import each_backend, each_framework, run
from installed import jax, needs, torch
from specimens import Offset, shared_stack, sparse_network
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, cast, load, lower, native, prune, save, state
from isolayer.backends.checkpoints.files import Stored
from isolayer.backends.runtime import storage
from isolayer.backends.runtime.models import places, runtime_of
from isolayer.cli import main
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import SpecError, init
from isolayer.spec.initializer import Initializer

X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)
SPEC = Sequential([sparse_network(), Offset(), shared_stack()])
WRAPPERS = [pytest.param(name, marks=pytest.mark.promises) for name in ("nnx", "keras")]


@pytest.fixture
def drawn(monkeypatch):
    """The paths of the fields that get initial values."""
    paths, draw = [], Initializer.draw

    def noted(self, seed, path, shape):
        paths.extend([path] if path else [])
        return draw(self, seed, path, shape)

    monkeypatch.setattr(Initializer, "draw", noted)
    return paths


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow", "numpy", *WRAPPERS])
def test_nothing_is_drawn(backend, drawn, tmp_path):
    needs(*{"nnx": ["flax"], "keras": ["keras", "tensorflow"]}.get(backend, []))
    save(source := lower(SPEC, backend, seed=1), tmp_path, max_shard_size=100)
    assert drawn
    drawn.clear()
    model = load(lambda: lower(SPEC, backend), tmp_path)
    assert drawn == []
    np.testing.assert_equal(state(model), state(source))
    np.testing.assert_array_equal(run(model, X), run(source, X))
    assert model.layers[2].layers[0] is model.layers[2].layers[1].layers[1]


@each_backend
def test_only_what_is_missing_is_drawn_and_as_it_would_have_been(backend, drawn):
    spec = Sequential([MaskedDense(4, 4, init.bernoulli(0.5)), Dense(4, 2, bias=[1.0, 2.0])])
    arrays = {"layers.0.mask": np.tri(4, dtype=bool), "layers.1.weight": np.ones((4, 2))}
    model = load(lambda: lower(spec, backend, seed=3), arrays, strict=False)
    assert "layers.1.weight" not in drawn
    expected = state(load(lower(spec, backend, seed=3), arrays, strict=False))
    np.testing.assert_equal(state(model), expected)
    np.testing.assert_equal(state(load(model, {}, strict=False)), expected)


@each_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_published_file_is_transposed_in_blocks(backend, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 9000)
    monkeypatch.setattr(Stored, "append", None)  # so no temporary file is written
    weight = np.random.default_rng(0).normal(size=(170, 200)).astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"w": weight}, tmp_path / "model.safetensors", {"format": "pt"})
    make = functools.partial(lower, Dense(200, 170, bias=None), backend, dtype=dtype)
    found = state(load(make, tmp_path, rename={"w": ("weight", np.transpose)}))["weight"]
    assert found.dtype.name == dtype
    assert found.tobytes() == weight.T.astype(dtype).tobytes()


@pytest.mark.parametrize("names", ["0", "1", "01"])
def test_a_tied_weight_may_come_under_either_name_or_both(names, tmp_path):
    spec, weight = Sequential([Dense(2, 2, bias=None)] * 2), np.float32([[1, 2], [3, 4]])
    arrays, file = {f"layers.{n}.weight": weight for n in names}, tmp_path / "a.safetensors"

    def loaded():
        safetensors.numpy.save_file(arrays, file)
        return load(lambda: lower(spec, "numpy"), file, rename=lambda name: (name, np.transpose))

    assert loaded().layers[1].weight.tolist() == [[1, 3], [2, 4]]
    arrays |= {"layers.0.weight": weight, "layers.1.weight": -weight}
    with pytest.raises(CheckpointError, match="given different values"):
        loaded()


@each_framework
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--standalone"], marks=pytest.mark.promises)]
)
def test_a_built_class(backend, options, tmp_path):
    specs = "from isolayer import init, layers\nnet = layers.Dense(2, 1, bias=init.normal(1.0))\n"
    (tmp_path / "specs.py").write_text(specs)
    assert main(["build", str(tmp_path / "specs.py"), "--backend", backend, *options]) == 0
    built, blank = runpy.run_path(str(tmp_path / f"specs_{backend}.py"))["Net"], []
    assert run(load(built, {"weight": [[1], [2]], "bias": [4]}), [1.0, 1.0]) == 7

    def make():
        model = built()
        blank.append(run(model, [1.0, 1.0]))
        return model

    model = load(make, {"weight": [[1], [2]]}, strict=False)
    assert blank[0] == state(model)["bias"] == state(built())["bias"] != 0


def test_the_result_is_like_any_other_model(tmp_path):
    arrays = {"weight": [[2.0]], "bias": [1.0]}
    model = load(functools.partial(native(Dense, "torch"), 1, 1), arrays)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model([1.0]).backward()
    optimizer.step()
    assert pickle.loads(pickle.dumps(model)).weight == 1

    model = load(lambda: cast(lower(Dense(1, 1), "jax"), "float16"), arrays)
    expected = lower(Dense(1, 1), "jax", dtype="float16")
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    assert jax.jit(lambda model: model([1.0]))(model) == 3

    save(source := stream_holder("numpy", seed=1), tmp_path / "a")
    assert positions(load(lambda: stream_holder("numpy"), tmp_path / "a")) == positions(source)


def test_one_load_may_make_the_model_for_another():
    def base():
        return load(lambda: lower(Dense(1, 1), "numpy"), {"weight": [[2.0]]}, strict=False)

    assert load(base, {"bias": [1.0]}, strict=False)([1.0]) == 3


def test_a_function_that_does_more_than_make_the_model():
    def make():
        return lower(MaskedDense(1, 1, init.ones, weight=init.ones), "numpy")

    def changed():
        (model := make()).bias[:] = 1
        return model

    for function, message in [
        (lambda: [make(), make()][1], "must return the first model"),
        (changed, r"Changed while the model was blank.*\n  bias"),
        (lambda: state(make()), "has no values until load returns"),
        (lambda: prune(make(), 0.5), "has no values until load returns"),
    ]:
        with pytest.raises((CheckpointError, SpecError), match=message):
            load(function, {}, strict=False)
    with pytest.raises(SpecError, match="int is not a model"):
        load(lambda: 3, {})
    with pytest.raises(CheckpointError, match=r"(?s)cannot make MaskedDense from the dict.*bias"):
        load(make, {})
    assert make().weight == 1


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow", "numpy", *WRAPPERS])
@pytest.mark.parametrize("factors", [[[0, 0], [0, 0]], [[1, 1], [0, 0]], [[0.5, 0.5], [0.5, 0.5]]])
def test_a_change_that_would_leave_zeros_as_they_are_is_noticed(backend, factors):
    needs(*{"nnx": ["flax"], "keras": ["keras", "tensorflow"]}.get(backend, []))

    def make():
        model = lower(Dense(2, 2), backend)
        place = places(model)["weight"]
        held = runtime_of(model).to_numpy(place.array)
        storage.storage_of(model).write(place, [(..., (held * factors).astype(held.dtype))])
        return model

    with pytest.raises(CheckpointError, match=r"Changed while the model was blank.*\n  weight$"):
        load(make, {"bias": [1.0, 2.0]}, strict=False)


@each_framework
@pytest.mark.parametrize("dtypes", [["float16"], ["bfloat16", "float32"]])
def test_a_cast_is_no_change(backend, dtypes):
    def make():
        return functools.reduce(cast, dtypes, lower(Dense(30, 40), backend))

    expected = state(lower(Dense(30, 40), backend, dtype=dtypes[-1]))
    np.testing.assert_equal(state(load(make, {}, strict=False)), expected)


def test_a_bad_path_is_found_before_the_model_is_made(tmp_path):
    with pytest.raises(CheckpointError, match="No such file"):
        load(lambda: pytest.fail("it was made"), tmp_path / "absent")
