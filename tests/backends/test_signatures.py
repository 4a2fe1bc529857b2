"""Nests, floats, flags, kinds of int and masks that broadcast, in each framework."""

import importlib.util
import io
import pickle
import sys

import numpy as np
import pytest
from frameworks import each_backend, each_framework, run, tensor
from installed import FRAMEWORKS, jax, tf, torch
from signatures import Cache, Cell, Decoder

from isolayer.backends import explain_gradients, lower
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import runtime_of
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import MultiHeadAttention
from isolayer.spec import Layer, SpecError, ops, shaped
from isolayer.spec.ir.nests import flatten
from isolayer.spec.tracing.tracer import trace

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
BATCH = {"x": X, "pixels": np.uint8([0, 255])}
PAST = (Cache(X, X + 1), Cache(X - 1, X * 2))


def native(backend, value):
    leaves, nest = flatten(value)
    return nest.filled(tensor(backend, x) for x in leaves)


def assert_like_reference(model, result, *arguments, **keywords):
    expected, nest = flatten(lower(Decoder(), "numpy")(*arguments, **keywords))
    assert len(flatten(result)[0]) == len(expected)
    assert result["extras"][1] is None
    for got, wanted in zip(nest.picked_from(result), expected, strict=True):
        assert np.allclose(runtime_of(model).to_numpy(got), wanted, atol=1e-5)


def source_of(spec, backend, **options):
    return print_file({"Model": trace(spec)}, find_backend(backend).dialect, **options).source


@pytest.mark.parametrize("backend", [*FRAMEWORKS, "nnx", "keras"])
def test_a_model_takes_and_returns_nests(backend):
    model = lower(Decoder(), backend)
    first = model(BATCH)
    assert_like_reference(model, first, BATCH)
    assert first["past"][0]._fields == ("key", "value")
    assert_like_reference(
        model, model(BATCH, PAST, 0.5, squash=False), BATCH, PAST, 0.5, squash=False
    )
    past = lower(Decoder(), "numpy")(BATCH)["past"]
    assert_like_reference(model, model(BATCH, first["past"]), BATCH, past)


@each_backend
def test_a_pickled_model_does_too(backend):
    model = pickle.loads(pickle.dumps(lower(Decoder(), backend)))
    assert_like_reference(model, model(BATCH, PAST), BATCH, PAST)


@pytest.mark.promises
@each_framework
def test_a_standalone_file_does_too(backend, tmp_path, monkeypatch):
    (tmp_path / "alone.py").write_text(source_of(Decoder(), backend, standalone=True))
    found = importlib.util.spec_from_file_location(f"alone_{backend}", tmp_path / "alone.py")
    monkeypatch.setitem(sys.modules, found.name, module := importlib.util.module_from_spec(found))
    found.loader.exec_module(module)
    result = module.Model()(BATCH, PAST, temperature=0.5)
    assert_like_reference(lower(Decoder(), backend), result, BATCH, PAST, 0.5)


@each_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch": {"x": X}}, r"batch is {'x': float32\[2, 3\]}, but should be {'x': .*'pixels'"),
        ({"batch": BATCH | {"y": X}}, "batch is .*'y'.*, but should be"),
        ({"batch": X}, r"batch is float32\[2, 3\], but should be {"),
        ({"past": PAST[:1]}, r"past is \(Cache\(key=.*\),\), but should be \(Cache.*, Cache"),
        ({"past": (PAST[0], X)}, "past is .*, but should be"),
        ({"past": (PAST[0], ((X, X), X))}, "past is .*, but should be"),
        ({"past": (PAST[0], (X, X[:1]))}, r"past.1.value has shape \[1, 3\].*batch = 2"),
        ({"temperature": X[0]}, r"temperature is a float, but was given float32\[3\]"),
        ({"temperature": True}, "temperature is a float"),
        ({"temperature": None}, "temperature is a float"),
        ({"squash": 1}, "squash is a flag, but was given 1"),
    ],
)
def test_a_wrong_call_is_refused(backend, arguments, message):
    with pytest.raises(SpecError, match=message):
        lower(Decoder(), backend)(**{"batch": BATCH, **arguments})


def test_the_code_branches_only_where_a_flag_matters():
    source = source_of(Decoder(), "jax")
    assert "        if squash:\n            y = jnp.tanh(y)\n        return y, (" in source
    assert 'h = iso.accept(self, "state.0", state[0], ' in source
    assert "if squash" not in source.partition("class Model")[2]
    assert "temperature=temperature, squash=squash" in source


