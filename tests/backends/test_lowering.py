import copy
import inspect
import pickle
import subprocess
import sys
import traceback

import numpy as np
import pytest
import specimens
from frameworks import (
    INSTALLED,
    each_backend,
    each_framework,
    gradients,
    run,
    run_training,
    stored,
    tensor,
    to_numpy,
    train_with_adamw,
)
from installed import needs_a_framework
from specimens import Classifier, Counter, Offset, SparseDense

from isolayer.backends import lower, move, native, state
from isolayer.backends.runtime.models import places
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import Layer, SpecError, Trainable, init, ops, shaped, trainable

X = np.linspace(-1, 1, 12).reshape(3, 4)


@each_framework
def test_the_same_seed_gives_the_same_bits(backend):
    spec = Sequential(
        [specimens.sparse_network(), Dense(3, 5, weight=init.normal(), bias=init.uniform())]
    )
    found, expected = state(lower(spec, backend, seed=7)), state(lower(spec, "numpy", seed=7))
    assert list(found) == list(expected)
    for path, array in found.items():
        assert array.dtype == (bool if path.endswith("mask") else np.float32)
        np.testing.assert_array_equal(array, expected[path])
    assert not np.array_equal(
        state(lower(spec, backend, seed=8))["layers.1.bias"], found["layers.1.bias"]
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_models_have_the_same_bits_and_constants_follow(dtype):
    needs_a_framework()
    models = [
        lower(Sequential([Offset(), Dense(3, 2)]), backend, dtype=dtype) for backend in INSTALLED
    ]
    assert len({state(model)["layers.1.weight"].tobytes() for model in models}) == 1
    expected = lower(Sequential([Offset(), Dense(3, 2)]), "numpy")(X[:, :3])
    for model in models:
        y = run(model, X[:, :3])
        assert y.dtype.name == dtype
        np.testing.assert_allclose(y.astype(float), expected, atol=0.05)
        assert state(model)["layers.0.precise"].tolist() == [257]


@each_framework
def test_sums_of_sixteen_bit_floats_accumulate_in_float32(backend):
    model = lower(
        as_layer(lambda x: (ops.sum(x, 0), ops.mean(x * 1000)), "m n"), backend, dtype="float16"
    )
    total, mean = run(model, np.ones((5000, 2)))
    assert (total.tolist(), mean) == ([5000, 5000], 1000)


@each_framework
def test_buffers_never_train(backend):
    model = train_with_adamw(lower(Offset(), backend), X[:, :3])
    found = state(model)
    assert list(found) == ["weight", "offset", "precise", "order"]
    assert (found["offset"].tolist(), found["order"].tolist(), found["order"].dtype) == (
        [1],
        [2, 0, 1],
        np.int64,
    )
    assert (found["weight"] != 1).all()


@each_framework
def test_a_shared_layer_is_one_trainable(backend):
    model = lower(specimens.shared_stack(), backend)
    y, found = gradients(model, [1.0])
    assert model.layers[0] is model.layers[1].layers[1]
    assert (y, {name: g.tolist() for name, g in found.items()}) == (
        8,
        {"x": [8], "layers.0.weight": 12},
    )


@each_backend
def test_assignments_happen_in_call_order_and_only_while_training(backend):
    centre = specimens.Centre(1)
    model = lower(Sequential([centre, centre]), backend)
    y, model = run_training(model, [[8.0]])
    assert (y.item(), stored(model, "layers.0.mean").item(), stored(model, "layers.0.calls")) == (
        -1.875,
        0.875,
        2,
    )
    run(model, [[8.0]])
    assert stored(model, "layers.0.calls") == 2


@each_backend
def test_a_call_sees_its_own_assignments(backend):
    counter = Counter()
    assert run(lower(Sequential([counter] * 3), backend), [1.0]) == 1 * 2 * 3


@each_framework
def test_methods_take_optional_tensors_integers_and_sizes(backend):
    model, reference = lower(Classifier(4), backend), lower(Classifier(4), "numpy")
    calls = [
        ("forward", (X,), {}),
        ("forward", (X,), {"shift": X}),
        ("loss", (X, [0, -1, 1]), {}),
        ("strongest", (X,), {"count": 3}),
    ]
    for method, arguments, keywords in calls:
        found, expected = (
            run(m, *arguments, method=method, **keywords) for m in (model, reference)
        )
        np.testing.assert_allclose(
            np.hstack(found) if method == "forward" else found,
            np.hstack(expected) if method == "forward" else expected,
            atol=1e-6,
        )


@each_framework
@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: ops.where(x > 0, ops.log(x), 0), [0, 2], [0, 0.5]),
        (lambda x: ops.where(x <= 0, x, ops.sqrt(x)), [-1, 4], [1, 0.25]),
        (lambda x: ops.where(x < 1, ops.exp(x), x), [100, 0], [1, 1]),
        (lambda x: ops.where(x != 0, 1 / x, x), [0, 2], [1, -0.25]),
        (
            lambda x: ops.where(x > 0, ops.where(x < 4, ops.sqrt(x) * ops.log(x), 1 / (x - 1)), 0),
            [-1, 1, 5],
            [0, 1, -0.0625],
        ),
        (ops.relu, [0, 1], [0, 1]),
        (ops.abs, [0, -2], [0, -1]),
        (lambda x: x**0.0, [0, 2], [0, 0]),
    ],
)
def test_gradients_at_kinks_and_in_untaken_branches(backend, function, x, slope):
    assert gradients(lower(as_layer(function, "n"), backend), x)[1]["x"].tolist() == slope


