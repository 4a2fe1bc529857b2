import signal

import numpy as np
import pytest
from frameworks import INSTALLED, each_backend, each_framework, run, stored, tensor
from installed import jax, tf, torch
from specimens import Counter, Offset, shared_stack, sparse_network
from stream_holders import positions, stream_holder

from isolayer.backends import CheckpointError, load, lower, move, save, state
from isolayer.backends.numpy import storage as numpy_storage
from isolayer.backends.runtime import storage as storing
from isolayer.layers import Dense, Dropout, MaskedDense, Sequential
from isolayer.spec import init

X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)
SPEC = Sequential([sparse_network(), Offset(), shared_stack()])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(storing, "BLOCK_ENTRIES", 18)


@each_backend
def test_from_any_backend_to_any_other(backend, file):
    expected = lower(SPEC, backend)
    for origin in [*INSTALLED, "numpy"]:
        save(lower(SPEC, origin), file)
        model = lower(SPEC, backend, seed=1)
        loaded = load(model, file)
        assert (loaded is model) == (backend != "jax")
        np.testing.assert_equal(state(loaded), state(expected))
    np.testing.assert_array_equal(run(loaded, X), run(expected, X))
    assert loaded.layers[2].layers[0] is loaded.layers[2].layers[1].layers[1]


@each_framework
@pytest.mark.parametrize(("saved", "dtype"), [("bfloat16", "float16"), ("float32", "bfloat16")])
def test_values_take_the_models_dtype(backend, saved, dtype, file, monkeypatch):
    monkeypatch.setattr(storing, "BLOCK_ENTRIES", 20_000)
    spec = MaskedDense(300, 300, init.bernoulli(0.5))  # large enough for every zero-copy route
    save(source := lower(spec, "torch", dtype=saved), file)
    found = state(load(lower(spec, backend, seed=1, dtype=dtype), file))
    assert found["weight"].dtype.name == dtype
    assert found["weight"].tobytes() == state(source)["weight"].astype(dtype).tobytes()
    np.testing.assert_array_equal(found["mask"], state(source)["mask"])


def test_optimisers_and_compiled_functions_keep_working():
    source = {"weight": [[2.0]], "bias": [1.0]}
    model = lower(Dense(1, 1), "torch")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    load(model, source)([1.0]).backward()
    optimizer.step()
    assert model.weight == 1

    model = lower(Dense(1, 1), "tensorflow")
    compiled = tf.function(model).get_concrete_function(tf.ones(1))
    load(model, source)
    assert compiled(tf.ones(1)) == 3

    old, traces = lower(Dense(1, 1, weight=init.ones), "jax"), []
    call = jax.jit(lambda model: traces.append(1) or model([1.0]))
    new = load(old, source)
    assert (call(old), call(new), traces, new.weight.committed) == (1, 3, [1], False)


def test_a_jax_model_keeps_its_sharding():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    model = load(move(lower(Dense(2, 2), "jax"), sharding), {"bias": [1, 2]}, strict=False)
    assert (model.bias.sharding, model.bias.tolist()) == (sharding, [1, 2])


@each_backend
def test_a_weight_is_stored_as_zero_under_a_new_or_a_kept_mask(backend):
    def loaded(**source):
        spec = MaskedDense(2, 1, [[True], [False]], weight=init.ones)
        return stored(load(lower(spec, backend), source, strict=False), "weight").ravel().tolist()

    assert loaded(weight=[[2], [np.nan]]) == [2, 0]
    assert loaded(weight=[[1e300], [3]], mask=[[0], [1]]) == [0, 3]
    assert loaded(mask=[[False], [True]]) == [0, 0]


@each_backend
def test_a_dict_takes_any_array_and_shares_no_memory(backend):
    for origin in INSTALLED:
        source = {"weight": tensor(origin, np.full((1, 2), 5, "float32")), "bias": np.ones(2, "f")}
        model = load(lower(Dense(1, 2), backend), source)
        source["bias"][:] = 9
        assert run(model, [1.0]).tolist() == [6, 6]


def test_a_dict_may_hold_the_models_own_tensors():
    model = lower(Sequential([Dense(1, 1, bias=[1.0]), Dense(1, 1, bias=[2.0])]), "torch")
    swap = {"layers.0.bias": "layers.1.bias", "layers.1.bias": "layers.0.bias"}
    load(model, model.state_dict(), rename=swap)
    assert [layer.bias for layer in model.layers] == [2, 1]