class Switching(Layer):
    @shaped("n")
    def forward(self, x, a: bool = False, b: bool = True):
        y = ops.exp(x)
        y = ops.sin(y) if a else ops.cos(y)
        if not b:
            y = y + x
        b_ = y * 2
        a = b_ if a else x  # the flag's own name
        return {"a": a, "b": b_} if b else a


@each_framework
def test_each_combination_of_flags(backend):
    model, reference = lower(Switching(), backend), lower(Switching(), "numpy")
    for flags in np.ndindex(2, 2):
        flags = [*map(np.bool_, flags)]
        (got, nest), (wanted, own) = flatten(model(X[0], *flags)), flatten(reference(X[0], *flags))
        assert nest == own
        assert np.allclose([runtime_of(model).to_numpy(y) for y in got], wanted, atol=1e-5)


def test_a_child_whose_containers_follow_its_mode_must_be_in_its_parents():
    class Auxiliary(Layer):
        @shaped("2 n")
        def forward(self, x):
            return (x, -x) if self.training else x

    class Parent(Layer):
        inner: Layer = Auxiliary()

        @shaped("2 n")
        def forward(self, x):
            return sum(self.inner(x)) if self.training else self.inner(x)

    model = lower(Parent(), "torch")
    assert not model(X).any()
    model.inner.eval()
    with pytest.raises(SpecError, match=r"returned float32\[2, 3\].*expects \(tensor, tensor\)"):
        model(X)


class Adding(Layer):
    @shaped(["batch 3", "batch 3"], "batch 3")
    def forward(self, xs, z, scale: float = 1.0):
        return {"sum": (xs[0] + xs[1] + z) * scale}


def test_keras_takes_a_list_as_a_nest_where_one_is_declared():
    keras = pytest.importorskip("keras")
    a, b, c = (keras.Input((3,)) for _ in range(3))
    model = keras.Model([a, b, c], lower(Adding(), "keras")([a, b], z=c, scale=2.0))
    assert np.allclose(keras.ops.convert_to_numpy(model([X, X, X])["sum"]), 6 * X)
    again = keras.models.clone_model(model, clone_function=lambda layer: layer)
    assert np.allclose(keras.ops.convert_to_numpy(again([X, X, X])["sum"]), 6 * X)


@each_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_float_that_is_an_array_gets_its_gradient(backend, dtype):
    model, t = lower(Cell(), backend, dtype=dtype), tensor(backend, np.float32(0.5))
    if backend == "torch":
        y = model(X, temperature=t.requires_grad_())[0].sum()
        [slope] = torch.autograd.grad(y, t)
    elif backend == "jax":
        y, slope = jax.value_and_grad(lambda t: model(X, temperature=t)[0].sum())(t)
    else:
        with tf.GradientTape() as tape:
            tape.watch(t)
            y = tf.reduce_sum(model(X, temperature=t)[0])
        slope = tape.gradient(y, t)
    y, slope = (float(runtime_of(model).to_numpy(x)) for x in (y, slope))
    assert slope == pytest.approx(-y / 0.5, rel=0.05 if dtype == "bfloat16" else 1e-5)


def test_explain_gradients_after_a_call_with_nests():
    model = lower(Decoder(), "torch")
    model(BATCH, PAST)["past"][0].key.sum().backward()
    missing = [problem.path for problem in explain_gradients(model)]
    assert missing == ["cells.1.mix.weight", "cells.1.mix.bias"]


TEMPERATURES = (0.5, 0.7, 1.0, 2.0, 3.3)


@pytest.mark.promises
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("as_given", "most"), [(float, 2), (np.float32, 1), ("tensor", 1)])
def test_torch_compile_does_not_start_again_for_each_float(compiler, as_given, most):
    model, graphs = lower(Decoder(), "torch"), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=counting)
    for t in TEMPERATURES:
        given = torch.tensor(t) if as_given == "tensor" else as_given(t)
        result = compiled(native("torch", BATCH), native("torch", PAST), given)
        assert_like_reference(model, result, BATCH, PAST, t)
    assert len(graphs) <= most


def test_jit_traces_once_for_all_floats_and_wants_a_flag_static():
    model, traces = lower(Decoder(), "jax"), []

    def call(model, *arguments, squash):
        traces.append(squash)
        return model(*arguments, squash=squash)

    jitted = jax.jit(call, static_argnames="squash")
    for t in TEMPERATURES:
        assert_like_reference(model, jitted(model, BATCH, PAST, t, squash=True), BATCH, PAST, t)
    assert traces == [True]
    with pytest.raises(SpecError, match='static_argnames="squash"'):
        jax.jit(call)(model, BATCH, squash=True)