@each_backend
@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("forward", (np.ones((2, 5)),), r"x has shape \[2, 5\], but should have shape \[..., 4\]"),
        ("forward", (X, X[:2]), r"shift has shape \[2, 4\].*\.\.\. = \[3\]"),
        ("forward", (None,), "x is no array"),
        ("forward", (X.astype(complex),), "complex128"),
        ("loss", (X, [0, 1]), r"labels has shape \[2\].*batch = 3"),
        ("loss", (X, [0.5, 1, 1]), "labels has dtype float64, but should have dtype int"),
        ("loss", (X[0], [0]), r"should have shape \[batch, 4\]"),
    ],
)
def test_bad_inputs_name_the_layer_and_the_argument(backend, method, arguments, message):
    with pytest.raises(SpecError, match=f"Classifier: .*{message}"):
        run(lower(Classifier(4), backend), *arguments, method=method)


@each_framework
def test_a_tensor_of_the_wrong_dtype_or_framework(backend):
    model = lower(Dense(4, 2), backend)
    for dtype in ("float16", "int32"):
        with pytest.raises(SpecError, match=f"x has dtype {dtype}, but should have dtype float32"):
            model(tensor(backend, X.astype(dtype)))
    with pytest.raises(SpecError, match="x is a tensor of"):
        model(tensor("jax" if backend == "torch" else "torch", X))
    with pytest.raises(SpecError, match="count is a size"):
        lower(Classifier(4), backend).strongest(X, count=1.5)