@each_framework
def test_one_error_lists_every_problem_and_nothing_changes(backend):
    model = lower(SPEC, backend, dtype="float16")
    before, source = state(model), state(lower(SPEC, "numpy", seed=1))
    del source["layers.1.offset"]
    source["layers.0.layers.0.weight"] = np.ones((6, 4))
    source["layers.0.layers.0.mask"] = np.full((4, 6), 0.5)
    source["layers.0.layers.2.mask"] = np.full((6, 3), 2)
    source["layers.0.layers.2.bias"] = [np.inf, 7e4, 0]
    source["layers.1.order"] = [0.0, 1.0, 2.0]
    source["layers.1.precise"] = "text"
    source["layers.1._constant_0"] = [True, True, True]
    with pytest.raises(CheckpointError) as raised:
        load(model, source)
    for part in [
        "strict=False keeps the model's own values):\n  layers.1.offset",
        "0.weight has shape [6, 4], but should have [4, 6] (transposed)",
        "(path, np.transpose)",
        "0.mask holds float64, but the field holds bool",
        "2.mask holds 2, which does not fit bool",
        "2.bias holds 70000, which overflows float16",
        "order holds float64, but the field holds int",
        "precise: ValueError",
        "to skip it):\n  layers.1._constant_0",
    ]:
        assert part in str(raised.value)
    np.testing.assert_equal(state(model), before)


def test_a_long_list_is_capped_and_extra_names_are_never_allowed():
    with pytest.raises(CheckpointError, match=r"  name7\n  and 1,992 more$"):
        load(lower(Dense(1, 1), "numpy"), {f"name{n}": 0 for n in range(2000)}, strict=False)


def test_integers_are_never_narrowed():
    assert load(lower(Counter(), "torch"), {"calls": 2**40}).calls == 2**40
    with pytest.raises(CheckpointError, match=r"does not fit int32.*jax_enable_x64"):
        load(lower(Counter(), "jax"), {"calls": 2**40})
    with pytest.raises(CheckpointError, match="does not fit int64"):
        load(lower(Counter(), "torch"), {"calls": np.uint64(2**63)})


def test_a_model_that_cannot_take_values_says_so():
    source, pruned = {"weight": [[2.0]], "bias": [1.0]}, lower(Dense(1, 1), "torch")
    from torch.nn.utils import prune

    prune.identity(pruned, "weight")
    variables = lower(Dense(1, 1), "tensorflow")
    for call, message in [
        (lambda: load(lower(Dense(1, 1), "torch").to("meta"), source), "meta device.*to_empty"),
        (lambda: load(pruned, source), "weight is computed from other tensors"),
        (lambda: jax.jit(lambda m: load(m, source))(lower(Dense(1, 1), "jax")), "outside jax.jit"),
        (tf.function(lambda: load(variables, source), autograph=False), "outside tf.function"),
        (lambda: load(variables, [source]), "list is not a path"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = lower(Dense(1, 1), "torch")
    assert load(model, {"bias": [4.0]}, strict=False).bias == 4


def test_ctrl_c_waits_until_the_model_is_whole(monkeypatch):
    model, write = lower(Dense(1, 1), "numpy"), numpy_storage.write
    monkeypatch.setattr(
        numpy_storage, "write", lambda *given: (write(*given), signal.raise_signal(signal.SIGINT))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load(model, {"weight": [[2.0]], "bias": [1.0]})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert model([1.0]) == 3


def test_a_file_that_shrinks_after_it_was_opened_changes_nothing(file):
    save(lower(Dense(100, 100, bias=init.ones), "numpy"), file)
    model = lower(Dense(100, 100), "numpy", seed=1)
    before = state(model)

    def shrink(name):
        with file.open("rb+") as opened:
            opened.truncate(40_000)
        return name

    with pytest.raises(CheckpointError, match=r"unchanged.*truncated"):
        load(model, file, rename=shrink)
    np.testing.assert_equal(state(model), before)


@each_backend
def test_streams_are_restored_where_both_sides_have_one(backend, file):
    save(source := stream_holder("jax", seed=1), file)
    deeper = stream_holder(backend, depth=2)
    expected = positions(deeper) | positions(source)
    assert positions(load(deeper, file)) == expected
    assert positions(load(stream_holder(backend, depth=0), file)) == {"": expected[""]}
    assert positions(load(source, {})) == positions(stream_holder("jax", seed=1))


def test_a_jax_model_of_shapes_alone_can_be_filled(file):
    spec, x = Sequential([Offset(), Dropout(0.5)]), np.ones((4, 3))
    save(source := lower(spec, "jax"), file)
    shapes = jax.eval_shape(lambda: lower(spec, "jax"))
    for given in (file, state(source)):
        got, expected = (m.apply(x, training=True)[0] for m in (load(shapes, given), source))
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(CheckpointError, match=r"none of its own:\n  layers\.0\.weight"):
        load(shapes, {}, strict=False)
