import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import gradients
from specimens import Centre, Counter, Offset, shared_centre, shared_stack, sparse_network

from isolayer.backends import lower, trainable_filter
from isolayer.backends.jax import module
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import AvgPool, BatchNorm, Dense, MaskedDense, Sequential
from isolayer.spec import SpecError, init, ops

X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)


def test_a_model_is_a_pytree_of_its_arrays():
    model = lower(Offset(), "jax")
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert paths[:4] == [".weight", ".offset", ".precise", ".order"]
    assert list(model.params()) == ["weight"]
    halved = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, model)
    assert halved(X[:, :3]).dtype == jnp.bfloat16


def test_models_of_one_spec_share_a_trace_and_can_be_stacked():
    models, traces = [lower(sparse_network(), "jax", seed=seed) for seed in range(3)], []
    call = jax.jit(lambda model: traces.append(1) or model(X))
    expected = [call(model) for model in models]
    assert len(traces) == 1
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    np.testing.assert_allclose(jax.vmap(lambda model: model(X))(stacked), expected, atol=1e-6)


def test_a_shared_layer_is_stored_once_and_stays_shared():
    model = jax.jit(lambda model: model)(lower(shared_stack(), "jax"))
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(model.layers[1])) == 1
    assert model.layers[0] is model.layers[1].layers[0] is model.layers[1].layers[1]
    assert model.bind({"layers.0.weight": jnp.float32(3)})([1.0]) == 27


def test_calls_are_pure():
    model = lower(Counter(), "jax")
    assert model([1.0]) == model([1.0]) == 1
    _, after = model.apply([1.0])
    assert (model.calls, after.calls, after.training) == (0, 1, False)


def test_buffers_thread_through_a_scan_that_is_differentiated():
    model = lower(shared_centre(), "jax")

    def loss(params):
        def step(model, x):
            y, model = model.apply(x, training=True)
            return model, y

        after, ys = jax.lax.scan(step, model.bind(params), jnp.ones((4, 2, 3)))
        return ys.sum(), after

    slopes, after = jax.grad(loss, has_aux=True)(model.params())
    assert after.layers[0].calls == 8
    assert slopes["layers.1.weight"].any()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_differentiating_a_buffer_raises(wrap):
    with pytest.raises(SpecError, match=r"'mean' is a buffer.*model\.bind"):
        jax.grad(wrap(lambda model: model(X).sum()), allow_int=True)(lower(Centre(4), "jax"))


def test_misuse_says_what_to_do():
    model = lower(Offset(), "jax")
    for call, message in [
        (lambda: model.bind({"offset": jnp.ones(1)}), "'offset' is not a trainable"),
        (lambda: model.bind({"weight": jnp.ones(4)}), r"weight has shape \[3\], not \[4\]"),
        (lambda: model(X, training=True), r"model\.apply"),
        (lambda: model.apply(X, method="inverse"), "no method 'inverse'"),
    ]:
        with pytest.raises(SpecError, match=message):
            call()


def test_nothing_is_narrowed_in_silence():
    with pytest.raises(SpecError, match="jax_enable_x64"):
        lower(Dense(1, 1), "jax", dtype="float64")
    with pytest.raises(SpecError, match="jax_enable_x64"):
        lower(Counter(calls=2**40), "jax")
    with pytest.raises(SpecError, match="jax_enable_x64"):
        lower(as_layer(lambda x: ops.astype(x, "float64"), "n"), "jax")([1.0])
    with jax.enable_x64():
        assert (
            lower(sparse_network(), "jax", dtype="float64", kernels="require")(X).dtype == "float64"
        )


def test_a_copy_reaches_modules_inside_a_users_own_container():
    model = lower(Sequential([Counter()]), "jax")
    model.layers = tuple(model.layers)
    _, after = model.apply([1.0])
    assert (model.layers[0].calls, after.layers[0].calls) == (0, 1)


def test_max_keeps_its_gradient_where_xla_computes_its_operand_twice():
    spec = as_layer(lambda x: ops.max(ops.layer_norm(x, x[0]), -1), "m n")
    x = np.random.default_rng(0).normal(size=(64, 3))
    got, expected = (gradients(lower(spec, b), x, None, b == "jax")[1] for b in ("jax", "torch"))
    np.testing.assert_allclose(got["x"], expected["x"], 1e-3, 1e-3)


@pytest.mark.parametrize(("height", "padding"), [(1, "same"), (2, "valid")])
@pytest.mark.parametrize("stride", [1, 2])
def test_average_pooling_from_or_to_one_row(height, padding, stride):
    spec = AvgPool(2, stride, padding)
    x = np.random.default_rng(0).normal(size=(21, height, 12, 17))
    upstream = np.cos(lower(spec, "numpy")(x))
    got, expected = (gradients(lower(spec, b), x, upstream, b == "jax") for b in ("jax", "torch"))
    np.testing.assert_allclose(got[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(got[1]["x"], expected[1]["x"], atol=1e-5)


def test_as_a_field_of_an_equinox_module():
    class Both(eqx.Module):
        ours: object
        theirs: eqx.nn.Linear

    shared, x = MaskedDense(2, 2, init.bernoulli(0.5)), np.ones((3, 2), np.float32)
    ours = lower(Sequential([shared, BatchNorm(2), shared]), "jax")
    model = Both(ours, eqx.nn.Linear(2, 1, key=jax.random.key(0)))
    trained, rest = eqx.partition(model, trainable_filter(model))
    assert len(jax.tree.leaves(trained)) == len(ours.params()) + 2

    @eqx.filter_jit
    @eqx.filter_grad
    def slopes(trained):
        both = eqx.combine(trained, rest)
        return jax.vmap(both.theirs)(both.ours(x)).sum()

    after = eqx.apply_updates(model, slopes(trained))
    assert after.ours.layers[0] is after.ours.layers[2]
    assert not np.array_equal(after.ours.layers[2].bias, ours.layers[2].bias)
    np.testing.assert_array_equal(after.ours.layers[1].var, ours.layers[1].var)


def test_two_files_may_each_export_a_named_tuple_of_one_name(monkeypatch):
    first = module.named_tuple("Pair", "left", "right")
    # As a standalone file does, which has its own copy of both functions.
    monkeypatch.setattr(module, "plain_named_tuple", module.plain_named_tuple.__wrapped__)
    second = module.named_tuple.__wrapped__("Pair", "left", "right")
    for kind in first, second:
        exported = jax.export.export(jax.jit(lambda x, kind=kind: kind(x, -x)))(1.0)
        assert type(jax.export.deserialize(exported.serialize()).call(1.0)) is kind