@each_framework
def test_a_layer_with_no_arrays_takes_any_float(backend):
    model = lower(TopK(k=1), backend)
    assert to_numpy(model, model(tensor(backend, X.astype("float16")))).dtype == np.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "pytorch"}, "'pytorch' is not a backend.*torch, jax, tensorflow, numpy"),
        ({"kernels": "on"}, "kernels='on'.*auto, off, require, interpret"),
        ({"dtype": "int8"}, "dtype='int8'.*float32"),
        ({"random": "fixed"}, "native, portable"),
        ({"seed": 0.5}, "seed=0.5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SpecError, match=message):
        lower(Dense(1, 1), **{"backend": "torch", **options})


@each_framework
def test_a_missing_framework_gives_the_install_command(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(SpecError, match=rf"pip install .*\[{backend}\]"):
        lower(Dense(1, 1), backend)


@pytest.mark.parametrize(
    ("backend", "name"), [("torch", "type"), ("jax", "apply"), ("tensorflow", "name")]
)
def test_a_name_that_the_framework_uses_is_refused(backend, name):
    members = {
        name: trainable("", default=1.0),
        "__annotations__": {name: Trainable},
        "forward": lambda self, x: x,
    }
    with pytest.raises(SpecError, match=f"Clash: '{name}' cannot be a field.*Rename"):
        lower(type("Clash", (Layer,), members)(), backend)


@each_backend
def test_native_has_the_specs_constructor(backend):
    cls = native(SparseDense, backend)
    model = cls(4, n_out=3, seed=2)
    assert cls is native(SparseDense, backend)
    assert isinstance(model, cls)
    assert list(inspect.signature(cls).parameters) == [
        *("n_in", "n_out", "mask", "weight", "bias"),
        *("seed", "dtype", "compute", "kernels", "random"),
    ]
    np.testing.assert_array_equal(run(model, X), run(lower(SparseDense(4, 3), backend, seed=2), X))
    assert run(type(model)(4, 5), X).shape == (3, 5)


@each_framework
def test_a_native_class_can_be_subclassed(backend):
    class Negated(native(Dense, backend)):
        def forward(self, x):
            return -super().forward(x)

    np.testing.assert_array_equal(run(Negated(4, 2), X), -run(lower(Dense(4, 2), backend), X))


@each_backend
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_equal_and_independent(backend, duplicate):
    for model in (lower(specimens.sparse_network(), backend), native(SparseDense, backend)(4, 3)):
        y, twin = run(model, X), duplicate(model)
        np.testing.assert_array_equal(run(twin, X), y)
        pairs = zip(places(model).values(), places(twin).values(), strict=True)
        assert all(
            old.module is not new.module and old.array is not new.array for old, new in pairs
        )


@each_backend
@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process_that_imports_no_other_framework(backend, tmp_path):
    spec = Sequential([Dense(4, 3), TopK(k=1)])
    (tmp_path / "model").write_bytes(pickle.dumps(lower(spec, backend)))
    script = f"""
import importlib, pickle, sys
importlib.import_module({backend!r})
before = set(sys.modules)  # a framework may import another by itself
from isolayer.backends import lower, state
from isolayer.layers import Dense, Sequential, TopK
model = pickle.loads(open(sys.argv[1], "rb").read())
fresh = lower(Sequential([Dense(4, 3), TopK(k=1)]), {backend!r}, kernels="require")
assert str(model([[1, 2, 3, 4]]) != 0) == str(fresh([[1, 2, 3, 4]]) != 0) and state(model)
print(sorted({{"torch", "jax", "tensorflow", "keras"}} & (set(sys.modules) - before)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model"], capture_output=True, text=True
    )
    assert done.stdout.strip() == "[]", done.stderr


@each_framework
def test_tracebacks_show_the_generated_source(backend):
    model = lower(Dense(4, 2), backend)
    assert "self.bias" in inspect.getsource(type(model))
    with pytest.raises(SpecError) as raised:
        model([1.0])
    assert "x = iso.accept(" in "".join(traceback.format_exception(raised.value))


def test_state_and_move_refuse_other_objects():
    for call in (state, lambda model: move(model, "cpu")):
        with pytest.raises(SpecError, match="not a model that isolayer made"):
            call(Dense(1, 1))


@each_framework
def test_a_child_that_is_called_with_two_shapes(backend):
    class Doubler(Layer):
        def forward(self, x, factor=2):
            return x * factor

    class Both(Layer):
        inner: Layer
        plain: Layer

        @shaped("batch 4")
        def forward(self, x):
            return self.inner(x, 3) + self.plain(x) + self.plain(ops.sum(x))

    y = run(lower(Both(Doubler(), Sequential([ops.negative])), backend), X + 1)
    np.testing.assert_allclose(y, 2 * (X + 1) - 12, rtol=1e-6)