@pytest.mark.promises
@pytest.mark.parametrize("xla", [False, True])
def test_tf_function_traces_once_for_all_floats_that_are_tensors(xla):
    model = lower(Decoder(), "tensorflow")
    function = tf.function(model, jit_compile=xla)
    for t in TEMPERATURES:
        result = function(native("tensorflow", BATCH), native("tensorflow", PAST), tf.constant(t))
        assert_like_reference(model, result, BATCH, PAST, t)
    assert function.experimental_get_tracing_count() == 1


@pytest.mark.promises
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(strict):
    model, file = lower(Decoder(), "torch"), io.BytesIO()
    arguments = native("torch", (BATCH, tuple(map(tuple, PAST))))
    torch.export.save(
        torch.export.export(model, (*arguments, torch.tensor(1.0)), strict=strict), file
    )
    result = torch.export.load(file).module()(*arguments, torch.tensor(0.5))
    assert_like_reference(model, result, BATCH, PAST, 0.5)


@pytest.mark.promises
def test_jax_export():
    pytest.importorskip("flatbuffers")
    model, past = lower(Decoder(), "jax"), tuple(map(tuple, PAST))
    stored = jax.export.export(jax.jit(lambda *given: model(*given)))(BATCH, past, 1.0).serialize()
    result = jax.export.deserialize(stored).call(BATCH, past, 0.5)
    assert_like_reference(model, result, BATCH, PAST, 0.5)


@pytest.mark.promises
def test_saved_model(tmp_path):
    holder, model = tf.Module(), lower(Decoder(), "tensorflow")
    arguments = native("tensorflow", (BATCH, PAST, np.float32(1)))
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec([None, *x.shape[1:]][: x.ndim], x.dtype), arguments
    )
    holder.model, holder.call = model, tf.function(lambda *given: model(*given), signature)
    tf.saved_model.save(holder, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    result = loaded.call(*arguments[:2], 0.5)
    assert_like_reference(model, result, BATCH, PAST, 0.5)


@pytest.mark.promises
def test_nnx_jit():
    nnx = pytest.importorskip("flax.nnx")
    model = lower(Decoder(), "nnx")
    result = nnx.jit(lambda model, *given: model(*given))(model, BATCH, PAST, 0.5)
    assert_like_reference(model, result, BATCH, PAST, 0.5)


@each_framework
def test_no_kind_of_int_wraps_around(backend):
    model = lower(as_layer(lambda i: (i * i + 200, -i), "int[n]"), backend)
    for dtype in ("uint8", "int8", "int16", "uint16", "int32", "uint32"):
        ints = np.array([0, 127], dtype)
        for given in (ints, tensor(backend, ints)):
            assert [y.tolist() for y in run(model, given)] == [[200, 16329], [0, -127]]


@each_backend
def test_an_int_that_does_not_fit_is_refused(backend):
    model = lower(as_layer(lambda i: i + 0, "int[n]"), backend)
    large = np.array([1, 2**64 - 1], np.uint64)
    with pytest.raises(SpecError, match="too large for int64"):
        model(large)
    if backend != "numpy":
        given = tensor(backend, large.astype(np.uint32) if backend == "jax" else large)
        assert run(model, given[:1]).tolist() == [1]
        with pytest.raises(SpecError, match="too large for int"):
            model(given)


@pytest.mark.promises
@each_framework
def test_a_compiled_call_refuses_it_too(backend):
    model = lower(as_layer(lambda i: i + 0, "int[n]"), backend)
    if backend == "torch":
        calls = [torch.compile(model, fullgraph=True, backend="aot_eager"), torch.vmap(model)]
    elif backend == "jax":
        calls = [jax.jit(model), jax.jit(jax.vmap(model))]
    else:
        calls = [tf.function(model)]
    ints = np.array([[1], [2**64 - 1]], np.uint64).astype(
        "uint32" if backend == "jax" else "uint64"
    )
    for call, shape in zip(calls, [(-1,), (-1, 1)], strict=False):
        assert np.ravel(call(tensor(backend, ints[:1].reshape(shape)))).tolist() == [1]
        with pytest.raises(Exception, match="too large for int"):
            np.asarray(call(tensor(backend, ints.reshape(shape))))
    if backend == "jax":
        exported = jax.export.export(calls[0])(ints[:, 0])
        assert exported.call(ints[:, 0]).tolist() == [1, 2**31 - 1]


MASKS = [(3, 3), (2, 1, 1, 3), (2, 3, 3), (2, 1, 3), (1, 2, 3, 3), (3, 1), (3,), ()]


def head_by_head(model, x, mask):
    """The meaning of a mask, written out."""
    if mask.ndim == 3:
        mask = mask[:, None]
    mask = np.broadcast_to(mask, (2, 2, 3, 3))
    q, k, v = (
        f(x).reshape(2, 3, 2, 2).swapaxes(1, 2) for f in (model.query, model.key, model.value)
    )
    weights = np.exp(q @ k.swapaxes(-1, -2) / 2**0.5) * mask
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return model.output((weights @ v).swapaxes(1, 2).reshape(x.shape))


@each_backend
def test_the_mask_of_multi_head_attention_broadcasts(backend):
    """The batch and the heads have one size here, so a mask could be taken for either."""
    spec, rng = MultiHeadAttention(4, heads=2), np.random.default_rng(0)
    model, reference = lower(spec, backend), lower(spec, "numpy")
    x = rng.normal(size=(2, 3, 4)).astype(np.float32)
    for shape in MASKS[: 3 if backend == "jax" else None]:  # JAX compiles for each
        mask = np.asarray(rng.random(shape) < 0.6)
        assert np.allclose(run(model, x, mask=mask), head_by_head(reference, x, mask), atol=1e-5)
    for shape in [(3, 3, 3), (2, 1, 1, 2), (1, 1, 1, 3, 3)]:
        with pytest.raises(SpecError, match=r"should broadcast to \[..., time, source\] or"):
            model(x, mask=np.ones(shape, bool))


@pytest.mark.promises
@each_framework
def test_the_mask_of_attention_broadcasts_from_run_time_sizes(backend):
    spec = as_layer(lambda q, mask: ops.attention(q, q, q, mask), "batch time 2", "rows i j")
    model, reference = lower(spec, backend), lower(spec, "numpy")
    q = np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 3, 2)
    for mask in (X[:, None], X[:1, :, None]):
        assert np.allclose(run(model, q, mask), reference(q, mask), atol=1e-5)
    with pytest.raises(SpecError, match="Make each size equal, or 1"):
        model(q, X[None])


class Looping(Layer):
    decoder: Layer

    @shaped("time batch 3", "int[batch]")
    def forward(self, xs, pixels, temperature: float = 1.0, squash: bool = True):
        first = self.decoder({"x": xs[0], "pixels": pixels})

        def step(past, x):
            outputs = self.decoder({"x": x, "pixels": pixels}, past, temperature, squash=squash)
            return outputs["past"], outputs["logits"] + self.decoder(
                {"x": x, "pixels": pixels}, first["past"]
            )["logits"]

        return ops.scan(step, first["past"], xs)


@pytest.mark.slow
@each_framework
def test_nests_floats_and_flags_inside_a_loop(backend):
    spec, xs = Looping(Decoder(depth=1)), np.stack([X, -X, X])
    model, arguments = lower(spec, backend), native(backend, (xs, BATCH["pixels"]))
    if backend == "torch":
        call = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        call = jax.jit(model, static_argnames="squash") if backend == "jax" else tf.function(model)
    for t, squash in [(0.5, True), (0.7, True), (0.7, False)]:
        wanted = flatten(lower(spec, "numpy")(xs, BATCH["pixels"], t, squash))[0]
        for got, y in zip(flatten(call(*arguments, t, squash=squash))[0], wanted, strict=True):
            assert np.allclose(runtime_of(model).to_numpy(got), y, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["torch.compile", "torch.export", "tf.function", "jax.export"])
def test_a_mask_broadcasts_where_sizes_are_open(way):
    backend = {"torch": "torch", "tf": "tensorflow", "jax": "jax"}[way.partition(".")[0]]
    spec, rng = MultiHeadAttention(4, heads=2), np.random.default_rng(0)
    model = lower(spec, backend)

    def drawn(batch, time):
        x = rng.normal(size=(batch, time, 4)).astype(np.float32)
        return x, None, rng.random((batch, 1, 1, time)) < 0.6

    if way == "torch.compile":
        call = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    elif way == "torch.export":
        batch, time = torch.export.dims("batch", "time")
        sizes = {0: batch, 1: time}, None, {0: batch, 3: time}
        call = torch.export.export(
            model, native(backend, drawn(3, 5)), dynamic_shapes=sizes
        ).module()
    elif way == "tf.function":
        specs = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None] * 4, tf.bool)
        function = tf.function(lambda x, mask: model(x, mask=mask), specs)
        call = lambda x, _, mask: function(x, mask)  # noqa: E731
    else:
        shapes = jax.export.symbolic_args_specs(drawn(3, 5), ("b, t, _", None, "b, _, _, t"))
        call = jax.export.export(jax.jit(model))(*shapes).call
    for given in (drawn(3, 5), drawn(6, 7)):
        got = runtime_of(model).to_numpy(call(*native(backend, given)))
        assert np.allclose(got, lower(spec, "numpy")(*given), atol=1e-5)
